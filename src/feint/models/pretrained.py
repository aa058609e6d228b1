"""Models from timm, Transformers and torchvision, which are imported lazily because each import is slow."""

import importlib
import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from feint.errors import InputError, wrap_input_errors
from feint.models.classifier import Classifier
from feint.models.preprocessing import Preprocessing
from feint.rng import create_generator

CONFIG = "config.json"
_TIMM_SHAPE_KEYS = ("input_size", "fixed_input_size")
_TASKS = {"single_label_classification": "multiclass", "multi_label_classification": "multi-label"}
_IMAGE_MODES = {1: "L", 3: "RGB"}
_CHECK_NAME = "Check the name and the network connection."


def load_hub_model(name: str) -> Classifier:
    """Load a timm or Transformers model by its repository id."""
    from huggingface_hub import hf_hub_download

    with _explain_denied_access(name):
        try:
            with wrap_input_errors(f"Cannot download {name}, and there is no such directory", _CHECK_NAME):
                config = Path(hf_hub_download(name, CONFIG))
        except InputError:
            # timm has these configurations built in, so its own cache holds only the weights.
            if name.startswith("timm/") and (registered := find_timm_name(name.removeprefix("timm/"))):
                return _load_timm_registry(registered, name)
            raise
        return _load_config(config, name, name, f"hf-hub:{name}")


@contextmanager
def _explain_denied_access(name: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    login = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except InputError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, RepositoryNotFoundError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, GatedRepoError):
            raise InputError(f"{name} is a gated repository. Request access, then {login}.") from error
        if cause:
            raise InputError(
                f"Cannot download {name}: there is no such directory or public repository. "
                f"Check the name; for a private repository, {login}."
            ) from error
        raise


def load_directory(directory: Path, name: str) -> Classifier:
    """Load a directory that timm or Transformers saved."""
    return _load_config(directory / CONFIG, name, str(directory), f"local-dir:{directory}")


def find_timm_name(name: str) -> str | None:
    """Return the current name of a timm model with published weights, such as `resnet18`, or None."""
    from timm.models._registry import get_deprecated_models, list_pretrained

    name = get_deprecated_models().get(name) or name
    is_known = any(name in (tagged, tagged.partition(".")[0]) for tagged in list_pretrained())
    return name if is_known else None


def load_timm_model(name: str) -> Classifier:
    """Load a model by the name that `find_timm_name` returned."""
    from timm.models._registry import get_pretrained_cfg

    config = get_pretrained_cfg(name)
    repository = (config and config.hf_hub_id) or name
    if repository.startswith("timm/"):
        return load_hub_model(repository)
    with _explain_denied_access(repository):  # a URL, or a repository in another library's format
        return _load_timm_registry(name, name)


def _load_timm_registry(registered_name: str, name: str) -> Classifier:
    with wrap_input_errors(f"Cannot download {name}", _CHECK_NAME), redirect_stdout(sys.stderr):
        return _load_timm(name, registered_name, {"architecture": registered_name.partition(".")[0]})


def is_model_directory(directory: Path) -> bool:
    """Whether timm or Transformers saved a model with its preprocessing there."""
    with suppress(OSError, ValueError, TypeError):
        config = json.loads((directory / CONFIG).read_bytes())
        return "architecture" in config or (directory / "preprocessor_config.json").exists()
    return False


def _load_config(file: Path, name: str, source: str, timm_source: str) -> Classifier:
    """Both timm and Transformers describe a model in `config.json`; its keys identify the library."""
    with wrap_input_errors(f"Cannot load {name}"):
        config = json.loads(file.read_bytes())
        is_timm = "architecture" in config
        return _load_timm(name, timm_source, config) if is_timm else _load_transformers(name, source)


def load_torchvision_model(name: str) -> Classifier:
    """`name` is a model such as `resnet18`, or one with its weights: `resnet18.IMAGENET1K_V1`."""
    from torchvision import models

    architecture, _, tag = name.partition(".")
    with wrap_input_errors(f"Cannot load torchvision/{name}", _CHECK_NAME):
        weights = models.get_model_weights(architecture)[tag.upper() or "DEFAULT"]
        preset = weights.transforms()
        size, resize = (preset.crop_size[0],) * 2, (preset.resize_size[0],) * 2
        with redirect_stdout(sys.stderr):  # torchvision prints download progress to stdout
            net = models.get_model(architecture, weights=weights)
    model = Classifier(
        net,
        mean=preset.mean,
        std=preset.std,
        classes=weights.meta["categories"],
        preprocessing=Preprocessing(size, resize, interpolation=preset.interpolation.value),
        output="logits",
        name=f"torchvision/{name}",
    )
    # Loading weights sets these, so `build_untrained` needs them as arguments.
    arguments = {key: getattr(net, key) for key in ("transform_input", "aux_logits") if hasattr(net, key)}
    arguments |= {"init_weights": False} if arguments else {}  # Inception and GoogLeNet warn without it
    arguments |= {"image_size": net.image_size} if hasattr(net, "class_token") else {}
    model.architecture = {"library": "torchvision", "name": architecture, "arguments": arguments}
    return model


def build_untrained(architecture: dict[str, Any]) -> nn.Module:
    """Build the network of a saved directory, without any download."""
    library, name, arguments = (architecture[key] for key in ("library", "name", "arguments"))
    net: nn.Module
    if library == "timm":
        import timm

        if not timm.is_model(name):
            raise InputError(f"timm {timm.__version__} has no model {name!r}. Upgrade timm.")
        net = timm.create_model(name, pretrained=False, **arguments)
    elif library == "torchvision":
        from torchvision import models

        net = models.get_model(name, weights=None, **arguments)
    else:
        transformers = _import_transformers()
        config = transformers.CONFIG_MAPPING[name].from_dict(arguments)
        net = transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=False)
    return net


def describe_transformers_model(net: Any) -> dict[str, Any]:
    """Return the architecture of a Transformers model, by its configuration."""
    arguments = json.loads(net.config.to_json_string(use_diff=False))
    arguments.pop("_name_or_path", None)
    arguments["architectures"] = [type(net).__name__]  # DeiT has two classifier classes
    return {"library": "transformers", "name": net.config.model_type, "arguments": arguments}


def _name_binary_classes(names: Sequence[str] | None) -> Sequence[str] | None:
    """One logit stands for two classes, of which libraries name only the positive one."""
    return [f"not {names[0]}", names[0]] if names and len(names) == 1 else names


def _load_timm(name: str, source: str, config: dict[str, Any]) -> Classifier:
    import timm
    from timm.data.config import resolve_model_data_config
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    net: Any = timm.create_model(source, pretrained=True)
    if not net.num_classes:
        raise InputError(f"{name} has no classifier head; choose a fine-tuned model.")
    names = net.pretrained_cfg.get("label_names")
    if names and (descriptions := net.pretrained_cfg.get("label_descriptions")):
        is_by_name = isinstance(descriptions, dict)
        names = [descriptions.get(label, label) for label in names] if is_by_name else descriptions
    background = ["background"] if net.num_classes == 1001 else []
    if not names and (subset := infer_imagenet_subset({"num_classes": net.num_classes - len(background)})):
        names = [*background, *ImageNetInfo(subset).label_descriptions()]
    data_config = resolve_model_data_config(net)
    has_border = data_config["crop_mode"] == "border"
    channels, height, width = data_config["input_size"]
    preprocessing = Preprocessing(
        size=(height, width),
        resize=(math.floor(height / data_config["crop_pct"]), math.floor(width / data_config["crop_pct"])),
        fit={"squash": "stretch", "border": "inside"}.get(data_config["crop_mode"], "shorter"),
        interpolation=data_config["interpolation"],
        channels=channels,
        fill=tuple(round(255 * mean) if has_border else 0 for mean in data_config["mean"]),
    )
    model = Classifier(
        net,
        mean=data_config["mean"],
        std=data_config["std"],
        classes=_name_binary_classes(names),
        preprocessing=preprocessing,
        output="logits",
        task="binary" if net.num_classes == 1 else None,
        name=name,
    )
    arguments = (config.get("model_args") or {}) | {"num_classes": net.num_classes}
    # timm derives in_chans and img_size from these, and the default tag may have other values.
    overlay = {key: net.pretrained_cfg[key] for key in _TIMM_SHAPE_KEYS if key in net.pretrained_cfg}
    arguments["pretrained_cfg_overlay"] = overlay
    model.architecture = {"library": "timm", "name": config["architecture"], "arguments": arguments}
    return model


def _load_transformers(name: str, source: str) -> Classifier:
    transformers = _import_transformers()
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    net, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
        source, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    if loading_info["missing_keys"]:  # Transformers would continue with a random head
        raise InputError(f"{name} lacks {min(loading_info['missing_keys'])}; choose a fine-tuned classifier.")
    if net.config.problem_type == "regression":
        raise InputError(
            f"{name} has problem_type='regression', so its outputs are not class scores. "
            "Wrap it in feint.Classifier with an output= function that turns them into logits."
        )
    if (channel_count := getattr(net.config, "num_channels", 3)) not in _IMAGE_MODES:
        raise InputError(f"{name} has num_channels={channel_count}; wrap it in a Classifier for tensors.")
    # Processors rescale and normalize in several ways, so mean and std are measured on black and white.
    probes = [Image.new(_IMAGE_MODES[channel_count], (400, 400), color) for color in ("black", "white")]
    black, white = processor(probes, return_tensors="pt")["pixel_values"].double().flatten(2).median(2).values
    model = Classifier(
        net,
        mean=-black / (white - black),
        std=1 / (white - black),
        classes=_name_binary_classes([net.config.id2label[index] for index in range(net.config.num_labels)]),
        preprocessing=_convert_processor(processor, channel_count),
        output="logits",
        task="binary" if net.config.num_labels == 1 else _TASKS.get(net.config.problem_type),
        name=name,
    )
    _check_processor(processor, model)
    model.architecture = describe_transformers_model(net)
    return model


def _convert_processor(processor: Any, channel_count: int) -> Preprocessing:
    shorter = processor.size.get("shortest_edge")
    resize = size = (shorter, shorter) if shorter else (processor.size["height"], processor.size["width"])
    fit = "shorter" if shorter else "stretch"
    if getattr(processor, "do_center_crop", False):
        size = (processor.crop_size["height"], processor.crop_size["width"])
    if shorter and getattr(processor, "crop_pct", None):  # ConvNeXt's rule, which ResNet and RegNet share
        if shorter < 384:
            resize = (int(shorter / processor.crop_pct),) * 2
        else:
            fit = "stretch"
    if shorter and type(processor).__name__.startswith("Levit"):
        resize = (int(256 / 224 * shorter),) * 2
    interpolation = Image.Resampling(processor.resample).name.lower()
    return Preprocessing(size, resize, fit, interpolation, channel_count, transformers=True)


def _check_processor(processor: Any, model: Classifier) -> None:
    """Refuse a processor whose output differs from that of the model's `Preprocessing`."""
    assert model.preprocessing
    pixels = torch.randint(256, (301, 410, 3), dtype=torch.uint8, generator=create_generator(0))
    image = Image.fromarray(pixels.numpy()).convert(_IMAGE_MODES[model.preprocessing.channels])
    expected = processor(image, return_tensors="pt")["pixel_values"]
    actual = model.normalize(model.preprocessing(image)[None] / 255)
    if actual.shape != expected.shape or (actual - expected).abs().mean() > 0.01 * expected.std():
        raise InputError(
            f"feint cannot reproduce the {type(processor).__name__} of {model.name}. "
            "Wrap the model in feint.Classifier with its preprocessing, or attack tensors."
        )


def _import_transformers() -> Any:
    with wrap_input_errors("This model needs the transformers extra", "Run: pip install transformers"):
        return importlib.import_module("transformers")
