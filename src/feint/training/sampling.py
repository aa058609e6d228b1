"""How a `Dataset` or `DataLoader` varies between epochs: by random augmentation or weighted sampling."""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, WeightedRandomSampler

from feint.data.dataset import Data, as_data
from feint.data.torch_datasets import list_indices
from feint.errors import InputError

# A source is static if this many images, or this many passes, repeat exactly under other seeds.
STATIC_IMAGE_COUNT, STATIC_PASS_COUNT = 1000, 8


@dataclass(frozen=True)
class Sampling:
    """The default is a static source whose images are equally likely."""

    is_augmented: bool = False  # whether the source yields different pixels on each pass
    weights: Tensor | None = None  # a `WeightedRandomSampler`'s, one per image
    draw_count: int | None = None  # the images that it draws without replacement; None if it replaces them

    def draw_epoch(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        """Return `len(indices)` of `indices`, in the order of one epoch."""
        count = len(indices)
        if self.weights is None:
            return indices[torch.randperm(count, generator=generator)]
        draw_count = min(count, self.draw_count or count)
        weights = self.weights[indices].expand(math.ceil(count / draw_count), -1)
        samples = torch.multinomial(weights, draw_count, self.draw_count is None, generator=generator)
        return indices[samples.flatten()[:count]]

    def get_weights(self, indices: Tensor) -> Tensor:
        return torch.ones(len(indices)) if self.weights is None else self.weights[indices].float()


def detect_sampling(source: Any, data: Data, *, needs_reload: bool) -> Sampling:
    """Inspect `source`, which `data` was read from. Augmentation is only tested for if `needs_reload`."""
    is_augmented = needs_reload and _is_augmented(data)
    is_loader = isinstance(source, DataLoader)
    sampler = getattr(source.batch_sampler, "sampler", source.sampler) if is_loader else None
    if not isinstance(sampler, WeightedRandomSampler):
        return Sampling(is_augmented)
    weights = sampler.weights[sampler.weights != 0]  # `data` omits the images that are never drawn
    return Sampling(is_augmented, weights, None if sampler.replacement else sampler.num_samples)


def compute_untransformed_fingerprints(source: Any, model: nn.Module) -> Tensor:
    """Return the fingerprints of the images of `source` without its `transform`, as `model` reads files."""
    dataset = source
    if isinstance(source, DataLoader):
        indices = list_indices(source)
        dataset = source.dataset if indices is None else Subset(source.dataset, indices)
    if (untransformed := _remove_transforms(dataset)) is not None:
        with suppress(InputError):  # the dataset requires its transform
            return as_data(untransformed, model).compute_fingerprints()
    return torch.empty(0, dtype=torch.long)


def _is_augmented(data: Data) -> bool:
    if data.reload is None:
        return False
    # Sorted, because an iterable-style source may shuffle.
    expected = data.compute_fingerprints().sort().values
    pass_count = min(math.ceil(STATIC_IMAGE_COUNT / len(data)), STATIC_PASS_COUNT)
    passes = (data.reload(seed).compute_fingerprints().sort().values for seed in range(1, pass_count + 1))
    return not all(torch.equal(actual, expected) for actual in passes)


def _remove_transforms(dataset: Any) -> Any:
    """Return a shallow copy of `dataset` without torchvision's `transform` attribute; None if it has none."""
    if isinstance(dataset, ConcatDataset):
        parts = [_remove_transforms(part) for part in dataset.datasets]
        if all(part is None for part in parts):
            return None
        pairs = zip(parts, dataset.datasets, strict=True)
        return ConcatDataset([original if part is None else part for part, original in pairs])
    if getattr(dataset, "__dict__", {}).get("transform") is not None:
        untransformed = copy.copy(dataset)
        untransformed.transform = _return_image
        return untransformed
    if isinstance(dataset, Subset) and (inner := _remove_transforms(dataset.dataset)) is not None:
        return Subset(inner, dataset.indices)
    return None


def _return_image(image: Any) -> Any:
    return image
