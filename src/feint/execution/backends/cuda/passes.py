"""CUDA-graph replay of a model's forward and input-gradient passes, for steps that have no graph."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from feint.execution.backends.cuda import recording
from feint.models.outputs import select_scores

EAGER_CALL_COUNT = 2  # a capture costs about three eager passes, which a shorter job does not recover
# Relative L2 errors against the eager pass. Another batch size selects other kernels, which round otherwise.
MAX_LOGIT_ERROR = 0.1
MAX_GRADIENT_ERROR = 0.8


class CudaGraphModule(nn.Module):
    """Replays `net` on batches that are padded to a few capacities, with gradients for the input only.

    A graph refers to the weights' memory, so `net` must keep its tensors. If a capture fails or differs from
    the eager pass, this and all later calls run eagerly.

    Args:
        net: A deterministic network in eval mode on a CUDA device.
        probe: A few inputs of `net`, on which each graph is compared with the eager pass.
        activation_bytes: The size of all activations, per input.
    """

    def __init__(self, net: nn.Module, probe: Tensor, activation_bytes: int) -> None:
        super().__init__()
        self.net, self.probe, self.activation_bytes = net, probe.detach(), activation_bytes
        self.recorder = recording.GraphRecorder(probe.device)
        self.graphs: dict[int, _CapturedPass | None] = {}  # by capacity
        self._call_count = self.replay_count = 0

    def forward(self, inputs: Tensor) -> Tensor:
        self._call_count += 1
        graph = self._select_graph(inputs)
        scores: Tensor = _Replay.apply(inputs, self, graph) if graph else select_scores(self.net(inputs))
        return scores

    def _select_graph(self, inputs: Tensor) -> "_CapturedPass | None":
        is_replayable = (
            self._call_count > EAGER_CALL_COUNT
            and self.recorder.failure is None
            and (inputs.shape[1:], inputs.dtype) == (self.probe.shape[1:], self.probe.dtype)
            and not has_torch_function_unary(inputs)  # a replay would bypass the TorchFunctionMode
        )
        row_count = max(len(inputs), len(self.probe))
        capacity = is_replayable and recording.select_capacity(row_count, self.graphs, self.activation_bytes)
        if capacity and capacity not in self.graphs:
            self.graphs[capacity] = self.recorder.try_capture(functools.partial(self._capture, capacity))
        return self.graphs[capacity] if capacity else None

    @functools.cached_property
    def _reference(self) -> tuple[Tensor, Tensor]:
        """The eager scores and input gradient on `probe`."""
        inputs = self.probe.clone().requires_grad_()
        scores = select_scores(self.net(inputs.clone()))
        (gradient,) = torch.autograd.grad(scores, inputs, _create_cotangent(scores))
        return scores.detach(), gradient

    @torch.enable_grad()
    def _capture(self, capacity: int) -> "_CapturedPass":
        # The padding differs from `probe`, so the comparison also detects rows that influence each other.
        rows = torch.arange(capacity, device=self.probe.device) % len(self.probe)
        graph = _CapturedPass(self.net, self.probe[rows].flip(-1) / 2, self.recorder)
        expected_scores, expected_gradient = self._reference
        self.replay_count += 1
        scores = graph.replay_forward(self.probe)
        recording.check_replay("output", scores, expected_scores, MAX_LOGIT_ERROR)
        gradient = graph.replay_backward(_create_cotangent(scores))
        recording.check_replay("gradient", gradient, expected_gradient, MAX_GRADIENT_ERROR)
        return graph


class _CapturedPass:
    """The forward and the backward graph for one capacity, and their static tensors."""

    def __init__(self, net: nn.Module, inputs: Tensor, recorder: recording.GraphRecorder) -> None:
        self.inputs, leaf = inputs, inputs.detach().requires_grad_()

        def run_forward() -> Tensor:
            return select_scores(net(leaf.clone()))  # a model may modify its input in place

        def run_backward() -> Tensor:
            return torch.autograd.grad(scores, leaf, self.cotangent)[0]

        scores = recorder.warm_up(run_forward)
        if scores.shape[:1] != inputs.shape[:1]:
            raise recording.GraphError(f"the output has shape {list(scores.shape)} for {len(inputs)} inputs")
        self.cotangent = torch.zeros_like(scores)
        recorder.warm_up(run_backward)
        self._replay_forward, scores = recorder.record_graph(run_forward)
        self._replay_backward, self.gradient = recorder.record_graph(run_backward)
        self.scores = scores.detach()

    def replay_forward(self, inputs: Tensor) -> Tensor:
        self.inputs[: len(inputs)] = inputs
        self._replay_forward()
        return self.scores[: len(inputs)].clone()

    def replay_backward(self, cotangent: Tensor) -> Tensor:
        self.cotangent[: len(cotangent)] = cotangent
        self._replay_backward()
        return self.gradient[: len(cotangent)].clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, module: CudaGraphModule, graph: _CapturedPass) -> Tensor:
        module.replay_count += 1
        ctx.module, ctx.graph, ctx.replay_count = module, graph, module.replay_count
        ctx.save_for_backward(inputs)
        return graph.replay_forward(inputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, None, None]:
        if ctx.module.replay_count != ctx.replay_count:  # another replay has overwritten the activations
            ctx.graph.replay_forward(*ctx.saved_tensors)
        ctx.module.replay_count += 1
        return ctx.graph.replay_backward(*cotangents), None, None


def _create_cotangent(scores: Tensor) -> Tensor:
    return torch.arange(scores.numel(), device=scores.device).sin().view_as(scores).to(scores.dtype)
