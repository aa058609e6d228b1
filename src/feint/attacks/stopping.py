"""Stopping rules: when a gradient attack submits an image's candidate, and when it stops."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.batch_state import BatchState
from feint.attacks.problem import AttackProblem
from feint.attacks.verification import RELIABLE_SUCCESS_RATE, CandidateTracker
from feint.criteria import Misclassification
from feint.io.checkpoints import State
from feint.optimizers import select_rows

RESIZE_MARGIN = 0.1  # in logit units: covers rounding in a file's resize, and differences between libraries


class StoppingRule(ABC):
    """A part of `GradientAttack`. Its state is in `BatchState.objective_state`, where the attack reads:

    - `"decay"`, a factor for the step size and the loss's temperature;
    - `"is_untransformed"`, the rows that also need the gradient without the transform. It stays on the CPU,
      and only a read-back changes it.
    """

    def initialize_state(self, problem: AttackProblem) -> State:
        return {
            "decay": torch.ones_like(problem.eps),
            "is_untransformed": torch.zeros(len(problem), dtype=torch.bool),
        }

    def get_stopping_margin(self, state: BatchState) -> Tensor:
        """Return the margins above which this step needs no gradient."""
        return torch.full_like(state.objective_state["decay"], torch.inf)

    @abstractmethod
    def update_state(self, state: BatchState, candidates: Tensor, margins: Tensor) -> tuple[State, Tensor]:
        """In a step, return the changed state and the rows that stay active. `margins` is `[N, samples]`."""

    @abstractmethod
    def submit_finished(self, state: BatchState, problem: AttackProblem, tracker: CandidateTracker) -> Tensor:
        """In a read-back, submit candidates and return the finished rows. `problem` has the batch's rows."""


@dataclass(frozen=True)
class FirstSuccess(StoppingRule):
    """Stops an image at its first verified success.

    Attributes:
        max_steps: The step budget.
        max_stalled_steps: The steps without a better margin after which the decay is halved.
        max_halvings: How often it is halved.
        stop_when_stalled: Stop after the last halving.
        keep_last: Return the last iterate of a failed attack, and not the one with the best margin.
    """

    max_steps: int = 300
    max_stalled_steps: int = 5
    max_halvings: int = 6
    stop_when_stalled: bool = True
    keep_last: bool = False

    def initialize_state(self, problem: AttackProblem) -> State:
        unset = torch.zeros_like(problem.indices, dtype=torch.bool)
        return super().initialize_state(problem) | {
            "best": problem.images,
            "best_margin": torch.full_like(problem.eps, -torch.inf),
            "required_margin": initialize_required_margin(problem),
            "stalled_steps": torch.zeros_like(problem.indices),
            **dict.fromkeys(("is_claimed", "is_submitted", "is_exhausted"), unset),
        }

    def get_stopping_margin(self, state: BatchState) -> Tensor:
        is_last = state.step_count >= self.max_steps
        return state.objective_state["required_margin"].masked_fill(is_last, -torch.inf)

    def update_state(self, state: BatchState, candidates: Tensor, margins: Tensor) -> tuple[State, Tensor]:
        values, margin, is_first = state.objective_state, margins.mean(1), state.step_count == 0
        best_margin, is_claimed = values["best_margin"], margin > values["required_margin"]
        is_kept = (margin > best_margin) | is_claimed | is_first | self.keep_last
        # A gain that would not close the gap in a hundred steps is no progress.
        has_progressed = (margin - best_margin > 0.01 * best_margin.abs()) | is_first
        stalled_steps = (values["stalled_steps"] + 1).masked_fill(has_progressed, 0)
        min_decay = 0.5**self.max_halvings
        decay = torch.where(stalled_steps >= self.max_stalled_steps, values["decay"] / 2, values["decay"])
        is_exhausted = (state.step_count >= self.max_steps) | ((decay <= min_decay) & self.stop_when_stalled)
        changes = {
            "best": select_rows(is_kept, candidates, values["best"]),
            "best_margin": best_margin.maximum(margin),
            "stalled_steps": stalled_steps % self.max_stalled_steps,
            "decay": decay.clamp_min(min_decay),
            "is_claimed": is_claimed,
            "is_submitted": values["is_submitted"] & ~is_kept,
            "is_exhausted": is_exhausted,
        }
        return changes, ~(is_claimed | is_exhausted)

    def submit_finished(self, state: BatchState, problem: AttackProblem, tracker: CandidateTracker) -> Tensor:
        values = state.objective_state
        finished = values["is_exhausted"].clone()
        if len(rows := (~state.active & ~values["is_submitted"]).nonzero()[:, 0]):
            verification = tracker.submit_images(values["best"][rows], problem.indices[rows])
            finished[rows] |= verification.success_rate >= RELIABLE_SUCCESS_RATE
            values["is_submitted"][rows] = True
            required = values["required_margin"]
            required[rows] = increase_required_margin(problem, required[rows], verification.tolerance)
        return finished


@dataclass(frozen=True)
class FixedSteps(StoppingRule):
    """Continues past the first success, and then refines the images that still fail, without the transform.

    Attributes:
        steps: The steps that every image takes.
        max_refinement_steps: The further steps, each of which is verified.
    """

    steps: int = 50
    max_refinement_steps: int = 40

    def update_state(self, state: BatchState, candidates: Tensor, margins: Tensor) -> tuple[State, Tensor]:
        return {}, state.step_count + 1 < self.steps

    def submit_finished(self, state: BatchState, problem: AttackProblem, tracker: CandidateTracker) -> Tensor:
        finished = state.step_count >= self.steps + self.max_refinement_steps
        if len(rows := (~state.active).nonzero()[:, 0]):
            candidates = problem[rows].apply_perturbation(state.delta[rows])
            verification = tracker.submit_images(candidates, problem.indices[rows])
            finished[rows] |= verification.success_rate >= RELIABLE_SUCCESS_RATE
            state.objective_state["is_untransformed"][rows.cpu()] = True
        return finished


def initialize_required_margin(problem: AttackProblem) -> Tensor:
    """Return the estimated margins at which candidates are likely to pass the verification."""
    if not isinstance(problem.criterion, Misclassification):  # the unit is unknown until a verification
        return torch.zeros_like(problem.eps)
    resize_margin = 0 if problem.parameterization.is_exact else RESIZE_MARGIN * problem.evaluator.logit_scale
    return torch.full_like(problem.eps, 2 * problem.evaluator.logit_tolerance + resize_margin)


def increase_required_margin(problem: AttackProblem, required_margin: Tensor, tolerance: Tensor) -> Tensor:
    """Return the required margins after candidates have failed the verification."""
    evaluator, is_exact = problem.evaluator, problem.parameterization.is_exact
    is_rounding_error = is_exact and evaluator.has_exact_estimates and evaluator.sample_count == 1
    if is_rounding_error or not isinstance(problem.criterion, Misclassification):
        return (4 * required_margin).maximum(2 * tolerance)
    return 1.5 * required_margin + RESIZE_MARGIN * evaluator.logit_scale
