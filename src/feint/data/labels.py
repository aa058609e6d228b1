"""The label resolver: from the labels of any source to the model's class indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from feint.class_names import ClassLookup, find_class_offset, parse_integer
from feint.data.model_classes import count_outputs, get_declared_classes, get_model_classes
from feint.data.wordnet import find_wordnet_indices, find_wordnet_name, is_wordnet_id
from feint.errors import InputError, check_choice, wrap_input_errors
from feint.io.pixels import as_tensor

LABEL_TYPES = ("name", "index")

# Class indices, and the class names that they index, if known.
ResolvedLabels = tuple[Tensor, list[str] | None]


class SortedNames(list[str]):
    """Class names that neither the source nor the model put in order, so they were sorted."""


def resolve_labels(
    labels: Any,
    model: nn.Module | None,
    sample: Tensor,
    classes: Sequence[str] | None = None,
    label_type: str | None = None,
) -> ResolvedLabels:
    """Map the labels of one source to the class indices of `model`.

    Args:
        labels: Integers or one-hot rows, which are indices; or strings, which are all names (or WordNet ids)
            or all indices.
        model: Called only if its output count is needed and cannot be read from its names and parameters.
        sample: Images that `model` accepts.
        classes: The source's own class names, which integer `labels` index.
        label_type: "name" or "index" settles how numbers are read.

    Returns:
        The indices, and the class names that they index or None. For a model without class names, these are
        the source's: `classes`, or else the sorted labels.
    """
    if label_type is not None:
        check_choice("label_type", label_type, LABEL_TYPES)
    texts = _read_strings(labels)
    if texts is None:
        indices = read_indices(labels)
        if classes and label_type != "index":
            return _resolve_source_classes(indices, classes, model, sample, label_type)
        if classes or label_type != "name":
            return indices, None
        texts = [str(index) for index in indices.tolist()]
    names = sorted(set(texts))
    mapping, model_classes = _map_names(names, model, sample, label_type)
    if mapping is None:
        if numbers := [name for name in names if parse_integer(name) is not None and label_type is None]:
            raise InputError(
                f"Labels mix names with numbers such as {numbers[0]!r}, and the model has none of the names. "
                "Pass classes= to feint.Classifier, or label_type='name' to load_data."
            )
        mapping, model_classes = {name: index for index, name in enumerate(names)}, SortedNames(names)
    return torch.tensor([mapping[text] for text in texts], dtype=torch.long), model_classes


def read_indices(labels: Any) -> Tensor:
    """Convert integers, integral floats or one-hot rows to a 1-D int64 tensor."""
    with wrap_input_errors("Cannot read the labels", "Give one class index or name per image."):
        values = as_tensor(labels).cpu()
    if values.ndim == 2 and values.shape[1] > 1:
        if not ((values == 0) | (values == 1)).all():
            raise InputError(f"Labels of shape {list(values.shape)} are not one-hot; give class indices.")
        if len(invalid := (values.sum(1) != 1).nonzero()):
            raise InputError(
                f"Image {int(invalid[0])} has {int(values[invalid[0]].sum())} classes set, so the labels are "
                "multi-label, not one-hot. Multi-label data is not supported; give one class per image."
            )
        return values.long().argmax(1)
    values = values.reshape(-1)
    if len(invalid := (values != values.long()).nonzero()):
        raise InputError(f"Image {int(invalid[0])} has the non-integer label {values[invalid[0]].item()}.")
    return values.long()


def _read_strings(labels: Any) -> list[str] | None:
    """Return the labels as strings, or None if they are numeric."""
    if not isinstance(labels, Tensor) and hasattr(labels, "tolist"):
        labels = labels.tolist()
    values = [labels] if isinstance(labels, str) else labels
    if not isinstance(values, list | tuple):
        return None
    has_strings = any(isinstance(value, str | bytes) for value in values)
    for index, value in enumerate(values):
        if value is None or (isinstance(value, str) and not value.strip()):
            raise InputError(f"Image {index} has no label; give every image one, or none.")
        if has_strings and not isinstance(value, str | bytes):
            raise InputError(f"Image {index} has label {value!r}. Labels must be all names or all indices.")
    if not has_strings:
        return None
    with wrap_input_errors("Cannot read the labels", "Encode them as UTF-8."):
        return [value.decode() if isinstance(value, bytes) else value for value in values]


def _has_class_names(model: nn.Module | None) -> bool:
    """Placeholders, such as the LABEL_0 and LABEL_1 of Transformers, only repeat the indices."""
    names = get_declared_classes(model)
    return any(name not in (str(index), f"LABEL_{index}") for index, name in enumerate(names))


def _resolve_source_classes(
    indices: Tensor, classes: Sequence[str], model: nn.Module | None, sample: Tensor, label_type: str | None
) -> ResolvedLabels:
    """Resolve `indices`, which index the source's own `classes`."""
    if len(invalid := ((indices < 0) | (indices >= len(classes))).nonzero()):
        raise InputError(
            f"Image {int(invalid[0])} has label {int(indices[invalid[0]])}, "
            f"but the dataset names classes 0 to {len(classes) - 1}."
        )
    classes = classes if isinstance(classes, list) else list(classes)
    if _has_class_names(model) or _has_all_names(model, classes):
        model_classes = get_model_classes(model, sample)
        if (offset := find_class_offset(classes, model_classes)) is not None:
            return indices + offset, model_classes
    elif not all(map(is_wordnet_id, classes)):
        return indices, classes
    used_indices, positions = indices.unique(return_inverse=True)
    names = [classes[index] for index in used_indices.tolist()]
    if label_type is None and _has_all_names(model, names):
        label_type = "name"  # a class list holds names, even numeric ones
    try:
        if len(set(names)) < len(names):
            raise InputError("Two of them have the same name.")
        mapping, resolved_classes = _map_names(names, model, sample, label_type)
    except InputError as error:
        raise InputError(
            f"The dataset's class names do not match the model's. {error} If its indices are already the "
            "model's, pass an (images, labels) pair, or label_type='index' to load_data."
        ) from error
    if mapping is None:
        return indices, classes
    return torch.tensor([mapping[name] for name in names], dtype=torch.long)[positions], resolved_classes


def _has_all_names(model: nn.Module | None, labels: Sequence[str]) -> bool:
    return set(labels) <= set(get_declared_classes(model))


def _map_names(
    names: list[str], model: nn.Module | None, sample: Tensor, label_type: str | None
) -> tuple[dict[str, int] | None, list[str] | None]:
    """Map distinct strings to indices. The mapping is None if they are names and the model has none."""
    if (indices := _map_numbers(names, get_declared_classes(model), label_type)) is not None:
        return indices, None
    if not _has_class_names(model) and not _has_all_names(model, names):
        if model is None or not all(map(is_wordnet_id, names)):
            return None, None
        return find_wordnet_indices(names, count_outputs(model, sample)), None
    classes = get_model_classes(model, sample)
    return _look_up_names(names, classes), classes


def _map_numbers(names: list[str], classes: list[str], label_type: str | None) -> dict[str, int] | None:
    """Read distinct strings as indices. Return None if they are names."""
    numbers = {name: number for name in names if (number := parse_integer(name)) is not None}
    others = [name for name in names if name not in numbers]
    if label_type == "index" and others:
        raise InputError(f"label_type='index' requires integer labels; got {others[0]!r}.")
    are_indices = not others and (label_type == "index" if label_type else _are_indices(numbers, classes))
    return _check_distinct(numbers) if are_indices else None


def _are_indices(numbers: dict[str, int], classes: list[str]) -> bool:
    """Decide whether numeric labels are indices or names of `classes`."""
    lookup = ClassLookup(classes)
    matches = {name: lookup.find_indices(name) for name in numbers}
    conflicts = [name for name, number in numbers.items() if matches[name] != [number]]
    if not conflicts or not all(matches.values()):
        return True
    # "0", "1", "10", "11", "2", ... is a sorted listing of class directories, so those numbers are names.
    is_listing = classes == sorted(map(str, range(len(classes))))
    if is_listing or not all(0 <= number < len(classes) for number in numbers.values()):
        return False
    name = conflicts[0]
    raise InputError(
        f"Label {name!r} is ambiguous: it is the name of class {matches[name][0]} and the index of class "
        f"{classes[numbers[name]]!r}. Pass label_type='name' or 'index' to load_data (--label-type), "
        "or give indices as integers."
    )


def _look_up_names(names: list[str], classes: list[str]) -> dict[str, int]:
    lookup = ClassLookup(classes)
    wordnet_ids = [name for name in names if is_wordnet_id(name) and not lookup.find_indices(name)]
    mapping = (find_wordnet_indices(wordnet_ids, len(classes), classes) if wordnet_ids else None) or {}
    for name in names:
        if name in mapping:
            continue
        if parse_integer(name) is not None and not lookup.find_indices(name):
            raise InputError(f"The model has no class {name!r}. Labels must be all names or all indices.")
        mapping[name] = lookup.get_index(find_wordnet_name(name, lookup) if name in wordnet_ids else name)
    return _check_distinct(mapping)


def _check_distinct(mapping: dict[str, int]) -> dict[str, int]:
    first_labels: dict[int, str] = {}
    for label, index in mapping.items():
        if first_labels.setdefault(index, label) != label:
            raise InputError(
                f"Labels {first_labels[index]!r} and {label!r} both map to class {index}. "
                "If they are one class, use one spelling; if not, give the model a name for each (classes=)."
            )
    return mapping
