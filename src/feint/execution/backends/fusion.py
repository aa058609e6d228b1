"""Passes that fuse a captured graph's convolutions, normalizations, additions and activations."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from feint.execution.backends.capture import CapturedGraph, is_constant, is_mutating
from feint.execution.backends.cpu.frozen_conv import FrozenConv, FrozenLinear
from feint.execution.backends.cpu.kernels import RELU, Clamp, Kernel
from feint.execution.backends.graph_editing import (
    aten,
    get_arguments,
    get_operator_name,
    get_sole_user,
    is_unmodified,
    list_calls,
    replace_node,
)

# In a smaller product, oneDNN's call overhead outweighs its packed weights.
MIN_PACKED_TOKEN_COUNT, MIN_PACKED_WEIGHT_COUNT = 128, 1 << 16


def fuse_layers(captured: CapturedGraph) -> dict[str, FrozenConv]:
    """Rewrite the graph, and return the modules that it now calls, by their targets."""
    fusion = _Fusion(captured)
    for node in list_calls(captured.graph, "conv2d"):
        fusion.fuse_convolution(node)
    for node in list_calls(captured.graph, "linear"):
        fusion.pack_linear(node)
    for node in list_calls(captured.graph, "batch_norm"):
        fusion.replace_batch_norm(node)
    for node in captured.graph.find_nodes(op="call_module"):
        # A convolution's input gradient is a new tensor, and so is the sum of several gradients.
        readers = [user for user in node.users if user.op == "call_module" and user.args[0] is node]
        fusion.layers[node.target].owns_gradient = bool(readers)
    return fusion.layers


class _Fusion:
    def __init__(self, captured: CapturedGraph) -> None:
        self.captured, self.graph = captured, captured.graph
        self.layers: dict[str, FrozenConv] = {}

    def fuse_convolution(self, node: fx.Node) -> None:
        arguments = get_arguments(node)
        if not self._has_frozen_weights(node) or len(node.meta["shape"]) != 4:
            return
        weight, groups = self.captured.get_values(arguments["weight"]), arguments["groups"]
        stride, dilation = _to_pair(arguments["stride"]), _to_pair(arguments["dilation"])
        source, padding = _merge_padding(arguments["input"], arguments["padding"], weight.shape[2:], dilation)
        if padding is None:
            return
        norm = get_sole_user(node, "batch_norm")
        statistics = _get_statistics(norm)
        is_dense = groups == 1 and source.meta.get("shape", ())[2:] == weight.shape[2:] == (1, 1)
        if is_dense and not statistics and padding == (0, 0):  # as in a squeeze-and-excitation block
            node.target, node.args, node.kwargs = _apply_dense, (source, *node.args[1:3]), {}
            return
        if norm and statistics:
            replace_node(norm, node)

        def fold_weights() -> Kernel:
            weight, bias, parts = self.captured.get_values(
                (arguments["weight"], arguments["bias"], statistics)
            )
            if parts:
                scale, shift = _compute_scale(*parts), _compute_shift(*parts)
                weight = weight * scale[:, None, None, None]
                bias = shift if bias is None else torch.addcmul(shift, bias, scale)
            return Kernel(weight, bias, stride, padding, dilation, groups)

        residual = self._absorb_addition(node, source)
        self._call_layer(node, FrozenConv(fold_weights, self._absorb_clamp(node)), source, *residual)

    def pack_linear(self, node: fx.Node) -> None:
        arguments = get_arguments(node)
        if not self._has_frozen_weights(node):
            return
        weight = self.captured.get_values(arguments["weight"])
        is_large = node.meta["shape"][:-1].numel() >= MIN_PACKED_TOKEN_COUNT
        if weight.is_cpu and weight.ndim == 2 and is_large and weight.numel() >= MIN_PACKED_WEIGHT_COUNT:

            def fold_weights() -> Kernel:
                weight, bias = self.captured.get_values((arguments["weight"], arguments["bias"]))
                return Kernel(weight[:, :, None, None], bias)

            self._call_layer(node, FrozenLinear(fold_weights), arguments["input"])

    def replace_batch_norm(self, node: fx.Node) -> None:
        """With fixed statistics it is a multiply-add, whose backward pass needs no saved input."""
        if not (statistics := _get_statistics(node)) or node.meta["dtype"] != torch.float32:
            return
        shape = [-1] + [1] * (len(node.meta["shape"]) - 2)
        with self.graph.inserting_before(node):
            scale, shift = (
                self.captured.add_constant(
                    torch.reshape, self.captured.add_constant(part, *statistics), shape
                )
                for part in (_compute_scale, _compute_shift)
            )
        node.target, node.args, node.kwargs = _apply_affine, (node.args[0], scale, shift), {}

    def _has_frozen_weights(self, node: fx.Node) -> bool:
        if not is_constant(node.args[1:]):
            return False
        return bool(node.meta["dtype"] == self.captured.get_values(node.args[1]).dtype == torch.float32)

    def _call_layer(self, node: fx.Node, layer: FrozenConv, *operands: fx.Node) -> None:
        self.layers[target := f"layer_{len(self.layers)}"] = layer
        with self.graph.inserting_before(node):
            call = self.graph.call_module(target, operands)
        call.meta = node.meta
        replace_node(node, call)

    def _absorb_addition(self, node: fx.Node, source: fx.Node) -> list[fx.Node]:
        """Remove a following residual addition, and return its other operand."""
        addition = get_sole_user(node, "add")
        if not addition or addition.kwargs or len(addition.all_input_nodes) != 2:
            return []
        (other,) = (operand for operand in addition.all_input_nodes if operand is not node)
        # The convolution moves to the addition, so its input must stay the same until then.
        is_movable = is_unmodified(source) and not (
            is_mutating(addition.target) and addition.args[0] is other
        )
        if not is_movable or any(other.meta.get(key) != node.meta[key] for key in ("shape", "dtype")):
            return []
        addition.prepend(node)
        replace_node(addition, node)
        return [other]

    def _absorb_clamp(self, node: fx.Node) -> Clamp | None:
        if not (activation := get_sole_user(node, "relu", "relu6", "hardtanh")):
            return None
        arguments = get_arguments(activation)
        clamp = (0.0, 6.0) if get_operator_name(activation) == "relu6" else RELU
        clamp = float(arguments.get("min_val", clamp[0])), float(arguments.get("max_val", clamp[1]))
        pool = get_sole_user(activation, "max_pool2d")
        replace_node(activation, node)
        if not pool:
            return clamp
        # Clamping and pooling commute, and after the pool there is a fraction as much to clamp.
        with self.graph.inserting_after(pool):
            moved = self.graph.call_function(aten.hardtanh.default, (pool, *clamp))
        moved.meta = pool.meta
        pool.replace_all_uses_with(moved, lambda user: user is not moved)
        return None


def _to_pair(values: Any) -> tuple[int, int]:
    return values[0], values[-1]


def _merge_padding(
    source: fx.Node, padding: Any, kernel_size: torch.Size, dilation: tuple[int, int]
) -> tuple[fx.Node, tuple[int, int] | None]:
    """Return the input before any explicit zero padding, and the total padding if it is supported."""
    if isinstance(padding, str):
        extents = zip(kernel_size, dilation, strict=True)
        padding = [(size - 1) * spacing / 2 * (padding == "same") for size, spacing in extents]
    top, left = _to_pair(padding)
    if get_operator_name(source) == "pad" and get_sole_user(source):
        arguments = get_arguments(source)
        sides, unpadded = arguments["pad"], arguments["self"]
        is_zero = arguments["mode"] == "constant" and not arguments["value"]
        if is_zero and len(sides) == 4 and sides[::2] == sides[1::2] and is_unmodified(unpadded):
            source, top, left = unpadded, top + sides[2], left + sides[0]
    limits = kernel_size if dilation == (1, 1) else (math.inf, math.inf)
    is_supported = all(
        0 <= side < limit and side % 1 == 0 for side, limit in zip((top, left), limits, strict=True)
    )
    return source, (int(top), int(left)) if is_supported else None


def _get_statistics(norm: fx.Node | None) -> list[Any]:
    """Return the arguments of `_compute_scale`, if `norm` normalizes with fixed statistics."""
    if not norm or (arguments := get_arguments(norm))["training"] or not is_constant(norm.args[1:]):
        return []
    return [arguments[name] for name in ("running_mean", "running_var", "eps", "weight", "bias")]


def _compute_scale(mean: Tensor, variance: Tensor, eps: float, weight: Tensor | None, bias: Any) -> Tensor:
    return (variance + eps).rsqrt() * (1 if weight is None else weight)


def _compute_shift(mean: Tensor, variance: Tensor, eps: float, weight: Any, bias: Tensor | None) -> Tensor:
    return (0 if bias is None else bias) - mean * _compute_scale(mean, variance, eps, weight, bias)


def _apply_affine(values: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift.to(values.dtype), values, scale.to(values.dtype))


def _apply_dense(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(values.flatten(1), weight.flatten(1), bias)[:, :, None, None]
