"""Winograd convolutions in training give torch's outputs and gradients."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import feint
from feint.execution.backends.cpu.live_conv import WinogradConvolutions


@pytest.mark.parametrize(
    ("size", "padding", "bias"), [((8, 8), 1, False), ((13, 9), 0, True), ((7, 11), 1, True)]
)
def test_outputs_and_all_gradients_agree_with_torch(size, padding, bias):
    torch.manual_seed(0)
    layer, images = (
        nn.Conv2d(64, 72, 3, padding=padding, bias=bias),
        torch.randn(5, 64, *size).requires_grad_(),
    )
    images, results = images.to(memory_format=torch.channels_last), []
    for mode in (nullcontext, WinogradConvolutions):
        with mode():
            output = layer(images)
        gradients = torch.autograd.grad(output.relu_().square().mean(), [images, *layer.parameters()])
        results.append([tensor / tensor.abs().max() for tensor in (output, *gradients)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
    is_used = "Winograd" in output.grad_fn.next_functions[0][0].name()
    assert is_used == torch.backends.cpu.get_cpu_capability().startswith("AVX")


@pytest.mark.parametrize("style", ["view", "checkpoint"])
def test_model_that_depends_on_torchs_convolution_still_trains(style):
    class Network(nn.Sequential):
        def forward(self, images):
            features = self[0](images)
            if style == "view":
                return self[2](self[1](features).view(len(images), -1))
            return self[2](checkpoint(self[1], features, use_reentrant=False).flatten(1))

    net = Network(nn.Conv2d(1, 64, 1), nn.Conv2d(64, 64, 3, padding=1), nn.Linear(64 * 64, 2))
    images, labels = torch.rand(8, 1, 8, 8), torch.arange(8) % 2
    feint.AdversarialLoss(0.1, steps=1)(net, images, labels).backward()
    assert net[1].weight.grad.any()
    assert not torch.equal(feint.train(net, (images, labels), steps=1, lr=1e-5)[1].weight, net[1].weight)
