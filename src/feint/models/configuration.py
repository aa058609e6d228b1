"""`configure_model`: adapt a loaded model to a fine-tuned checkpoint."""

import copy
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from feint.errors import InputError, check_counts, wrap_input_errors
from feint.io.directories import PathLike
from feint.models.classifier import Channels, Classifier
from feint.models.loading import replace_weights
from feint.models.preprocessing import Preprocessing, infer_channel_count
from feint.models.pretrained import build_untrained
from feint.rng import seed_generators


def configure_model(
    model: Classifier,
    *,
    weights: PathLike | None = None,
    size: int | tuple[int, int] | None = None,
    classes: Sequence[str] | PathLike | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    output: str | None = None,
    task: str | None = None,
    max_batch_size: int | None = None,
) -> Classifier:
    """Replace what a loaded model's source states, as fine-tuning requires. None keeps a value.

    Args:
        model: A model from `load_model`. It is modified in place.
        weights: As in `load_model`. They may be from training at `size`.
        size: The input size, as one number or `(height, width)`. The crop fraction is kept. A network with a
            fixed input size, such as a ViT, is rebuilt; timm resamples a position embedding of another size.
        classes: The class names in output order, or the path of a JSON list or of a text file with one
            name per line.
        mean: The normalization mean, in [0, 1] pixel units.
        std: The normalization standard deviation.
        output: "logits" or "probabilities".
        task: "multiclass" or "binary".
        max_batch_size: The most images in one call of the network.

    Returns:
        `model`, in eval mode.

    Raises:
        InputError: An argument is invalid, or the weights do not fit the network at `size`.
    """
    classes = _read_class_names(classes) if isinstance(classes, str | os.PathLike) else classes
    arguments: dict[str, Any] = {"classes": classes, "mean": mean, "std": std, "output": output, "task": task}
    arguments["max_batch_size"] = max_batch_size
    validated = Classifier(model.net, **arguments)
    size = (size, size) if isinstance(size, int) else size
    if size is not None:
        check_counts(height=size[0], width=size[1])
    with seed_generators(0), torch.inference_mode(False):
        if weights is not None:
            _load_weights(model, Path(weights).expanduser(), size)
        if size is not None:
            _resample_network(model, size)
    for name, value in arguments.items():
        if value is not None:
            setattr(model, name, getattr(validated, name))
    if size is not None:
        current = model.preprocessing or Preprocessing(channels=infer_channel_count(model))
        model.preprocessing = _resize_preprocessing(current, size)
    model.store_declarations()
    return model.eval()


def _read_class_names(file: PathLike) -> list[str]:
    path = Path(file).expanduser()
    with wrap_input_errors(f"Cannot read the class names in {file}", "It must be a UTF-8 file."):
        text = path.read_text(encoding="utf-8-sig").rstrip()
        names = json.loads(text) if path.suffix.lower() == ".json" else text.splitlines()
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f"{file} must hold a list of class names, in the order of the model's outputs.")
    return strip_class_names(names)


def strip_class_names(names: list[str]) -> list[str]:
    """Remove surrounding whitespace, and refuse an empty name, which would shift the later ones."""
    names = [name.strip() for name in names]
    if "" in names:
        raise InputError(f"classes has an empty name at index {names.index('')}; pass one name per output.")
    return names


def _load_weights(model: Classifier, path: Path, size: tuple[int, int] | None) -> None:
    """Load weights whose position embedding, if any, has the source's input size or `size`."""
    try:
        replace_weights(model, path)
    except InputError as error:
        if size is None and "pos_embed" in str(error):
            raise InputError(
                f"{error} If it was trained at another input size, pass size (--size)."
            ) from error
        if size is None or not (architecture := _resize_architecture(model, size)):
            raise
        with wrap_input_errors(f"Cannot build {model.name} for size={size}"):
            model.net, model.architecture = build_untrained(architecture), architecture
        replace_weights(model, path)


def _resample_network(model: Classifier, size: tuple[int, int]) -> None:
    """Rebuild a timm network that has another fixed input size. timm resamples its position embedding."""
    config = getattr(model.net, "pretrained_cfg", {})
    if not config.get("fixed_input_size") or tuple(config["input_size"][1:]) == size:
        return
    if architecture := _resize_architecture(model, size):
        import timm

        arguments = copy.deepcopy(architecture["arguments"])
        weights = {"state_dict": model.net.state_dict(), "num_classes": model.net.num_classes}
        arguments["pretrained_cfg_overlay"] |= weights
        with wrap_input_errors(f"Cannot resize {model.name} to size={size}", "Pass weights of that size."):
            net: Any = timm.create_model(architecture["name"], pretrained=True, **arguments)
        net.pretrained_cfg.pop("state_dict", None)
        fingerprints, digest = model.training_fingerprints, model.trained_on
        model.net, model.architecture = net, architecture
        model.training_fingerprints, model.trained_on = fingerprints, digest


def _resize_architecture(model: Classifier, size: tuple[int, int]) -> dict[str, Any] | None:
    """Return a library network's architecture for `size`; None if it does not depend on the input size."""
    architecture, config = model.architecture or {}, getattr(model.net, "pretrained_cfg", {})
    arguments = dict(architecture.get("arguments", {}))
    has_timm_embedding = config.get("fixed_input_size") or hasattr(model.net, "dynamic_img_size")
    if architecture.get("library") == "timm" and has_timm_embedding:
        overlay = {"input_size": [config["input_size"][0], *size], "fixed_input_size": True}
        arguments |= {"img_size": list(size), "pretrained_cfg_overlay": overlay}
    elif "image_size" in arguments:  # in torchvision and Transformers
        arguments["image_size"] = size[0] if size[0] == size[1] else list(size)
    else:
        return None
    return architecture | {"arguments": arguments}


def _resize_preprocessing(current: Preprocessing, size: tuple[int, int]) -> Preprocessing:
    if current.size is None or current.resize is None:
        return replace(current, size=size, resize=None, fit=current.fit if current.size else "shorter")
    height, width = (
        new * resized // old for new, resized, old in zip(size, current.resize, current.size, strict=True)
    )
    return replace(current, size=size, resize=(height, width))
