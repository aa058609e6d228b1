"""The operators of a `BoundGraph`.

Each propagates an `Interval` forward, and a linear function of its output backward. Weights are the model's
own tensors, so that the bounds are differentiable, and they are cast to the dtype of the input.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FLOAT32_UNIT_ROUNDOFF = 2.0**-24
FLOAT32_MIN_NORMAL = 2.0**-126
# Roundings besides those of a sum: the bias, a folded scale and BatchNorm's square root. The remainder
# exceeds the error of the float64 bound arithmetic by orders of magnitude.
EXTRA_ROUNDING_COUNT = 16

WeightMap = Callable[[Tensor], Tensor]
LinearBound = tuple[Tensor, Tensor]  # per row, coefficients and an offset


@dataclass(frozen=True)
class Interval:
    """Elementwise bounds: every value is within `radius` of `center`."""

    center: Tensor
    radius: Tensor

    @classmethod
    def from_bounds(cls, lower: Tensor, upper: Tensor) -> "Interval":
        center = torch.lerp(lower, upper, 0.5)
        return cls(center, upper - center)

    def __getitem__(self, rows: Tensor) -> "Interval":
        return Interval(self.center[rows], self.radius[rows])

    @property
    def lower(self) -> Tensor:
        return self.center - self.radius

    @property
    def upper(self) -> Tensor:
        return self.center + self.radius

    @property
    def magnitude(self) -> Tensor:
        return self.center.abs() + self.radius


@dataclass(frozen=True)
class Rounding:
    """The model's floating-point error.

    A sum of n products, in any order, is off by at most (1 + u)ⁿ − 1 times the sum of their magnitudes
    (Higham 2002). `product_error` adds to that where factors are truncated first, as in TF32.
    """

    product_error: float = 0.0

    def compute_relative_error(self, operator: "Affine") -> float:
        product_error = self.product_error if isinstance(operator, Dense | Convolution) else 0
        rounding_count = operator.term_count + EXTRA_ROUNDING_COUNT
        return math.expm1(rounding_count * FLOAT32_UNIT_ROUNDOFF + product_error)


class BoundOperator(ABC):
    @abstractmethod
    def forward(self, inputs: Interval, rounding: Rounding | None) -> Interval:
        """Return bounds on the output for any input in `inputs`."""

    @abstractmethod
    def backward(self, slope: Tensor, inputs: Interval, rounding: Rounding, adaptive: bool) -> LinearBound:
        """Return `(a, b)` such that `slope · output ≥ a · x + b` for any `x` in `inputs`.

        An `adaptive` relaxation minimizes the area, as in CROWN, and can be looser than the interval.
        """


class Affine(BoundOperator):
    """`apply_linear(x) + bias`."""

    term_count = 1  # of the longest sum
    mixes_elements = True  # whether an output reads several inputs, or an input feeds several outputs
    bias: Tensor | None = None

    @abstractmethod
    def apply_linear(self, x: Tensor, map_weights: WeightMap = torch.positive) -> Tensor:
        """Apply the operator without its bias, and with `map_weights`, such as `abs`, on its weights."""

    def apply_transposed(self, slope: Tensor, like: Tensor) -> Tensor:
        with torch.enable_grad():
            x = torch.zeros_like(like, requires_grad=True)
            return torch.autograd.grad(self.apply_linear(x), x, slope)[0]

    def apply(self, x: Tensor) -> Tensor:
        return self.apply_linear(x) if self.bias is None else self.apply_linear(x) + self.bias.to(x)

    def compute_bias_magnitude(self) -> Tensor:
        return torch.zeros(()) if self.bias is None else self.bias.abs()

    def propagate_radius(self, radius: Tensor, inputs: Interval, rounding: Rounding | None) -> Tensor:
        """Return the output's radius for an input radius, plus the rounding error for values in `inputs`."""
        if rounding is None:
            return self.apply_linear(radius, torch.abs)
        error = rounding.compute_relative_error(self)
        radius = self.apply_linear(radius + error * inputs.magnitude, torch.abs)
        underflow = self.term_count * FLOAT32_MIN_NORMAL
        return radius + (error * self.compute_bias_magnitude().to(radius) + underflow)

    def forward(self, inputs: Interval, rounding: Rounding | None) -> Interval:
        return Interval(self.apply(inputs.center), self.propagate_radius(inputs.radius, inputs, rounding))

    def backward(self, slope: Tensor, inputs: Interval, rounding: Rounding, adaptive: bool) -> LinearBound:
        offset = -slope.abs() * self.propagate_radius(torch.zeros_like(inputs.radius), inputs, rounding)
        if self.bias is not None:
            offset += slope * self.bias.to(slope)
        return self.apply_transposed(slope, inputs.center), offset.flatten(1).sum(1)


class Dense(Affine):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias, self.term_count = weight, bias, weight.shape[1]

    def apply_linear(self, x: Tensor, map_weights: WeightMap = torch.positive) -> Tensor:
        return F.linear(x, map_weights(self.weight.to(x)))

    def apply_transposed(self, slope: Tensor, like: Tensor) -> Tensor:
        return slope @ self.weight.to(slope)


class Convolution(Affine):
    def __init__(self, weight: Tensor, bias: Tensor | None, **geometry: Any) -> None:
        self.weight, self.geometry, self.term_count = weight, geometry, weight[0].numel()
        self.bias = None if bias is None else bias[:, None, None]

    def apply_linear(self, x: Tensor, map_weights: WeightMap = torch.positive) -> Tensor:
        return F.conv2d(x, map_weights(self.weight.to(x)), **self.geometry)


class Scale(Affine):
    """Elementwise `(x − mean) × factor + shift`: BatchNorm, input normalization and other constants."""

    def __init__(self, factor: Tensor, shift: Tensor, mean: Tensor, expands_input: bool) -> None:
        self.factor, self.shift, self.mean, self.bias = factor, shift, mean, shift - mean * factor
        self.mixes_elements = expands_input  # such as an RGB mean on a grayscale image

    def apply_linear(self, x: Tensor, map_weights: WeightMap = torch.positive) -> Tensor:
        return x * map_weights(self.factor.to(x))

    def compute_bias_magnitude(self) -> Tensor:
        return self.shift.abs() + (self.mean * self.factor).abs()


class NonNegativeMap(Affine):
    """A linear function without negative weights: average pooling, a sum or a mean."""

    def __init__(self, function: Callable[[Tensor], Tensor], term_count: int = 1) -> None:
        self.function, self.term_count = function, term_count

    def apply_linear(self, x: Tensor, map_weights: WeightMap = torch.positive) -> Tensor:
        return self.function(x)


class Rearrange(NonNegativeMap):
    """Reshaping, permuting, slicing or zero padding."""

    mixes_elements = False


@dataclass(frozen=True)
class Clip(BoundOperator):
    """ReLU, ReLU6, hardtanh or clamp."""

    low: float
    high: float

    def apply(self, x: Tensor) -> Tensor:
        return F.hardtanh(x, self.low, self.high)

    def forward(self, inputs: Interval, rounding: Rounding | None) -> Interval:
        return Interval.from_bounds(self.apply(inputs.lower), self.apply(inputs.upper))

    def backward(self, slope: Tensor, inputs: Interval, rounding: Rounding, adaptive: bool) -> LinearBound:
        """The lower and the upper relaxation each pass through one breakpoint, with a slope of at least 0."""
        lower, upper = inputs.lower, inputs.upper
        first, last = (lower.clamp_min(point).minimum(upper) for point in (self.low, self.high))
        min_output, max_output = self.apply(lower), self.apply(upper)
        lower_rises = upper - first > first - lower if adaptive else (first == lower) & (first < upper)
        upper_rises = last - lower > upper - last if adaptive else (last == upper) & (last > lower)
        lower_slope = torch.where(lower_rises, (max_output - min_output) / (upper - first), 0)
        upper_slope = torch.where(upper_rises, (max_output - min_output) / (last - lower), 0)
        offset = torch.where(slope > 0, min_output - lower_slope * first, max_output - upper_slope * last)
        return slope * torch.where(slope > 0, lower_slope, upper_slope), (slope * offset).flatten(1).sum(1)


@dataclass(frozen=True)
class MaxPool(BoundOperator):
    geometry: tuple[Any, Any, Any, Any]  # kernel size, stride, padding and dilation
    ceil_mode: bool

    def apply(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, *self.geometry, ceil_mode=self.ceil_mode)

    def forward(self, inputs: Interval, rounding: Rounding | None) -> Interval:
        return Interval.from_bounds(self.apply(inputs.lower), self.apply(inputs.upper))

    def backward(self, slope: Tensor, inputs: Interval, rounding: Rounding, adaptive: bool) -> LinearBound:
        """Both relaxations follow the input with the highest lower bound, and are exact if it dominates."""
        windows = self._compute_window_indices(inputs.center, slope).expand(*slope.shape[:2], -1, -1)
        lower, upper = (
            F.pad(bound.flatten(2), (1, 0), value=-math.inf).gather(2, windows.flatten(2)).view(windows.shape)
            for bound in (inputs.lower, inputs.upper)
        )
        top_lower, top_index = lower.max(2, keepdim=True)
        top_upper = upper.gather(2, top_index)
        other_upper = upper.scatter(2, top_index, -math.inf).amax(2, keepdim=True).maximum(top_lower)
        upper_slope = ((top_upper - other_upper) / (top_upper - top_lower)).where(top_upper > other_upper, 0)
        slope = slope.flatten(2)[:, :, None]
        offset = torch.where(slope > 0, 0, slope * (other_upper - upper_slope * top_lower))
        slope = torch.where(slope > 0, slope, slope * upper_slope)[:, :, 0]
        input_slope = slope.new_zeros(*slope.shape[:2], inputs.center[0, 0].numel() + 1)
        input_slope.scatter_add_(2, windows.gather(2, top_index)[:, :, 0], slope)
        return input_slope[:, :, 1:].reshape(inputs.center.shape), offset.flatten(1).sum(1)

    def _compute_window_indices(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Return the `[window, output]` input indices that each output reads, from 1; 0 is padding."""
        axes = []
        for axis in (0, 1):
            size, stride, padding, dilation = (int(torch.tensor(v).expand(2)[axis]) for v in self.geometry)
            starts = torch.arange(outputs.shape[2 + axis]) * stride - padding
            indices = torch.arange(size)[:, None] * dilation + starts
            axes.append((indices, (indices >= 0) & (indices < inputs.shape[2 + axis])))
        (rows, rows_inside), (columns, columns_inside) = axes
        indices = rows[:, None, :, None] * inputs.shape[3] + columns[None, :, None, :] + 1
        is_inside = rows_inside[:, None, :, None] & columns_inside[None, :, None, :]
        return (indices * is_inside).flatten(2).flatten(0, 1).to(inputs.device)
