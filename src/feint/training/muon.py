"""Muon (Jordan et al. 2024): momentum SGD whose update of each weight matrix is orthogonalized.

`torch.optim.Muon` takes no convolutions, and computes in bf16, which most CPUs emulate.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.devices import disable_tf32
from feint.threat_models import TINY

# Jordan's quintic Newton-Schulz iteration, which maps singular values in [0.002, 1] to about [0.7, 1.2].
COEFFICIENTS, ITERATION_COUNT = (3.4445, -4.775, 2.0315), 5
BLOCK_SIZE = 64  # rows that are orthogonalized together; the cost per weight is proportional to it
ADAM_UPDATE_RMS = 0.2  # updates are scaled to it, so that `lr` means what it does for Adam (Liu et al. 2025)


class Muon(torch.optim.Optimizer):
    """For weights with two or more dimensions. `weight_decay` is decoupled, as in AdamW."""

    def __init__(
        self, weights: Iterable[Tensor], lr: float, weight_decay: float = 0.0, momentum: float = 0.9
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            for weight in weights:
                if "mean" not in self.state[weight]:
                    self.state[weight]["mean"] = torch.zeros_like(weight)
            gradients, means = [w.grad for w in weights], [self.state[w]["mean"] for w in weights]
            torch._foreach_lerp_(means, gradients, 1 - group["momentum"])
            updates = orthogonalize(torch._foreach_lerp(gradients, means, group["momentum"]))  # Nesterov
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(weights, updates, alpha=-group["lr"] * ADAM_UPDATE_RMS)


def orthogonalize(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Equalize the singular values within each block of rows, with a root mean square entry of about 1.

    The iteration runs on the blocks' Gram matrices, which have one size, so all tensors share its kernels.
    """
    matrices = [_view_as_wide_matrix(tensor) for tensor in tensors]
    blocks = [
        F.pad(matrix, (0, 0, 0, -len(matrix) % BLOCK_SIZE)).unflatten(0, (-1, BLOCK_SIZE))
        for matrix in matrices
    ]
    with disable_tf32(tensors[0].device):  # its rounding makes eigenvalues negative, and those diverge
        factors = _compute_inverse_roots(torch.cat([block @ block.mT for block in blocks]))
        outputs = [torch.empty_like(tensor) for tensor in tensors]
        for output, block, factor in zip(outputs, blocks, factors.split(list(map(len, blocks))), strict=True):
            matrix = _view_as_wide_matrix(output)
            torch.mul((factor @ block).flatten(0, 1)[: len(matrix)], math.sqrt(block.shape[2]), out=matrix)
    return outputs


def _compute_inverse_roots(gram: Tensor) -> Tensor:
    """Return the matrices F for which F·X is the iteration's result, given X·Xᵀ."""
    trace = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp_min(TINY)
    identity = torch.eye(BLOCK_SIZE, dtype=gram.dtype, device=gram.device)
    gram, factor, (linear, cubic, quintic) = gram / trace, identity * trace.rsqrt(), COEFFICIENTS
    for index in range(ITERATION_COUNT):
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic).add_(identity, alpha=linear)
        factor = polynomial @ factor
        if index < ITERATION_COUNT - 1:
            gram = polynomial @ gram @ polynomial
    return factor


def _view_as_wide_matrix(tensor: Tensor) -> Tensor:
    """The order of the columns does not affect the result, so any dense memory format gives a view."""
    order = sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True)
    matrix = tensor.permute(0, *order).view(len(tensor), -1)
    return matrix if len(matrix) <= matrix.shape[1] else matrix.T
