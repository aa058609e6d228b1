"""Training checkpoints as people save them."""

import argparse
import collections
import enum
import os
import pathlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torchvision import transforms

import feint

IMAGES = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
SOURCE = """
import feint
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(32, 5))
def build_normalized():
    return feint.Classifier(build(), mean=0.5, std=0.5)
"""


class AttributeDict(dict):
    """As Lightning stores hyperparameters."""


class Precision(enum.Enum):
    HALF = 16


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def build_network():
    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(32, 5)).eval()


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def load_checkpoint(tmp_path):
    """Save a checkpoint, and load it into a saved model or into a function of SOURCE."""
    feint.save_model(build_network(), tmp_path / "model")
    (tmp_path / "code.py").write_text(SOURCE)

    def save_and_load(content, source="model", suffix="", **options):
        torch.save(content, tmp_path / "weights.ckpt", **options)
        return feint.load_model(tmp_path / source, weights=f"{tmp_path}/weights.ckpt{suffix}")

    return save_and_load


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_metadata_objects_are_skipped_and_never_run(options, load_checkpoint, tmp_path):
    net = build_network()
    net[3].weight = nn.Parameter(torch.randn(33, 5)[1:].T)  # a strided view with an offset
    checkpoint = {
        "args": argparse.Namespace(lr=0.1, mean=None, std=None, sigma=0.25, output=pathlib.Path("runs")),
        "accuracy": {"mean": np.mean([0.9, 0.8]), "std": 0.05},
        "hyper_parameters": AttributeDict(precision=Precision.HALF, loss=nn.CrossEntropyLoss(), steps={1, 2}),
        "history": collections.defaultdict(list, loss=collections.deque([np.arange(3.0)])),
        "optimizer": torch.optim.Adam(net.parameters()).state_dict(),
        "callback": DirectoryCreator(tmp_path / "created"),
        "state_dict": net.state_dict(keep_vars=True),
    }
    torch.testing.assert_close(load_checkpoint(checkpoint, **options)(IMAGES), net(IMAGES))
    assert not (tmp_path / "created").exists()


def test_truncated_checkpoint_is_refused(tmp_path):
    content = {"args": argparse.Namespace(), "model": feint.load_model("small-cnn").net.state_dict()}
    torch.save(content, tmp_path / "weights.pt", _use_new_zipfile_serialization=False)
    os.truncate(tmp_path / "weights.pt", (tmp_path / "weights.pt").stat().st_size - 4)
    with pytest.raises(feint.InputError, match="damaged"):
        feint.load_model("small-cnn", weights=tmp_path / "weights.pt")


LAYOUTS = {
    "nested_prefix": lambda state, other: {"state_dict": add_prefix("model._orig_mod.backbone.", state)},
    "unusual_key": lambda state, other: {"run": {"network": state}, "rng": torch.get_rng_state()},
    "deepspeed": lambda state, other: {"module": state, "optimizer": {"step": torch.tensor(1)}},
    "criterion": lambda state, other: {"state_dict": state | {"criterion.weight": torch.ones(5)}},
    "sibling": lambda state, other: add_prefix("net.", state) | {"critic.weight": torch.ones(1, 7)},
    "duplicate": lambda state, other: add_prefix("first.", state) | add_prefix("second.", state),
    "ema_entry": lambda state, other: {"state_dict_ema": other, "state_dict": state},
    "ema_module": lambda state, other: add_prefix("ema.module.", other) | add_prefix("student.", state),
    "ema_only": lambda state, other: {"ema": add_prefix("module.", state) | {"n_averaged": torch.tensor(3)}},
    "teacher": lambda state, other: {"teacher": other, "model": state},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trained_weights_are_found(layout, load_checkpoint):
    net = build_network()
    loaded = load_checkpoint(LAYOUTS[layout](net.state_dict(), build_network().state_dict()))
    assert torch.equal(loaded(IMAGES), net(IMAGES))


def test_ambiguous_weights_are_refused_until_a_key_is_given(load_checkpoint):
    student, teacher = build_network(), build_network()
    state = add_prefix("student.", student.state_dict()) | add_prefix("teacher.", teacher.state_dict())
    with pytest.raises(feint.InputError, match=r"'state_dict\.student', 'state_dict\.teacher'"):
        load_checkpoint({"state_dict": state})
    loaded = load_checkpoint({"state_dict": state}, suffix=":state_dict.teacher")
    assert torch.equal(loaded(IMAGES), teacher(IMAGES))


@pytest.mark.parametrize(
    ("key", "shape"), [("head.weight", (2, 9)), ("projection.weight", (2, 5)), ("stem.weight", (3, 1, 1, 1))]
)
def test_adjacent_layer_is_not_dropped(key, shape, load_checkpoint):
    with pytest.raises(feint.InputError, match=key):
        load_checkpoint(add_prefix("backbone.", build_network().state_dict()) | {key: torch.ones(shape)})


def test_pruned_checkpoint_fills_a_plain_network(load_checkpoint):
    net = build_network()
    prune.l1_unstructured(net[3], "weight", 0.5)
    assert torch.equal(load_checkpoint(net.state_dict())(IMAGES), net(IMAGES))


def add_buffers(state, mean_key, std_key, scale=1):
    return state | {mean_key: torch.tensor(MEAN)[:, None, None] * scale, std_key: torch.tensor(STD) * scale}


NORMALIZED_LAYOUTS = {
    "sibling": lambda state: {
        "model": add_buffers(add_prefix("model.", state), "normalizer.new_mean", "normalizer.new_std")
    },
    "sequential": lambda state: add_buffers(add_prefix("1.", state), "0.mean", "0.std"),
    "buffers": lambda state: add_buffers(state, "mu", "sigma"),
    "entries": lambda state: {"model": state, "mean": MEAN, "std": STD},
    "namespace": lambda state: {"model": state, "args": argparse.Namespace(mean=MEAN, std=STD)},
    "transform": lambda state: {
        "model": state,
        "transform": transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)]),
    },
}


@pytest.mark.parametrize("layout", NORMALIZED_LAYOUTS)
def test_stored_normalization_is_applied_or_refused(layout, load_checkpoint):
    net = build_network()
    checkpoint = NORMALIZED_LAYOUTS[layout](net.state_dict())
    expected = net(transforms.Normalize(MEAN, STD)(IMAGES))
    torch.testing.assert_close(load_checkpoint(checkpoint)(IMAGES), expected)
    with pytest.raises(feint.InputError, match=r"stores mean=\[0.1, 0.2, 0.3\]"):
        load_checkpoint(checkpoint, "code.py:build_normalized")


def test_normalization_for_another_pixel_range_is_refused(load_checkpoint):
    with pytest.raises(feint.InputError, match="pixel_mean, pixel_std"):
        load_checkpoint(add_buffers(build_network().state_dict(), "pixel_mean", "pixel_std", scale=255))


def test_normalization_settings_are_not_applied_to_user_code_unasked(load_checkpoint):
    with pytest.raises(feint.InputError, match="normalizes its own input"):
        load_checkpoint(NORMALIZED_LAYOUTS["entries"](build_network().state_dict()), "code.py:build")
