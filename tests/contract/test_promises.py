"""The three promises, for every entry point."""

import copy

import numpy as np
import pytest
import torch
from entry_points import JOBS, PER_IMAGE, compute_job_output, parametrize_jobs

import feint
from feint.transforms.compose import Compose


@pytest.mark.parametrize("job", [*PER_IMAGE, "audit"])
def test_a_reported_success_is_real(job, tiny_net, digits):
    data = digits[:12]
    # Two steps never survive "camera", which would leave no success to check.
    options = {"steps": 8, "survive": "brightness"} if job == "eot" else {}
    result = JOBS[job](tiny_net, data, **options)
    is_claimed = result.broken if job == "audit" else result.success
    is_wrong = torch.cat([tiny_net(image[None]).argmax(1) for image in result.images]) != data.labels
    was_correct = tiny_net(data.images).argmax(1) == data.labels
    assert (is_claimed & was_correct).any()
    assert is_wrong[is_claimed].all()
    if job != "minimum norm":
        assert (result.images - data.images).abs().max() <= 0.3 + 1e-6


@pytest.mark.parametrize("job", ["universal", "patch"])
def test_universal_rate_excludes_the_images_of_the_search(job, tiny_net, digits):
    result = JOBS[job](tiny_net, digits[:2])
    assert result.score(tiny_net, digits[:50]).accuracy[0].count == 48
    with pytest.raises(feint.InputError, match="used in the run itself"):
        result.score(tiny_net, digits[:2])


def test_comparison_is_scored_on_held_out_images(tiny_net, digits):
    assert JOBS["compare"](tiny_net, digits[:50]).after.worst_accuracy.count == 40


def test_eot_is_scored_on_fresh_transformations(tiny_net, pair, monkeypatch):
    draw, angles = Compose.sample_values, []
    monkeypatch.setattr(
        Compose, "sample_values", lambda *given: (angles.append((one := draw(*given))["rotate"]), one)[1]
    )
    result = JOBS["eot"](tiny_net, pair)
    searched, angles[:] = torch.cat(angles), []
    assert result.score(tiny_net, views=20).overall.count == 120
    assert not torch.isin(torch.cat(angles), searched).any()


@parametrize_jobs
def test_the_callers_state_is_unchanged(job, tiny_net, pair):
    model = copy.deepcopy(tiny_net).train()
    model[5].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[2].register_forward_hook(lambda *_: None)

    def get_state():
        tensors = [*model.state_dict().values(), *pair, torch.get_rng_state(), model[0].weight.grad]
        modes = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        weights = [(p.requires_grad, p.grad is None, p.stride()) for p in model.parameters()]
        flags = torch.backends.cudnn.benchmark, torch.is_grad_enabled(), torch.get_num_threads()
        return (
            [tensor.tolist() for tensor in tensors],
            modes,
            weights,
            flags,
            np.random.get_state()[1].tolist(),
        )

    before = get_state()
    JOBS[job](model, pair)
    assert get_state() == before


@parametrize_jobs
def test_one_seed_gives_one_result_in_any_context(job, tiny_net, pair):
    expected = compute_job_output(job, tiny_net, pair)
    for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        torch.rand(1)
        with context:
            assert torch.equal(compute_job_output(job, tiny_net, pair), expected)
