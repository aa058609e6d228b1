"""The schedule and the stopping rule of a universal attack, which runs in rounds of growing size."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Round(NamedTuple):
    step_count: int
    batch_size: int  # images per step and perturbation


class Retry(NamedTuple):
    """How the round after a stalled one starts."""

    from_zero: bool  # otherwise from the best perturbation so far
    step_scale: float  # of `RoundSchedule.step_size`, from then on


@dataclass(frozen=True)
class RoundSchedule:
    """The batch size, step size and loss temperature of each step.

    Attributes:
        rounds: With one round, exactly its steps are taken. With more, each ends with a validation.
        step_size: The first step of each round, in pixel units.
        decays_linearly: Whether the step size falls to zero within each round.
        temperature: The initial temperature of the loss, in multiples of the model's logit scale.
        cooling_image_count: The temperature falls as 1 / √(1 + images used / `cooling_image_count`).
        retries: One for each consecutive stalled round. Later rounds continue unchanged.
        expected_round_count: The number of rounds that progress estimates assume.
    """

    rounds: tuple[Round, ...]
    step_size: float
    decays_linearly: bool = True
    temperature: float = 1.0
    cooling_image_count: float = float("inf")
    retries: tuple[Retry, ...] = ()
    expected_round_count: int = 2

    @property
    def expected_image_count(self) -> int:
        """The expected number of image gradients per perturbation."""
        return sum(steps * images for steps, images in self.rounds[: self.expected_round_count])

    def compute_step_size(self, remaining_fraction: Tensor) -> Tensor:
        if self.decays_linearly:
            return self.step_size * remaining_fraction
        return remaining_fraction.new_full(remaining_fraction.shape, self.step_size)

    def compute_temperature(self, used_image_count: Tensor) -> Tensor:
        return self.temperature * (1 + used_image_count / self.cooling_image_count).rsqrt()


@dataclass(frozen=True)
class PlateauStopping:
    """Stops a perturbation when its success rate on validation images stops improving.

    Attributes:
        min_gain: A round that improves the best rate by no more is stalled.
        max_stalled_rounds: The consecutive stalled rounds after which a perturbation stops.
        max_stalled_rounds_if_weak: The same while the best rate is below `weak_rate`.
        weak_rate: See `max_stalled_rounds_if_weak`.
        solved_rate: A perturbation stops at this rate, once it has used more than `min_image_count` images.
        min_image_count: See `solved_rate`.
        max_validation_size: The largest number of validation images, which are at most 1/8 of the data.
        min_validation_size: If fewer images can be held out, validation uses the training images too.
    """

    min_gain: float = 0.04
    max_stalled_rounds: int = 1
    max_stalled_rounds_if_weak: int = 3
    weak_rate: float = 1 / 3
    solved_rate: float = 0.995
    min_image_count: int = 64
    max_validation_size: int = 128
    min_validation_size: int = 16

    def split_indices(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Split shuffled `indices` into training and validation indices."""
        count = min(self.max_validation_size, len(indices) // 8)
        validation_size = count if count >= self.min_validation_size else self.max_validation_size
        return indices[count:], indices[:validation_size]

    def should_stop(self, rate: float, best_rate: Tensor, stalled_count: Tensor, image_count: Tensor) -> bool:
        is_solved = rate >= self.solved_rate and image_count > self.min_image_count
        limit = self.max_stalled_rounds_if_weak if best_rate < self.weak_rate else self.max_stalled_rounds
        return bool(is_solved or stalled_count >= limit)
