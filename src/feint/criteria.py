"""Criteria: which outputs count as adversarial, and by what margin."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from feint.class_names import UNTARGETED
from feint.devices import move_to_device
from feint.errors import InputError, wrap_input_errors


class Criterion(Protocol):
    """Defines a successful attack for each sample.

    If it has a `to(device)` method, feint calls that to move it to the model's device.
    """

    def compute_margin(self, outputs: Tensor) -> Tensor:
        """Return `[N]` margins for the model's `outputs`. A margin above 0 means adversarial.

        Args:
            outputs: One row per sample of this criterion; logits, for a classifier.
        """

    def __getitem__(self, indices: Tensor | slice) -> Self:
        """Return the criterion for these samples. One without per-sample data returns itself."""


@dataclass(frozen=True)
class Misclassification:
    """The default criterion: the prediction equals `classes` where `targeted`, and differs elsewhere.

    Attributes:
        classes: Per sample, the target class or the label.
        targeted: Per sample, whether `classes` is a target.
    """

    classes: Tensor
    targeted: Tensor

    @classmethod
    def from_targets(cls, targets: Tensor, labels: Tensor) -> "Misclassification":
        """Return a targeted criterion, which is untargeted where `targets` is -1."""
        targeted = targets != UNTARGETED
        return cls(torch.where(targeted, targets, labels), targeted)

    @classmethod
    def from_labels(cls, labels: Tensor) -> "Misclassification":
        """Return an untargeted criterion."""
        return cls(labels, torch.zeros_like(labels, dtype=torch.bool))

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, indices: Tensor | slice) -> "Misclassification":
        return Misclassification(self.classes[indices], self.targeted[indices])

    def to(self, device: torch.device) -> "Misclassification":
        return Misclassification(move_to_device(self.classes, device), move_to_device(self.targeted, device))

    def is_adversarial(self, predictions: Tensor) -> Tensor:
        return (predictions == self.classes) == self.targeted

    def compute_margin(self, outputs: Tensor) -> Tensor:
        """Return the logit difference to the decision boundary, which is positive on the adversarial side."""
        selected, others = self._split_logits(outputs)
        return self._apply_sign(selected - others.amax(1))

    def compute_probability(self, logits: Tensor) -> Tensor:
        """Return the total probability of the adversarial classes."""
        return self.compute_log_odds(logits).sigmoid()

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Return log p(adversarial) − log p(other): a smooth margin whose gradient never vanishes."""
        selected, others = self._split_logits(logits)
        return self._apply_sign(selected - others.logsumexp(1))

    def _split_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        column = self.classes[:, None]
        return logits.gather(1, column)[:, 0], logits.scatter(1, column, -torch.inf)

    def _apply_sign(self, values: Tensor) -> Tensor:
        return torch.where(self.targeted, values, -values)


@dataclass(frozen=True)
class CheckedCriterion:
    """A user's criterion, whose calls are checked against the `Criterion` contract."""

    criterion: Any

    def __post_init__(self) -> None:
        if isinstance(self.criterion, type):
            raise InputError(f"criterion must be an instance; got the class {self.criterion.__name__}.")
        for method in ("compute_margin", "__getitem__"):
            if not hasattr(self.criterion, method):
                raise InputError(
                    f"criterion={self.name} is not a Criterion: it has no {method} method. "
                    "Without per-sample data, __getitem__ can return self."
                )

    @property
    def name(self) -> str:
        return type(self.criterion).__name__

    def __getitem__(self, indices: Tensor | slice) -> "CheckedCriterion":
        with wrap_input_errors(f"{self.name}.__getitem__ failed"):
            selected = self.criterion[indices]
        if not hasattr(selected, "compute_margin"):
            raise InputError(f"{self.name}.__getitem__ returned {type(selected).__name__}, not a criterion.")
        return CheckedCriterion(selected)

    def to(self, device: torch.device) -> "CheckedCriterion":
        with wrap_input_errors(f"{self.name}.to failed"):
            return CheckedCriterion(move_criterion(self.criterion, device))

    def compute_margin(self, outputs: Tensor) -> Tensor:
        return call_per_sample(f"{self.name}.compute_margin", self.criterion.compute_margin, outputs)


def call_per_sample(name: str, function: Callable[[Tensor], Tensor], outputs: Tensor) -> Tensor:
    """Call a user's function, which must map `outputs` to one float per sample.

    Raises:
        InputError: It raises, or returns anything else. NaN is detected only on the CPU, where that does not
            synchronize.
    """
    with wrap_input_errors(f"{name} failed on outputs of shape {list(outputs.shape)}"):
        values = function(outputs.clone())
    if not (isinstance(values, Tensor) and values.is_floating_point() and values.shape == outputs.shape[:1]):
        actual = f"{values.dtype} {list(values.shape)}" if torch.is_tensor(values) else type(values).__name__
        raise InputError(f"{name} must return one float per sample, of shape [{len(outputs)}]; got {actual}.")
    if values.is_cpu and values.isnan().any() and not outputs.isnan().any():
        raise InputError(f"{name} returned NaN for outputs without NaN.")
    return values.to(outputs)


def move_criterion(criterion: Criterion, device: torch.device) -> Criterion:
    moved: Criterion = criterion.to(device) if hasattr(criterion, "to") else criterion
    return moved


def compute_margin_tolerance(criterion: Criterion, outputs: Tensor, logit_tolerance: float) -> Tensor:
    """Return the `[N]` margins that the model's rounding cannot reverse.

    `logit_tolerance` applies to a difference of two outputs. Other margins scale it by their sensitivity.
    """
    tolerance = outputs.new_full((len(outputs),), logit_tolerance)
    if isinstance(criterion, Misclassification):
        return tolerance
    with torch.enable_grad():
        outputs = outputs.detach().requires_grad_()
        if not (total := criterion.compute_margin(outputs).sum()).requires_grad:
            return torch.zeros_like(tolerance)
        (gradient,) = torch.autograd.grad(total, outputs, materialize_grads=True)
    return tolerance * gradient.nan_to_num(0, 0, 0)[..., None].flatten(1).abs().sum(1) / 2


def parse_criterion(criterion: Any, target: Any, sample_count: int) -> CheckedCriterion | None:
    """Validate a job's `criterion` argument."""
    if criterion is None:
        return None
    checked = CheckedCriterion(criterion)
    if target is not None:
        raise InputError("criterion defines success, so target has no meaning with it. Omit one of them.")
    if hasattr(criterion, "__len__") and len(criterion) != sample_count:
        raise InputError(f"{checked.name} has {len(criterion)} samples, but there are {sample_count} images.")
    return checked
