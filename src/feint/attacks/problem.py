"""`AttackProblem`: everything that an attack on a batch of images is given."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.attacks.ensemble import Ensemble
from feint.attacks.parameterization import Examples, Parameterization
from feint.criteria import Criterion, move_criterion
from feint.execution.evaluator import Evaluator
from feint.io.pixels import to_float, to_uint8
from feint.losses import LossFunction
from feint.threat_models import ThreatModel, broadcast_rows


@dataclass(frozen=True, eq=False)
class AttackProblem:
    """A batch of images to attack. `problem[indices]` is the problem for some of them.

    All tensors are on the model's device.

    Attributes:
        images: The unperturbed `[N, C, H, W]` images in [0, 1]. For image files that the model resizes, these
            are reduced copies that are padded to one shape; the methods account for that.
        labels: The `[N]` true classes, or the model's predictions if there are none.
        criterion: Defines success, including any targets.
        threat_model: The norm.
        eps: The `[N]` perturbation budgets, which are infinite in a minimum-norm search.
        mask: None, or a boolean tensor of the shape of `images` that is True where pixels may change.
        generator: The CPU generator for all random draws.
        evaluator: Runs the model.
        parameterization: Maps images to the returned examples and to the model's inputs.
        indices: The `[N]` indices of the images in `parameterization` and in the tracker.
        norm_ratios: Per image, the examples' budget divided by `eps`.
        quantize: Whether the examples must be 8-bit images.
        ensemble: For a transfer attack, the models that must all be fooled.
        requires_gradients: Whether `compute_input_gradient` raises for a model without gradients.
    """

    images: Tensor
    labels: Tensor
    criterion: Criterion
    threat_model: ThreatModel
    eps: Tensor
    mask: Tensor | None
    generator: torch.Generator
    evaluator: Evaluator
    parameterization: Parameterization
    indices: Tensor
    norm_ratios: Tensor
    quantize: bool = False
    ensemble: Ensemble | None = None
    requires_gradients: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Tensor | slice) -> "AttackProblem":
        names = ["images", "labels", "criterion", "eps", "indices", "norm_ratios"]
        names += [] if self.mask is None else ["mask"]
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def clone(self) -> "AttackProblem":
        """Return a copy that a user's attack can modify without affecting the verification."""
        return self[torch.arange(len(self), device=self.indices.device)]

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the model's outputs without a gradient, from the fastest backend.

        Args:
            images: One perturbed version of each of `self.images`.
        """
        inputs = self.parameterization.render_inputs(images.detach(), self.indices)
        return self.evaluator.estimate_logits(inputs)

    def compute_input_gradient(
        self, images: Tensor, loss: LossFunction | None = None
    ) -> tuple[Tensor, Tensor]:
        """Differentiate a loss with respect to the images.

        Args:
            images: One perturbed version of each of `self.images`.
            loss: Maps `(outputs, labels)` to `[N]` values. It is called on parts of the batch. By default it
                is the criterion's margin, which an attack maximizes.

        Returns:
            The model's outputs, and the gradient, which is zero outside `mask`.
        """

        def compute_loss(outputs: Tensor, rows: slice) -> Tensor:
            return loss(outputs, self.labels[rows]) if loss else self.criterion[rows].compute_margin(outputs)

        if self.requires_gradients:
            self.evaluator.require_gradients()
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            inputs = self.parameterization.render_inputs(images, self.indices)
            outputs, input_gradient = self.evaluator.compute_input_gradient(inputs.detach(), compute_loss)
            return outputs, self.apply_mask(torch.autograd.grad(inputs, images, input_gradient)[0])

    def project_perturbation(self, delta: Tensor) -> Tensor:
        """Return perturbations near `delta` that are within `eps` and `mask` and keep the images in [0, 1].

        Args:
            delta: One perturbation per image. It may be modified.
        """
        threat_model = self.threat_model
        delta = threat_model.project_perturbation(self.apply_mask(delta), self.eps, self.images)
        delta = self.apply_mask(delta)
        if threat_model.is_built_in:
            return delta
        # A user's projection may exceed eps by rounding. A larger excess fails the verification.
        factor = (self.eps / threat_model.compute_norm(delta)).clamp_max(1)
        return delta * broadcast_rows(factor.where(factor > 0.999, 1), delta)

    def compute_distances(self, examples: Examples) -> Tensor:
        """Return each finished example's distance from its original, at the example's own size."""
        return self.parameterization.compute_distances(examples, self.indices, self.threat_model).to(self.eps)

    def apply_mask(self, delta: Tensor) -> Tensor:
        """Return `delta` with zeros where pixels may not change."""
        return delta if self.mask is None else delta * self.mask

    def apply_perturbation(self, delta: Tensor) -> Tensor:
        """Return the perturbed images for a projected `delta`, rounded to 8 bits within `eps` if required."""
        if not self.quantize:
            perturbed = (self.images + delta).clamp_(0, 1)
            return self.threat_model.round_into_ball(perturbed, self.images, self.eps)
        if self.mask is None:
            return self.threat_model.quantize_images(self.images, delta, self.eps)
        images = self.images.where(self.mask, to_float(to_uint8(self.images)))  # their rounding is undone
        return self.threat_model.quantize_images(images, delta, self.eps).where(self.mask, self.images)


def create_problem(
    evaluator: Evaluator,
    parameterization: Parameterization,
    labels: Tensor,
    criterion: Criterion,
    threat_model: ThreatModel,
    eps: Tensor | float,
    generator: torch.Generator,
    *,
    quantize: bool = False,
    ensemble: Ensemble | None = None,
) -> AttackProblem:
    """Return the problem for all images of `parameterization`. `eps` bounds the examples' distances."""
    device, mask = evaluator.device, parameterization.get_image_mask()
    norm_ratios = parameterization.compute_norm_ratios(threat_model).to(device)
    return AttackProblem(
        images=parameterization.get_images().to(device),
        labels=labels.to(device),
        criterion=move_criterion(criterion, device),
        threat_model=threat_model,
        eps=(eps.to(device) if isinstance(eps, Tensor) else eps) / norm_ratios,
        mask=None if mask is None else mask.to(device),
        generator=generator,
        evaluator=evaluator,
        parameterization=parameterization,
        indices=torch.arange(len(parameterization), device=device),
        norm_ratios=norm_ratios,
        quantize=quantize,
        ensemble=ensemble,
    )
