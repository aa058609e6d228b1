"""Tables with one row per image file."""

from dataclasses import replace
from pathlib import Path

from feint.data.formats import columns, splits
from feint.data.formats.columns import FLAG_VALUES
from feint.data.formats.splits import Listing, ReadOptions
from feint.data.formats.table_files import locate_files
from feint.data.formats.table_parsing import Table
from feint.data.image_discovery import has_image_suffix
from feint.errors import InputError

MISSING_LABELS = {"", "-1", "-1.0"}


def read_table(table: Table, options: ReadOptions) -> Listing:
    """List the files of the requested split, each once, and their labels as strings."""
    file_column, row_splits = _find_file_column(table, options), find_table_splits(table, options)
    if row_splits is None:
        splits.check_unsplit_source(table.path, table.path.stem, options)
        return _read_rows(table, file_column, replace(options, split=None))

    def read_rows(indices: list[int]) -> Listing:
        selected = replace(table, rows=[table.rows[index] for index in indices])
        return _read_rows(selected, file_column, replace(options, split=row_splits[indices[0]]))

    return splits.read_split_rows(table.path, row_splits, options, read_rows)


def read_split_column(table: Table, options: ReadOptions) -> list[str] | None:
    """Return each row's split name, or None if the table has no column of splits."""
    candidates = [name for name in table.columns if name != options.label_column]
    return columns.find_row_splits(candidates, table.get_values)


def find_table_splits(table: Table, options: ReadOptions) -> list[str] | None:
    """Return each row's split name, from a column or from paths such as `train/a.png`; or None."""
    if (row_splits := read_split_column(table, options)) or splits.infer_split(table.path.stem):
        return row_splits
    paths = (name.replace("\\", "/") for name in table.get_values(_find_file_column(table, options)))
    names = [path.removeprefix("./").partition("/")[0].casefold() for path in paths]
    return names if len(set(names)) > 1 and set(names) <= set(splits.SPLIT_KEYWORDS) else None


def _find_file_column(table: Table, options: ReadOptions) -> str:
    first_row = zip(table.columns, table.rows[0].cells, strict=False)
    image_columns = [column for column, cell in first_row if has_image_suffix(cell)]
    return columns.find_file_column(table.path, table.columns, image_columns, options.file_column)


def _read_rows(table: Table, file_column: str, options: ReadOptions) -> Listing:
    labels = _read_labels(table, file_column, options)
    first_indices: dict[Path, int] = {}
    for index, file in enumerate(locate_files(table, file_column, options)):
        first_index = first_indices.setdefault(file, index)
        if labels and labels[index] != labels[first_index]:
            raise InputError(
                f"Lines {table.rows[first_index].line_number} and {table.rows[index].line_number} of "
                f"{table.path} give {file.name} the labels {labels[first_index]!r} and {labels[index]!r}; "
                "keep one label per image."
            )
    return Listing(list(first_indices), labels and [labels[index] for index in first_indices.values()])


def _read_labels(table: Table, file_column: str, options: ReadOptions) -> list[str] | None:
    candidates = [column for column in table.columns if column != file_column]
    label_column = columns.find_label_column(table.path, candidates, options.label_column)
    if label_column is None:
        return None if options.label_column == "" else _read_one_hot_labels(table, candidates)
    labels = table.get_values(label_column)
    if set(labels) <= MISSING_LABELS and "-1" not in options.model_classes:
        return None
    if "" in labels:
        line_number = table.rows[labels.index("")].line_number
        raise InputError(f"Line {line_number} of {table.path} has no label; give every image one.")
    return labels


def _read_one_hot_labels(table: Table, candidates: list[str]) -> list[str] | None:
    """Return the header of the column that holds each row's 1, or None for a table without labels."""
    flag_indices = [
        index
        for index, column in enumerate(table.columns)
        if column in candidates
        and not (columns.is_file_column(column) or columns.is_split_column(column))
        and all(row.cells[index].casefold() in FLAG_VALUES for row in table.rows)
    ]
    if len(flag_indices) < 2:
        columns.check_no_label_column(table.path, candidates)
        return None
    labels = []
    for line_number, cells in table.rows:
        names = [table.columns[index] for index in flag_indices if FLAG_VALUES[cells[index].casefold()]]
        if len(names) != 1:
            raise InputError(
                f"Line {line_number} of {table.path} has a 1 in {len(names)} columns, so its labels are not "
                "one-hot. Multi-label data is not supported; pass label_column= (--label-column)."
            )
        labels.append(names[0])
    return labels
