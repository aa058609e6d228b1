"""The length of a run, in steps or seconds, and its learning rate as a function of the progress."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from feint.errors import InputError

DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
}


@dataclass(frozen=True)
class Schedule:
    """A linear warmup to the peak learning rate `lr`, then a decay to zero.

    Attributes:
        steps: The length of the run; only an estimate if `is_step_limited` is false.
        batch_size: Images per step.
        lr: The peak learning rate.
        decay: A key of `DECAYS`, or "constant", which has no warmup either.
        warmup_fraction: The fraction of the run that the warmup takes.
        time_budget: The seconds after which the job should end.
        is_step_limited: Whether the run ends after `steps` if `time_budget` lasts longer.
    """

    steps: int
    batch_size: int
    lr: float
    decay: str = "cosine"
    warmup_fraction: float = 0.1
    time_budget: float | None = None
    is_step_limited: bool = True

    def compute_lr(self, start: float, end: float) -> float:
        """Return the learning rate of the step that takes the progress from `start` to `end`."""
        if self.decay == "constant":
            return self.lr
        return self.lr * min(1.0, end / self.warmup_fraction) * DECAYS[self.decay](start)

    def compute_progress(
        self, step_count: int, start_seconds: float, seconds: float, reserve: float
    ) -> float:
        """Return the completed fraction after `step_count` steps, which began at `start_seconds`.

        `seconds` is the elapsed time, and `reserve` the time that is needed after the last step.
        """
        progress = step_count / self.steps if self.is_step_limited else 0.0
        if self.time_budget is None:
            return progress
        if (available := self.time_budget - reserve - start_seconds) <= 0 and step_count == 1:
            raise InputError(
                f"time_budget={self.time_budget:g} leaves no time to train: set-up and validation take about "
                f"{start_seconds + reserve:.1f} s. Raise it, or pass lr to skip the learning rate trials."
            )
        return min(1.0, max(progress, (seconds - start_seconds) / available)) if available > 0 else 1.0
