"""The loop that updates the weights."""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from feint.errors import InputError
from feint.io.checkpoints import State, prefix_keys, select_prefix
from feint.jobs.runner import StepStatus
from feint.metrics import History
from feint.rng import create_generator, reseed
from feint.training.batches import BatchLoader
from feint.training.methods import Batch, TrainingMethod
from feint.training.monitoring import ValidationMonitor
from feint.training.schedule import Schedule
from feint.training.trainable_models import TrainableModel, copy_weights, load_weights
from feint.training.weight_updates import OptimizerConfig, WeightAverage, WeightOptimizer

DIVERGENCE_CHECK_INTERVAL = 100  # in steps; a check synchronizes with the device
CURVE_BLOCK_SIZE = 1024  # in steps; a run with a time budget has no known length
VALIDATION_COST = 4  # of one validation image, in training images
RESERVED_VALIDATION_COUNT = 1.5  # of a time budget: the last validation, and the comparison with the start


class TrainingFailedError(InputError):
    """Training diverged or made the model worse; a lower `lr` may succeed."""


class TrainingLoop:
    """Trains `model` in place. A step's randomness depends only on the seed and its index.

    Args:
        model: The model.
        method: The loss.
        schedule: The run's length and learning rate.
        batches: The training images.
        config: The optimizer and the weight average.
        monitor: Validates the weights during the run.
        get_seconds: The clock of `schedule.time_budget`.
    """

    def __init__(
        self,
        model: TrainableModel,
        method: TrainingMethod,
        schedule: Schedule,
        batches: BatchLoader,
        config: OptimizerConfig,
        monitor: ValidationMonitor | None = None,
        get_seconds: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.model, self.method, self.schedule, self.batches = model, method, schedule, batches
        self.classifier, self.distributed = model.classifier, batches.distributed
        self.monitor, self.get_seconds = monitor, get_seconds
        self._validation_steps = VALIDATION_COST * len(monitor.data) / batches.batch_size if monitor else 0.0
        if monitor and schedule.time_budget:  # the schedules would skip the time that validation takes
            monitor.min_interval_steps = max(monitor.min_interval_steps, round(4 * self._validation_steps))
        self.optimizer = WeightOptimizer(self.classifier, config)
        self.average = WeightAverage(self.classifier, config.weight_average)
        self.curve = torch.empty(0, 2, device=batches.device)  # loss and accuracy
        self.completed_steps, self.progress, self.start_seconds = 0, 0.0, 0.0
        # An attention mask may hold infinities from the start.
        state = self.classifier.state_dict()
        self._finite_names = [name for name, tensor in state.items() if tensor.isfinite().all()]

    def generate_steps(self) -> Iterator[StepStatus]:
        """Take the remaining steps, yielding after each, and leave the model in eval mode."""
        distributed, monitor = self.distributed, self.monitor
        compute_loss: nn.Module = _LossModule(self.model, self.method)
        if distributed.world_size > 1:
            # Many networks have parameters that only some modes use, such as Inception's auxiliary head.
            group = distributed.get_group(self.classifier.get_first_weight())
            compute_loss = DistributedDataParallel(
                compute_loss, process_group=group, find_unused_parameters=True
            )
        if not self.completed_steps:
            if monitor:
                monitor.validate_weights(0, 0.0, self.average)
            self.start_seconds = self.get_seconds()
        while (start := self.progress) < 1:
            self._run_step(compute_loss, start, end := self._compute_next_progress())
            is_due = monitor and monitor.is_due(self.completed_steps, start, end, self.batches.batch_size)
            if is_due or self.completed_steps % DIVERGENCE_CHECK_INTERVAL == 1:
                self.check_finite()
            if monitor and is_due:
                monitor.validate_weights(self.completed_steps, end, self.average)
            yield StepStatus(end, end == 1)
        self.check_finite()
        self.average.apply_average()
        self.classifier.eval().zero_grad()
        if distributed.world_size > 1:  # each process has its own BatchNorm statistics
            weights = distributed.run_and_broadcast(lambda: copy_weights(self.classifier))
            load_weights(self.classifier, weights)

    def get_history(self) -> History:
        return History(*self.curve[: self.completed_steps].cpu().split(1, dim=1))

    def is_finite(self) -> bool:
        state = self.classifier.state_dict()
        tensors = [self.curve[self.completed_steps - 1], *(state[name] for name in self._finite_names)]
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())

    def check_finite(self) -> None:
        if not all(self.distributed.all_gather(self.is_finite())):
            raise TrainingFailedError(
                f"Training diverged by step {self.completed_steps}: the loss or a weight is not finite. "
                f"Try an lr below {self.schedule.lr:g}."
            )

    def gather_state(self) -> State:
        """Return a checkpoint. This is a collective call. Its keys are part of the stored format."""
        local_state = {key: tensor.cpu() for key, tensor in self.method.get_state().items()}
        methods = {
            f"method{rank}": state for rank, state in enumerate(self.distributed.all_gather(local_state))
        }
        if not self.distributed.is_main_process:
            return {}
        monitor = self.monitor.get_state() if self.monitor else {}
        state = prefix_keys(
            model=self.classifier.state_dict(), average=self.average.state, monitor=monitor, **methods
        )
        return state | {
            "optimizer": self.optimizer.get_state(),
            "curve": self.curve[: self.completed_steps],
            "clock": torch.tensor([self.progress, self.start_seconds], dtype=torch.float64),
            "fingerprints": self.batches.fingerprints,
        }

    def load_state(self, state: State) -> None:
        self.completed_steps, self.curve = len(state["curve"]), state["curve"].to(self.curve, copy=True)
        self.progress, self.start_seconds = state["clock"].tolist()
        self.batches.fingerprints = state["fingerprints"]
        load_weights(self.classifier, select_prefix(state, "model"))
        self.optimizer.load_state(state["optimizer"])
        self.average.load_state(select_prefix(state, "average"))
        self.method.load_state(select_prefix(state, f"method{self.distributed.rank}"))
        if self.monitor:
            self.monitor.load_state(select_prefix(state, "monitor"))

    def _compute_next_progress(self) -> float:
        def compute_progress() -> float:
            step_count, seconds, reserve = self.completed_steps + 1, self.get_seconds(), 0.0
            if self.monitor and (budget := self.schedule.time_budget):
                # The first validation is no estimate: an attack on an untrained model ends early.
                estimate = self._validation_steps * (seconds - self.start_seconds) / step_count
                reserve = max(RESERVED_VALIDATION_COUNT * self.monitor.seconds, min(estimate, budget / 4))
            return max(
                self.progress,
                self.schedule.compute_progress(step_count, self.start_seconds, seconds, reserve),
            )

        return (
            self.distributed.run_and_broadcast(compute_progress)
            if self.schedule.time_budget
            else compute_progress()
        )

    def _run_step(self, compute_loss: nn.Module, start: float, end: float) -> None:
        step = self.completed_steps
        generator = create_generator(self.batches.seed, self.distributed.rank, step)
        images, labels = self.batches.load_batch(step, generator)
        reseed(generator.initial_seed() + 1, self.batches.device)
        self.model.set_train_mode()
        loss, accuracy = compute_loss(images, labels, end)
        self.optimizer.update_weights(loss, self.schedule.compute_lr(start, end))
        self.average.update_average(end - start)
        if step == len(self.curve):
            self.curve = torch.cat([self.curve, self.curve.new_empty(CURVE_BLOCK_SIZE, 2)])
        self.curve[step] = torch.stack([loss.detach(), accuracy]) / self.distributed.world_size
        self.distributed.all_reduce_sum(self.curve[step])
        self.completed_steps, self.progress = step + 1, end


class _LossModule(nn.Module):
    """A step's attack and loss as one forward pass, as `DistributedDataParallel` requires."""

    def __init__(self, model: TrainableModel, method: TrainingMethod) -> None:
        super().__init__()
        self.model, self.method = model, method
        self.classifier = model.classifier  # registers its parameters

    def forward(self, images: Tensor, labels: Tensor, progress: float) -> tuple[Tensor, Tensor]:
        loss, logits = self.method.compute_loss(self.model, Batch(images, labels), progress)
        if not loss.requires_grad:
            raise InputError(
                "The model's outputs have no gradient with respect to its trainable weights. "
                "Remove no_grad or detach from its forward method."
            )
        return loss, (logits.argmax(1) == labels).float().mean()
