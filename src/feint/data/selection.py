"""Which images of a dataset count toward a rate."""

import torch
from torch import Tensor

from feint.data.dataset import Data, select_unused
from feint.errors import check_counts
from feint.models.classifier import Classifier
from feint.rng import create_generator


def shuffle_by_class(labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return random indices that are grouped by class, and the ascending group number of each."""
    order = torch.randperm(len(labels), generator=generator)
    classes, class_indices = labels.unique(return_inverse=True)
    class_ranks = torch.randperm(len(classes), generator=generator)
    ranks, positions = class_ranks[class_indices[order]].sort(stable=True)
    return order[positions], ranks


def sample_stratified(data: Data, count: int | None, seed: int = 0) -> Data:
    """Draw at most `count` images without replacement, from each class in proportion to its size.

    Every image is equally likely, so a rate on the sample is unbiased. The images keep their order.
    """
    check_counts(count=count)
    if count is None or count >= len(data):
        return data
    return data[sample_indices(torch.zeros(len(data)) if data.labels is None else data.labels, count, seed)]


def sample_indices(labels: Tensor, count: int, seed: int = 0) -> Tensor:
    """As `sample_stratified`, but return ascending indices into `labels`."""
    count, generator = min(count, len(labels)), create_generator(seed)
    order, _ = shuffle_by_class(labels, generator)
    # Systematic sampling: equally spaced positions from a random start round each class's quota up or down.
    start = torch.randint(len(labels), (), generator=generator)
    positions = (start + torch.arange(count) * len(labels)) // count
    return order[positions].sort().values


def find_training_images(data: Data, *classifiers: Classifier) -> Tensor:
    """Return a mask of the images in `data` that any of `classifiers` is known to have been trained on."""
    fingerprints = torch.cat([classifier.training_fingerprints for classifier in classifiers])
    if any(_has_training_digest(data, classifier) for classifier in classifiers):
        fingerprints = torch.cat([fingerprints, data.compute_fingerprints()[data.split_indices()[0]]])
    if not len(fingerprints):
        return torch.zeros(len(data), dtype=torch.bool)
    return torch.isin(data.compute_fingerprints(), fingerprints)


def exclude_training_images(data: Data, *classifiers: Classifier) -> Data:
    """Return the held-out images. Call it before sampling: `trained_on` identifies only a whole dataset."""
    is_training = find_training_images(data, *classifiers)
    if len(classifiers) == 1 and _has_training_digest(data, classifiers[0]):
        order = torch.cat(data.split_indices())  # the run hash of stored checkpoints depends on this order
        data, is_training = data[order], is_training[order]
    return select_unused(data, is_training, "training", ", or include_training=True (--include-training)")


def _has_training_digest(data: Data, classifier: Classifier) -> bool:
    """Format 1 stores only a digest of the whole dataset, of which `Data.split` gave the training part."""
    return classifier.trained_on is not None and classifier.trained_on == data.compute_digest()
