"""`load_model` and `save_model`."""

import copy
import itertools
import json
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from feint.errors import InputError, wrap_input_errors
from feint.io.directories import PathLike, recover_directory, write_directory_atomically
from feint.io.records import read_json, write_json
from feint.io.tensor_files import write_tensors
from feint.models import metadata, pretrained, state_keys
from feint.models.adapters import CallableAdapter, OnnxFunction
from feint.models.architectures import build_classifiers, describe_architecture, match_head_to_weights
from feint.models.builtin import BUILTIN_NETWORKS
from feint.models.classifier import Classifier, as_classifier
from feint.models.layer_lists import has_custom_hooks
from feint.models.state_keys import State, convert_to_checkpoint_keys
from feint.models.user_code import load_function
from feint.models.weights import load_weights, read_weights
from feint.rng import seed_generators

FORMAT = 1
CONFIG = "model.json"
WEIGHTS = "model.safetensors"
REPLICA_ATTRIBUTE = "feint_follower"  # marks the copy that a process other than the main one trained
_FILE_SUFFIXES = (".py", ".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def load_model(source: PathLike, *, weights: PathLike | None = None, seed: int = 0) -> Classifier:
    """Load a model, in eval mode.

    Args:
        source: A timm or Transformers model on the Hugging Face Hub (`timm/resnet18.a1_in1k`,
            `microsoft/resnet-50`); `torchvision/resnet18`; a directory that feint, timm or Transformers
            saved; a built-in network (`small-cnn`); an ONNX file; or `file.py:function`, which takes no
            arguments and returns a `torch.nn.Module`, a `Classifier`, or a function to query.
        weights: A safetensors or `torch.save` file to take the weights from, with `:key` after it to choose
            among several networks in it; or a saved directory, which also sets the normalization,
            preprocessing, classes and training fingerprints.
        seed: Seeds the initial weights of an untrained network.

    Returns:
        The model, with the normalization, preprocessing and class names of its source.

    Raises:
        InputError: There is no such model, or `weights` do not fit it, are ambiguous or contradict it.
    """
    with seed_generators(seed), torch.inference_mode(False):
        model = _load_source(str(source))
        if weights is not None:
            replace_weights(model, Path(weights).expanduser())
    model.store_declarations()
    return model.eval()


def save_model(model: nn.Module, folder: PathLike) -> None:
    """Write `model.safetensors` and `model.json` to a directory that `load_model` opens.

    A network that feint cannot rebuild opens with `load_model("file.py:function", weights=folder)`.
    After distributed training, only the main process writes.

    Args:
        model: A `Classifier` or a bare module.
        folder: The output directory. Files that would be replaced move to `earlier/<n>/` in it.

    Raises:
        InputError: The model is a plain function or is quantized, or the directory cannot be written.
    """
    if vars(as_classifier(model).net).get(REPLICA_ATTRIBUTE):
        return
    with write_directory_atomically(folder) as staging_directory:
        write_model(model, staging_directory)


def write_model(model: nn.Module, directory: Path) -> None:
    """Write the files of `save_model` into a staging directory."""
    classifier = _flatten_classifier(as_classifier(model))
    net = state_keys.unwrap_network(classifier.net)
    if isinstance(net, CallableAdapter) and "file" not in (classifier.architecture or {}):
        raise InputError(
            f"{classifier.name} is a function or an ONNX graph, which has no weights to save. "
            "Save the torch.nn.Module, or load the function as file.py:function."
        )
    own_state = dict(net.state_dict())
    effective_weights, source_keys = state_keys.compute_effective_weights(net)
    plain_state = {key: value for key, value in own_state.items() if key not in source_keys}
    plain_state |= effective_weights
    # With both forms of a pruned or parametrized weight, the file fits the network with or without that.
    own_entries = convert_to_checkpoint_keys(net, own_state)
    plain_entries = convert_to_checkpoint_keys(net, plain_state)
    entries = own_entries | plain_entries
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    extra_state = {key: value for key, value in entries.items() if key not in tensors}
    with wrap_input_errors(f"Cannot save {classifier.name}", "Expected unquantized tensors or JSON data."):
        json.dumps(extra_state, allow_nan=False)
    write_tensors(directory / WEIGHTS, tensors)
    config = {
        "format": FORMAT,
        "name": classifier.name,
        "architecture": describe_architecture(classifier, plain_state),
        "dtype": str(classifier.get_first_weight().dtype).removeprefix("torch."),
        "redundant_keys": sorted(own_entries.keys() ^ plain_entries.keys()),
        "extra_state": extra_state,
    }
    write_json(directory / CONFIG, config | metadata.serialize_metadata(classifier))


def _flatten_classifier(model: Classifier) -> Classifier:
    """Merge a bare wrapper with its inner `Classifier`, whose `mean` and `std` are in no state dict."""
    inner = model.net
    is_transparent = model.mean is None and model.std is None and not callable(model.output)
    is_plain = type(model) is Classifier and model.architecture is None and not has_custom_hooks(model)
    if not (isinstance(inner, Classifier) and is_transparent and is_plain):
        return model
    merged = copy.copy(_flatten_classifier(inner))
    for key in ("classes", "preprocessing", "task", "max_batch_size", "name"):
        setattr(merged, key, getattr(model, key))
    merged.output = merged.output if callable(merged.output) else model.output
    return merged


def _load_source(name: str) -> Classifier:
    path = Path(name).expanduser()
    file, _, function = name.rpartition(":")
    recover_directory(path)
    if (path / CONFIG).exists():
        return _load_directory(path)
    if name in BUILTIN_NETWORKS:
        return Classifier(BUILTIN_NETWORKS[name](), name=name)
    if file.endswith(".py"):
        return load_function(Path(file).expanduser(), function)
    if path.suffix.lower() == ".onnx":
        graph = OnnxFunction(path)
        return Classifier(graph, preprocessing=graph.preprocessing, name=path.name)
    if (path / pretrained.CONFIG).exists():
        return pretrained.load_directory(path, name)
    if name.startswith("torchvision/"):
        return pretrained.load_torchvision_model(name.partition("/")[2])
    # What looks like a local path is not sent to the Hub, even if it is mistyped.
    if not path.exists() and path.suffix not in _FILE_SUFFIXES:
        if re.fullmatch(r"\w[\w.-]*", name) and (timm_name := pretrained.find_timm_name(name)):
            return pretrained.load_timm_model(timm_name)
        is_local = path.parent.is_dir() and not name.startswith("timm/")
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not is_local:
            return pretrained.load_hub_model(name)
    raise InputError(_describe_unknown_source(name, path))


def _load_directory(directory: Path) -> Classifier:
    config = read_json(directory / CONFIG, FORMAT)
    errors = []
    with wrap_input_errors(f"{directory / CONFIG} is damaged"):
        for model in build_classifiers(config, directory):
            try:
                _load_saved_weights(model.net, config, directory)
            except InputError as error:
                errors.append(error)
            else:
                metadata.apply_metadata(model, config, directory)
                model.name = config["name"]
                return model
    raise errors[-1]


def _load_saved_weights(net: nn.Module, config: State, directory: Path) -> None:
    if isinstance(net, CallableAdapter) and config.get("dtype"):  # a function loads its own weights
        return
    entries = read_weights(directory / WEIGHTS) | config.get("extra_state", {})
    is_transformers = (config["architecture"] or {}).get("library") == "transformers"
    if "dtype" in config:
        _restore_precision(net, entries, getattr(torch, config["dtype"]))
    elif is_transformers and not entries.keys() <= set(net.state_dict()):
        entries = state_keys.rename_attribute_keys(entries)  # without "dtype", keys are from `state_dict()`
    load_weights(net, entries, directory / WEIGHTS, ignored=config.get("redundant_keys", ()))


def _restore_precision(net: nn.Module, entries: State, dtype: torch.dtype) -> None:
    """Give `net` its saved `dtype`, except for tensors that were saved in another, as BatchNorm's can be."""
    if as_classifier(net).get_first_weight().dtype != dtype:
        net.to(dtype)
    for name, tensor in itertools.chain(net.named_parameters(), net.named_buffers()):
        if name in entries and entries[name].dtype != tensor.dtype:
            tensor.data = tensor.data.to(entries[name].dtype)


def replace_weights(model: Classifier, path: Path) -> None:
    """Load the `weights` of `load_model` into `model`, with the metadata that they have."""
    directory = path.parent if path.name == WEIGHTS else path
    recover_directory(directory)
    if (directory / CONFIG).exists():
        config = read_json(directory / CONFIG, FORMAT)
        with wrap_input_errors(f"{directory / CONFIG} is damaged"):
            _load_saved_weights(model.net, config, directory)
            metadata.apply_metadata(model, metadata.merge_metadata(model, config, directory), directory)
    elif pretrained.is_model_directory(path):
        saved = pretrained.load_directory(path, str(path))
        load_weights(model.net, convert_to_checkpoint_keys(saved.net, saved.net.state_dict()), path)
        config = metadata.serialize_metadata(saved)
        metadata.apply_metadata(model, metadata.merge_metadata(model, config, path), path)
    else:
        file, root_key = _split_root_key(path / WEIGHTS if path.is_dir() else path)
        entries = read_weights(file)
        match_head_to_weights(model, entries)
        if normalization := load_weights(model.net, entries, file, root_key=root_key):
            metadata.apply_normalization(model, normalization, file)
        model.training_fingerprints, model.trained_on = torch.empty(0, dtype=torch.long), None


def _split_root_key(path: Path) -> tuple[Path, str | None]:
    file, _, key = str(path).rpartition(":")
    return (Path(file), key) if not path.exists() and Path(file).is_file() else (path, None)


def _describe_unknown_source(name: str, path: Path) -> str:
    if path.suffix == ".py":
        return f"Name the function that builds the model: {name}:function"
    if path.is_file():
        return f"{name} holds at most weights. Give it as --weights, and the network as --model."
    if path.is_dir():
        return f"{name} is not a model directory: it has no {CONFIG} or {pretrained.CONFIG}."
    return (
        f"There is no model {name!r}. Give a name such as timm/resnet18.a1_in1k, a directory, "
        f"file.py:function, or {', '.join(BUILTIN_NETWORKS)}."
    )
