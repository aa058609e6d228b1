"""oneDNN's convolution and 8-bit matrix product, on weights that are packed once."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.execution.backends.cpu.winograd import Pair

Clamp = tuple[float, float]
RELU: Clamp = (0.0, math.inf)


def to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def allocate_like(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


class Kernel:
    """A forward convolution and an optional clamp, which is one call on a CPU."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Pair = (1, 1),
        padding: Pair = (0, 0),
        dilation: Pair = (1, 1),
        groups: int = 1,
    ) -> None:
        self.is_packed = weight.is_cpu and torch.backends.mkldnn.is_available()
        self.weight, self.bias = weight if self.is_packed else to_channels_last(weight), bias
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        # oneDNN's best layout depends on the input's shape, and a call in another layout can cost 20× more.
        self._weights_by_shape: dict[torch.Size, Tensor] = {}
        self._weights_by_layout: dict[bytes, Tensor] = {}

    def __call__(self, x: Tensor, clamp: Clamp | None = None) -> Tensor:
        if not self.is_packed:
            raw = F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
            return raw.clamp_(*clamp) if clamp else raw
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        if (packed := self._weights_by_shape.get(x.shape)) is None:
            packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, x.shape)
            layout = torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()
            packed = self._weights_by_shape[x.shape] = self._weights_by_layout.setdefault(layout, packed)
        activation = ("relu", []) if clamp == RELU else ("hardtanh", clamp) if clamp else ("none", [])
        y: Tensor = torch.ops.mkldnn._convolution_pointwise.default(
            x, packed, self.bias, *geometry, *activation, ""
        )
        return y


class Int8Product:
    """Approximates `rows @ matrix` in 8-bit integers, which is about twice as fast as float32 on x86.

    Each row of either factor, and each column of `matrix`, has its own scale.
    """

    MAX_WEIGHT = 63  # without VNNI, the sum of two products of 8-bit integers saturates at 16 bits
    ZERO_POINT = 128

    def __init__(self, matrix: Tensor) -> None:
        scales = (matrix.abs().amax(0) / self.MAX_WEIGHT).clamp_min(1e-30)
        quantized = (matrix / scales).round_().to(torch.int8).T.contiguous()
        self._weights = (
            torch.ops.onednn.qlinear_prepack(quantized, None),
            scales,
            torch.zeros_like(scales).long(),
        )

    def __call__(self, rows: Tensor) -> Tensor:
        scales = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
        scales = (scales / (self.ZERO_POINT - 1)).clamp_min_(1e-36)
        quantized = (rows * scales.reciprocal()).add_(self.ZERO_POINT + 0.5).to(torch.uint8)
        product: Tensor = torch.ops.onednn.qlinear_pointwise.default(
            quantized, 1.0, self.ZERO_POINT, *self._weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product.mul_(scales)
