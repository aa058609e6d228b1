"""A convolution with frozen weights, optimized for the gradient with respect to its input."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from feint.execution.backends.cpu.kernels import Clamp, Int8Product, Kernel, allocate_like, to_channels_last
from feint.execution.backends.cpu.winograd import Winograd

# oneDNN fills its vector registers with output channels; with fewer than this it mostly idles.
_MIN_OUTPUT_CHANNELS = 12


class FrozenConv(nn.Module):
    """Convolution, normalization, residual addition and ReLU-like clamp as one step, in both directions."""

    def __init__(self, fold: Callable[[], Kernel], clamp: Clamp | None = None) -> None:
        super().__init__()
        self.fold, self.clamp = fold, clamp
        # Whether no other node reads the incoming gradient, so that it can be masked in place.
        self.owns_gradient = False
        self.dtype = torch.float32
        self.refresh_weights()

    def refresh_weights(self) -> None:
        """Fold the current weights into the kernel."""
        self.kernel = kernel = self.fold()
        kernel.weight = kernel.weight.to(self.dtype)
        kernel.bias = None if kernel.bias is None else kernel.bias.to(self.dtype)
        self._backward_kernel: Kernel | None = None
        tiles = Winograd.can_replace(kernel.weight, kernel.stride, kernel.dilation, kernel.groups)
        self._winograd = Winograd(kernel.weight, kernel.padding) if tiles else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        # A `TorchFunctionMode` may replace the clamp's derivative, so it must see the clamp as a call.
        exposed_clamp = self.clamp if has_torch_function_unary(x) else None
        clamp = None if exposed_clamp else self.clamp
        y: Tensor = _FrozenConvFunction.apply(x.to(self.dtype), residual, self, clamp)
        return F.hardtanh(y, *exposed_clamp, inplace=y._base is None) if exposed_clamp else y

    def compute_output(self, x: Tensor, residual: Tensor | None, clamp: Clamp | None) -> Tensor:
        if self._winograd and self._winograd.is_faster(x.shape):
            y = self._winograd(x, self.kernel.bias)
        elif residual is None:
            return self.kernel(x, clamp)
        else:
            y = self.kernel(x)
        y = y if residual is None else y.add_(residual)
        return y.clamp_(*clamp) if clamp else y

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        kernel = self.kernel
        if self._winograd and self._winograd.is_faster(shape):
            return self._winograd.compute_gradients(gradient, shape)[0]
        if gradient.is_cpu and kernel.dilation == (1, 1):
            if kernel.groups == 1 and shape[1] <= 4 and kernel.stride[0] == kernel.stride[1]:
                return self._compute_blocked_gradient(gradient, shape)
            if kernel.groups == 1 and kernel.stride == (1, 1):
                return self._compute_flipped_gradient(gradient)
            if self.dtype == torch.bfloat16 and kernel.groups == shape[1] == gradient.shape[1]:
                return self._compute_flipped_gradient(self._dilate_gradient(gradient, shape))
        like_input = allocate_like(shape, gradient)
        result: Tensor = torch.ops.aten.convolution_backward.default(
            gradient,
            like_input,
            kernel.weight,
            None,
            kernel.stride,
            kernel.padding,
            kernel.dilation,
            False,
            (0, 0),
            kernel.groups,
            (True, False, False),
        )[0]
        return result

    def _compute_flipped_gradient(self, gradient: Tensor) -> Tensor:
        """At stride one, the gradient is itself a convolution, whose weights can be packed once."""
        if self._backward_kernel is None:
            weight, (top, left) = self.kernel.weight, self.kernel.padding
            padding = (weight.shape[2] - 1 - top, weight.shape[3] - 1 - left)
            groups = self.kernel.groups  # one, or one per channel
            flipped = weight.transpose(0, 1) if groups == 1 else weight
            flipped = flipped.flip(2, 3) if weight.shape[2:] != (1, 1) else flipped  # `flip` copies
            self._backward_kernel = Kernel(flipped, None, (1, 1), padding, (1, 1), groups)
        return self._backward_kernel(gradient)

    def _dilate_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """Insert zeros for the outputs that the stride skips. oneDNN's bf16 kernel is ten times slower."""
        kernel = self.kernel
        if kernel.stride == (1, 1):
            return gradient
        sides = zip(shape[2:], kernel.padding, kernel.weight.shape[2:], strict=True)
        dilated = allocate_like(
            (*shape[:2], *(side + 2 * pad - size + 1 for side, pad, size in sides)), gradient
        )
        dilated.zero_()[:, :, :: kernel.stride[0], :: kernel.stride[1]] = gradient
        return dilated

    def _compute_blocked_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """The first layer's gradient has too few channels, so compute blocks of pixels as channels.

        Pixel `r` of block `j` receives `weight[r + padding − stride × t]` from output `block_stride × j + t`.
        """
        count, channels, height, width = shape
        stride = self.kernel.stride[0]
        block_stride = math.ceil(math.sqrt(_MIN_OUTPUT_CHANNELS / channels) / stride)
        block = block_stride * stride
        taps, margins, skips = [], [], []
        for axis in (0, 1):
            size, padding = self.kernel.weight.shape[2 + axis], self.kernel.padding[axis]
            first, last = math.ceil((padding + 1 - size) / stride), (block - 1 + padding) // stride
            tap = torch.arange(block)[:, None] + padding - stride * torch.arange(first, last + 1)
            taps.append(torch.where((tap >= 0) & (tap < size), tap, size))  # `size` is a zero, padded on
            after = (
                (math.ceil(shape[2 + axis] / block) - 1) * block_stride + last + 1 - gradient.shape[2 + axis]
            )
            # oneDNN pads only symmetrically, so pad by whole blocks and drop the leading ones.
            skips.append(max(0, math.ceil((after + first) / block_stride)))
            margins.append(block_stride * skips[-1] - first)
        if self._backward_kernel is None or self._backward_kernel.padding != tuple(margins):
            block_weight = F.pad(self.kernel.weight, (0, 1, 0, 1))[:, :, taps[0]][..., taps[1]]
            block_weight = block_weight.permute(2, 4, 1, 0, 3, 5).flatten(0, 2)
            self._backward_kernel = Kernel(
                block_weight, None, (block_stride, block_stride), (margins[0], margins[1]), (1, 1), 1
            )
        tiles: Tensor = self._backward_kernel(gradient)[:, :, skips[0] :, skips[1] :]
        tiles = tiles.unflatten(1, (block, block, channels)).permute(0, 3, 4, 1, 5, 2)
        return tiles.reshape(count, channels, tiles.shape[2] * block, -1)[:, :, :height, :width]


class FrozenLinear(FrozenConv):
    """A linear layer as a 1×1 convolution over a column of tokens, since oneDNN's is faster than MKL's.

    Attributes:
        uses_int8: Approximate the backward pass. The outputs stay exact.
    """

    uses_int8 = False

    def refresh_weights(self) -> None:
        super().refresh_weights()
        self._int8_product: Int8Product | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = super().forward(_to_column(x.reshape(-1, x.shape[-1])))
        return _to_rows(y).view(*x.shape[:-1], -1)

    def compute_input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        if not self.uses_int8:
            return self._compute_flipped_gradient(gradient)
        self._int8_product = self._int8_product or Int8Product(self.kernel.weight.flatten(1))
        return _to_column(self._int8_product(_to_rows(gradient)))


def _to_column(rows: Tensor) -> Tensor:
    return rows.view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _to_rows(column: Tensor) -> Tensor:
    return column.permute(0, 2, 3, 1).view(-1, column.shape[1])


class _FrozenConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, layer: FrozenConv, clamp: Clamp | None
    ) -> Tensor:
        y = layer.compute_output(to_channels_last(x), residual, clamp)
        ctx.layer, ctx.clamp, ctx.shape = layer, clamp, x.shape
        if clamp:
            ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        layer: FrozenConv = ctx.layer
        gradient = to_channels_last(gradients[0])
        if ctx.clamp:
            out = gradient if layer.owns_gradient else torch.empty_like(gradient)
            gradient = torch.ops.aten.hardtanh_backward.grad_input(
                gradient, ctx.saved_tensors[0], *ctx.clamp, grad_input=out
            )
        residual_gradient = gradient if ctx.needs_input_grad[1] else None
        return layer.compute_input_gradient(gradient, ctx.shape), residual_gradient, None, None
