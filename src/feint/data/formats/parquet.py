"""Parquet files and directories of them, as Hugging Face Datasets writes and reads them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from feint.data.formats import columns, splits
from feint.data.formats.splits import Listing, ReadOptions, infer_split
from feint.data.formats.table_parsing import Table, convert_records
from feint.data.formats.tables import read_table
from feint.data.images import EmbeddedImage
from feint.errors import InputError, wrap_input_errors

BATCH_SIZE = 64
SHARD_PATTERN = re.compile(r"-\d+-of-\d+.*")
SHARD_NUMBER_PATTERN = re.compile(r"([-_. ](part|shard))?[-_. \d]+$")


@dataclass(frozen=True)
class _Shard:
    """One file, without its images."""

    path: Path
    image_column: str
    labels: list[Any]  # None for a row without a label
    classes: list[str] | None
    row_splits: list[str] | None


def has_image_column(path: Path) -> bool:
    """Return whether a Parquet file embeds images."""
    with _open_file(path) as file:
        return bool(_list_image_columns(file.schema_arrow))


def parse_parquet_table(path: Path) -> Table:
    """Parse a Parquet file that names image files instead of embedding them."""
    with _open_file(path) as file:
        return convert_records(path, dict(enumerate(file.read().to_pylist(), 1)))


def read_parquet(source: Path, files: Sequence[Path], options: ReadOptions) -> Listing:
    """Read the requested split of `source`: a Parquet file, or the directory of the sorted `files`."""
    parts = _group_files(source, files) if source.is_dir() else None
    if parts is None:
        return _read_shards(source, files, options)
    return splits.read_split(source, parts, options, partial(_read_shards, source))


def _group_files(directory: Path, files: Sequence[Path]) -> dict[str, list[Path]] | None:
    """Group the shards by split name; return None if they are not divided into splits."""
    parts = defaultdict(list)
    configurations = set()
    for file in files:
        directories = file.parent.relative_to(directory).parts
        name = (SHARD_PATTERN if SHARD_PATTERN.search(file.stem) else SHARD_NUMBER_PATTERN).sub("", file.stem)
        if not infer_split(name):
            name = next(filter(infer_split, directories), name or file.parent.name)
        parts[name].append(file)
        split = infer_split(name) or name
        configurations.add(tuple(part for part in directories if (infer_split(part) or part) != split))
    if len(configurations) > 1:
        listed = ", ".join(sorted(str(directory.joinpath(*names)) for names in configurations)[:10])
        raise InputError(f"{directory} has Parquet files of several configurations; name one of {listed}.")
    has_named_splits = len(parts) > 1 and all(SHARD_PATTERN.search(file.stem) for file in files)
    return parts if has_named_splits or any(map(infer_split, parts)) else None


def _read_shards(source: Path, files: Sequence[Path], options: ReadOptions) -> Listing:
    if len(files) == 1 and not has_image_column(files[0]):
        return read_table(parse_parquet_table(files[0]), options)
    shards = [_read_shard(file, options) for file in files]
    labels, classes = _concatenate_labels(shards)
    if not labels:
        raise InputError(f"{source} has no rows.")

    def read_rows(indices: Sequence[int]) -> Listing:
        images = _iterate_images(shards, set(indices), options.image_directory)
        selected = [labels[index] for index in indices]
        unlabeled_count = selected.count(None)
        if unlabeled_count == len(selected):  # as in the test splits of competitions
            return Listing(images, None)
        if unlabeled_count:
            raise InputError(
                f"{unlabeled_count:,} of {len(selected):,} rows of {source} have the label -1 or null, "
                f"the first at index {indices[selected.index(None)]}. Label or remove them."
            )
        return Listing(images, selected, classes)

    if all(shard.row_splits is None for shard in shards):
        splits.check_unsplit_source(source, source.stem, options)
        return read_rows(range(len(labels)))
    row_splits = [name for shard in shards for name in shard.row_splits or [""] * len(shard.labels)]
    return splits.read_split_rows(source, row_splits, options, read_rows)


def _read_shard(path: Path, options: ReadOptions) -> _Shard:
    with _open_file(path) as file, wrap_input_errors(f"Cannot read {path}"):
        schema = file.schema_arrow
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        class_names = {name: _get_class_names(features.get(name)) for name in schema.names}

        def read_column(name: str) -> list[Any]:
            return list(file.read([name])[name].to_pylist())

        def read_split_column(name: str) -> list[Any]:
            names, values = class_names[name], read_column(name)
            return [names[value] for value in values] if names else values

        if not (image_columns := _list_image_columns(schema)):
            raise InputError(f"{path} has no column of embedded images; name one Parquet file as the source.")
        image_column = columns.find_file_column(path, image_columns, image_columns, options.file_column)
        other_columns = [name for name in schema.names if name not in image_columns]
        class_columns = [name for name in other_columns if class_names[name] and name != "split"]
        label_column = columns.find_label_column(path, other_columns, options.label_column, class_columns)
        split_columns = [name for name in other_columns if name != label_column]
        row_splits = columns.find_row_splits(split_columns, read_split_column)
        if label_column is None:
            if options.label_column is None:
                columns.check_no_label_column(path, other_columns)
            return _Shard(path, image_column, [None] * file.metadata.num_rows, None, row_splits)
        labels, classes = read_column(label_column), class_names[label_column]
    if any(isinstance(label, list | dict) for label in labels):
        labels = _unwrap_labels(path, labels, other_columns, classes is None)
    labels = [None if label == -1 else label for label in labels]
    return _Shard(path, image_column, labels, classes, row_splits)


def _unwrap_labels(path: Path, labels: list[Any], names: list[str], can_be_one_hot: bool) -> list[Any]:
    if all(isinstance(label, list) for label in labels):
        lengths = set(map(len, labels))
        if lengths <= {0, 1}:
            return [label[0] if label else None for label in labels]
        is_one_hot = all(label.count(1) == 1 and label.count(0) == len(label) - 1 for label in labels)
        if can_be_one_hot and is_one_hot and len(lengths) == 1:
            return labels
    problem = "has several labels per image, and multi-label data is not supported"
    raise columns.create_column_error(path, names, "label_column", problem)


def _concatenate_labels(shards: Sequence[_Shard]) -> tuple[list[Any], list[str] | None]:
    """Each shard's labels index its own class names, so shards that differ are reindexed to their union."""
    classes = list(next((shard.classes for shard in shards if shard.classes), []))
    if not classes:
        return [label for shard in shards for label in shard.labels], None
    labels: list[int | None] = []
    for shard in shards:
        names = shard.classes or []
        new_indices: dict[int | None, int | None] = {index: index for index in (None, *range(len(names)))}
        if names != classes[: len(names)]:
            classes += sorted(set(names) - set(classes))
            class_indices = {name: index for index, name in enumerate(classes)}
            new_indices.update((index, class_indices[name]) for index, name in enumerate(names))
        for label in shard.labels:
            if isinstance(label, list) or label not in new_indices:
                raise InputError(
                    f"{shard.path} has the label {label!r}, but its metadata has {len(names)} class names. "
                    "Write every shard with its class names."
                )
            labels.append(new_indices[label])
    return labels, classes


def _iterate_images(
    shards: Sequence[_Shard], indices: set[int], image_directory: Path | None
) -> Iterator[list[Path | EmbeddedImage]]:
    offset = 0
    for shard in shards:
        with _open_file(shard.path) as file, wrap_input_errors(f"Cannot read {shard.path}"):
            batches = file.iter_batches(BATCH_SIZE, columns=[shard.image_column])
            cells = enumerate(cell for batch in batches for cell in batch[shard.image_column].to_pylist())
            images = (
                _convert_cell(cell, f"row {index} of {shard.path}", image_directory or shard.path.parent)
                for index, cell in cells
                if offset + index in indices
            )
            while batch := list(islice(images, BATCH_SIZE)):
                yield batch
        offset += len(shard.labels)


def _convert_cell(cell: Any, location: str, image_directory: Path) -> Path | EmbeddedImage:
    content, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if content is not None:
        return EmbeddedImage(location, content)
    if not (file := image_directory / str(name or "")).is_file():
        raise InputError(
            f"The image in {location} is not embedded, and its path {name!r} is not in {image_directory}. "
            "Pass image_directory= (--image-directory), or embed the images."
        )
    return file


def _open_file(path: Path) -> Any:
    with wrap_input_errors("Parquet files need PyArrow", "Run: pip install pyarrow"):
        from pyarrow import parquet
    with wrap_input_errors(f"Cannot read {path}"):
        return parquet.ParquetFile(path)


def _list_image_columns(schema: Any) -> list[str]:
    """Images are a struct of `bytes` and `path`; without one, a binary column holds them."""
    structs = [field.name for field in schema if re.match(r"struct<(path: \w+, )?bytes:", str(field.type))]
    return structs or [field.name for field in schema if str(field.type) in ("binary", "large_binary")]


def _get_class_names(feature: Any) -> list[str] | None:
    """Return the names of a `ClassLabel` feature, or of a sequence of them."""
    if isinstance(feature, list):
        return _get_class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    names = feature.get("names")
    return names if isinstance(names, list) else _get_class_names(feature.get("feature"))
