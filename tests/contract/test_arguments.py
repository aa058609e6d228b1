"""Every entry point takes every form of argument, and refuses a wrong one by name."""

import numpy as np
import pytest
import torch
from entry_points import (
    JOBS,
    PER_IMAGE,
    TRAINING,
    compute_job_output,
    list_jobs_with_option,
    parametrize_jobs,
    parametrize_jobs_except,
)
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import feint


@parametrize_jobs
def test_every_form_of_data_gives_one_result(job, tiny_net, pair):
    images, labels = pair
    as_bytes = (images * 255).round().byte()
    forms = [
        (as_bytes, labels.tolist()),
        (as_bytes.permute(0, 2, 3, 1).numpy(), np.eye(10)[labels]),
        ([Image.fromarray(image[0].numpy()) for image in as_bytes], labels),
        TensorDataset(images, labels),
        DataLoader(TensorDataset(images, labels), batch_size=4),
    ]
    expected = compute_job_output(job, tiny_net, pair)
    for form in forms:
        assert torch.equal(compute_job_output(job, tiny_net, form), expected)


@parametrize_jobs
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x, y: ((x - 0.13) / 0.31, y), "normalized"),
        (lambda x, y: (x * 255, y), "Divide by 255"),
        (lambda x, y: (x.index_fill(0, torch.tensor(3), torch.nan), y), "Image 3 has a NaN"),
        (lambda x, y: (x, y[:2]), "6 images but 2 labels"),
        (lambda x, y: (x[:, :, :20], y), "cannot take 1×20×28"),
    ],
)
def test_bad_data_is_refused(job, corrupt, message, tiny_net, pair):
    with pytest.raises(feint.InputError, match=message):
        JOBS[job](tiny_net, corrupt(*pair))


@parametrize_jobs_except("classify")
def test_a_label_out_of_range_is_refused(job, tiny_net, pair):
    with pytest.raises(feint.InputError, match="Image 2 has label 10"):
        JOBS[job](tiny_net, (pair[0], [0, 1, 10, 3, 4, 5]))


@pytest.mark.parametrize("job", list_jobs_with_option("eps"))
@pytest.mark.parametrize(
    ("eps", "message"), [(8, "8/255"), (-0.1, "above zero"), (float("nan"), "above zero")]
)
def test_a_bad_eps_is_refused(job, eps, message, tiny_net, pair):
    with pytest.raises(feint.InputError, match=message):
        JOBS[job](tiny_net, pair, eps)


@parametrize_jobs_except("per-image training")  # it holds some out
def test_one_non_square_grayscale_image_and_three_classes(job):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 6 * 10, 3))
    assert compute_job_output(job, model, (torch.rand(1, 1, 8, 12), [1])).float().isfinite().all()


@parametrize_jobs
def test_no_model_call_gets_all_images(job, digits):
    sizes = []
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    options = {"survive": "brightness"} if job == "eot" else {}
    JOBS[job](model, digits[: 80 if job == "eot" else 400], **options)
    assert max(sizes) <= 128


@pytest.mark.parametrize("job", list_jobs_with_option("target"))
@pytest.mark.parametrize(
    ("target", "message"), [("dasy", "daisy"), ("crane", "crane, bird.*crane, machine"), (10, "no class 10")]
)
def test_an_unknown_or_ambiguous_class_is_refused(job, target, message, tiny_net, pair):
    model = feint.Classifier(tiny_net, classes=["daisy", "crane, bird", "crane, machine", *"abcdefg"])
    with pytest.raises(feint.InputError, match=message):
        JOBS[job](model, pair, target=target)


@parametrize_jobs
def test_no_images_give_an_empty_result_or_a_refusal_where_some_are_needed(job, tiny_net, digits):
    if job in (*TRAINING, "universal", "patch", "apply", "compare"):
        with pytest.raises(feint.InputError, match="images"):
            JOBS[job](tiny_net, digits[:0])
    else:
        assert not len(compute_job_output(job, tiny_net, digits[:0]))
        assert JOBS[job](tiny_net, digits[:0]).finding()


@parametrize_jobs
def test_images_that_are_all_wrong_already_count_for_nothing(job, tiny_net, pair):
    images, predictions = pair[0], tiny_net(pair[0]).argmax(1)
    wrong_labels = tiny_net(images).argmin(1)
    result = JOBS[job](tiny_net, (images, wrong_labels))
    if job in PER_IMAGE:
        assert result.already.all()
        assert result.rate.count == 0
    elif job in ("audit", "certify"):
        assert not result.certified.any()
        assert result.clean_accuracy == 0
    elif job in ("universal", "patch"):
        score = result.score(tiny_net, (0.9 * images, wrong_labels))  # other pixels than the search's
        assert score.clean_accuracy == 0
        assert score.rate.count == 0
    elif job == "evaluate":
        assert result.accuracy == 0
    elif job == "classify":
        assert torch.equal(result.top.indices[:, 0], predictions)
    elif job == "compare":
        assert result.after.clean_accuracy == 0
        assert result.after.per_image_accuracy == 0
    else:  # training follows the given labels, not the model's predictions
        assert cross_entropy(result(images), wrong_labels) < cross_entropy(tiny_net(images), wrong_labels)
