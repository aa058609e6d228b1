"""The targeted Fast Adaptive Boundary attack (FAB; Croce and Hein 2020), for the standard AutoAttack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.evaluation.audit.search_record import SearchRecord, StageAttack
from feint.threat_models import TINY, broadcast_rows

NEWTON_STEP_COUNT = 8


@dataclass(frozen=True)
class FabStage(StageAttack):
    """Steps to the linearized decision boundary, with a bias towards the original, under L∞ or L2.

    Attributes:
        steps: The iterations per target.
        target_count: The classes with the highest clean logits, which are attacked in turn.
        max_bias: The largest weight of the step from the original.
        overshoot: The factor of each step.
        backward_factor: Scales the perturbation after each misclassification.
    """

    steps: int = 100
    target_count: int = 9
    max_bias: float = 0.1
    overshoot: float = 1.05
    backward_factor: float = 0.9

    def search_images(self, record: SearchRecord, indices: Tensor) -> None:
        targets = record.rank_classes(indices, self.target_count, by_clean_logits=True)
        for column in targets.T:
            for rows in (~record.broken[indices]).nonzero()[:, 0].split(record.evaluator.batch_size):
                if len(rows):
                    self._search_targets(record, indices[rows], column[rows])

    def _search_targets(self, record: SearchRecord, indices: Tensor, targets: Tensor) -> None:
        batch, evaluator = record.problem[indices], record.evaluator
        originals, threat_model, images = batch.images, batch.threat_model, batch.images

        def compute_margin(logits: Tensor, rows: slice) -> Tensor:
            return (logits.gather(1, targets[rows, None]) - logits.gather(1, batch.labels[rows, None]))[:, 0]

        for _ in range(self.steps):
            logits, gradient = evaluator.compute_input_gradient(images, compute_margin)
            gradient, margin = batch.apply_mask(gradient), compute_margin(logits, slice(None))
            original_margin = margin + (gradient * (originals - images)).flatten(1).sum(1)
            step, original_step = (
                step_to_hyperplane(start, gradient, value, threat_model.is_elementwise)
                for start, value in ((images, margin), (originals, original_margin))
            )
            norm, original_norm = (
                threat_model.compute_norm(one).clamp_min(1e-8) for one in (step, original_step)
            )
            bias = broadcast_rows((norm / (norm + original_norm)).clamp_max(self.max_bias), images)
            images = (images + self.overshoot * step).lerp_(originals + self.overshoot * original_step, bias)
            delta = images.clamp_(0, 1) - originals
            logits = evaluator.estimate_logits(images)
            record.record_logits(indices, images, logits, threat_model.compute_norm(delta) <= batch.eps)
            is_misclassified = broadcast_rows(logits.argmax(1) != batch.labels, images)
            images = images.where(~is_misclassified, originals + self.backward_factor * delta)
        record.verify_pending()


def step_to_hyperplane(images: Tensor, gradient: Tensor, value: Tensor, is_elementwise: bool) -> Tensor:
    """Return the shortest L∞ or L2 step within [0, 1] that zeroes a linear function, or comes nearest."""
    direction = gradient * broadcast_rows(-value.sign(), gradient)
    weights, bounds = direction.abs().flatten(1), torch.where(direction > 0, 1 - images, images).flatten(1)
    rates = weights.sign() if is_elementwise else weights / weights.amax(1, keepdim=True).clamp_min(TINY)
    slopes, length = weights * rates, torch.zeros_like(value[:, None])
    # The function's change is concave in the length, so Newton's method converges from below.
    for _ in range(NEWTON_STEP_COUNT):
        step = length * rates
        remainder = value.abs() - (weights * step.minimum(bounds)).sum(1)
        slope = (slopes * (step < bounds)).sum(1)
        length = (length + (remainder / slope.clamp_min(TINY))[:, None]).clamp_(0, 1e30)
    return (length * rates).minimum(bounds).view(images.shape).copysign_(direction)
