"""The built-in networks."""

from collections.abc import Callable
from itertools import pairwise, starmap

import torch
from torch import nn

from feint.models.layer_lists import BranchSum, Residual


def build_small_cnn() -> nn.Sequential:
    """For 28×28 gray images in ten classes, after Hvass Pedersen's TensorFlow tutorials (2016)."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 36, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(36 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def build_certified_cnn() -> nn.Sequential:
    """For the same images, initialized so that interval bounds are tight.

    Three fixed soft thresholds per pixel come first, which map a dark or bright pixel's interval to a point.
    Each later unit starts as a NOR of two inputs, whose bound is exact once either input is active.
    """
    net = nn.Sequential(
        nn.Conv2d(1, 3, 1),
        nn.Hardtanh(0, 1),
        nn.Conv2d(3, 32, 6, 2, 2, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 80, 4, 2, 1, bias=False),
        nn.BatchNorm2d(80),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(80 * 7 * 7, 256, bias=False),
        nn.BatchNorm1d(256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )
    slope, thresholds = 6.0, torch.tensor([0.4, 0.5, 0.6])
    first, *hidden, _ = (layer for layer in net if isinstance(layer, nn.Conv2d | nn.Linear))
    first.load_state_dict({"weight": torch.full_like(first.weight, slope), "bias": 0.5 - slope * thresholds})
    first.requires_grad_(False)  # their gradients would take a third of training's time
    for weight in (layer.weight.data for layer in hidden):
        columns = torch.rand(len(weight), weight[0].numel()).topk(2).indices
        weight.zero_().flatten(1).scatter_(1, columns, -0.1 - 0.6 * torch.rand(columns.shape))
    for layer in net:
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.weight.requires_grad_(False)  # trainable scales would deactivate half of the units
    return net


def build_small_resnet() -> nn.Sequential:
    """For 32×32 color images in ten classes: the ResNet-9 of Page (2018), at half its width."""

    def build_layer(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *build_layer(3, 32),
        *(*build_layer(32, 64), nn.MaxPool2d(2)),
        Residual(*build_layer(64, 64), *build_layer(64, 64)),
        *(*build_layer(64, 128), nn.MaxPool2d(2)),
        *(*build_layer(128, 256), nn.MaxPool2d(2)),
        Residual(*build_layer(256, 256), *build_layer(256, 256)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(256, 10),
    )


def build_preact_resnet18() -> nn.Sequential:
    """For the same images: the pre-activation ResNet-18 of He et al. (2016), as robustness papers use it."""

    def build_activation(channels: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(channels), nn.ReLU()]

    def build_block(inputs: int, outputs: int) -> nn.Module:
        stride = outputs // inputs
        layers = [
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            *build_activation(outputs),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        ]
        if stride == 1:
            return Residual(*build_activation(inputs), *layers)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        return nn.Sequential(*build_activation(inputs), BranchSum(nn.Sequential(*layers), shortcut))

    return nn.Sequential(
        nn.Conv2d(3, 64, 3, padding=1, bias=False),
        *starmap(build_block, pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])),
        *build_activation(512),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


BUILTIN_NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "small-cnn": build_small_cnn,
    "certified-cnn": build_certified_cnn,
    "small-resnet": build_small_resnet,
    "preact-resnet18": build_preact_resnet18,
}
