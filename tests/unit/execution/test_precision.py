"""Searches in reduced precision, with fp16 and bf16 forced on the CPU. Reported figures must stay exact."""

from functools import partial

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import feint
from feint.evaluation.audit import api as audit_api
from feint.evaluation.audit.gradient_stage import GradientStage
from feint.evaluation.audit.schedule import AuditSchedule, Stage
from feint.evaluation.audit.score_stages import SquareStage
from feint.execution.backends import selection
from feint.execution.backends.cpu.kernels import Int8Product
from feint.execution.backends.precision import HalfPrecisionNetwork, Precision

requires_x86 = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="int8"
)


def force_dtype(monkeypatch, dtype, min_precision=Precision.FINE):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # AVX2 has no such kernels
    monkeypatch.setattr(
        selection, "list_half_dtypes", lambda _, level, __: [dtype] * (level >= min_precision)
    )


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_a_search_in_half_precision_is_as_strong(dtype, name, tiny_net, test_digits, monkeypatch):
    attack = partial(feint.attack, tiny_net, test_digits[:40], eps=0.1, steps=10)
    expected = attack()
    force_dtype(monkeypatch, dtype)
    actual = attack()
    assert actual.settings["gradient path"] == f"tuned, in {name}"
    assert actual.success.sum() >= expected.success.sum() - 1 > 0
    assert (tiny_net(actual.images).argmax(1) != actual.labels)[actual.success].all()
    torch.testing.assert_close(actual.before.probabilities, expected.before.probabilities)


def test_a_half_precision_gradient_that_disagrees_is_not_used(tiny_net, test_digits, monkeypatch):
    force_dtype(monkeypatch, torch.bfloat16)
    monkeypatch.setitem(selection.HALF_TOLERANCES, torch.bfloat16, selection.Tolerance(1, 1e-6))
    result = feint.attack(tiny_net, test_digits[:4], eps=0.3)
    assert result.settings["gradient path"] == "tuned"
    assert result.success.all()


def test_loss_scaling_keeps_a_confident_images_gradient():
    net, images = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), torch.rand(2, 1, 4, 4, requires_grad=True)
    cotangent = torch.tensor([[1e-20], [1e6]]) * torch.tensor([1.0, -0.5, 0])
    actual, expected = (
        torch.autograd.grad(network(images), images, cotangent)[0].flatten(1).double()
        for network in (HalfPrecisionNetwork(net, torch.float16), net)
    )
    assert ((actual - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()


def create_overflowing_model():
    """Class 1 wins if the first pixel exceeds 0.3. Above 0.165, a hidden unit exceeds fp16's range."""
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, 1), nn.Linear(1, 1, bias=False), nn.Linear(1, 2))
    values = [[[100.0, 0, 0, 0]], [0.0], [[4000.0]], [[0.0], [1e-3]], [120.0, 0]]
    for parameter, value in zip(net.parameters(), values, strict=True):
        parameter.data = torch.tensor(value)
    return net


@pytest.mark.parametrize("job", ["attack", "audit"])
def test_an_overflow_does_not_make_a_model_robust(job, monkeypatch):
    force_dtype(monkeypatch, torch.float16, Precision.FINE if job == "attack" else Precision.FULL)
    monkeypatch.setattr(selection.BackendSelector, "_is_equivalent", lambda *_: True)
    data = torch.full((3, 1, 2, 2), 0.1), torch.zeros(3, dtype=torch.long)
    result = getattr(feint, job)(create_overflowing_model(), data, eps=0.22)
    assert (result.success if job == "attack" else result.broken).all()


def test_an_audit_in_fp16_ends_in_full_precision(tiny_net, test_digits, monkeypatch):
    """The first stage is one step, so the near misses are left to the last."""
    schedule = AuditSchedule((Stage("PGD", GradientStage(1, "zero")),), Stage("Square", SquareStage(1)), ())
    monkeypatch.setattr(audit_api, "AuditSchedule", lambda custom: schedule)
    exact = feint.audit(tiny_net, test_digits[:100], eps=0.1)
    force_dtype(monkeypatch, torch.float16, Precision.FULL)
    result = feint.audit(tiny_net, test_digits[:100], eps=0.1)
    assert [row.stage for row in exact.work if row.stage.startswith("Full")] == []
    assert next(row for row in result.work if row.stage == "Full-precision PGD").broken > 0
    assert not result.notes


@requires_x86
@given(st.integers(1, 40), st.integers(8, 70), st.integers(8, 70), st.integers(0, 100))
def test_the_int8_product_is_close_at_any_row_scale(row_count, inner_size, column_count, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = (
        torch.randn(row_count, inner_size, generator=generator) * torch.logspace(-15, 10, row_count)[:, None]
    )
    matrix = torch.randn(inner_size, column_count, generator=generator)
    expected = rows.double() @ matrix.double()
    assert ((Int8Product(matrix)(rows) - expected).norm(dim=1) < 0.06 * expected.norm(dim=1)).all()


@requires_x86
def test_only_attacks_approximate_a_transformers_gradient():
    torch.manual_seed(0)
    net = timm.models.VisionTransformer(16, 2, 3, 5, embed_dim=384, depth=1, num_heads=2).eval()
    attack = partial(feint.attack, net, torch.rand(3, 3, 16, 16), eps=0.3)
    result = attack()
    assert result.settings["gradient path"] == "tuned, with int8 gradients"
    assert result.success.all()
    assert attack(method="fgsm").settings["gradient path"] == "tuned"
