"""How a universal perturbation reaches an image: added to it, or pasted on it as a patch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.criteria import Criterion
from feint.devices import move_to_device
from feint.losses import LogOddsLoss, Loss
from feint.threat_models import broadcast_rows
from feint.transforms.base import Transform
from feint.transforms.compose import Compose
from feint.transforms.patch_placement import PatchPlacement

GRAY = 0.5  # a patch is optimized as its difference from gray, in an L∞ ball of this radius


class Stage(NamedTuple):
    """The progress of the search, for a batch of images."""

    remaining_fraction: Tensor  # per image, of its perturbation's current round
    is_weak: bool  # the result of the application's `is_weak`


class PerturbedBatch(NamedTuple):
    inputs: Tensor
    backpropagate: Callable[[Tensor], Tensor]  # from the gradient of `inputs` to that of the perturbations
    loss: Loss | None = None  # replaces the attack's loss in the gradient


@dataclass(frozen=True)
class AdditiveApplication:
    """Adds the perturbation and clamps to [0, 1].

    Attributes:
        exact_gradient_fraction: The final fraction of each round that uses the clamp's exact gradient.
            Before it the gradient passes straight through, so that a clamped pixel can return.
        augmentation: Transforms the clean images of each step.
        transform: Transforms the perturbed images.
    """

    description: ClassVar[str] = "Optimizing perturbations"
    exact_gradient_fraction: float = 0.4
    augmentation: Transform | None = None
    transform: Compose = field(default_factory=Compose)

    def is_weak(self, remaining_fraction: Tensor, best_rate: Tensor) -> bool:
        return False

    def perturb_batch(
        self, images: Tensor, delta: Tensor, stage: Stage, generator: torch.Generator
    ) -> PerturbedBatch:
        if self.augmentation:
            params = self.augmentation.sample_params(len(images), generator)
            images = self.augmentation.transform_batch(images, params)
        unclamped = images + delta
        inputs = unclamped.clamp(0, 1)
        is_straight = move_to_device(stage.remaining_fraction > self.exact_gradient_fraction, images.device)
        has_gradient = (inputs == unclamped) | broadcast_rows(is_straight, inputs)
        if not self.transform:
            return PerturbedBatch(inputs, lambda gradient: gradient * has_gradient)
        transform = self.transform.oversample_bounds()
        outputs = transform.transform_batch(
            inputs.requires_grad_(), transform.sample_params(len(inputs), generator)
        )
        return PerturbedBatch(
            outputs.detach(),
            lambda gradient: torch.autograd.grad(outputs, inputs, gradient)[0] * has_gradient,
        )

    def perturb_for_validation(self, images: Tensor, delta: Tensor, generator: torch.Generator) -> Tensor:
        inputs = (images + delta).clamp(0, 1)
        if not self.transform:
            return inputs
        return torch.stack([self.transform.transform_pixels(image, generator) for image in inputs]).to(images)


@dataclass(frozen=True)
class PatchApplication:
    """Pastes the patch. While it is weak each image gets several copies, so one gradient covers more poses.

    Attributes:
        placement: The shape of the patch and the transformations.
        max_copy_count: The largest number of copies per image.
        max_coverage: The fraction of an image that the copies may cover.
        single_copy_fraction: The final fraction of each round that uses one copy.
        strong_rate: The validation success rate from which one copy is used throughout.
        copy_temperature: Several copies would saturate a hinge loss, so they maximize the log-odds at this
            temperature, which approach the logit.
    """

    description: ClassVar[str] = "Optimizing patches"
    placement: PatchPlacement
    max_copy_count: int = 5
    max_coverage: float = 0.25
    single_copy_fraction: float = 0.25
    strong_rate: float = 0.6
    copy_temperature: float = 16.0

    @property
    def transform(self) -> Compose:
        return self.placement.transform

    def is_weak(self, remaining_fraction: Tensor, best_rate: Tensor) -> bool:
        """Whether most images should get several copies. `best_rate` is -1 before the first validation."""
        is_weak = (remaining_fraction > self.single_copy_fraction) & (best_rate < self.strong_rate)
        return bool(is_weak.float().mean() > 0.5)

    def perturb_batch(
        self, images: Tensor, delta: Tensor, stage: Stage, generator: torch.Generator
    ) -> PerturbedBatch:
        capacity = int(self.max_coverage * images.shape[2:].numel() / delta.shape[2:].numel())
        copy_count = max(1, min(capacity, self.max_copy_count)) if stage.is_weak else 1
        transform = self.transform.oversample_bounds()
        placement = PatchPlacement(GRAY + delta.requires_grad_(), self.placement.shape, transform, copy_count)
        inputs = placement.transform_batch(images, placement.sample_params(len(images), generator))
        return PerturbedBatch(
            inputs.detach(),
            lambda gradient: torch.autograd.grad(inputs, delta, gradient)[0],
            _ScaleFreeLogOddsLoss(self.copy_temperature) if copy_count > 1 else None,
        )

    def perturb_for_validation(self, images: Tensor, delta: Tensor, generator: torch.Generator) -> Tensor:
        placement = replace(self.placement, patches=GRAY + delta.cpu()[None])
        outputs = [placement.transform_with_pillow(image, generator) for image in images.cpu()]
        return torch.stack(outputs).to(images)


class _ScaleFreeLogOddsLoss(LogOddsLoss):
    def compute_loss(self, outputs: Tensor, labels: Tensor, criterion: Criterion, scale: Tensor) -> Tensor:
        return super().compute_loss(outputs, labels, criterion, scale) / scale


@dataclass(frozen=True)
class Tiling:
    """Optimizes one repeated tile first (Huang et al. 2024), so that each image gives a gradient per copy.

    Attributes:
        size: The side of a tile. A multiple of the network's stride gives all copies the same features.
        targeted_image_count: The images after which the pixels of a targeted perturbation are untied.
        untargeted_image_count: The same without a target, where untied pixels mostly overfit.
    """

    size: int = 64
    targeted_image_count: int = 2400
    untargeted_image_count: int = 22_600

    def average_tiles(self, values: Tensor) -> Tensor:
        """Replace each tile with the mean of all tiles."""
        height, width = values.shape[2:]
        rows, columns = math.ceil(height / self.size), math.ceil(width / self.size)
        padded = F.pad(values, (0, columns * self.size - width, 0, rows * self.size - height))
        tile: Tensor = padded.unflatten(3, (columns, self.size)).unflatten(2, (rows, self.size)).mean((2, 4))
        return tile.repeat(1, 1, rows, columns)[:, :, :height, :width]

    def find_tied_rows(self, is_targeted: Tensor, used_image_count: Tensor) -> Tensor:
        max_count = torch.where(is_targeted, self.targeted_image_count, self.untargeted_image_count)
        return used_image_count <= max_count
