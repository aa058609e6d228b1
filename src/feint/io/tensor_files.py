"""Reading and writing safetensors files, including tensors that do not fit in memory."""

import json
import struct
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from feint.errors import wrap_input_errors
from feint.io.lazy_array import LazyArray, Pixels, VersionedFile, iterate_blocks

_PIXEL_DTYPES = {torch.uint8: "U8", torch.float32: "F32"}
_HEADER_LENGTH = struct.Struct("<Q")
_MAX_BUFFERED_BYTES = 32 << 20


def write_tensors(path: Path, tensors: Mapping[str, Pixels]) -> None:
    """Write `tensors`. safetensors makes two copies in memory, so large images are appended in blocks."""
    large = {name: values for name, values in tensors.items() if _is_large(values)}
    # safetensors refuses strided tensors and shared storage, hence the clone.
    small = {
        name: values.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, values in tensors.items()
        if isinstance(values, Tensor) and name not in large
    }
    serialized = memoryview(safetensors.torch.save(small))
    data_offset = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(serialized)[0]
    header = json.loads(bytes(serialized[_HEADER_LENGTH.size : data_offset]))
    end = len(serialized) - data_offset
    for name, values in large.items():
        offsets = [end, end := end + _count_bytes(values)]
        header[name] = {"dtype": _PIXEL_DTYPES[values.dtype], "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.writelines([_HEADER_LENGTH.pack(len(text)), text, serialized[data_offset:]])
        for values in large.values():
            file.writelines(block.detach().cpu().flatten().numpy().data for block in iterate_blocks(values))


def read_tensors(path: Path, excluded_prefixes: Collection[str] = ()) -> dict[str, Tensor]:
    """Read all keys without `excluded_prefixes`, through NumPy if any: torch would map the array file."""
    with wrap_input_errors(f"Cannot read {path}", "The file is missing or damaged."):
        if not excluded_prefixes:
            return safetensors.torch.load_file(path)
        with safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if not name.startswith(tuple(excluded_prefixes))]  # noqa: SIM118
            return {name: torch.from_numpy(file.get_tensor(name)) for name in names}


def open_lazy_array(path: Path, name: str) -> LazyArray:
    with wrap_input_errors(f"Cannot read {path}", "The file is damaged."), safe_open(path, "numpy") as file:
        array = file.get_slice(name)
        (count, *shape), dtype_code = array.get_shape(), array.get_dtype()
        dtype = {code: dtype for dtype, code in _PIXEL_DTYPES.items()}[dtype_code]
    return LazyArray(partial(_read_rows, VersionedFile(path), name), torch.arange(count), tuple(shape), dtype)


def read_bytes(source: VersionedFile, name: str, start: int, stop: int) -> bytes:
    with safe_open(source.get_path(), "numpy") as file:
        return bytes(file.get_slice(name)[start:stop])


def _read_rows(source: VersionedFile, name: str, rows: list[int]) -> Tensor:
    with safe_open(source.get_path(), "numpy") as file:
        array = file.get_slice(name)
        return torch.cat([torch.from_numpy(array[row : row + 1]) for row in rows])


def _is_large(values: Pixels) -> bool:
    return isinstance(values, LazyArray) or (
        values.ndim == 4 and values.dtype in _PIXEL_DTYPES and _count_bytes(values) > _MAX_BUFFERED_BYTES
    )


def _count_bytes(values: Pixels) -> int:
    return values.shape.numel() * values.dtype.itemsize
