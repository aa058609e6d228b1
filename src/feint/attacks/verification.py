"""The one check of a success, and the one record of successes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from feint.attacks.parameterization import Examples
from feint.attacks.problem import AttackProblem
from feint.criteria import compute_margin_tolerance
from feint.errors import InputError, wrap_input_errors
from feint.io.pixels import to_float, to_uint8
from feint.metrics import History
from feint.optimizers import select_rows

# Float32 rounding in a projection and in `images + delta`, and the tolerance of the 8-bit rounding.
RELATIVE_EPS_TOLERANCE, ABSOLUTE_EPS_TOLERANCE = 1e-5, 5e-7
PIXEL_TOLERANCE = 1e-6
RELIABLE_SUCCESS_RATE = 0.95  # of a random model's draws, at which an attack stops improving an example


@dataclass(frozen=True)
class Verification:
    """The result of `verify_candidates`, with one row per candidate, on the model's device.

    Attributes:
        inputs: The model's exact inputs.
        outputs: `[N, draws, ...]` outputs of the first model. Only a random model has several draws.
        margins: The `[N, draws]` margins of `outputs`.
        tolerance: The margin that rounding cannot reverse.
        distance: The distance from the original; NaN if it was deferred.
        is_feasible: Whether the candidate is a valid image within `eps` and the mask.
        success_rate: The fraction of draws with a margin above `tolerance`, for the model where it is lowest.
            It is 0 for an infeasible candidate.
    """

    inputs: Tensor
    outputs: Tensor
    margins: Tensor
    tolerance: Tensor
    distance: Tensor
    is_feasible: Tensor
    success_rate: Tensor


def is_within_eps(distance: Tensor, eps: Tensor | float) -> Tensor:
    """Compare distances with budgets, allowing only for floating-point rounding."""
    return distance <= eps * (1 + RELATIVE_EPS_TOLERANCE) + ABSOLUTE_EPS_TOLERANCE


def verify_candidates(
    problem: AttackProblem, examples: Examples, *, defer_distance: bool = False
) -> Verification:
    """Check one example per row of `problem` on the user's own models, in full precision.

    With `defer_distance`, distances are measured only if `eps` is finite. That is slow for large files.
    """
    parameterization, device = problem.parameterization, problem.indices.device
    is_feasible = parameterization.check_pixels(examples, problem.indices, problem.quantize).to(device)
    distance = torch.full_like(problem.eps, torch.nan)
    if not defer_distance or problem.eps.isfinite().any():
        distance = problem.compute_distances(examples)
        is_feasible &= is_within_eps(distance, problem.eps * problem.norm_ratios)

    inputs = parameterization.compute_inputs(examples).to(device)
    runs = [(problem.evaluator, inputs)]
    if problem.ensemble:
        runs = [(one.evaluator, one.prepare_inputs(examples, inputs)) for one in problem.ensemble.members]
    results = []
    for evaluator, model_inputs in runs:
        outputs = evaluator.sample_logits(model_inputs).to(device)
        margins = torch.stack([problem.criterion.compute_margin(draw) for draw in outputs], 1)
        tolerance = compute_margin_tolerance(problem.criterion, outputs[0], evaluator.logit_tolerance)
        success_rate = (margins > tolerance[:, None]).float().mean(1) * is_feasible
        outputs = outputs.transpose(0, 1)
        results.append(Verification(inputs, outputs, margins, tolerance, distance, is_feasible, success_rate))
    return replace(results[0], success_rate=torch.stack([result.success_rate for result in results]).amin(0))


class CandidateTracker:
    """Verifies an attack's candidates, and keeps each image's best one. Nothing else marks a success.

    The best candidate is the success with the highest success rate and then the smallest distance. Without a
    success, it is the candidate with the largest margin.

    Args:
        problem: The problem, from `create_problem`.
        min_success_rate: A success fools a random model in more than this fraction of its draws.
        on_progress: Receives the finished fraction of the attack.

    Attributes:
        history: The losses that the attack has recorded.
    """

    def __init__(
        self,
        problem: AttackProblem,
        min_success_rate: float = 0.5,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self._problem, self._min_success_rate, self.report_progress = problem, min_success_rate, on_progress
        self._success = torch.zeros_like(problem.indices, dtype=torch.bool)
        self._submission_count = torch.zeros_like(problem.indices)
        self._ranks: dict[int, list[float]] = {}
        self._best: dict[str, Tensor] = {}  # by field of `Verification`
        self._files: dict[int, Image.Image] = {}
        self.history = History(torch.empty(0, len(problem)), torch.empty(0, len(problem)))

    @property
    def success(self) -> Tensor:
        """A copy of the `[N]` mask of the images that have a verified adversarial example."""
        return self._success.clone()

    @property
    def unbroken_indices(self) -> Tensor:
        """The indices of the images that have no verified adversarial example."""
        return self._problem.indices[~self._success]

    def submit_candidates(self, images: Tensor, indices: Tensor | None = None) -> Tensor:
        """Verify perturbed images, and keep those that are the best so far.

        Args:
            images: Candidates within `eps`, the mask and [0, 1]. They are rounded to 8 bits if required.
            indices: Each candidate's image index, as in `problem.indices`. By default, one per image.

        Returns:
            Per candidate, whether it is a verified adversarial example.

        Raises:
            ValueError: A candidate has the wrong shape, is not finite or violates a constraint.
        """
        problem = self._problem if indices is None else self._problem[torch.as_tensor(indices)]
        if not isinstance(images, Tensor) or images.shape != problem.images.shape:
            actual = list(images.shape) if isinstance(images, Tensor) else type(images).__name__
            raise ValueError(f"candidates must have shape {list(problem.images.shape)}; got {actual}")
        if not len(problem):
            return self._success[:0].clone()
        images = _round_candidates(problem, images.detach().to(problem.images))
        verification = self.submit_images(images, problem.indices, defer_distance=False)
        return verification.success_rate > self._min_success_rate

    def submit_images(self, images: Tensor, indices: Tensor, *, defer_distance: bool = True) -> Verification:
        """As `submit_candidates`, but take `images` as they are, and return the whole verification."""
        parameterization = self._problem.parameterization
        examples = parameterization.build_examples(images, indices)
        verification = self.submit_examples(examples, indices, defer_distance=defer_distance)
        parameterization.calibrate_rendering(images, verification.inputs, indices)
        return verification

    def submit_examples(
        self, examples: Examples, indices: Tensor, *, defer_distance: bool = False
    ) -> Verification:
        """Verify finished examples. An infeasible one is no success, and replaces no feasible one."""
        verification = verify_candidates(self._problem[indices], examples, defer_distance=defer_distance)
        self._submission_count.index_add_(0, indices, torch.ones_like(indices))
        is_success = verification.success_rate > self._min_success_rate
        score = torch.where(is_success, -verification.distance.nan_to_num(), verification.margins.mean(1))
        success_rate = verification.success_rate.clamp_max(RELIABLE_SUCCESS_RATE) * is_success
        ranks = torch.stack([verification.is_feasible, success_rate, score], 1)
        kept = {}  # from image index to row
        for row, (index, rank) in enumerate(zip(indices.tolist(), ranks.tolist(), strict=True)):
            if rank >= self._ranks.get(index, []):
                self._ranks[index], kept[index] = rank, row
        targets, rows = indices.new_tensor([list(kept), list(kept.values())])
        for name, values in vars(verification).items():
            if name not in self._best:
                self._best[name] = values.new_zeros(len(self._problem), *values.shape[1:])
            self._best[name][targets] = values[rows]
        if not isinstance(examples, Tensor):
            self._files |= {index: examples[row] for index, row in kept.items()}
        self._success[targets] = is_success[rows]
        return verification

    def revoke_successes(self, indices: Tensor) -> None:
        """Mark images as unbroken because they fail a stricter test. Their next candidates replace these."""
        self._success[indices] = False
        for index in indices.tolist():
            self._ranks.pop(index, None)

    def get_best(self, indices: Tensor) -> Verification:
        """Return a copy of the best candidates' verification. Each of `indices` must have a candidate."""
        return Verification(**{name: values[indices] for name, values in self._best.items()})

    def get_examples(self, indices: Tensor) -> Examples:
        """Return the best candidates as the user gets them."""
        if self._files:
            return [self._files[index] for index in indices.tolist()]
        return self._best["inputs"][indices]

    def finalize_examples(self, indices: Tensor) -> None:
        """End the attack on images: retest doubtful successes, measure deferred distances and free memory."""
        problem, distance = self._problem, self._best["distance"]
        # For a random model, the best of many verifications is biased, so new draws decide.
        is_doubtful = (self._best["success_rate"] < RELIABLE_SUCCESS_RATE) & (self._submission_count > 1)
        if len(doubtful := indices[(self._success & is_doubtful)[indices]]):
            self.revoke_successes(doubtful)
            self.submit_examples(self.get_examples(doubtful), doubtful)
            self._submission_count[doubtful] = 1
        if len(unknown := indices[distance[indices].isnan()]):
            distance[unknown] = problem[unknown].compute_distances(self.get_examples(unknown))
        problem.parameterization.release_images(indices)

    def record_history(self, history: History, indices: Tensor) -> None:
        """Append steps that were taken for the images `indices`."""

        def append(earlier: Tensor, later: Tensor) -> Tensor:
            extended = F.pad(earlier, (0, 0, 0, len(later)), value=torch.nan)
            extended[len(earlier) :, indices.cpu()] = later
            return extended

        loss = append(self.history.loss, history.loss)
        self.history = History(loss, append(self.history.success, history.success))


@runtime_checkable
class Attack(Protocol):
    """A search for adversarial examples: a `method` of `attack`, or a stage of `audit`."""

    def generate_candidates(self, problem: AttackProblem, tracker: CandidateTracker) -> None:
        """Search, and pass the perturbed images to `tracker.submit_candidates`.

        Args:
            problem: The images, the constraints and the model.
            tracker: Verifies the candidates. Only what it verifies counts as a success.
        """


def run_custom_attack(attack: Attack, problem: AttackProblem, tracker: CandidateTracker) -> None:
    """Run a user's attack on a copy of `problem`.

    Raises:
        InputError: It raises, returns its candidates, or submits one that violates a constraint.
    """
    name = f"{type(attack).__name__}.generate_candidates"
    with wrap_input_errors(f"{name} failed"):
        returned = attack.generate_candidates(problem.clone(), tracker)  # type: ignore[func-returns-value]
    if returned is not None:  # ignoring it would report a robust model
        raise InputError(f"{name} must pass its images to tracker.submit_candidates and return None.")


def _round_candidates(problem: AttackProblem, images: Tensor) -> Tensor:
    """Check the constraints in the search space, and remove rounding errors."""
    images = problem.threat_model.round_into_ball(images, problem.images, problem.eps)
    delta = images - problem.images
    if not ((images - 0.5).abs() <= 0.5 + PIXEL_TOLERANCE).all():
        raise ValueError("a candidate has pixels that are NaN or outside [0, 1]")
    if ((delta - problem.apply_mask(delta)).abs() > PIXEL_TOLERANCE).any():
        raise ValueError("a candidate changes pixels outside problem.mask")
    norms = problem.threat_model.compute_norm(delta)
    if not (is_inside := is_within_eps(norms, problem.eps)).all():
        norm, eps = (float(values[~is_inside][0]) for values in (norms, problem.eps))
        raise ValueError(f"a candidate has a perturbation of norm {norm:.6g}, above eps={eps:.6g}")
    images = images.clamp(0, 1)
    if problem.quantize:
        rounded = to_float(to_uint8(images))
        is_rounded = (problem.apply_mask(rounded - images).abs() <= PIXEL_TOLERANCE).flatten(1).all(1)
        if not is_rounded.all():
            rounded = select_rows(is_rounded, rounded, problem.apply_perturbation(problem.apply_mask(delta)))
        images = rounded
    return images if problem.mask is None else images.where(problem.mask, problem.images)
