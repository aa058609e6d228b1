"""Locating the image files that a table names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from feint.data.formats.splits import ReadOptions, infer_split
from feint.data.formats.table_parsing import Table
from feint.data.image_discovery import has_image_suffix, list_subdirectories
from feint.errors import InputError

IMAGE_DIRECTORY_NAMES = ("images", "imgs", "img", "JPEGImages", "data")
ANNOTATION_DIRECTORY_NAMES = ("annotations", "labels", "lists", "meta", "metadata", "splits")
OPTION = "image_directory= (--image-directory)"


def locate_files(table: Table, column: str, options: ReadOptions) -> list[Path]:
    """Return the file of every row. The names may lack extensions, and are relative to one directory."""
    names, index = table.get_values(column), _FileIndex()
    directory = options.image_directory or _find_image_directory(table.path, names, index, options.split)
    files = []
    for row, name in zip(table.rows, names, strict=True):
        matches = index.find_files(directory, name)
        if len(matches) != 1:
            location = f"Line {row.line_number} of {table.path} names {name[:100]!r}"
            if matches:
                raise InputError(f"{location}, which matches {matches[0]} and {matches[1]}; name one.")
            raise InputError(
                f"{location}, and there is no such file in {directory}. Correct the name, "
                f"or pass {OPTION} or file_column= (--file-column)."
            )
        files.append(matches[0])
    return files


class _FileIndex:
    """Lists each directory at most once, so that names without extensions take linear time."""

    def __init__(self) -> None:
        self._directories: dict[Path, dict[str, list[Path]]] = {}

    def find_files(self, directory: Path, name: str) -> list[Path]:
        path = directory / name.replace("\\", "/")
        if os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises on an overlong name)
            return [path]
        if name and path.parent not in self._directories:
            files = self._directories[path.parent] = defaultdict(list)
            for file in sorted(path.parent.glob("*.*")) if os.path.isdir(path.parent) else ():  # noqa: PTH112
                if has_image_suffix(file.name):
                    files[_create_key(file.name)].append(file)
                    files[_create_key(file.stem)].append(file)
        return self._directories[path.parent].get(_create_key(path.name), []) if name else []


def _create_key(name: str) -> str:
    """macOS and Windows ignore letter case, and encode accents differently."""
    return unicodedata.normalize("NFC", name).casefold()


def _find_image_directory(path: Path, names: Sequence[str], index: _FileIndex, split: str | None) -> Path:
    if index.find_files(path.parent, names[0]):
        return path.parent
    roots = [path.parent]
    if path.absolute().parent.name.casefold() in ANNOTATION_DIRECTORY_NAMES:
        roots.append(path.absolute().parent.parent)
    splits: dict[Path, str | None] = dict.fromkeys(roots)
    for directory in (subdirectory for root in roots for subdirectory in list_subdirectories(root)):
        splits[directory] = infer_split(directory.name)
        if splits[directory] or directory.name in IMAGE_DIRECTORY_NAMES:
            for nested in list_subdirectories(directory):  # images/train, train/images, train/train
                splits[nested] = splits[directory] or infer_split(nested.name)
    # train/0.png and test/0.png are different images, so a table's own split has priority.
    own_split = infer_split(path.stem) or infer_split(split or "")
    has_own_directory = own_split is not None and own_split in splits.values()
    candidates = [
        directory
        for directory, directory_split in splits.items()
        if (not has_own_directory or directory_split in (own_split, None))
        and index.find_files(directory, names[0])
    ]
    complete = [root for root in candidates if all(index.find_files(root, name) for name in names)]
    if len(complete) > 1:
        raise InputError(f"The files of {path} are in both {complete[0]} and {complete[1]}; pass {OPTION}.")
    return (complete or candidates or roots)[0]
