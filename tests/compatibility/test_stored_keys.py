"""The keys that results store. Renaming a field must not change them: use `metadata={"stored as": KEY}`."""

import dataclasses
import json
import typing
from pathlib import Path

import pytest

import feint
from feint.io.lazy_array import LazyArray
from feint.io.records import get_stored_key
from feint.result_loading import RESULT_TYPES

STORED = Path(__file__).parents[1] / "stored"
# By kind. A key may be added together with a field that has a default, but never removed or changed.
EXPECTED_KEYS = json.loads((STORED / "result-keys.json").read_text())


def list_declared_keys(annotation):
    """Yield the dotted keys of every record in `annotation`, including optional and listed ones."""
    for argument in typing.get_args(annotation):
        yield from list_declared_keys(argument)
    if dataclasses.is_dataclass(annotation) and annotation is not LazyArray:
        annotations = typing.get_type_hints(annotation)
        for field in dataclasses.fields(annotation):
            yield (key := get_stored_key(field))
            yield from (f"{key}.{child}" for child in list_declared_keys(annotations[field.name]))


def list_json_keys(value):
    if isinstance(value, list):
        for item in value:
            yield from list_json_keys(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from (f"{key}.{child}" for child in list_json_keys(item))


@pytest.mark.parametrize("result_type", RESULT_TYPES, ids=lambda result_type: result_type.kind)
def test_result_declares_exactly_the_pinned_keys(result_type):
    assert sorted(set(list_declared_keys(result_type))) == EXPECTED_KEYS[result_type.kind]


@pytest.mark.parametrize("file", sorted(STORED.glob("*/*/result.json")), ids=lambda file: file.parent.name)
def test_loading_keeps_every_key_that_an_earlier_version_wrote(file):
    stored = json.loads(file.read_text())
    stored.pop("files", None)
    assert set(list_json_keys(stored)) <= set(list_json_keys(feint.load(file.parent).as_json()))
