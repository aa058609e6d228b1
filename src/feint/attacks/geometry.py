"""What attacks need for a norm that they were not designed for, from `ThreatModel`'s abstract methods."""

import torch
from torch import Tensor

from feint.threat_models import Linf, ThreatModel, broadcast_rows

MAX_GREEDY_ROUNDS = 1000
LONG_STEP = 1e6
UNUSED_EPS_TOLERANCE = 1e-4  # relative


def has_standard_geometry(threat_model: ThreatModel, images: Tensor) -> bool:
    """Return whether the norm is elementwise or Euclidean, as projected steepest descent requires.

    Under L1, for example, a steepest step changes one pixel, and the clip to [0, 1] discards most of it.
    """
    if threat_model.is_elementwise:
        return True
    gradient = torch.randn(1, *images.shape[1:], generator=torch.Generator().manual_seed(0)).to(images)
    direction = threat_model.compute_steepest_direction(gradient.clone())
    return torch.allclose(direction, gradient / gradient.norm(), rtol=1e-3)


def maximize_inner_product(
    threat_model: ThreatModel, gradient: Tensor, images: Tensor, eps: Tensor
) -> Tensor:
    """Return the perturbations within `eps` and [0, 1] that have the largest inner product with `gradient`.

    Each round spends the unused budget on a steepest step in the pixels that are not yet at 0 or 1, which the
    triangle inequality keeps within `eps`. This is exact for L0, L1, L2 and L∞.
    """
    if threat_model.is_discrete:  # the projection of a long step selects the pixels with the largest gain
        return threat_model.project_perturbation(
            LONG_STEP * Linf().rescale_perturbation(gradient, torch.ones_like(eps)), eps, images
        )
    delta, lower, upper = torch.zeros_like(gradient), -images, 1 - images
    for _ in range(MAX_GREEDY_ROUNDS):
        unused = eps - threat_model.compute_norm(delta)
        unused *= unused > UNUSED_EPS_TOLERANCE * eps
        free_gradient = gradient * torch.where(gradient > 0, delta < upper, delta > lower)
        direction = threat_model.compute_steepest_direction(free_gradient).nan_to_num(0)
        previous, delta = delta, (delta + broadcast_rows(unused, delta) * direction).clamp_(lower, upper)
        if torch.equal(delta, previous):
            break
    return delta
