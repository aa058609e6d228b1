"""The metadata of a saved model, and how it is merged with that of the source whose weights it replaces."""

import base64
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.errors import InputError
from feint.io.records import deserialize_record, serialize_record
from feint.models.classifier import Classifier
from feint.models.preprocessing import Preprocessing
from feint.models.weights import StoredNormalization, are_statistics_equal, find_statistic_names

OUTPUT_FUNCTION = "function"  # stored in place of the code
_FINGERPRINT_DTYPE = "<i8"
_IDENTITY = {"mean": 0.0, "std": 1.0}
_DESCRIPTIVE_KEYS = ("classes", "preprocessing", "output", "task")

Metadata = dict[str, Any]


def serialize_metadata(model: Classifier) -> Metadata:
    """Return the entries of `model.json` that `apply_metadata` reads."""
    fingerprints = model.training_fingerprints.numpy().astype(_FINGERPRINT_DTYPE)
    return {
        **_serialize_normalization(model),
        "classes": serialize_record(model.classes, {}),
        "preprocessing": serialize_record(model.preprocessing, {}),
        "output": OUTPUT_FUNCTION if callable(model.output) else model.output,
        "task": model.task,
        "max_batch_size": serialize_record(model.max_batch_size, {}),
        "trained_on": model.trained_on,
        "training_fingerprints": base64.b64encode(fingerprints.tobytes()).decode(),
        # The `mean` and `std` of a nested `Classifier` are in no state dict; its code has to restore them.
        "inner_normalizations": _list_normalizations(model.net),
    }


def apply_metadata(model: Classifier, metadata: Metadata, directory: Path) -> None:
    """Set the attributes of `model` that `metadata`, from `directory`, has entries for."""
    keys = ("mean", "std", "classes", "output", "task", "max_batch_size")
    arguments = {key: metadata.get(key, getattr(model, key)) for key in keys}
    if arguments["output"] == OUTPUT_FUNCTION:
        if not callable(model.output):
            raise InputError(
                f"The model in {directory} has a function as output=, which cannot be stored. Return "
                f"feint.Classifier(net, output=function) from --model file.py:function --weights {directory}"
            )
        arguments["output"] = model.output
    validated = Classifier(model.net, **arguments)
    for key in keys:
        setattr(model, key, getattr(validated, key))
    actual = _list_normalizations(model)
    for stored in metadata.get("inner_normalizations", ()):
        if not any(all(_are_equal(key, stored[key], other[key]) for key in _IDENTITY) for other in actual):
            raise InputError(
                f"The model in {directory} contains a Classifier with mean={stored['mean']} and "
                f"std={stored['std']}, which {model.name} lacks. Give a file.py:function that includes it."
            )
    model.preprocessing = deserialize_record(Preprocessing, metadata["preprocessing"], {})
    model.trained_on = metadata.get("trained_on")
    fingerprints = base64.b64decode(metadata.get("training_fingerprints", ""))
    model.training_fingerprints = torch.tensor(np.frombuffer(fingerprints, _FINGERPRINT_DTYPE))


def merge_metadata(model: Classifier, saved: Metadata, directory: Path) -> Metadata:
    """Combine the metadata of `weights=directory` with that of the source, `model`.

    A library's or another directory's metadata describes the replaced weights, so `saved` overrides it.
    The user's own code describes the new weights, so it has to agree.
    """
    own, merged = serialize_metadata(model), dict(saved)
    is_user_code = _is_from_user_code(model)
    was_trained = bool(saved.get("training_fingerprints") or saved.get("trained_on"))
    for key in (*_IDENTITY, *_DESCRIPTIVE_KEYS):
        stated, stored = own[key], saved.get(key)
        if stated is None or _are_equal(key, stated, stored):
            continue
        # A bare module has no normalization to save, unless feint trained it, on pixels as they are.
        if stored is None and (key not in _IDENTITY or (is_user_code and not was_trained)):
            merged[key] = stated
        elif is_user_code or not (stored or was_trained):
            raise InputError(
                f"{model.name} has {key}={_abbreviate(stated)}, but {directory} was saved with "
                f"{key}={_abbreviate(stored)}. To use the saved value, give a file.py:function that returns "
                f"the bare network; or save the model again with the right {key}."
            )
    limits = [limit for limit in (model.max_batch_size, saved.get("max_batch_size")) if limit]
    return merged | {"max_batch_size": min(limits, default=None)}


def apply_normalization(model: Classifier, stored: StoredNormalization, file: Path) -> None:
    """Give `model` the normalization from `file`, unless it contradicts the user's code or applies twice."""
    is_user_code = _is_from_user_code(model)
    is_stated = is_user_code and (model.mean is not None or model.std is not None)
    keys = ", ".join(key.replace("/", ".") for key in stored.keys)
    if stored.values is None:
        if is_stated:
            return
        raise InputError(
            f"{file} stores a normalization under {keys}, which is not one mean and std for pixels in "
            "[0, 1]. Give a file.py:function that returns feint.Classifier(net, mean=..., std=...)."
        )
    mean, std = stored.values
    if _are_equal("mean", model.mean, mean) and _are_equal("std", model.std, std):
        return
    # Training settings do not say whether the data loader or the user's network applied them.
    if is_stated or (is_user_code and (not stored.is_layer or find_statistic_names(model.net))):
        raise InputError(
            f"{file} stores mean={_abbreviate(mean)} and std={_abbreviate(std)} under {keys}, but "
            f"{model.name} has mean={_abbreviate(model.mean)} and std={_abbreviate(model.std)}. Return "
            "feint.Classifier(net, mean=..., std=...) with the stored values; if the network normalizes its "
            "own input, save its state_dict() alone."
        )
    model.mean, model.std = mean, std


def _serialize_normalization(model: Classifier) -> Metadata:
    statistics = {"mean": model.mean, "std": model.std}
    return {key: None if value is None else value.flatten().tolist() for key, value in statistics.items()}


def _list_normalizations(root: nn.Module) -> list[Metadata]:
    classifiers = (module for module in root.modules() if isinstance(module, Classifier))
    return [entry for entry in map(_serialize_normalization, classifiers) if any(entry.values())]


def _is_from_user_code(model: Classifier) -> bool:
    return "file" in (model.architecture or {})


def _are_equal(key: str, first: Any, second: Any) -> bool:
    if key in _IDENTITY:
        values = (_IDENTITY[key] if value is None else value for value in (first, second))
        return are_statistics_equal(*(torch.as_tensor(value).flatten() for value in values))
    if key == "preprocessing":  # entries that were added since take their defaults
        first, second = (deserialize_record(Preprocessing, value, {}) for value in (first, second))
    return bool(first == second)


def _abbreviate(value: Any) -> str:
    if isinstance(value, Tensor):
        value = [round(number, 6) for number in value.flatten().tolist()]
    text = repr(value)
    return text if len(text) <= 160 else f"{text[:157]}..."
