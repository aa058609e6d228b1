"""Smoothed ReLU derivatives (Wang et al. 2023). The forward pass is unchanged.

Which units are barely active changes from image to image and from network to network. A smoothed derivative
averages over that, so its gradient has less variance and transfers better.
"""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from feint.models.outputs import get_function_name
from feint.threat_models import broadcast_rows

_RELU_BOUNDS = {"relu": [0.0, math.inf], "relu6": [0.0, 6.0], "hardtanh": [-1.0, 1.0]}
TRANSFER_WIDTH = 0.3  # of an activation's standard deviation within an image
MIN_DEVIATION = 1e-6


class _ReluMode(TorchFunctionMode):
    """Replaces the step in the derivative at the lower bound of each ReLU-like function."""

    @abstractmethod
    def compute_derivative(self, values: Tensor) -> Tensor | None:
        """Return a new tensor for `values`, which are relative to the bound; None for the exact one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = get_function_name(func), kwargs or {}
        if name not in _RELU_BOUNDS or not args or not args[0].requires_grad:
            return func(*args, **kwargs)
        values, options = args[0], (*args[1:], *kwargs.values())
        bounds = [value for value in options if not isinstance(value, bool)]
        low, high = bounds + _RELU_BOUNDS[name][len(bounds) :]
        derivative = self.compute_derivative(values.detach() - low if low else values.detach())
        if derivative is None:
            return func(*args, **kwargs)
        if high < math.inf:  # zeroes the derivative above the bound in one pass
            torch.ops.aten.hardtanh_backward.grad_input(
                derivative, values.detach(), -math.inf, high, grad_input=derivative
            )
        in_place = func.__name__.partition(".")[0].endswith("_") or any(value is True for value in options)
        return _Clamp.apply(values, derivative, low, high, in_place)


class SmoothReluGradients(_ReluMode):
    """A sigmoid whose width follows each image's activations, for transfer attacks."""

    def compute_derivative(self, values: Tensor) -> Tensor:
        deviation = values.flatten(1)[:, ::7].std(1, correction=0).clamp_min(MIN_DEVIATION)
        return (values / broadcast_rows(TRANSFER_WIDTH * deviation, values)).sigmoid_()


def create_smooth_relu_mode(images: Tensor) -> SmoothReluGradients:
    """A `Surrogate` for `Evaluator.compute_input_gradient`."""
    return SmoothReluGradients()


class SmoothedNetwork(nn.Module):
    """Gives the ReLUs on `net`'s feature maps a linear ramp as their derivative.

    The first differentiable call calibrates the ramps, so that later calls compute no statistics.

    Args:
        net: The network.
        width: The width of a ramp, as a multiple of its channel's standard deviation within an image.

    Attributes:
        slopes: Per ReLU, in the order of the calls, the `[1, C, 1, 1]` slopes.
    """

    def __init__(self, net: nn.Module, width: float) -> None:
        super().__init__()
        self.net, self.width = net, width
        self.slopes: list[Tensor] = []

    def forward(self, inputs: Tensor) -> Any:
        if not inputs.requires_grad:
            return self.net(inputs)
        with _RampMode(self.slopes, self.width):
            return self.net(inputs)


class _RampMode(_ReluMode):
    def __init__(self, slopes: list[Tensor], width: float) -> None:
        super().__init__()
        self.slopes, self.width, self.is_calibrating = slopes, width, not slopes
        self.call_count = 0

    def compute_derivative(self, values: Tensor) -> Tensor | None:
        if values.ndim != 4 or values.shape[2:].numel() == 1:
            return None
        if self.is_calibrating:
            deviation = values.float().var((2, 3), keepdim=True).mean(0, keepdim=True).sqrt()
            self.slopes.append((1 / (self.width * deviation.clamp_min(MIN_DEVIATION))).to(values.dtype))
        index, self.call_count = self.call_count, self.call_count + 1
        # Control flow that depends on the data can reach other layers than in the calibration.
        if index >= len(self.slopes) or self.slopes[index].shape[1] != values.shape[1]:
            return None
        return torch.addcmul(values.new_full((), 0.5), values, self.slopes[index]).clamp_(0, 1)


class _Clamp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, derivative: Tensor, low: float, high: float, in_place: bool
    ) -> Tensor:
        ctx.save_for_backward(derivative)
        if in_place:
            ctx.mark_dirty(values)
        return values.clamp_(low, high) if in_place else values.clamp(low, high)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return gradient * ctx.saved_tensors[0], None, None, None, None
