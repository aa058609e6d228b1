"""Validation of a batch in the caller's own loop, without reading a value back from its device."""

import torch
from torch import Tensor

from feint.devices import move_to_device
from feint.errors import InputError

# Bicubic resizing overshoots [0, 1] by a few levels; normalization exceeds it by far more.
RANGE_TOLERANCE = 0.1
SUM_TOLERANCE = 0.02  # for probabilities in half precision


def prepare_images(images: Tensor) -> Tensor:
    """Return a detached copy in [0, 1], in at least float32: half precision would round `eps`."""
    if not isinstance(images, Tensor) or images.ndim != 4 or not images.is_floating_point():
        actual = (
            f"{images.dtype} {list(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
        )
        raise InputError(f"images must be a floating-point [N, C, H, W] tensor in [0, 1]; got {actual}.")
    images = images.detach().to(torch.promote_types(images.dtype, torch.float32))
    _require(
        (images - 0.5).abs() <= 0.5 + RANGE_TOLERANCE,
        "images must be finite pixels in [0, 1]. If they are normalized, remove that transform and pass "
        "feint.Classifier(net, mean=, std=) as the model.",
    )
    return images.clamp(0, 1)


def prepare_labels(labels: Tensor, images: Tensor) -> Tensor:
    """Return `[N]` class indices or `[N, classes]` probabilities, on the device of `images`."""
    if not isinstance(labels, Tensor) or labels.ndim not in (1, 2) or len(labels) != len(images):
        actual = f"shape {list(labels.shape)}" if isinstance(labels, Tensor) else type(labels).__name__
        raise InputError(
            f"labels must be a tensor of {len(images)} class indices or rows of probabilities; got {actual}."
        )
    labels = move_to_device(labels.detach(), images.device)
    if labels.ndim == 1 or labels.shape[1] == 1:
        if not labels.is_floating_point():
            return labels.flatten().to(torch.long, copy=True)
        labels = torch.stack([1 - labels.flatten(), labels.flatten()], 1)  # as for binary cross-entropy
    probabilities = labels.to(torch.float32, copy=True)
    _require(
        (probabilities >= 0).all(1) & ((probabilities.sum(1) - 1).abs() <= SUM_TOLERANCE),
        "Floating-point or [N, classes] labels must be probabilities that sum to 1. For class indices, pass "
        "labels.long().",
    )
    return probabilities / probabilities.sum(1, keepdim=True)


def convert_to_targets(labels: Tensor, class_count: int) -> Tensor:
    """Return `prepare_labels`' result as `[N, class_count]` probabilities."""
    if labels.ndim == 1:
        _require(
            (labels >= 0) & (labels < class_count),
            f"labels must be class indices from 0 to {class_count - 1}, for this model.",
        )
        return (labels[:, None] == torch.arange(class_count, device=labels.device)).float()
    if labels.shape[1] != class_count:
        raise InputError(
            f"labels are probabilities of {labels.shape[1]} classes, but the model has {class_count}. For "
            "class indices, pass labels.long()."
        )
    return labels


def _require(condition: Tensor, message: str) -> None:
    """On CUDA, a violation is a device-side assertion, as for an invalid label in `cross_entropy`."""
    is_satisfied = condition.all()
    try:
        torch._assert_async(
            is_satisfied if condition.is_cuda or condition.is_meta else is_satisfied.cpu(), message
        )
    except RuntimeError as error:
        if message not in str(error):
            raise
        raise InputError(message) from None
