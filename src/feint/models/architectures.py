"""Describing a network so that a saved directory can rebuild it, and rebuilding it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from feint.errors import InputError
from feint.io.records import serialize_record
from feint.models import pretrained
from feint.models.classifier import Classifier
from feint.models.copying import copy_module
from feint.models.layer_lists import build_layers, describe_layers, has_custom_hooks
from feint.models.outputs import select_scores
from feint.models.state_keys import State, load_state, unwrap_network
from feint.models.user_code import is_unchanged, load_function
from feint.rng import seed_generators

DEFAULT_PROBE_SIZE = (224, 224)
PROBE_TOLERANCE = 1e-4  # relative to the largest output; another memory format rounds differently

Architecture = dict[str, Any]


def describe_architecture(model: Classifier, plain_state: State) -> Architecture | None:
    """Return how to rebuild `model`, whose effective weights are `plain_state`; None if that needs code."""
    net, source = unwrap_network(model.net), model.architecture or {}
    has_custom_forward = type(model).forward is not Classifier.forward or has_custom_hooks(model)
    needs_code = has_custom_forward or callable(model.output)
    if not needs_code and (layers := describe_layers(net)):
        return {"layers": layers}
    if "file" in source and is_unchanged(model, source):
        return {key: source[key] for key in ("file", "function")}
    if not needs_code:
        # A failure means that the library cannot rebuild it, and must not cost the weights.
        with suppress(Exception), seed_generators(0), torch.no_grad():
            return _find_library_architecture(model, net, plain_state)
    return None


def build_classifiers(config: dict[str, Any], directory: Path) -> Iterator[Classifier]:
    """Yield untrained models for the `model.json` of `directory`; the weights fit one of them."""
    architecture = config["architecture"] or {}
    if "layers" in architecture:
        yield Classifier(build_layers(architecture["layers"]))
    elif "library" in architecture:
        for candidate in _list_input_size_variants(architecture, config["preprocessing"]):
            model = Classifier(pretrained.build_untrained(candidate))
            model.architecture = candidate
            yield model
    elif "file" in architecture and _is_trusted(Path(architecture["file"]), directory):
        yield load_function(Path(architecture["file"]), architecture["function"])
    else:
        raise InputError(
            f"{directory} holds the weights of a network whose code feint cannot find. "
            f"Name the code: --model file.py:function --weights {directory}"
        )


def match_head_to_weights(model: Classifier, entries: State) -> None:
    """Rebuild a timm or torchvision network, untrained, if a checkpoint's head has another class count."""
    architecture = model.architecture or {}
    if architecture.get("library") not in ("timm", "torchvision"):
        return
    *_, (head_key, head) = model.net.named_parameters()  # both libraries register the head last
    class_counts = {
        len(value)
        for key, value in entries.items()
        if isinstance(value, Tensor)
        and (value.ndim, value.shape[1:]) == (head.ndim, head.shape[1:])
        and f".{key.replace('/', '.')}".endswith(f".{head_key}")
    }
    if len(class_counts) == 1 and len(head) not in class_counts:
        model.architecture = _update_arguments(architecture, num_classes=class_counts.pop())
        model.net, model.classes = pretrained.build_untrained(model.architecture), None


def _is_trusted(file: Path, directory: Path) -> bool:
    """A directory from someone else must not be able to run code that it contains."""
    return file.is_absolute() and file.is_file() and not file.resolve().is_relative_to(directory.resolve())


def _list_input_size_variants(
    architecture: Architecture, preprocessing: dict[str, Any] | None
) -> list[Architecture]:
    """A timm architecture that was stored without its input size may have had that of its preprocessing."""
    lacks_size = "pretrained_cfg_overlay" not in architecture["arguments"]
    if not (architecture["library"] == "timm" and lacks_size and preprocessing and preprocessing["size"]):
        return [architecture]
    overlay = {"input_size": [preprocessing["channels"], *preprocessing["size"]]}
    return [_update_arguments(architecture, pretrained_cfg_overlay=overlay), architecture]


def _update_arguments(architecture: Architecture, **arguments: Any) -> Architecture:
    return architecture | {"arguments": architecture["arguments"] | arguments}


def _find_library_architecture(model: Classifier, net: nn.Module, plain_state: State) -> Architecture | None:
    """Return the library's description of `net`, if it builds the same layers, with the same outputs."""
    architecture = _guess_library_architecture(model, net)
    if architecture is None:
        return None
    reference = copy_module(net).cpu().float().eval()
    probe = torch.randn(1, *_get_probe_shape(model, net, architecture))
    expected = select_scores(reference(probe))
    architecture = serialize_record(_set_class_count(architecture, expected.shape[1], model.classes), {})
    rebuilt = pretrained.build_untrained(architecture).eval()
    load_state(rebuilt, plain_state)
    tolerance = PROBE_TOLERANCE * expected.abs().max().item()
    has_same_outputs = torch.allclose(select_scores(rebuilt(probe)), expected, rtol=0, atol=tolerance)
    return architecture if has_same_outputs and _list_layer_types(rebuilt) == _list_layer_types(net) else None


def _guess_library_architecture(model: Classifier, net: Any) -> Architecture | None:
    source = model.architecture or {}
    if hasattr(net, "save_pretrained") and hasattr(net, "config"):
        return pretrained.describe_transformers_model(net)
    if "library" in source:
        return source
    if not hasattr(net, "pretrained_cfg"):
        return None
    # A network that its user built with timm, of which older versions do not record the arguments.
    convolution = next(module for module in net.modules() if isinstance(module, nn.Conv2d))
    size = getattr(getattr(net, "patch_embed", None), "img_size", None)
    overlay = {"input_size": [convolution.in_channels, *(size or net.pretrained_cfg["input_size"][1:])]}
    arguments = getattr(net, "_model_args", {}) | {"pretrained_cfg_overlay": overlay}
    return {"library": "timm", "name": net.pretrained_cfg["architecture"], "arguments": arguments}


def _get_probe_shape(model: Classifier, net: Any, architecture: Architecture) -> tuple[int, ...]:
    if model.preprocessing and model.preprocessing.size:
        return (model.preprocessing.channels, *model.preprocessing.size)
    arguments = architecture["arguments"]
    if architecture["library"] == "timm":
        return tuple(arguments.get("pretrained_cfg_overlay", net.pretrained_cfg)["input_size"])
    size = arguments.get("image_size", DEFAULT_PROBE_SIZE)
    return (arguments.get("num_channels", 3), *((size, size) if isinstance(size, int) else size))


def _set_class_count(architecture: Architecture, class_count: int, classes: list[str] | None) -> Architecture:
    """Describe a head that was replaced for fine-tuning."""
    if architecture["library"] != "transformers":
        return _update_arguments(architecture, num_classes=class_count)
    if len(architecture["arguments"]["id2label"]) == class_count:
        return architecture
    names = classes if classes and len(classes) == class_count else list(map(str, range(class_count)))
    id2label = {str(index): name for index, name in enumerate(names)}
    label2id = {name: index for index, name in enumerate(names)}
    return _update_arguments(architecture, id2label=id2label, label2id=label2id)


def _list_layer_types(net: nn.Module) -> list[type]:
    """One probe can miss a replaced layer, such as ReLU6 for ReLU."""
    modules = net.named_modules(remove_duplicate=False)
    layers = (module for path, module in modules if "parametrizations" not in path.split("."))
    return list(map(parametrize.type_before_parametrizations, layers))
