"""The audit's score-based attacks, which need no gradients."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.attacks.geometry import maximize_inner_product
from feint.attacks.loop import MAX_ACTIVE_PIXELS
from feint.attacks.problem import AttackProblem
from feint.attacks.square import SquareProposals, StandardBumpProposals, create_proposals, run_square_attack
from feint.evaluation.audit.search_record import SearchRecord, StageAttack
from feint.io.pixels import LEVEL

STANDARD_SCHEDULE_LENGTH = 10_000


class BoxProposals(SquareProposals):
    """For a weighted L∞ norm: Square's windows at each pixel's own bound, since the optimum is a corner."""

    def __init__(self, problem: AttackProblem, eps: float) -> None:
        super().__init__(problem.images, eps, problem.generator)
        self.weights = problem.threat_model.compute_steepest_direction(torch.ones_like(problem.images[:1]))

    def sample_initial(self) -> Tensor:
        return super().sample_initial() * self.weights

    def sample_next(self, delta: Tensor, side: int) -> Tensor:
        return super().sample_next(delta / self.weights, side) * self.weights


@dataclass(frozen=True)
class SquareStage(StageAttack):
    """Square Attack (Andriushchenko et al. 2020)."""

    query_count: int  # the maximum per image
    warm_start: bool = True  # from each image's best perturbation so far
    is_standard: bool = False  # as in AutoAttack: one proposal at a time, on the schedule for 10,000 queries

    def search_images(self, record: SearchRecord, indices: Tensor) -> None:
        problem = record.problem
        for eps in problem.eps[indices].unique().tolist():
            group = indices[problem.eps[indices] == eps]
            part_size = max(record.evaluator.batch_size, MAX_ACTIVE_PIXELS // problem.images[0].numel())
            for part in group.split(part_size):
                self._search_part(record, part, eps)

    def _search_part(self, record: SearchRecord, indices: Tensor, eps: float) -> None:
        batch = record.problem[indices]
        threat_model = batch.threat_model
        proposals = create_proposals(threat_model, batch.images, eps, batch.generator)
        if (
            not threat_model.is_built_in
            and not threat_model.is_elementwise
            and threat_model.is_box_shaped(batch.images)
        ):
            proposals = BoxProposals(batch, eps)
        elif self.is_standard and not threat_model.is_elementwise:
            proposals = StandardBumpProposals(batch.images, eps, batch.generator, threat_model)

        def confirm_margins(margins: Tensor) -> Tensor:
            record.verify_pending()
            return margins.clamp_max(0).masked_fill(record.broken[indices], 1)

        run_square_attack(
            batch.images,
            lambda rows, images: record.record_images(indices[rows], images),
            threat_model,
            proposals,
            self.query_count,
            record.best_images[indices] - batch.images if self.warm_start else None,
            1 if self.is_standard else record.evaluator.batch_size // record.sample_count,
            batch.mask,
            confirm_margins,
            STANDARD_SCHEDULE_LENGTH if self.is_standard else None,
        )


@dataclass(frozen=True)
class FiniteDifferenceStage(StageAttack):
    """Estimates the Jacobian with one query per pixel (ZOO; Chen et al. 2017) and tries its linear optima."""

    steps: int = 3  # linearizations per image; the attack stops earlier when one brings no gain
    max_query_count: int = 4096  # per linearization; larger images are probed in square blocks
    target_count: int = 5  # competing classes that are tried after each linearization

    def search_images(self, record: SearchRecord, indices: Tensor) -> None:
        for index in indices.split(1):
            image = original = record.problem.images[index]
            for _ in range(self.steps):
                previous_margin = record.margins[index]
                self._run_step(record, index, image)
                is_stalled = not torch.equal(image, original) and record.margins[index] <= previous_margin
                if record.broken[index] or is_stalled:
                    break
                image = record.best_images[index]

    def _run_step(self, record: SearchRecord, index: Tensor, image: Tensor) -> None:
        problem = record.problem[index]
        margins, jacobian, block_indices = self._estimate_jacobian(record, index, image)
        jacobian = jacobian / block_indices.flatten().bincount()

        def compute_optima(classes: Tensor) -> tuple[Tensor, Tensor]:
            """Return each class's linear optimum, and the first-order estimate of its margin."""
            gradient = problem.apply_mask(jacobian[classes][:, block_indices])
            delta = maximize_inner_product(problem.threat_model, gradient, problem.images, problem.eps)
            return delta, margins[classes] + (gradient * (problem.images + delta - image)).sum((1, 2, 3))

        classes = torch.arange(len(margins), device=image.device).split(record.evaluator.batch_size)
        estimates = torch.cat([compute_optima(part)[1] for part in classes])
        targets = estimates.topk(min(self.target_count, len(margins) - 1)).indices
        record.evaluate_perturbations(index.expand(len(targets)), compute_optima(targets)[0])

    def _estimate_jacobian(self, record: SearchRecord, index: Tensor, image: Tensor) -> tuple[Tensor, ...]:
        """Return the margins at `image`, their `[classes, blocks]` Jacobian, and each pixel's block."""
        channels, height, width = image.shape[1:]
        side = math.ceil(math.sqrt(image.numel() / self.max_query_count))
        grid = (channels, math.ceil(height / side), math.ceil(width / side))
        blocks = torch.arange(math.prod(grid), device=image.device)
        block_indices = blocks.view(grid).repeat_interleave(side, 1).repeat_interleave(side, 2)
        block_indices = block_indices[:, :height, :width]
        # At least one 8-bit level, which input quantization cannot hide; towards gray, to stay in [0, 1].
        step = record.problem.eps[index] / record.problem.threat_model.compute_norm(torch.ones_like(image))
        is_dark = F.avg_pool2d(image, side, ceil_mode=True).flatten() < 0.5
        steps = torch.where(is_dark, 1, -1) * step.clamp_min(LEVEL)

        def compute_margins(images: Tensor) -> Tensor:
            logits = record.evaluator.estimate_logits(images.clamp(0, 1))
            return record.compute_class_margins(index.expand(len(images)), logits)

        margins = compute_margins(image)
        probe_margins = [
            compute_margins(image + (block_indices == part.view(-1, 1, 1, 1)) * steps[block_indices])
            for part in blocks.split(record.evaluator.batch_size)
        ]
        return margins[0], (torch.cat(probe_margins) - margins).nan_to_num(0, 0, 0).T / steps, block_indices
