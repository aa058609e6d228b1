"""Hashes of user-defined components, such as a loss, a criterion or an attack, for the run hash."""

import copyreg
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Their code is identified by name, so that an upgrade does not invalidate checkpoints.
LIBRARY_PACKAGES = (sys.stdlib_module_names - {"__main__"}) | {"feint", "numpy", "torch"}
# Class attributes that Python derives, or that vary between processes.
IGNORED_CLASS_ATTRIBUTES = {"_abc_impl", "__module__", "__doc__", "__slotnames__", "__firstlineno__"}


def fingerprint_component(component: object) -> bytes:
    """Return a digest of a function or an object that is the same in every process.

    It covers bytecode, constants, default arguments, closure values, referenced globals, attributes and the
    methods of user-defined classes, recursively. It excludes addresses, line numbers and devices. State that
    a call mutates, such as a counter, counts too: it cannot be told from a setting that the user changed.
    """
    return _ComponentHasher().compute_digest(component)


def get_tensor_bytes(tensor: Tensor) -> bytes:
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()


class _ComponentHasher:
    def __init__(self) -> None:
        # By id. Holding the object keeps its id from being reused.
        self._digests: dict[int, tuple[object, bytes]] = {}

    def compute_digest(self, value: Any) -> bytes:
        if id(value) not in self._digests:
            self._digests[id(value)] = value, b"cycle"
            digest = hashlib.sha256(type(value).__qualname__.encode())
            if isinstance(value, bytes | bytearray):
                digest.update(value)
            elif isinstance(value, Tensor):  # not a part: the cache would hold a copy of each tensor
                digest.update(f"{value.dtype}{value.shape}".encode() + get_tensor_bytes(value.to_dense()))
            elif isinstance(value, set | frozenset):  # the iteration order depends on PYTHONHASHSEED
                digest.update(b"".join(sorted(map(fingerprint_component, value))))
            else:
                digest.update(b"".join(map(self.compute_digest, _list_parts(value))))
            self._digests[id(value)] = value, digest.digest()
        return self._digests[id(value)][1]


def _list_parts(value: Any) -> list[Any]:
    """Return the values that determine the behavior of `value`."""
    if value is None or type(value) in (bool, int, float, complex, str):
        return [ascii(value).encode()]
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (dict, types.MappingProxyType):
        return list(value.items())
    if isinstance(value, torch.device):  # each process has its own
        return []
    if isinstance(value, nn.Module):  # feint's own attributes, such as the training time, vary by process
        return [type(value), {key: item for key, item in vars(value).items() if not key.startswith("feint_")}]
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.FunctionType):
        return _list_function_parts(value)
    if isinstance(value, type):
        if _is_library_module(value.__module__):
            return [value.__qualname__]
        attributes = {name: item for name, item in vars(value).items() if _is_hashed_attribute(name, item)}
        return [value.__qualname__, value.__bases__, attributes]
    reduced: Any = ()
    with suppress(Exception):  # locks, files and native handles have no state to read
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    # The reduction of staticmethod, classmethod and functools.cache lacks the function that they wrap.
    is_wrapper = hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ())
    parts = (list(part) if isinstance(part, Iterator) else part for part in reduced)
    return [type(value), value.__wrapped__ if is_wrapper else None, *parts]


def _list_function_parts(function: types.FunctionType) -> list[Any]:
    closure = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    if _is_library_module(function.__globals__.get("__name__", "")):
        return [function.__qualname__, closure]  # a decorator's closure has the user's function
    code = function.__code__
    # The globals of an installed package lead to all of its code, and to its caches.
    referenced_globals = (
        {} if _is_installed(code.co_filename) else _select_globals(function.__globals__, code)
    )
    return [code, function.__defaults__, function.__kwdefaults__, vars(function), closure, referenced_globals]


def _select_globals(namespace: Mapping[str, Any], code: types.CodeType) -> dict[str, Any]:
    """Return the globals that `code` names, and the attributes that it names in the user's own modules."""
    selected = {name: namespace[name] for name in code.co_names if name in namespace}
    for name, value in list(selected.items()):
        file = vars(value).get("__file__") if isinstance(value, types.ModuleType) else None
        if file and not _is_installed(file) and not _is_library_module(value.__name__):
            selected[name] = {key: vars(value).get(key) for key in code.co_names}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            selected[f"<{len(selected)}>"] = _select_globals(namespace, constant)
    return selected


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _is_library_module(name: str) -> bool:
    return name.partition(".")[0] in LIBRARY_PACKAGES


def _is_hashed_attribute(name: str, value: object) -> bool:
    return name not in IGNORED_CLASS_ATTRIBUTES and (callable(value) or not name.startswith("__"))
