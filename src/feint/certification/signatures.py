"""One canonical name and argument order for all spellings of a torch call."""

from dataclasses import dataclass
from typing import Any

import torch

_NAME_ALIASES = {
    "iadd": "add",
    "radd": "add",
    "isub": "sub",
    "subtract": "sub",
    "imul": "mul",
    "rmul": "mul",
    "multiply": "mul",
    "idiv": "div",
    "truediv": "div",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "linalg_matmul": "matmul",
    "mm": "matmul",
    "clip": "clamp",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "moveaxis": "movedim",
    "special_expit": "sigmoid",
    "special_softmax": "softmax",
    "special_log_softmax": "log_softmax",
}
# torch's argument parser also accepts NumPy's keywords.
_KEYWORD_ALIASES = {
    "axis": "dim",
    "axis0": "dim0",
    "axis1": "dim1",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
    "mat2": "other",
    "train": "training",
}
# `torch.batch_norm` and `F.batch_norm` share their name, but not their parameter order.
_BATCH_NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")


@dataclass(frozen=True)
class Call:
    """A torch call whose `input` and `other` operands are positional."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get_argument(self, index: int, keyword: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(keyword, default)


def normalize_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Return the same `Call` for a function, its method, its operator, their aliases and in-place forms."""
    name: str = getattr(func, "__name__", str(func))
    name = (func.__self__.__name__ if name == "__get__" else name).strip("_")  # `__get__` reads a property
    kwargs = {_KEYWORD_ALIASES.get(keyword, keyword): value for keyword, value in kwargs.items()}
    for index, keyword in enumerate(("input", "other")):
        if len(args) == index and keyword in kwargs:
            args = (*args, kwargs.pop(keyword))
    if func is torch.batch_norm:
        kwargs |= zip(_BATCH_NORM_PARAMETERS, args[1:], strict=False)
        kwargs.pop("cudnn_enabled", None)
        args = args[:1]
    return Call(_NAME_ALIASES.get(name, name), args, kwargs)
