"""The audit of one shard: certification, then attacks, at every `eps`."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.attacks.parameterization import TensorParameterization
from feint.attacks.problem import create_problem
from feint.attacks.verification import CandidateTracker
from feint.certification.api import predict_labels
from feint.certification.verifier import BoundVerifier
from feint.criteria import Misclassification
from feint.data.dataset import Data
from feint.evaluation.audit.diagnostics import UNRELIABLE_GRADIENTS, Diagnostic
from feint.evaluation.audit.schedule import AuditSchedule
from feint.evaluation.audit.schedule_runner import MASKING_CHECK_COUNT, ScheduleRunner
from feint.evaluation.audit.search_record import SearchRecord
from feint.evaluation.audit.statistics import StageStatistics, measure_stage, sum_statistics
from feint.evaluation.corruptions import CorruptionScores
from feint.execution.evaluator import Evaluator
from feint.io.lazy_array import Pixels
from feint.jobs.sharding import ShardOutput
from feint.progress import ProgressCallback
from feint.threat_models import ThreatModel

MIN_SUCCESS_RATE = 0.9  # of a random model's draws, above which the search on an image stops


@dataclass(frozen=True)
class AuditPlan:
    """What all shards of an audit share."""

    evaluator: Evaluator
    threat_model: ThreatModel
    budgets: list[float]  # ascending
    mask: Tensor | None  # for all images
    schedule: AuditSchedule
    verifier: BoundVerifier | None
    certification_budgets: list[float]  # at which certification is attempted
    universal_perturbations: list[Tensor]


@dataclass(frozen=True)
class AuditColumns:
    """Per-image outcomes. `broken`, `certified` and `undecided` are `[images, budgets]`."""

    broken: Tensor
    certified: Tensor
    undecided: Tensor
    labels: Tensor
    correct: Tensor
    images: Pixels
    predictions: Tensor = field(metadata={"stored as": "answers"})
    clean_margins: Tensor = field(metadata={"stored as": "margins"})
    replaces_earlier: Tensor = field(metadata={"stored as": "kept"})
    is_exhaustive: Tensor = field(metadata={"stored as": "thorough"})
    corruptions: Tensor | None = None
    spatially_robust: Tensor | None = None

    def get_corruption_scores(self) -> CorruptionScores | None:
        if self.corruptions is None or self.spatially_robust is None:
            return None
        return CorruptionScores(self.corruptions, self.spatially_robust)


@dataclass(frozen=True)
class ShardSummary:
    """The outcomes of a shard as a whole. `success_counts` has the detector's counts per budget."""

    diagnostics: list[Diagnostic] = field(metadata={"stored as": "notes"})
    success_counts: list[list[list[int]]] = field(metadata={"stored as": "breaks"})
    statistics: list[StageStatistics] = field(metadata={"stored as": "work"})
    forward_passes: int = field(metadata={"stored as": "forward passes"})
    backward_passes: int = field(metadata={"stored as": "backward passes"})


class ShardAudit:
    """Works from the largest budget down.

    Robustness at one budget implies it at all smaller ones, so an image costs at most one failed search.
    """

    def __init__(self, plan: AuditPlan, data: Data, indices: Tensor) -> None:
        """`data` has the job's images `indices`."""
        self.plan, self.evaluator = plan, plan.evaluator
        self._initial_passes = self.evaluator.forward_passes, self.evaluator.backward_passes
        self.evaluator.has_non_finite_gradient.zero_()
        self.data, self.logits = predict_labels(self.evaluator, data)
        self.mask = None if plan.mask is None else plan.mask[indices]
        assert self.data.labels is not None
        self.labels, self.predictions = self.data.labels, self.logits.argmax(1)
        self.images, self.correct = self.data.images.clone(), self.predictions == self.labels
        self.broken = (~self.correct).repeat(len(plan.budgets), 1)
        self.certified, self.undecided = torch.zeros_like(self.broken), torch.zeros_like(self.broken)
        self.log: list[StageStatistics] = []
        self.diagnostics: list[Diagnostic] = []
        self.success_counts = [[[0, 0]] * MASKING_CHECK_COUNT for _ in plan.budgets]

    def certify_images(self) -> None:
        for eps in reversed(self.plan.certification_budgets):
            assert self.plan.verifier
            eps_index = self.plan.budgets.index(eps)
            rows = (self.correct & ~self.certified[eps_index]).nonzero()[:, 0]
            margins = self.plan.verifier.compute_margins(self.data[rows], eps)
            self.certified[: eps_index + 1, rows] = margins > 0

    def attack_images(
        self, generator: torch.Generator, exhaustive: bool, report_progress: ProgressCallback
    ) -> None:
        is_pending, budgets = self.correct, self.plan.budgets
        for completed, eps_index in enumerate(reversed(range(len(budgets)))):
            if len(rows := (is_pending & ~self.certified[eps_index]).nonzero()[:, 0]):
                record = self._start_search(rows, budgets[eps_index], generator)
                runner = ScheduleRunner(record, self.log, exhaustive)
                for fraction in runner.run_schedule(self.plan.schedule):
                    report_progress((completed + fraction) / len(budgets))
                self.diagnostics += runner.detector.diagnostics
                self.success_counts[eps_index] = (
                    runner.detector.success_counts or self.success_counts[eps_index]
                )
                self._finish_search(record, rows, eps_index)
            is_pending = self.correct & (self.broken[eps_index] | self.undecided[eps_index])

    def build_output(self, earlier_broken_counts: Tensor, exhaustive: bool) -> ShardOutput:
        """An image's outcome replaces an earlier one if it is broken at as many budgets."""
        is_exhaustive = exhaustive or not UNRELIABLE_GRADIENTS.isdisjoint(self.diagnostics)
        columns = AuditColumns(
            broken=self.broken.T,
            certified=self.certified.T,
            undecided=self.undecided.T,
            labels=self.labels,
            correct=self.correct,
            images=self.images,
            predictions=self.predictions,
            clean_margins=Misclassification.from_labels(self.labels).compute_margin(self.logits),
            replaces_earlier=self.broken.sum(0) >= earlier_broken_counts,
            is_exhaustive=torch.full_like(self.correct, is_exhaustive),
        )
        summary = ShardSummary(
            list(dict.fromkeys(self.diagnostics)),
            self.success_counts,
            sum_statistics(self.log),
            self.evaluator.forward_passes - self._initial_passes[0],
            self.evaluator.backward_passes - self._initial_passes[1],
        )
        return ShardOutput(columns, summary)

    def _start_search(self, rows: Tensor, eps: float, generator: torch.Generator) -> SearchRecord:
        """Try the universal perturbations, and the adversarial examples from larger budgets."""
        originals, labels = self.data.take(rows), self.labels[rows]
        parameterization = TensorParameterization(originals, None if self.mask is None else self.mask[rows])
        criterion = Misclassification.from_labels(labels)
        problem = create_problem(
            self.evaluator, parameterization, labels, criterion, self.plan.threat_model, eps, generator
        )
        record = SearchRecord(problem, CandidateTracker(problem, MIN_SUCCESS_RATE), self.logits[rows])
        earlier = [self.images[rows] - originals] if eps < self.plan.budgets[-1] else []
        for delta in self.plan.universal_perturbations + earlier:
            if len(indices := record.find_unbroken()):
                delta = delta.to(indices.device).expand_as(originals)[indices]
                with measure_stage(self.log, "Known perturbations", record, indices):
                    record.evaluate_perturbations(indices, delta)
        return record

    def _finish_search(self, record: SearchRecord, rows: Tensor, eps_index: int) -> None:
        self._store_successes(record.tracker, rows, eps_index)
        if len(indices := record.find_unbroken()):
            # An image is not robust if a random model misclassifies its best perturbation in any draw.
            record.tracker = CandidateTracker(record.problem, min_success_rate=0)
            with measure_stage(self.log, "Final verification", record, indices):
                record.submit_candidates(indices, record.best_images[indices])
            self._store_successes(record.tracker, rows, eps_index)
            self.undecided[eps_index, rows] = record.undecided.cpu() & ~self.broken[eps_index, rows]

    def _store_successes(self, tracker: CandidateTracker, rows: Tensor, eps_index: int) -> None:
        if len(indices := tracker.success.nonzero()[:, 0]):
            rows, best = rows[indices.cpu()], tracker.get_best(indices)
            self.broken[eps_index:, rows], self.undecided[eps_index:, rows] = True, False
            self.images[rows] = best.inputs.cpu()
            outputs = best.outputs[torch.arange(len(rows)), best.margins.argmax(1)]
            self.predictions[rows] = outputs.argmax(1).cpu()
