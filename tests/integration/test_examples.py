"""The example scripts and `feint demo` run from end to end, on small networks and few images."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import feint
from feint.cli import demo
from feint.reporting import page

EXAMPLES = Path(__file__).parents[2] / "examples"
INPUT_SHAPES = {"small-cnn": (1, 28, 28), "small-resnet": (3, 32, 32)}


@pytest.fixture(autouse=True)
def _reduce_models_and_data(monkeypatch, digits, test_digits):
    load_model, load_data = feint.load_model, feint.load_data

    def load_linear_model(source, seed=0):
        if source not in INPUT_SHAPES:
            return load_model(source)
        channels, *size = INPUT_SHAPES[source]
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Flatten(), nn.Linear(np.prod(INPUT_SHAPES[source]).item(), 10))
        return feint.Classifier(net, preprocessing=feint.Preprocessing(tuple(size), channels=channels))

    def load_subset(source, *arguments, split=None):
        if not str(source).startswith("mnist-sample"):
            return load_data(source, *arguments, split=split)
        return test_digits[:60] if split == "test" or source.endswith(":test") else digits[:300]

    monkeypatch.setattr(feint, "load_model", load_linear_model)
    monkeypatch.setattr(feint, "load_data", load_subset)
    monkeypatch.setattr(page, "render", lambda _: "")  # the report tests cover it
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def image_directory(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    for index, pixels in enumerate(images):
        class_directory = tmp_path / "images" / ("train" if index < 15 else "test") / str(index % 2)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(class_directory / f"{index}.png")
    return tmp_path / "images"


def run_example(name, *arguments):
    importlib.import_module(name).main([str(argument) for argument in arguments])


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.name)
def test_example_uses_only_public_names(script):
    source = script.read_text()
    assert "from feint" not in source
    assert set(re.findall(r"\bfeint\.(\w+)", source)) <= set(feint.__all__)


@pytest.mark.parametrize(
    ("name", "rate_line_count", "plot_count"),
    [
        ("noise_across_networks", 6, 0),
        ("sequential_immunity", 4, 1),
        ("two_tier_defence", 2, 0),
        ("what_changes_success", 14, 1),
        ("universal_versus_per_image", 3, 0),
    ],
)
def test_mnist_example_prints_its_rates(name, rate_line_count, plot_count, tmp_path, capsys):
    run_example(name, "--data", "mnist-sample", "--size", 0.02, "--out", tmp_path)
    assert len(re.findall(r"^.*\d%.*$", capsys.readouterr().out, re.MULTILINE)) == rate_line_count
    assert len(list(tmp_path.glob("*.png"))) == plot_count


def test_demo_skips_the_photo_if_its_model_is_unavailable(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "PHOTO_MODEL", str(tmp_path / "missing"))
    monkeypatch.setattr(demo, "TRAINING_STEPS", 30)
    monkeypatch.setattr(demo, "HARDENING_STEPS", 10)
    monkeypatch.setattr(demo, "COMPARISON_ARGUMENTS", {"restarts": 1, "steps": 2, "per_image": 2})
    exit_code, stdout, stderr = cli("demo", "--out", tmp_path)
    assert exit_code == 0, stderr
    assert "Skipped" in stdout
    assert stdout.endswith(f"{tmp_path / 'report.html'}\n")
    assert feint.load(tmp_path).scores.rate > 0.5
    assert feint.load(tmp_path / "hardened").before.best_target > 0.5


def test_cifar_example_saves_a_model_that_reproduces_its_scores(image_directory, tmp_path):
    run_example("cifar10", "--data", image_directory, "--steps", 2, "--out", tmp_path)
    result, model = feint.load(tmp_path / "after"), feint.load_model(tmp_path / "hardened")
    expected = [result.scores.confusion(row) for row in range(10)]
    score = result.score(model, feint.load_data(image_directory, split="test"))
    torch.testing.assert_close([score.confusion(row) for row in range(10)], expected)


def test_fine_tuning_example_audits_before_and_after(image_directory, tmp_path, monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create_model(name, **options | {"pretrained": False})
    )
    options = ("--model", "test_resnet", "--size", 16, "--steps", 1, "--audited", 1, "--out", tmp_path)
    run_example("fine_tuning", image_directory / "train", *options)
    for name in ("before", "after"):
        assert feint.load(tmp_path / name).classes == ["0", "1"]
    assert feint.load_model(tmp_path / "hardened").classes == ["0", "1"]
