"""Loading, saving and training models."""

import copy
import json
import pathlib
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from torch import nn

import feint

SOURCE = """
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(784, 10)
    def forward(self, x):
        return self.head(x.view(len(x), -1))
def build():
    return Net()
"""


def assert_round_trip(model, image, directory):
    feint.save_model(model, directory)
    loaded = feint.load_model(directory)
    assert (loaded.classes, loaded.preprocessing) == (model.classes, model.preprocessing)
    images = feint.load_images(image, model)
    torch.testing.assert_close(loaded(images), model(images))


def test_training_learns_and_returns_a_copy(net, test_digits):
    untrained, test_digits = feint.load_model("small-cnn"), test_digits[::4]
    assert feint.evaluate(untrained, test_digits).accuracy < 0.3
    correct_count = (net(test_digits.images).argmax(1) == test_digits.labels).sum()
    assert feint.evaluate(net, test_digits).accuracy.hits == correct_count > 450
    assert type(net) is nn.Sequential
    assert not net.training


@pytest.mark.parametrize("classes", [{"cat", "dog"}, {"dog": 1, "cat": 0}, {0: "cat", 1: "dog"}])
def test_classes_without_the_order_of_the_scores_are_refused(classes):
    with pytest.raises(feint.InputError, match="order of the scores"):
        feint.Classifier(nn.Flatten(), classes=classes)
    assert feint.Classifier(nn.Flatten(), classes={"cat": 0, "dog": 1}).classes == ["cat", "dog"]


def test_numpy_function_returns_labels_or_scores():
    images = torch.zeros(2, 1, 4, 4)
    assert feint.Classifier(lambda _: np.array(["a", "b"])).net(images) == ["a", "b"]
    assert feint.Classifier(lambda _: np.eye(2))(images).tolist() == [[1, 0], [0, 1]]


def test_classifier_round_trips(photo_model, cat, tmp_path):
    assert_round_trip(photo_model, cat, tmp_path)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {f"module.{key}": value for key, value in state.items()},
        lambda state: {f"_orig_mod.{key}": value for key, value in state.items()},
        lambda state: {"epoch": 3, "state_dict": {f"model.{key}": value for key, value in state.items()}},
    ],
)
def test_wrapped_state_dicts_load(wrap, net, digits, tmp_path):
    torch.save(wrap(net.state_dict()), tmp_path / "w.pt")
    assert torch.equal(
        feint.load_model("small-cnn", weights=tmp_path / "w.pt")(digits.get_sample()),
        net(digits.get_sample()),
    )


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_pickled_code_never_runs(tmp_path):
    torch.save({"state_dict": FileCreator(tmp_path / "ran")}, tmp_path / "w.pt")
    with pytest.raises(feint.InputError, match="never unpickles"):
        feint.load_model("small-cnn", weights=tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_partial_weights_are_refused(net, tmp_path):
    save_file(dict(list(net.state_dict().items())[1:]), tmp_path / "w.safetensors")
    with pytest.raises(feint.InputError, match=r"lacks '0\.weight'"):
        feint.load_model("small-cnn", weights=tmp_path / "w.safetensors")


def test_user_code_trains_saves_and_loads(digits, tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    trained = feint.train(feint.load_model(f"{tmp_path}/mine.py:build"), digits, steps=5)
    feint.save_model(trained, tmp_path / "out")
    assert torch.equal(feint.load_model(tmp_path / "out")(digits.get_sample()), trained(digits.get_sample()))


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timm_directory_reproduces_its_transform(mode, cat, tmp_path):
    net = timm.create_model("test_resnet", num_classes=3).eval()
    net.pretrained_cfg |= {"crop_mode": mode, "crop_pct": 0.9, "input_size": (3, 64, 64)}
    timm.models._hub.save_for_hf(
        net, tmp_path / "in", {"label_names": ["a", "b", "c"]}, safe_serialization=True
    )
    model = feint.load_model(tmp_path / "in")
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(net))(cat)[None]
    torch.testing.assert_close(model(feint.load_images(cat, model)), net(expected))
    assert model.classes == ["a", "b", "c"]
    assert_round_trip(model, cat, tmp_path / "out")


SQUARE = {"height": 64, "width": 64}
PROCESSORS = {
    "ConvNext": {"size": {"shortest_edge": 64}, "crop_pct": 0.875},
    "ViT": {"size": SQUARE},
    "Levit": {"size": {"shortest_edge": 64}, "crop_size": SQUARE},
    "EfficientNet": {"size": SQUARE},  # which normalizes twice
}


def save_transformers_directory(directory, family, settings):
    torch.manual_seed(0)
    names = {"id2label": {0: "cat", 1: "daisy"}}
    if family == "ViT":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.ViTConfig(image_size=64, **sizes, **names)
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **names)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(directory)
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    processor.save_pretrained(directory)
    return transformers.AutoImageProcessor.from_pretrained(directory)  # 5.0 has two classes for each family


def test_irreproducible_processor_is_refused(tmp_path):
    save_transformers_directory(tmp_path, "MobileViT", {})  # which swaps red and blue
    with pytest.raises(feint.InputError, match="cannot reproduce the MobileViT"):
        feint.load_model(tmp_path)


@pytest.mark.parametrize("family", PROCESSORS)
def test_transformers_directory_reproduces_its_processor(family, cat, tmp_path):
    processor = save_transformers_directory(tmp_path / "in", family, PROCESSORS[family])
    model = feint.load_model(tmp_path / "in")
    expected = processor(cat, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(model.normalize(feint.load_images(cat, model)), expected)
    result = feint.attack(model, cat, eps=0.2, steps=5)
    assert model.classes == ["cat", "daisy"]
    assert result.history.loss[-1] < result.history.loss[0]
    assert_round_trip(model, cat, tmp_path / "out")


def test_torchvision_model_reproduces_its_transform(cat, tmp_path, monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    net = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: copy.deepcopy(net.state_dict()))
    model = feint.load_model("torchvision/squeezenet1_1")
    torch.testing.assert_close(model(feint.load_images(cat, model)), net(weights.transforms()(cat)[None]))
    assert model.classes[985] == "daisy"
    assert_round_trip(model, cat, tmp_path)


def test_mnasnet_round_trips(tmp_path, monkeypatch):
    state = torchvision.models.mnasnet0_5().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    feint.save_model(feint.load_model("torchvision/mnasnet0_5"), tmp_path)
    torch.testing.assert_close(feint.load_model(tmp_path).net.state_dict(), state)


def save_tiny_vit(directory, **options):
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=32,
        **options,
    )
    net = transformers.ViTForImageClassification(config).eval()
    statistics = [0.4] * config.num_channels
    processor = transformers.ViTImageProcessor(size=32, image_mean=statistics, image_std=statistics)
    net.save_pretrained(directory)
    processor.save_pretrained(directory)
    return net, transformers.AutoImageProcessor.from_pretrained(directory)


def test_single_logit_grayscale_transformers_model(cat, tmp_path):
    net, processor = save_tiny_vit(tmp_path, id2label={0: "cat"}, num_channels=1)
    model = feint.load_model(tmp_path)
    assert (model.task, model.classes) == ("binary", ["not cat", "cat"])
    pixels = processor(cat.convert("L"), return_tensors="pt")
    torch.testing.assert_close(model(feint.load_images(cat, model)), net(**pixels).logits)


def test_problem_type_sets_the_task(tmp_path):
    save_tiny_vit(tmp_path, problem_type="multi_label_classification")
    assert feint.load_model(tmp_path).task == "multi-label"
    save_tiny_vit(tmp_path, problem_type="regression")
    with pytest.raises(feint.InputError, match="problem_type='regression'"):
        feint.load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gcvit_tiny", "gcvit_tiny"),
        ("xception", "legacy_xception"),
        ("tf_efficientnet_b0_ns", "tf_efficientnet_b0.ns_jft_in1k"),
        ("timm/resnet18.a1_in1k", "resnet18.a1_in1k"),
    ],
)
def test_timm_names_load_without_the_hub_configuration(name, expected, monkeypatch):
    create_model = mock.Mock(return_value=timm.create_model("test_resnet", num_classes=3))
    monkeypatch.setattr(timm, "create_model", create_model)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=OSError("offline")))
    feint.load_model(name)
    create_model.assert_called_once_with(expected, pretrained=True)


def test_gated_repository_advises_logging_in(monkeypatch):
    error = huggingface_hub.errors.GatedRepoError("401", response=mock.Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(feint.InputError, match=r"gated repository.*HF_TOKEN"):
        feint.load_model("example/gated")


def test_newer_format_version_is_refused(net, tmp_path):
    feint.save_model(net, tmp_path)
    config = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(config | {"format": 99}))
    with pytest.raises(feint.InputError, match="Upgrade feint"):
        feint.load_model(tmp_path)
