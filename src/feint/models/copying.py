"""Deep copies of modules that `copy.deepcopy` alone rejects."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def copy_module(module: Module) -> Module:
    """Return a deep copy of `module`.

    Pruning and the hook-based weight norms cache a non-leaf `weight`, which torch refuses to copy. Their
    hooks recompute it before each call, so a detached clone is equivalent.
    """
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, memo)
