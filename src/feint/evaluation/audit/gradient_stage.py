"""The audit's gradient attacks. Each row of the optimization loop is one restart on one image."""

import enum
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.attacks.batch_state import BatchState
from feint.attacks.geometry import maximize_inner_product
from feint.attacks.initialization import initialize_perturbation
from feint.attacks.loop import MAX_ACTIVE_PIXELS, Objective, OptimizationLoop, get_read_back_interval
from feint.criteria import Misclassification
from feint.evaluation.audit.search_record import SearchRecord, StageAttack, set_flags
from feint.execution.backends.cuda.steps import Values
from feint.execution.surrogates import LeakyFirstActivation
from feint.io.checkpoints import State
from feint.optimizers import APGD, OptimizerState, SparseDescent, SteepestDescent, StepOutput
from feint.schedules import Schedule
from feint.threat_models import TINY, ThreatModel, broadcast_rows


class Update(enum.Enum):
    """A `GradientStage`'s update rule. The last three are for norms under which steepest descent is weak."""

    STEEPEST = "PGD"
    APGD = "APGD"
    EUCLIDEAN = "Euclidean PGD"  # along the gradient itself; strong if the projection is exact
    FRANK_WOLFE = "Frank-Wolfe"  # towards the linearized optimum, with momentum (Chen et al. 2020)
    SPARSE = "Sparse PGD"


@dataclass(frozen=True)
class GradientStage(StageAttack):
    """A gradient attack with restarts, which stops on each image at its first success.

    The "odi" initialization starts at random, then moves the logits in a random direction (Tashiro et al.
    2020); "best" continues from the record. With `uses_surrogate`, gradients pass through the preprocessing
    and the first activation's flat regions (BPDA; Athalye et al. 2018), and steepest descent starts in a
    larger ball.
    """

    steps: int  # per restart
    init: Literal["zero", "random", "odi", "best"] = "random"
    restarts: int = 1  # runs per image
    targeted: bool = False  # each restart targets another class, in order of margin (Gowal et al. 2019)
    update: Update = Update.STEEPEST
    uses_surrogate: bool = False
    is_standard: bool = False  # as in AutoAttack: cross-entropy, or the DLR loss on the top clean logits
    step_scale: float = 1.0  # of steepest descent's step size
    leak_scale: float = 1.0  # of the surrogate's leak
    min_initial_radius: float = 1.0  # of the larger ball, as a multiple of `eps`
    odi_steps: int = 2
    shrink_fraction: float = 0.7  # of `steps`, in which the larger ball shrinks to `eps`
    apgd_step_size: float = 2.0  # the first step, as a multiple of `eps`
    euclidean_step_size: float = 16.0  # likewise
    momentum: float = 0.7  # the decay of Frank-Wolfe's gradient average

    def search_images(self, record: SearchRecord, indices: Tensor) -> None:
        targets = record.rank_classes(indices, self.restarts, self.is_standard)
        restarts = targets.shape[1] if self.targeted else self.restarts
        # Restart-major, so that later restarts skip broken images.
        self.search_pairs(record, indices.repeat(restarts), targets.T.flatten())

    def search_pairs(self, record: SearchRecord, indices: Tensor, targets: Tensor) -> None:
        """Run one restart per entry of `indices`, towards that of `targets` if `targeted`."""
        objective, problem = _RestartObjective(self, record, indices, targets), record.problem
        optimizers = {
            Update.STEEPEST: SteepestDescent(),
            Update.APGD: APGD(self.steps),
            Update.SPARSE: SparseDescent(),
        }
        optimizer = optimizers.get(self.update, _GradientDescent())
        batch_size = max(1, record.evaluator.batch_size // record.sample_count)
        capacity = batch_size * max(1, MAX_ACTIVE_PIXELS // (batch_size * problem.images[0].numel()) // 4)
        count, threat_model = len(objective.image_indices), problem.threat_model
        terms = objective, threat_model, optimizer, count, capacity, indices.device
        interval = get_read_back_interval(indices.device)
        OptimizationLoop(*terms, record_history=False, read_back_interval=interval).run()


@dataclass(frozen=True, kw_only=True)
class _CosineSchedule(Schedule):
    start_step: int
    end_step: int

    def compute_decay(self, step_count: Tensor) -> Tensor:
        progress = ((step_count - self.start_step) / (self.end_step - self.start_step)).clamp_min(0)
        return (1 + (math.pi * progress).cos()) / 2


class _GradientDescent(SteepestDescent):
    """Steps along the objective's gradient as it is."""

    def compute_direction(
        self, gradient: Tensor, state: OptimizerState, step_count: Tensor, threat_model: ThreatModel
    ) -> tuple[Tensor, OptimizerState]:
        return gradient, state


class _RestartObjective(Objective):
    def __init__(self, stage: GradientStage, record: SearchRecord, indices: Tensor, targets: Tensor) -> None:
        self.stage, self.record, self.problem = stage, record, record.problem
        self.threat_model = self.problem.threat_model
        self.graph_evaluator = record.evaluator if self.threat_model.is_built_in else None
        self.image_indices, self.targets = indices, targets
        self.odi_steps = stage.odi_steps if stage.init == "odi" else 0
        odi_weights = torch.empty(len(self.image_indices) if self.odi_steps else 0, record.class_count)
        self.odi_weights = odi_weights.uniform_(-1, 1, generator=self.problem.generator).to(indices.device)
        cosine = partial(_CosineSchedule, start_step=self.odi_steps, end_step=stage.steps)
        self.schedule = {
            Update.STEEPEST: cosine(stage.step_scale * self.threat_model.defaults.audit_step_size),
            Update.APGD: Schedule(stage.apgd_step_size),
            Update.EUCLIDEAN: cosine(stage.euclidean_step_size),
            Update.SPARSE: cosine(
                1, initial_size=stage.step_scale * self.threat_model.defaults.sparse_step_sizes[0]
            ),
            Update.FRANK_WOLFE: cosine(1, initial_size=1),  # the fraction of the way to the optimum
        }[stage.update]

    def initialize_perturbation(self, indices: Tensor) -> Tensor:
        batch = self.problem[self.image_indices[indices]]
        if self.stage.init == "best":
            return self.record.best_images[self.image_indices[indices]] - batch.images
        init = "zero" if self.stage.init == "zero" else "random"
        eps = broadcast_rows(batch.eps, batch.images)
        return initialize_perturbation(
            init, indices, batch.images.shape, eps, self.threat_model, batch.generator
        )

    def initialize_state(self, indices: Tensor) -> State:
        if self.stage.update is not Update.FRANK_WOLFE:
            return {}
        return {"mean": self.problem.images.new_zeros(len(indices), *self.problem.images.shape[1:])}

    def project_perturbation(self, delta: Tensor, state: BatchState) -> Tensor:
        batch = self.problem[self.image_indices[state.indices]]
        eps = batch.eps * self._compute_radius(state.step_count)
        return replace(batch, eps=eps).project_perturbation(delta)

    def evaluate_batch(self, state: BatchState, step_inputs: Values) -> StepOutput:
        stage, record, indices = self.stage, self.record, self.image_indices[state.indices]
        batch = self.problem[indices]
        images = (batch.images + state.delta).clamp_(0, 1)
        rows, step_count, inputs = (
            values.repeat_interleave(record.sample_count, 0)
            for values in (state.indices, state.step_count, images)
        )

        def compute_loss(logits: Tensor, part: slice) -> Tensor | None:
            is_finished = logits.is_cpu and bool((step_count[part] == stage.steps).all())
            return None if is_finished else self._compute_loss(logits, rows[part], step_count[part])

        surrogate = partial(
            LeakyFirstActivation, leak=stage.leak_scale * self.threat_model.defaults.audit_leak
        )
        logits, gradient = record.evaluator.compute_input_gradient(
            inputs, compute_loss, surrogate if stage.uses_surrogate else None
        )
        gradient = batch.apply_mask(gradient.unflatten(0, (len(state), -1)).sum(1))
        if not stage.uses_surrogate:
            set_flags(record.has_gradient, indices, gradient.flatten(1).abs().amax(1) > 0)
        record.record_logits(indices, images, logits, self._compute_radius(state.step_count) == 1)
        loss = self._compute_loss(logits, rows, step_count).view(len(state), -1).mean(1)

        step_size = self.schedule.compute_step_size(state.step_count, batch.eps)
        output = StepOutput(loss, record.broken[indices], gradient, step_size, state.step_count < stage.steps)
        if stage.update is Update.FRANK_WOLFE:
            keeps_mean = broadcast_rows(state.step_count > self.odi_steps, gradient)
            mean = stage.momentum * state.objective_state["mean"] * keeps_mean + gradient
            optimum = maximize_inner_product(self.threat_model, -mean, batch.images, batch.eps)
            return replace(output, gradient=state.delta - optimum, objective_state={"mean": mean})
        gradient = self.threat_model.mask_infeasible_gradient(gradient, batch.images, state.delta)
        if stage.update is Update.EUCLIDEAN:
            # The division makes the step independent of the gradient's scale under L0 too.
            gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(TINY)
            gradient = self.threat_model.rescale_perturbation(gradient, torch.ones_like(batch.eps))
        return replace(output, gradient=gradient)

    def collect_finished(self, state: BatchState) -> Tensor:
        self.record.evaluator.recover_from_overflow()
        self.record.verify_pending()
        return self.record.broken[self.image_indices[state.indices]] | (state.step_count > self.stage.steps)

    def _compute_radius(self, step_count: Tensor) -> Tensor:
        """Return the ball's radius as a multiple of `eps`."""
        stage = self.stage
        is_enlarged = stage.uses_surrogate and stage.update is Update.STEEPEST
        radius = max(stage.min_initial_radius, self.threat_model.defaults.audit_initial_radius)
        excess = radius - 1 if is_enlarged else 0
        return 1 + excess * (1 - step_count / (stage.shrink_fraction * stage.steps)).clamp_min(0)

    def _compute_loss(self, logits: Tensor, rows: Tensor, step_count: Tensor) -> Tensor:
        labels = self.problem.labels[self.image_indices[rows]]
        logits = logits / self.record.evaluator.logit_scale  # so that scaling the logits changes nothing
        if self.stage.is_standard:
            return _compute_standard_loss(
                logits * self.record.evaluator.logit_scale,
                labels,
                self.targets[rows] if self.stage.targeted else None,
            )
        if self.stage.targeted:
            loss = (logits.gather(1, labels[:, None]) - logits.gather(1, self.targets[rows, None]))[:, 0]
        else:
            loss = -Misclassification.from_labels(labels).compute_log_odds(logits)
        if not self.odi_steps:
            return loss
        return torch.where(step_count < self.odi_steps, (logits * self.odi_weights[rows]).sum(1), loss)


def _compute_standard_loss(logits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    """The negated cross-entropy; or the targeted difference of logits ratio, which needs four classes."""
    if targets is None:
        return -F.cross_entropy(logits, labels, reduction="none")
    difference = (logits.gather(1, labels[:, None]) - logits.gather(1, targets[:, None]))[:, 0]
    if logits.shape[1] < 4:
        return difference
    top = logits.topk(4).values
    return difference / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)
