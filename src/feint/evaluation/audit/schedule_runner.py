"""Which attack gets which images: cheap attacks get all, and expensive ones those nearest to a success."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from feint.evaluation.audit.diagnostics import GradientMaskingDetector
from feint.evaluation.audit.gradient_stage import GradientStage
from feint.evaluation.audit.schedule import AuditSchedule, Stage
from feint.evaluation.audit.score_stages import SquareStage
from feint.evaluation.audit.search_record import SearchRecord
from feint.evaluation.audit.statistics import StageStatistics, measure_stage
from feint.execution.profile import GradientStatus

MASKING_CHECK_COUNT = 2  # per run of a schedule
MIN_ROUND_SIZE = 2
PILOT_STRIDE, MIN_PILOT_SIZE = 8, 6
FRACTION_PER_SUCCESS_RATE = 3  # after a stage breaks a third of its images, the next of its name gets all


class ScheduleRunner:
    """Runs a schedule on one shard at one `eps`. With `exhaustive`, every image gets every stage."""

    def __init__(self, record: SearchRecord, log: list[StageStatistics], exhaustive: bool) -> None:
        self.record, self.log, self._is_exhaustive = record, log, exhaustive
        self.detector = GradientMaskingDetector(record)
        is_inexact = record.evaluator.profile.gradient_status is GradientStatus.INEXACT
        self._is_unreliable = torch.full_like(record.broken, exhaustive or is_inexact)
        self._max_gains = defaultdict[type, float](float)  # in margin, by attack class
        self._success_rates: dict[str, float] = {}  # of the latest stage of each name

    def run_schedule(self, schedule: AuditSchedule) -> Iterator[float]:
        """Attack, and yield an estimate of the completed fraction after each main stage."""
        if schedule.fixed:
            for completed, stage in enumerate(stages := schedule.fixed + schedule.custom, 1):
                self._run_stage(stage, self.record.find_unbroken())
                yield completed / len(stages)
            return
        record, stage_count = self.record, len(schedule.initial) + len(schedule.near_miss)
        for completed, stage in enumerate(schedule.initial, 1):
            self._run_in_rounds(stage, record.find_unbroken())
            if completed == 1:  # its gain is from the clean image
                self._max_gains.clear()
            yield completed / stage_count
        self._run_in_rounds(schedule.probe, record.find_unbroken())
        self._is_unreliable |= self.detector.find_unreliable()
        for completed, stage in enumerate(schedule.near_miss, len(schedule.initial) + 1):
            self._run_in_rounds(stage, record.find_unbroken(~self._is_unreliable))
            yield completed / stage_count
        needs_refinement = not record.evaluator.has_exact_estimates
        with record.evaluator.use_full_precision():
            if needs_refinement:
                self._refine_near_misses(schedule.refinement)
            self._run_fallback_stages(schedule)

    def _refine_near_misses(self, stage: Stage) -> None:
        record = self.record
        self._is_unreliable |= record.has_nan_output  # possibly an overflow
        record.discard_estimates()
        self._run_stage(stage, record.find_unbroken(~record.has_gradient))  # possibly an underflow
        self._run_in_rounds(stage, record.find_unbroken())

    def _run_fallback_stages(self, schedule: AuditSchedule) -> None:
        record = self.record
        self._is_unreliable |= self.detector.find_unreliable()
        profile = record.evaluator.profile
        is_masked = profile.gradient_status is not GradientStatus.EXACT or bool(self.detector.diagnostics)
        if is_masked and not profile.is_random:
            self._run_stage(schedule.gradient_free, record.find_unbroken(self._is_unreliable))
        for stage in schedule.near_miss + schedule.exhaustive:
            needs_gradient = isinstance(stage.attack, GradientStage) and not stage.attack.uses_surrogate
            is_applicable = record.has_gradient | (not needs_gradient)
            self._run_stage(stage, record.find_unbroken(self._is_unreliable & is_applicable))
        for stage in schedule.custom:
            self._run_stage(stage, record.find_unbroken())

    def _run_in_rounds(self, stage: Stage, indices: Tensor) -> None:
        """Attack in order of margin. While the lower half of a round has a success, another one follows."""
        gaps, order = (-self.record.margins[indices]).sort(stable=True)
        fraction = max(stage.fraction, FRACTION_PER_SUCCESS_RATE * self._success_rates.get(stage.name, 0))
        count = max(MIN_ROUND_SIZE, math.ceil(fraction * len(indices)))
        if stage.gain_factor < math.inf:
            count = min(count, int((gaps <= stage.gain_factor * self._max_gains[type(stage.attack)]).sum()))
        selected = indices[order[:count]]
        if stage.reach < math.inf and len(selected) > 2 * MIN_PILOT_SIZE and not self._is_exhaustive:
            selected = self._run_pilot(stage, selected, gaps[:count])
        while len(selected):
            self._run_stage(stage, selected)
            if not self.record.broken[selected[len(selected) // 2 :]].any():
                break
            selected = indices[order[count : count + max(MIN_ROUND_SIZE, count // 2)]]
            count += len(selected)
        if len(attacked := indices[order[:count]]):
            self._success_rates[stage.name] = float(self.record.broken[attacked].float().mean())

    def _run_pilot(self, stage: Stage, indices: Tensor, gaps: Tensor) -> Tensor:
        """Attack the nearest images, a sample of the others and those without a gradient; return the rest."""
        ranks = torch.arange(len(indices), device=indices.device)
        is_pilot = (ranks < MIN_PILOT_SIZE) | (ranks % PILOT_STRIDE == 0) | ~self.record.has_gradient[indices]
        max_gain = self._run_stage(stage, indices[is_pilot])
        return indices[~is_pilot & (gaps <= stage.reach * max_gain)]

    def _run_stage(self, stage: Stage, indices: Tensor) -> float:
        """Return the largest gain in margin."""
        if not len(indices):
            return 0.0
        record, attack_class = self.record, type(stage.attack)
        previous_margins = record.margins[indices]
        with measure_stage(self.log, stage.name, record, indices):
            stage.attack.search_images(record, indices)
        gain = float((record.margins[indices] - previous_margins).nan_to_num(0).max())
        self._max_gains[attack_class] = max(self._max_gains[attack_class], gain)
        if attack_class is SquareStage:
            self.detector.record_square(indices, previous_margins)
        return gain
