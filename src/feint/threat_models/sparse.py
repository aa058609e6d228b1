"""The L1 and L0 threat models, under which the strongest perturbations change few pixels by a lot."""

import torch
from PIL import Image
from torch import Tensor

from feint.errors import InputError
from feint.io.pixels import convert_to_tensor, to_float, to_uint8
from feint.threat_models.base import TINY, AttackDefaults, broadcast_rows
from feint.threat_models.builtin import BuiltInThreatModel, compute_difference_histogram

_THRESHOLD_BISECTION_COUNT = 10


class SparseThreatModel(BuiltInThreatModel):
    is_sparse = True

    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        flat = gradient.flatten(1)
        index = flat.abs().argmax(1, keepdim=True)
        return torch.zeros_like(flat).scatter_(1, index, flat.gather(1, index).sign()).view(gradient.shape)


class L1(SparseThreatModel):
    """The absolute changes of all channel values may sum to at most `eps`."""

    name = "l1"
    label = "L1"

    def compute_norm(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().sum(1)

    def project_perturbation(self, delta: Tensor, eps: Tensor, images: Tensor) -> Tensor:
        """Project onto the ball and [0, 1] at once (Croce and Hein 2021), by a soft threshold."""
        magnitudes = delta.abs().flatten(1)
        bounds = torch.where(delta > 0, 1 - images, images).flatten(1)
        eps = eps[:, None] * (1 - 1e-5)  # so that rounding cannot leave the result outside

        def shrink(threshold: Tensor) -> Tensor:
            return (magnitudes - threshold).clamp_min_(0).clamp_max_(bounds)

        low, high = torch.zeros_like(eps), magnitudes.amax(1, keepdim=True)
        for _ in range(_THRESHOLD_BISECTION_COUNT):
            middle = (low + high) / 2
            is_outside = shrink(middle).sum(1, keepdim=True) > eps
            low, high = middle.where(is_outside, low), high.where(is_outside, middle)
        # Between the last two thresholds the norm is nearly linear, and this mixture meets `eps` exactly.
        outer, inner = shrink(low), shrink(high)
        outer_norm, inner_norm = outer.sum(1, keepdim=True), inner.sum(1, keepdim=True)
        weight = ((eps - inner_norm) / (outer_norm - inner_norm).clamp_min(TINY)).clamp(0, 1)
        return inner.lerp_(outer, weight).view(delta.shape).copysign_(delta)

    def _sample_ball(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        values = torch.empty_like(like).normal_(generator=generator) ** 5  # mostly in a few pixels
        return values / broadcast_rows(self.compute_norm(values), values)

    def describe_eps(self, eps: float) -> str:
        return f"an L1 norm of {self.format_norm(eps)}"

    def compute_image_distance(self, first: Image.Image, second: Image.Image) -> float:
        values, counts = compute_difference_histogram(first, second)
        return float((values * counts).sum())


class L0(SparseThreatModel):
    """At most `eps` pixels may change, each in all its channels and by any amount."""

    name = "l0"
    label = "L0"
    is_discrete = True
    defaults = AttackDefaults(sparse_step_sizes=(3.0, 0.5))

    def compute_norm(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(1).flatten(1).count_nonzero(1).to(delta.dtype)

    def project_perturbation(self, delta: Tensor, eps: Tensor, images: Tensor) -> Tensor:
        """Keep the pixels whose clipped change removes the most squared error (Croce and Hein 2019)."""
        clipped = (images + delta).clamp_(0, 1).sub_(images)
        gains = (clipped * (2 * delta - clipped)).sum(1).flatten(1)
        # Reading the largest `eps` would synchronize an accelerator.
        count = int(eps.max().clamp_max(gains.shape[1])) if eps.is_cpu and len(eps) else gains.shape[1]
        is_kept = torch.arange(1, count + 1, device=eps.device) <= eps[:, None]
        mask = torch.zeros_like(gains).scatter_(1, gains.topk(count).indices, is_kept.to(gains.dtype))
        return clipped.mul_(mask.view(len(delta), 1, *delta.shape[2:]))

    def quantize_images(self, images: Tensor, delta: Tensor, eps: Tensor) -> Tensor:
        return to_float(to_uint8(images + delta))

    def _sample_ball(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return a dense sample, since scaling cannot add pixels. The projection selects among them."""
        return torch.empty_like(like).normal_(generator=generator)

    def compute_image_distance(self, first: Image.Image, second: Image.Image) -> float:
        return float((convert_to_tensor(first) != convert_to_tensor(second)).any(0).sum())

    def check_eps(self, eps: float) -> None:
        super().check_eps(eps)
        if eps != int(eps):
            raise InputError(f'Under norm="l0", eps is a number of pixels, such as 10; got eps={eps:g}.')

    def format_norm(self, value: float) -> str:
        return f"{value:,.0f}" if value % 1 == 0 else f"{value:,.1f}"

    def describe_eps(self, eps: float) -> str:
        return f"{self.format_norm(eps)} changed pixel{'' if eps == 1 else 's'}"
