"""NumPy arrays: the members of an `.npz` archive, or `.npy` files in one directory."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feint.data.formats import splits
from feint.data.formats.columns import create_column_error, find_named_column, find_row_splits
from feint.data.formats.splits import SPLIT_KEYWORDS, Listing, ReadOptions, normalize_name
from feint.errors import InputError, wrap_input_errors
from feint.limits import MAX_ARRAY_BYTES, check_bytes

# In order of priority. An array's name is one of these, alone or joined with a split keyword.
IMAGE_ARRAYS = ("images", "x", "image", "imgs", "data")
LABEL_ARRAYS = ("labels", "y", "label", "targets", "target")
CLASS_ARRAYS = ("classes", "class_names", "label_names")
SIZE_ADVICE = "Use class directories or Parquet, which are streamed."

LoadArray = Callable[[str], Any]


def read_npz(path: Path, options: ReadOptions) -> Listing:
    """Read the requested split of an `.npz` archive."""
    with wrap_input_errors(f"Cannot read {path}"), np.load(path, allow_pickle=False) as arrays:
        size = sum(member.file_size for member in arrays.zip.infolist())
        check_bytes(path, size, MAX_ARRAY_BYTES, SIZE_ADVICE)
        return _read_arrays(path, list(arrays), arrays.__getitem__, options)


def read_npy(source: Path, options: ReadOptions) -> Listing:
    """Read an `.npy` file of images with the labels beside it, or a split of a directory of such files."""
    directory = source if source.is_dir() else source.parent
    files = {file.stem: file for file in sorted(directory.glob("[!.]*.[nN][pP][yY]"))}

    def load_array(name: str) -> Any:
        with wrap_input_errors(f"Cannot read {files[name]}"):
            check_bytes(files[name], files[name].stat().st_size, MAX_ARRAY_BYTES, SIZE_ADVICE)
            # Mapping first compares the shape in the header with the file size, before any allocation.
            return np.array(np.load(files[name], mmap_mode="r", allow_pickle=False))

    if source.is_dir():
        return _read_arrays(source, list(files), load_array, options)
    files[source.stem] = source
    splits.check_unsplit_source(source, source.stem, options)
    label_name = _find_label_array(source, list(files), source.stem, options)
    return _create_listing(load_array(source.stem), None if label_name is None else load_array(label_name))


def has_image_array(directory: Path) -> bool:
    """Return whether `directory` has an `.npy` file that is named like an array of images."""
    return any(_parse_name(file.stem, IMAGE_ARRAYS) is not None for file in directory.glob("*.npy"))


def _read_arrays(source: Path, names: list[str], load_array: LoadArray, options: ReadOptions) -> Listing:
    image_names = _find_arrays(names, IMAGE_ARRAYS)

    def read_pair(image_name: str, options: ReadOptions) -> Listing:
        images = load_array(image_name)
        label_name = _find_label_array(source, names, image_name, options)
        if label_name is None and options.label_column is None:
            paired = [_find_label_array(source, names, name, options) for name in image_names.values()]
            used = {image_name, "split", *image_names.values(), *paired}
            unused = [name for name in names if name not in used]
            if candidates := [name for name in unused if load_array(name).shape[:1] == images.shape[:1]]:
                raise create_column_error(source, candidates, "label_column", "has no recognized label array")
        labels = None if label_name is None else load_array(label_name)
        class_arrays = (load_array(name) for name in names if name in CLASS_ARRAYS and name != label_name)
        classes = next((array.tolist() for array in class_arrays if array.dtype.kind == "U"), None)
        row_splits = find_row_splits(names, lambda name: load_array(name).astype(str).tolist())
        if row_splits is None or len(row_splits) != len(images):
            splits.check_unsplit_source(source, f"{source.stem} {image_name}", options)
            return _create_listing(images, labels, classes)
        if labels is not None and labels.shape[:1] != images.shape[:1]:
            raise InputError(f"{source} has {labels.size:,} labels for {len(images):,} images.")

        def read_rows(indices: list[int]) -> Listing:
            return _create_listing(images[indices], None if labels is None else labels[indices], classes)

        return splits.read_split_rows(source, row_splits, options, read_rows)

    if options.file_column is not None:
        return read_pair(find_named_column(source, names, options.file_column, "file_column"), options)
    if not image_names:
        raise create_column_error(source, names, "file_column", "has no array named images, x or x_train")
    unsplit_name = image_names.pop("", None)
    if unsplit_name is not None and not image_names:
        return read_pair(unsplit_name, options)
    if unsplit_name is not None:  # x beside x_test
        image_names.setdefault("train", unsplit_name)
    return splits.read_split(source, image_names, options, read_pair)


def _find_label_array(source: Path, names: list[str], image_name: str, options: ReadOptions) -> str | None:
    if (requested := options.label_column) is not None:
        return find_named_column(source, names, requested, "label_column") if requested else None
    # cifar_test_images pairs with cifar_test_labels, and test with test_labels.
    words = normalize_name(image_name).split("_")
    stem = [word for word in words if word not in IMAGE_ARRAYS]
    for label_word in LABEL_ARRAYS:
        for name in names:
            if sorted(normalize_name(name).split("_")) == sorted([*stem, label_word]):
                return name
    keywords = [_parse_name(image_name, IMAGE_ARRAYS), *words]
    split = next((SPLIT_KEYWORDS[word] for word in keywords if word in SPLIT_KEYWORDS), None)
    label_names = _find_arrays(names, LABEL_ARRAYS).items()
    return next((name for keyword, name in label_names if SPLIT_KEYWORDS.get(keyword) == split), None)


def _find_arrays(names: Sequence[str], roles: Sequence[str]) -> dict[str, str]:
    """Return the names that match `roles`, by split keyword."""
    matches = ((_parse_name(name, [role]), name) for role in reversed(roles) for name in names)
    return {keyword: name for keyword, name in matches if keyword is not None}


def _parse_name(name: str, roles: Sequence[str]) -> str | None:
    """Return the split keyword in `name`, "" if it has none, or None if it does not match `roles`."""
    role, keyword = "|".join(roles), "|".join(SPLIT_KEYWORDS)
    match = re.fullmatch(rf"(?:{role})_?({keyword})?|({keyword})_?(?:{role})", normalize_name(name))
    return match and (match[1] or match[2] or "")


def _create_listing(images: Any, labels: Any, classes: list[str] | None = None) -> Listing:
    if images.ndim < 3:
        raise InputError(f"Expected images [N, H, W], [N, C, H, W] or [N, H, W, C]; got {images.shape}.")
    if labels is None or (labels.size and labels.dtype.kind in "if" and (labels == -1).all()):
        return Listing(images, None)
    if images.ndim == 3 and labels.shape[:1] == images.shape[:1]:  # three gray images are not one in color
        images = images[:, None]
    if labels.dtype.kind in "SU":
        return Listing(images, labels.ravel().tolist())
    return Listing(images, labels.tolist(), classes)
