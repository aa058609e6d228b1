"""Serialization of dataclasses as JSON plus safetensors. Nothing is pickled.

A field's stored key is its name, unless it has `metadata={"stored as": KEY}`.
"""

import dataclasses
import enum
import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from feint.errors import InputError, wrap_input_errors
from feint.io.directories import recover_directory
from feint.io.lazy_array import LazyArray, Pixels
from feint.metrics import Rate


def serialize_record(value: Any, tensors: dict[str, Pixels], key: str = "") -> Any:
    """Return `value` as JSON data. Each tensor moves into `tensors` and is replaced by its key."""
    if isinstance(value, Tensor | LazyArray):
        tensors[key] = value
        return key
    if isinstance(value, Rate):
        return value.as_json()
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        value = {get_stored_key(field): getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {
            name: serialize_record(item, tensors, f"{key}.{name}".lstrip(".")) for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [serialize_record(item, tensors, f"{key}.{index}") for index, item in enumerate(value)]
    return value.item() if hasattr(value, "item") else value  # NumPy scalars


def deserialize_record(record_type: Any, data: Any, tensors: Mapping[str, Pixels]) -> Any:
    """Invert `serialize_record`, guided by the annotation `record_type`."""
    origin, arguments = typing.get_origin(record_type), typing.get_args(record_type)
    if data is None:
        return None
    if record_type is Tensor:
        return tensors[data]
    if origin in (types.UnionType, typing.Union):
        return deserialize_record(arguments[0], data, tensors)
    if origin in (list, tuple):
        return origin(deserialize_record(arguments[0], item, tensors) for item in data)
    if isinstance(record_type, enum.EnumType):
        return record_type(data)
    if isinstance(record_type, type) and dataclasses.is_dataclass(record_type):
        annotations = typing.get_type_hints(record_type)
        keys = {field.name: get_stored_key(field) for field in dataclasses.fields(record_type)}
        return record_type(
            **{
                name: deserialize_record(annotations[name], data[key], tensors)
                for name, key in keys.items()
                if key in data
            }
        )
    return data


def get_stored_key(field: "dataclasses.Field[Any]") -> str:
    return str(field.metadata.get("stored as", field.name))


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(data, indent=2, ensure_ascii=True, allow_nan=False) + "\n")


def read_json(path: Path, max_format: int) -> dict[str, Any]:
    recover_directory(path.parent)
    with wrap_input_errors(f"Cannot read {path}", "Pass a directory that feint wrote."):
        data: dict[str, Any] = json.loads(path.read_bytes())
        if data["format"] > max_format:
            raise InputError(f"{path} has format {data['format']}, from a newer feint. Upgrade feint.")
    return data
