import gc
import os

import pytest
import torch
from hypothesis import settings
from PIL import Image
from torch import nn

import feint
from feint.cli.main import main
from feint.data.sources import SAMPLES

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    gc.set_threshold(50_000)  # a full collection scans all of torch's objects
    config.addinivalue_line("markers", "gpu: requires a CUDA device; run with `pytest -m gpu`")
    if config.option.markexpr != "gpu":  # the other tests compare with exact CPU results
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device and `pytest -m gpu`")


def clear_training_fingerprints(network):
    """Most tests do not depend on whether their images were held out."""
    feint.Classifier(network).training_fingerprints = torch.empty(0, dtype=torch.long)
    return network


@pytest.fixture(scope="session")
def digits():
    return feint.load_data("mnist-sample")


@pytest.fixture(scope="session")
def test_digits():
    return feint.load_data("mnist-sample:test")


@pytest.fixture(scope="session")
def net(digits):
    """The small network, briefly trained. Tests must leave it as it is."""
    return clear_training_fingerprints(feint.train(feint.load_model("small-cnn").net, digits, steps=120))


@pytest.fixture(scope="session")
def tiny_net(digits):
    """Far cheaper than `net`, for tests that run many searches."""
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(8 * 6 * 6, 10),
    )
    return clear_training_fingerprints(feint.train(layers, digits, steps=200, lr=0.01))


@pytest.fixture(scope="session")
def cat():
    return Image.open(SAMPLES / "cat.jpg").resize((120, 80))


@pytest.fixture(scope="session")
def photo_model():
    """A random color network with ImageNet-style preprocessing, which the top class leads by little."""
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 4, bias=False),
    )
    layers[-1].weight.data *= 30
    return feint.Classifier(
        layers,
        mean=0.45,
        std=0.25,
        classes=["tabby, tabby cat", "daisy", "<b>$x^$</b>", "toaster"],
        preprocessing=feint.Preprocessing((48, 48), (56, 56), interpolation="bicubic"),
    ).eval()


@pytest.fixture
def cli(capsys):
    """Run the command line, and return its exit code, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
