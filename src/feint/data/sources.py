"""`load_data`: datasets by name or path."""

import io
import os
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from feint.class_names import list_synonyms
from feint.data.caching import spool_blocks
from feint.data.dataset import Data, build_data
from feint.data.formats.arrays import read_npy, read_npz
from feint.data.formats.directories import read_directory
from feint.data.formats.idx import IDX_NAME_PATTERN, read_idx_file
from feint.data.formats.parquet import read_parquet
from feint.data.formats.splits import SPLIT_KEYWORDS, Listing, ReadOptions, read_split
from feint.data.formats.table_parsing import TABLE_SUFFIXES, parse_table
from feint.data.formats.tables import read_table
from feint.data.images import get_preprocessing, read_inputs
from feint.data.model_classes import get_declared_classes, get_model_classes
from feint.errors import InputError, check_choice, wrap_input_errors
from feint.io.directories import PathLike

SAMPLES = Path(__file__).with_name("samples")
TORCHVISION_DATASETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
DATASET_NAMES = ("mnist-sample", *TORCHVISION_DATASETS)


def load_data(
    source: PathLike,
    model: nn.Module | None = None,
    *,
    split: str | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    image_directory: PathLike | None = None,
    label_type: str | None = None,
) -> Data:
    """Load one split of a dataset.

    Args:
        source: A directory of class directories or of images; a table of files and labels; `.npz`, `.npy`,
            Parquet or IDX files, or their directory; or `mnist-sample`, `mnist`, `fashion-mnist`, `cifar10`.
            A suffix such as `:train`, `:validation` or `:test` selects a split, which must then exist.
        model: The model that the data is for. Image files go through its resize and crop, and labels follow
            its classes, by name, index or WordNet id.
        split: "train", "validation" or "test": the split to load if `source` has splits and no suffix.
            By default, the train split or the only one. Validation serves where no test split has labels.
        file_column: The column or array of images, if it is not recognized.
        label_column: The column or array of labels, if it is not recognized; "" if none holds labels.
        image_directory: The directory that the file names in a table are relative to.
        label_type: "name" or "index": how to read numeric labels that are valid as both.

    Returns:
        The images at the model's input size, and their labels if they have any.

    Raises:
        InputError: The source is unreadable or ambiguous, or lacks the split; or a label matches no class.
    """
    if split is not None:
        check_choice("split", split, ("train", "validation", "val", "test"))
    name, suffix = _parse_source(str(source))
    class_names = get_declared_classes(model)
    options = ReadOptions(
        split=suffix or split,
        is_split_required=suffix is not None,
        file_column=file_column,
        label_column=label_column,
        image_directory=None if image_directory is None else Path(image_directory).expanduser(),
        model_classes=frozenset(chain.from_iterable(map(list_synonyms, class_names))),
    )
    try:
        listing = _read_source(name, options)
    except OSError as error:
        raise InputError(f"Cannot read {name} ({error}).") from error
    if label_column and listing.labels is None:
        raise InputError(f"{name} has no label_column={label_column!r}; name its table as the source.")
    images = listing.images
    if isinstance(images, Iterator):
        preprocessing = get_preprocessing(model)
        images = spool_blocks(read_inputs(batch, preprocessing) for batch in images)
    data = build_data(images, listing.labels, model, listing.classes, label_type)
    data.origin = replace(data.origin, source=name, split=listing.split)
    if class_names:
        data.check_labels(len(get_model_classes(model, data.get_sample())))
    return data


def _parse_source(source: str) -> tuple[str, str | None]:
    """Separate the split suffix. A colon can also be part of a path."""
    name, _, suffix = source.rpartition(":")
    if not name or not suffix or _path_exists(source):
        return source, None
    is_split = suffix in SPLIT_KEYWORDS or name in DATASET_NAMES or (len(name) > 1 and _path_exists(name))
    return (name, suffix) if is_split else (source, None)


def _path_exists(name: str) -> bool:
    return os.path.exists(Path(name).expanduser())  # noqa: PTH110 (`Path.exists` raises on an overlong name)


def _read_source(name: str, options: ReadOptions) -> Listing:
    path = SAMPLES if name == "mnist-sample" else Path(name).expanduser()
    if path.is_file():
        return _read_file(path, options)
    if path.is_dir() and (name not in TORCHVISION_DATASETS or _holds_data(path)):
        return read_directory(path, options)
    if name in TORCHVISION_DATASETS:
        splits = {"train": True, "test": False}
        return read_split(name, splits, options, lambda is_train, _: _download_split(name, is_train))
    raise InputError(f"There is no file or directory {name!r}. Datasets by name: {', '.join(DATASET_NAMES)}.")


def _holds_data(directory: Path) -> bool:
    """A directory that is named like a known dataset may only hold results."""
    return any(any(directory.glob(pattern)) for pattern in ("*idx3*", "**/*.parquet", "train*", "test*"))


def _read_file(path: Path, options: ReadOptions) -> Listing:
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return read_table(parse_table(path, options.file_column), options)
    if suffix == ".parquet":
        return read_parquet(path, [path], options)
    if suffix == ".npz":
        return read_npz(path, options)
    if suffix == ".npy":
        return read_npy(path, options)
    if IDX_NAME_PATTERN.search(path.name):
        return read_idx_file(path, options)
    raise InputError(
        f"{path} is not a supported type of dataset. Give a directory, {', '.join(TABLE_SUFFIXES)}, "
        ".parquet, .npz, .npy or IDX (x-images-idx3-ubyte). Unpack archives, and save spreadsheets as CSV."
    )


def _download_split(name: str, is_train: bool) -> Listing:
    import torchvision.datasets  # a slow import, which only these datasets need

    root = Path(torch.hub.get_dir()) / "datasets"
    fix = "Check the network connection, give a directory of IDX files, or use the built-in mnist-sample."
    # torchvision prints its progress, and stdout may be carrying JSON.
    with wrap_input_errors(f"Cannot download {name} to {root}", fix), redirect_stdout(io.StringIO()):
        dataset = getattr(torchvision.datasets, TORCHVISION_DATASETS[name])(root, is_train, download=True)
    classes = None if name == "mnist" else dataset.classes
    return Listing(dataset.data, torch.as_tensor(dataset.targets), classes)
