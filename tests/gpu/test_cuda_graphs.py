"""CUDA-graph replay against the eager pass."""

import pytest
import torch
from torch import nn

from feint.execution.backends.cuda.passes import EAGER_CALL_COUNT, CudaGraphModule

pytestmark = pytest.mark.gpu


class Transformed(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 14 * 14, 5))

    def forward(self, inputs):
        return self.net(self.transform(inputs))


def synchronize_event(inputs):
    """A synchronization that torch's debug mode does not detect, so that it invalidates the capture."""
    torch.cuda.current_stream().record_event().synchronize()
    return inputs


def create_inputs(row_count):
    return torch.rand(row_count, 3, 16, 16, dtype=torch.float64, device="cuda", requires_grad=True)


def create_module(transform=lambda inputs: inputs.mul_(2)):
    module = CudaGraphModule(
        Transformed(transform).cuda().double().eval(), create_inputs(4), activation_bytes=1 << 15
    )
    for _ in range(EAGER_CALL_COUNT):
        module(create_inputs(2).clone())
    return module


def check_against_eager(module, inputs, scores):
    expected = module.net(inputs.clone())
    gradients = [torch.autograd.grad(output.square().sum(), inputs)[0] for output in (scores, expected)]
    torch.testing.assert_close(scores, expected)
    torch.testing.assert_close(*gradients)


def test_replay_matches_eager_at_every_batch_size():
    module = create_module()
    for row_count in (7, 1, 300, 40_000, 64, 39_000):
        inputs = create_inputs(row_count)
        check_against_eager(module, inputs, module(inputs.clone()))
    assert module.recorder.failure is None
    assert module.recorder.graph_count == 3


def test_backward_after_other_forward_passes():
    module, batches = create_module(), [create_inputs(row_count) for row_count in (5, 40_000, 5)]
    outputs = [module(inputs.clone()) for inputs in batches]
    for inputs, scores in zip(batches, outputs, strict=True):
        check_against_eager(module, inputs, scores)
    assert module.recorder.failure is None


@pytest.mark.parametrize(
    "transform",
    [
        lambda inputs: inputs / 2 if inputs.max() > 2 else inputs,
        lambda inputs: inputs - torch.tensor([0.5]).to(inputs.device),
        lambda inputs: inputs - inputs.mean(0),
        synchronize_event,
    ],
    ids=["branch on values", "host tensor", "batch statistics", "event"],
)
def test_uncapturable_model_runs_eagerly(transform):
    module, inputs = create_module(transform), create_inputs(6)
    check_against_eager(module, inputs, module(inputs.clone()))
    assert module.recorder.failure

    torch.cuda.empty_cache()
    module, inputs = create_module(), create_inputs(6)
    check_against_eager(module, inputs, module(inputs.clone()))
    assert module.recorder.failure is None
