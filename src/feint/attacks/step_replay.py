"""Runs the gradient loop's steps as CUDA graphs, on batches that are padded to a few capacities."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from feint.attacks.batch_state import BatchState
from feint.execution.backends.cuda import recording
from feint.execution.backends.cuda.steps import StepGraphs, Values
from feint.execution.evaluator import Evaluator
from feint.io.checkpoints import prefix_keys, select_prefix


class StepResult(NamedTuple):
    state: BatchState  # after the step
    loss: Tensor  # before it
    success: Tensor


Step = Callable[[BatchState, Values], StepResult]


class StepReplayer:
    """Replays `compute_step`, which runs the model of `evaluator`, while its backend allows that."""

    def __init__(self, compute_step: Step, evaluator: Evaluator) -> None:
        self.compute_step, self.evaluator = compute_step, evaluator
        self._graphs: StepGraphs | None = None
        self._capacities: set[int] = set()

    def pad_state(self, state: BatchState, images_per_row: int) -> BatchState | None:
        """Return `state` with copies of its last row for `replay_step`, or None if it should run eagerly."""
        if not (recorder := self.evaluator.backend.step_recorder):
            return None
        if not self._graphs or self._graphs.recorder is not recorder:  # the backend has changed
            self._graphs = StepGraphs(self._run_flat_step, recorder)
        row_bytes = images_per_row * self.evaluator.profile.total_activation_bytes
        capacity = recording.select_capacity(len(state), self._capacities, row_bytes)
        if self._graphs.has_failed or not capacity:
            return None
        if state.indices.is_cpu:  # the host keeps records per row, which a copy would update twice
            return state
        self._capacities.add(capacity)
        if capacity == len(state):
            return state
        rows = [*range(len(state)), *[len(state) - 1] * (capacity - len(state))]
        indices = {
            device: torch.tensor(rows).to(device) for device in (torch.device("cpu"), state.delta.device)
        }
        return state.map_tensors(lambda values: values[indices[values.device]])

    def replay_step(self, state: BatchState, inputs: Values) -> StepResult:
        assert self._graphs
        outputs = self._graphs(state.to_dict() | prefix_keys(inputs=inputs))
        self.evaluator.forward_passes += outputs["forward_passes"]
        self.evaluator.backward_passes += outputs["backward_passes"]
        result = BatchState.from_dict(outputs)
        if state.step_count.is_cpu:  # reading the graph's own count would synchronize
            result = replace(result, step_count=state.step_count + 1)
        return StepResult(result, outputs["loss"], outputs["success"])

    def _run_flat_step(self, values: Values) -> Values:
        """The pass counts are results, because a replay runs no Python code."""
        evaluator, backend = self.evaluator, self.evaluator.backend
        counts = evaluator.forward_passes, evaluator.backward_passes
        evaluator.forward_passes = evaluator.backward_passes = 0
        try:
            with evaluator.use_backend(replace(backend, network=backend.eager_network)):
                result = self.compute_step(BatchState.from_dict(values), select_prefix(values, "inputs"))
            passes = {
                "forward_passes": evaluator.forward_passes,
                "backward_passes": evaluator.backward_passes,
            }
            return result.state.to_dict() | {"loss": result.loss, "success": result.success} | passes
        finally:
            evaluator.forward_passes, evaluator.backward_passes = counts
