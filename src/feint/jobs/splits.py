"""Selecting test images that neither a job nor feint's earlier training has used."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from feint.data.dataset import Data, as_data
from feint.data.selection import sample_stratified
from feint.errors import InputError
from feint.jobs.lifecycle import as_classifiers
from feint.jobs.validation import select_held_out


class Splits(NamedTuple):
    """Disjoint sets of images.

    Attributes:
        train: The images to optimize on.
        test: The images to score on.
        notes: How many test images were excluded, for a result's `add_notes`.
    """

    train: Data
    test: Data
    notes: list[str]


def split_data(data: Any, model: nn.Module, test: Any = None, *, include_training: bool = False) -> Splits:
    """Return training and test images, as the commands that take `--test` select them.

    Args:
        data: The training images.
        model: The model. Images that feint trained it on are excluded from the test set.
        test: The test images, of which those that are also in `data` are excluded. By default, a fifth of
            `data` is held out, always the same.
        include_training: Keep the test images that feint trained `model` on.

    Returns:
        The training set, the test set, and notes on the exclusions.

    Raises:
        InputError: If no test image remains, or the image sizes of the two sets differ.
    """
    train = as_data(data, model)
    train, candidates = train.split() if test is None else (train, as_data(test, model))
    if not len(candidates):
        raise InputError("test (--test) has no images to score on.")
    if candidates.pixels.shape[1:] != train.pixels.shape[1:]:
        raise InputError(f"data is {train} but test (--test) is {candidates}; their image sizes must agree.")
    unseen, notes = select_held_out(candidates, as_classifiers(model), include_training)
    held_out = unseen.exclude_fingerprints(train.compute_fingerprints())
    if duplicate_count := len(unseen) - len(held_out):
        notes.append(f"{duplicate_count:,} test images are also in the training data, and were excluded.")
    return Splits(train, held_out, notes)


def sample_data(
    data: Any,
    model: nn.Module | Sequence[nn.Module],
    count: int,
    *,
    include_training: bool = False,
    seed: int = 0,
) -> Data:
    """Return a random sample of test images, stratified by class, as `--count` selects it.

    Args:
        data: The images to draw from.
        model: One model or several. Images that feint trained any of them on are excluded before the draw.
        count: The sample size. All remaining images are returned if there are no more than this.
        include_training: Also draw from the images that feint trained the models on.
        seed: The random seed.

    Returns:
        The sample, in the order of `data`.

    Raises:
        InputError: If `count` is not a positive integer, or every image was used in training.
    """
    classifiers = as_classifiers(model)
    unseen, _ = select_held_out(as_data(data, classifiers[-1]), classifiers, include_training)
    return sample_stratified(unseen, count, seed)
