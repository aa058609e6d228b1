"""Parsing CSV, TSV, whitespace-separated lists and JSON Lines into rows of strings."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from feint.data.formats.columns import is_file_column, is_label_column
from feint.data.image_discovery import has_image_suffix
from feint.errors import InputError, wrap_input_errors
from feint.limits import MAX_FILE_BYTES, check_bytes

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 30


class Row(NamedTuple):
    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A table in which every row has one cell per column."""

    path: Path
    columns: list[str]
    rows: list[Row]

    def get_values(self, column: str) -> list[str]:
        index = self.columns.index(column)
        return [row.cells[index] for row in self.rows]


def parse_table(path: Path, file_column: str | None = None) -> Table:
    """Parse a UTF-8 file. Empty rows and title rows are dropped; `file_column` helps to find the header.

    Without a header, two columns are named `file` and `label`, and more are numbered from 1.
    """
    with wrap_input_errors(f"Cannot read {path}", "Save it in UTF-8."):
        check_bytes(path, path.stat().st_size, MAX_FILE_BYTES, "Split it.")
        text = path.read_text(encoding="utf-8-sig")
    if path.suffix.lower() == ".jsonl":
        return _parse_json_lines(path, text)
    # Columns that are not read, such as run-length encoded masks, can exceed the default limit.
    previous_limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        rows = _parse_rows(path, text, file_column)
    finally:
        csv.field_size_limit(previous_limit)
    header_index = _find_header(rows[:HEADER_SEARCH_ROWS], file_column)
    if header_index is not None:
        columns = rows[header_index].cells
        rows = [row for row in rows[header_index + 1 :] if row.cells != columns]  # concatenated files
    elif (width := max(map(_count_cells, rows[:1]), default=0)) <= 2:
        columns = ["file", "label"]
    else:
        columns = [str(number) for number in range(1, width + 1)]
    return _create_table(path, columns, rows)


def convert_records(path: Path, records: Mapping[int, Mapping[str, Any]]) -> Table:
    """Convert dictionaries, by line number, to a table."""
    columns = list(dict.fromkeys(name for record in records.values() for name in record))
    rows = [
        Row(line_number, ["" if record.get(name) is None else str(record[name]) for name in columns])
        for line_number, record in records.items()
    ]
    return _create_table(path, columns, rows)


def _create_table(path: Path, columns: list[str], rows: list[Row]) -> Table:
    if not rows:
        raise InputError(f"{path} has no data rows; expected a header (file,label) and a row per image.")
    for line_number, cells in rows:
        if any(cells[len(columns) :]):
            raise InputError(
                f"Line {line_number} of {path} has more cells than the {len(columns)} of the header; "
                "quote values that contain the delimiter."
            )
        cells.extend([""] * (len(columns) - len(cells)))
    return Table(path, columns, rows)


def _parse_json_lines(path: Path, text: str) -> Table:
    records = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with wrap_input_errors(f"Cannot read line {line_number} of {path}", "Expected a JSON object."):
                records[line_number] = {**json.loads(line)}
    return convert_records(path, records)


def _parse_rows(path: Path, text: str, file_column: str | None) -> list[Row]:
    if declaration := re.match(r'"?sep=(.)"?.*', text, re.IGNORECASE):  # Excel's declaration of the delimiter
        return list(_split_delimited(path, text[declaration.end() :], declaration[1], strict=True))

    def is_known_cell(cell: str) -> bool:
        return has_image_suffix(cell) or _is_header_cell(cell, file_column)

    def score_delimiter(delimiter: str) -> tuple[bool, int]:
        rows = islice(_split_delimited(path, text, delimiter, strict=False), HEADER_SEARCH_ROWS)
        scores = [(any(map(is_known_cell, cells)), len(cells)) for _, cells in rows if len(cells) > 1]
        return max(scores, default=(False, 0))

    delimiter = max(DELIMITERS, key=score_delimiter)
    is_recognized, _ = score_delimiter(delimiter)
    if path.suffix.lower() == ".txt" and not is_recognized:
        return list(_split_whitespace(text))
    return list(_split_delimited(path, text, delimiter, strict=True))


def _split_delimited(path: Path, text: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    """Unless `strict`, an unclosed quote absorbs all following rows."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_number = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(line_number, [cell.strip() for cell in cells])
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {line_number} of {path} is malformed ({error}); check its quotes.") from error


def _split_whitespace(text: str) -> Iterator[Row]:
    """A file name extends to its extension, and a class name to the end of the line: both can have spaces."""
    for line_number, line in enumerate(text.split("\n"), 1):
        words = line.split()
        if not words or words[0] == "#":
            continue
        name_length = next((count for count, word in enumerate(words, 1) if has_image_suffix(word)), 0)
        if name_length:
            values = words[name_length:]
            name = line.strip().rsplit(maxsplit=len(values))[0]
            is_one_name = not any(value.isdecimal() for value in values)
            words = [name, " ".join(values)] if is_one_name else [name, *values]
        yield Row(line_number, words)


def _find_header(rows: Sequence[Row], file_column: str | None) -> int | None:
    """The header precedes the first file name. Of several candidates, the others are titles."""
    data_indices = (index for index, row in enumerate(rows) if any(map(has_image_suffix, row.cells)))
    data_index = next(data_indices, None)
    scores = {
        index: (_count_cells(row), any(map(is_label_column, row.cells)))
        for index, row in enumerate(rows[:data_index])
        if any(_is_header_cell(cell, file_column) for cell in row.cells)
    }
    return max(scores, key=scores.__getitem__, default=data_index - 1 if data_index else None)


def _is_header_cell(cell: str, file_column: str | None) -> bool:
    if file_column and not file_column.isdecimal() and cell.casefold() == file_column.casefold():
        return True
    return any(map(str.isalpha, cell)) and (is_file_column(cell) or is_label_column(cell))


def _count_cells(row: Row) -> int:
    return sum(map(bool, row.cells))
