"""The attack inside a training step: a fixed number of steps, none of which synchronizes with the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from feint.execution.evaluator import Loss, Surrogate
from feint.optimizers import HybridDescent, OptimizerState, StepInput, StepOutput
from feint.threat_models import ThreatModel

# Maps perturbed images to the gradient of the loss that the attack minimizes.
GradientFunction = Callable[[Tensor], Tensor]

OPTIMIZER = HybridDescent()


class AttackedModel(Protocol):
    """A model that is being trained: `LiveModel` in the caller's loop, or `TrainableModel` in feint's."""

    def use_eval_mode(self) -> AbstractContextManager[None]:
        """Attacks run on the current weights, without dropout and without updating BatchNorm statistics."""

    def compute_training_logits(self, images: Tensor) -> Tensor:
        """Return the logits with their graph to the weights."""

    def estimate_logits(self, images: Tensor) -> Tensor:
        """Return the logits without a graph."""

    def compute_input_gradient(
        self, images: Tensor, loss: Loss, surrogate: Surrogate | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the logits without a graph, and the gradient of each image's loss."""


@dataclass(frozen=True)
class InnerAttack:
    """PGD with momentum from a random start. It does not stop at a success.

    Attributes:
        steps: The number of steps.
        first_step_fraction: The first step size as a fraction of `eps`.
        last_step_fraction: The last one. The sizes in between fall linearly.
        projects: False leaves the result outside the ball, as N-FGSM does (de Jorge et al. 2022).
    """

    steps: int
    first_step_fraction: float = 1.0
    last_step_fraction: float = 0.5
    projects: bool = True

    def perturb_batch(
        self, compute_gradient: GradientFunction, images: Tensor, threat_model: ThreatModel, eps: float
    ) -> Tensor:
        """Return the perturbed `images`."""
        radius = images.new_full((len(images),), eps)

        def project(delta: Tensor) -> Tensor:
            return threat_model.project_perturbation(delta, radius if self.projects else 2 * radius, images)

        delta = project(eps * threat_model.sample_like(images))
        state = OPTIMIZER.initialize_state(delta, threat_model)
        for step in range(self.steps):
            decay = (self.first_step_fraction - self.last_step_fraction) * step / max(1, self.steps - 1)
            step_size, gradient = (
                (self.first_step_fraction - decay) * radius,
                compute_gradient(images + delta),
            )
            delta, state = take_step(delta, state, gradient, step_size, threat_model, project)
        return (images + delta).clamp_(0, 1)


def take_step(
    delta: Tensor,
    state: OptimizerState,
    gradient: Tensor,
    step_size: Tensor,
    threat_model: ThreatModel,
    project: Callable[[Tensor], Tensor],
) -> tuple[Tensor, OptimizerState]:
    """Return the perturbations and the momentum after one projected descent step."""
    unused = torch.zeros_like(step_size)
    output = StepOutput(loss=unused, success=unused, gradient=gradient, step_size=step_size)
    return OPTIMIZER.update_perturbation(StepInput(delta, state, unused, threat_model, project), output)


def compute_attack_loss(logits: Tensor, log_targets: Tensor) -> Tensor:
    """Return losses whose gradients are positive multiples of those of the negated cross-entropy.

    The cross-entropy's own gradient, softmax(`logits`) − targets, rounds to zero for a confident model. Here
    each row is scaled to about 1 in log space, which also keeps it within the range of float16.
    """
    top = log_targets.argmax(1, keepdim=True)
    both = torch.stack([log_targets, logits.detach().log_softmax(1)])
    others = both.scatter(2, top.expand(2, -1, -1), -torch.inf)
    scaled = (others - others.amax((0, 2), keepdim=True)).exp()
    weights = scaled[0] - scaled[1]
    return (logits * weights.scatter(1, top, -weights.sum(1, keepdim=True))).sum(1)
