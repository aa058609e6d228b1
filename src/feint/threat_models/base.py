"""The `ThreatModel` base class. Perturbations have one sample per row, and `eps` has one value per row."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from feint.devices import move_to_device
from feint.errors import InputError, check_positive, wrap_input_errors
from feint.io.pixels import convert_to_tensor

TINY = 1e-30
LEVEL_TOLERANCE = 1e-4  # in 8-bit levels: 5/255 × 255 is not exactly 5 in floating point
_BISECTION_COUNT = 10
_MAX_QUANTIZATION_SCALE = 4


def broadcast_rows(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value per row so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def compute_l2_norm(values: Tensor) -> Tensor:
    """Return the Euclidean norm of each row."""
    return values.flatten(1).square().sum(1).sqrt()  # `Tensor.norm` sums less exactly on large images


@dataclass(frozen=True)
class AttackDefaults:
    """The hyperparameters that depend on the norm. Sizes are multiples of `eps`.

    Attributes:
        step_size: The first step of a per-image attack.
        universal_step_size: The first step of each round of a universal perturbation.
        universal_overshoot: The radius within which a universal perturbation for photos is optimized.
        eot_overshoot: The radius within which a perturbation is optimized under transformations.
        audit_step_size: The first step of the audit's gradient attacks.
        audit_leak: The slope of the first activation's flat regions in the audit's surrogate gradient.
        audit_initial_radius: The radius at which the audit's surrogate attack starts, before it shrinks.
        texture_query_count: Queries of whole-image textures before a decision-based search.
        sparse_step_sizes: Under L1 and L0, the first and last step of the steepest pixel, in pixel units.
    """

    step_size: float = 0.7
    universal_step_size: float = 1.0
    universal_overshoot: float = 1.0
    eot_overshoot: float = 1.0
    audit_step_size: float = 4.0
    audit_leak: float = 0.15
    audit_initial_radius: float = 3.0
    texture_query_count: int = 6
    sparse_step_sizes: tuple[float, float] = (1.0, 0.05)


class ThreatModel(ABC):
    """The perturbations that an attacker may apply. A subclass implements the four abstract methods.

    Attributes:
        defaults: The attacks' hyperparameters for this norm.
        is_elementwise: Whether the ball is exactly [-eps, eps] for every pixel. A weighted L∞ ball is not.
    """

    defaults = AttackDefaults()
    is_elementwise = False
    is_sparse = False  # the built-in L1 and L0, whose projections are exact for arbitrarily long steps
    is_discrete = False  # the built-in L0, which is not a norm: it does not scale

    @property
    def name(self) -> str:
        """The name in settings and reports."""
        return type(self).__name__

    @property
    def is_built_in(self) -> bool:
        """Whether this is one of feint's own classes. A subclass of one is not: it may redefine the ball."""
        return False

    @abstractmethod
    def compute_norm(self, delta: Tensor) -> Tensor:
        """Return the `[N]` norms of the `[N, C, H, W]` perturbations `delta`."""

    @abstractmethod
    def project_perturbation(self, delta: Tensor, eps: Tensor, images: Tensor) -> Tensor:
        """Return perturbations near `delta` whose norms are at most `eps`, and that keep `images` in [0, 1].

        It may modify `delta`.
        """

    @abstractmethod
    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        """Return the perturbations of norm 1 that have the largest inner product with `gradient`."""

    @abstractmethod
    def sample_perturbation(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Return random CPU perturbations of norm at most 1."""

    def sample_like(self, delta: Tensor) -> Tensor:
        """As `sample_perturbation`, with the shape and device of `delta`, from a global generator."""
        sample = self.sample_perturbation(tuple(delta.shape), torch.default_generator)
        return move_to_device(sample, delta.device).to(delta.dtype)

    def is_box_shaped(self, images: Tensor) -> bool:
        """Whether each pixel of `images` has a bound of its own, as in a weighted L∞ norm."""
        ones = torch.ones_like(images[:1])
        corner = self.compute_steepest_direction(ones)
        # Only in a box is the best value of a pixel independent of the gradient's magnitudes.
        return torch.allclose(corner, self.compute_steepest_direction(ones.flatten().cumsum(0).view_as(ones)))

    def project_onto_ball(self, delta: Tensor, eps: Tensor) -> Tensor:
        """Project perturbations that belong to no particular image."""
        # Against these images, the pixel range restricts `delta` to [-1, 1] and no further.
        return self.project_perturbation(delta.clone(), eps, (delta < 0).to(delta))

    def round_into_ball(self, perturbed: Tensor, images: Tensor, eps: Tensor) -> Tensor:
        """Move the `perturbed` images that exceed `eps` by one floating-point step toward `images`."""
        if self.is_built_in:  # the verification's tolerance covers their rounding
            return perturbed
        # A norm that divides by small weights magnifies the rounding error of `images + delta`.
        is_outside = broadcast_rows(self.compute_norm(perturbed - images) > eps, images)
        return torch.where(is_outside, perturbed.nextafter(images), perturbed)

    def rescale_perturbation(self, delta: Tensor, eps: Tensor) -> Tensor:
        """Scale each perturbation to a norm of `eps`."""
        return delta * broadcast_rows(eps / self.compute_norm(delta).clamp_min(TINY), delta)

    def project_direction(self, direction: Tensor, radius: Tensor, radius_factor: Tensor) -> Tensor:
        """Return `direction` to a norm of about 1, after its radius was multiplied by `radius_factor`."""
        delta = self.project_onto_ball(direction * broadcast_rows(radius / radius_factor, direction), radius)
        return self.rescale_perturbation(delta, torch.ones_like(radius))

    def mask_infeasible_gradient(self, gradient: Tensor, images: Tensor, delta: Tensor) -> Tensor:
        """Zero the components of a descent step that leave [0, 1], which would waste its length."""
        pixels = images + delta
        return gradient * torch.where(gradient > 0, pixels > 0, pixels < 1)

    def compute_gradient_scale(self, gradient: Tensor) -> Tensor:
        """Return the magnitude whose mean square Adam tracks. It broadcasts against `gradient`."""
        return broadcast_rows(compute_l2_norm(gradient), gradient)

    def compute_adam_direction(self, mean: Tensor, scale: Tensor) -> Tensor:
        """Return a direction of norm about 1 from Adam's running `mean` and root mean square `scale`."""
        # For a sparse norm such as L1, the steepest direction alone is one pixel, which soon saturates.
        dense = self.rescale_perturbation(mean, mean.new_ones(len(mean)))
        return (self.compute_steepest_direction(mean) + dense) / 2

    def quantize_images(self, images: Tensor, delta: Tensor, eps: Tensor) -> Tensor:
        """Return 8-bit images near `images + delta`, each within `eps` of its original."""
        levels, change = images * 255, delta * 255
        nearest, sign = levels.round(), change.sign()
        level_count = (levels + change - nearest) * sign

        def round_with_offset(offset: Tensor) -> Tensor:
            magnitude = (level_count + offset + LEVEL_TOLERANCE).floor().clamp_min(0)
            return (nearest + sign * magnitude).clamp(0, 255)

        # The tolerances keep a perturbation that is already quantized, despite floating-point error.
        max_norm = self._compute_max_level_norm(levels, change * (1 + 1e-4), eps * (1 + 1e-6))
        # A common offset on the rounding threshold lets every pixel of a weighted norm reach its own bound.
        rounded = self._round_within_norm(round_with_offset, 1, levels, max_norm)
        if not (is_within := self._compute_level_norm(rounded - levels) <= max_norm).all():
            scaled = self._round_scaled(levels, change, max_norm)
            rounded = rounded.where(broadcast_rows(is_within, delta), scaled)
        return rounded / 255

    def minimize_linear(self, coefficients: Tensor, images: Tensor, eps: float) -> Tensor:
        """Return per row a lower bound on `coefficients · x` for x in [0, 1] within `eps` of `images`."""
        return coefficients.clamp_max(0).flatten(1).sum(1)  # from the pixel range alone

    def compute_image_distance(self, first: Image.Image, second: Image.Image) -> float:
        """Return the norm of the difference of two 8-bit images."""
        delta = (convert_to_tensor(first).float() - convert_to_tensor(second))[None] / 255
        failure = f"{type(self).__name__}.compute_norm failed on an image of shape {list(delta.shape)}"
        with wrap_input_errors(failure, "Pass images at the model's input size, from load_images."):
            return float(self.compute_norm(delta))

    def check_eps(self, eps: float) -> None:
        """Raise `InputError` unless `eps` is a usable perturbation budget."""
        if eps is None:
            raise InputError("eps is required; got eps=None. Pass eps (8/255 for photos, 0.3 for digits).")
        check_positive(eps=eps)

    def format_norm(self, value: float) -> str:
        """Return a norm or budget as text for tables."""
        return f"{value:.3g}"

    def describe_eps(self, eps: float) -> str:
        """Return the perturbation budget as a phrase for findings."""
        return f"{self.name} norm {self.format_norm(eps)}"

    def _compute_level_norm(self, level_delta: Tensor) -> Tensor:
        return self.compute_norm(level_delta / 256) * 256  # a power of two scales exactly

    def _compute_max_level_norm(self, levels: Tensor, change: Tensor, eps: Tensor) -> Tensor:
        own_norm = self._compute_level_norm(change) + self._compute_level_norm(levels.round() - levels)
        return torch.minimum(eps * 255, own_norm)

    def _round_scaled(self, levels: Tensor, change: Tensor, max_norm: Tensor) -> Tensor:
        """Rounding erases a faint perturbation, so scale it up as far as the rounded norm allows."""

        def round_with_scale(scale: Tensor) -> Tensor:
            return torch.addcmul(levels, scale, change).round_().clamp_(0, 255)

        return self._round_within_norm(round_with_scale, _MAX_QUANTIZATION_SCALE, levels, max_norm)

    def _round_within_norm(
        self, round_levels: Callable[[Tensor], Tensor], upper: float, levels: Tensor, max_norm: Tensor
    ) -> Tensor:
        """Bisect [0, upper) for the largest argument of `round_levels` that stays within `max_norm`."""
        value = torch.zeros_like(max_norm)
        for index in range(1, _BISECTION_COUNT + 1):
            trial = value + upper / 2**index
            norm = self._compute_level_norm(round_levels(broadcast_rows(trial, levels)) - levels)
            value = torch.where(norm <= max_norm, trial, value)
        return round_levels(broadcast_rows(value, levels))
