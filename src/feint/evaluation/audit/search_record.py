"""What the audit's stages share beside the `CandidateTracker`, and their base class."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.parameterization import TensorParameterization
from feint.attacks.problem import AttackProblem, create_problem
from feint.attacks.verification import Attack, CandidateTracker, run_custom_attack
from feint.criteria import Misclassification
from feint.errors import InputError, wrap_input_errors
from feint.optimizers import select_rows


class SearchRecord:
    """Each image's highest margins and whether attacks had a signal. It passes likely successes to `tracker`.

    A margin is a competing class's logit minus the label's. Indices are rows of `problem`.

    Attributes:
        class_margins: The `[N, classes]` highest margin of each class.
        margins: The highest margin of any class.
        best_images: The perturbed images with those margins.
        has_gradient: Whether any true gradient was nonzero.
        has_score_signal: Whether any perturbation changed the margin.
        has_nan_output: Whether the model had no prediction somewhere within `eps`.
    """

    def __init__(self, problem: AttackProblem, tracker: CandidateTracker, clean_logits: Tensor) -> None:
        self.problem, self.tracker, self.evaluator = problem, tracker, problem.evaluator
        self.sample_count = self.evaluator.step_sample_count  # model calls per image
        self.class_margins = self.compute_class_margins(slice(None), clean_logits.to(problem.images.device))
        self.clean_class_margins, self.class_count = self.class_margins.clone(), clean_logits.shape[1]
        self.clean_margins = self.class_margins.amax(1)
        self.margins, self.best_images = self.clean_margins.clone(), problem.images.clone()
        flags = self.broken.new_zeros(3, len(problem))
        self.has_gradient, self.has_score_signal, self.has_nan_output = flags.unbind()

    @property
    def broken(self) -> Tensor:
        return self.tracker.success[self.problem.indices]

    @property
    def undecided(self) -> Tensor:
        """Unbroken, but only for lack of a signal, by a tie, or with a NaN output."""
        has_signal = self.has_gradient | self.has_score_signal
        return ~self.broken & (~has_signal | (self.margins >= 0) | self.has_nan_output)

    def find_unbroken(self, selected: Tensor | bool = True) -> Tensor:
        return (~self.broken & selected).nonzero()[:, 0]

    def compute_class_margins(self, indices: Tensor | slice, logits: Tensor) -> Tensor:
        labels = self.problem.labels[indices, None]
        return (logits - logits.gather(1, labels)).nan_to_num(-torch.inf).scatter(1, labels, -torch.inf)

    def rank_classes(self, indices: Tensor, count: int, by_clean_logits: bool = False) -> Tensor:
        """Return up to `count` competing classes per image, the highest margin first."""
        margins = (self.clean_class_margins if by_clean_logits else self.class_margins)[indices]
        return margins.argsort(dim=1, descending=True, stable=True)[:, : min(count, self.class_count - 1)]

    def evaluate_perturbations(self, indices: Tensor, delta: Tensor) -> None:
        """Project `delta`, possibly in place, and record the result."""
        batch = self.problem[indices]
        self.evaluate_images(indices, (batch.images + batch.project_perturbation(delta)).clamp_(0, 1))

    def evaluate_images(self, indices: Tensor, images: Tensor) -> None:
        self.record_images(indices, images)
        self.verify_pending()

    def record_images(self, indices: Tensor, images: Tensor) -> Tensor:
        """Run the model on feasible `images` without gradients, and return `record_logits` of its output."""
        logits = self.evaluator.estimate_logits(images.repeat_interleave(self.sample_count, 0))
        return self.record_logits(indices, images, logits)

    def record_logits(
        self, indices: Tensor, images: Tensor, logits: Tensor, is_feasible: Tensor | bool = True
    ) -> Tensor:
        """Record `sample_count` rows of `logits` per image, and return the margins. An index may repeat.

        It does not synchronize with the device: `verify_pending` follows in the next read-back.
        """
        draws = logits.view(len(indices), self.sample_count, -1)
        class_margins = self.compute_class_margins(indices, draws.mean(1))
        if isinstance(is_feasible, Tensor):
            class_margins = class_margins.where(is_feasible[:, None], -torch.inf)
        margins = class_margins.amax(1)
        is_invalid = ~(draws.amax((1, 2)) < torch.inf)  # `amax` propagates NaN
        has_changed = (margins - self.clean_margins[indices]).abs() > self.evaluator.logit_tolerance
        set_flags(self.has_nan_output, indices, is_invalid & is_feasible)
        set_flags(self.has_score_signal, indices, has_changed & is_feasible)
        scatter_indices = indices[:, None].expand_as(class_margins)
        self.class_margins.scatter_reduce_(0, scatter_indices, class_margins, "amax")
        self._keep_best(indices, images, margins.masked_fill(self.broken[indices], -torch.inf))
        return margins

    def verify_pending(self) -> None:
        """Submit the best images that have a positive margin. One that fails gets a margin of 0."""
        if len(indices := self.find_unbroken(self.margins > 0)):
            self.margins[indices] = 0
            self.submit_candidates(indices, self.best_images[indices])

    def discard_estimates(self) -> None:
        """Replace what was recorded in a lower precision with the results of the best images."""
        if len(indices := self.find_unbroken()):
            self.margins[indices] = -torch.inf
            self.has_nan_output[indices] = self.has_score_signal[indices] = False
            self.evaluate_images(indices, self.best_images[indices])

    def submit_candidates(self, indices: Tensor, images: Tensor) -> Tensor:
        """Return which of `images` the tracker verifies as adversarial."""
        problem, threat_model = self.problem, self.problem.threat_model
        tracker_indices = problem.indices[indices]
        with wrap_input_errors(f"{type(threat_model).__name__}.project_perturbation failed"):
            images = threat_model.round_into_ball(images, problem.images[indices], problem.eps[indices])
            success = self.tracker.submit_candidates(images, tracker_indices)
        self.margins[indices[success]] = self.tracker.get_best(tracker_indices[success]).margins.amax(1)
        return success

    def _keep_best(self, indices: Tensor, images: Tensor, margins: Tensor) -> None:
        is_higher = margins > self.margins[indices]
        self.margins.scatter_reduce_(0, indices, margins, "amax")
        # Choose one of an image's tied rows, and let all its rows write that: two could mix their pixels.
        is_best = is_higher & (margins == self.margins[indices])
        rows = torch.arange(len(indices), device=indices.device).where(is_best, -1)
        chosen = torch.full_like(self.problem.indices, -1).scatter_reduce_(0, indices, rows, "amax")[indices]
        self.best_images[indices] = select_rows(chosen >= 0, images[chosen], self.best_images[indices])


def set_flags(flags: Tensor, indices: Tensor, values: Tensor) -> None:
    """Set `flags[indices]` where `values` is True. Indexing with that mask would synchronize."""
    flags |= torch.zeros_like(flags, dtype=torch.float32).index_add_(0, indices, values.float()) > 0


class StageAttack(ABC):
    """An untargeted `Attack` that can continue from what earlier stages have recorded."""

    @abstractmethod
    def search_images(self, record: SearchRecord, indices: Tensor) -> None:
        """Attack the images `indices`, and pass every feasible point to `record`."""

    def generate_candidates(self, problem: AttackProblem, tracker: CandidateTracker) -> None:
        criterion = problem.criterion
        is_untargeted = isinstance(criterion, Misclassification) and not criterion.targeted.any()
        if not (is_untargeted and problem.parameterization.is_exact and problem.eps.isfinite().all()):
            raise InputError(
                f"{type(self).__name__} requires eps and images at the model's input size, and supports "
                "neither target nor criterion."
            )
        record = SearchRecord(problem, tracker, problem.compute_logits(problem.images))
        record.submit_candidates(record.find_unbroken(), problem.images[~record.broken])
        if len(indices := record.find_unbroken()):
            self.search_images(record, indices)
            record.submit_candidates(record.find_unbroken(), record.best_images[~record.broken])


@dataclass(frozen=True)
class CustomStage(StageAttack):
    """Runs a user's attack on a problem and a tracker of its own, and verifies its results again."""

    attack: Attack

    def search_images(self, record: SearchRecord, indices: Tensor) -> None:
        batch = record.problem[indices]
        inputs = TensorParameterization(batch.images.cpu(), None if batch.mask is None else batch.mask.cpu())
        terms = batch.labels, batch.criterion, batch.threat_model, batch.eps, batch.generator
        problem = create_problem(batch.evaluator, inputs, *terms)
        tracker = CandidateTracker(problem)
        tracker.submit_candidates(problem.images)  # so that every image has a best candidate
        run_custom_attack(self.attack, problem, tracker)
        images = tracker.get_examples(problem.indices)
        record.submit_candidates(indices, images)
        record.evaluate_images(indices, images)
