"""A black-box model's outputs for a batch: labels, and scores if it returns any."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.criteria import Misclassification
from feint.metrics import TopClasses
from feint.models.outputs import OutputKind, convert_to_probabilities, zero_masked_logits

RANDOMNESS_THRESHOLD = 1e-2  # the largest deterministic change between two calls, over the logits' spread
SCORE_TOLERANCE = 2e-6  # of a probability, for float32 rounding


@dataclass
class Responses:
    labels: Tensor
    logits: Tensor | None
    rounding: float = 0.0  # relative to the largest logit; a smaller margin may not hold in another batch

    @classmethod
    def concatenate(cls, parts: list["Responses"]) -> "Responses":
        logits = [part.logits for part in parts if part.logits is not None]
        labels = torch.cat([part.labels for part in parts])
        return cls(labels, torch.cat(logits) if logits else None, parts[0].rounding)

    def __getitem__(self, rows: Tensor | int) -> "Responses":
        return Responses(self.labels[rows], None if self.logits is None else self.logits[rows], self.rounding)

    def __setitem__(self, rows: Tensor | int, other: "Responses") -> None:
        self.labels[rows] = other.labels
        if self.logits is not None and other.logits is not None:
            self.logits[rows] = other.logits

    def is_adversarial(self, criterion: Misclassification) -> Tensor:
        if self.logits is None:
            return criterion.is_adversarial(self.labels)
        tolerance = self.rounding * zero_masked_logits(self.logits).abs().amax(1)
        return criterion.compute_margin(self.logits) > tolerance

    def compute_search_margin(self, criterion: Misclassification) -> Tensor:
        """Return the search's objective. A distant target's plain margin would track one class at a time."""
        assert self.logits is not None
        return torch.where(
            criterion.targeted, criterion.compute_log_odds(self.logits), criterion.compute_margin(self.logits)
        )

    def is_consistent(self, earlier: "Responses", criterion: Misclassification) -> bool:
        """Whether these repeats of successes are consistent with a deterministic model."""
        if not criterion.is_adversarial(self.labels).all():
            return False
        if self.logits is None or earlier.logits is None:
            return True
        current, previous = zero_masked_logits(self.logits), zero_masked_logits(earlier.logits)
        spread = (previous - previous.mean(1, keepdim=True)).norm()
        return bool((current - previous).norm() <= RANDOMNESS_THRESHOLD * spread)

    def has_equal_scores(self, earlier: "Responses") -> Tensor:
        """Per row, whether full-precision scores are equal. Labels and rounded scores can match by chance."""
        if self.logits is None or earlier.logits is None:
            return torch.zeros(len(self.labels), dtype=torch.bool)
        current, previous = self.logits.softmax(1), earlier.logits.softmax(1)
        is_rounded = ((current - current.round(decimals=3)).abs() <= SCORE_TOLERANCE).all(1)
        return ((current - previous).abs() <= SCORE_TOLERANCE).all(1) & ~is_rounded

    def get_top_classes(self, output_kind: OutputKind | None) -> TopClasses:
        if self.logits is None or output_kind is None:
            return TopClasses(self.labels[:, None], torch.full((len(self.labels), 1), torch.nan))
        return TopClasses.from_probabilities(convert_to_probabilities(self.logits, output_kind))
