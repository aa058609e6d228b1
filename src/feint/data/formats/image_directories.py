"""The labels of a directory of image files: from its class directories, or from a table in it."""

import re
from collections.abc import Sequence
from pathlib import Path

from feint.data.formats import splits
from feint.data.formats.parquet import parse_parquet_table
from feint.data.formats.splits import SPLIT_KEYWORDS, Listing, ReadOptions
from feint.data.formats.table_parsing import TABLE_SUFFIXES, Table, parse_table
from feint.data.formats.tables import find_table_splits, read_split_column, read_table
from feint.data.image_discovery import has_image_suffix, list_subdirectories
from feint.data.images import list_image_files
from feint.data.wordnet import is_wordnet_id
from feint.errors import InputError

# Matches the normalized stem of a table, after any split keyword is removed.
LABEL_TABLE_PATTERN = re.compile(r"metadata|labels?|annotations?|ground_?truth")


def read_image_directory(directory: Path, options: ReadOptions) -> Listing:
    """List every image of a directory without split directories. All have a label, or none has."""
    if tables := select_label_tables(find_label_tables(directory), directory, options):
        table = _parse_only_table(tables, options)
        listing = _read_table(table, options)
        if len(set(find_table_splits(table, options) or ())) <= 1:
            _check_all_listed(directory, listing.images, table.path)
        return listing
    subdirectories = list_subdirectories(directory)
    if nested_tables := [table for path in subdirectories for table in _find_metadata_tables(path)]:
        return _read_nested_tables(directory, nested_tables, options)
    return _read_class_directories(directory, subdirectories, options)


def find_label_tables(directory: Path) -> list[Path]:
    """Return the tables with conventional names, such as `metadata.csv`, `val.txt` or `train_labels.csv`."""
    files = directory.glob("[!.]*.*")
    suffixes = (*TABLE_SUFFIXES, ".parquet")
    return sorted(file for file in files if file.suffix.lower() in suffixes and _is_label_table(file))


def select_label_tables(tables: Sequence[Path], directory: Path, options: ReadOptions) -> list[Path]:
    """Return the `tables` that label `directory`. Only `metadata.*` has priority over class directories."""
    if metadata_tables := [table for table in tables if table.stem == "metadata"]:
        return metadata_tables
    has_classes = bool(tables) and sum(map(contains_images, list_subdirectories(directory))) > 1
    return [] if has_classes and not options.label_column else list(tables)


def read_label_table(tables: Sequence[Path], options: ReadOptions) -> Listing:
    """Read the one table in `tables`."""
    return _read_table(_parse_only_table(tables, options), options)


def read_shared_table(tables: Sequence[Path], directory: Path, options: ReadOptions) -> Listing | None:
    """Read the rows for one split `directory` from a table beside it; return None if there are none."""
    if not select_label_tables(tables, directory, options):
        return None
    table = _parse_only_table(tables, options)
    listing = _read_table(table, options)
    indices = [index for index, file in enumerate(listing.images) if file.is_relative_to(directory)]
    if not indices:
        return None
    files = [listing.images[index] for index in indices]
    if read_split_column(table, options) is None:
        _check_all_listed(directory, files, table.path)
    return Listing(files, listing.labels and [listing.labels[index] for index in indices])


def is_class_name(name: str, options: ReadOptions) -> bool:
    """Return whether a directory's `name` is a class index, a WordNet id or a class of the model."""
    is_identifier = name.isdecimal() or is_wordnet_id(name)
    return is_identifier or name.casefold().replace("_", " ") in options.model_classes


def has_loose_images(directory: Path) -> bool:
    """Return whether image files are directly in `directory`."""
    return any(has_image_suffix(file.name) for file in directory.glob("[!.]*.*"))


def contains_images(directory: Path) -> bool:
    """Return whether image files are in `directory` at any depth."""
    files = (file for path in list_subdirectories(directory) for file in path.rglob("[!.]*.*"))
    return has_loose_images(directory) or any(has_image_suffix(file.name) for file in files)


def _is_label_table(file: Path) -> bool:
    remainder = splits.remove_split_keyword(file.stem)
    is_conventional = bool(LABEL_TABLE_PATTERN.fullmatch(remainder))
    if splits.infer_split(file.stem):
        return is_conventional or remainder in ("", "list")
    # Roboflow writes _classes.csv; labels.txt is usually a list of class names.
    return file.name == "_classes.csv" or (is_conventional and file.suffix.lower() != ".txt")


def _find_metadata_tables(directory: Path) -> list[Path]:
    files = (directory / f"metadata{suffix}" for suffix in (".csv", ".jsonl", ".parquet"))
    return list(filter(Path.is_file, files))


def _parse_only_table(tables: Sequence[Path], options: ReadOptions) -> Table:
    if len(tables) > 1:
        raise InputError(f"{tables[0]} and {tables[1]} describe the same images; name one as the source.")
    is_parquet = tables[0].suffix.lower() == ".parquet"
    return parse_parquet_table(tables[0]) if is_parquet else parse_table(tables[0], options.file_column)


def _read_table(table: Table, options: ReadOptions) -> Listing:
    """A list of files without labels must not hide the labels that class directories give."""
    listing = read_table(table, options)
    if listing.labels is None and len(set(names := [file.parent.name for file in listing.images])) > 1:
        return Listing(listing.images, names)
    return listing


def _read_nested_tables(directory: Path, tables: Sequence[Path], options: ReadOptions) -> Listing:
    files: list[Path] = []
    labels: list[str] = []
    for table in tables:
        listing = read_label_table(_find_metadata_tables(table.parent), options)
        files += listing.images
        labels += listing.labels or [table.parent.name] * len(listing.images)
    _check_all_listed(directory, files, tables[0])
    return Listing(files, labels)


def _check_all_listed(directory: Path, listed_files: Sequence[Path], table: Path) -> None:
    listed = {file.absolute() for file in listed_files}
    if unlisted := [file for file in list_image_files(directory) if file.absolute() not in listed]:
        raise InputError(
            f"{len(unlisted):,} image files, such as {unlisted[0]}, have no row in {table}. "
            "Add the rows, or name the table as the source to load only the files that it lists."
        )


def _read_class_directories(directory: Path, subdirectories: Sequence[Path], options: ReadOptions) -> Listing:
    files = list_image_files(directory)
    paths = [file.relative_to(directory).parts for file in files]
    loose_names = [parts[0] for parts in paths if len(parts) == 1]
    if 0 < len(loose_names) < len(files):
        raise InputError(f"{directory} has class directories, but {loose_names[0]} is in none; move it.")
    labels = [parts[0] for parts in paths]
    for name in sorted({path.name for path in subdirectories}.difference(labels)):
        if is_class_name(name, options) and (file := next((directory / name).glob("[!.]*"), None)):
            raise InputError(f"The class directory {file.parent} has no images, only files like {file.name}.")
    # Some datasets have split directories inside each class directory: cat/train/a.png.
    names = [parts[1] if len(parts) > 2 and parts[1].casefold() in SPLIT_KEYWORDS else "" for parts in paths]
    if not any(names):
        splits.check_unsplit_source(directory, directory.absolute().name, options)
        return Listing(files, None if loose_names else labels)
    if not all(names):
        raise InputError(
            f"{files[names.index('')]} is in no split directory, but other images of {directory} are; "
            "name the directory of one split as the source."
        )

    def read_rows(indices: list[int]) -> Listing:
        return Listing([files[index] for index in indices], [labels[index] for index in indices])

    return splits.read_split_rows(directory, names, options, read_rows)
