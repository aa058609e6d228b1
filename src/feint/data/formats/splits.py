"""The readers' input and output, and split selection. Splits are never merged or exchanged."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from feint.errors import InputError

Part = TypeVar("Part")

SPLIT_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "t10k"), "test"),
}
# As in Hugging Face Datasets, a keyword counts anywhere in a name unless a letter adjoins it.
KEYWORD_PATTERN = re.compile(rf"(?<![^\W\d_])({'|'.join(SPLIT_KEYWORDS)})(?![^\W\d_])")


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `load_data`, as the readers need them."""

    split: str | None  # None selects the train split, or the only one
    is_split_required: bool  # `split` is a suffix of the source, which must then have that split
    file_column: str | None
    label_column: str | None
    image_directory: Path | None
    model_classes: frozenset[str]  # in lower case; a directory with such a name is not a split


@dataclass(frozen=True)
class Listing:
    """The contents of one split, before its labels are resolved against a model."""

    images: Any  # a list of files, an array of pixels, or an iterator over batches of images to decode
    labels: Any  # one per image, as stored; None if the split is unlabeled
    classes: Sequence[str] | None = None  # the source's class names, if `labels` index them
    split: str | None = None  # the name of the split, if the source has splits


def normalize_name(name: str) -> str:
    """Convert `name` to lower case, with underscores between its words: `trainLabels` to `train_labels`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))).casefold()


def infer_split(name: str) -> str | None:
    """Return "train", "validation" or "test" if `name` has keywords of exactly one of them."""
    splits = {SPLIT_KEYWORDS[keyword] for keyword in KEYWORD_PATTERN.findall(normalize_name(name))}
    return splits.pop() if len(splits) == 1 else None


def remove_split_keyword(name: str) -> str:
    """Return the remainder of `name`: `seg` for both `seg_train` and `seg_test`."""
    return normalize_name(KEYWORD_PATTERN.sub("", normalize_name(name)))


def read_split(
    source: object,
    parts: Mapping[str, Part],
    options: ReadOptions,
    read_part: Callable[[Part, ReadOptions], Listing],
) -> Listing:
    """Read the one of `parts` that `options.split` selects by its name, such as `val` or `pets-train`.

    The validation split serves as the test split if there is none. It also serves if the test split has no
    labels, unless `options.is_split_required`: a rate without labels would not be an accuracy.
    """

    def read_named_part(name: str) -> Listing:
        split = infer_split(name) or name
        listing = read_part(parts[name], replace(options, split=split, is_split_required=False))
        return replace(listing, split=name)

    name = _select_name(source, parts, options)
    listing = read_named_part(name)
    is_unlabeled_test = listing.labels is None and infer_split(name) == "test"
    if not is_unlabeled_test or options.is_split_required or not _match_names(parts, "validation"):
        return listing
    validation_name = _select_name(source, parts, replace(options, split="validation"))
    validation = read_named_part(validation_name)
    if validation.labels is None:
        return listing
    warnings.warn(
        f"The {name} split of {source} has no labels, so the {validation_name} split is used. "
        f"Append :{name} to the source for the unlabeled images.",
        stacklevel=1,
    )
    return validation


def read_split_rows(
    source: object, row_splits: Sequence[str], options: ReadOptions, read_rows: Callable[[list[int]], Listing]
) -> Listing:
    """As `read_split`, for a source that has one split name per row. `read_rows` takes row indices."""
    parts: dict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(row_splits):
        parts[name.strip().casefold()].append(index)
    if "" in parts:
        raise InputError(f"Data row {parts[''][0] + 1} of {source} has no split; give every row one.")
    return read_split(source, parts, options, lambda indices, _: read_rows(indices))


def check_unsplit_source(source: object, name: str, options: ReadOptions) -> None:
    """Refuse a split suffix on a source without splits, unless the source's own `name` is that split."""
    if options.is_split_required and not _match_names([name], options.split or ""):
        raise InputError(
            f"{source} is not divided into splits, so it has no {options.split} split. "
            f"Remove :{options.split} from the source to load all of it."
        )


def _select_name(source: object, names: Collection[str], options: ReadOptions) -> str:
    if options.split is None and len(names) == 1:
        return next(iter(names))
    split = options.split or "train"
    matches = _match_names(names, split)
    if not matches and split == "test":
        matches = _match_names(names, "validation")
    if len(matches) == 1:
        return matches[0]
    problem = f"several {split} splits" if matches else f"no {split} split"
    suffixes = ", ".join(f":{name}" for name in sorted(matches or names)[:10])
    raise InputError(f"{source} has {problem}. Select one by appending it to the source: {suffixes}.")


def _match_names(names: Collection[str], split: str) -> list[str]:
    if exact_matches := [name for name in names if name.casefold() == split.casefold()]:
        return exact_matches
    canonical_split = SPLIT_KEYWORDS.get(split.casefold())
    return [name for name in names if canonical_split and infer_split(name) == canonical_split]
