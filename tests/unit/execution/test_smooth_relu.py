"""Smoothed ReLU derivatives change the backward pass alone, on the plain and the fused network."""

import pytest
import torch
from torch import nn

from feint.execution.backends.tuned import TunedNetwork
from feint.execution.evaluator import open_evaluator
from feint.execution.smooth_relu import SmoothedNetwork
from feint.rng import create_generator


def compute_output_and_gradient(network, images):
    images = images.clone().requires_grad_()
    outputs = network(images * 1)
    return outputs, torch.autograd.grad(outputs.sum(), images)[0]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(inplace=True)], ids=repr)
def test_derivative_is_a_ramp_per_channel(activation):
    values = torch.linspace(-1, 1, 100).view(1, 1, 10, 10) * torch.tensor([1.0, 10.0]).view(1, 2, 1, 1)
    network = SmoothedNetwork(activation, 0.5)
    compute_output_and_gradient(network, values)
    outputs, gradient = compute_output_and_gradient(network, 2 * values)  # with the first call's ramps
    expected = (0.5 + 2 * values / (0.5 * values.std((2, 3), keepdim=True))).clamp(0, 1)
    assert torch.equal(outputs, activation(2 * values))
    torch.testing.assert_close(gradient, expected * (2 * values < getattr(activation, "max_val", torch.inf)))


def test_fused_network_has_the_same_smoothed_gradient():
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU6(),
        nn.Conv2d(8, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 2, 1),
    )
    network, images = nn.Sequential(*layers).eval(), 10 * torch.rand(2, 3, 12, 12)
    expected = compute_output_and_gradient(SmoothedNetwork(network, 1.0), images)
    actual = compute_output_and_gradient(SmoothedNetwork(TunedNetwork(network, images), 1.0), images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert not torch.allclose(actual[1], compute_output_and_gradient(network, images)[1], atol=1e-3)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU()], ids=repr)
def test_backend_is_smoothed_only_if_it_has_relus(activation):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), activation, nn.Flatten(), nn.Linear(144, 3))
    with open_evaluator(network, torch.rand(3, 3, 8, 8, generator=create_generator(0))) as evaluator:
        evaluator.prepare_gradients(smoothing=1.0)
    assert ("smoothed" in evaluator.backend.description) == isinstance(activation, nn.ReLU)
