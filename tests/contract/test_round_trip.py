"""What any entry point takes or returns is the same after saving and loading."""

import pytest
import torch
from entry_points import (
    TRAINING,
    compute_job_output,
    get_job_output,
    parametrize_jobs,
    parametrize_jobs_except,
)
from linear_problem import COMPOSE, NAMES, PROBLEM, load_class_directories, run_reference_job

import feint


def build_model():
    return feint.Classifier(PROBLEM.build_network(), preprocessing=COMPOSE, classes=NAMES[:3])


@pytest.fixture(scope="module")
def loaded_model_and_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("round-trip")
    feint.save_model(build_model(), directory / "model")
    model = feint.load_model(directory / "model")
    return model, load_class_directories(PROBLEM, model, directory / "data")


@parametrize_jobs
def test_loaded_model_on_files_equals_the_original_on_tensors(job, loaded_model_and_data):
    expected = get_job_output(job, run_reference_job(job))
    model, data = loaded_model_and_data
    assert torch.equal(compute_job_output(job, model, data.drop_files()), expected)


@pytest.mark.parametrize("job", TRAINING)
def test_trained_model_reopens_with_its_outputs_metadata_and_training_images(job, tmp_path):
    trained = run_reference_job(job)
    feint.save_model(trained, tmp_path)
    loaded = feint.load_model(tmp_path)
    assert torch.equal(loaded(PROBLEM.images), trained(PROBLEM.images))
    assert (loaded.classes, loaded.preprocessing) == (NAMES[:3], trained.preprocessing)
    assert feint.evaluate(loaded, (PROBLEM.images, PROBLEM.labels)).training_image_count == len(
        PROBLEM.images
    )


@parametrize_jobs_except(*TRAINING)
def test_result_reopens_with_the_same_record(job, tmp_path, monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")
    result = run_reference_job(job)
    result.save(tmp_path)
    assert feint.load(tmp_path).as_json() == result.as_json()
