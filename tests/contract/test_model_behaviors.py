"""Every entry point gives the same result for equivalent models."""

import copy

import pytest
import torch
from entry_points import (
    CERTIFICATION_JOBS,
    JOBS,
    TRAINING,
    compute_job_output,
    parametrize_jobs,
    parametrize_jobs_except,
)
from model_behaviors import BEHAVIORS, WrappedModel
from torch import nn

import feint
from feint.execution.backends import selection


def build_model(behavior, net):
    if behavior in BEHAVIORS:
        return WrappedModel(net, BEHAVIORS[behavior]).eval()
    model = copy.deepcopy(net)
    if behavior == "hooks":
        model[2].register_forward_hook(lambda _, __, output: output * 1)
        return model
    if behavior == "DataParallel":
        return nn.DataParallel(model)
    return model.train() if behavior == "train mode" else model.to(getattr(torch, behavior))


ALL_BEHAVIORS = [*BEHAVIORS, "hooks", "DataParallel", "float64", "bfloat16", "train mode"]
ROUNDED = ("rounding", "bfloat16")
SCALED = ("softmax", "logits × 1000", "logits ÷ 1000")  # training follows the logits' scale, as its loss must
UNCERTIFIABLE = ("control flow", "rounding", "bfloat16")


@parametrize_jobs
def test_model_behavior_does_not_change_the_result(job, tiny_net, pair, monkeypatch):
    monkeypatch.setattr(selection, "list_half_dtypes", lambda *_: [])
    options = {"survive": "brightness"} if job == "eot" else {}  # far cheaper than "camera"
    expected = compute_job_output(job, tiny_net, pair, **options).float()
    # `compare` only combines jobs that get every behavior here.
    for behavior in ("softmax", "mapping", "train mode") if job == "compare" else ALL_BEHAVIORS:
        if job in CERTIFICATION_JOBS and behavior in UNCERTIFIABLE:
            with pytest.raises(feint.InputError, match=r"no bounds|too imprecise"):
                compute_job_output(job, build_model(behavior, tiny_net), pair)
            continue
        result = compute_job_output(job, build_model(behavior, tiny_net), pair, **options).float()
        assert result.shape == expected.shape, behavior
        assert result.isfinite().all(), behavior
        if behavior not in ROUNDED and not (behavior in SCALED and job in TRAINING):
            assert ((result - expected).abs() > 0.005).float().mean() < 0.1, behavior


def measure_success(model, reference, digits, test):
    """Each attack's success by the plain network, at an eps where neither reaches 100%."""
    perturbation = feint.universal(model, digits[:500], eps=0.17, target=3, steps=20)
    result = feint.attack(model, test[:50], eps=0.07, steps=8)
    with torch.no_grad():
        targeted = reference(perturbation.apply(test.images[:400])).argmax(1) == 3
        wrong = reference(result.images).argmax(1) != test.labels[:50]
    return float(targeted.float().mean()), float(wrong.float().mean())


@pytest.fixture(scope="module")
def plain_success(tiny_net, digits, test_digits):
    rates = measure_success(tiny_net, tiny_net, digits, test_digits)
    assert all(0.25 < rate < 0.97 for rate in rates), rates
    return rates


@pytest.mark.parametrize("behavior", ALL_BEHAVIORS)
def test_model_behavior_does_not_weaken_attacks(behavior, tiny_net, digits, test_digits, plain_success):
    model = build_model(behavior, tiny_net)
    assert measure_success(model, tiny_net, digits, test_digits) == pytest.approx(plain_success, abs=0.04)


@pytest.mark.parametrize(
    "activation", [lambda z: z, lambda z: (100 * z).sigmoid(), lambda z: z[:, 0].sigmoid()]
)
def test_one_logit_is_two_classes(activation, tiny_net, test_digits):
    model = WrappedModel(tiny_net, lambda net, x: activation(net(x)[:, 3:4] - net(x)[:, 8:9])).eval()
    result = feint.attack(model, test_digits.images[:10], eps=0.4)
    before, after = (tiny_net(x)[:, 3] > tiny_net(x)[:, 8] for x in (test_digits.images[:10], result.images))
    assert result.success.all()
    assert (before != after).all()


@parametrize_jobs_except(*TRAINING, "certify")
def test_a_random_model_is_detected(job, tiny_net, pair):
    model = WrappedModel(tiny_net, lambda net, x: net(x + 0.2 * torch.randn_like(x))).eval()
    result = feint.query(model, pair, eps=0.4, sees="scores") if job == "query" else JOBS[job](model, pair)
    assert any("different predictions" in note for note in result.notes)


@parametrize_jobs
@pytest.mark.parametrize("outputs", [1, 2, 1001])
def test_one_logit_two_classes_and_a_background_class(job, outputs):
    names = [f"thing {index}" for index in range(min(max(outputs, 2), 1000))]
    torch.manual_seed(0)
    model = feint.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(64, outputs)), classes=names)
    result = JOBS[job](model, (torch.rand(4, 1, 8, 8), ["thing 0", "thing 1"] * 2))
    assert result.classes == ["background"] * (outputs == 1001 and job not in TRAINING) + names


def test_success_on_a_random_model_holds_on_fresh_calls(tiny_net, test_digits):
    model = WrappedModel(tiny_net, lambda net, x: net(x + 0.2 * torch.randn_like(x))).eval()
    result = feint.attack(model, test_digits[:12], eps=0.2)
    success_rates = (
        torch.stack([model(result.images).argmax(1) != result.labels for _ in range(100)]).float().mean(0)
    )
    assert any("random" in note for note in result.notes)
    assert result.success.sum() >= 10
    assert success_rates[result.success].mean() > 0.85


def test_a_background_class_shifts_the_names():
    names = [f"thing {index}" for index in range(1000)]
    model = feint.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(48, 1001)), classes=names)
    result = feint.attack(model, torch.rand(1, 3, 4, 4), ["thing 5"], eps=0.5, target="thing 7")
    assert (result.labels.item(), result.targets.item(), result.classes[0]) == (6, 8, "background")
