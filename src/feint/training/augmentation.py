"""Batched augmentation, limited to the flips and shifts that are measured to keep the labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.data.dataset import Data
from feint.data.selection import sample_stratified
from feint.errors import InputError, check_choice
from feint.rng import create_generator
from feint.threat_models import TINY
from feint.training.batch_checks import RANGE_TOLERANCE
from feint.transforms.augmentation import RandomFlipShift
from feint.transforms.base import Transform, UserTransform

Augment = str | bool | Transform | Callable[[Tensor], Tensor]

AUGMENT_NAMES = ("auto", "none", "flip", "shift", "flip,shift")
MAX_SHIFT_FRACTION = 1 / 8
SHIFT_FRACTION_PER_EPOCH = 1 / 64  # shifts slow the fit down, so they grow only as images repeat

MEASURED_IMAGE_RANGE, MEASURED_SIDE = (2000, 6000), 32
MIN_RETAINED_SEPARATION = 0.85
FILTER_COUNT, POOLED_SIDES = 16, (1, 4)
FILTER_POWERS = {3: 1, 7: 2}  # by filter size. Squared energy tells a shape from its rotation by 180°.
WHITENING_DAMPING = 0.1  # of the largest singular value
MIN_IMAGES_PER_CLASS = 50  # with fewer, the test misses digits on cluttered backgrounds
MAX_CLASS_Z_SCORE, MAX_COMBINED_Z_SCORE = 6.0, 3.5


@dataclass(frozen=True)
class Augmentation:
    """The default does nothing."""

    flips: bool = False
    max_shift: float = 0.0  # as a fraction of each side
    user_transform: UserTransform | None = None

    @property
    def description(self) -> str:
        if self.user_transform:
            return self.user_transform.name
        parts = {"flip": self.flips, f"shift by up to {self.max_shift:.0%}": self.max_shift}
        return ", ".join(name for name, is_used in parts.items() if is_used) or "none"

    def augment_batch(self, images: Tensor, epoch: int, generator: torch.Generator) -> Tensor:
        shift = min(self.max_shift, epoch * SHIFT_FRACTION_PER_EPOCH)
        if not (self.user_transform or self.flips or shift):
            return images
        transform: Transform = self.user_transform or RandomFlipShift(shift, self.flips, is_circular=False)
        return transform.transform_batch(images, transform.sample_params(len(images), generator))


def select_augmentation(augment: Any, data: Data, *, is_augmented: bool) -> Augmentation:
    """Resolve the argument `augment`. "auto" adds nothing to a source that `is_augmented` itself."""
    if isinstance(augment, bool) or augment is None:
        augment = "auto" if augment else "none"
    if not isinstance(augment, str):
        transform, sample = UserTransform(augment, "augment"), data.get_sample()
        output = transform.call_component(sample, transform.sample_params(len(sample), create_generator(0)))
        if (output - 0.5).abs().max() > 0.5 + 5 * RANGE_TOLERANCE:
            raise InputError(
                f"augment must return pixels in [0, 1]; got {output.min():.3g} to {output.max():.3g}. Move "
                "normalization to feint.Classifier(net, mean=, std=)."
            )
        return Augmentation(user_transform=transform)
    check_choice("augment", augment, AUGMENT_NAMES)
    if augment != "auto":
        return Augmentation("flip" in augment, MAX_SHIFT_FRACTION if "shift" in augment else 0.0)
    if is_augmented:
        return Augmentation()
    assert data.labels is not None
    (min_count, max_count), class_count = MEASURED_IMAGE_RANGE, len(data.labels.unique())
    sample_data = sample_stratified(
        data, min(max(min_count, (MIN_IMAGES_PER_CLASS + 1) * class_count), max_count)
    )
    assert sample_data.labels is not None
    size = min(data.pixels.shape[2], MEASURED_SIDE), min(data.pixels.shape[3], MEASURED_SIDE)
    batches = torch.arange(len(sample_data)).split(64)
    images = torch.cat([F.adaptive_avg_pool2d(sample_data.take(batch).float(), size) for batch in batches])
    labels = sample_data.labels.unique(return_inverse=True)[1]
    return Augmentation(is_mirror_symmetric(images, labels), measure_max_shift(images, labels))


def is_mirror_symmetric(images: Tensor, labels: Tensor) -> bool:
    """Return whether no class differs significantly from its mirror image, as digits, text and arrows do.

    If a class is symmetric, each image's change in random convolutional features under a flip is as likely
    as its negative. The test statistic is the sum of the changes' pairwise cosines, over its deviation.
    """
    counts = labels.bincount()
    if counts.median() < MIN_IMAGES_PER_CLASS or min(images.shape[2:]) < 2 * max(FILTER_POWERS):
        return False
    for changes in _generate_feature_changes(images):
        classes = changes[labels.argsort()].split(counts.tolist())
        cosines = [(rows @ rows.T).triu(1) for rows in classes]
        z_scores = torch.stack([values.sum() / values.norm().clamp_min(TINY) for values in cosines])
        if z_scores.max() > MAX_CLASS_Z_SCORE or z_scores.sum() > MAX_COMBINED_Z_SCORE * len(counts) ** 0.5:
            return False
    return True


def _generate_feature_changes(images: Tensor) -> Iterator[Tensor]:
    """Yield whitened unit rows. The features ignore polarity, and global pooling ignores position."""
    for size, power in FILTER_POWERS.items():
        noise = torch.randn(FILTER_COUNT, 1, size + 1, size + 1, generator=create_generator(0))
        filters = F.avg_pool2d(noise, 2, stride=1)
        filters -= filters.mean((2, 3), keepdim=True)
        original, mirrored = (
            torch.cat([_compute_energies(batch, filters, power) for batch in version.split(32)])
            for version in (images, images.flip(3))
        )
        for side in POOLED_SIDES:
            ratios = F.adaptive_avg_pool2d(original, side) / F.adaptive_avg_pool2d(mirrored, side)
            left, values, _ = torch.linalg.svd(ratios.log().flatten(1), full_matrices=False)
            yield F.normalize(left * values / (values + WHITENING_DAMPING * values[0] + TINY))


def _compute_energies(images: Tensor, filters: Tensor, power: int) -> Tensor:
    responses = F.conv2d(images.flatten(0, 1)[:, None], filters).unflatten(0, images.shape[:2])
    return F.adaptive_avg_pool2d(responses.square_().sum(1).pow_(power), max(POOLED_SIDES)) + 1e-12


def measure_max_shift(images: Tensor, labels: Tensor) -> float:
    """Return the largest shift, as a fraction of the side, that keeps the class means apart.

    If the position of an object defines its class, or objects are aligned, shifts blur the means together.
    """
    counts, side = labels.bincount(), min(images.shape[2:])
    centered = images - images.mean(0)
    sums = torch.zeros(len(counts), *images.shape[1:]).index_add_(0, labels, centered)

    def compute_separation(shifted: Tensor) -> Tensor:
        # Each image against the mean of the others in its class, whose sampling noise is independent of it.
        return (shifted * (sums[labels] - centered)).flatten(1).sum(1) / (counts[labels] - 1).clamp_min(1)

    unshifted = compute_separation(centered)
    for shift in range(1, int(MAX_SHIFT_FRACTION * side) + 1):
        transform = RandomFlipShift(shift / side, flips=False, is_circular=False)
        shifted = transform.transform_batch(
            centered, transform.sample_params(len(images), create_generator(0))
        )
        losses = MIN_RETAINED_SEPARATION * unshifted - compute_separation(shifted)
        if losses.sum() > 2 * losses.norm():  # by two standard errors
            return (shift - 1) / side
    return int(MAX_SHIFT_FRACTION * side) / side
