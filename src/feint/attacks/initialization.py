"""The `init` argument: initial perturbations."""

from typing import Any

import torch
from torch import Tensor

from feint.errors import InputError, check_choice, wrap_input_errors
from feint.io.pixels import as_tensor
from feint.threat_models import ThreatModel

Initialization = str | Tensor


def parse_init(init: Any, shape: tuple[int, ...]) -> Initialization:
    """Validate "random", "zero", or perturbations that broadcast to `shape`."""
    if isinstance(init, str):
        check_choice("init", init, ("random", "zero"))
        return init
    with wrap_input_errors(f"init does not fit perturbations of shape {list(shape)}"):
        delta = as_tensor(init).float().cpu().expand(shape)
    if not delta.isfinite().all():
        raise InputError("init has NaN or infinite values.")
    return delta


def initialize_perturbation(
    init: Initialization,
    indices: Tensor,
    shape: tuple[int, ...],
    radius: Tensor | float,
    threat_model: ThreatModel,
    generator: torch.Generator,
) -> Tensor:
    """Return the initial perturbations of the rows `indices`, on their device."""
    if isinstance(init, Tensor):
        return init[indices.cpu()].reshape(shape).to(indices.device)
    if init == "zero":
        return torch.zeros(shape, device=indices.device)
    if indices.is_cpu:
        return radius * threat_model.sample_perturbation(shape, generator)
    return radius * threat_model.sample_like(torch.empty(shape, device=indices.device))
