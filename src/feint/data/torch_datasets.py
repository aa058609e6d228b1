"""Reads a PyTorch `Dataset` or `DataLoader`, or a Hugging Face dataset: each image exactly once."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils import data as torch_data

from feint.data.caching import spool_blocks
from feint.data.images import get_preprocessing, open_image
from feint.errors import InputError
from feint.io.lazy_array import Pixels
from feint.io.pixels import as_pixels, as_tensor, unify_dtypes
from feint.rng import seed_generators

IMAGE_KEYS = ("pixel_values", "image", "img", "images")
LABEL_KEYS = ("label", "labels", "target")


class ExhaustedDatasetError(InputError):
    """The source yielded no image."""


def is_dataset(source: Any) -> bool:
    is_hugging_face = isinstance(getattr(source, "features", None), Mapping)
    return is_hugging_face or isinstance(source, torch_data.Dataset | torch_data.DataLoader)


def list_indices(source: Any) -> list[Any] | None:
    """Return the index of every sample that `source` can yield, once each; None if it is iterable-style."""
    is_loader = isinstance(source, torch_data.DataLoader)
    dataset = source.dataset if is_loader else source
    if isinstance(dataset, torch_data.IterableDataset) or (not is_loader and not hasattr(source, "__len__")):
        return None
    if not is_loader:
        return list(range(len(dataset)))
    sampler = source.sampler if source.batch_sampler is None else source.batch_sampler
    is_batched = source.batch_sampler is not None
    if type(sampler) is torch_data.BatchSampler:
        sampler, is_batched = sampler.sampler, False
    match sampler:
        case torch_data.WeightedRandomSampler():
            return list(sampler.weights.nonzero().flatten().tolist())
        case torch_data.SubsetRandomSampler() if sampler.generator is not None:
            return list(map(int, sampler.indices))
        case torch_data.DistributedSampler():
            return list(range(len(dataset)))
        case torch_data.RandomSampler() if (
            sampler.replacement or sampler.generator is not None or len(sampler) != len(sampler.data_source)
        ):
            return list(range(len(sampler.data_source)))
    first, second = (_draw_indices(sampler, is_batched, len(dataset) + 1, seed) for seed in (0, 1))
    if len(set(first)) < len(first) or set(first) != set(second):
        raise InputError(
            f"The DataLoader's {type(sampler).__name__} repeats or skips images. "
            "Pass loader.dataset, or a Subset of it."
        )
    return first


def _draw_indices(sampler: Iterable[Any], is_batched: bool, max_count: int, seed: int) -> list[Any]:
    with seed_generators(seed):
        # A DataLoader draws its workers' seed first. The run hash depends on the order.
        torch.empty((), dtype=torch.int64).random_()
        indices = chain.from_iterable(sampler) if is_batched else sampler
        return [int(index) if isinstance(index, Tensor) else index for index in islice(indices, max_count)]


def read_dataset(source: Any, indices: list[Any] | None, model: nn.Module) -> tuple[Pixels, list[Any]]:
    """Return the images at `indices` (see `list_indices`), and their raw labels, or None for each."""
    is_batched = isinstance(source, torch_data.DataLoader) and source.batch_sampler is not None
    preprocessing = get_preprocessing(model)
    labels: list[Any] = []

    def convert_image(image: Any) -> Tensor:
        return preprocessing(open_image(image)) if isinstance(image, Image.Image) else as_tensor(image)

    def read_blocks() -> Iterator[Tensor]:
        for item in _iterate_items(source, indices):
            image, label = _unpack_item(item)
            if is_batched and isinstance(image, list | tuple):
                images = torch.stack(unify_dtypes(list(map(convert_image, image))))
            else:
                images = as_tensor(image) if is_batched else convert_image(image)[None]
            yield as_pixels(images[:, None] if images.ndim == 3 else images, len(labels))
            if label is None:
                labels.extend([None] * len(images))
            else:
                labels.extend(_convert_batch_labels(label) if is_batched else [_convert_label(label)])
        if not labels:
            raise ExhaustedDatasetError("The dataset is empty.")

    return spool_blocks(read_blocks()), labels


def _iterate_items(source: Any, indices: list[Any] | None) -> Iterable[Any]:
    if not isinstance(source, torch_data.DataLoader):
        return source if indices is None else (source[index] for index in indices)
    # A copy keeps the loader's class, workers and collate_fn. DataLoader forbids setting these attributes.
    loader = copy.copy(source)
    vars(loader).update(drop_last=False, generator=None, persistent_workers=False, in_order=True)
    if indices is not None:
        vars(loader)["sampler"] = indices
    if source.batch_sampler is not None:
        batch_size = source.batch_size or getattr(source.batch_sampler, "batch_size", None) or 1
        vars(loader)["batch_sampler"] = torch_data.BatchSampler(loader.sampler, batch_size, drop_last=False)
    return loader


def _unpack_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    if not isinstance(item, Mapping):
        return item, None
    image_key, label_key = find_key(item, IMAGE_KEYS), find_key(item, LABEL_KEYS)
    has_other_label = label_key is None and any("label" in str(key) or "class" in str(key) for key in item)
    if image_key is None or has_other_label:
        raise InputError(
            f"The dataset's items have the keys {', '.join(map(str, item))}. "
            "Name the image 'image' or 'pixel_values', and the label 'label'."
        )
    return item[image_key], None if label_key is None else item[label_key]


def find_key(mapping: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if key in mapping), None)


def _convert_label(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _convert_batch_labels(labels: Any) -> list[Any]:
    if type(labels) is list and isinstance(labels[0], Tensor) and labels[0].ndim == 1:
        labels = torch.stack(labels, dim=1)  # default_collate transposes labels that are lists
    return [_convert_label(label) for label in _convert_label(labels)]
