"""Gradients of surrogate models as a prior for a black-box search."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.attacks.blackbox.problem import QueryProblem
from feint.attacks.ensemble import Ensemble
from feint.attacks.gradient_attack import create_transfer_attack
from feint.attacks.parameterization import TensorParameterization
from feint.attacks.problem import create_problem
from feint.attacks.verification import CandidateTracker
from feint.criteria import Misclassification
from feint.errors import InputError


def check_surrogate_classes(ensemble: Ensemble, criterion: Misclassification) -> None:
    highest = max(criterion.classes.tolist(), default=0)
    if highest >= len(ensemble.primary.classes):
        raise InputError(f"The surrogate has no class {highest}; it must have the model's classes.")


@dataclass(frozen=True)
class SurrogatePrior:
    ensemble: Ensemble
    problem: QueryProblem
    generator: torch.Generator
    default_pixel_change: float = 8 / 255  # the norm of this uniform change stands in for a missing `eps`

    def refine_perturbation(self, indices: Tensor, images: Tensor, delta: Tensor, step_count: int) -> Tensor:
        """Return `delta` after `step_count` steps of a transfer attack."""
        threat_model, criterion = self.problem.threat_model, self.problem.criterion[indices]
        default_delta = torch.full_like(images[:1], self.default_pixel_change)
        eps = self.problem.eps or float(threat_model.compute_norm(default_delta))
        terms = TensorParameterization(images), criterion.classes, criterion, threat_model, eps
        problem = create_problem(self.ensemble.primary, *terms, self.generator, ensemble=self.ensemble)
        tracker = CandidateTracker(problem)
        replace(create_transfer_attack(step_count), init=delta).generate_candidates(problem, tracker)
        return tracker.get_best(problem.indices).inputs.cpu() - images

    def compute_gradient(self, indices: Tensor, images: Tensor) -> Tensor:
        """Return the direction in which the surrogates' margin increases."""
        criterion = self.problem.criterion[indices]
        return -self.ensemble.compute_transfer_gradient(images, criterion, self.generator)[1]
