"""Winograd convolutions for a model whose weights change, so that it cannot be fused ahead of time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from feint.execution.backends.cpu.winograd import Winograd

_CONV_ARGUMENT_COUNT = 7  # `nn.Conv2d` passes all arguments by position


class WinogradConvolutions(TorchFunctionMode):
    """Replaces the convolutions that Winograd's method computes faster. It traces nothing.

    Args:
        frozen_weights: Compute gradients for the input only.
    """

    def __init__(self, *, frozen_weights: bool = False) -> None:
        super().__init__()
        self.frozen_weights = frozen_weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv2d or len(args) != _CONV_ARGUMENT_COUNT or not _is_replaceable(*args):
            return func(*args, **(kwargs or {}))
        inputs, weight, bias, _, padding, _, _ = args
        if self.frozen_weights:
            weight, bias = weight.detach(), None if bias is None else bias.detach()
        return _WinogradFunction.apply(inputs, weight, bias, padding)


def _is_replaceable(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    return (
        not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
        and type(inputs) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and (inputs.ndim, inputs.dtype, inputs.shape[1:2]) == (4, torch.float32, weight.shape[1:2])
        # The output is channels-last, and activation checkpointing would recompute it without this mode.
        and inputs.is_contiguous(memory_format=torch.channels_last)
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        and padding in ((0, 0), (1, 1))
        and Winograd.can_replace(weight, stride, dilation, groups)
        and Winograd(weight, padding).is_faster(inputs.shape)
    )


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, padding: Any) -> Tensor:
        ctx.winograd, ctx.shape = Winograd(weight.detach(), padding), inputs.shape
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None)
        output: Tensor = ctx.winograd(inputs, bias)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        input_gradient, weight_gradient = ctx.winograd.compute_gradients(gradient, ctx.shape, inputs)
        bias_gradient = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return input_gradient, weight_gradient, bias_gradient, None
