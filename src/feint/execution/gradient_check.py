"""The check of a model's input gradient against a finite difference, and the recovery of hidden gradients."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from feint.execution.profile import GradientStatus, ModelProfile, compute_relative_error, run_network
from feint.models.classifier import Classifier
from feint.models.outputs import get_function_name
from feint.models.preprocessing import is_photo_sized
from feint.rng import create_generator, seed_generators

# The small steps stay within one linear region of a deep network. The large one is a whole 8-bit level,
# which passes through rounding and rises above float32's rounding error in a flat model.
LARGE_STEP = 1 / 255
STEPS = (2e-5, 1e-4, 5e-6, LARGE_STEP)
DIRECTION_COUNT, PHOTO_DIRECTION_COUNT = 16, 2
MAX_RELATIVE_ERROR, MAX_PHOTO_RELATIVE_ERROR = 0.05, 0.25
MAX_CHECKABLE_EPSILON = 1e-5  # half precision rounds a finite difference away
_ROUNDING_OPERATIONS = {"round", "floor", "ceil", "trunc"}


class GradientRecovery(TorchFunctionMode):
    """Differentiates through `no_grad`, `detach` and rounding (BPDA; Athalye, Carlini and Wagner 2018).

    The forward values are unchanged.
    """

    was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = get_function_name(func), kwargs or {}
        if args and _is_activation(args[0]):
            values = args[0]
            if name in ("detach", "data"):
                self.was_needed = True
                return values
            if name in ("numpy", "array"):
                self.was_needed = True
                return func(values.detach(), *args[1:], **kwargs)
            if name in _ROUNDING_OPERATIONS:
                self.was_needed = True
                with torch.inference_mode(False), torch.enable_grad():
                    rounded = func(values.detach().clone(), *args[1:], **kwargs) + (values - values.detach())
                    return values.copy_(rounded) if func.__name__.endswith("_") else rounded
        if not torch.is_grad_enabled() and any(map(_is_activation, tree_leaves((args, kwargs)))):
            self.was_needed = True
            with torch.inference_mode(False), torch.enable_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def compute_probe_gradient(logits: Tensor, images: Tensor) -> Tensor | None:
    """Return the gradient of a fixed random combination of `logits`, or None if they are not connected."""
    if not logits.requires_grad:
        return None
    return torch.autograd.grad(logits, images, _sample_weights(logits), allow_unused=True)[0]


def check_gradient(classifier: Classifier, profile: ModelProfile) -> tuple[ModelProfile, Tensor]:
    """Return `profile` with its gradient fields set, and the probe gradient that they describe."""
    check = _GradientCheck(classifier, profile)
    recovery = GradientRecovery()
    recovered = check.compute_gradient(recovery)
    plain = recovered if recovered is not None and not recovery.was_needed else check.compute_gradient(None)
    if plain is None and recovered is None:
        return replace(profile, gradient_status=GradientStatus.UNAVAILABLE), torch.zeros_like(check.images)

    if plain is None or recovered is None or compute_relative_error(recovered, plain) < 1e-4:
        recovers = plain is None
        gradient = plain if plain is not None else recovered
        assert gradient is not None
        status = check.get_status(gradient)
    else:
        # A hand-written straight-through estimator uses `detach` too, and recovery would undo it.
        recovered_error, plain_error = (check.measure_error(one, LARGE_STEP) for one in (recovered, plain))
        status = check.get_status(recovered)
        recovers = not plain.any() or status is GradientStatus.EXACT or recovered_error < plain_error
        gradient = recovered if recovers else plain
        status = status if recovers else GradientStatus.INEXACT
    return replace(profile, gradient_status=status, recovers_gradients=recovers), gradient


class _GradientCheck:
    def __init__(self, classifier: Classifier, profile: ModelProfile) -> None:
        self.classifier, self.profile, self.images = classifier, profile, profile.probe_images
        self.network, self.is_connected = classifier.build_scoring_network(), False
        is_photo = is_photo_sized(self.images.shape)
        self.max_error = MAX_PHOTO_RELATIVE_ERROR if is_photo else MAX_RELATIVE_ERROR
        direction_count = PHOTO_DIRECTION_COUNT if is_photo else DIRECTION_COUNT
        shape = (max(1, direction_count // len(self.images)), *self.images.shape)
        self.directions = torch.randint(2, shape, generator=create_generator(0)).to(self.images) * 2 - 1
        self._differences: dict[float, Tensor] = {}

    def compute_gradient(self, recovery: GradientRecovery | None) -> Tensor | None:
        """Return None if the forward or backward pass raises an error."""
        images = self.images.clone().requires_grad_()
        with suppress(Exception):  # it runs the user's code
            gradient = compute_probe_gradient(self._compute_logits(images, recovery), images)
            self.is_connected |= gradient is not None and bool(gradient.isfinite().all())
            return torch.zeros_like(self.images) if gradient is None else gradient.nan_to_num(0, 0, 0)
        return None

    def get_status(self, gradient: Tensor) -> GradientStatus:
        if not gradient.any():
            is_constant = self.is_connected and not self._compute_difference(LARGE_STEP).any()
            return GradientStatus.FLAT if is_constant else GradientStatus.MISSING
        if torch.finfo(self.classifier.get_first_weight().dtype).eps > MAX_CHECKABLE_EPSILON:
            return GradientStatus.EXACT
        agrees = any(self.measure_error(gradient, step) < self.max_error for step in STEPS)
        return GradientStatus.EXACT if agrees else GradientStatus.INEXACT

    def measure_error(self, gradient: Tensor, step: float) -> float:
        """Return the error of the directional derivatives, relative to their expected size."""
        actual, expected = (gradient * self.directions).flatten(2).sum(2), self._compute_difference(step)
        scale = torch.maximum(gradient.norm() * len(self.directions) ** 0.5, expected.norm())
        return float((actual - expected).norm() / scale.clamp_min(1e-30))

    @torch.no_grad()
    def _compute_difference(self, step: float) -> Tensor:
        if step not in self._differences:
            slopes = []
            for direction in self.directions:
                upper, lower = (
                    self._compute_logits(self.images + side * direction) for side in (step, -step)
                )
                change = (upper - lower).nan_to_num(0, 0, 0) * (self.profile.probe_logits != 0)
                slopes.append((change * _sample_weights(change)).sum(1) / (2 * step))
            self._differences[step] = torch.stack(slopes)
        return self._differences[step]

    def _compute_logits(self, images: Tensor, recovery: GradientRecovery | None = None) -> Tensor:
        # The same draws in every call make a random model a function.
        with (
            seed_generators(0, images.device, self.classifier.list_modules())
            if self.profile.is_random
            else nullcontext()
        ):
            return run_network(
                self.classifier, self.network, images, self.profile, lambda _: recovery or nullcontext()
            )


def _sample_weights(logits: Tensor) -> Tensor:
    return torch.randn(logits.shape, generator=create_generator(0)).to(logits)


def _is_activation(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not isinstance(value, nn.Parameter)
