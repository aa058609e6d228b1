"""Small classifiers for the audit, in two halves. Its schedule is tuned on the first half only.

`inputs` is a directory with `mnist/`, `cifar10/`, `cifar10-lossless/test-500.npz` and, in `models/`, the
published weights. The other models are trained on first use, in a minute or two each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import feint
from benchmarks.common import networks


def build_narrow_cnn(class_count=10, channel_count=1, feature_count=32 * 7 * 7):
    return nn.Sequential(
        nn.Conv2d(channel_count, 16, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(feature_count, 100),
        nn.ReLU(),
        nn.Linear(100, class_count),
    )


def load_mnist(inputs, split):
    return feint.load_data(inputs / "mnist", split=split)


def load_digit_pairs(inputs, split):
    """A hundred classes: two digits side by side, at half their width."""
    data = load_mnist(inputs, split)
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    images = nn.functional.avg_pool2d(torch.cat([data.images, data.images[order]], 3), (1, 2))
    return feint.Data((255 * images).round().byte(), 10 * data.labels + data.labels[order])


def load_cifar(inputs, split):
    source = "cifar10" if split == "train" else "cifar10-lossless/test-500.npz"
    data = feint.load_data(inputs / source, split=split)
    return feint.Data(data.pixels[:], data.labels)


@dataclass(frozen=True)
class ZooEntry:
    """`build` returns an untrained network if `training` has arguments for `harden`, or else loads one."""

    build: Callable
    load_data: Callable
    linf: float
    l2: float
    training: dict | None = None


def load_published(load, file_name):
    return lambda inputs: load(inputs / "models" / file_name)


CIFAR_CNN = partial(build_narrow_cnn, channel_count=3, feature_count=32 * 8 * 8)
PGD = {"against": "per-image", "method": "pgd", "attack_steps": 3}
TUNING_HALF = {
    "mnist-one-step": ZooEntry(
        build_narrow_cnn, load_mnist, 0.3, 1.5, PGD | {"attack_steps": 1, "steps": 2500}
    ),
    "mnist-certified": ZooEntry(
        build_narrow_cnn, load_mnist, 0.3, 1.5, {"against": "certified", "steps": 2500}
    ),
    "cifar-trades": ZooEntry(CIFAR_CNN, load_cifar, 8 / 255, 0.5, PGD | {"method": "trades", "steps": 700}),
    "pairs-plain": ZooEntry(partial(build_narrow_cnn, 100), load_digit_pairs, 0.04, 0.5, {"steps": 1500}),
    "cifar-resnet2b": ZooEntry(
        load_published(networks.load_resnet_2b, "cifar-resnet2b.safetensors"), load_cifar, 2 / 255, 0.25
    ),
}
TEST_HALF = {
    "mnist-pgd": ZooEntry(build_narrow_cnn, load_mnist, 0.3, 1.5, PGD | {"steps": 1500}),
    "mnist-transformer": ZooEntry(
        networks.build_digit_transformer, load_mnist, 0.1, 1.0, PGD | {"steps": 300}
    ),
    "pairs-pgd": ZooEntry(partial(build_narrow_cnn, 100), load_digit_pairs, 0.1, 1.0, PGD | {"steps": 1000}),
    "cifar-one-step": ZooEntry(
        CIFAR_CNN, load_cifar, 8 / 255, 0.5, {"against": "per-image", "method": "one-step", "steps": 1000}
    ),
    "cifar-cnn-a": ZooEntry(
        load_published(networks.load_cnn_a, "cifar-cnn-a-adv.safetensors"), load_cifar, 2 / 255, 0.25
    ),
    "mnist-trades": ZooEntry(
        load_published(networks.load_trades_cnn, "mnist-trades.safetensors"), load_mnist, 0.3, 1.5
    ),
}
ZOO = TUNING_HALF | TEST_HALF


def load_zoo_model(name, cache_directory, inputs):
    """Return the model and its test set."""
    entry, inputs, file = ZOO[name], Path(inputs), Path(cache_directory) / f"{name}.safetensors"
    test = entry.load_data(inputs, "test")
    if entry.training is None:
        return entry.build(inputs), test
    if not file.exists():
        torch.manual_seed(0)
        train = partial(feint.harden, eps=entry.linf) if "against" in entry.training else feint.train
        model = train(entry.build(), entry.load_data(inputs, "train"), **entry.training)
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(getattr(model, "net", model).state_dict(), file)
    net = entry.build()
    net.load_state_dict(load_file(file))
    return net.eval(), test
