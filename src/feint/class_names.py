"""Resolution of class names to indices."""

import difflib
import operator
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from feint.errors import InputError

UNTARGETED = -1  # the target of an untargeted attack

# Libraries spell a few names of one class list differently: CIFAR-10 often has "plane" and "car".
MAX_RESPELLED_FRACTION = 0.2
MIN_RESPELLED_CLASS_COUNT = 10


def find_class_index(identifier: Any, names: Sequence[str]) -> int:
    """Find a class by index or by name, in any case. Each part of "tabby, tabby cat" names it."""
    if isinstance(identifier, str):
        return ClassLookup(names).get_index(identifier)
    if isinstance(identifier, bool) or not hasattr(identifier, "__index__"):
        raise InputError(f"A class is an index or a name, not {identifier!r}.")
    index = operator.index(identifier)
    if not 0 <= index < len(names):
        raise InputError(f"There is no class {index}; the model has classes 0 to {len(names) - 1}.")
    return index


def resolve_targets(target: Any, names: Sequence[str]) -> Tensor:
    """Return the indices of one class or several. None, for any wrong class, becomes `UNTARGETED`."""
    target = target.tolist() if hasattr(target, "tolist") else target
    targets = target if isinstance(target, list | tuple | range) else [target]
    indices = [UNTARGETED if item is None else find_class_index(item, names) for item in targets]
    return torch.tensor(indices, dtype=torch.long)


def resolve_image_targets(target: Any, names: Sequence[str], count: int) -> Tensor:
    if len(targets := resolve_targets(target, names)) not in (1, count):
        raise InputError(f"There are {count} images but {len(targets)} targets; pass one, or one per image.")
    return targets.expand(count).clone()


def check_same_classes(expected: Sequence[str], actual: Sequence[str], model: str) -> None:
    """Refuse another model whose class indices differ in meaning."""
    if len(expected) != len(actual):
        raise InputError(f"The result is for {len(expected)} classes; {model} has {len(actual)}.")
    expected, actual = ([_normalize_name(name) for name in names] for names in (expected, actual))
    if expected != actual and sorted(expected) == sorted(actual):
        raise InputError(f"The classes of {model} come in another order; reorder its scores to match.")


def find_class_offset(names: Sequence[str], classes: Sequence[str]) -> int | None:
    """Return the index from which `classes` lists `names` in order: 0, 1 after a background class, or None.

    A few names may be spelled differently ("car", "automobile"), provided that no name has moved.
    """
    offset = len(classes) - len(names)
    if offset not in (0, 1):
        return None
    if list(names) == list(classes[offset:]):
        return offset
    lookup = ClassLookup(classes)
    matches = {index: lookup.find_indices(name) for index, name in enumerate(names, offset)}
    aligned = {index for index, indices in matches.items() if index in indices}
    unaligned = matches.keys() - aligned
    # ImageNet has two classes named "crane", so a match with an aligned class is not a move.
    if any(not aligned.issuperset(matches[index]) for index in unaligned):
        return None
    name_stems = {index: _list_stems(names[index - offset]) for index in unaligned}
    class_stems = {index: _list_stems(classes[index]) for index in unaligned}
    different = [
        index
        for index in unaligned
        if not (name_stems[index] <= class_stems[index] or class_stems[index] <= name_stems[index])
    ]
    other_stems = {stem for index in different for stem in class_stems[index]}
    if any(other_stems & (name_stems[index] - class_stems[index]) for index in different):
        return None
    max_different = MAX_RESPELLED_FRACTION * len(names) if len(names) >= MIN_RESPELLED_CLASS_COUNT else 0
    return offset if len(different) <= max_different else None


def _list_stems(name: str) -> set[str]:
    """Synonyms without a plural s. torchvision's MNIST separates them with a dash: "0 - zero"."""
    return {synonym.removesuffix("s") for synonym in list_synonyms(name.replace(" - ", ","))}


def get_short_name(name: str) -> str:
    """Return the first of a class's comma-separated names."""
    return name.split(",")[0].strip() or name


def list_synonyms(name: str) -> list[str]:
    return [_normalize_name(part) for part in name.split(",")]


def parse_integer(text: str) -> int | None:
    """Return the value of "7", "007" or "7.0", as spreadsheets and directory names write it; else None."""
    match = re.fullmatch(r"([+-]?\d{1,18})(\.0*)?", text.strip())
    return int(match[1]) if match else None


class ClassLookup:
    """Finds classes by name: by exact spelling, then in any case, then by synonym, then by numeric value."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._normalized: dict[str, list[int]] = defaultdict(list)
        self._synonyms: dict[str, list[int]] = defaultdict(list)
        self._numbers: dict[int | None, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self._exact[name].append(index)
            self._normalized[_normalize_name(name)].append(index)
            for synonym in dict.fromkeys(list_synonyms(name)):
                self._synonyms[synonym].append(index)
            if (number := parse_integer(name)) is not None:
                self._numbers[number].append(index)

    def find_indices(self, name: str) -> list[int]:
        """Return the index of every class that `name` matches."""
        key = _normalize_name(name)
        return (
            self._exact.get(name)
            or self._normalized.get(key)
            or self._synonyms.get(key)
            or self._numbers.get(parse_integer(name), [])
        )

    def get_index(self, name: str) -> int:
        """Return the index of the one class that `name` matches, or else the index that `name` spells."""
        matches = self.find_indices(name)
        if len(matches) > 1:
            options = "; ".join(f"{index} ({self._names[index]})" for index in matches)
            raise InputError(f"{name!r} names more than one class: {options}. Give the index.")
        if matches:
            return matches[0]
        if (number := parse_integer(name)) is not None:
            return find_class_index(number, self._names)
        key, known = _normalize_name(name), list(self._synonyms)
        nearest = difflib.get_close_matches(key, known, n=4) + [item for item in known if key in item.split()]
        if nearest:
            hint = f"Nearest names: {', '.join(list(dict.fromkeys(nearest))[:6])}."
        else:
            example = get_short_name(self._names[0])
            hint = f"Give an index from 0 to {len(self._names) - 1}, or a name such as {example!r}."
        raise InputError(f"The model has no class {name!r}. {hint}")


def _normalize_name(name: str) -> str:
    """macOS decomposes accents in directory names, hence NFC."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())
