"""Losses that a gradient attack minimizes. For a user's criterion, its margin replaces the log-odds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.criteria import CheckedCriterion, Criterion, Misclassification, call_per_sample
from feint.errors import InputError
from feint.threat_models import broadcast_rows

LossFunction = Callable[[Tensor, Tensor], Tensor]  # (outputs, labels) -> [N]


class Loss(Protocol):
    """A part of `GradientAttack`."""

    def compute_loss(self, outputs: Tensor, labels: Tensor, criterion: Criterion, scale: Tensor) -> Tensor:
        """Return `[N]` losses to minimize. `scale` is the `[N]` unit of `outputs`, possibly annealed."""


@dataclass(frozen=True)
class LogOddsLoss:
    """−T · log-odds(outputs / T): a smooth negated margin, which becomes the margin as T falls.

    Attributes:
        temperature: T, as a multiple of `scale`.
        targeted_temperature: T for targeted samples, if it differs.
    """

    temperature: float = 2.0
    targeted_temperature: float | None = None

    def compute_loss(self, outputs: Tensor, labels: Tensor, criterion: Criterion, scale: Tensor) -> Tensor:
        if not isinstance(criterion, Misclassification):
            return -_compute_differentiable_margin(criterion, outputs)
        temperature = self.temperature * scale
        if self.targeted_temperature:
            temperature = torch.where(criterion.targeted, self.targeted_temperature * scale, temperature)
        return -temperature * criterion.compute_log_odds(outputs / broadcast_rows(temperature, outputs))


@dataclass(frozen=True)
class SoftHingeLoss:
    """softplus(slack − log-odds), which weights the samples that are not yet clearly adversarial.

    Attributes:
        slack: The margin, as a multiple of `scale`, beyond which the gradient vanishes.
    """

    slack: float = 4.0

    def compute_loss(self, outputs: Tensor, labels: Tensor, criterion: Criterion, scale: Tensor) -> Tensor:
        if isinstance(criterion, Misclassification):
            return scale * F.softplus(self.slack - criterion.compute_log_odds(outputs / scale[:, None]))
        return scale * F.softplus(self.slack - _compute_differentiable_margin(criterion, outputs) / scale)


@dataclass(frozen=True)
class CrossEntropyLoss:
    """The cross-entropy of the target, or the negated cross-entropy of the label."""

    def compute_loss(self, outputs: Tensor, labels: Tensor, criterion: Criterion, scale: Tensor) -> Tensor:
        if isinstance(criterion, Misclassification):
            cross_entropy = F.cross_entropy(outputs, criterion.classes, reduction="none")
            return torch.where(criterion.targeted, cross_entropy, -cross_entropy)
        return -_compute_differentiable_margin(criterion, outputs)


@dataclass(frozen=True)
class CustomLoss:
    """A user's loss, which is maximized on the labels or minimized on the targets."""

    function: LossFunction

    def __post_init__(self) -> None:
        if isinstance(self.function, type) or not callable(self.function):
            raise InputError(f"loss must be a function from (outputs, labels) to [N]; got {self.function!r}.")

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def compute_loss(self, outputs: Tensor, labels: Tensor, criterion: Criterion, scale: Tensor) -> Tensor:
        targeted = torch.zeros_like(labels, dtype=torch.bool)
        if isinstance(criterion, Misclassification):
            labels, targeted = criterion.classes, criterion.targeted
        name = f"loss {self.name}"
        values = call_per_sample(name, lambda copy: self.function(copy, labels.clone()), outputs)
        if outputs.requires_grad and not values.requires_grad:
            raise InputError(f"{name} must be differentiable with respect to its outputs.")
        return torch.where(targeted, values, -values)


def _compute_differentiable_margin(criterion: Criterion, outputs: Tensor) -> Tensor:
    margin = criterion.compute_margin(outputs)
    if outputs.requires_grad and not margin.requires_grad:  # a zero gradient would report a robust model
        name = criterion.name if isinstance(criterion, CheckedCriterion) else type(criterion).__name__
        raise InputError(f"{name}.compute_margin is not differentiable. Pass a differentiable loss as loss=.")
    return margin
