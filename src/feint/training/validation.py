"""Validation images, and paired comparisons of two sets of weights on them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from feint.data.dataset import Data
from feint.io.checkpoints import State
from feint.rng import seed_generators
from feint.training.methods import Batch, TrainingMethod
from feint.training.trainable_models import TrainableModel, copy_weights, load_weights

MIN_VALIDATION_IMAGES, MAX_VALIDATION_IMAGES = 32, 500
MIN_IMAGES_TO_SPLIT = 30
PIXELS_PER_BATCH = 1 << 22
NOISE_Z_SCORE, SIGNIFICANT_Z_SCORE = 1.0, 2.0
MIN_RETAINED_ACCURACY = 0.9  # as a fraction of the reference accuracy
HASH_MODULUS = 1_000_003


@dataclass(frozen=True)
class RegressionCheck:
    """Compares the model's current weights with its initial ones. `method` defines robust accuracy.

    Attributes:
        is_strict: Also count a large loss that is above noise but not significant, and accept a gain that is
            not significant only if it reaches that loss. Weak evidence justifies a retry, not a refusal.
        min_gain_per_loss: The gain in robust accuracy that justifies a unit of lost clean accuracy.
    """

    model: TrainableModel
    method: TrainingMethod
    initial_weights: State
    is_strict: bool = False
    min_gain_per_loss: float = 0.1

    def has_changed_weights(self) -> bool:
        tensors = self.model.classifier.state_dict(keep_vars=True)
        names = (name for name, tensor in tensors.items() if tensor.requires_grad)
        return not all(torch.equal(tensors[name].cpu(), self.initial_weights[name]) for name in names)

    def describe_regression(self, data: Data, sample_weights: Tensor) -> str | None:
        """Describe a loss of clean accuracy on `data` without a gain in robust accuracy, or return None."""

        def compute_accuracy(mask: Tensor) -> float:
            return float(sample_weights[mask].sum() / sample_weights.sum())

        correct = self._measure_both(partial(measure_correct, self.model, data))
        before, after = map(compute_accuracy, correct)
        is_large = self.is_strict and after < MIN_RETAINED_ACCURACY * before
        if compute_z_score(*correct, sample_weights) >= -(NOISE_Z_SCORE if is_large else SIGNIFICANT_Z_SCORE):
            return None
        # A nearly constant model is trivially robust on one class, which is no gain.
        if beats_majority_class(correct[1], data, sample_weights):
            robust = self._measure_both(partial(measure_robust, self.model, data, self.method))
            gain = compute_accuracy(robust[1]) - compute_accuracy(robust[0])
            z_score = compute_z_score(*robust, sample_weights)
            min_ratio = 1.0 if is_large and z_score <= SIGNIFICANT_Z_SCORE else self.min_gain_per_loss
            if z_score > NOISE_Z_SCORE and gain >= min_ratio * (before - after):
                return None
        return f"accuracy on {len(data):,} images fell from {before:.1%} to {after:.1%}"

    def _measure_both(self, measure: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        trained_weights = copy_weights(self.model.classifier)
        load_weights(self.model.classifier, self.initial_weights)
        before = measure()
        load_weights(self.model.classifier, trained_weights)
        return before, measure()


def split_validation(data: Data, method: TrainingMethod, seed: int) -> tuple[Tensor, Tensor]:
    """Return training and validation indices: a random fifth if `method` selects weights on them.

    Otherwise a tenth is held out, or up to a fifth of a small set, and every class keeps a training image.
    That split ignores `seed` and the order of `data`, so later training validates on the same unseen images.
    """
    if method.selects_weights:
        return data.split_indices(seed, MAX_VALIDATION_IMAGES)
    assert data.labels is not None
    count = len(data)
    validation_count = min(max(count // 10, min(count // 5, MIN_VALIDATION_IMAGES)), MAX_VALIDATION_IMAGES)
    order = (data.compute_fingerprints() % HASH_MODULUS).argsort(stable=True)
    last_of_class = dict(zip(data.labels[order].tolist(), order.tolist(), strict=True))
    candidates = order[~torch.isin(order, torch.tensor(list(last_of_class.values())))]
    validation_indices = candidates[: validation_count if count >= MIN_IMAGES_TO_SPLIT else 0]
    indices = torch.arange(count)
    return indices[~torch.isin(indices, validation_indices)], validation_indices


def measure_correct(model: TrainableModel, data: Data) -> Tensor:
    """Return which images of `data` the model classifies correctly."""
    return _map_batches(model, data, lambda batch: model.compute_correct_mask(batch.images, batch.labels))


def measure_robust(model: TrainableModel, data: Data, method: TrainingMethod) -> Tensor:
    """Return which images of `data` are robust. Every call uses the same random starts."""
    return _map_batches(model, data, partial(method.compute_robust_mask, model))


def measure_accuracy(
    model: TrainableModel, data: Data, compute_mask: Callable[[TrainableModel, Batch], Tensor]
) -> float:
    return float(_map_batches(model, data, partial(compute_mask, model)).double().mean())


def compute_z_score(before: Tensor, after: Tensor, weights: Tensor | None = None) -> float:
    """Return McNemar's statistic of two masks of the same images; positive if `after` has more successes."""
    differences = (after.float() - before.float()) * (1 if weights is None else weights)
    return float(differences.sum() / differences.norm()) if differences.any() else 0.0


def retains_accuracy(correct: Tensor, reference: Tensor) -> bool:
    return int(correct.sum()) >= MIN_RETAINED_ACCURACY * int(reference.sum())


def beats_majority_class(correct: Tensor, data: Data, weights: Tensor | None = None) -> bool:
    """Return whether `correct` is significantly better than always predicting the most frequent label."""
    assert data.labels is not None
    is_majority = data.labels == data.labels.bincount(weights).argmax()
    return compute_z_score(is_majority, correct, weights) > SIGNIFICANT_Z_SCORE


def _map_batches(model: TrainableModel, data: Data, compute_mask: Callable[[Batch], Tensor]) -> Tensor:
    assert data.labels is not None
    device = model.evaluator.device
    batch_size = max(model.evaluator.batch_size, PIXELS_PER_BATCH // data.pixels.shape[1:].numel())
    model.classifier.eval()
    masks = []
    with seed_generators(0, device):
        for indices in torch.arange(len(data)).split(batch_size):
            batch = Batch(data.take(indices).to(device), data.labels[indices].to(device))
            masks.append(compute_mask(batch).cpu())
    return torch.cat(masks)
