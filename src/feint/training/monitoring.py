"""Clean and robust validation accuracy during a run, and the choice of the weights that it returns."""

import math
import time
from dataclasses import dataclass, field
from functools import partial

import torch

from feint.data.dataset import Data
from feint.distributed import DistributedContext
from feint.io.checkpoints import State, prefix_keys, select_prefix
from feint.metrics import ValidationCurve
from feint.training.methods import RobustTraining
from feint.training.trainable_models import TrainableModel, copy_weights, load_weights
from feint.training.validation import measure_accuracy, measure_correct, measure_robust
from feint.training.weight_updates import WeightAverage


@dataclass
class ValidationMonitor:
    """Validates the weights, and restores the best after catastrophic overfitting (Wong et al. 2020).

    Attributes:
        interval_count: Validation happens at multiples of its inverse, if it costs little enough.
        required_interval_count: At multiples of its inverse, validation happens at any cost.
        min_interval_steps: The minimum number of steps between two validations, except for the last.
        max_cost_ratio: The most model passes in a validation, relative to those in training since the last.
        max_attack_gap: If the training attack leaves this much more accuracy than the validation attack, the
            model has overfitted to it.
        max_accuracy_drop: So has a model whose robust accuracy falls by this much.
    """

    model: TrainableModel
    method: RobustTraining
    data: Data
    distributed: DistributedContext
    interval_count: int = 16
    required_interval_count: int = 4
    min_interval_steps: int = 25
    max_cost_ratio: float = 0.06
    max_attack_gap: float = 0.2
    max_accuracy_drop: float = 0.2
    seconds: float = field(init=False, default=0.0)  # of the longest validation
    # The step count, clean and robust accuracy, and cost in model passes of each validation.
    _rows: list[list[float]] = field(init=False, default_factory=list)
    _best_weights: State = field(init=False, default_factory=dict)
    _best_accuracy: float = field(init=False, default=-math.inf)
    _best_step: int = field(init=False, default=0)

    def is_due(self, step_count: int, start: float, end: float, batch_size: int) -> bool:
        """Whether to validate after the step that took the progress from `start` to `end`."""
        if end == 1 or not self._rows:
            return len(self.data) > 0
        last_step, *_, cost = self._rows[-1]
        training_cost = (step_count - last_step) * batch_size * self.method.passes_per_image
        is_cheap = cost <= self.max_cost_ratio * training_cost
        count = self.interval_count if is_cheap else self.required_interval_count
        return step_count - last_step >= self.min_interval_steps and int(end * count) > int(start * count)

    def validate_weights(self, step_count: int, progress: float, average: WeightAverage) -> None:
        if not len(self.data):
            return
        start_time, classifier = time.perf_counter(), self.model.classifier
        is_candidate = self.method.selects_weights and progress >= self.method.warmup_end
        with average.use_average():
            measure = partial(self._measure_accuracies, checks_attack=is_candidate and progress < 1)
            clean, robust, attack_gap, cost = self.distributed.run_and_broadcast(measure)
            # Later weights are better than a small sample can show, so they win within two standard errors.
            margin = 2 * math.sqrt(max(robust * (1 - robust), 1 / len(self.data)) / len(self.data))
            if is_best := is_candidate and robust >= self._best_accuracy - margin:
                self._best_weights = copy_weights(classifier)
                self._best_accuracy, self._best_step = max(robust, self._best_accuracy), step_count
        self._rows.append([step_count, clean, robust, cost])
        has_overfit = (
            attack_gap > self.max_attack_gap or robust < self._best_accuracy - self.max_accuracy_drop
        )
        if has_overfit and progress < 1:
            self.method.strengthen_attack()
        if is_candidate and not is_best and (has_overfit or progress == 1):
            load_weights(classifier, self._best_weights)
            average.reset_average()
        self.seconds = max(self.seconds, time.perf_counter() - start_time)

    def get_curve(self) -> ValidationCurve | None:
        if not self._rows:
            return None
        steps, clean, robust, _ = torch.tensor(self._rows, dtype=torch.float64).T
        return ValidationCurve(
            steps.long(), clean.float(), robust.float(), len(self.data), self.method.metric_title
        )

    def get_metadata(self) -> dict[str, int]:
        return {"weights from step": self._best_step} if self._best_weights else {}

    def get_state(self) -> State:
        """Return a checkpoint. Its keys are part of the stored format."""
        numbers = {"rows": self._rows, "best accuracy": self._best_accuracy, "best step": self._best_step}
        tensors = {key: torch.tensor(value, dtype=torch.float64) for key, value in numbers.items()}
        return tensors | prefix_keys(best=self._best_weights)

    def load_state(self, state: State) -> None:
        self._rows, self._best_weights = state["rows"].tolist(), select_prefix(state, "best")
        self._best_accuracy, self._best_step = float(state["best accuracy"]), int(state["best step"])

    def _measure_accuracies(self, checks_attack: bool) -> tuple[float, float, float, int]:
        evaluator = self.model.evaluator
        pass_count = evaluator.forward_passes + evaluator.backward_passes
        clean = float(measure_correct(self.model, self.data).double().mean())
        robust = float(measure_robust(self.model, self.data, self.method).double().mean())
        attack_gap = 0.0
        if checks_attack and clean - robust > self.max_attack_gap:
            attack_gap = measure_accuracy(self.model, self.data, self.method.compute_trained_mask) - robust
        return clean, robust, attack_gap, evaluator.forward_passes + evaluator.backward_passes - pass_count
