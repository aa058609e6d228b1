"""Expectation over transformation (EOT; Athalye et al. 2018), within `eps` or with the smallest `eps`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.attacks.batch_state import BatchState
from feint.attacks.gradient_attack import GradientAttack
from feint.attacks.parameterization import reduce_example
from feint.attacks.problem import AttackProblem
from feint.attacks.quantization import compute_min_level_norm
from feint.attacks.stopping import StoppingRule
from feint.attacks.verification import RELIABLE_SUCCESS_RATE, CandidateTracker
from feint.io.checkpoints import State
from feint.io.pixels import LEVEL
from feint.losses import SoftHingeLoss
from feint.optimizers import Adam
from feint.schedules import RestartSchedule
from feint.threat_models import ThreatModel
from feint.transforms.compose import Compose

PHOTO_SMOOTHING = 1.25  # `SmoothedNetwork`'s width
DEFAULT_STEPS = 512


@dataclass(frozen=True)
class SuccessUnderTransform(StoppingRule):
    """Stops an image once it fools the model both as it is and under newly sampled transformations.

    Each step samples new transformations, so their margins estimate the example's robustness without bias.
    A z-score here is the mean of such margins divided by their standard deviation.

    Attributes:
        transform: The transformations.
        cycle_ends: The steps at which the step size reaches zero. The last is the step budget.
        sample_count: The transformations per step.
        min_steps: From this step on, an image stops at the end of a cycle if its mean margin would stay
            negative even though every remaining cycle gained as much as the last. None never stops.
        window_size: The latest samples, whose z-score triggers a check.
        trigger_z_score: The z-score that triggers it.
        trigger_streak: So many consecutive successes also trigger it, and waive `min_z_score`.
        check_sample_count: The transformations in a check, which must all fool the model.
        min_z_score: The z-score that passes a check.
        device_check_sample_count: On an accelerator, where Pillow would take longer than the steps, a check
            has so many of the differentiable transformations instead.
    """

    transform: Compose
    cycle_ends: list[int]
    sample_count: int = 2
    min_steps: int | None = 128
    window_size: int = 24
    trigger_z_score: float = 2.5
    trigger_streak: int = 200
    check_sample_count: int = 24
    min_z_score: float = 2.8
    device_check_sample_count: int = 48

    @property
    def max_steps(self) -> int:
        return self.cycle_ends[-1]

    def initialize_state(self, problem: AttackProblem) -> State:
        unset = torch.zeros_like(problem.indices, dtype=torch.bool)
        return super().initialize_state(problem) | {
            "latest": problem.images,
            "margins": problem.eps.new_zeros(len(problem), max(self.window_size, self.trigger_streak)),
            "cycle_margin": torch.full_like(problem.eps, -torch.inf),
            "next_check": torch.full_like(problem.indices, self.window_size),
            **dict.fromkeys(("needs_check", "is_stalled"), unset),
        }

    def get_stopping_margin(self, state: BatchState) -> Tensor:
        return super().get_stopping_margin(state).masked_fill(state.step_count >= self.max_steps, -torch.inf)

    def update_state(self, state: BatchState, candidates: Tensor, margins: Tensor) -> tuple[State, Tensor]:
        values, steps = state.objective_state, state.step_count
        margins = torch.cat([values["margins"][:, self.sample_count :], margins], 1)  # the latest is last
        window = margins[:, -self.window_size :]
        is_ready = (_compute_z_score(window) > self.trigger_z_score) | self._has_streak(margins)
        is_due = (steps + 1) * self.sample_count >= values["next_check"]
        needs_check = (is_ready & is_due) | (steps >= self.max_steps)

        is_cycle_end = torch.stack([steps == end for end in self.cycle_ends]).any(0)
        remaining_cycle_count = torch.stack([steps < end for end in self.cycle_ends]).sum(0)
        deviation, mean = torch.std_mean(window, 1)
        expected_gain = (mean - values["cycle_margin"]).clamp_min(0) * remaining_cycle_count
        may_stop = is_cycle_end & (steps >= (self.min_steps or torch.inf))
        is_stalled = may_stop & (mean + deviation + expected_gain < 0)
        changes = {
            "latest": candidates,
            "margins": margins,
            "cycle_margin": mean.where(is_cycle_end, values["cycle_margin"]),
            "needs_check": needs_check,
            "is_stalled": is_stalled,
        }
        return changes, ~(needs_check | is_stalled)

    def submit_finished(self, state: BatchState, problem: AttackProblem, tracker: CandidateTracker) -> Tensor:
        values = state.objective_state
        finished = (state.step_count > self.max_steps) | values["is_stalled"]
        for row in (~state.active).nonzero()[:, 0].tolist():
            single, seen_count = problem[row : row + 1], state.step_count[row] * self.sample_count
            verification = tracker.submit_images(values["latest"][row : row + 1], single.indices)
            is_adversarial = bool(verification.success_rate >= RELIABLE_SUCCESS_RATE)
            values["is_untransformed"][row] |= not is_adversarial
            values["next_check"][row] = seen_count + (seen_count // 8).clamp_min(self.window_size)
            min_z_score = 0 if self._has_streak(values["margins"][row]) else self.min_z_score
            needs_check = is_adversarial and values["needs_check"][row]
            if needs_check and self.check_example(
                single, tracker, values["latest"][row : row + 1], min_z_score
            ):
                finished[row] = True
            else:
                tracker.revoke_successes(single.indices)
        return finished

    def check_example(
        self, single: AttackProblem, tracker: CandidateTracker, image: Tensor, min_z_score: float
    ) -> bool:
        """Return whether the tracker's example for one image, which is built from `image`, holds."""
        margins = []
        batches = self._render_with_pillow(single, tracker) if image.is_cpu else [self._render(single, image)]
        for inputs in batches:
            criterion = single.criterion[single.indices.new_zeros(len(inputs))]
            margins.append(criterion.compute_margin(single.evaluator.estimate_logits(inputs)))
            if not margins[-1].min() > 0:
                return False
        return bool(_compute_z_score(torch.cat(margins)) > min_z_score)

    def _render(self, single: AttackProblem, image: Tensor) -> Tensor:
        count, generator = (
            self.device_check_sample_count,
            self.transform.select_generator(single.generator, image.device),
        )

        def transform_samples(images: Tensor) -> Tensor:
            params = self.transform.sample_params(count, generator)
            return self.transform.transform_batch(images.expand(count, -1, -1, -1), params)

        return single.parameterization.render_inputs(image, single.indices, transform_samples)

    def _render_with_pillow(self, single: AttackProblem, tracker: CandidateTracker) -> Iterator[Tensor]:
        """Yield a batch for each resampler."""
        (example,) = tracker.get_examples(single.indices)
        preprocessing, resamplers = single.parameterization.preprocessing, self.transform.resamplers
        image, count = reduce_example(preprocessing, example), self.check_sample_count // len(resamplers)
        for name in resamplers:
            yield self.transform.render_with_pillow(image, preprocessing, count, single.generator, name)

    def _has_streak(self, margins: Tensor) -> Tensor:
        return margins[..., -self.trigger_streak :].amin(-1) > 0


def create_eot_attack(
    transform: Compose, threat_model: ThreatModel, steps: int | None = None, lr: float | None = None
) -> GradientAttack:
    """Return Adam on a hinge loss, in cycles of doubling length, so that an easy image ends early."""
    schedule = RestartSchedule(1.0, lr, steps or DEFAULT_STEPS)
    stopping = SuccessUnderTransform(transform.oversample_bounds(), schedule.cycle_ends)
    return GradientAttack(
        SoftHingeLoss(),
        Adam(beta1=0.5, beta2=0.99),
        schedule,
        replace(stopping, min_steps=None) if steps else stopping,
        stopping.transform,
        stopping.sample_count,
        overshoot=threat_model.defaults.eot_overshoot,
    )


@dataclass(frozen=True)
class MinimumEpsSearch:
    """Bisects each image's `eps` for the smallest at which an EOT attack succeeds.

    Attributes:
        attack: The result of `create_eot_attack`.
        initial_level_count: The first `eps` allows so many 8-bit levels in every pixel. It doubles until the
            attack succeeds.
        min_level_count: The same for the smallest `eps` that is tried.
        relative_tolerance: The search ends when a success is within this fraction of a failure.
    """

    attack: GradientAttack
    initial_level_count: int = 8
    min_level_count: float = 0.01
    relative_tolerance: float = 0.1

    def generate_candidates(self, problem: AttackProblem, tracker: CandidateTracker) -> None:
        threat_model, ones = problem.threat_model, torch.ones_like(problem.images[:1])
        max_eps = float(threat_model.compute_norm(ones))
        min_eps = max_eps * LEVEL * self.min_level_count
        if problem.quantize:
            min_eps = max(min_eps, float(compute_min_level_norm(threat_model, ones)))
        # The largest eps that failed, and the smallest that succeeded.
        lower, upper = torch.zeros_like(problem.eps), torch.full_like(problem.eps, torch.inf)
        upper[self._check_originals(problem, tracker)] = 0
        while True:
            eps = (2 * lower).clamp(max_eps * LEVEL * self.initial_level_count, max_eps)
            eps = eps.where(upper.isinf(), ((lower + upper) / 2).clamp_min(min_eps))
            if problem.quantize and threat_model.is_elementwise:
                eps = (eps / LEVEL).round() * LEVEL
            is_between = (eps > lower * 1.001) & (eps < upper * 0.999)
            is_unresolved = lower < upper * (1 - self.relative_tolerance)
            if not len(rows := (is_between & is_unresolved).nonzero()[:, 0]):
                return
            trial_problem = replace(problem, eps=eps)
            trial = CandidateTracker(trial_problem)
            self.attack.generate_candidates(trial_problem[rows], trial)
            succeeded, failed = rows[trial.success[rows]], rows[~trial.success[rows]]
            upper[succeeded], lower[failed] = eps[succeeded], eps[failed]
            unsolved = failed[upper[failed].isinf()]
            if len(kept := torch.cat([succeeded, unsolved])):
                tracker.revoke_successes(kept)  # so that these examples replace the earlier ones
                tracker.submit_examples(trial.get_examples(kept), kept)
                tracker.revoke_successes(unsolved)
            tracker.record_history(trial.history, problem.indices)
            tracker.report_progress(float((lower / upper).nan_to_num(1).mean()))

    def _check_originals(self, problem: AttackProblem, tracker: CandidateTracker) -> Tensor:
        """Return a mask of the images that need no perturbation."""
        stopping = self.attack.stopping
        assert isinstance(stopping, SuccessUnderTransform)
        unbounded = replace(problem, eps=torch.ones_like(problem.eps))
        tracker.submit_images(unbounded.apply_perturbation(torch.zeros_like(problem.images)), problem.indices)
        for row in tracker.success.nonzero()[:, 0].tolist():
            single = problem[row : row + 1]
            if not stopping.check_example(single, tracker, single.images, stopping.min_z_score):
                tracker.revoke_successes(problem.indices[row : row + 1])
        return tracker.success


def _compute_z_score(margins: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(margins, -1)
    return mean / deviation.clamp_min(1e-12)
