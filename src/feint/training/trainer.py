"""The attempts of one run: plan, train, verify against the initial weights, and retry once."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from feint.data.dataset import Data
from feint.data.selection import sample_indices
from feint.errors import InputError
from feint.execution.evaluator import Evaluator
from feint.io.checkpoints import State
from feint.jobs.lifecycle import Job
from feint.training.augmentation import Augmentation
from feint.training.batches import BatchLoader
from feint.training.config import Attempt, TrainingConfig
from feint.training.fine_tuning import MIN_TRIAL_IMAGES, FineTuningProbe, is_trained
from feint.training.format_1 import migrate_state
from feint.training.head_scaling import scale_head
from feint.training.loop import TrainingFailedError, TrainingLoop
from feint.training.methods import RobustTraining
from feint.training.monitoring import ValidationMonitor
from feint.training.record import TrainingRecord
from feint.training.sampling import Sampling
from feint.training.trainable_models import (
    TrainableModel,
    cast_tensors,
    copy_weights,
    find_batch_norms,
    load_weights,
)
from feint.training.validation import (
    MAX_VALIDATION_IMAGES,
    MIN_VALIDATION_IMAGES,
    RegressionCheck,
)

HEAD_SAMPLE_SIZE = 32


@dataclass(frozen=True)
class DataSplit:
    training_indices: Tensor  # of the job's data
    validation: Data
    validation_weights: Tensor  # one per image


@dataclass
class Trainer:
    """Trains the evaluator's model in place, and retries once if that made it worse."""

    job: Job
    config: TrainingConfig
    evaluator: Evaluator
    dtypes: dict[str, torch.dtype]  # the caller's, of its half-precision tensors
    sampling: Sampling
    augmentation: Augmentation
    split: DataSplit

    def __post_init__(self) -> None:
        data, indices = self.job.data, self.split.training_indices
        assert data.labels is not None
        sample = data[indices[sample_indices(data.labels[indices], HEAD_SAMPLE_SIZE)]]
        is_attacked = isinstance(self.config.method, RobustTraining)
        self.head_scale = scale_head(self.evaluator, sample, is_attacked=is_attacked)
        self.initial_weights = copy_weights(self.evaluator.classifier)

    def train_model(self, defaults: Attempt) -> TrainingRecord:
        """Return the curves, and the settings that the run chose."""
        if state := self.job.resume_state():
            attempt = defaults.with_state(state)
            self._check_resumable(attempt)
        else:
            attempt = self.job.run.distributed.run_and_broadcast(self._plan_attempt)
        try:
            return self._run_attempt(attempt, state)
        except TrainingFailedError:
            load_weights(self.evaluator.classifier, self.initial_weights)
            if (
                retry := self.job.run.distributed.run_and_broadcast(lambda: self._plan_retry(attempt))
            ) is None:
                raise
        return self._run_attempt(retry, None)

    def _plan_attempt(self) -> Attempt:
        config, indices = self.config, self.split.training_indices
        attempt = Attempt(config.schedule.lr, self.job.run.distributed.world_size, excludes_validation=True)
        if len(indices) < MIN_TRIAL_IMAGES:
            return attempt
        probe = FineTuningProbe(
            self.job, self.evaluator, indices, config.schedule, config.trials, config.updates
        )
        lr, freezes_batch_norm = probe.select_hyperparameters(adapts_lr=config.adapts_lr)
        return replace(
            attempt, lr=lr, freezes_batch_norm=freezes_batch_norm, eps_delay=probe.select_eps_delay()
        )

    def _plan_retry(self, attempt: Attempt) -> Attempt | None:
        """Lower a default `lr`, and freeze trained BatchNorm statistics, which drift at any `lr`."""
        if (time_budget := self.config.schedule.time_budget) and self.job.seconds > time_budget / 2:
            return None
        lr = self.config.retry_lr_factor * attempt.lr if self.config.adapts_lr else attempt.lr
        can_freeze = bool(find_batch_norms(self.evaluator.classifier)) and is_trained(self.evaluator)
        retry = replace(attempt, lr=lr, freezes_batch_norm=attempt.freezes_batch_norm or can_freeze)
        return None if attempt.is_retry or retry == attempt else replace(retry, is_retry=True)

    def _check_resumable(self, attempt: Attempt) -> None:
        run, lr = self.job.run, self.config.schedule.lr
        assert run.checkpoint is not None
        if attempt.process_count != run.distributed.world_size:
            raise InputError(
                f"{run.checkpoint.file} was written with a process count of {attempt.process_count}, but "
                f"this run has {run.distributed.world_size}. Resume with "
                f"--nproc-per-node={attempt.process_count}, or delete the file."
            )
        if not self.config.adapts_lr and attempt.lr != lr:
            raise InputError(
                f"{run.checkpoint.file} is from a run whose default lr was lowered to {attempt.lr:g}; got "
                f"lr={lr:g}. Omit lr to resume, or delete the file."
            )

    def _run_attempt(self, attempt: Attempt, state: State | None) -> TrainingRecord:
        job, classifier, distributed = self.job, self.evaluator.classifier, self.job.run.distributed
        model, monitor = TrainableModel(self.evaluator, attempt.freezes_batch_norm), None
        method, schedule = replace(self.config.method), replace(self.config.schedule, lr=attempt.lr)
        excludes_validation = attempt.excludes_validation or method.selects_weights
        indices = self.split.training_indices if excludes_validation else torch.arange(len(job.data))
        metadata: dict[str, Any] = {"lr": attempt.lr, "training images": len(indices)}
        if isinstance(method, RobustTraining):
            method.delay_fraction = attempt.eps_delay if method.delays_warmup else 0.0
            metadata |= {"augment": self.augmentation.description, "eps delay": method.delay_fraction}
            monitor = (
                ValidationMonitor(model, method, self.split.validation, distributed)
                if excludes_validation
                else None
            )
        batch_size, device = schedule.batch_size, self.evaluator.device
        batches = BatchLoader(
            job.data, indices, batch_size, job.seed, device, self.sampling, distributed, self.augmentation
        )
        loop = TrainingLoop(
            model, method, schedule, batches, self.config.updates, monitor, lambda: job.seconds
        )
        if state:
            loop.load_state(migrate_state(state, loop))

        def gather_state() -> State | None:
            checkpoint = loop.gather_state() | attempt.get_state()
            return checkpoint if loop.is_finite() else None

        job.run_steps(loop.generate_steps(), gather_state, "Training", 1, gathers_state=True)
        # Verify the values that the caller gets: rounding to float16 can overflow, or undo small updates.
        cast_tensors(classifier, self.dtypes)
        cast_tensors(classifier, dict.fromkeys(self.dtypes, torch.float32))
        loop.check_finite()
        can_lower_lr = self.config.adapts_lr and not attempt.is_retry
        check = RegressionCheck(model, method, self.initial_weights, is_strict=can_lower_lr)
        distributed.run_and_broadcast(lambda: self._verify_weights(check, attempt.lr))
        classifier.training_fingerprints = torch.cat([classifier.training_fingerprints, batches.fingerprints])
        metadata |= {"steps": loop.completed_steps} | method.get_metadata()
        metadata |= monitor.get_metadata() if monitor else {}
        metadata |= {"head scale": self.head_scale} if self.head_scale != 1 else {}
        metadata |= {"BatchNorm statistics": "frozen"} if model.frozen_layers else {}
        return TrainingRecord(
            loop.get_history(), metadata, validation=monitor.get_curve() if monitor else None
        )

    def _verify_weights(self, check: RegressionCheck, lr: float) -> None:
        advice = ". Try a lower lr, and check the labels."
        if isinstance(check.method, RobustTraining):
            advice = ", and robust accuracy did not rise. Try a lower lr or eps, or more steps."
            if not check.has_changed_weights():
                raise InputError(f"Training with lr={lr:g} changed no weight. Try a higher lr or eps.")
        checked = [(self.split.validation, self.split.validation_weights)]
        if len(self.split.validation) < MIN_VALIDATION_IMAGES:  # too few for a significant difference
            indices = self.split.training_indices[:MAX_VALIDATION_IMAGES]
            checked.append((self.job.data[indices], self.sampling.get_weights(indices)))
        for data, weights in checked:
            if len(data) and (regression := check.describe_regression(data, weights)):
                raise TrainingFailedError(
                    f"Training with lr={lr:g} made the model worse: {regression}{advice}"
                )
