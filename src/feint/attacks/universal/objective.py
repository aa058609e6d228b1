"""The objective of a universal perturbation or patch: the expected loss over a dataset."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.batch_state import BatchState
from feint.attacks.ensemble import Ensemble
from feint.attacks.initialization import Initialization, initialize_perturbation
from feint.attacks.loop import Objective, OptimizationLoop
from feint.attacks.universal.application import PerturbedBatch, Stage
from feint.attacks.universal.file_resize import get_file_bound, list_search_resizes
from feint.attacks.universal.presets import UniversalAttack
from feint.class_names import UNTARGETED
from feint.criteria import Misclassification
from feint.data.dataset import Data
from feint.devices import move_to_device
from feint.distributed import DistributedContext
from feint.execution.backends.cuda.steps import Values
from feint.io.checkpoints import State
from feint.optimizers import StepOutput, select_rows
from feint.rng import create_generator
from feint.threat_models import ThreatModel, broadcast_rows

MAX_BATCH_PIXELS = 1 << 22
IMAGES_PER_ACTIVE_ROW = 4  # the smallest default batch size; it sets how many targets share a batch
_VALIDATION_STREAM = 2


@dataclass(frozen=True)
class UniversalProblem:
    """What is searched for: one perturbation of `shape` per target, within `eps`, and zero outside `mask`."""

    data: Data
    targets: Tensor
    shape: tuple[int, ...]
    threat_model: ThreatModel
    eps: float
    init: Initialization
    seed: int
    mask: Tensor | None = None  # [targets, C, H, W]


class UniversalObjective(Objective):
    """Steps each perturbation on freshly sampled images, and stores the best one in `best_delta`.

    All bookkeeping is on the CPU, so a step never synchronizes with the device. All processes sample the
    same images, and each computes the gradients of its shard.
    """

    def __init__(
        self,
        attack: UniversalAttack,
        problem: UniversalProblem,
        ensemble: Ensemble,
        distributed: DistributedContext,
    ) -> None:
        self.attack, self.problem, self.ensemble, self.distributed = attack, problem, ensemble, distributed
        self.evaluator, self.generator = ensemble.primary, create_generator(problem.seed)
        self._step_generator = torch.Generator()
        data, target_count = problem.data, len(problem.targets)
        self.best_delta = torch.zeros(target_count, *problem.shape)
        self.is_image_used = torch.zeros(len(data), dtype=torch.bool)
        self._used_image_count = torch.zeros(target_count)
        self._best_rate = torch.full((target_count,), -1.0)
        self._stalled_count = torch.zeros(target_count, dtype=torch.long)
        self._step_scale = torch.ones(target_count)
        self._labels = torch.full((len(data),), -1) if data.labels is None else data.labels.clone()
        self._read_images = data.create_batch_reader(self.evaluator.device)
        self._file_bound = get_file_bound(problem.threat_model, problem.eps)  # 0 below one 8-bit level
        files = data.files if attack.follows_files and self._file_bound else None
        self._resizes = (
            [resize.to(self.evaluator.device) for resize in list_search_resizes(files)] if files else []
        )
        self._round_steps, self._round_batch_sizes = torch.tensor(attack.schedule.rounds).T
        self._round_ends = self._round_steps.cumsum(0)
        pixel_count = data.pixels.shape[1:].numel()
        self._max_batch_size = max(self.evaluator.batch_size, MAX_BATCH_PIXELS // pixel_count)
        order = torch.randperm(len(data), generator=self.generator)
        self._is_validated = len(attack.schedule.rounds) > 1
        split = attack.stopping.split_indices(order) if self._is_validated else (order, order[:0])
        self._training_indices, self._validation_indices = split
        self._mask = None if problem.mask is None else problem.mask.to(self.evaluator.device)
        if problem.threat_model.is_built_in and not attack.is_transfer and distributed.world_size == 1:
            self.graph_evaluator = self.evaluator

    def create_loop(self) -> OptimizationLoop:
        threat_model, count = self.problem.threat_model, len(self.problem.targets)
        capacity = max(1, self._max_batch_size // IMAGES_PER_ACTIVE_ROW)
        return OptimizationLoop(self, threat_model, self.attack.optimizer, count, capacity)

    def estimate_progress(self, state: BatchState) -> float:
        """Return the sum of the completed fractions of the rows of `state`."""
        fractions = self._used_image_count[state.indices] / self.attack.schedule.expected_image_count
        return float(fractions.clamp(max=0.95).sum())

    def get_state(self) -> State:
        """Return a checkpoint. Its keys are part of the stored format."""
        return {
            "best": self.best_delta,
            "seen": self.is_image_used,
            "_labels": self._labels,
            "_best_score": self._best_rate,
            "_idle_rounds": self._stalled_count,
            "step_scale": self._step_scale,
            "images_used": self._used_image_count,
            "draws": self.generator.get_state(),
        }

    def load_state(self, checkpoint: State) -> None:
        for key, tensor in self.get_state().items():
            tensor.copy_(checkpoint.get(key, tensor))  # format 1 has no step scale
        self.generator.set_state(checkpoint["draws"].clone())

    def initialize_perturbation(self, indices: Tensor) -> Tensor:
        problem, shape = self.problem, (len(indices), *self.problem.shape)
        delta = initialize_perturbation(
            problem.init, indices, shape, problem.eps, problem.threat_model, self.generator
        )
        delta = move_to_device(delta, self.evaluator.device)
        tiling = self.attack.tiling
        return tiling.average_tiles(delta) if tiling and isinstance(problem.init, str) else delta

    def project_perturbation(self, delta: Tensor, state: BatchState) -> Tensor:
        return self._project(delta, state.indices, (self.attack.overshoot or 1) * self.problem.eps)

    def count_row_images(self, state: BatchState) -> int:
        return int(self._round_batch_sizes[self._find_rounds(state)[0]].max())

    def sample_inputs(self, state: BatchState) -> Values:
        """Sample images for each row. The per-image tensors are those of this process's shard."""
        attack, indices, targets = self.attack, state.indices, self.problem.targets[state.indices]
        rounds, remaining_fraction = self._find_rounds(state)
        batch_sizes = self._round_batch_sizes[rounds]
        self._used_image_count[indices] += batch_sizes
        used_count, rows = (
            self._used_image_count[indices],
            torch.arange(len(indices)).repeat_interleave(batch_sizes),
        )
        image_indices, criterion = self._sample_images(targets[rows])
        step_seed = int(torch.randint(2**62, (), generator=self.generator))
        generator = self._step_generator
        if not attack.is_transfer:
            generator = attack.application.transform.select_generator(generator, self.evaluator.device)
        shard = self.distributed.select_local(torch.arange(len(rows)))
        temperature = self.evaluator.logit_scale * attack.schedule.compute_temperature(used_count)
        return {
            "generator": generator.manual_seed(step_seed + self.distributed.rank),
            "resize": self._resizes[step_seed % len(self._resizes)] if self._resizes else None,
            "is_weak": attack.application.is_weak(remaining_fraction[rows], self._best_rate[indices[rows]]),
            "is_tied": attack.tiling and attack.tiling.find_tied_rows(targets != UNTARGETED, used_count),
            "batch_sizes": batch_sizes,
            "step_size": attack.schedule.compute_step_size(remaining_fraction) * self._step_scale[indices],
            "rows": rows[shard],
            "remaining_fraction": remaining_fraction[rows[shard]],
            "temperature": temperature[rows[shard]],
            "classes": criterion.classes[shard],
            "targeted": criterion.targeted[shard],
            "image_indices": image_indices[shard],
            # Read here, a batch from disk is decoded while the device still works on the previous step.
            "first_images": self._read_images(image_indices[shard[: self._max_batch_size]]),
        }

    def evaluate_batch(self, state: BatchState, step_inputs: Values) -> StepOutput:
        attack, indices, device = self.attack, state.indices, self.evaluator.device
        delta = self._get_feasible_delta(state)
        gradient, loss, success = self._compute_batch_means(delta, step_inputs)
        if attack.penalty:
            gradient += attack.penalty * delta
            loss = loss + attack.penalty / 2 * delta.square().flatten(1).sum(1)
        gradient = self._apply_mask(gradient, indices)
        if attack.tiling:
            is_tied = move_to_device(step_inputs["is_tied"], device)
            gradient = select_rows(is_tied, attack.tiling.average_tiles(gradient), gradient)
            gradient = self._apply_mask(gradient, indices)
        return StepOutput(loss, success, gradient, move_to_device(step_inputs["step_size"], device))

    def collect_finished(self, state: BatchState) -> Tensor:
        is_finished: Tensor = state.step_count >= self._round_ends[-1]
        if rows := (torch.isin(state.step_count, self._round_ends) | is_finished).nonzero()[:, 0].tolist():
            for evaluator in self.ensemble.evaluators:
                evaluator.recover_from_overflow()
            delta, retries = self._get_feasible_delta(state), self.attack.schedule.retries
            for row in rows:
                index = int(state.indices[row])
                is_finished[row] |= self._finish_round(index, delta[row])
                if 0 < (stalled_count := int(self._stalled_count[index])) <= len(retries):
                    from_zero, self._step_scale[index] = retries[stalled_count - 1]
                    state.delta[row] = 0 if from_zero else self.best_delta[index]
        return is_finished

    def _find_rounds(self, state: BatchState) -> tuple[Tensor, Tensor]:
        """Return each row's round, and the fraction of it that remains."""
        # A run that resumes on another device can be past the end of that device's schedule.
        step_count = state.step_count.clamp_max(int(self._round_ends[-1]) - 1)
        rounds = torch.bucketize(step_count, self._round_ends, right=True)
        return rounds, (self._round_ends[rounds] - step_count) / self._round_steps[rounds]

    def _compute_batch_means(self, delta: Tensor, inputs: Values) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's mean gradient, loss and success on its images."""
        device, resize, generator = self.evaluator.device, inputs["resize"], inputs["generator"]
        delta = resize.render_perturbation(delta, self._file_bound) if resize else delta
        gradient, sums = torch.zeros_like(delta), torch.zeros(2, len(delta), device=device)
        for start in range(0, len(inputs["rows"]), self._max_batch_size):
            batch = slice(start, start + self._max_batch_size)
            rows, scale = (move_to_device(inputs[name][batch], device) for name in ("rows", "temperature"))
            criterion = Misclassification(inputs["classes"][batch], inputs["targeted"][batch]).to(device)
            images = self._read_images(inputs["image_indices"][batch]) if start else inputs["first_images"]
            stage = Stage(inputs["remaining_fraction"][batch], inputs["is_weak"])
            perturbed = self.attack.application.perturb_batch(images, delta[rows], stage, generator)
            logits, image_gradient = self._compute_gradient(perturbed, criterion, scale, generator)
            gradient.index_add_(0, rows, perturbed.backpropagate(image_gradient))
            losses = self.attack.loss.compute_loss(logits, criterion.classes, criterion, scale)
            sums.index_add_(1, rows, torch.stack([losses, criterion.is_adversarial(logits.argmax(1))]))
        self.distributed.all_reduce_sum(gradient, sums)
        gradient = resize.backpropagate(gradient) if resize else gradient
        batch_sizes = move_to_device(inputs["batch_sizes"], device)
        mean_loss, mean_success = sums / batch_sizes
        return gradient / broadcast_rows(batch_sizes, gradient), mean_loss, mean_success

    def _compute_gradient(
        self, batch: PerturbedBatch, criterion: Misclassification, scale: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the input gradient of the model, or of the ensemble under input diversity."""

        def compute_loss(logits: Tensor, rows: slice) -> Tensor:
            loss = batch.loss or self.attack.loss
            return loss.compute_loss(logits, criterion.classes[rows], criterion[rows], scale[rows])

        if not self.attack.is_transfer:
            return self.evaluator.compute_input_gradient(batch.inputs, compute_loss)
        # Keep the attack's own loss: under a logit loss, easy images would dominate the mean gradient.
        logit_scale = self.evaluator.logit_scale
        logits, gradients = self.ensemble.compute_member_gradients(
            batch.inputs, lambda outputs, rows: compute_loss(outputs * logit_scale, rows), generator
        )
        return logits, gradients.mean(0)

    def _sample_images(self, targets: Tensor) -> tuple[Tensor, Misclassification]:
        choices = torch.randint(len(self._training_indices), (2, len(targets)), generator=self.generator)
        indices, replacements = self._training_indices[choices]
        if self.attack.resamples_target_class and (labels := self.problem.data.labels) is not None:
            indices = torch.where(labels[indices] == targets, replacements, indices)
        self.is_image_used[indices] = True
        labels = self._get_labels(indices) if (targets == UNTARGETED).any() else targets
        return indices, Misclassification.from_targets(targets, labels)

    def _get_labels(self, indices: Tensor) -> Tensor:
        """Return the labels; for unlabeled data the model's predictions, computed on first use."""
        if len(unknown := indices[self._labels[indices] < 0].unique()):
            self._labels[unknown] = self.evaluator.predict_classes(self.problem.data.take(unknown))
        return self._labels[indices]

    def _finish_round(self, index: int, delta: Tensor) -> bool:
        """Store `delta` if it is the best for target `index` so far, and return whether to stop."""
        if not self._is_validated:
            self.best_delta[index] = delta
            return True
        stopping = self.attack.stopping
        rate = self._compute_validation_rate(self.problem.targets[index], delta)
        gain = rate - float(self._best_rate[index])
        # Validation is noisy and later rounds are longer, so the later round wins a near tie.
        if gain > -stopping.min_gain * rate / 2:
            self.best_delta[index] = delta
        self._best_rate[index] += max(gain, 0)
        self._stalled_count[index] = 0 if gain > stopping.min_gain else self._stalled_count[index] + 1
        return stopping.should_stop(
            rate, self._best_rate[index], self._stalled_count[index], self._used_image_count[index]
        )

    def _compute_validation_rate(self, target: Tensor, delta: Tensor) -> float:
        """Return the success rate, smoothed by a sigmoid of the margin to reduce its variance."""
        self.is_image_used[self._validation_indices] = True
        indices = self._validation_indices[self._get_labels(self._validation_indices) != target]
        shard, sums = self.distributed.select_local(indices), torch.zeros(2)
        if len(shard):
            # Every validation has the same random parameters, so that rounds are comparable.
            generator = create_generator(self.problem.seed, _VALIDATION_STREAM, self.distributed.rank)
            images = self._read_images(shard)
            source = self.ensemble if self.attack.is_transfer else self.evaluator
            delta = self._resizes[0].render_perturbation(delta, self._file_bound) if self._resizes else delta
            inputs = self.attack.application.perturb_for_validation(images, delta, generator)
            criterion = Misclassification.from_targets(target.expand(len(shard)), self._labels[shard])
            margin = criterion.compute_margin(source.estimate_logits(inputs).cpu())
            sums[0] = torch.sigmoid(4 * margin / self.evaluator.logit_scale).nan_to_num().sum()
            sums[1] = len(shard)
        self.distributed.all_reduce_sum(sums)
        return float(sums[0] / sums[1]) if sums[1] else 1.0

    def _get_feasible_delta(self, state: BatchState) -> Tensor:
        if self.attack.overshoot is None:
            return state.delta
        return self._project(state.delta, state.indices, self.problem.eps)

    def _project(self, delta: Tensor, indices: Tensor, radius: float) -> Tensor:
        threat_model, eps = self.problem.threat_model, delta.new_full((len(delta),), radius)
        delta = threat_model.project_onto_ball(self._apply_mask(delta, indices), eps)
        if self.problem.mask is None:
            return delta
        # A projection that couples pixels can leave the mask, and masking can then increase its norm.
        delta = self._apply_mask(delta, indices)
        return delta * broadcast_rows((eps / threat_model.compute_norm(delta)).clamp_max(1), delta)

    def _apply_mask(self, values: Tensor, indices: Tensor) -> Tensor:
        return values if self._mask is None else values * self._mask[move_to_device(indices, values.device)]
