"""Universal perturbations that persist between training steps (Shafahi et al. 2020; Mummadi et al. 2019)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.class_names import UNTARGETED
from feint.criteria import Misclassification
from feint.io.checkpoints import State
from feint.optimizers import select_rows
from feint.threat_models import ThreatModel
from feint.training.batch_checks import convert_to_targets
from feint.training.inner_attack import AttackedModel, take_step


@dataclass
class PerturbationPool:
    """Each perturbation takes one step per batch, on its share of the images, until it restarts.

    The pool's size follows the batch size, not the class count. Its state stays on the images' device.

    Attributes:
        images_per_perturbation: The images of each batch that share a perturbation.
        step_fraction_range: Each perturbation draws its step size, as a fraction of `eps`, log-uniformly from
            this range. A model that is trained on one step size stays vulnerable to the others.
        max_lifetime: The most steps before a restart.
        targeted_fraction: The probability that a perturbation has a target class.
        state: One row per perturbation.
    """

    images_per_perturbation: int = 3
    step_fraction_range: tuple[float, float] = (0.3, 1.0)
    max_lifetime: float = 32
    targeted_fraction: float = 0.25
    state: State = field(default_factory=dict, repr=False)

    def perturb_batch(
        self,
        model: AttackedModel,
        images: Tensor,
        labels: Tensor,
        threat_model: ThreatModel,
        eps: float,
    ) -> Tensor:
        """Take one step on `images`, and return them perturbed."""
        state = self._restart_expired_rows(images, threat_model, eps)
        rows = torch.arange(len(images), device=images.device) % len(state["delta"])

        def compute_loss(logits: Tensor, indices: slice) -> Tensor:
            draws = state["target draw"][rows[indices]]
            true_classes = convert_to_targets(labels[indices], logits.shape[1]).argmax(1)
            targets = (draws / self.targeted_fraction * logits.shape[1]).long()
            targets = targets.where((targets < logits.shape[1]) & (targets != true_classes), UNTARGETED)
            return -Misclassification.from_targets(targets, true_classes).compute_log_odds(logits)

        def project(delta: Tensor) -> Tensor:
            return threat_model.project_onto_ball(delta, delta.new_full((len(delta),), eps))

        delta = project(state["delta"])
        _, image_gradient = model.compute_input_gradient(images + delta[rows], compute_loss)
        gradient = torch.zeros_like(delta).index_add_(0, rows, image_gradient)
        step_size = eps * state["step fraction"]
        delta, momentum = take_step(
            delta, {"mean": state["mean"]}, gradient, step_size, threat_model, project
        )
        self.state = state | momentum | {"delta": delta, "lifetime": state["lifetime"] - 1}
        return (images + delta[rows]).clamp_(0, 1)

    def _restart_expired_rows(self, images: Tensor, threat_model: ThreatModel, eps: float) -> State:
        is_reusable = "delta" in self.state and self.state["delta"].shape[1:] == images.shape[1:]
        size = max(1, len(images) // self.images_per_perturbation)
        size = max(size, len(self.state["delta"])) if is_reusable else size
        delta = eps * threat_model.sample_like(images.new_empty(size, *images.shape[1:]))
        lifetime, step_draw, target_draw = torch.rand(3, size, device=images.device)
        low, high = self.step_fraction_range
        fresh = {
            "delta": delta,
            "mean": torch.zeros_like(delta),
            "lifetime": self.max_lifetime * (1 - lifetime),
            "step fraction": low * (high / low) ** step_draw,
            "target draw": target_draw,
        }
        if not is_reusable or size > len(self.state["delta"]):
            return fresh
        state = {key: values.to(images.device) for key, values in self.state.items()}
        return {key: select_rows(state["lifetime"] > 0, state[key], fresh[key]) for key in fresh}
