"""The minimum-norm attack: each image's smallest adversarial perturbation."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from feint.attacks.batch_state import BatchState
from feint.attacks.gradient_attack import PerImageObjective
from feint.attacks.problem import AttackProblem
from feint.attacks.quantization import compute_min_level_norm
from feint.attacks.stopping import increase_required_margin, initialize_required_margin
from feint.attacks.verification import RELIABLE_SUCCESS_RATE, CandidateTracker
from feint.criteria import compute_margin_tolerance
from feint.execution.backends.cuda.steps import Values
from feint.io.checkpoints import State
from feint.io.pixels import LEVEL
from feint.losses import LogOddsLoss, Loss
from feint.optimizers import Adam, Optimizer, StepOutput, select_rows
from feint.threat_models import TINY


@dataclass(frozen=True)
class MinimumNormAttack:
    """Projected gradient descent within a radius that tracks the decision boundary.

    As in DDN (Rony et al. 2019) and FMN (Pintor et al. 2021), the direction and the radius are optimized
    separately. Here the radius takes a damped Newton step on the margin, and not a fixed relative change.
    Each pair below is a final value, and an amplitude that is added to it and annealed with a cosine.

    Attributes:
        loss: The loss to minimize.
        optimizer: The update rule.
        steps: The length of the annealing.
        max_extra_steps: Further steps for images that have no success by then.
        step_size: As multiples of the radius. Long steps find smaller perturbations.
        temperature: In logit units.
        max_radius_change: Per step, as fractions of the radius.
        damping: The factor of the Newton step.
        leak: As for `GradientAttack`.
        batch_size: The most images in a step.
        read_back_interval: As for `GradientAttack`.
    """

    loss: Loss = field(default_factory=lambda: LogOddsLoss(temperature=1.0))
    optimizer: Optimizer = field(default_factory=lambda: Adam(beta1=0.0, beta2=0.99))
    steps: int = 60
    max_extra_steps: int = 200
    step_size: tuple[float, float] = (0.01, 4.0)
    temperature: tuple[float, float] = (0.02, 0.3)
    max_radius_change: tuple[float, float] = (0.002, 0.3)
    damping: float = 0.8
    leak: float = 0.0
    batch_size: int | None = None
    read_back_interval: int | None = None

    def generate_candidates(self, problem: AttackProblem, tracker: CandidateTracker) -> None:
        self.create_objective(problem, tracker).run()

    def create_objective(self, problem: AttackProblem, tracker: CandidateTracker) -> PerImageObjective:
        return MinimumNormObjective(self, problem, tracker)


class MinimumNormObjective(PerImageObjective):
    def __init__(self, attack: MinimumNormAttack, problem: AttackProblem, tracker: CandidateTracker) -> None:
        # For files and random models the estimated margin is inexact, and an unverified candidate must not
        # replace a verified one. Their steps therefore verify, and read back.
        self.verifies_steps = not problem.parameterization.is_exact or problem.evaluator.sample_count > 1
        interval = 1 if self.verifies_steps else attack.read_back_interval
        super().__init__(problem, tracker, attack.loss, attack.optimizer, None, attack.batch_size, interval)
        self.graph_evaluator = None if self.verifies_steps else self.graph_evaluator
        self.attack, ones = attack, problem.images.new_ones(1, *problem.images.shape[1:])
        self.max_radius = problem.threat_model.compute_norm(ones)[0]
        self.min_radius = compute_min_level_norm(problem.threat_model, ones) * problem.quantize

    def initialize_perturbation(self, indices: Tensor) -> Tensor:
        return torch.zeros_like(self.problem.images[indices])

    def initialize_state(self, indices: Tensor) -> State:
        batch = self.problem[indices]
        return super().initialize_state(indices) | {
            "best": batch.images,
            "best_norm": torch.full_like(batch.eps, torch.inf),
            "radius": self.max_radius.expand(len(batch)),
            "unrounded_radius": torch.zeros_like(batch.eps),
            "required_margin": initialize_required_margin(batch),
        }

    def evaluate_batch(self, state: BatchState, step_inputs: Values) -> StepOutput:
        attack, values, batch = self.attack, state.objective_state, self._get_batch(state)
        is_first, required_margin = state.step_count == 0, values["required_margin"]
        candidates = batch.apply_perturbation(state.delta).requires_grad_()
        scale = batch.evaluator.logit_scale * self.anneal_value(attack.temperature, state)
        inputs = self.render_samples(batch, candidates)
        stopping_margin = required_margin.where(is_first, torch.inf)
        evaluation = self.evaluate_inputs(
            batch, candidates, inputs, attack.loss, scale, stopping_margin, attack.leak
        )

        candidates, logit_tolerance = candidates.detach(), batch.evaluator.logit_tolerance
        tolerance = compute_margin_tolerance(batch.criterion, evaluation.outputs, logit_tolerance)
        surplus = evaluation.margins.mean(1) - required_margin.maximum(2 * tolerance)
        norm = batch.threat_model.compute_norm(candidates - batch.images)
        is_smaller = (surplus > 0) & (norm < values["best_norm"])
        if self.verifies_steps and is_smaller.any():
            required_margin, rows = required_margin.clone(), is_smaller.nonzero()[:, 0]
            is_smaller[rows] = self._submit_rows(
                state, candidates, rows, required_margin, RELIABLE_SUCCESS_RATE
            )
        best_norm = torch.where(is_smaller, norm, values["best_norm"])
        has_success = best_norm.isfinite()
        changes = self.update_radius(state, evaluation.gradient, surplus, best_norm) | {
            "best": select_rows(is_smaller | ~has_success, candidates, values["best"]),
            "best_norm": best_norm,
            "required_margin": required_margin,
        }
        step_size = self.compute_step_size(state, changes["radius"], has_success)
        is_last = state.step_count >= attack.steps + ~has_success * attack.max_extra_steps
        is_minimal = (best_norm <= self.min_radius * 1.001) | (is_first & has_success)
        return self.create_output(state, batch, evaluation, step_size, ~(is_last | is_minimal), changes)

    def project_perturbation(self, delta: Tensor, state: BatchState) -> Tensor:
        return self._get_batch(state).project_perturbation(delta)

    def submit_finished(self, state: BatchState) -> Tensor:
        values, finished = state.objective_state, ~state.active
        if len(rows := finished.nonzero()[:, 0]):
            is_success = self._submit_rows(state, values["best"], rows, values["required_margin"], 0.5)
            # A refuted search continues with a larger required margin.
            rejected = rows[~is_success]
            values["best_norm"][rejected] = torch.inf
            finished[rejected] = state.step_count[rejected] > self.attack.steps + self.attack.max_extra_steps
        return finished

    def _get_batch(self, state: BatchState) -> AttackProblem:
        return replace(self.problem[state.indices], eps=state.objective_state["radius"])

    def anneal_value(self, bounds: tuple[float, float], state: BatchState) -> Tensor:
        progress = (state.step_count / self.attack.steps).clamp_max(1)
        return bounds[0] + bounds[1] * ((1 + torch.cos(math.pi * progress)) / 2)

    def compute_step_size(self, state: BatchState, radius: Tensor, has_success: Tensor) -> Tensor:
        fraction = self.anneal_value(self.attack.step_size, state)
        return radius * torch.where(has_success, fraction, fraction.clamp_min(0.3))

    def update_radius(self, state: BatchState, gradient: Tensor, surplus: Tensor, best_norm: Tensor) -> State:
        threat_model, radius = self.problem.threat_model, state.objective_state["unrounded_radius"]
        dual_norm = (gradient * threat_model.compute_steepest_direction(gradient)).flatten(1).sum(1)
        newton_step = -surplus / (dual_norm / self.sample_count).clamp_min(TINY)
        newton_step = newton_step.minimum(self.max_radius / 20)
        max_change = radius * self.anneal_value(self.attack.max_radius_change, state)
        tracked = radius + (self.attack.damping * newton_step).clamp(-max_change, max_change)
        # Before the first success it only grows: the margin saturates, so the Newton step is too short.
        grown = radius + newton_step.maximum(0.1 * radius)
        radius = torch.where(best_norm.isfinite(), tracked.minimum(best_norm), grown)
        rounded = radius = radius.clamp(self.min_radius, self.max_radius)
        if self.problem.quantize and threat_model.is_elementwise:  # a radius between two levels gains nothing
            rounded = ((radius / LEVEL).round() * LEVEL).minimum(best_norm - LEVEL).clamp_min(LEVEL)
        return {"unrounded_radius": radius, "radius": rounded}

    def _submit_rows(
        self, state: BatchState, candidates: Tensor, rows: Tensor, required_margin: Tensor, min_rate: float
    ) -> Tensor:
        """Return which `rows` pass the verification; increase the others' `required_margin` in place."""
        indices = self.problem.indices[state.indices[rows]]
        verification = self.tracker.submit_images(candidates[rows], indices)
        is_success = self.tracker.success[indices] & (verification.success_rate >= min_rate)
        increased = increase_required_margin(self.problem, required_margin[rows], verification.tolerance)
        required_margin[rows] = required_margin[rows].where(is_success, increased)
        return is_success
