"""Every entry point applies the model's preprocessing exactly once, and keeps `eps` in pixel units."""

import pytest
import torch
from entry_points import JOBS, PER_IMAGE, compute_job_output, get_job_output, parametrize_jobs
from linear_problem import (
    COMPOSE,
    MEAN,
    NAMES,
    PROBLEM,
    STD,
    load_class_directories,
    run_reference_job,
    write_class_directories,
)
from torchvision import datasets, transforms

import feint


@parametrize_jobs
def test_compose_on_files_equals_mean_and_std_on_cropped_tensors(job, tmp_path):
    model = feint.Classifier(PROBLEM.build_network(), preprocessing=COMPOSE, classes=NAMES[:3])
    expected = get_job_output(job, run_reference_job(job))
    data = load_class_directories(
        PROBLEM, model, tmp_path
    ).drop_files()  # `universal` would follow their resize
    assert torch.equal(compute_job_output(job, model, data), expected)


@pytest.mark.parametrize("job", [job for job in PER_IMAGE if job != "apply"])  # its helper passes crops
def test_adversarial_photos_fool_the_network_through_the_users_compose(job):
    network, photos = PROBLEM.build_network(), PROBLEM.build_photos()
    result = JOBS[job](feint.Classifier(network, preprocessing=COMPOSE), photos)
    adversarial_photos = map(transforms.ToPILImage(), (result.images * 255).round().byte())
    predictions = network(torch.stack([COMPOSE(photo) for photo in adversarial_photos])).argmax(1)
    originals = torch.stack([transforms.ToTensor()(photo) for photo in photos])
    assert result.success.any()
    assert (predictions != PROBLEM.labels)[result.success].all()
    assert (result.images - originals).abs().max() <= 0.3 + 1e-6


@parametrize_jobs
def test_dataset_that_normalizes_is_refused(job, tmp_path):
    write_class_directories(PROBLEM, tmp_path)
    with pytest.raises(feint.InputError, match=r"(?i)normali[sz]"):
        JOBS[job](PROBLEM.build_classifier(), datasets.ImageFolder(tmp_path, COMPOSE))


@parametrize_jobs
@pytest.mark.parametrize(
    "build_model",
    [
        lambda: feint.Classifier(PROBLEM.build_classifier(), mean=MEAN, std=STD),
        lambda: feint.Classifier(PROBLEM.build_network(), mean=255 * MEAN, std=255 * STD),
    ],
    ids=["normalized twice", "0-255 units"],
)
def test_wrong_normalization_is_refused(job, build_model):
    with pytest.raises(feint.InputError, match="mean"):
        JOBS[job](build_model(), (PROBLEM.images, PROBLEM.labels))
