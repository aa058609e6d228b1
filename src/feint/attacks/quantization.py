"""What 8-bit images imply for perturbation budgets."""

import torch
from torch import Tensor

from feint.errors import InputError
from feint.io.lazy_array import Pixels, iterate_blocks
from feint.io.pixels import LEVEL, to_float, to_uint8
from feint.threat_models import LEVEL_TOLERANCE, ThreatModel


def is_8_bit(pixels: Tensor) -> bool:
    return pixels.dtype == torch.uint8 or torch.equal(to_float(to_uint8(pixels)), to_float(pixels))


def compute_min_level_norm(threat_model: ThreatModel, ones: Tensor) -> Tensor:
    """Return the norm of a change by one level in the cheapest pixel. `ones` is one image of ones."""
    cheapest = threat_model.compute_steepest_direction(ones).abs().argmax()
    delta = (torch.arange(ones.numel(), device=ones.device) == cheapest).view(ones.shape) * LEVEL
    return threat_model.compute_norm(delta)[0]


def check_quantizable(pixels: Pixels, eps: Tensor | float, threat_model: ThreatModel) -> None:
    """Refuse a budget that allows no 8-bit perturbation, where a failure says nothing about the model."""
    if not len(pixels):
        return
    eps = torch.as_tensor(eps).expand(len(pixels))
    fix = "Pass a larger eps; or, for tensors that need not survive saving, quantize=False."
    min_norm = compute_min_level_norm(threat_model, torch.ones(1, *pixels.shape[1:]))
    if eps.min() < min_norm * (1 - LEVEL_TOLERANCE):
        raise InputError(
            f"eps={eps.min():.3g} is below {min_norm * 255:.3g}/255, the smallest 8-bit perturbation. {fix}"
        )
    if pixels.dtype.is_floating_point:
        deltas = (to_uint8(block) / 255 - block.float() for block in iterate_blocks(pixels))
        errors = torch.cat([threat_model.compute_norm(delta) for delta in deltas])
        if (errors > eps).any():
            error = errors[errors > eps].max()
            raise InputError(f"Rounding the images to 8 bits moves them by {error:.3g}, more than eps. {fix}")


def floor_to_levels(radius: Tensor) -> Tensor:
    return (radius * 255 + LEVEL_TOLERANCE).floor() / 255
