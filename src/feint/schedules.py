"""Step-size schedules."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class Schedule:
    """A constant step size. A subclass overrides `compute_decay`.

    Attributes:
        initial_fraction: The first step as a multiple of `eps`.
        initial_size: The first step in pixel units, which overrides `initial_fraction`.
    """

    initial_fraction: float
    initial_size: float | None = None

    def compute_step_size(self, step_count: Tensor, eps: Tensor) -> Tensor:
        """Return each row's step size in pixel units."""
        return (self.initial_size or self.initial_fraction * eps) * self.compute_decay(step_count)

    def compute_decay(self, step_count: Tensor) -> Tensor:
        return torch.ones_like(step_count, dtype=torch.float32)


@dataclass(frozen=True)
class InverseSqrtSchedule(Schedule):
    """Decays as 1 / √(1 + step_count / decay_steps)."""

    decay_steps: int = 5

    def compute_decay(self, step_count: Tensor) -> Tensor:
        return (1 + step_count / self.decay_steps).rsqrt()


@dataclass(frozen=True)
class RestartSchedule(Schedule):
    """Decays linearly within each cycle. Each cycle doubles the steps so far (Loshchilov and Hutter 2017).

    Attributes:
        max_steps: The end of the last cycle.
        min_cycle_steps: The least length of the first cycle.
    """

    max_steps: int = 512
    min_cycle_steps: int = 16

    @property
    def cycle_ends(self) -> list[int]:
        cycle_count = max(1, (self.max_steps // self.min_cycle_steps).bit_length())
        return [self.max_steps >> shift for shift in reversed(range(cycle_count))]

    def compute_decay(self, step_count: Tensor) -> Tensor:
        decay = torch.zeros_like(step_count, dtype=torch.float32)
        for start, end in pairwise([0, *self.cycle_ends]):
            decay = decay.where(step_count < start, (end - step_count) / (end - start))
        return decay.clamp_min(0)


@dataclass(frozen=True)
class ExponentialSchedule(Schedule):
    """Decays by the factor `decay_rate` every `decay_steps` steps."""

    decay_steps: int = 50
    decay_rate: float = 0.3

    def compute_decay(self, step_count: Tensor) -> Tensor:
        decay: Tensor = self.decay_rate ** (step_count / self.decay_steps)
        return decay
