"""Which columns of a table hold the file names, the labels and the splits."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from feint.data.formats.splits import infer_split, normalize_name
from feint.errors import InputError

# The first of these names that a table has is selected, whatever other columns it has.
PREFERRED_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image")
PREFERRED_LABEL_COLUMNS = ("label", "class", "labels")
# These patterns match normalized names, and must match only one column.
FILE_COLUMN_PATTERN = re.compile(
    r"((image|img|photo|picture|file)s?_?)+(names?|paths?)?|(rel(ative)?_?)?paths?|fname"
)
ID_COLUMN_PATTERN = re.compile(r"(image|img|photo|file)?_?id(_code)?|name|index|idx|unnamed_0|index_level_0|")
LABEL_COLUMN_PATTERN = re.compile(
    r"((true|gt)_)?(labels?|class(es)?|category|target)(_?(name|id|idx|index))?"
    r"|y|y_true|ground_?truth|species|breed|diagnosis"
)
AUXILIARY_COLUMN_PATTERN = re.compile(r"mask|seg|thumb|annotation|depth|url", re.IGNORECASE)
OPTIONAL_SPLIT_COLUMNS = ("set", "subset", "partition", "usage", "dataset", "data_set", "phase", "fold")
SPLIT_FLAG_COLUMNS = {
    **dict.fromkeys(("is_train", "is_training"), ("test", "train")),
    **dict.fromkeys(("is_val", "is_valid", "is_validation"), ("train", "validation")),
    "is_test": ("train", "test"),
}
FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
MAX_LISTED_COLUMNS = 12


def is_file_column(name: str) -> bool:
    """Return whether `name` is a conventional header of a column of file names or image ids."""
    name = normalize_name(name)
    return bool(FILE_COLUMN_PATTERN.fullmatch(name) or ID_COLUMN_PATTERN.fullmatch(name))


def is_label_column(name: str) -> bool:
    """Return whether `name` is a conventional header of a column of labels."""
    return bool(LABEL_COLUMN_PATTERN.fullmatch(normalize_name(name)))


def is_split_column(name: str) -> bool:
    """Return whether a column with the header `name` can hold splits."""
    return normalize_name(name) in ("split", *OPTIONAL_SPLIT_COLUMNS, *SPLIT_FLAG_COLUMNS)


def create_column_error(source: object, columns: Sequence[str], option: str, problem: str) -> InputError:
    """Describe a `problem` that the argument `option` settles."""
    listed = ", ".join(repr(name[:40]) for name in columns[:MAX_LISTED_COLUMNS])
    unlabeled = ", or an empty string if none holds labels" if option == "label_column" else ""
    flag = option.replace("_", "-")
    return InputError(f"{source} {problem}. Pass {option}= (--{flag}) with one of {listed}{unlabeled}.")


def find_named_column(source: object, columns: Sequence[str], name: str, option: str) -> str:
    """Return the one column that is called `name`, in any letter case if none matches exactly."""
    matches = [column for column in columns if column == name]
    matches = matches or [column for column in columns if column.casefold() == name.casefold()]
    if not matches:
        raise create_column_error(source, columns, option, f"has no column {name!r}")
    if len(matches) > 1:
        raise InputError(f"{source} has {len(matches)} columns named {name!r}; keep one.")
    return matches[0]


def find_file_column(
    source: object, columns: Sequence[str], image_columns: Sequence[str], requested: str | None
) -> str:
    """Return the column of images. `image_columns` are those whose values look like images or their files."""
    if requested is not None:
        return find_named_column(source, columns, requested, "file_column")
    image_columns = [name for name in image_columns if not AUXILIARY_COLUMN_PATTERN.search(name)]
    candidates = image_columns or columns
    matches = (
        _match_preferred(candidates, PREFERRED_FILE_COLUMNS)
        or [name for name in candidates if FILE_COLUMN_PATTERN.fullmatch(normalize_name(name))]
        or image_columns
        or [name for name in columns if name and is_file_column(name)]
    )
    if len(matches) != 1:
        problem = f"has {'several columns' if matches else 'no recognized column'} of images"
        raise create_column_error(source, matches or columns, "file_column", problem)
    return matches[0]


def find_label_column(
    source: object, columns: Sequence[str], requested: str | None, class_columns: Sequence[str] = ()
) -> str | None:
    """Return the column of labels, if any is recognized. `class_columns` are declared to hold classes."""
    if requested is not None:
        return find_named_column(source, columns, requested, "label_column") if requested else None
    matches = _match_preferred(columns, PREFERRED_LABEL_COLUMNS) or class_columns
    matches = matches or list(filter(is_label_column, columns))
    if len(matches) > 1:
        raise create_column_error(source, matches, "label_column", "has several label columns")
    return matches[0] if matches else None


def check_no_label_column(source: object, columns: Sequence[str]) -> None:
    """Refuse to treat a table as unlabeled while one of its unused `columns` could hold the labels."""
    others = (name for name in columns if not is_split_column(name))
    if candidates := [name for name in others if normalize_name(name) == "name" or not is_file_column(name)]:
        raise create_column_error(source, candidates, "label_column", "has no recognized label column")


def find_row_splits(columns: Sequence[str], get_values: Callable[[str], Sequence[Any]]) -> list[str] | None:
    """Return each row's split name, if one of `columns` holds splits."""
    for column in sorted(filter(is_split_column, columns), key=lambda name: name.casefold() != "split"):
        name = normalize_name(column)
        values = ["" if value is None else str(value).casefold() for value in get_values(column)]
        if name in SPLIT_FLAG_COLUMNS:
            splits = SPLIT_FLAG_COLUMNS[name]
            return [splits[FLAG_VALUES[value]] if value in FLAG_VALUES else "" for value in values]
        if any(map(infer_split, set(values))) or (name == "split" and any(values)):
            return values
    return None


def _match_preferred(columns: Sequence[str], preferred_names: Sequence[str]) -> list[str]:
    matches = ([name for name in columns if name.casefold() == preferred] for preferred in preferred_names)
    return next(filter(None, matches), [])
