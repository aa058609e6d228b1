"""The class names that a `Dataset` declares for its integer labels."""

import bisect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

from feint.data.labels import ResolvedLabels, SortedNames, read_indices, resolve_labels
from feint.data.torch_datasets import LABEL_KEYS, find_key


def resolve_dataset_labels(
    source: Any, indices: list[Any] | None, labels: list[Any], model: nn.Module, sample: Tensor
) -> ResolvedLabels:
    """Resolve the `labels` that were read from `source` at `indices`, by its class names where it has any."""
    if any(label is None or isinstance(label, str | bytes) for label in labels):
        return resolve_labels(labels, model, sample)
    values = read_indices(labels)
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if indices is None or len(indices) != len(values):
        return resolve_labels(values, model, sample, _find_valid_classes(dataset, None, values))

    # The parts of a ConcatDataset number their classes independently.
    parts: dict[int, tuple[Any, list[int], list[Any]]] = {}
    for row, index in enumerate(indices):
        part, part_index = _locate_sample(dataset, index)
        _, rows, part_indices = parts.setdefault(id(part), (part, [], []))
        rows.append(row)
        part_indices.append(part_index)
    groups = [
        (rows, _find_valid_classes(part, part_indices, values[rows]))
        for part, rows, part_indices in parts.values()
    ]
    if all(classes == groups[0][1] for _, classes in groups):
        return resolve_labels(values, model, sample, groups[0][1])
    all_names = sorted({name for _, classes in groups for name in classes or ()})
    are_all_named = all(classes for _, classes in groups)
    for rows, classes in groups:
        if classes and are_all_named:
            new_indices = torch.tensor([bisect.bisect_left(all_names, name) for name in classes])
            values[rows] = new_indices[values[rows]]
        else:
            values[rows] = resolve_labels(values[rows], model, sample, classes)[0]
    return resolve_labels(values, model, sample, all_names if are_all_named else None)


def list_sample_files(dataset: Any, indices: list[Any] | None) -> list[Path] | None:
    """Return the file of each of `indices`, if the datasets list them in `samples`, as `ImageFolder` does."""
    with suppress(Exception):  # `samples` can be anything in a user's class
        samples = (
            part.samples[index] for part, index in map(partial(_locate_sample, dataset), indices or ())
        )
        return [Path(path).absolute() for path, _ in samples] or None
    return None


def _locate_sample(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Return the innermost dataset that holds sample `index`, and its index there."""
    if isinstance(dataset, Subset):
        return _locate_sample(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        index = int(index) % len(dataset)
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return _locate_sample(dataset.datasets[part], index - start)
    return dataset, index


def _find_valid_classes(dataset: Any, indices: list[Any] | None, labels: Tensor) -> list[str] | None:
    """Return the names that `labels` index. If the caller has remapped the labels, they index none."""
    classes = _get_declared_classes(dataset)
    if not classes or labels.min() < 0 or labels.max() >= len(classes):
        return None
    targets: Any = getattr(dataset, "targets", None)
    has_targets = isinstance(targets, list | np.ndarray | Tensor)
    if indices is not None and has_targets and len(targets) == len(dataset):
        return classes if [targets[index] for index in indices] == labels.tolist() else None
    transform = getattr(dataset, "target_transform", None)
    return classes if not transform or _preserves_indices(transform, len(classes)) else None


def _preserves_indices(transform: Any, class_count: int) -> bool:
    """True for a conversion such as `torch.tensor` or one-hot encoding."""
    try:
        return read_indices(list(map(transform, range(class_count)))).tolist() == list(range(class_count))
    except Exception:  # the transform is not defined on every index
        return False


def _get_declared_classes(dataset: Any) -> list[str] | None:
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping) and (key := find_key(features, LABEL_KEYS)):
        names = getattr(features[key], "names", None)
    else:
        names = getattr(dataset, "classes", None)
    if isinstance(names, SortedNames):
        return names
    names = list(names) if isinstance(names, list | tuple | np.ndarray) else []
    if names and isinstance(names[0], tuple):  # torchvision's ImageNet lists synonyms
        return [", ".join(synonyms) for synonyms in names]
    if isinstance(class_to_idx := getattr(dataset, "class_to_idx", None), Mapping):
        if set(class_to_idx.values()) != set(range(len(class_to_idx))):
            return None  # customized to give the model's indices
        names = sorted(class_to_idx, key=class_to_idx.__getitem__)
    # Integers list the values that the labels take, in any order; they name nothing.
    return list(map(str, names)) if all(isinstance(name, str) for name in names) else None
