"""Every entry point maps labels to the model's classes, whatever order their source has."""

import pytest
import torch
from entry_points import (
    JOBS,
    TRAINING,
    compute_job_output,
    get_job_output,
    parametrize_jobs,
    parametrize_jobs_except,
)
from linear_problem import LAYOUTS, PROBLEM, build_problem, run_reference_job

import feint

LARGE_PROBLEM = build_problem(image_count=48)


@parametrize_jobs
def test_sources_with_another_class_order_equal_the_models_indices(job, tmp_path):
    model, unnamed_model = PROBLEM.build_classifier(), PROBLEM.build_classifier(classes=None)
    sources = [
        LAYOUTS["ImageFolder"](PROBLEM, model, tmp_path / "images"),
        LAYOUTS["Parquet"](PROBLEM, unnamed_model, tmp_path),  # its labels keep the file's order
    ]
    expected = get_job_output(job, run_reference_job(job))
    for source in sources:
        assert torch.equal(compute_job_output(job, model, source), expected)


@parametrize_jobs_except("classify")  # it takes no labels
@pytest.mark.parametrize(
    ("classes", "texts", "message"),
    [
        (["night", "day", "fog"], ["night", "1", "fog"], "all names or all indices"),
        (["night", "day", "fog"], ["night", "day", "frog"], "frog"),
        (["2", "0", "1"], ["0", "1", "2"], "ambiguous"),
    ],
)
def test_mixed_unknown_or_ambiguous_labels_are_refused(job, classes, texts, message):
    labels = [texts[label] for label in PROBLEM.labels]
    with pytest.raises(feint.InputError, match=message):
        JOBS[job](PROBLEM.build_classifier(classes=classes), (PROBLEM.images, labels))


@parametrize_jobs_except("classify", *TRAINING)  # training may assign new meanings to the outputs
def test_labels_in_another_class_order_are_refused(job):
    data = LARGE_PROBLEM.images, torch.tensor([2, 0, 1])[LARGE_PROBLEM.labels]
    with pytest.raises(feint.InputError, match="labels do not match"):
        JOBS[job](LARGE_PROBLEM.build_classifier(), data)
