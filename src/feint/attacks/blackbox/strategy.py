"""The choice and order of the searches for each image."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from feint.attacks.blackbox.boundary import BoundaryWalk
from feint.attacks.blackbox.oracle import Oracle
from feint.attacks.blackbox.proposals import TextureProposals, TileProposals
from feint.attacks.blackbox.rays import RaySearch
from feint.attacks.blackbox.surrogate_prior import SurrogatePrior
from feint.attacks.square import create_proposals, run_square_attack
from feint.data.dataset import Data
from feint.io.pixels import to_float
from feint.models.preprocessing import is_photo_sized
from feint.threat_models import Linf


class StartingImages(NamedTuple):
    """Where a decision-based attack finds an image that already meets a criterion."""

    given: Tensor | None  # per image of the shard
    data: Data  # all images of the job
    predictions: Tensor  # for `data`


@dataclass
class Strategy:
    oracle: Oracle
    generator: torch.Generator
    starts: StartingImages
    prior: SurrogatePrior | None
    transfer_step_counts: tuple[int, ...] = (6, 6, 8, 10, 10, 20, 20, 20)  # on the surrogate, per query
    initial_ray_step_count: int = 36  # before a boundary walk
    indices_without_start: set[int] = field(default_factory=set)

    def search_images(self, indices: Tensor) -> None:
        oracle, problem = self.oracle, self.oracle.problem
        transferred = self._query_transfer_attacks(indices, self.prior) if self.prior else None
        is_active, is_targeted = oracle.get_active_mask(indices), problem.criterion.targeted[indices]
        # For other norms the walk uses scores too, but it cannot reach a target without a starting image.
        uses_square = (is_targeted & (self.starts.given is None)) | problem.is_box
        uses_square &= oracle.client.sees == "scores" and bool(problem.eps)
        if (mask := is_active & uses_square).any():
            self._run_square_attack(indices[mask], None if transferred is None else transferred[mask])
        if (mask := is_active & ~uses_square & ~is_targeted).any():
            self._query_textures(indices[mask])
            step_count = oracle.search_budget if problem.is_box else self.initial_ray_step_count
            start = None if transferred is None else transferred[mask]
            RaySearch().search_images(oracle, indices[mask], step_count, self.generator, start)
        self._run_boundary_walk(indices[~uses_square & oracle.get_active_mask(indices)])

    def _query_transfer_attacks(self, indices: Tensor, prior: SurrogatePrior) -> Tensor:
        """Query ever longer transfer attacks, and return each image's best perturbation."""
        oracle, problem, originals = self.oracle, self.oracle.problem, self.oracle.problem.get_images(indices)
        deltas, best_deltas = torch.zeros_like(originals), torch.zeros_like(originals)
        best_margins = torch.full((len(indices),), -torch.inf)
        for step_count in self.transfer_step_counts:
            if not len(active := (oracle.get_active_mask(indices) & (best_margins <= 0)).nonzero()[:, 0]):
                break
            subset, images = indices[active], originals[active]
            deltas[active] = delta = prior.refine_perturbation(subset, images, deltas[active], step_count)
            images = problem.scale_to_eps(images, delta, subset) if problem.eps else images + delta
            margins = oracle.query_model(subset, images)
            is_better = margins >= best_margins[active]
            best_deltas[active[is_better]] = delta[is_better]
            best_margins[active[is_better]] = margins[is_better]
        return best_deltas

    def _run_square_attack(self, indices: Tensor, start: Tensor | None) -> None:
        oracle, problem, originals = self.oracle, self.oracle.problem, self.oracle.problem.get_images(indices)
        threat_model, is_box = problem.threat_model, problem.is_box
        assert problem.eps

        def compute_margins(rows: Tensor, images: Tensor) -> Tensor:
            if not threat_model.is_elementwise:
                images = problem.scale_to_eps(originals[rows], images - originals[rows], indices[rows])
            margins = oracle.query_model(indices[rows], images).clamp_max(0)
            return margins.where(oracle.get_active_mask(indices[rows]), 1)

        proposals = create_proposals(threat_model, originals, problem.eps, self.generator)
        if is_box:
            proposal_type = TextureProposals if is_photo_sized(originals.shape) else TileProposals
            proposals = proposal_type(originals, float(problem.compute_radii(indices).min()), self.generator)
        search_model = Linf() if is_box else threat_model
        run_square_attack(originals, compute_margins, search_model, proposals, oracle.search_budget, start)

    def _query_textures(self, indices: Tensor) -> None:
        oracle, problem, originals = self.oracle, self.oracle.problem, self.oracle.problem.get_images(indices)
        textures = TextureProposals(originals, 1.0, self.generator)
        for _ in range(problem.threat_model.defaults.texture_query_count if problem.eps else 0):
            if len(active := oracle.get_active_rows(indices)):
                delta = textures.sample_stripes(len(active), *originals.shape[2:])
                images = problem.scale_to_eps(originals[active], delta, indices[active])
                oracle.query_model(indices[active], images)

    def _run_boundary_walk(self, indices: Tensor) -> None:
        oracle, (given, data, predictions) = self.oracle, self.starts
        if given is not None and len(missing := indices[oracle.distance[indices].isinf()]):
            oracle.query_model(missing, to_float(given[missing]))
        for index in indices[oracle.distance[indices].isinf()][:, None]:
            # Another image of the job may satisfy this one's criterion.
            is_candidate = oracle.problem.criterion[index].is_adversarial(predictions)
            if is_candidate.any():
                oracle.query_model(index, data.take(is_candidate.nonzero()[0]).clone())
        has_start = oracle.distance[indices].isfinite()
        self.indices_without_start.update(indices[~has_start].tolist())
        if has_start.any():
            BoundaryWalk().reduce_distances(oracle, indices[has_start], self.generator, self.prior)
