"""A walk along the decision boundary toward the original image."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.attacks.blackbox.oracle import Oracle
from feint.attacks.blackbox.surrogate_prior import SurrogatePrior
from feint.threat_models import TINY, broadcast_rows, compute_l2_norm


@dataclass(frozen=True)
class BoundaryWalk:
    """As in CGBA (Reza et al. 2023), smooth probes estimate the boundary's normal, and the point rotates
    toward it. Here each response also corrects the radius, so no queries go to finding the boundary again.

    A pair has one value for untargeted attacks, and one for targeted attacks, whose region is far narrower.
    """

    bisection_count: int = 6
    rotations: tuple[float, float] = (0.7, 0.2)  # divided by √(step + step_offset)
    step_offset: int = 50
    radius_rates: tuple[float, float] = (0.3, 0.7)  # the radius's relative change, over the rotation
    probe_lengths: tuple[float, float] = (0.25, 0.06)  # relative to the radius
    restart_interval: int = 20  # steps between checks of a targeted walk
    restart_ratio: float = 1.1  # of its radius to its best distance, above which it returns to its best image
    annealing_step_count: int = 30  # the last steps, over which the probe length falls to 0
    probe_resolution: float = 3.0  # cells per side, over the square root of the image's side
    reweighting_fraction: float = 0.3  # of the probes, which only move the perturbation between regions
    reweighting_cell_count: int = 6
    surrogate_fraction: float = 0.15  # of the probes, which follow a surrogate's gradient

    def reduce_distances(
        self, oracle: Oracle, indices: Tensor, generator: torch.Generator, prior: SurrogatePrior | None
    ) -> None:
        """Reduce the distance of each index's best image."""
        threat_model, originals = oracle.problem.threat_model, oracle.problem.get_images(indices)
        delta = oracle.get_best_images(indices) - originals
        radius = self._bisect_scale(oracle, indices, originals, delta) * threat_model.compute_norm(delta)
        direction = threat_model.rescale_perturbation(delta, torch.ones(len(indices)))
        max_radius = threat_model.compute_norm(ones := torch.ones_like(delta[:1]))
        unit_length = float(compute_l2_norm(ones) / max_radius)  # of a uniform perturbation of norm 1
        mean_margin, damping, weights = torch.zeros(len(indices)), torch.ones(len(indices)), torch.empty(0)
        rates = torch.tensor([self.rotations, self.radius_rates, self.probe_lengths])

        for step in range(oracle.search_budget):
            if len(active := oracle.get_active_rows(indices)) < len(indices):
                state = indices, originals, direction, radius, mean_margin, damping
                indices, originals, direction, radius, mean_margin, damping = (part[active] for part in state)
            if not len(indices):
                return
            is_targeted = oracle.problem.criterion.targeted[indices]
            if step % self.restart_interval == 0:
                for row in is_targeted.nonzero()[:, 0].tolist():
                    best = oracle.best_images[int(indices[row])] - originals[row]
                    if radius[row] > self.restart_ratio * (norm := threat_model.compute_norm(best[None])[0]):
                        direction[row], radius[row] = best / norm, norm
                        damping[row] = max(0.25, 0.7 * float(damping[row]))
            rotation, radius_rate, probe_length = rates[:, is_targeted.long()]
            images = torch.addcmul(originals, broadcast_rows(radius, direction), direction)
            choice = float(torch.rand((), generator=generator))
            if prior and choice < self.surrogate_fraction:
                gradient = prior.compute_gradient(indices, images.clamp(0, 1))
                probe = threat_model.compute_steepest_direction(gradient)
            elif choice > 1 - self.reweighting_fraction:
                probe = self._sample_reweighting_probe(direction, generator)
            else:  # smooth noise, strongest where the perturbation is, since the model is sensitive there
                if step % 20 == 0 or len(weights) != len(indices):
                    weights = self._compute_probe_weights(direction)
                noise = torch.randn(*direction.shape[:2], *weights.shape[2:], generator=generator)
                probe = _upsample(noise * weights, direction.shape[2:])
            probe_scale = unit_length / _compute_length(probe)
            remaining_counts = oracle.search_budget - oracle.query_counts[indices]
            annealing = (remaining_counts / self.annealing_step_count).clamp_max(1)
            offset = probe_length * damping * annealing * radius * probe_scale
            margin = oracle.query_model(indices, images.addcmul_(broadcast_rows(offset, probe), probe))

            mean_margin = mean_margin.lerp(margin.abs().clamp_max(1e6), max(0.1, 1 / (step + 1)))
            rotation = rotation * damping / math.sqrt(step + self.step_offset)
            step_size = rotation * (margin / mean_margin).clamp(-2, 2) * probe_scale * (annealing > 1 / 3)
            direction.addcmul_(broadcast_rows(step_size, probe), probe)
            radius_factor = 1 - radius_rate * rotation * margin.sign()
            radius = (radius * radius_factor).clamp_max(max_radius)
            direction = threat_model.project_direction(direction, radius, radius_factor)

    def _bisect_scale(self, oracle: Oracle, indices: Tensor, originals: Tensor, delta: Tensor) -> Tensor:
        """Return the smallest fraction of `delta` that is found to fool the model."""
        scale = torch.ones(len(indices))
        for depth in range(1, self.bisection_count + 1):
            if len(active := oracle.get_active_rows(indices)):
                trial = scale[active] - 0.5**depth
                images = originals[active].addcmul_(broadcast_rows(trial, delta), delta[active])
                is_fooled = oracle.query_model(indices[active], images) > 0
                scale[active[is_fooled]] = trial[is_fooled]
        return scale

    def _compute_probe_weights(self, direction: Tensor) -> Tensor:
        def count_cells(resolution: float) -> list[int]:
            return [min(side, round(resolution * math.sqrt(side))) for side in direction.shape[2:]]

        height, width = count_cells(1)
        energy = F.adaptive_avg_pool2d(direction.square().mean(1, keepdim=True), (height, width))
        return _upsample(energy, count_cells(self.probe_resolution)).sqrt().add_(TINY)

    def _sample_reweighting_probe(self, direction: Tensor, generator: torch.Generator) -> Tensor:
        """Return `direction` times a smooth random mask, without the component along `direction`."""
        side = round(self.reweighting_cell_count * 2 ** (2 * float(torch.rand((), generator=generator)) - 1))
        mask = torch.randn(len(direction), 1, side, side, generator=generator)
        probe = direction * _upsample(mask, direction.shape[2:])
        overlap = torch.linalg.vecdot(probe.flatten(1), direction.flatten(1))
        overlap /= _compute_length(direction).square()
        return probe.addcmul_(broadcast_rows(overlap, probe), direction, value=-1)


def _compute_length(values: Tensor) -> Tensor:
    length: Tensor = values.flatten(1).norm(dim=1)  # faster than `compute_l2_norm`
    return length.clamp_min(1e-15)


def _upsample(values: Tensor, size: Sequence[int]) -> Tensor:
    """Resize bilinearly. Two matrix products take a fraction of `interpolate`'s time."""
    vertical, horizontal = map(_get_resize_matrix, values.shape[2:], size)
    return vertical.T @ values @ horizontal


@functools.lru_cache(64)
def _get_resize_matrix(input_size: int, output_size: int) -> Tensor:
    return F.interpolate(torch.eye(input_size)[None], output_size, mode="linear")[0]
