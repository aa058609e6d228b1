"""Conversion of whatever a model returns to logits."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.errors import InputError

ACTIVATIONS = {"softmax", "special_softmax", "sigmoid", "special_expit"}
MIN_MASK_MAGNITUDE = 5e3  # masks are -1e4, -1e9, finfo.min or -inf
MIN_MASK_RATIO = 50  # to the largest unmasked magnitude, so that scaled logits are not taken for masks


class OutputKind(Enum):
    LOGITS = auto()  # log-probabilities too
    PROBABILITIES = auto()  # rows that sum to 1, or the probability of class 1 alone
    SIGMOIDS = auto()  # one independent probability per class


def get_function_name(function: Any) -> str:
    """Return one name for a torch function, its method, its in-place form and its ATen overloads."""
    name: str = getattr(function, "__name__", str(function))
    name = function.__self__.__name__ if name == "__get__" else name  # a property
    return name.partition(".")[0].strip("_")


def select_scores(output: Any) -> Tensor:
    """Return the class scores of an object with `.logits`, a mapping, or a sequence that starts with them."""
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping) and ("logits" in output or len(output) == 1):
        output = output.get("logits", next(iter(output.values())))
    elif isinstance(output, Sequence) and output:
        output = output[0]
    if not isinstance(output, Tensor) or not output.is_floating_point():
        actual = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"The model returned {actual}; expected floating-point class scores. Pass Classifier(net, "
            "output=function) to select them, or use feint.query for a model that returns labels."
        )
    return output


def has_score_shape(scores: Tensor, image_count: int) -> bool:
    if scores.ndim < 2 and image_count == 1:  # `.squeeze()` removed the batch dimension too
        return True
    return scores.shape[:1] == (image_count,) and sum(size > 1 for size in scores.shape[1:]) <= 1


def flatten_scores(scores: Tensor, image_count: int) -> Tensor:
    """Return `scores` as `[image_count, outputs]`."""
    if not has_score_shape(scores, image_count):
        raise InputError(
            f"The model returned shape {list(scores.shape)} for {image_count} images; expected one row of "
            "class scores per image. Pass Classifier(net, output=function) to select them."
        )
    return scores.reshape(image_count, -1)


def compute_logits(network: Callable[[Tensor], Any], inputs: Tensor, output_kind: OutputKind) -> Tensor:
    """Run `network` and return float32 `[N, classes]` logits whose argmax is that of its own outputs."""
    if output_kind is OutputKind.LOGITS:
        return convert_scores(select_scores(network(inputs)), len(inputs), output_kind)
    with ActivationRecorder() as recorder:
        output = network(inputs)
    scores = select_scores(output)
    return convert_scores(scores, len(inputs), output_kind, recorder.find_input(scores))


def convert_scores(
    scores: Tensor, image_count: int, output_kind: OutputKind, activation_input: Tensor | None = None
) -> Tensor:
    """Convert a model's scores to `[image_count, classes]` logits. One score stands for two classes.

    `activation_input` is the input of the final softmax or sigmoid. It is preferred to a logarithm, because
    saturated probabilities have no gradient.
    """
    scores = flatten_scores(scores, image_count).float()
    is_binary = scores.shape[1] == 1
    if output_kind is OutputKind.LOGITS:
        logits = scores
    elif activation_input is not None:
        logits = activation_input.reshape(scores.shape).float()
    else:
        tiny = torch.finfo(torch.float32).tiny
        logits = (scores.clamp_min(0) + tiny).log()
        if is_binary or output_kind is OutputKind.SIGMOIDS:
            logits = logits - ((1 - scores).clamp_min(0) + tiny).log()
    if is_binary:
        logits, scores = torch.cat([torch.zeros_like(logits), logits], 1), torch.cat([1 - scores, scores], 1)
    if output_kind is OutputKind.LOGITS:
        return logits
    # Probabilities can tie where logits differ. The user sees the tie, so the logits must tie too.
    values = logits.detach()
    is_top = scores == scores.amax(1, keepdim=True)
    return torch.where(is_top, values.amax(1, keepdim=True) + (logits - values), logits)


def convert_to_probabilities(logits: Tensor, output_kind: OutputKind) -> Tensor:
    return logits.sigmoid() if output_kind is OutputKind.SIGMOIDS else logits.softmax(-1)


def zero_masked_logits(logits: Tensor) -> Tensor:
    """Zero the non-finite logits and those of masked classes, which say nothing about the logits' scale."""
    logits = logits.nan_to_num(0, 0, 0)
    is_masked = logits < -MIN_MASK_MAGNITUDE
    remainder = logits.masked_fill(is_masked, 0)
    is_masked &= logits < -MIN_MASK_RATIO * remainder.abs().max()
    return logits.masked_fill(is_masked & ((~is_masked).sum(1, keepdim=True) > 1), 0)


class ActivationRecorder(TorchFunctionMode):
    """Records the last softmax or sigmoid that a model computes."""

    _last_call: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        activation_input = None
        if get_function_name(func) in ACTIVATIONS:  # cloned because the call may be in place
            activation_input = (args[0] if args else kwargs["input"]).clone()
        result = func(*args, **(kwargs or {}))
        if activation_input is not None:
            self._last_call = activation_input, result
        return result

    def find_input(self, scores: Tensor) -> Tensor | None:
        """Return the input of that activation if `scores` is its output, and otherwise None."""
        if self._last_call is None:
            return None
        activation_input, output = self._last_call
        return activation_input if torch.equal(output.flatten().to(scores), scores.flatten()) else None
