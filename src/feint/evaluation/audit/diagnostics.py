"""Signs of gradient masking (Athalye et al. 2018), and the notes that describe them."""

import enum

import torch
from torch import Tensor

from feint.evaluation.audit.search_record import SearchRecord
from feint.execution.evaluator import INEXACT, RANDOM, Evaluator
from feint.models.outputs import OutputKind

MASKING_FRACTION = 1 / 3  # of the margin gain or the successes; if Square has more, gradients are masked
MIN_SQUARE_SUCCESSES = 4
MIN_MASKED_SHARD_FRACTION = 0.1  # fewer shards may report masking by chance
TYPICAL_LOGIT_SCALES = (0.02, 50)

_FALLBACK = "received every stage, including those that use no gradient or a surrogate gradient."


class Diagnostic(enum.StrEnum):
    """A finding about the model. Checkpoints store the value, and results the `note`."""

    ZERO_GRADIENT = enum.auto()
    NON_FINITE_GRADIENT = enum.auto()
    MASKED_GRADIENT = enum.auto()
    INEXACT_GRADIENT = enum.auto()
    ISOLATED_MASKING = enum.auto()
    PROBABILITY_OUTPUT = enum.auto()
    SCALED_LOGITS = enum.auto()
    RANDOM_OUTPUT = enum.auto()
    UNDECIDED = enum.auto()

    @property
    def note(self) -> str:
        return _NOTES[self]

    @classmethod
    def _missing_(cls, value: object) -> "Diagnostic | None":
        """Shards of version 0.1 store a sentence in place of the value."""
        prefixes = {
            "Some images had no gradient": cls.ZERO_GRADIENT,
            "Some gradients were NaN": cls.NON_FINITE_GRADIENT,
            "The gradient-free stage beat": cls.MASKED_GRADIENT,
        }
        return next((member for prefix, member in prefixes.items() if str(value).startswith(prefix)), None)


_NOTES = {
    Diagnostic.ZERO_GRADIENT: f"Some images had no gradient at all. They {_FALLBACK}",
    Diagnostic.NON_FINITE_GRADIENT: f"Some gradients were NaN or infinite. All unbroken images {_FALLBACK}",
    Diagnostic.MASKED_GRADIENT: "Square Attack outperformed the gradient attacks, so the model's gradients "
    f"are masked. All unbroken images {_FALLBACK} An adaptive attack may break more.",
    Diagnostic.INEXACT_GRADIENT: "The model's gradient is zero or disagrees with a finite difference. "
    f"The affected images {_FALLBACK}",
    Diagnostic.ISOLATED_MASKING: f"A few shards showed signs of gradient masking. Their images {_FALLBACK}",
    Diagnostic.PROBABILITY_OUTPUT: "The model returns probabilities, which saturate. Attacks used logits.",
    Diagnostic.SCALED_LOGITS: "The model's logits are unusually large or small. Losses were normalized.",
    Diagnostic.RANDOM_OUTPUT: "The model gives different predictions for the same image. Attacks averaged "
    "several draws, and an image is broken if its best perturbation is misclassified in any of 20.",
    Diagnostic.UNDECIDED: "Some images are undecided, and do not count as robust: neither gradients nor "
    "scores gave the attacks a signal, the best perturbation gives a tie, or the model returned NaN within "
    "eps. If the model hides its logits, expose them.",
}
# These concern the whole model, so the gradients of no image are trusted.
UNRELIABLE_GRADIENTS = frozenset({Diagnostic.NON_FINITE_GRADIENT, Diagnostic.MASKED_GRADIENT})


def describe_profile(evaluator: Evaluator) -> list[str]:
    """Return the evaluator's notes as they apply to an audit, which does not depend on gradients alone."""
    replacements = {RANDOM: Diagnostic.RANDOM_OUTPUT.note, INEXACT: Diagnostic.INEXACT_GRADIENT.note}
    notes = [replacements.get(note, note) for note in evaluator.notes]
    if evaluator.profile.output_kind is not OutputKind.LOGITS:
        notes.append(Diagnostic.PROBABILITY_OUTPUT.note)
    elif not TYPICAL_LOGIT_SCALES[0] < evaluator.logit_scale < TYPICAL_LOGIT_SCALES[1]:
        notes.append(Diagnostic.SCALED_LOGITS.note)
    return notes


def merge_diagnostics(by_shard: list[list[Diagnostic]], success_counts: Tensor) -> list[Diagnostic]:
    """Pool the shards' `[shards, ..., 2]` success counts, since one shard has too few for a test."""
    diagnostics = [diagnostic for shard in by_shard for diagnostic in shard]
    square_count, total_count = success_counts.sum(0).unbind(-1)
    if ((square_count >= MIN_SQUARE_SUCCESSES) & (square_count >= MASKING_FRACTION * total_count)).any():
        return [*diagnostics, Diagnostic.MASKED_GRADIENT]
    masked_shard_count = sum(not UNRELIABLE_GRADIENTS.isdisjoint(shard) for shard in by_shard)
    if 0 < masked_shard_count < MIN_MASKED_SHARD_FRACTION * len(by_shard):
        kept = [item for item in diagnostics if item not in UNRELIABLE_GRADIENTS]
        return [*kept, Diagnostic.ISOLATED_MASKING]
    return diagnostics


class GradientMaskingDetector:
    """Square starts from the gradient attacks' best point, so it gains little if gradients are reliable."""

    def __init__(self, record: SearchRecord) -> None:
        self.record = record
        self.diagnostics: list[Diagnostic] = []
        self.success_counts: list[list[int]] = []  # of Square and of all stages, per `find_unreliable` call
        self._square_gain = torch.zeros_like(record.margins)
        self._square_tried, self._square_success = record.broken.new_zeros(2, len(record.margins)).unbind()

    def record_square(self, indices: Tensor, previous_margins: Tensor) -> None:
        self._square_gain[indices] += self.record.margins[indices].clamp_max(0) - previous_margins
        self._square_tried[indices], self._square_success[indices] = True, self.record.broken[indices]

    def find_unreliable(self) -> Tensor:
        """Return a mask of the images whose gradients are unreliable, on the evidence so far."""
        record = self.record
        lacks_gradient = self._square_tried & ~record.has_gradient
        has_gradient = self._square_tried & record.has_gradient
        total_gain = (record.margins.clamp_max(0) - record.clean_margins)[has_gradient].sum()
        is_masked = bool(self._square_gain[has_gradient].sum() > MASKING_FRACTION * total_gain)
        self.success_counts.append([int(self._square_success[has_gradient].sum()), int(record.broken.sum())])
        is_non_finite = bool(self._square_tried.any() and record.evaluator.has_non_finite_gradient)
        conditions = {
            Diagnostic.NON_FINITE_GRADIENT: is_non_finite,
            Diagnostic.ZERO_GRADIENT: bool(lacks_gradient.any()) and not is_non_finite,
            Diagnostic.MASKED_GRADIENT: is_masked,
        }
        self.diagnostics += [diagnostic for diagnostic, applies in conditions.items() if applies]
        return lacks_gradient | is_masked | is_non_finite
