"""Rates with confidence intervals, and other measurements that results share."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from feint.errors import InputError
from feint.limits import MAX_MATRIX_CLASS_COUNT

DEFAULT_TOP_COUNT = 5
Z_95 = 1.959964


class Rate(float):
    """`hits / count` as a float, with a 95% Wilson score interval (Wilson, 1927). NaN if `count` is 0.

    Args:
        hits: The number of successes.
        count: The number of trials.
        independent: The number of independent trials, if one image counts several times, as under several
            perturbations. The interval is as wide as for that many.
    """

    hits: int
    count: int
    independent: int

    def __new__(cls, hits: int, count: int, independent: int | None = None) -> Self:
        rate = super().__new__(cls, hits / count if count else math.nan)
        rate.hits, rate.count = hits, count
        rate.independent = count if independent is None else min(count, independent)
        return rate

    def __reduce__(self) -> tuple[type[Self], tuple[int, int, int]]:
        return type(self), (self.hits, self.count, self.independent)

    @classmethod
    def from_mask(cls, outcomes: Tensor) -> Self:
        return cls(int(outcomes.sum()), outcomes.numel())

    @property
    def interval(self) -> tuple[float, float]:
        """The lower and upper bound of the 95% confidence interval."""
        if not self.count:
            return 0.0, 1.0
        z_squared, trial_count = Z_95**2, self.independent
        center = (self * trial_count + z_squared / 2) / (trial_count + z_squared)
        half_width = (
            Z_95 * math.sqrt(trial_count * self * (1 - self) + z_squared / 4) / (trial_count + z_squared)
        )
        low, high = min(float(self), center - half_width), max(float(self), center + half_width)
        return max(0.0, low), min(1.0, high)

    def as_json(self) -> dict[str, object]:
        rate = float(self) if self.count else None
        return {"rate": rate, "hits": self.hits, "count": self.count, "interval": list(self.interval)}

    def __repr__(self) -> str:
        if not self.count:
            return "no trials"
        low, high = self.interval
        return f"{format_percent(self)} ({self.hits:,} of {self.count:,}; 95% interval {low:.1%}–{high:.1%})"


@dataclass(frozen=True)
class PairedDifference:
    """The difference of two rates on the same images, with a 95% interval (Bonett and Price 2012)."""

    value: float
    interval: tuple[float, float]

    @classmethod
    def from_masks(cls, first: Tensor, second: Tensor) -> Self:
        """Subtract `second` from `first`. Each has one outcome per image, or a row to average."""
        differences = first.double() - second.double()
        differences = differences.mean(1) if differences.ndim > 1 else differences
        # One added image in favor of each side keeps the interval valid where few images differ.
        adjusted = torch.cat([differences, differences.new_tensor([1, -1])])
        center = float(adjusted.mean())
        half_width = Z_95 * float(adjusted.std(correction=0)) / math.sqrt(len(adjusted))
        value = float(differences.sum()) / max(1, len(differences))
        return cls(
            value, (max(-1.0, min(value, center - half_width)), min(1.0, max(value, center + half_width)))
        )

    def __str__(self) -> str:
        value, low, high = (
            f"{100 * number:+.1f}".replace("-", "−") for number in (self.value, *self.interval)
        )
        return f"{value} points (95% interval {low} to {high})"


def compute_confusion_matrix(labels: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """Return counts, with a row per true class and a column per predicted class."""
    if class_count > MAX_MATRIX_CLASS_COUNT:
        raise InputError(
            f"A confusion matrix is limited to {MAX_MATRIX_CLASS_COUNT:,} classes; got {class_count:,}."
        )
    return (labels * class_count + predictions).bincount(minlength=class_count**2).view(class_count, -1)


def format_percent(fraction: float) -> str:
    """Format with one decimal, but never round to 0% or 100%."""
    if math.isnan(fraction):
        return "n/a"
    return f"{min(max(fraction, 0.001), 0.999) if 0 < fraction < 1 else fraction:.1%}"


@dataclass(frozen=True)
class TopClasses:
    """Class indices and their probabilities as `[images, rank]`, most probable first."""

    indices: Tensor
    probabilities: Tensor

    @classmethod
    def from_probabilities(cls, probabilities: Tensor, top: int = DEFAULT_TOP_COUNT) -> "TopClasses":
        values, indices = probabilities.topk(min(top, probabilities.shape[1]))
        return cls(indices, values)

    def get_ranking(self, index: int) -> list[tuple[int, float]]:
        return list(zip(self.indices[index].tolist(), self.probabilities[index].tolist(), strict=True))


@dataclass(frozen=True)
class History:
    """Loss and success on each step's own batch, as `[steps, perturbations]`; NaN after the last step."""

    loss: Tensor
    success: Tensor

    @property
    def steps(self) -> Tensor:
        """The number of recorded steps of each perturbation."""
        return (~self.success.isnan()).sum(0)


@dataclass(frozen=True)
class ValidationCurve:
    """Accuracies on the validation images during a training run.

    Attributes:
        steps: The completed steps at each validation.
        clean_accuracy: The clean accuracy at each.
        robust_accuracy: The accuracy under a short attack, or the certified accuracy, at each.
        image_count: The number of validation images.
        title: What `robust_accuracy` measures.
    """

    steps: Tensor
    clean_accuracy: Tensor
    robust_accuracy: Tensor
    image_count: int
    title: str
