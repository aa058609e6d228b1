"""`torch.save` files, read without importing or calling anything that their pickle names."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from feint.errors import InputError, is_out_of_memory

_LEGACY_HEADER_COUNT = 3  # pickles before the content: magic number, protocol version, system information
_LEGACY_LENGTH_BYTES = 8
_WRAPPED_TENSOR_FUNCTIONS = ("_rebuild_parameter", "_rebuild_parameter_with_state")


class Placeholder(dict[Any, Any]):
    """Stands for an instance of any class. It keeps the instance's items and attributes, as data."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *arguments: Any) -> "Placeholder":  # a pickled method
        return Placeholder()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


def read_torch_file(path: Path) -> Any:
    """Return the content of a `torch.save` file, with a `Placeholder` for each object that is not data."""
    try:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # it refuses the whole file for one unknown object
            return _read_zip(path) if zipfile.is_zipfile(path) else _read_legacy(path)
    except Exception as error:  # torch's own message advises turning the protection off
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"Cannot read {path}: it is damaged, or holds code, which feint never unpickles. "
            "Save the model's state_dict() with torch.save or safetensors."
        ) from error


class _DataUnpickler(pickle.Unpickler):
    """Tensors are views of `storages`, which are allocated here and filled by the caller."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Every callable is new or immutable, as a pickle can set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: Tensor.as_strided(storage, size, stride, offset)
        if module == "torch._utils" and name in _WRAPPED_TENSOR_FUNCTIONS:
            return lambda tensor, *_: tensor
        if module.startswith("torch") and name.endswith("Storage"):
            return torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype
        return type("Placeholder", (Placeholder,), {})

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] != "storage":  # the legacy format also stores the source of module classes
            return identifier[1]
        _, dtype, key, _, element_count, *_ = identifier
        if key not in self.storages:
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key]


def _read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            unpickler = _DataUnpickler(file)
            content = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{root}/data/{key}") as file:
                _fill_storage(storage, file)
    return content


def _read_legacy(path: Path) -> Any:
    """The format of torch before 1.6: pickles, then each storage with its length."""
    with path.open("rb") as file:
        for _ in range(_LEGACY_HEADER_COUNT):
            _DataUnpickler(file).load()
        unpickler = _DataUnpickler(file)
        content = unpickler.load()
        for key in _DataUnpickler(file).load():
            file.read(_LEGACY_LENGTH_BYTES)
            _fill_storage(unpickler.storages.pop(key), file)
    if unpickler.storages:
        raise EOFError("A storage is missing.")
    return content


def _fill_storage(storage: Tensor, file: Any) -> None:
    if file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise EOFError("A storage is truncated.")
