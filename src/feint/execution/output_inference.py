"""Inference of what a model's outputs are. Whatever is ambiguous is refused."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from feint.errors import InputError
from feint.execution.tracing import ForwardTrace
from feint.models.classifier import Classifier
from feint.models.outputs import ACTIVATIONS, OutputKind, flatten_scores, has_score_shape, select_scores

PROBABILITY_TOLERANCE = 1e-2  # covers bf16 and probabilities rounded to a few decimals
MIN_LABEL_AGREEMENT = 0.5
FEATURE_WIDTH_MULTIPLE = 16  # of hidden layers, and rarely of class counts
AFFINE_OPERATIONS = {"linear", "conv1d", "conv2d", "addmm", "matmul", "mm", "einsum", "batch_norm"}
_HIDDEN_OPERATIONS = {"relu", "relu6", "leaky_relu", "hardtanh", "hardswish", "silu", "gelu", "layer_norm"}
_MULTICLASS_FIX = 'If the largest output is the class, pass Classifier(net, task="multiclass") (--task).'


def check_task_supported(classifier: Classifier) -> None:
    if classifier.task in ("multi-label", "embedding"):
        raise InputError(
            f"{classifier.name} has task={classifier.task!r}, which feint does not support yet; "
            'expected "multiclass" or "binary".'
        )


def check_tuple_output(classifier: Classifier, output: Any, image_count: int, trace: ForwardTrace) -> None:
    """Refuse a tuple in which another element than the first could be the class scores."""
    if hasattr(output, "logits") or not isinstance(output, Sequence):
        return
    first = select_scores(output)
    scores, class_count = flatten_scores(first, image_count), len(classifier.classes or ())
    for other in tree_leaves(list(output[1:])):
        if not (isinstance(other, Tensor) and other.is_floating_point() and other.ndim):
            continue
        if not has_score_shape(other, image_count) or trace.depends_on(first, other):
            continue
        other = flatten_scores(other, image_count)
        is_equivalent = scores.shape[1] > 1 and torch.equal(scores.argsort(1), other.argsort(1))
        if not is_equivalent and not max(2, scores.shape[1]) == class_count != max(2, other.shape[1]):
            raise InputError(
                f"The model returns a tuple with tensors of {scores.shape[1]} and {other.shape[1]} values "
                "per image, and either could be the class scores. Select them with "
                "Classifier(net, output=lambda outputs: outputs[INDEX])."
            )


def infer_output_kind(classifier: Classifier, scores: Tensor, origin: str | None) -> OutputKind:
    """Infer the kind of a model's `[N, outputs]` scores.

    Args:
        classifier: Its `output`, `task` and `classes` settle what is ambiguous.
        scores: The outputs for several different images.
        origin: The operation that produced them, from `ForwardTrace.get_origin`.

    Raises:
        InputError: The kind is ambiguous, unsupported, or contradicts `classifier.output`.
    """
    scores = scores[~scores.isnan().any(1)].double()
    width = scores.shape[1]
    if classifier.task == "binary" and width > 2:
        raise InputError(f'task="binary" requires one or two outputs per image; got {width}.')
    if not len(scores):
        raise InputError("The model returned NaN scores, so it has no prediction. Check its weights.")
    low, high = (float(bound) for bound in scores.aminmax())
    in_unit_interval = low >= 0 and high <= 1 + 1e-6
    observed = f"from {low:.3g} to {high:.3g}"
    if classifier.output == "probabilities" and not in_unit_interval:
        raise InputError(f'output="probabilities" requires scores in [0, 1]; got scores {observed}.')
    are_probabilities = classifier.output == "probabilities" or (in_unit_interval and origin in ACTIVATIONS)

    if width == 1:
        if are_probabilities and classifier.output == "logits":
            raise InputError(f'The model ends in a {origin}, so output="logits" is wrong; leave it out.')
        if are_probabilities:
            return OutputKind.PROBABILITIES
        if classifier.output == "logits" or low < 0 < high or origin in AFFINE_OPERATIONS:
            return OutputKind.LOGITS
        raise InputError(
            f"The model returns one score per image, {observed}, which could be a logit or a probability. "
            'Pass Classifier(net, output="probabilities") or output="logits" (--output).'
        )

    if in_unit_interval and ((scores.sum(1) - 1).abs() < PROBABILITY_TOLERANCE).all():
        return OutputKind.PROBABILITIES
    if classifier.task is None and classifier.classes is None and _is_embedding(scores, origin):
        raise InputError(
            f"The model's {width} outputs look like an embedding or hidden features, which feint does not "
            f"support yet. Add the classification head. {_MULTICLASS_FIX}"
        )
    could_be_probabilities = in_unit_interval and classifier.output != "logits" and origin is None
    return OutputKind.SIGMOIDS if are_probabilities or could_be_probabilities else OutputKind.LOGITS


def check_single_label(classifier: Classifier, predictions: Tensor, labels: Tensor | None) -> None:
    """Refuse independent sigmoids, unless `task` or labels that their argmax matches show one class each."""
    if classifier.task is not None:
        return
    if labels is None or (predictions == labels).float().mean() <= MIN_LABEL_AGREEMENT:
        raise InputError(
            "The model returns an independent probability per class, as a multi-label model does, which "
            f"feint does not support yet. {_MULTICLASS_FIX}"
        )


def _is_embedding(scores: Tensor, origin: str | None) -> bool:
    norms = scores.norm(dim=1)
    varies = bool((scores - scores[0]).abs().max() > 1e-2 * norms[0] / scores.shape[1] ** 0.5)
    has_constant_norm = bool((norms / norms[0] - 1).abs().max() < 1e-5 or (norms - 1).abs().max() < 5e-3)
    is_normalized = has_constant_norm and varies and origin not in AFFINE_OPERATIONS
    is_hidden = origin in _HIDDEN_OPERATIONS and scores.shape[1] % FEATURE_WIDTH_MULTIPLE == 0
    return is_normalized or is_hidden or origin == "normalize"
