"""A decision-based search for the sign pattern that changes the prediction at the smallest radius."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.blackbox.oracle import Oracle
from feint.attacks.blackbox.proposals import TextureProposals
from feint.io.pixels import LEVEL
from feint.threat_models import broadcast_rows


@dataclass(frozen=True)
class RaySearch:
    """As in RayS (Chen and Gu 2020), one block of signs changes at a time. As in ADBA (Wang et al. 2025), one
    query just inside the best radius decides whether the new pattern is better.
    """

    initial_radius: float = 0.24  # per pixel
    growth_factor: float = 1.4  # of the radius, until the first success
    full_texture_step_count: int = 24  # after these steps, the search skips images without a success
    min_reduction: float = 0.02  # the fraction by which a query is inside the best radius
    max_reduction: float = 0.5

    def search_images(
        self,
        oracle: Oracle,
        indices: Tensor,
        step_count: int,
        generator: torch.Generator,
        start: Tensor | None,
    ) -> None:
        """Search from the signs of `start`, or else from random textures."""
        originals, weights = oracle.problem.get_images(indices), oracle.problem.box_weights
        textures = TextureProposals(originals, 1.0, generator)
        if oracle.problem.quantize:  # dithering lets the radius fall by less than a level
            originals += 0.98 * LEVEL * (torch.rand(originals.shape[1:], generator=generator) - 0.5)
        direction = torch.zeros_like(originals) if start is None else start.sign()
        radius = torch.full((len(indices),), self.initial_radius)
        reduction = torch.full_like(radius, self.max_reduction)
        has_success = torch.zeros(len(indices), dtype=torch.bool)
        keeps_direction = torch.full_like(has_success, start is not None)

        for step in range(step_count):
            active, is_initial = oracle.get_active_rows(indices), step < self.full_texture_step_count
            if not len(active := active if is_initial else active[has_success[active]]):
                return
            trial = direction[active]
            if len(rows := (~keeps_direction[active]).nonzero()[:, 0]):
                side = max(originals.shape[2:]) if is_initial else textures.get_side(step, step_count)
                trial[rows] = textures.sample_next(trial[rows], side)
            trial_radius = radius[active] * (1 - reduction[active])
            ray = trial if weights is None else trial * weights
            images = originals[active].addcmul_(broadcast_rows(trial_radius, ray), ray)
            is_fooled = oracle.query_model(indices[active], images) > 0

            rows = active[is_fooled]
            direction[rows], radius[rows] = trial[is_fooled], trial_radius[is_fooled]
            reduction[rows] = (2 * reduction[rows]).clamp_max(self.max_reduction)
            has_success[rows] = keeps_direction[rows] = True
            rows = active[~is_fooled]
            grown = (self.growth_factor * radius[rows]).clamp_max(2)
            radius[rows] = radius[rows].where(has_success[rows], grown)
            halved = (reduction[rows] / 2).clamp_min(self.min_reduction)
            reduction[rows] = halved.where(has_success[rows], self.max_reduction)
            keeps_direction[rows] &= reduction[rows] > self.min_reduction
            keeps_direction[rows] &= has_success[rows] | (radius[rows] < 1)
