"""The fused network against autograd on the model as it was written."""

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from feint.execution.backends import fusion
from feint.execution.backends.tuned import TunedNetwork
from feint.execution.evaluator import open_evaluator


def randomize_batch_norm(net):
    """Fresh BatchNorm is nearly the identity, and would hide a wrong fold."""
    torch.manual_seed(0)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.7, 1.3)
            layer.weight.data.uniform_(0.7, 1.3)
            layer.bias.data.normal_(0, 0.1)
    return net.eval()


def compute_output_and_gradient(net, images):
    images = images.clone().requires_grad_()
    output = net(images)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output.detach(), torch.autograd.grad((output * weights).sum(), images)[0]


@given(
    st.sampled_from([(1, 6, 1), (3, 8, 1), (8, 8, 1), (8, 8, 8), (8, 16, 8), (8, 12, 2)]),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.integers(1, 3),
    st.integers(0, 2),
    st.integers(1, 2),
    st.sampled_from([nn.ReLU, nn.ReLU6, nn.Hardswish, nn.Tanh]),
    st.tuples(st.integers(1, 3), st.integers(9, 16), st.integers(9, 16)),
)
def test_any_convolution(channels, kernel, stride, padding, dilation, activation, size):
    inputs, outputs, groups = channels
    torch.manual_seed(0)
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups)
    net = randomize_batch_norm(
        nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(), nn.Conv2d(outputs, 4, 1))
    )
    images = 8 * torch.randn(size[0], inputs, *size[1:])
    expected = compute_output_and_gradient(net, images)
    torch.testing.assert_close(
        compute_output_and_gradient(TunedNetwork(net, images).graph_module, images),
        expected,
        atol=2e-4,
        rtol=1e-3,
    )


@given(st.integers(0, 2), st.tuples(st.integers(1, 40), st.integers(3, 30), st.integers(3, 30)))
def test_wide_three_by_three_convolutions(padding, size):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(64, 72, 3, padding=padding), nn.Tanh()).eval()
    images = torch.randn(size[0], 64, *size[1:])
    expected = compute_output_and_gradient(net, images)
    torch.testing.assert_close(
        compute_output_and_gradient(TunedNetwork(net, images).graph_module, images),
        expected,
        atol=1e-4,
        rtol=1e-3,
    )


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv2_050", "mobilenetv3_small_050"])
def test_library_networks_are_fused(name):
    net, images = randomize_batch_norm(timm.create_model(name, num_classes=7)), torch.rand(3, 3, 64, 48)
    with open_evaluator(net, images) as evaluator:
        _, gradient = evaluator.compute_input_gradient(images, lambda logits, _: logits[:, 0])
    expected = torch.autograd.grad(net(images.requires_grad_())[:, 0].sum(), images)[0]
    assert evaluator.backend.description == "tuned"
    assert (gradient - expected).norm() < 0.02 * expected.norm()


class CustomDataFlow(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.conv, self.other = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 1)
        self.norm, self.run = nn.BatchNorm2d(3), run

    def forward(self, x):
        return self.run(self, x).mean((2, 3))


def read_before_the_norm(self, x):
    raw = self.conv(x)
    return self.norm(raw).relu() + raw


def modify_in_place(self, x):
    raw = self.conv(x)
    raw.mul_(2)
    return self.other(F.relu(self.norm(raw), inplace=True))


def read_twice(self, x):
    shared = self.conv(x).relu()
    return self.other(shared) + shared


@pytest.mark.parametrize(
    "run",
    [
        read_before_the_norm,
        modify_in_place,
        read_twice,
        lambda self, x: self.conv(self.norm(self.conv(x)).relu()),  # one layer twice, once with a norm
        lambda self, x: self.norm(self.conv(x).relu()),
        lambda self, x: torch.add(self.conv(x), self.other(x), alpha=2).relu(),
        lambda self, x: (self.conv(x) + x.mean((2, 3), keepdim=True)).relu(),
        lambda self, x: self.norm(self.conv(x)) if x.mean() > 0.3 else self.other(x),
        lambda self, x: F.relu(self.norm(self.conv(x)) + x, inplace=True),
        lambda self, x: (y := self.other(x)).add_(self.conv(x)).relu() + y,
        lambda self, x: self.other((y := self.conv(x).relu()) + y),
        lambda self, x: self.other(F.pad(x, (1, 1, 2, 2))),
        lambda self, x: self.conv(F.pad(x, (0, 1, 0, 1))),
        lambda self, x: self.conv(F.pad(x, (1, 1, 1, 1), value=1.0)),
        lambda self, x: F.conv2d(x, self.conv.weight / self.conv.weight.std(), padding="same"),
        lambda self, x: F.conv2d(x, self.conv.weight[:, :, :2], padding="same", dilation=2),
        lambda self, x: x * self.other(x.mean((2, 3), keepdim=True)).sigmoid(),
        lambda self, x: F.max_pool2d(F.hardtanh(self.conv(x), -0.2, 0.3), 2),
        lambda self, x: self.conv(x) * torch.rand(1, generator=torch.Generator().manual_seed(0)),
    ],
)
def test_unusual_data_flow_gives_the_models_own_gradient(run):
    net, images = randomize_batch_norm(CustomDataFlow(run)), torch.rand(2, 3, 8, 8)
    with open_evaluator(net, images) as evaluator:
        _, gradient = evaluator.compute_input_gradient(images, lambda logits, _: logits[:, 0])
    expected = torch.autograd.grad(net(images.requires_grad_())[:, 0].sum(), images)[0]
    torch.testing.assert_close(gradient, expected, atol=1e-6, rtol=1e-3)


def test_a_fused_network_with_other_outputs_is_not_used(monkeypatch, tiny_net, digits):
    monkeypatch.setattr(fusion, "_compute_shift", lambda mean, *_: mean)
    with open_evaluator(tiny_net, digits.get_sample()) as evaluator:
        torch.testing.assert_close(
            evaluator.estimate_logits(digits.get_sample()), tiny_net(digits.get_sample())
        )
    assert "other outputs" in evaluator.backend.description
