"""Directories: which format one holds, and which of its entries are splits."""

import os
from collections import defaultdict
from pathlib import Path

from feint.data.formats import image_directories, splits
from feint.data.formats.arrays import has_image_array, read_npy
from feint.data.formats.idx import find_idx_files, read_idx_directory
from feint.data.formats.image_directories import contains_images, has_loose_images, is_class_name
from feint.data.formats.parquet import has_image_column, read_parquet
from feint.data.formats.splits import SPLIT_KEYWORDS, Listing, ReadOptions, infer_split
from feint.data.image_discovery import has_image_suffix, list_subdirectories
from feint.data.output_files import find_output_files
from feint.errors import InputError

WRAPPER_NAMES = ("data", "dataset", "raw", "images", "unknown", "unlabeled", "unlabelled")
MAX_PARQUET_DEPTH = 3  # data/<configuration>/<split>/0000.parquet


def read_directory(directory: Path, options: ReadOptions) -> Listing:
    """Read the requested split of a directory of IDX, Parquet, `.npy` or image files."""
    if idx_files := find_idx_files(directory):
        return read_idx_directory(directory, idx_files, options)
    if parquet_files := _find_parquet_files(directory):
        return read_parquet(directory, parquet_files, options)
    if has_image_array(directory) and not contains_images(directory):
        return read_npy(directory, options)
    subdirectories = [path for path in list_subdirectories(directory) if not find_output_files(path).names]
    tables = image_directories.find_label_tables(directory)
    candidates = subdirectories if _are_splits(subdirectories, options) else []
    parts = {
        path.name: path for path in candidates if path.name.lower() in SPLIT_KEYWORDS or contains_images(path)
    }
    part_splits = [infer_split(name) for name in parts]
    table_parts = {path.stem: path for path in tables if infer_split(path.stem) not in (None, *part_splits)}

    def read_part(part: Path, options: ReadOptions) -> Listing:
        if part.is_file():
            own_tables = [table for table in tables if table.stem == part.stem]
            return image_directories.read_label_table(own_tables, options)
        split = infer_split(part.name)
        own_tables = [table for table in tables if split and infer_split(table.stem) == split]
        # With val.csv but no val/, the train directory can hold the images of both splits.
        if own_tables and (table_parts or image_directories.select_label_tables(own_tables, part, options)):
            if part_splits.count(split) > 1:
                raise InputError(f"{directory} has several {split} directories; load {own_tables[0]}.")
            return image_directories.read_label_table(own_tables, options)
        shared_tables = [table for table in tables if not infer_split(table.stem)]
        listing = image_directories.read_shared_table(shared_tables, part, options)
        return listing or read_directory(part, options)

    if parts or table_parts:
        return splits.read_split(directory, parts | table_parts, options, read_part)
    if len(subdirectories) == 1 and not tables and _is_wrapper(subdirectories[0], options):
        return read_directory(subdirectories[0], options)
    return image_directories.read_image_directory(directory, options)


def _find_parquet_files(directory: Path) -> list[Path]:
    files = sorted(_list_parquet_files(directory, depth=0))
    # Beside image files, a Parquet file can hold labels or embeddings instead of the dataset.
    return list(filter(has_image_column, files)) if files and contains_images(directory) else files


def _list_parquet_files(directory: Path, depth: int) -> list[Path]:
    """The first image file ends the search of a subdirectory, so class directories are not listed in full."""
    files, subdirectories = [], []
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.name.lower().endswith(".parquet") and entry.is_file():
                files.append(Path(entry))
            elif depth and has_image_suffix(entry.name):
                return []
            elif depth < MAX_PARQUET_DEPTH and entry.is_dir() and os.access(entry, os.R_OK):
                subdirectories.append(Path(entry))
    return files + [file for path in subdirectories for file in _list_parquet_files(path, depth + 1)]


def _are_splits(subdirectories: list[Path], options: ReadOptions) -> bool:
    """Tell splits from classes such as `train` (CIFAR-100), `valid` or `test tube`."""
    groups = defaultdict(list)
    for path in subdirectories:
        if infer_split(path.name):
            groups[splits.remove_split_keyword(path.name)].append(path)
    all_have_keywords = sum(map(len, groups.values())) == len(subdirectories)
    # Among other directories, seg_train is a split only beside seg_test.
    candidates = [
        path
        for remainder, group in groups.items()
        if all_have_keywords or not remainder or len({infer_split(path.name) for path in group}) > 1
        for path in group
    ]
    if not candidates:
        return False
    nested = [child for path in candidates for child in list_subdirectories(path)]
    if all(is_class_name(path.name, options) for path in candidates):
        # A class named `train` has image files; a split of that name has class directories.
        return any(is_class_name(path.name, options) for path in nested)
    if len(candidates) > 1 or nested or image_directories.find_label_tables(candidates[0]):
        return True
    others = [path for path in subdirectories if path not in candidates]
    return not has_loose_images(candidates[0].parent) and not any(map(contains_images, others))


def _is_wrapper(directory: Path, options: ReadOptions) -> bool:
    """Tell a sole class directory from one that only wraps the dataset, such as `pets/pets/`."""
    parent = directory.absolute().parent
    if is_class_name(directory.name, options) or has_loose_images(parent):
        return False
    has_splits = _are_splits(list_subdirectories(directory), options)
    return has_splits or directory.name.casefold() in (parent.name.casefold(), *WRAPPER_NAMES)
