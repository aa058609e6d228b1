"""Gradient attacks under the L1 and L0 threat models, within `eps` or with the smallest norm."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.attacks.batch_state import BatchState
from feint.attacks.gradient_attack import GradientAttack, PerImageObjective
from feint.attacks.per_image.minimum_norm import MinimumNormAttack, MinimumNormObjective
from feint.attacks.problem import AttackProblem
from feint.attacks.stopping import FirstSuccess
from feint.attacks.verification import CandidateTracker
from feint.io.checkpoints import State
from feint.losses import LogOddsLoss
from feint.optimizers import Optimizer, SparseDescent
from feint.schedules import Schedule
from feint.threat_models import ThreatModel

# Most pixels are unperturbed, and in a robust model on the flat side of the first activation.
LEAK = 0.1
GROWTH_BEFORE_SUCCESS = 0.3  # of the radius, per step


def create_sparse_attack(
    threat_model: ThreatModel, steps: int | None = None, lr: float | None = None
) -> GradientAttack:
    step_size = Schedule(1.0, lr or threat_model.defaults.sparse_step_sizes[0])
    stopping = FirstSuccess(steps, 20, 3, stop_when_stalled=False) if steps else FirstSuccess(300, 20, 4)
    return GradientAttack(LogOddsLoss(temperature=1.0), SparseDescent(), step_size, stopping, leak=LEAK)


@dataclass(frozen=True)
class SparseMinimumNormAttack(MinimumNormAttack):
    """The radius shrinks after each success and grows after each failure, as in FMN (Pintor et al. 2021).

    A Newton step would be far too short: the gradient's dual norm is that of a single pixel.
    """

    optimizer: Optimizer = field(default_factory=SparseDescent)
    steps: int = 250
    temperature: tuple[float, float] = (0.02, 0.3)
    max_radius_change: tuple[float, float] = (0.005, 0.1)
    leak: float = LEAK

    def create_objective(self, problem: AttackProblem, tracker: CandidateTracker) -> PerImageObjective:
        return _SparseObjective(self, problem, tracker)


class _SparseObjective(MinimumNormObjective):
    def __init__(self, attack: MinimumNormAttack, problem: AttackProblem, tracker: CandidateTracker) -> None:
        super().__init__(attack, problem, tracker)
        if problem.threat_model.is_discrete:
            self.min_radius = torch.ones_like(self.min_radius)

    def compute_step_size(self, state: BatchState, radius: Tensor, has_success: Tensor) -> Tensor:
        first, last = self.problem.threat_model.defaults.sparse_step_sizes
        return self.anneal_value((last, first - last), state).where(has_success, first)

    def update_radius(self, state: BatchState, gradient: Tensor, surplus: Tensor, best_norm: Tensor) -> State:
        radius = state.objective_state["unrounded_radius"].where(state.step_count > 0, 1)
        change = self.anneal_value(self.attack.max_radius_change, state)
        grown = radius * (1 + change.where(best_norm.isfinite(), GROWTH_BEFORE_SUCCESS))
        radius = torch.where(surplus > 0, radius.minimum(best_norm) * (1 - change), grown.minimum(best_norm))
        rounded = radius = radius.clamp(self.min_radius, self.max_radius)
        if self.problem.threat_model.is_discrete:
            rounded = radius.round().minimum(best_norm - 1).clamp_min(1)
        return {"unrounded_radius": radius, "radius": rounded}
