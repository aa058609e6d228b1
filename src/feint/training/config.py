"""What a training run was asked to do, and the values that it chose itself."""

from dataclasses import astuple, dataclass, field
from typing import Any

import torch

from feint.io.checkpoints import State, prefix_keys, select_prefix
from feint.io.directories import PathLike
from feint.training.augmentation import Augment
from feint.training.fine_tuning import TrialConfig
from feint.training.methods import TrainingMethod
from feint.training.schedule import Schedule
from feint.training.weight_updates import OptimizerConfig

# The checkpoint keys of the fields of `Attempt`, in their order.
ATTEMPT_KEYS = ("lr", "process_count", "freezes_batch_norm", "excludes_validation", "is_retry", "eps_delay")


@dataclass(frozen=True)
class TrainingConfig:
    """One call of `train` or `harden`."""

    method: TrainingMethod
    schedule: Schedule  # with the caller's `lr`, or the highest default one
    adapts_lr: bool  # whether `lr` is a default, which `trials` and a retry may lower
    settings: dict[str, Any]  # part of the run hash; measured values are stored in the checkpoint instead
    seed: int = 0
    checkpoints: PathLike | None = None
    progress: bool = True
    updates: OptimizerConfig = field(default_factory=OptimizerConfig)
    augment: Augment | None = None
    validation: Any = None  # by default, a part of the training data
    trials: TrialConfig = field(default_factory=TrialConfig)
    retry_lr_factor: float = 0.1  # scales a default `lr` for the one retry


@dataclass(frozen=True)
class Attempt:
    """The values that a run chose. The defaults apply to a checkpoint that does not store them."""

    lr: float
    process_count: int
    freezes_batch_norm: bool = False
    excludes_validation: bool = False
    is_retry: bool = False
    eps_delay: float = 0.0

    def get_state(self) -> State:
        values = (torch.tensor(value, dtype=torch.float64) for value in astuple(self))
        return prefix_keys(attempt=dict(zip(ATTEMPT_KEYS, values, strict=True)))

    def with_state(self, state: State) -> "Attempt":
        stored, defaults = select_prefix(state, "attempt"), zip(ATTEMPT_KEYS, astuple(self), strict=True)
        return Attempt(*(type(default)(stored.get(key, default)) for key, default in defaults))
