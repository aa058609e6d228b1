"""`GradientAttack`, a per-image attack made of parts, and its presets."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from feint.attacks.batch_state import BatchState
from feint.attacks.ensemble import TARGETED_TEMPERATURE
from feint.attacks.initialization import Initialization, initialize_perturbation
from feint.attacks.loop import MAX_ACTIVE_PIXELS, Objective, OptimizationLoop, get_read_back_interval
from feint.attacks.problem import AttackProblem
from feint.attacks.stopping import FirstSuccess, FixedSteps, StoppingRule
from feint.attacks.verification import CandidateTracker
from feint.criteria import Misclassification
from feint.devices import move_to_device
from feint.execution.backends.cuda.steps import Values
from feint.execution.surrogates import LeakyFirstActivation
from feint.io.checkpoints import State
from feint.losses import CrossEntropyLoss, CustomLoss, LogOddsLoss, Loss
from feint.metrics import History
from feint.optimizers import HybridDescent, Optimizer, SteepestDescent, StepOutput, select_rows
from feint.schedules import ExponentialSchedule, InverseSqrtSchedule, Schedule
from feint.threat_models import ThreatModel, broadcast_rows
from feint.transforms.compose import Compose


@dataclass(frozen=True)
class GradientAttack:
    """Projected gradient descent within `eps`.

    With `problem.ensemble` it averages the members' normalized gradients, each under its own input diversity.

    Attributes:
        loss: The loss to minimize.
        optimizer: The update rule.
        step_size: The step-size schedule.
        stopping: When to submit a candidate, and when to stop.
        transform: Random transformations, over which the loss is averaged.
        sample_count: Model calls per image and step. By default 1, or several for a random model.
        init: "zero", "random", or one perturbation per image of the tracker.
        overshoot: The optimizer's variable stays within this multiple of `eps`, and is projected before use.
            It then accumulates noisy gradients, which a projection in every step would discard.
        leak: The slope that the gradient gives the flat regions of the first activation.
        batch_size: The most images in a step.
        read_back_interval: The steps between two read-backs. By default 1 on a CPU, and several elsewhere.
    """

    loss: Loss
    optimizer: Optimizer
    step_size: Schedule
    stopping: StoppingRule
    transform: Compose | None = None
    sample_count: int | None = None
    init: Initialization = "zero"
    overshoot: float = 1.0
    leak: float = 0.0
    batch_size: int | None = None
    read_back_interval: int | None = None

    def generate_candidates(self, problem: AttackProblem, tracker: CandidateTracker) -> None:
        self.create_objective(problem, tracker).run()

    def create_objective(self, problem: AttackProblem, tracker: CandidateTracker) -> "PerImageObjective":
        return _GradientObjective(self, problem, tracker)


def create_default_attack(
    threat_model: ThreatModel, steps: int | None = None, lr: float | None = None
) -> GradientAttack:
    """Return momentum steps on the log-odds, whose temperature and step size are halved when they stall."""
    step_size = InverseSqrtSchedule(threat_model.defaults.step_size, lr)
    stopping = FirstSuccess(steps, stop_when_stalled=False) if steps else FirstSuccess()
    return GradientAttack(LogOddsLoss(), HybridDescent(momentum=0.5), step_size, stopping)


def create_pgd_attack(steps: int, lr: float | None = None) -> GradientAttack:
    """Return PGD (Madry et al. 2018). One step from zero is FGSM (Goodfellow et al. 2015)."""
    stopping = FirstSuccess(steps, max_halvings=0, stop_when_stalled=False, keep_last=True)
    return GradientAttack(CrossEntropyLoss(), SteepestDescent(), Schedule(min(1, 2.5 / steps), lr), stopping)


def create_transfer_attack(steps: int | None = None, lr: float | None = None) -> GradientAttack:
    """Return momentum (Dong et al. 2018) on a logit loss (Zhao et al. 2021), for `problem.ensemble`."""
    stopping = FixedSteps(steps, max_refinement_steps=0) if steps else FixedSteps()
    return GradientAttack(
        LogOddsLoss(temperature=1.0, targeted_temperature=TARGETED_TEMPERATURE),
        HybridDescent(momentum=0.98),
        ExponentialSchedule(0.5, lr, decay_steps=stopping.steps),
        stopping,
        sample_count=1,
    )


class Evaluation(NamedTuple):
    """The model's response to a batch of candidates."""

    outputs: Tensor  # of each row's first sample
    margins: Tensor  # [N, samples]
    loss: Tensor
    gradient: Tensor


class PerImageObjective(Objective):
    """The part of the objective that `GradientAttack` and `MinimumNormAttack` share.

    Attributes:
        initial_outputs: The backend's outputs in each image's first step, on the CPU.
    """

    def __init__(
        self,
        problem: AttackProblem,
        tracker: CandidateTracker,
        loss: Loss,
        optimizer: Optimizer,
        sample_count: int | None,
        batch_size: int | None,
        read_back_interval: int | None,
    ) -> None:
        evaluator = problem.evaluator
        self.problem, self.tracker, self.optimizer = problem, tracker, optimizer
        self.sample_count = sample_count or evaluator.step_sample_count
        self.read_back_interval = read_back_interval or get_read_back_interval(problem.images.device)
        is_built_in = problem.threat_model.is_built_in and isinstance(problem.criterion, Misclassification)
        if is_built_in and not isinstance(loss, CustomLoss) and not problem.ensemble:
            self.graph_evaluator = evaluator
        self.initial_outputs = torch.zeros(len(problem), *evaluator.profile.probe_logits.shape[1:])
        # A multiple of the images in one model call, since a partial call costs nearly as much.
        call_size = max(1, evaluator.batch_size // self.sample_count)
        max_size = max(1, MAX_ACTIVE_PIXELS // (problem.images.shape[1:].numel() * self.sample_count))
        self.capacity = batch_size or math.ceil(max_size / call_size) * call_size

    @abstractmethod
    def submit_finished(self, state: BatchState) -> Tensor:
        """Submit candidates to the tracker, and return the mask of the finished rows."""

    def count_row_images(self, state: BatchState) -> int:
        return self.sample_count

    def estimate_progress(self, step_count: Tensor) -> Tensor:
        """Return each row's finished fraction, which only approaches 1 for an unknown step count."""
        return step_count / (step_count + 30)

    def create_loop(self) -> OptimizationLoop:
        problem = self.problem
        return OptimizationLoop(
            self,
            problem.threat_model,
            self.optimizer,
            len(problem),
            self.capacity,
            problem.images.device,
            read_back_interval=self.read_back_interval,
        )

    def run(self) -> None:
        loop = self.create_loop()

        def report_progress() -> None:
            completed = loop.finished_count + float(self.estimate_progress(loop.state.step_count).sum())
            self.tracker.report_progress(completed / loop.count)

        self.tracker.record_history(loop.run(report_progress), self.problem.indices)

    def initialize_state(self, indices: Tensor) -> State:
        return {"initial_outputs": self.create_zero_outputs(len(indices))}

    def create_zero_outputs(self, row_count: int) -> Tensor:
        return self.problem.images.new_zeros(row_count, *self.initial_outputs.shape[1:])

    def collect_finished(self, state: BatchState) -> Tensor:
        for evaluator in (
            self.problem.ensemble.evaluators if self.problem.ensemble else [self.problem.evaluator]
        ):
            evaluator.recover_from_overflow()
        finished = self.submit_finished(state)
        if len(indices := state.indices[finished]):
            self.initial_outputs[indices.cpu()] = state.objective_state["initial_outputs"][finished].cpu()
            self.tracker.finalize_examples(self.problem.indices[indices])
        return finished

    def evaluate_inputs(
        self,
        batch: AttackProblem,
        candidates: Tensor,
        inputs: Tensor,
        loss: Loss,
        scale: Tensor,
        stopping_margin: Tensor,
        leak: float,
    ) -> Evaluation:
        """Run the model on `inputs`, which are `sample_count` differentiable renderings of each candidate."""
        rows = torch.arange(len(inputs), device=inputs.device) // self.sample_count
        labels, criterion = batch.labels[rows], batch.criterion[rows]
        scale, stopping_margin = scale[rows], stopping_margin[rows]

        def compute_loss(outputs: Tensor, part: slice) -> Tensor | None:
            # A CPU saves the backward pass if all rows stop. Elsewhere, that test would synchronize.
            if outputs.is_cpu and (criterion[part].compute_margin(outputs) > stopping_margin[part]).all():
                return None
            return loss.compute_loss(outputs, labels[part], criterion[part], scale[part])

        surrogate = partial(LeakyFirstActivation, leak=leak, skips_preprocessing=False) if leak else None
        outputs, input_gradient = batch.evaluator.compute_input_gradient(
            inputs.detach(), compute_loss, surrogate
        )
        return Evaluation(
            outputs[:: self.sample_count],
            criterion.compute_margin(outputs).nan_to_num(-torch.inf).view(len(batch), -1),
            loss.compute_loss(outputs, labels, criterion, scale).view(len(batch), -1).mean(1),
            batch.apply_mask(torch.autograd.grad(inputs, candidates, input_gradient)[0]),
        )

    def render_samples(self, batch: AttackProblem, candidates: Tensor) -> Tensor:
        inputs = batch.parameterization.render_inputs(candidates, batch.indices)
        return inputs if self.sample_count == 1 else inputs.repeat_interleave(self.sample_count, 0)

    def create_output(
        self,
        state: BatchState,
        batch: AttackProblem,
        evaluation: Evaluation,
        step_size: Tensor,
        active: Tensor,
        changes: State,
    ) -> StepOutput:
        gradient = batch.threat_model.mask_infeasible_gradient(evaluation.gradient, batch.images, state.delta)
        is_first, values = state.step_count == 0, state.objective_state
        changes["initial_outputs"] = select_rows(is_first, evaluation.outputs, values["initial_outputs"])
        success = (evaluation.margins > 0).float().mean(1)
        return StepOutput(evaluation.loss, success, gradient, step_size, active, changes)


class _GradientObjective(PerImageObjective):
    def __init__(self, attack: GradientAttack, problem: AttackProblem, tracker: CandidateTracker) -> None:
        sizes = attack.sample_count, attack.batch_size, attack.read_back_interval
        super().__init__(problem, tracker, attack.loss, attack.optimizer, *sizes)
        self.attack = attack

    def run(self) -> None:
        super().run()
        if isinstance(self.attack.stopping, FixedSteps):  # its last iterate is verified, but has no loss
            blank = torch.full((1, len(self.problem)), torch.nan)
            self.tracker.record_history(History(blank, blank), self.problem.indices)

    def initialize_perturbation(self, indices: Tensor) -> Tensor:
        batch = self.problem[indices]
        radius = broadcast_rows(batch.eps, batch.images)
        return initialize_perturbation(
            self.attack.init, batch.indices, batch.images.shape, radius, batch.threat_model, batch.generator
        )

    def initialize_state(self, indices: Tensor) -> State:
        stopping_state = self.attack.stopping.initialize_state(self.problem[indices])
        return super().initialize_state(indices) | stopping_state

    def evaluate_batch(self, state: BatchState, step_inputs: Values) -> StepOutput:
        attack, batch, values = self.attack, self.problem[state.indices], state.objective_state
        delta = state.delta if attack.overshoot == 1 else batch.project_perturbation(state.delta.clone())
        candidates = batch.apply_perturbation(delta).requires_grad_()
        scale = batch.evaluator.logit_scale * values["decay"]
        if batch.ensemble:
            evaluation = self._evaluate_ensemble(batch, candidates, scale, values["is_untransformed"])
        else:
            inputs = self._render_inputs(batch, candidates, values["is_untransformed"])
            stopping_margin = attack.stopping.get_stopping_margin(state)
            evaluation = self.evaluate_inputs(
                batch, candidates, inputs, attack.loss, scale, stopping_margin, attack.leak
            )
        changes, active = attack.stopping.update_state(state, candidates.detach(), evaluation.margins)
        decay = (values | changes)["decay"]
        step_size = attack.step_size.compute_step_size(state.step_count, batch.eps) * decay
        return self.create_output(state, batch, evaluation, step_size, active, changes)

    def project_perturbation(self, delta: Tensor, state: BatchState) -> Tensor:
        batch = self.problem[state.indices]
        return replace(batch, eps=batch.eps * self.attack.overshoot).project_perturbation(delta)

    def submit_finished(self, state: BatchState) -> Tensor:
        if state.active.all():
            return ~state.active
        return self.attack.stopping.submit_finished(state, self.problem[state.indices], self.tracker)

    def estimate_progress(self, step_count: Tensor) -> Tensor:
        if isinstance(stopping := self.attack.stopping, FixedSteps):
            return (step_count / stopping.steps).clamp_max(1)
        return super().estimate_progress(step_count)

    def _render_inputs(self, batch: AttackProblem, candidates: Tensor, is_untransformed: Tensor) -> Tensor:
        """A row that `is_untransformed` gets the candidate itself as its first sample."""
        if (transform := self.attack.transform) is None:
            return self.render_samples(batch, candidates)

        generator = transform.select_generator(batch.generator, candidates.device)

        def transform_samples(images: Tensor) -> Tensor:
            images = images.repeat_interleave(self.sample_count, 0)
            return transform.transform_batch(images, transform.sample_params(len(images), generator))

        render = batch.parameterization.render_inputs
        inputs = render(candidates, batch.indices, transform_samples)
        if is_untransformed.is_cpu and not is_untransformed.any():  # a graph has the mask on its device
            return inputs
        samples, mask = inputs.unflatten(0, (len(batch), -1)), move_to_device(is_untransformed, inputs.device)
        first = select_rows(mask, render(candidates, batch.indices), samples[:, 0])
        return torch.cat([first[:, None], samples[:, 1:]], 1).flatten(0, 1)

    def _evaluate_ensemble(
        self, batch: AttackProblem, candidates: Tensor, scale: Tensor, is_untransformed: Tensor
    ) -> Evaluation:
        assert batch.ensemble
        inputs = batch.parameterization.render_inputs(candidates, batch.indices)
        outputs, gradient = self.create_zero_outputs(len(batch)), torch.zeros_like(inputs)

        def compute_loss(loss: Loss, rows: Tensor, member_outputs: Tensor, part: slice) -> Tensor:
            rows, member_outputs = rows[part], member_outputs * batch.evaluator.logit_scale
            return loss.compute_loss(member_outputs, batch.labels[rows], batch.criterion[rows], scale[rows])

        refinement_loss = self.attack.loss
        if isinstance(refinement_loss, LogOddsLoss):  # it must reach the true decision boundary
            refinement_loss = replace(refinement_loss, targeted_temperature=None)
        for selected, loss, generator in (
            (~is_untransformed, self.attack.loss, batch.generator),
            (is_untransformed, refinement_loss, None),
        ):
            if len(rows := move_to_device(selected.nonzero()[:, 0], inputs.device)):
                outputs[rows], gradient[rows] = batch.ensemble.compute_normalized_gradient(
                    inputs[rows], partial(compute_loss, loss, rows), generator
                )
        margin = batch.criterion.compute_margin(outputs)
        gradient = batch.apply_mask(torch.autograd.grad(inputs, candidates, gradient)[0])
        return Evaluation(outputs, margin[:, None], -margin, gradient)
