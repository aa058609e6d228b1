"""The torch calls that have a `BoundOperator`. Each takes the arguments of its torch namesake."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certification.operators import (
    BoundOperator,
    Clip,
    Convolution,
    Dense,
    MaxPool,
    NonNegativeMap,
    Rearrange,
    Scale,
)


class UnsupportedCallError(Exception):
    """The call has no operator in this form."""


def require(condition: object, detail: str) -> None:
    if not condition:
        raise UnsupportedCallError(detail)


def get_value_shape(x: Tensor) -> tuple[int, ...]:
    """Return the shape of one row of `x` in a `BoundGraph`, which stores a `[N]` tensor as `[N, 1]`."""
    return x.shape[1:] or (1,)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> BoundOperator:
    require(x.ndim == 4, "without a batch axis")
    return Convolution(weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> BoundOperator:
    require(x.ndim > 1 and weight.ndim == 2, "with a weight that is not a matrix")
    return Dense(weight, bias)


def matmul(x: Tensor, other: Tensor) -> BoundOperator:
    return linear(x, other.mT if other.ndim > 1 else other)


def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> BoundOperator:
    """In training, the statistics are those of the clean batch that is being traced (Shi et al. 2021)."""
    mean, variance = running_mean, running_var
    if training:
        axes = [0, *range(2, x.ndim)]
        mean = x.mean(axes, keepdim=True)
        variance = (x - mean).square().mean(axes)
    shape = (-1, *[1] * (x.ndim - 2))
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return build_scale(x, factor.view(shape), 0 if bias is None else bias.view(shape), mean.view(shape))


def mul(x: Tensor, other: Any) -> BoundOperator:
    return build_scale(x, other)


def div(x: Tensor, other: Any, *, rounding_mode: str | None = None) -> BoundOperator:
    require(rounding_mode is None, f"with rounding_mode={rounding_mode!r}")
    return build_scale(x, 1 / other)


def neg(x: Tensor) -> BoundOperator:
    return build_scale(x, -1)


def relu(x: Tensor, inplace: bool = False) -> BoundOperator:
    return Clip(0, math.inf)


def relu6(x: Tensor, inplace: bool = False) -> BoundOperator:
    return Clip(0, 6)


def hardtanh(x: Tensor, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> BoundOperator:
    low, high = (torch.as_tensor(bound, dtype=x.dtype).item() for bound in (min_val, max_val))
    require(low < high, "with an empty range")
    return Clip(low, high)


def clamp(x: Tensor, min: Any = None, max: Any = None) -> BoundOperator:
    bounds = -math.inf if min is None else min, math.inf if max is None else max
    require(all(torch.as_tensor(bound).numel() == 1 for bound in bounds), "with a bound per element")
    return hardtanh(x, *bounds)


def clamp_min(x: Tensor, min: Any) -> BoundOperator:
    return clamp(x, min=min)


def clamp_max(x: Tensor, max: Any) -> BoundOperator:
    return clamp(x, max=max)


def max_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> BoundOperator:
    require(x.ndim == 4 and not return_indices, "that returns indices or has no batch axis")
    return MaxPool((kernel_size, stride or kernel_size, padding, dilation), ceil_mode)


def adaptive_max_pool2d(x: Tensor, output_size: Any, return_indices: bool = False) -> BoundOperator:
    sizes = [output_size] * 2 if isinstance(output_size, int) else output_size
    windows = [divmod(side, size or side) for side, size in zip(x.shape[-2:], sizes, strict=True)]
    require(not any(remainder for _, remainder in windows), "with windows of uneven size")
    return max_pool2d(x, [length for length, _ in windows], return_indices=return_indices)


def _wrap_average_pool(pool: Callable[..., Tensor], ndim: int) -> Callable[..., BoundOperator]:
    def build_operator(x: Tensor, *arguments: Any, **options: Any) -> BoundOperator:
        require(x.ndim == ndim, "without a batch axis")
        divisor = options.get("divisor_override", arguments[5] if len(arguments) > 5 else None)
        require(divisor is None or divisor > 0, f"with divisor_override={divisor}")
        return NonNegativeMap(lambda values: pool(values, *arguments, **options), x.shape[2:].numel())

    return build_operator


def _wrap_reduction(reduce: Callable[..., Tensor]) -> Callable[..., BoundOperator]:
    def build_operator(
        x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> BoundOperator:
        axes = [] if dim is None else [axis % x.ndim for axis in torch.as_tensor(dim).view(-1).tolist()]
        require(axes and 0 not in axes, "across the batch")
        term_count = math.prod(x.shape[axis] for axis in axes)
        shape = get_value_shape(reduce(x, axes, keepdim))
        return NonNegativeMap(lambda values: reduce(values, axes).reshape(-1, *shape), term_count)

    return build_operator


def _wrap_axis_permutation(permute: Callable[..., Tensor]) -> Callable[..., BoundOperator]:
    def build_operator(x: Tensor, *arguments: Any, **options: Any) -> BoundOperator:
        require(x.ndim > 1, "of one value per image")
        # Only the batch axis of this probe has a length above 1.
        probe = torch.empty(2, *[1] * (x.ndim - 1))
        require(len(permute(probe, *arguments, **options)) == 2, "that moves the batch axis")
        return Rearrange(lambda values: permute(values, *arguments, **options))

    return build_operator


def getitem(x: Tensor, index: Any) -> BoundOperator:
    parts = index if isinstance(index, tuple) else (index,)
    is_basic = all(part is None or part is ... or type(part) in (int, slice) for part in parts)
    require(parts and is_basic, "with a list or tensor as index")
    indexed_count = sum(isinstance(part, int | slice) for part in parts)
    require(parts[0] == slice(None) or (parts[0] is ... and indexed_count < x.ndim), "on the batch axis")
    shape = get_value_shape(x[index])
    return Rearrange(lambda values: values[index].reshape(-1, *shape))


def pad(x: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> BoundOperator:
    require(mode == "constant" and not value and len(pad) < 2 * x.ndim, "with anything but zeros")
    return Rearrange(functools.partial(F.pad, pad=pad))


def build_scale(x: Tensor, factor: Any = 1, shift: Any = 0, mean: Any = 0) -> BoundOperator:
    """Return the operator `(x - mean) * factor + shift`, whose constants must be the same for every image."""
    factor, shift, mean = (
        torch.as_tensor(value, dtype=x.dtype, device=x.device) for value in (factor, shift, mean)
    )
    image_shape = (1, *x.shape[1:])
    shape = torch.broadcast_shapes(image_shape, factor.shape, shift.shape, mean.shape)
    require(len(shape) == x.ndim and shape[0] == 1, "with a tensor that differs from image to image")
    expands_input = shape != image_shape
    return Scale(factor.expand(shape) if expands_input else factor, shift, mean, expands_input)


_LINEAR_CALLS = (conv2d, linear, matmul, batch_norm, mul, div, neg, getitem, pad)
_NONLINEAR_CALLS = (relu, relu6, hardtanh, clamp, clamp_min, clamp_max, max_pool2d, adaptive_max_pool2d)
CALLS: dict[str, Callable[..., BoundOperator]] = {
    **{function.__name__: function for function in _LINEAR_CALLS + _NONLINEAR_CALLS},
    "avg_pool1d": _wrap_average_pool(F.avg_pool1d, 3),
    "avg_pool2d": _wrap_average_pool(F.avg_pool2d, 4),
    "adaptive_avg_pool1d": _wrap_average_pool(F.adaptive_avg_pool1d, 3),
    "adaptive_avg_pool2d": _wrap_average_pool(F.adaptive_avg_pool2d, 4),
    "mean": _wrap_reduction(torch.mean),
    "sum": _wrap_reduction(torch.sum),
    "permute": _wrap_axis_permutation(Tensor.permute),
    "transpose": _wrap_axis_permutation(Tensor.transpose),
    "movedim": _wrap_axis_permutation(Tensor.movedim),
}
