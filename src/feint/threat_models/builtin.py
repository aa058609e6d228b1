"""The L∞ and L2 threat models."""

import math
from abc import abstractmethod

import torch
from PIL import Image, ImageChops
from torch import Tensor

from feint.errors import InputError
from feint.io.pixels import LEVEL
from feint.threat_models.base import (
    LEVEL_TOLERANCE,
    TINY,
    AttackDefaults,
    ThreatModel,
    broadcast_rows,
    compute_l2_norm,
)

_MULTIPLIER_BISECTION_COUNT = 50


class BuiltInThreatModel(ThreatModel):
    """A norm that has a name for `norm=`."""

    label: str  # the norm's name in reports

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith(f"{__package__}.")

    @abstractmethod
    def _sample_ball(self, like: Tensor, generator: torch.Generator | None) -> Tensor: ...

    def sample_perturbation(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return self._sample_ball(torch.empty(shape), generator)

    def sample_like(self, delta: Tensor) -> Tensor:
        return self._sample_ball(delta, None) if self.is_built_in else super().sample_like(delta)


class DenseThreatModel(BuiltInThreatModel):
    """Adds exact and faster forms of the general methods, and a sound bound for certification."""

    @abstractmethod
    def project_onto_ball(self, delta: Tensor, eps: Tensor) -> Tensor: ...

    def project_perturbation(self, delta: Tensor, eps: Tensor, images: Tensor) -> Tensor:
        return self.project_onto_ball(delta.add_(images).clamp_(0, 1).sub_(images), eps)

    def compute_adam_direction(self, mean: Tensor, scale: Tensor) -> Tensor:
        return mean / scale


def compute_difference_histogram(first: Image.Image, second: Image.Image) -> tuple[Tensor, Tensor]:
    """Return the possible absolute differences of a channel value, and how often each occurs."""
    counts = torch.tensor(ImageChops.difference(first, second).histogram(), dtype=torch.float64)
    return torch.arange(256, dtype=torch.float64) / 255, counts.view(-1, 256).sum(0)


class Linf(DenseThreatModel):
    """Each pixel may change by at most `eps`."""

    name = "linf"
    label = "L∞"
    is_elementwise = True
    defaults = AttackDefaults(
        step_size=0.45,
        universal_step_size=1.5,
        universal_overshoot=1.5,
        eot_overshoot=2.0,
        audit_step_size=1.0,
        audit_leak=0.05,
        audit_initial_radius=1.0,
        texture_query_count=20,
    )

    def compute_norm(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().amax(1)

    def project_onto_ball(self, delta: Tensor, eps: Tensor) -> Tensor:
        bound = broadcast_rows(eps, delta)
        return delta.maximum(-bound).clamp_max_(bound)  # much faster than `clamp` between two tensors

    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def _sample_ball(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.empty_like(like).uniform_(generator=generator).mul_(2).sub_(1)

    def project_direction(self, direction: Tensor, radius: Tensor, radius_factor: Tensor) -> Tensor:
        return direction.div_(broadcast_rows(radius_factor.clamp_max(1), direction)).clamp_(-1, 1)

    def mask_infeasible_gradient(self, gradient: Tensor, images: Tensor, delta: Tensor) -> Tensor:
        return gradient

    def compute_gradient_scale(self, gradient: Tensor) -> Tensor:
        return gradient.abs()

    def quantize_images(self, images: Tensor, delta: Tensor, eps: Tensor) -> Tensor:
        levels, bound = images * 255, broadcast_rows(eps, delta) * 255 + LEVEL_TOLERANCE
        rounded = (levels + delta * 255).round_().clamp_((levels - bound).ceil_(), (levels + bound).floor_())
        return rounded.clamp_(0, 255) / 255

    def minimize_linear(self, coefficients: Tensor, images: Tensor, eps: float) -> Tensor:
        return (coefficients * (images - eps * coefficients.sign()).clamp(0, 1)).flatten(1).sum(1)

    def check_eps(self, eps: float) -> None:
        super().check_eps(eps)
        if eps >= 1:
            raise InputError(
                f"eps={eps:g} allows any image, since pixels are in [0, 1]. Did you mean {eps:g}/255?"
            )

    def format_norm(self, value: float) -> str:
        levels = value / LEVEL
        is_in_levels = 0 < value < 0.19 and (levels < 2 or abs(levels - round(levels)) < 1e-3)
        return f"{levels:.3g}/255" if is_in_levels else f"{value:.3g}"

    def describe_eps(self, eps: float) -> str:
        return f"±{self.format_norm(eps)} per pixel"

    def compute_image_distance(self, first: Image.Image, second: Image.Image) -> float:
        values, counts = compute_difference_histogram(first, second)
        return float(values[counts > 0].max())


class L2(DenseThreatModel):
    """The perturbation's Euclidean norm may be at most `eps`."""

    name = "l2"
    label = "L2"

    def compute_norm(self, delta: Tensor) -> Tensor:
        return compute_l2_norm(delta)

    def project_onto_ball(self, delta: Tensor, eps: Tensor) -> Tensor:
        # Slightly inside the ball, so that rounding cannot leave the result outside.
        factor = (eps * (1 - 1e-6) / self.compute_norm(delta).clamp_min(TINY)).clamp_max(1)
        return delta * broadcast_rows(factor, delta)

    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        return gradient / self.compute_gradient_scale(gradient).clamp_min(TINY)

    def _sample_ball(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        direction = self.compute_steepest_direction(torch.empty_like(like).normal_(generator=generator))
        radius = like.new_empty(len(like)).uniform_(generator=generator) ** (1 / math.prod(like.shape[1:]))
        return direction * broadcast_rows(radius, direction)

    def project_direction(self, direction: Tensor, radius: Tensor, radius_factor: Tensor) -> Tensor:
        return direction.div_(broadcast_rows(direction.flatten(1).norm(dim=1).clamp_min(1e-15), direction))

    def quantize_images(self, images: Tensor, delta: Tensor, eps: Tensor) -> Tensor:
        levels, change = images * 255, delta * 255
        return self._round_scaled(levels, change, self._compute_max_level_norm(levels, change, eps)) / 255

    def minimize_linear(self, coefficients: Tensor, images: Tensor, eps: float) -> Tensor:
        # The Lagrangian is separable per pixel. Every multiplier gives a bound, and the optimal one is exact.
        max_multiplier = self.compute_norm(coefficients).clamp_min(1e-200) / eps
        low, high = torch.full_like(max_multiplier, -30), torch.zeros_like(max_multiplier)
        for _ in range(_MULTIPLIER_BISECTION_COUNT):
            middle = (low + high) / 2
            lagrange_multiplier = max_multiplier * middle.exp()
            delta = (images - coefficients / broadcast_rows(lagrange_multiplier, images)).clamp(0, 1) - images
            excess = delta.square().flatten(1).sum(1) - eps**2
            low, high = torch.where(excess > 0, middle, low), torch.where(excess > 0, high, middle)
        return (coefficients * (images + delta)).flatten(1).sum(1) + lagrange_multiplier * excess / 2

    def describe_eps(self, eps: float) -> str:
        return f"an L2 norm of {self.format_norm(eps)}"

    def compute_image_distance(self, first: Image.Image, second: Image.Image) -> float:
        values, counts = compute_difference_histogram(first, second)
        return float((values.square() * counts).sum().sqrt())
