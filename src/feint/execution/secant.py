"""A surrogate gradient for models that threshold their input. The forward pass is unchanged."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.execution.surrogates import SATURATING_OPERATIONS

MAX_BATCH_SIZE = 32  # per extreme
MIN_HALF_WIDTH = 1e-3  # added to a unit's range, so that a constant unit gets its derivative


class SecantSurrogate:
    """Replaces the first activation's derivative with its mean slope over the inputs that `eps` allows.

    A pixel on the flat side of a threshold has no gradient, though the attacker could move it across. The
    secant is exact for a unit that reads one pixel. Unlike a leak, it is zero for a unit that cannot change.

    Args:
        compute_logits: Runs the model.
        extremes: Perturbed versions of one batch, which span each unit's range.
    """

    def __init__(self, compute_logits: Callable[[Tensor], Tensor], extremes: Sequence[Tensor]) -> None:
        self.slopes: Tensor | None = None  # if the model has no such activation, its gradients stay
        self._offset = 0
        parts = []
        for batches in zip(*(images.split(MAX_BATCH_SIZE) for images in extremes), strict=True):
            with torch.no_grad(), suppress(_ActivationReachedError), _StopAtActivation() as mode:
                compute_logits(torch.cat(batches))
            if mode.call is None or len(mode.call[0]) != sum(map(len, batches)):
                return
            values, activation = mode.call[0].float().unflatten(0, (len(batches), -1)), mode.call[1]
            low, high = values.amin(0) - MIN_HALF_WIDTH, values.amax(0) + MIN_HALF_WIDTH
            width = high - low  # before an in-place activation changes them
            parts.append((activation(high) - activation(low)) / width)
        self.slopes = torch.cat(parts)

    def __call__(self, inputs: Tensor) -> TorchFunctionMode:
        """Return the mode for the batch's next rows. Calls must cover the batch in order."""
        if self.slopes is None:
            return _ReplaceSlopes(None)
        start, self._offset = self._offset, (self._offset + len(inputs)) % len(self.slopes)
        return _ReplaceSlopes(self.slopes[start : start + len(inputs)])


class _ActivationReachedError(BaseException):
    """Not an `Exception`, so that no handler in the model's code catches it."""


def _is_activation(func: Any, args: Any) -> bool:
    return bool(args) and getattr(func, "__name__", "").rstrip("_") in SATURATING_OPERATIONS


def _is_layer(func: Any) -> bool:
    return getattr(func, "__name__", "") in ("conv2d", "linear")


class _StopAtActivation(TorchFunctionMode):
    call: tuple[Tensor, Callable[[Tensor], Tensor]] | None = None
    _has_passed_layer = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._has_passed_layer and _is_activation(func, args):
            self.call = args[0], lambda values: func(values, *args[1:], **kwargs)
            raise _ActivationReachedError
        self._has_passed_layer |= _is_layer(func)
        return func(*args, **kwargs)


class _ReplaceSlopes(TorchFunctionMode):
    def __init__(self, slopes: Tensor | None) -> None:
        super().__init__()
        self.slopes, self._has_passed_layer = slopes, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._has_passed_layer and self.slopes is not None and _is_activation(func, args):
            slopes, self.slopes = self.slopes, None
            if slopes.shape == args[0].shape:
                return _WithSlopes.apply(args[0], slopes, lambda values: func(values, *args[1:], **kwargs))
        self._has_passed_layer |= _is_layer(func)
        return func(*args, **kwargs)


class _WithSlopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, slopes: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.slopes = slopes
        if (output := activation(values)) is values:
            ctx.mark_dirty(values)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.slopes, None, None
