"""The tuned backend: a network's captured graph, simplified and fused."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from feint.errors import is_out_of_memory
from feint.execution.backends.capture import GuardError, capture_graph
from feint.execution.backends.cpu.frozen_conv import FrozenLinear
from feint.execution.backends.fusion import fuse_layers
from feint.execution.backends.graph_editing import is_unmodified
from feint.execution.backends.simplification import remove_dead_code, select_tokens_early, simplify_graph

MIN_INT8_WIDTH = 384  # in a narrower layer, quantizing the gradient costs as much as the product saves


class TunedNetwork(nn.Module):
    """A frozen equivalent of `network` with faster input gradients. `BackendSelector` compares the two.

    A batch for which the graph does not hold, such as one that takes another branch, runs on `network`.

    Args:
        network: A deterministic network in eval mode.
        inputs: A few of its inputs.
        max_batch_size: The most images that it takes at once.

    Raises:
        CaptureError: The network has no such graph.
    """

    def __init__(self, network: nn.Module, inputs: Tensor, max_batch_size: int | None = None) -> None:
        super().__init__()
        self.network, self._input_shape, self._is_current = network, inputs.shape[1:], True
        self._captured = captured = capture_graph(network, inputs, max_batch_size)
        simplify_graph(captured)
        select_tokens_early(captured)
        self.layers = fuse_layers(captured)
        remove_dead_code(captured.graph)
        self._modifies_input = not is_unmodified(captured.graph.find_nodes(op="placeholder")[0])
        self.graph_module = fx.GraphModule(self.layers | self._get_constants(), captured.graph)

    def forward(self, inputs: Tensor) -> Any:
        if self._is_current and inputs.shape[1:] == self._input_shape:
            try:
                scores = self.graph_module.forward(inputs.clone() if self._modifies_input else inputs)
                if scores.ndim < 2 or len(scores) == len(inputs):
                    return scores
            except Exception as error:
                if is_out_of_memory(error):
                    raise
        return self.network(inputs)

    def refresh_weights(self) -> None:
        """Follow a change of the network's weights, as by a training step."""
        self._is_current = False
        with suppress(GuardError):
            self._captured.refresh_constants()
            for name, value in self._get_constants().items():
                setattr(self.graph_module, name, value)
            for layer in self.layers.values():
                layer.refresh_weights()
            self._is_current = True

    def set_dtype(self, dtype: torch.dtype) -> None:
        """Set the dtype of the fused layers. Autocast covers the others."""
        for layer in self.layers.values():
            layer.dtype = dtype
            layer.refresh_weights()

    def set_int8(self, is_enabled: bool) -> bool:
        """Approximate the backward pass of the wide linear layers, and return whether there are any."""
        is_faster = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        linears = [layer for layer in self.layers.values() if is_faster and isinstance(layer, FrozenLinear)]
        layers = [layer for layer in linears if min(layer.kernel.weight.shape[:2]) >= MIN_INT8_WIDTH]
        for layer in layers:
            layer.uses_int8 = is_enabled
        return bool(layers)

    def _get_constants(self) -> dict[str, Any]:
        nodes = self._captured.graph.find_nodes(op="get_attr")
        return {node.target: self._captured.get_values(node) for node in nodes}
