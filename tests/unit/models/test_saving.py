"""A saved model opens again with the same outputs and metadata, also after a kill during the save."""

import errno
import itertools
import json
import os
import shutil

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import feint
from feint.io.directories import write_directory_atomically
from feint.models.state_keys import rename_attribute_keys

SOURCE = """
import feint
import torch
from torch import nn
from torch.nn.utils import prune

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.activation, self.head = nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, 3)
        self.scale = 1.0
    def forward(self, images):
        return self.head(self.activation(self.hidden(images.flatten(1)))) * self.scale

def build():
    return Net()
def build_normalized():
    return feint.Classifier(Net(), mean=0.25, std=0.5)
def build_nested(mean=0.25):
    return feint.Classifier(feint.Classifier(Net(), mean=mean, std=0.5), output=lambda scores: scores[:, 1:])
def build_nested_with_other_mean():
    return build_nested(0.5)
def build_with_output():
    return feint.Classifier(Net(), output=lambda outputs: outputs[:, 1:])
def build_lazy():
    net = Net()
    net.hidden = nn.LazyLinear(8)
    return net
def build_scripted():
    return torch.jit.trace(Net(), torch.zeros(2, 3, 4, 4))
def build_pruned():
    net = Net()
    prune.identity(net.hidden, "weight")
    return net
"""
METADATA = {
    "mean": [0.1, 0.2, 0.3],
    "std": 0.5,
    "classes": ["a", "b", "c"],
    "preprocessing": feint.Preprocessing((4, 4), (5, 5)),
    "output": "logits",
    "task": "multiclass",
    "max_batch_size": 7,
}
IMAGES = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
LARGE_IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "code.py").write_text(SOURCE)
    return f"{tmp_path}/code.py"


def build_sequential():
    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(32, 3)).eval()


def wrap_with_metadata(net):
    model = feint.Classifier(net, **METADATA)
    model.training_fingerprints = torch.tensor([-(2**63), 5, 2**63 - 1])
    return model


def get_metadata(model):
    values = {key: getattr(model, key) for key in (*METADATA, "training_fingerprints")}
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in values.items()}


def save_and_load(model, directory):
    feint.save_model(model, directory)
    return feint.load_model(directory)


def test_metadata_round_trips(tmp_path):
    model = wrap_with_metadata(build_sequential())
    assert get_metadata(save_and_load(model, tmp_path)) == get_metadata(model)


@pytest.mark.parametrize("weights", ["saved", "saved/model.safetensors"])
def test_weights_directory_carries_metadata(weights, source, tmp_path):
    model = wrap_with_metadata(feint.load_model(f"{source}:build", seed=1).net)
    feint.save_model(model, tmp_path / "saved")
    loaded = feint.load_model(f"{source}:build", weights=tmp_path / weights)
    assert get_metadata(loaded) == get_metadata(model)
    assert torch.equal(loaded(IMAGES), model(IMAGES))


def test_weights_directory_that_contradicts_user_code_is_refused(source, tmp_path):
    feint.save_model(wrap_with_metadata(feint.load_model(f"{source}:build").net), tmp_path / "saved")
    with pytest.raises(feint.InputError, match=r"has mean=\[0.25\], but .* was saved with mean="):
        feint.load_model(f"{source}:build_normalized", weights=tmp_path / "saved")


@pytest.mark.parametrize(
    "unwrap",
    [feint.Classifier, lambda model: feint.Classifier(model.net)],
)
def test_wrapping_or_unwrapping_keeps_task_output_and_training_set(unwrap, tmp_path):
    model = feint.Classifier(build_sequential(), output="logits", task="multi-label")
    model.trained_on, model.training_fingerprints = "digest", torch.tensor([5])
    actual = unwrap(save_and_load(model, tmp_path))
    assert (actual.output, actual.task, actual.trained_on) == ("logits", "multi-label", "digest")
    assert actual.training_fingerprints.tolist() == [5]
    assert feint.Classifier(actual.net, task="multiclass").task == "multiclass"
    assert feint.Classifier(model.net).task is None  # the caller's own network is not marked


def test_nested_classifier_is_saved_with_its_normalization(tmp_path):
    inner = feint.Classifier(build_sequential(), mean=0.25, std=0.5)
    model = feint.Classifier(inner, classes=["a", "b", "c"])
    model.training_fingerprints = torch.tensor([5])
    loaded = save_and_load(model, tmp_path)
    assert torch.equal(loaded(IMAGES), model(IMAGES))
    assert (loaded.classes, loaded.training_fingerprints.tolist()) == (["a", "b", "c"], [5])
    assert inner.classes is None


def test_nested_classifier_that_needs_code_opens_only_with_its_normalization(source, tmp_path):
    model, directory = feint.load_model(f"{source}:build_nested", seed=1), tmp_path / "saved"
    feint.save_model(model, directory)
    assert torch.equal(feint.load_model(f"{source}:build_nested", weights=directory)(IMAGES), model(IMAGES))
    for function in ("build_with_output", "build_nested_with_other_mean"):
        with pytest.raises(feint.InputError, match=r"contains a Classifier with mean=\[0.25\]"):
            feint.load_model(f"{source}:{function}", weights=directory)


def test_user_code_completes_a_saved_bare_module(source, tmp_path):
    feint.save_model(feint.load_model(f"{source}:build").net, tmp_path / "saved")
    assert feint.load_model(f"{source}:build_normalized", weights=tmp_path / "saved").mean.item() == 0.25


def test_weights_directory_overrides_another_directory(tmp_path):
    model = wrap_with_metadata(build_sequential())
    feint.save_model(model, tmp_path / "new")
    feint.save_model(feint.Classifier(build_sequential(), mean=0.9, classes="xyz"), tmp_path / "old")
    assert get_metadata(feint.load_model(tmp_path / "old", weights=tmp_path / "new")) == get_metadata(model)


def test_other_weights_clear_training_fingerprints(tmp_path):
    feint.save_model(wrap_with_metadata(build_sequential()), tmp_path)
    torch.save(build_sequential().state_dict(), tmp_path / "other.pt")
    assert feint.load_model(tmp_path, weights=tmp_path / "other.pt").training_fingerprints.tolist() == []


NETWORK_VARIANTS = {
    "pruned": lambda net: prune.l1_unstructured(net[3], "weight", 0.5),
    "weight_norm": lambda net: parametrizations.weight_norm(net[3]),
    "spectral_norm": lambda net: parametrizations.spectral_norm(net[0]),
    "hook_spectral_norm": lambda net: nn.utils.spectral_norm(net[3]),
    "float64": lambda net: net.double(),
    "float16": lambda net: net.half(),
    "mixed_precision": lambda net: net.bfloat16()[1].float(),
}


@pytest.mark.parametrize("variant", NETWORK_VARIANTS)
def test_network_variants_round_trip_exactly(variant, tmp_path):
    net = build_sequential()
    NETWORK_VARIANTS[variant](net)
    state = {key: value.clone() for key, value in net.train().state_dict().items()}
    loaded = save_and_load(net, tmp_path)
    torch.testing.assert_close(dict(net.state_dict()), state, rtol=0, atol=0)
    torch.testing.assert_close(loaded(IMAGES), feint.Classifier(net).eval()(IMAGES), rtol=0, atol=0)


def test_data_parallel_is_saved_as_its_network(tmp_path):
    net = build_sequential()
    assert torch.equal(save_and_load(nn.DataParallel(net), tmp_path).cpu()(IMAGES), net.cpu()(IMAGES))


@pytest.mark.parametrize("function", ["build", "build_pruned"])
def test_pruned_weights_fit_code_with_or_without_pruning(function, source, tmp_path):
    net = feint.load_model(f"{source}:build", seed=1).net
    prune.l1_unstructured(net.hidden, "weight", 0.5)
    feint.save_model(net, tmp_path / "saved")
    assert torch.equal(
        feint.load_model(f"{source}:{function}", weights=tmp_path / "saved")(IMAGES), net(IMAGES)
    )


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("function", ["build_lazy", "build_scripted", "build_pruned"])
def test_user_network_opens_after_it_was_called(function, source, tmp_path):
    model = feint.load_model(f"{source}:{function}", seed=1)
    expected = model(IMAGES)
    assert torch.equal(save_and_load(model, tmp_path / "saved")(IMAGES), expected)


def test_output_function_comes_from_user_code(source, tmp_path):
    model = feint.load_model(f"{source}:build_with_output", seed=1)
    assert save_and_load(model, tmp_path / "saved").output(torch.eye(3)).shape == (3, 2)
    with pytest.raises(feint.InputError, match="function as output="):
        feint.load_model(f"{source}:build", weights=tmp_path / "saved")


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net, "activation", nn.Tanh()),
        lambda net: setattr(net, "scale", 2.0),
        lambda net: net.head.register_forward_hook(lambda module, inputs, outputs: -outputs),
    ],
)
def test_changed_user_network_does_not_open_as_the_original(change, source, tmp_path):
    model = feint.load_model(f"{source}:build")
    change(model.net)
    with pytest.raises(feint.InputError, match="Name the code"):
        save_and_load(model, tmp_path / "saved")


def test_plain_function_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(feint.InputError, match="no weights to save"):
        feint.save_model(feint.Classifier(lambda images: images.mean((2, 3))), tmp_path / "a/b")
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def timm_model(tmp_path):
    """A ViT whose input size is not that of its architecture."""
    config = {"input_size": [3, 32, 32], "fixed_input_size": True, "num_classes": 3}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "test_vit", "pretrained_cfg": config}))
    save_file(
        timm.create_model("test_vit", img_size=32, num_classes=3).state_dict(), tmp_path / "model.safetensors"
    )
    return feint.load_model(tmp_path)


def test_library_model_with_a_new_head_round_trips(timm_model, tmp_path):
    timm_model.net.head = nn.Linear(timm_model.net.head.in_features, 5)
    assert torch.equal(save_and_load(timm_model, tmp_path / "saved")(LARGE_IMAGES), timm_model(LARGE_IMAGES))


def test_library_model_with_a_new_layer_does_not_open_as_the_original(timm_model, tmp_path):
    timm_model.net.blocks[0].mlp.act = nn.ReLU()
    with pytest.raises(feint.InputError, match="Name the code"):
        save_and_load(timm_model, tmp_path / "saved")


def test_timm_directory_without_a_stored_input_size_opens(timm_model, tmp_path):
    feint.save_model(timm_model, tmp_path / "saved")
    config = json.loads((tmp_path / "saved/model.json").read_text())
    config["architecture"]["arguments"] = {"num_classes": 3}
    (tmp_path / "saved/model.json").write_text(json.dumps(config))
    assert torch.equal(feint.load_model(tmp_path / "saved")(LARGE_IMAGES), timm_model(LARGE_IMAGES))


def test_bare_timm_network_round_trips(tmp_path):
    net = timm.create_model("test_vit", img_size=32, in_chans=1, num_classes=3).eval()
    assert torch.equal(save_and_load(net, tmp_path)(LARGE_IMAGES[:, :1]), net(LARGE_IMAGES[:, :1]))


@pytest.mark.parametrize(
    ("family", "options"), [("ViT", {"intermediate_size": 16}), ("Dinov2", {"use_swiglu_ffn": True})]
)
def test_transformers_model_is_stored_with_checkpoint_keys(family, options, tmp_path):
    config = getattr(transformers, f"{family}Config")(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=16, **options
    )
    net = transformers.AutoModelForImageClassification.from_config(config).eval()
    net.classifier = nn.Linear(net.classifier.in_features, 5)
    net.save_pretrained(tmp_path / "library")
    loaded = save_and_load(net, tmp_path / "saved")
    expected_keys, actual_keys = (
        set(load_file(tmp_path / name / "model.safetensors")) for name in ("library", "saved")
    )
    assert actual_keys == expected_keys
    assert torch.equal(loaded(LARGE_IMAGES), net(LARGE_IMAGES).logits)
    save_file(net.state_dict(), tmp_path / "saved/model.safetensors")
    assert torch.equal(feint.load_model(tmp_path / "saved")(LARGE_IMAGES), net(LARGE_IMAGES).logits)


def test_attribute_keys_are_renamed_as_transformers_saves_them(tmp_path):
    config = transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1], num_heads=[2], window_size=2)
    net = transformers.SwinForImageClassification(config)
    net.save_pretrained(tmp_path)
    assert set(rename_attribute_keys(net.state_dict())) == set(load_file(tmp_path / "model.safetensors"))


def snapshot_before_each_operation(monkeypatch, directory, snapshot_root):
    """Copy `directory` as a kill before each rename or deletion would leave it; return the list of copies."""
    snapshots = []

    def wrap(operation):
        def copy_and_call(*arguments, **options):
            snapshots.append(shutil.copytree(directory, snapshot_root / str(len(snapshots))))
            return operation(*arguments, **options)

        return copy_and_call

    for name in ("rename", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, wrap(getattr(os, name)))
    return snapshots


def test_kill_at_any_point_of_a_save_leaves_one_version(tmp_path, monkeypatch):
    old, new = (feint.Classifier(build_sequential(), mean=mean) for mean in (0.25, 0.5))
    feint.save_model(old, tmp_path / "model")
    with monkeypatch.context() as patch:
        snapshots = snapshot_before_each_operation(patch, tmp_path / "model", tmp_path / "kills")
        feint.save_model(new, tmp_path / "model")
    interrupted = next(path for path in snapshots if not (path / "model.safetensors").exists())
    with monkeypatch.context() as patch:  # the recovery can be killed too
        recovery_snapshots = snapshot_before_each_operation(patch, interrupted, tmp_path / "recovery")
        feint.load_model(interrupted)
    versions = set()
    for directory in (*snapshots, *recovery_snapshots):
        loaded = feint.load_model(directory)
        versions.add(loaded.mean.item())
        assert torch.equal(loaded(IMAGES), (old if loaded.mean == 0.25 else new)(IMAGES))
        feint.save_model(new, directory)
        assert list(directory.glob(".feint-*")) == []
    assert versions == {0.25, 0.5}


@pytest.mark.parametrize("failing_call", range(5))
def test_failed_rename_restores_the_directory_and_advises_resuming(failing_call, tmp_path, monkeypatch):
    feint.save_model(build_sequential(), tmp_path)
    (tmp_path / "checkpoint-0.safetensors").touch()
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    rename, call_indices = os.rename, itertools.count()

    def rename_or_fail(*arguments):
        if next(call_indices) == failing_call:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(*arguments)

    monkeypatch.setattr(os, "rename", rename_or_fail)
    with pytest.raises(feint.InputError, match=r"Free some space.*resumes"):
        feint.save_model(build_sequential(), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


def test_save_keeps_the_staging_directory_of_a_concurrent_save(tmp_path):
    with write_directory_atomically(tmp_path) as scratch:
        (scratch / "first").write_text("complete")
        feint.save_model(build_sequential(), tmp_path)
    assert (tmp_path / "first").read_text() == "complete"


def test_journal_cannot_name_files_outside_its_directory(tmp_path):
    feint.save_model(build_sequential(), tmp_path / "model")
    (tmp_path / "outside").touch()
    journal = {"archive": 1, "written": ["../outside", str(tmp_path / "outside")], "moved": []}
    (tmp_path / "model/.feint-journal").write_text(json.dumps(journal))
    feint.load_model(tmp_path / "model")
    assert (tmp_path / "outside").exists()
