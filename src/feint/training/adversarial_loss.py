"""`perturb_batch` and `AdversarialLoss`: adversarial training in the caller's own loop, and in `harden`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.errors import InputError, check_choice, check_counts, check_fraction, check_non_negative
from feint.execution.evaluator import Surrogate
from feint.execution.secant import SecantSurrogate
from feint.threat_models import ThreatModel, get_threat_model
from feint.training.batch_checks import convert_to_targets, prepare_images, prepare_labels
from feint.training.inner_attack import AttackedModel, InnerAttack, compute_attack_loss
from feint.training.live_model import LiveModel
from feint.training.perturbation_pool import PerturbationPool

Model = nn.Module | Callable[[Tensor], Any]

DEFAULT_ATTACK_STEPS = {"pgd": 5, "trades": 5, "mart": 5, "one-step": 1, "universal": 1}
DEFAULT_BETAS = {"trades": 6.0, "mart": 5.0, "one-step": 1.0, "universal": 0.0}
MART_EPSILON = 1e-4  # keeps the logarithm finite when another class has all of the probability


def perturb_batch(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = 5,
    norm: str | ThreatModel = "linf",
) -> Tensor:
    """Return adversarial examples for one training step: PGD on the cross-entropy, for exactly `steps` steps.

    The model runs in eval mode. Its modes, BatchNorm statistics and `.grad` stay as they were. The random
    start comes from the global generator. Nothing is verified, so use `feint.audit` to measure robustness.

    Args:
        model: A module that takes pixels in [0, 1], or a `Classifier` that normalizes them. It may be wrapped
            in `DistributedDataParallel`.
        images: `[N, C, H, W]` floats in [0, 1].
        labels: `[N]` class indices, or `[N, classes]` probabilities.
        eps: The perturbation budget, in [0, 1] pixel units. It may be 0.
        steps: The number of gradient steps.
        norm: "linf", "l2" or a `ThreatModel`.

    Returns:
        A tensor without a graph, on the device of `images`. It is float32 if they are in half precision.

    Raises:
        InputError: An argument is invalid, or the model has no gradient with respect to its input.
    """
    loss = AdversarialLoss(eps, steps=steps, norm=norm)
    with _enable_autograd():
        images = prepare_images(images)
        return loss.perturb_batch(LiveModel(model), images, prepare_labels(labels, images))[0]


@dataclass(eq=False)
class AdversarialLoss:
    """Attacks a batch, and returns the loss on it: call it as `loss(model, images, labels).backward()`.

    The attack is as in `perturb_batch`. One forward pass in the model's own mode follows, so BatchNorm
    statistics are updated once. The arguments are attributes, which a schedule can set between steps.

    Args:
        eps: The perturbation budget, in [0, 1] pixel units. At 0, the attack is skipped.
        method: "pgd" (Madry et al. 2018); "trades" (Zhang et al. 2019); "mart" (Wang et al. 2020);
            "one-step" (de Jorge et al. 2022), the fastest, for budgets up to about 8/255; or "universal"
            (Shafahi et al. 2020), whose perturbations persist in this object, so create it once.
        steps: The attack's steps per batch: by default 5, or 1 for "one-step" and "universal".
        norm: "linf", "l2" or a `ThreatModel`.
        beta: The weight of the KL divergence: by default 6 for "trades", 5 for "mart", and 1 for
            "one-step", where it compares the predictions at the attack's start and end. Above 0, it gives
            "universal" the loss of TRADES, which adds a clean pass.
        label_smoothing: As for `torch.nn.functional.cross_entropy`.
        secant_gradients: The first half of a per-image attack's steps use the first activation's mean slope
            within `eps`, not its derivative. Use it at large L∞ budgets, such as 0.3, where a model learns
            thresholds that mask its gradients.

    Raises:
        InputError: An argument is invalid.
    """

    eps: float
    _: KW_ONLY
    method: str = "pgd"
    steps: int | None = None
    norm: str | ThreatModel = "linf"
    beta: float | None = None
    label_smoothing: float = 0.0
    secant_gradients: bool = False
    pool: PerturbationPool = field(default_factory=PerturbationPool, init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_arguments()

    def __call__(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss, with a graph to the weights. The arguments are those of `perturb_batch`."""
        self._check_arguments()
        with torch.inference_mode(False):
            images = prepare_images(images)
            labels = prepare_labels(labels, images)
        return self.compute_loss(LiveModel(model), images, labels)[0]

    def compute_loss(self, model: AttackedModel, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean loss and the adversarial logits, for a batch that is known to be valid."""
        with _enable_autograd():
            adversarial, start_logits = self.perturb_batch(model, images, labels)
        beta = DEFAULT_BETAS.get(self.method, 0.0) if self.beta is None else self.beta
        is_trades = self.method == "trades" or (self.method == "universal" and beta > 0)
        if self.eps and (is_trades or self.method == "mart"):
            clean_logits, logits = model.compute_training_logits(torch.cat([images, adversarial])).chunk(2)
        else:
            clean_logits = logits = model.compute_training_logits(adversarial)
        targets = convert_to_targets(labels, logits.shape[1])
        smoothed = targets.lerp(torch.full_like(targets, 1 / targets.shape[1]), self.label_smoothing)
        losses = _compute_cross_entropy(clean_logits if is_trades else logits, smoothed)
        if is_trades:
            losses = losses + beta * _compute_kl(clean_logits, logits)
        elif self.method == "mart":
            competitor = (logits.softmax(1) * (1 - targets / targets.amax(1, keepdim=True))).amax(1)
            error = 1 - (clean_logits.softmax(1) * targets).sum(1)
            divergence = _compute_kl(clean_logits, logits)
            losses = losses - (1 + MART_EPSILON - competitor).log() + beta * error * divergence
        elif self.method == "one-step" and start_logits is not None:
            losses = losses + beta * _compute_kl(start_logits, logits)
        return losses.mean(), logits

    def perturb_batch(
        self, model: AttackedModel, images: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the adversarial images, and the logits at the attack's start if it has one."""
        if not self.eps or not len(images):
            return images, None
        threat_model, start_logits = get_threat_model(self.norm), None
        with model.use_eval_mode():
            if self.method == "universal":
                for _ in range(self.step_count):
                    adversarial = self.pool.perturb_batch(model, images, labels, threat_model, self.eps)
                return adversarial, None
            # The KL divergence from the clean prediction has the gradient of the cross-entropy with it.
            log_targets = model.estimate_logits(images).log_softmax(1) if self.method == "trades" else None

            surrogates = self._generate_surrogates(model, images)

            def compute_losses(logits: Tensor, rows: slice) -> Tensor:
                if log_targets is not None:
                    return compute_attack_loss(logits, log_targets[rows])
                return compute_attack_loss(logits, convert_to_targets(labels[rows], logits.shape[1]).log())

            def compute_gradient(perturbed: Tensor) -> Tensor:
                nonlocal start_logits
                logits, gradient = model.compute_input_gradient(
                    perturbed, compute_losses, next(surrogates, None)
                )
                start_logits = logits if start_logits is None else start_logits
                return gradient

            attack = InnerAttack(self.step_count, projects=self.method != "one-step" or self.step_count > 1)
            return attack.perturb_batch(compute_gradient, images, threat_model, self.eps), start_logits

    @property
    def step_count(self) -> int:
        return self.steps or DEFAULT_ATTACK_STEPS[self.method]

    def _generate_surrogates(self, model: AttackedModel, images: Tensor) -> Iterator[Surrogate]:
        """Later steps use true gradients: a model learns to exploit either kind, if it is the only one."""
        if self.secant_gradients and self.step_count > 1:
            ones, threat_model = torch.ones_like(images), get_threat_model(self.norm)
            # The first two span the range of a unit that reads one pixel; the third stands for the rest.
            directions = map(threat_model.compute_steepest_direction, (ones, -ones, torch.randn_like(ones)))
            extremes = [(images + self.eps * direction).clamp_(0, 1) for direction in directions]
            yield from [SecantSurrogate(model.compute_training_logits, extremes)] * (self.step_count // 2)

    def _check_arguments(self) -> None:
        threat_model = get_threat_model(self.norm)
        if self.eps != 0:
            threat_model.check_eps(self.eps)
        check_choice("method", self.method, DEFAULT_ATTACK_STEPS)
        check_counts(steps=self.steps)
        check_non_negative(beta=self.beta)
        check_fraction(label_smoothing=self.label_smoothing)
        if self.beta is not None and self.method not in DEFAULT_BETAS:
            raise InputError(f"beta requires a method among {', '.join(DEFAULT_BETAS)}; got {self.method!r}.")


@contextmanager
def _enable_autograd() -> Iterator[None]:
    """Validation loops run under `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return -(targets * _compute_log_probabilities(logits)).sum(1)


def _compute_kl(reference_logits: Tensor, logits: Tensor) -> Tensor:
    """Return KL(softmax(`reference_logits`) ‖ softmax(`logits`)) per image."""
    reference, actual = map(_compute_log_probabilities, (reference_logits, logits))
    return F.kl_div(actual, reference, reduction="none", log_target=True).sum(1)


def _compute_log_probabilities(logits: Tensor) -> Tensor:
    """They are finite, because a class that is masked with -inf would give 0 × inf."""
    return logits.log_softmax(1).clamp_min(torch.finfo(logits.dtype).min / 2)
