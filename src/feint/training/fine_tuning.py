"""Short trials that adapt the default `lr` and the BatchNorm mode to a pretrained model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from feint.execution.evaluator import Evaluator
from feint.jobs.lifecycle import Job
from feint.progress import track_progress
from feint.rng import create_generator
from feint.training.batches import BatchLoader
from feint.training.loop import TrainingFailedError, TrainingLoop
from feint.training.methods import TrainingMethod
from feint.training.schedule import Schedule
from feint.training.trainable_models import TrainableModel, copy_weights, find_batch_norms, load_weights
from feint.training.validation import (
    NOISE_Z_SCORE,
    SIGNIFICANT_Z_SCORE,
    beats_majority_class,
    compute_z_score,
    measure_correct,
    retains_accuracy,
)
from feint.training.weight_updates import OptimizerConfig

MIN_TRIAL_IMAGES = 4
NORMALIZATION_LAYERS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class TrialConfig:
    """The hyperparameters of the trials.

    Attributes:
        lr_factors: The multiples of the default `lr` to try, in this order.
        lr_margin: Scales a lowered `lr`, since a sensitive model loses more in the run than in its trial.
        max_scored_images: The most images that a trial is scored on.
        length_divisor: The run's steps per trial step.
        step_range: The minimum and maximum steps of a trial.
        max_warmup_fraction: The largest fraction of a trial that the warmup takes.
        min_relearning_steps: The minimum step count at which a run can relearn the model and skips trials.
        max_relearning_weights: The most weights per training image with which it can.
        pretrained_eps_delay: The part of the run without an attack, for a pretrained model on a new task.
        untrained_eps_delay: The same for an untrained model.
    """

    lr_factors: tuple[float, ...] = tuple(4.0**-power for power in range(6))
    lr_margin: float = 0.5
    max_scored_images: int = 128
    length_divisor: int = 25
    step_range: tuple[int, int] = (10, 50)
    max_warmup_fraction: float = 0.5
    min_relearning_steps: int = 300
    max_relearning_weights: int = 100
    pretrained_eps_delay: float = 0.25
    untrained_eps_delay: float = 0.05


@dataclass
class FineTuningProbe:
    """Runs trials of standard training on `indices` of `job.data`, and restores the weights after each."""

    job: Job
    evaluator: Evaluator
    indices: Tensor
    schedule: Schedule
    config: TrialConfig
    updates: OptimizerConfig

    def __post_init__(self) -> None:
        self._classifier, self._model = self.evaluator.classifier, TrainableModel(self.evaluator)
        self._initial_weights = copy_weights(self._classifier)
        order = self.indices[torch.randperm(len(self.indices), generator=create_generator(self.job.seed))]
        scored_count = min(len(order) // 2, self.config.max_scored_images)
        self._scored, self._trial_indices = self.job.data[order[:scored_count]], order[scored_count:]
        self._initial_correct = measure_correct(self._model, self._scored)
        self._is_accurate = beats_majority_class(self._initial_correct, self._scored)
        self._is_pretrained = self._is_accurate or _has_trained_normalization(self._classifier)

    def select_eps_delay(self) -> float:
        """Return the fraction of the run in which a model learns the task before it is attacked."""
        if self._is_accurate:
            return 0.0
        return self.config.pretrained_eps_delay if self._is_pretrained else self.config.untrained_eps_delay

    def select_hyperparameters(self, *, adapts_lr: bool) -> tuple[float, bool]:
        """Return the `lr`, and whether to freeze the BatchNorm statistics."""
        lr, needs_freezing = self.schedule.lr, self._needs_frozen_batch_norm()
        if adapts_lr and self._is_pretrained and not self._can_relearn():
            return self._select_lr(needs_freezing), needs_freezing
        # With frozen statistics, training is stable only at a much lower `lr`.
        return lr, needs_freezing and retains_accuracy(self._run_trial(lr, True), self._initial_correct)

    def _needs_frozen_batch_norm(self) -> bool:
        """Return whether the model loses accuracy with batch statistics in place of the running ones."""
        assert self._scored.labels is not None
        batch_norms = find_batch_norms(self._classifier)
        if not batch_norms or not self._is_accurate:
            return False
        for layer in batch_norms:
            layer.train()
        batch_count = max(1, len(self._scored) // self.schedule.batch_size)
        with torch.no_grad():
            logits = [
                self.evaluator.compute_training_logits(self._scored.take(indices).to(self.evaluator.device))
                for indices in torch.arange(len(self._scored)).tensor_split(batch_count)
            ]
        load_weights(self._classifier.eval(), self._initial_weights)
        correct = torch.cat(logits).argmax(1).cpu() == self._scored.labels
        is_significant = compute_z_score(self._initial_correct, correct) < -SIGNIFICANT_Z_SCORE
        return is_significant and not retains_accuracy(correct, self._initial_correct)

    def _select_lr(self, freezes_batch_norm: bool) -> float:
        """Return the highest `lr` whose trial retains the best accuracy so far.

        The initial accuracy alone is no reference, since a pretrained backbone with a new head is at chance.
        """
        best, trials = self._initial_correct, dict[float, Tensor]()
        with track_progress("Learning rate trials", len(self.config.lr_factors), self.job.progress) as report:
            for factor in self.config.lr_factors:
                lr = factor * self.schedule.lr
                trials[lr] = correct = self._run_trial(lr, freezes_batch_norm)
                report(len(trials))
                best = max(best, correct, key=lambda mask: int(mask.sum()))
                if self._is_accurate and retains_accuracy(correct, best):
                    return lr if factor == 1 else self.config.lr_margin * lr
        candidates = (
            lr
            for lr, correct in trials.items()
            if retains_accuracy(correct, best) or compute_z_score(correct, best) <= NOISE_Z_SCORE
        )
        return max(candidates, default=min(trials))

    def _can_relearn(self) -> bool:
        weight_count = sum(weight.numel() for weight in self._classifier.parameters())
        image_count = min(len(self.job.data), self.schedule.steps * self.schedule.batch_size)
        is_long = self.schedule.steps >= self.config.min_relearning_steps
        return is_long and weight_count <= self.config.max_relearning_weights * image_count

    def _run_trial(self, lr: float, freezes_batch_norm: bool) -> Tensor:
        run, (min_steps, max_steps) = self.schedule, self.config.step_range
        steps = min(max(min_steps, run.steps // self.config.length_divisor), max_steps, run.steps)
        warmup_fraction = min(run.warmup_fraction * run.steps / steps, self.config.max_warmup_fraction)
        schedule = Schedule(steps, run.batch_size, lr, run.decay, warmup_fraction)
        model = TrainableModel(self.evaluator, freezes_batch_norm)
        batches = BatchLoader(
            self.job.data, self._trial_indices, run.batch_size, self.job.seed, self.evaluator.device
        )
        try:
            for _ in TrainingLoop(model, TrainingMethod(), schedule, batches, self.updates).generate_steps():
                pass
            return measure_correct(model, self._scored)
        except TrainingFailedError:
            return torch.zeros_like(self._initial_correct)
        finally:
            load_weights(self._classifier, self._initial_weights)


def is_trained(evaluator: Evaluator) -> bool:
    """Return whether the model shows evidence of training that does not depend on any labels."""
    classifier, probabilities = evaluator.classifier, evaluator.profile.probe_logits.softmax(1)
    # A random initialization gives nearly uniform probabilities.
    is_confident = float(probabilities.amax(1).mean()) > (1 + 1 / probabilities.shape[1]) / 2
    return is_confident or len(classifier.training_fingerprints) > 0 or _has_trained_normalization(classifier)


def _has_trained_normalization(model: nn.Module) -> bool:
    """A normalization layer's scale is initialized to one value for all channels."""
    scales = (module.weight for module in model.modules() if isinstance(module, NORMALIZATION_LAYERS))
    return any(scale is not None and scale.min() != scale.max() for scale in scales)
