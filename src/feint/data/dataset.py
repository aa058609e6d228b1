"""`Data`, and the conversion of the caller's images and labels to it."""

import copy
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from feint.data.dataset_classes import list_sample_files, resolve_dataset_labels
from feint.data.image_files import ImageFiles, load_files
from feint.data.images import get_preprocessing, list_image_sources
from feint.data.labels import SortedNames, resolve_labels
from feint.data.origin import DataOrigin
from feint.data.torch_datasets import ExhaustedDatasetError, is_dataset, list_indices, read_dataset
from feint.devices import move_to_device
from feint.errors import InputError, wrap_input_errors
from feint.io.lazy_array import LazyArray, Pixels, iterate_blocks, select_rows
from feint.io.pixels import as_pixels, compute_fingerprints, to_float
from feint.models.classifier import Classifier
from feint.rng import create_generator, seed_generators

HELD_OUT_FRACTION = 0.2
MAX_HELD_OUT_COUNT = 10_000
MAX_DEVICE_BYTES = 2 << 30


class Data(Dataset[tuple[Tensor, Tensor]]):
    """A dataset of images at the model's input size, with optional labels.

    An integer index gives `(image, label)`; a slice, a mask or a tensor of indices gives a subset.
    The `pixels` of a large dataset stay on disk, and are read in batches.

    Args:
        pixels: `[N, C, H, W]` images: `uint8`, or floats in [0, 1].
        labels: `[N]` class indices, or None.
        classes: The class names that `labels` index. A job maps them to its model's classes by name.
        reload: Reads the same rows of a `Dataset` or `DataLoader` again, with its random transforms seeded
            by the argument. None for static data.
        trust_labels: Skip the check for shifted or permuted labels, for images that the model is expected
            to misclassify consistently.

    Raises:
        InputError: `pixels` and `labels` differ in length.
    """

    def __init__(
        self,
        pixels: Pixels,
        labels: Tensor | None,
        classes: Sequence[str] | None = None,
        *,
        reload: Callable[[int], "Data"] | None = None,
        trust_labels: bool = False,
    ) -> None:
        if labels is not None and len(labels) != len(pixels):
            raise InputError(f"There are {len(pixels)} images but {len(labels)} labels; give one per image.")
        self.pixels, self.labels, self.classes = pixels, labels, classes
        self.reload, self.trust_labels = reload, trust_labels
        self.files: ImageFiles | None = None  # set if `pixels` were resized or cropped from files
        self.origin = DataOrigin(torch.arange(len(pixels)))

    @property
    def images(self) -> Tensor:
        """All images as `[N, C, H, W]` floats in [0, 1], in memory."""
        return self.take(slice(None))

    def take(self, indices: Tensor | slice) -> Tensor:
        """Return the images at `indices` as floats in [0, 1]."""
        return to_float(self.pixels[indices])

    def create_batch_reader(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Return a `take` that gives images on `device`. A small in-memory dataset is copied there once."""
        pixels = self.pixels
        if isinstance(pixels, Tensor) and pixels.nbytes <= MAX_DEVICE_BYTES:
            device_pixels = pixels.to(device)
            return lambda indices: to_float(device_pixels[move_to_device(indices, device)])
        return lambda indices: to_float(move_to_device(pixels[indices], device))

    def load_into_memory(self) -> "Data":
        return _replace(self, pixels=self.pixels[:])

    def replace_pixels(self, pixels: Pixels) -> "Data":
        """Return the same rows with other pixels, such as those for another model."""
        return _replace(self, pixels=pixels, files=None, reload=None)

    def drop_files(self) -> "Data":
        """Return the same pixels, for attacks at the model's input size."""
        return _replace(self, files=None)

    def get_sample(self) -> Tensor:
        """Return the first few images, for probing a model; one gray image if the dataset is empty."""
        return _get_sample(self.pixels)

    def split(self, seed: int = 0, max_count: int = MAX_HELD_OUT_COUNT) -> tuple["Data", "Data"]:
        """Hold out a random fifth of the images.

        Args:
            seed: Seeds the permutation.
            max_count: The maximum number of held-out images.

        Returns:
            The remaining images, and the held-out images.

        Raises:
            InputError: There are fewer than two images.
        """
        remaining, held_out = self.split_indices(seed, max_count)
        return self[remaining], self[held_out]

    def split_indices(self, seed: int = 0, max_count: int = MAX_HELD_OUT_COUNT) -> tuple[Tensor, Tensor]:
        """Return the indices of the two parts of `split`."""
        if len(self) < 2:
            raise InputError(f"{len(self)} images are too few to hold some out; give more, or a test set.")
        count = min(max(1, round(HELD_OUT_FRACTION * len(self))), max_count)
        order = torch.randperm(len(self), generator=create_generator(seed))
        return order[count:], order[:count]

    def compute_fingerprints(self) -> Tensor:
        """Return a hash of each image's 8-bit pixels, by which training images are recognized."""
        if isinstance(self.pixels, LazyArray) and self.pixels.fingerprints is not None:
            return self.pixels.fingerprints[self.pixels.indices]
        return torch.cat([compute_fingerprints(block) for block in iterate_blocks(self.pixels)])

    def compute_digest(self) -> str:
        """Return one hash of all images, in their order."""
        return hashlib.sha256(self.compute_fingerprints().numpy().tobytes()).hexdigest()

    def exclude_fingerprints(self, fingerprints: Tensor) -> "Data":
        """Return the images whose fingerprints are not in `fingerprints`. At least one must remain."""
        return select_unused(self, torch.isin(self.compute_fingerprints(), fingerprints), "the run itself")

    def get_class_names(self, model: Classifier, names: list[str]) -> list[str]:
        """Return the model's `names`, or the dataset's if the model has only indices."""
        is_usable = model.classes is None and self.classes is not None and len(self.classes) == len(names)
        return list(self.classes or names) if is_usable else names

    def pad_classes(self, class_count: int) -> "Data":
        """Name the outputs that the labels leave unused, for training a model without class names."""
        if not isinstance(self.classes, SortedNames) or len(self.classes) >= class_count:
            return self
        unused = [f"unused {index}" for index in range(len(self.classes), class_count)]
        return _replace(self, classes=[*self.classes, *unused])

    def check_labels(self, class_count: int) -> None:
        """Refuse labels that are not indices of a model with `class_count` outputs."""
        if (labels := self.labels) is None:
            return
        if isinstance(self.classes, SortedNames) and len(self.classes) != class_count:
            raise InputError(
                f"The labels are {len(self.classes)} names, such as {self.classes[0]!r}, but the model has "
                f"none, and {class_count} outputs. Pass classes= to feint.Classifier, one name per output."
            )
        if len(invalid := ((labels < 0) | (labels >= class_count)).nonzero()):
            is_one_based = labels.min() >= 1 and labels.max() == class_count
            hint = " The labels look 1-based; subtract 1." if is_one_based else ""
            raise InputError(
                f"Image {int(invalid[0])} has label {int(labels[invalid[0]])}, "
                f"but the model has classes 0 to {class_count - 1}.{hint}"
            )

    def __len__(self) -> int:
        return len(self.pixels)

    @overload
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]: ...
    @overload
    def __getitem__(self, index: slice | Tensor) -> "Data": ...
    def __getitem__(self, index: Any) -> Any:
        labels = None if self.labels is None else self.labels[index]
        if not isinstance(index, slice | list) and getattr(index, "ndim", 0) == 0:
            return to_float(self.pixels[index]), labels
        reload = self.reload
        reload_subset = None if reload is None else lambda seed: reload(seed)[index]
        pixels, files = select_rows(self.pixels, index), self.files and self.files.select_rows(index)
        return _replace(
            self,
            pixels=pixels,
            labels=labels,
            reload=reload_subset,
            files=files,
            origin=self.origin.select_rows(index),
        )

    def __repr__(self) -> str:
        kind = "unlabeled images" if self.labels is None else "images"
        return f"<Data: {len(self):,} {kind} of {'×'.join(map(str, self.pixels.shape[1:]))}>"


def as_data(data: Any, model: nn.Module) -> Data:
    """Convert `Data`, an `(images, labels)` pair, bare images, a `Dataset` or a `DataLoader` for `model`."""
    if isinstance(data, Data):  # it may have been built by hand, or loaded for another class order
        adapted, reload = build_data(data.pixels, data.labels, model, data.classes), data.reload
        reload_adapted = None if reload is None else lambda seed: as_data(reload(seed), model)
        return _replace(
            adapted,
            reload=reload_adapted,
            trust_labels=data.trust_labels,
            files=data.files,
            origin=data.origin,
        )
    if isinstance(data, str | os.PathLike):
        raise InputError(f"Load the data first: feint.load_data({str(data)!r}, model).")
    if is_dataset(data):
        return _load_dataset(data, model)
    if isinstance(data, tuple | list) and len(data) == 2 and _could_be_labels(data[1]):
        return build_data(data[0], data[1], model)
    return build_data(data, None, model)


def build_data(
    images: Any,
    labels: Any,
    model: nn.Module | None,
    classes: Sequence[str] | None = None,
    label_type: str | None = None,
) -> Data:
    """Build `Data` from pixels, files or PIL images. `resolve_labels` describes the other arguments."""
    if sources := list_image_sources(images):
        pixels, files = load_files(sources, get_preprocessing(model))
    else:
        pixels, files = images if isinstance(images, LazyArray) else as_pixels(images), None
    if labels is not None:
        labels, classes = resolve_labels(labels, model, _get_sample(pixels), classes, label_type)
    data = _replace(Data(pixels, labels, classes), files=files)
    if sources and len(paths := [one.absolute() for one in sources if isinstance(one, Path)]) == len(sources):
        data.origin = replace(data.origin, paths=paths)
    return data


def select_unused(data: Data, is_used: Tensor, usage: str, alternative: str = "") -> Data:
    """Return the images that were not used in `usage`. If there is none, the error offers `alternative`."""
    if not is_used.any():
        return data
    if is_used.all():
        raise InputError(
            f"All {len(data):,} images were used in {usage}, so a rate on them is not held out. "
            f"Pass test images{alternative}."
        )
    return data[~is_used]


def _replace(data: Data, **attributes: Any) -> Data:
    result = copy.copy(data)
    vars(result).update(attributes)
    return result


def _get_sample(pixels: Pixels) -> Tensor:
    return to_float(pixels[:8]) if len(pixels) else torch.full((1, *pixels.shape[1:]), 0.5)


def _could_be_labels(value: Any) -> bool:
    return value is None or isinstance(value, int | list | tuple) or getattr(value, "ndim", 3) <= 2


def _load_dataset(source: Any, model: nn.Module) -> Data:
    with wrap_input_errors("Cannot read the dataset"):
        indices = list_indices(source)

    def read_source(seed: int) -> Data:
        # Transforms draw from the global generators.
        with seed_generators(seed), wrap_input_errors("Cannot read the dataset"):
            pixels, labels = read_dataset(source, indices, model)
            if all(label in (None, -1) for label in labels):  # Hugging Face labels an unlabeled split -1
                return Data(pixels, None)
            return Data(pixels, *resolve_dataset_labels(source, indices, labels, model, _get_sample(pixels)))

    def reload(seed: int) -> Data:
        try:
            data = _replace(read_source(seed), reload=reload)
        except ExhaustedDatasetError:
            return first  # a generator can be read only once
        if indices is not None or data.labels is None or first.labels is None:
            return data
        if torch.equal(data.labels, first.labels):  # rows of an iterable-style source have no index
            return data
        if torch.equal(data.compute_fingerprints().sort().values, first.compute_fingerprints().sort().values):
            return first  # it only shuffles
        raise InputError(
            "The IterableDataset yields other images in another order on each pass, so no part of it can be "
            "held out. Give a map-style Dataset, or turn off its shuffling."
        )

    first = _replace(read_source(0), reload=reload)
    dataset = source.dataset if isinstance(source, DataLoader) else source
    first.origin = replace(
        first.origin,
        source=type(dataset).__name__,
        paths=list_sample_files(dataset, indices),
        is_transformed=True,
    )
    return first
