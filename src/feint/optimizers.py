"""Optimizers: pure functions from a gradient and a state to the next perturbation and state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from feint.devices import move_to_device
from feint.threat_models import TINY, ThreatModel, broadcast_rows

OptimizerState = dict[str, Tensor]  # one row per perturbation; checkpoints store the keys


class StepInput(NamedTuple):
    """The perturbations before a step, and their constraints."""

    delta: Tensor
    state: OptimizerState
    step_count: Tensor  # each row's earlier steps
    threat_model: ThreatModel
    project: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class StepOutput:
    """An objective's values at the current perturbations, with one row per perturbation.

    Attributes:
        loss: The loss, which is minimized.
        success: The estimated success rate, for the history.
        gradient: The gradient of `loss`.
        step_size: The step size in pixel units.
        active: False for the rows that stop after this step, until the next read-back.
        objective_state: The entries of `BatchState.objective_state` that this step replaces.
    """

    loss: Tensor
    success: Tensor
    gradient: Tensor
    step_size: Tensor
    active: Tensor | None = None
    objective_state: dict[str, Tensor] = field(default_factory=dict)


class Optimizer:
    """An update rule, by default steepest descent. No method modifies its arguments."""

    def initialize_state(self, delta: Tensor, threat_model: ThreatModel) -> OptimizerState:
        """Return the state for the initial perturbations `delta`."""
        return {}

    def compute_direction(
        self, gradient: Tensor, state: OptimizerState, step_count: Tensor, threat_model: ThreatModel
    ) -> tuple[Tensor, OptimizerState]:
        """Return the ascent direction, of norm about 1, and the next state."""
        return threat_model.compute_steepest_direction(gradient), state

    def update_perturbation(self, step: StepInput, output: StepOutput) -> tuple[Tensor, OptimizerState]:
        """Return the perturbations after one projected descent step, and the next state."""
        direction, state = self.compute_direction(
            output.gradient, step.state, step.step_count, step.threat_model
        )
        return step.project(_descend(step.delta, direction, output.step_size)), state


@dataclass(frozen=True)
class SteepestDescent(Optimizer):
    """m ← μ·m + g/‖g‖₁, then the threat model's steepest step along m: under L∞, its sign.

    With μ = 0 this is PGD (Madry et al. 2018), and otherwise MI-FGSM (Dong et al. 2018).

    Attributes:
        momentum: μ.
    """

    momentum: float = 0.0

    def initialize_state(self, delta: Tensor, threat_model: ThreatModel) -> OptimizerState:
        return {"mean": torch.zeros_like(delta)} if self.momentum else {}

    def compute_direction(
        self, gradient: Tensor, state: OptimizerState, step_count: Tensor, threat_model: ThreatModel
    ) -> tuple[Tensor, OptimizerState]:
        if self.momentum:
            l1_norm = broadcast_rows(gradient.flatten(1).abs().sum(1), gradient)
            gradient = (gradient / l1_norm.clamp_min(TINY)).add_(state["mean"] * self.momentum)
            state = {"mean": gradient}
        return threat_model.compute_steepest_direction(gradient), state


@dataclass(frozen=True)
class HybridDescent(SteepestDescent):
    """Steepest descent with momentum. Under a user's norm, it also tries a long projected gradient step.

    The steepest direction of a sparse norm such as L1 is one pixel, so a few steps would leave most of the
    budget unused. Each row takes the step with the lower linearized loss.

    Attributes:
        gradient_step_scale: The long step's norm, in step sizes per square root of the pixel count.
    """

    momentum: float = 0.5
    gradient_step_scale: float = 4.0

    def update_perturbation(self, step: StepInput, output: StepOutput) -> tuple[Tensor, OptimizerState]:
        steepest, state = super().update_perturbation(step, output)
        if step.threat_model.is_built_in and not step.threat_model.is_sparse:
            return steepest, state
        gradient = state.get("mean", output.gradient)
        step_norm = self.gradient_step_scale * step.delta.shape[1:].numel() ** 0.5 * output.step_size
        projected = step.project(step.delta - step.threat_model.rescale_perturbation(gradient, step_norm))
        is_lower = ((projected - steepest) * gradient).flatten(1).sum(1) < 0
        return select_rows(is_lower, projected, steepest), state


@dataclass(frozen=True)
class SparseDescent(Optimizer):
    """z ← δ + μ·(z − δ) − η·g / ‖g‖∞, and δ = P(z), for L1 and L0.

    The projection discards the step of every pixel outside the support. Here part of it accumulates in z,
    until the pixel enters.

    Attributes:
        memory: μ.
    """

    memory: float = 0.7

    def initialize_state(self, delta: Tensor, threat_model: ThreatModel) -> OptimizerState:
        return {"latent": delta}

    def update_perturbation(self, step: StepInput, output: StepOutput) -> tuple[Tensor, OptimizerState]:
        step_size = output.step_size / output.gradient.flatten(1).abs().amax(1).clamp_min(TINY)
        latent = _descend(step.delta.lerp(step.state["latent"], self.memory), output.gradient, step_size)
        return step.project(latent.clone()), {"latent": latent}


@dataclass(frozen=True)
class Adam(Optimizer):
    """m̂ / √v̂, from running means of g and |g|² (Kingma and Ba 2015).

    |g| is per pixel under L∞ and per row otherwise, where scaling each pixel would rotate the direction.

    Attributes:
        beta1: The decay of m.
        beta2: The decay of v.
    """

    beta1: float = 0.9
    beta2: float = 0.999

    def initialize_state(self, delta: Tensor, threat_model: ThreatModel) -> OptimizerState:
        scale = threat_model.compute_gradient_scale(delta)
        return {"mean": torch.zeros_like(delta), "square": torch.zeros_like(scale)}

    def compute_direction(
        self, gradient: Tensor, state: OptimizerState, step_count: Tensor, threat_model: ThreatModel
    ) -> tuple[Tensor, OptimizerState]:
        mean = state["mean"].lerp(gradient, 1 - self.beta1)
        square = state["square"].lerp(threat_model.compute_gradient_scale(gradient).square(), 1 - self.beta2)
        correction = (1 - self.beta2 ** (step_count + 1)).sqrt() / (1 - self.beta1 ** (step_count + 1))
        direction = threat_model.compute_adam_direction(mean, square.sqrt().clamp_min_(1e-18))
        direction = direction * broadcast_rows(move_to_device(correction, mean.device), mean)
        return direction, {"mean": mean, "square": square}


@dataclass(frozen=True)
class APGD(Optimizer):
    """z = P(x − η·d), then x ← P(x + ¾(z − x) + ¼(x − x₋₁)) (Croce and Hein 2020).

    At checkpoints of decreasing spacing, a row halves η and restarts from its best point if its loss
    decreased in too few steps, or if its best loss has not improved.

    Attributes:
        steps: The step budget, which determines the checkpoints.
    """

    steps: int

    def initialize_state(self, delta: Tensor, threat_model: ThreatModel) -> OptimizerState:
        checkpoints, fraction = [0], 0.22
        while checkpoints[-1] <= self.steps:
            checkpoints.append(checkpoints[-1] + max(1, round(fraction * self.steps)))
            fraction = max(fraction - 0.03, 0.06)
        infinity = delta.new_full((len(delta),), torch.inf)
        return {
            **dict.fromkeys(("previous", "best", "best_gradient"), delta),
            **dict.fromkeys(("loss", "best_loss", "checkpoint_loss"), infinity),
            "step_scale": torch.ones_like(infinity),
            "decrease_count": torch.zeros_like(infinity),
            "checkpoints": move_to_device(torch.tensor(checkpoints), delta.device).expand(len(delta), -1),
        }

    def update_perturbation(self, step: StepInput, output: StepOutput) -> tuple[Tensor, OptimizerState]:
        delta, state, step_count, threat_model, project = step
        state, is_best = dict(state), output.loss < state["best_loss"]
        for key, values in (("best", delta), ("best_gradient", output.gradient), ("best_loss", output.loss)):
            state[key] = select_rows(is_best, values, state[key])
        decrease_count = state["decrease_count"] + (output.loss < state["loss"])

        checkpoints = state["checkpoints"]
        interval = (checkpoints.diff() * (checkpoints[:, 1:] == step_count[:, None])).sum(1)
        is_checkpoint = interval > 0
        is_stalled = (decrease_count <= 0.75 * interval) | (state["best_loss"] >= state["checkpoint_loss"])
        restart = is_checkpoint & is_stalled
        checkpoint_loss = torch.where(is_checkpoint, state["best_loss"], state["checkpoint_loss"])
        state |= {
            "loss": output.loss,
            "checkpoint_loss": checkpoint_loss.masked_fill(restart, torch.inf),
            "decrease_count": decrease_count.masked_fill(is_checkpoint, 0),
            "step_scale": torch.where(restart, state["step_scale"] / 2, state["step_scale"]),
        }
        delta = select_rows(restart, state["best"], delta)
        gradient = select_rows(restart, state["best_gradient"], output.gradient)

        direction = threat_model.compute_steepest_direction(gradient)
        direction = direction * broadcast_rows(state["step_scale"], gradient)
        stepped = project(_descend(delta, direction, output.step_size))
        extrapolated = select_rows(step_count > 0, 2 * delta - state["previous"], stepped)
        return project(stepped.lerp_(extrapolated, 0.25)), state | {"previous": delta}


def select_rows(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`torch.where` with one condition per row. Indexing with a mask would synchronize with the device."""
    return torch.where(broadcast_rows(condition, if_true), if_true, if_false)


def _descend(delta: Tensor, direction: Tensor, step_size: Tensor) -> Tensor:
    return torch.addcmul(delta, broadcast_rows(step_size, direction), direction, value=-1)
