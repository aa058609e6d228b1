"""The interface of a training method, whose default is standard training."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.execution.evaluator import Evaluator
from feint.io.checkpoints import State
from feint.threat_models import ThreatModel, check_threat_model
from feint.training.trainable_models import TrainableModel


class Batch(NamedTuple):
    """Labeled images on the model's device."""

    images: Tensor
    labels: Tensor


@dataclass(kw_only=True)
class TrainingMethod:
    """Minimizes cross-entropy. Subclasses keep their state in `init=False` fields, which `replace` resets."""

    selects_weights: ClassVar[bool] = False  # whether the run returns the best weights that it validated

    def check_model(self, evaluator: Evaluator, sample: Tensor) -> None:
        """Refuse a model, in the caller's dtypes, that the method does not support."""

    def prepare_evaluator(self, evaluator: Evaluator) -> None:
        """Select the gradient backend, on the initial weights so that a resumed run gets the same one."""

    def compute_loss(self, model: TrainableModel, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        """Return the batch's loss, and the logits from which its accuracy is recorded."""
        logits = model.compute_training_logits(batch.images)
        return F.cross_entropy(logits, batch.labels), logits

    def compute_robust_mask(self, model: TrainableModel, batch: Batch) -> Tensor:
        """Return which images are robust under the method's threat model. Standard training has none."""
        return torch.zeros_like(batch.labels, dtype=torch.bool)

    def get_metadata(self) -> dict[str, int]:
        """Return the settings that the run chose, for the report."""
        return {}

    def get_state(self) -> State:
        """Return this process's part of a checkpoint. Its keys are part of the stored format."""
        return {}

    def load_state(self, state: State) -> None:
        """Continue from `get_state`'s result."""


@dataclass(kw_only=True)
class RobustTraining(TrainingMethod):
    """Trains for a threat model. The budget ramps up, since training collapses if it starts at the full one.

    Attributes:
        eps: The perturbation budget that the model should resist.
        eps_multiplier: The final training budget relative to `eps`. Robustness ends slightly below it.
        delay_fraction: The fraction of the run before the ramp, with a budget of zero.
        warmup_fraction: The fraction of the run over which the budget ramps up.
        warmup_exponent: The exponent of the ramp.
    """

    metric_title: ClassVar[str] = "Robust accuracy"
    delays_warmup: ClassVar[bool] = True  # whether a model that has yet to learn the task gets a delay

    threat_model: ThreatModel
    eps: float
    eps_multiplier: float = 1.25
    delay_fraction: float = 0.0
    warmup_fraction: float = 0.25
    warmup_exponent: int = 1

    @property
    def warmup_end(self) -> float:
        return self.delay_fraction + self.warmup_fraction

    @property
    def passes_per_image(self) -> int:
        """The cost of a training step, in forward passes."""
        return 3

    def check_model(self, evaluator: Evaluator, sample: Tensor) -> None:
        check_threat_model(self.threat_model, sample.to(evaluator.device))

    def compute_warmup_eps(self, progress: float) -> float:
        ramp = min(1.0, max(0.0, (progress - self.delay_fraction) / self.warmup_fraction))
        return self.eps_multiplier * self.eps * ramp**self.warmup_exponent

    def compute_trained_mask(self, model: TrainableModel, batch: Batch) -> Tensor:
        """Return which images resist the attack that training uses."""
        return self.compute_robust_mask(model, batch)

    def strengthen_attack(self) -> None:
        """React to a model that has overfitted to that attack."""
