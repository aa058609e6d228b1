"""The state that a step of the gradient loop maps to the next."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from feint.io.checkpoints import State, prefix_keys, select_prefix

_ROW_FIELDS = ("indices", "delta", "step_count", "active")


@dataclass(frozen=True)
class BatchState:
    """The input and output of a step. Every tensor has one row per perturbation.

    The capacity is fixed between two read-backs. A row that stops earlier stays in the batch, inactive.

    Attributes:
        indices: The index of each perturbation in the job.
        delta: The perturbations.
        step_count: The steps taken so far.
        active: Whether a step updates the row.
        optimizer_state: The optimizer's tensors.
        objective_state: The objective's tensors.
    """

    indices: Tensor
    delta: Tensor
    step_count: Tensor
    active: Tensor
    optimizer_state: State
    objective_state: State

    def __len__(self) -> int:
        return len(self.indices)

    def map_tensors(self, function: Callable[..., Tensor], *others: "BatchState") -> "BatchState":
        """Apply `function` to each tensor and its counterparts in `others`."""

        def apply(first: Tensor | State, *rest: State) -> Tensor | State:
            if isinstance(first, Tensor):
                return function(first, *rest)
            return {key: function(values, *(one[key] for one in rest)) for key, values in first.items()}

        fields = zip(*(vars(state).values() for state in (self, *others)), strict=True)
        return BatchState(*(apply(*values) for values in fields))  # type: ignore[arg-type]

    def to_dict(self) -> State:
        nested = prefix_keys(optimizer=self.optimizer_state, objective=self.objective_state)
        return {name: getattr(self, name) for name in _ROW_FIELDS} | nested

    @classmethod
    def from_dict(cls, values: State) -> "BatchState":
        nested = {f"{name}_state": select_prefix(values, name) for name in ("optimizer", "objective")}
        return cls(**{name: values[name] for name in _ROW_FIELDS}, **nested)  # type: ignore[arg-type]
