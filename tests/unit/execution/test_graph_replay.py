"""Jobs on an emulated accelerator: a replayed step must give exactly what the eager step gives."""

from functools import partial

import pytest
import torch
from fake_accelerator import DEVICE, emulate_accelerator
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import feint
from feint.evaluation.audit import api as audit_api
from feint.evaluation.audit.gradient_stage import GradientStage, Update
from feint.evaluation.audit.schedule import AuditSchedule, Stage
from feint.evaluation.audit.score_stages import SquareStage
from feint.execution.backends.cuda import recording
from feint.execution.backends.cuda.passes import CudaGraphModule
from feint.execution.backends.cuda.steps import StepGraphs

WHOLE_STEPS = "tuned, with CUDA graphs of whole steps"
JOBS = {
    "default": lambda model, data: feint.attack(model, data[:7], eps=0.06, steps=12),
    "l2": lambda model, data: feint.attack(model, data[:3], eps=0.5, norm="l2", steps=6, quantize=False),
    "minimum norm": lambda model, data: feint.attack(model, data[:3], steps=7),
    "eot": lambda model, data: feint.attack(
        model, data[:1], eps=0.02, survive="scale,rotate,translate,blur,noise", steps=7
    ),
    "universal": lambda model, data: feint.universal(model, data[:50], eps=0.3, target=[3, 5], steps=6),
    "patch": lambda model, data: feint.patch(model, data[:50], size=10, target=3, steps=5, batch_size=4),
}


@pytest.mark.parametrize("name", JOBS)
def test_replayed_steps_equal_eager_steps(name, tiny_net, test_digits, monkeypatch):
    model = feint.Classifier(tiny_net, mean=0.01, std=0.9)
    with emulate_accelerator(monkeypatch, has_graphs=False):
        expected = JOBS[name](model, test_digits)
    with emulate_accelerator(monkeypatch) as status:
        actual = JOBS[name](model, test_digits)
    assert actual.settings["gradient path"] == WHOLE_STEPS
    assert status.replay_count > 3
    torch.testing.assert_close(actual.history.loss, expected.history.loss, equal_nan=True)
    field = "delta" if name in ("universal", "patch") else "images"
    torch.testing.assert_close(getattr(actual, field), getattr(expected, field))


def test_replayed_audit_equals_the_cpu_audit(tiny_net, test_digits, monkeypatch):
    initial = (
        Stage("PGD", GradientStage(7, "zero")),
        Stage("BPDA", GradientStage(3, "zero", 2, targeted=True, uses_surrogate=True)),
        Stage("APGD", GradientStage(7, "zero", update=Update.APGD)),
    )
    schedule = partial(AuditSchedule, initial, Stage("Square", SquareStage(20)), ())
    monkeypatch.setattr(audit_api, "AuditSchedule", schedule)
    monkeypatch.setattr("feint.evaluation.audit.job._plan_certification", lambda *_: (None, [], None))
    expected = feint.audit(tiny_net, test_digits[:12], eps=0.1)
    with emulate_accelerator(monkeypatch):
        actual = feint.audit(tiny_net, test_digits[:12], eps=0.1)
    assert actual.settings["gradient path"] == f"{WHOLE_STEPS}, with CUDA graphs of the model"
    assert 0 < expected.robust.sum() < expected.correct.sum()
    assert torch.equal(actual.robust, expected.robust)
    assert torch.equal(tiny_net(actual.images).argmax(1) != actual.labels, actual.broken)
    assert actual.work[0].backward_passes >= 8 * actual.robust.sum()


def test_synchronizations_do_not_grow_with_each_step(tiny_net, test_digits, monkeypatch):
    counts = []
    for steps in (4, 12):
        with emulate_accelerator(monkeypatch) as status:
            feint.universal(tiny_net, test_digits[:50], eps=0.3, target=3, steps=steps)
        counts.append(status.synchronization_count)
    assert counts[1] <= counts[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"survive": "jpeg"}, "synchronizes"),
        ({"survive": lambda images: images * torch.rand(())}, "CPU tensor"),
        ({"loss": lambda outputs, labels: outputs[:, 0]}, ""),
    ],
    ids=["jpeg", "function", "loss"],
)
def test_a_step_with_host_work_replays_only_the_model(options, reason, tiny_net, test_digits, monkeypatch):
    with emulate_accelerator(monkeypatch):
        path = feint.attack(tiny_net, test_digits[:1], eps=0.01, steps=9, **options).settings["gradient path"]
    assert path.startswith("tuned, with CUDA graphs of the model")
    assert reason in path


class CheckedInput(nn.Module):
    def forward(self, images):
        assert images.max() <= 1
        return images


def test_a_model_that_synchronizes_runs_eagerly_and_says_so(tiny_net, test_digits, monkeypatch):
    with emulate_accelerator(monkeypatch) as status:
        result = feint.attack(nn.Sequential(CheckedInput(), tiny_net), test_digits[:2], eps=0.01, steps=9)
    assert status.replay_count == 0
    assert "no CUDA graph of the model" in result.settings["gradient path"]


def test_a_replay_that_differs_from_the_eager_step_is_rejected(monkeypatch):
    factors = iter(range(1, 100, 10))  # Python state, which a graph would freeze
    with emulate_accelerator(monkeypatch):
        graphs = StepGraphs(
            lambda values: {"x": values["x"] * next(factors)}, recording.GraphRecorder(DEVICE)
        )
        outputs = [graphs({"x": torch.ones(1, 1, 1, device=DEVICE)})["x"].item() for _ in range(3)]
    assert outputs == [1, 31, 41]
    assert "differs" in graphs.recorder.failure


@pytest.mark.parametrize("mixes_rows", [False, True])
def test_replayed_passes_equal_eager_passes_or_fall_back(mixes_rows, monkeypatch):
    with emulate_accelerator(monkeypatch):
        net = (
            nn.Sequential(nn.BatchNorm1d(6, track_running_stats=not mixes_rows), nn.Tanh()).eval().to(DEVICE)
        )
        module = CudaGraphModule(net, torch.rand(2, 6).to(DEVICE), recording.FREE_PADDING_BYTES // 2)
        batches = [torch.rand(count, 6).to(DEVICE).requires_grad_() for count in (3, 3, 23, 19, 5, 24, 4)]
        for inputs, scores in [(inputs, module(inputs)) for inputs in batches]:
            expected = net(inputs)
            gradients = [
                torch.autograd.grad(one.square().sum(), inputs)[0].cpu() for one in (scores, expected)
            ]
            torch.testing.assert_close(scores.cpu(), expected.cpu())
            torch.testing.assert_close(*gradients)
    assert module.recorder.graph_count == (0 if mixes_rows else 2)
    assert bool(module.recorder.failure) == mixes_rows


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=50), st.integers(10, 28))
def test_capacities_are_few_and_need_little_padding(row_counts, log_bytes):
    capacities, row_bytes = set(), 1 << log_bytes
    for count in row_counts:
        capacity = recording.select_capacity(count, capacities, row_bytes)
        assert (capacity is None) == (count * row_bytes > recording.MAX_GRAPH_BYTES)
        if capacity:
            capacities.add(capacity)
            assert count <= capacity <= max(2 * count, count + recording.FREE_PADDING_BYTES // row_bytes)
    assert len(capacities) <= 2 * max(row_counts).bit_length()
