"""The gradient loop, which minimizes an `Objective` for a batch of perturbations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from feint.attacks.batch_state import BatchState
from feint.attacks.step_replay import StepReplayer, StepResult
from feint.devices import move_to_device
from feint.execution.backends.cuda.steps import Values
from feint.execution.evaluator import Evaluator
from feint.io.checkpoints import State, prefix_keys, select_prefix
from feint.metrics import History
from feint.optimizers import Optimizer, StepInput, StepOutput, select_rows
from feint.threat_models import ThreatModel

MAX_ACTIVE_PIXELS = 1 << 21  # of the perturbations in a batch
ACCELERATOR_READ_BACK_INTERVAL = 4


def get_read_back_interval(device: torch.device) -> int:
    return 1 if device.type == "cpu" else ACCELERATOR_READ_BACK_INTERVAL


class Objective(ABC):
    """What the loop minimizes.

    `evaluate_batch` and `project_perturbation` make up a step. If they read no tensor on the host and keep
    their state in `objective_state`, an accelerator can run several steps between two read-backs.

    Attributes:
        graph_evaluator: The evaluator that a step calls, if a CUDA graph may replay the step. That excludes
            a user's components, whose Python state a graph would freeze.
    """

    graph_evaluator: Evaluator | None = None

    def count_row_images(self, state: BatchState) -> int:
        """Return the most images that the next step passes to the model for one row."""
        return 1

    def sample_inputs(self, state: BatchState) -> Values:
        """Do the host's part of a step. Results other than tensors must take few different values."""
        return {}

    @abstractmethod
    def initialize_perturbation(self, indices: Tensor) -> Tensor:
        """Return the initial perturbations, which the loop then projects."""

    def initialize_state(self, indices: Tensor) -> State:
        """Return the initial `BatchState.objective_state`."""
        return {}

    @abstractmethod
    def evaluate_batch(self, state: BatchState, step_inputs: Values) -> StepOutput:
        """Return the loss, its gradient and the step size at `state.delta`."""

    @abstractmethod
    def project_perturbation(self, delta: Tensor, state: BatchState) -> Tensor:
        """Project `delta`, possibly in place. `state` has the updated step count and objective state."""

    @abstractmethod
    def collect_finished(self, state: BatchState) -> Tensor:
        """Read back: store the results of the finished rows, and return their mask.

        It may modify `state.objective_state` in place. The other rows become active again.
        """


class OptimizationLoop:
    """Optimizes `count` perturbations, at most `capacity` at a time.

    Args:
        objective: The loss, the projection and the stopping rule.
        threat_model: The norm in which steps are taken.
        optimizer: The update rule.
        count: The number of perturbations.
        capacity: The largest batch size.
        device: The device of the indices and step counts. If they alone determine when a row is finished,
            leave them on the CPU, so that a read-back does not synchronize.
        record_history: Record the loss and success of every step.
        read_back_interval: The steps between two calls of `Objective.collect_finished`. Above 1, the
            objective must set `StepOutput.active`.
    """

    def __init__(
        self,
        objective: Objective,
        threat_model: ThreatModel,
        optimizer: Optimizer,
        count: int,
        capacity: int,
        device: torch.device | None = None,
        *,
        record_history: bool = True,
        read_back_interval: int = 1,
    ) -> None:
        self.objective, self.threat_model, self.optimizer = objective, threat_model, optimizer
        self.count, self.capacity, self.device = count, capacity, device
        self.record_history, self.read_back_interval = record_history, read_back_interval
        evaluator = objective.graph_evaluator
        self._replayer = StepReplayer(self.compute_step, evaluator) if evaluator else None
        self.admitted_count = 0
        self.state = self._admit_rows(capacity)
        self._pending_log: list[tuple[Tensor, ...]] = []  # on the device
        self._log: list[Tensor] = []

    @property
    def finished_count(self) -> int:
        return self.admitted_count - len(self.state)

    def compute_step(self, state: BatchState, inputs: Values) -> StepResult:
        """Take one step, without modifying `state`. `inputs` are from `Objective.sample_inputs`."""
        output = self.objective.evaluate_batch(state, inputs)
        updated = replace(
            state,
            step_count=state.step_count + 1,
            active=state.active if output.active is None else output.active,
            objective_state=state.objective_state | output.objective_state,
        )
        project = partial(self.objective.project_perturbation, state=updated)
        step = StepInput(state.delta, state.optimizer_state, state.step_count, self.threat_model, project)
        delta, optimizer_state = self.optimizer.update_perturbation(step, output)
        result = replace(updated, delta=delta, optimizer_state=optimizer_state)

        def select_active(new: Tensor, old: Tensor) -> Tensor:
            return old if new is old else select_rows(state.active, new, old)

        if self.read_back_interval > 1:  # all rows are active after a read-back
            result = result.map_tensors(select_active, state)
        return StepResult(result, output.loss, output.success)

    def run_step(self) -> BatchState:
        """Step until the next read-back, then compact and refill. Return the state before the compaction."""
        state, row_count, compute_step = self.state, len(self.state), self.compute_step
        replayer = self._replayer
        if replayer and (padded := replayer.pad_state(state, self.objective.count_row_images(state))):
            state, compute_step = padded, replayer.replay_step
        for _ in range(self.read_back_interval):
            previous, (state, loss, success) = state, compute_step(state, self.objective.sample_inputs(state))
            if self.record_history:
                entry = previous.active, previous.indices, previous.step_count, loss, success
                self._pending_log.append(tuple(values[:row_count] for values in entry))
        if len(state) > row_count:
            state = state.map_tensors(lambda values: values[:row_count])
        finished = self.objective.collect_finished(state)
        self.state = replace(state, active=torch.ones_like(state.active))
        if finished.any():
            rows = (~finished).nonzero()[:, 0]
            self.state = self.state.map_tensors(lambda values: values[move_to_device(rows, values.device)])
            if self.admitted_count < self.count:
                admitted = self._admit_rows(self.capacity - len(rows))
                self.state = self.state.map_tensors(lambda *parts: torch.cat(parts), admitted)
        return state

    def run(self, on_step: Callable[[], None] = lambda: None) -> History:
        """Run until all perturbations are finished, calling `on_step` after each read-back."""
        while len(self.state):
            self.run_step()
            on_step()
        return self.get_history()

    def get_history(self) -> History:
        if not (log := self._gather_log()):
            return History(torch.empty(0, self.count), torch.empty(0, self.count))
        indices, step_count, loss, success = log
        blank = torch.full((int(step_count.max()) + 1, self.count), torch.nan)
        curves = (blank.index_put((step_count, indices), values.float()) for values in (loss, success))
        return History(*curves)

    def get_state(self) -> State:
        """Return a checkpoint. Its keys are part of the stored format."""
        state, log = self.state, {str(index): column for index, column in enumerate(self._gather_log())}
        rows = {"ids": state.indices, "age": state.step_count, "delta": state.delta} | state.optimizer_state
        nested = prefix_keys(log=log, objective=state.objective_state)
        return {"admitted": torch.tensor(self.admitted_count)} | rows | nested

    def load_state(self, checkpoint: State, device: torch.device) -> None:
        """Continue from `get_state`'s result, with the perturbations on `device`."""
        indices, step_count = (checkpoint[key].to(self.device) for key in ("ids", "age"))
        self.admitted_count = int(checkpoint["admitted"])
        self.state = BatchState(
            indices,
            checkpoint["delta"].to(device, copy=True),
            step_count,
            torch.ones_like(indices, dtype=torch.bool),
            {key: checkpoint[key].to(device, copy=True) for key in self.state.optimizer_state},
            {
                key: values.to(self.state.objective_state[key], copy=True)
                for key, values in select_prefix(checkpoint, "objective").items()
            },
        )
        self._pending_log = []
        self._log = [column for _, column in sorted(select_prefix(checkpoint, "log").items())]

    def _gather_log(self) -> list[Tensor]:
        """Return the indices, step counts, losses and successes of all active rows, on the CPU."""
        if self._pending_log:
            active, *columns = (torch.cat(column).cpu() for column in zip(*self._pending_log, strict=True))
            columns = [column[active] for column in columns]
            self._log = [torch.cat(pair) for pair in zip(self._log, columns, strict=False)] or columns
            self._pending_log = []
        return self._log

    def _admit_rows(self, row_count: int) -> BatchState:
        stop = min(self.admitted_count + row_count, self.count)
        indices = torch.arange(self.admitted_count, stop, device=self.device)
        self.admitted_count = stop
        delta = self.objective.initialize_perturbation(indices).clone()
        active = torch.ones_like(indices, dtype=torch.bool)
        objective_state = self.objective.initialize_state(indices)
        state = BatchState(indices, delta, torch.zeros_like(indices), active, {}, objective_state)
        delta = self.objective.project_perturbation(delta, state)
        optimizer_state = self.optimizer.initialize_state(delta, self.threat_model)
        return replace(state, delta=delta, optimizer_state=optimizer_state)
