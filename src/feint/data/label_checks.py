"""Detects labels that are shifted or permuted relative to the model's classes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from feint.class_names import get_short_name
from feint.data.dataset import Data
from feint.data.labels import SortedNames
from feint.data.selection import shuffle_by_class
from feint.errors import InputError
from feint.rng import create_generator

MIN_IMAGE_COUNT = 20
MAX_IMAGE_COUNT = 256
BATCH_SIZE = 16
MIN_IMAGES_PER_CLASS = 16
PLAUSIBLE_ACCURACY = 0.7  # at or above it, no more images are predicted
MAX_UNCONFIRMED_ACCURACY = 0.5  # an assumed class order must exceed it
MAX_ACCURACY_RATIO = 1 / 3  # accuracy with the labels as given, over accuracy with them remapped
MAX_P_VALUE = 1e-5
# Cohen's kappa that a remapping must reach. An untrained model can separate a few classes well, and many
# to a degree that a fitted remapping exploits; it does not follow a predefined remapping of many classes.
MAX_FEW_CLASS_COUNT = 4
MIN_FEW_CLASS_KAPPA = 0.8
MIN_FITTED_KAPPA = 0.6
MIN_PREDEFINED_KAPPA = 0.35


def check_label_alignment(data: Data, classes: Sequence[str], predict: Callable[[Tensor], Tensor]) -> None:
    """Refuse labels that the model contradicts, if a shift or another class order makes them agree.

    `predict` maps CPU images to class indices. It gets a seeded sample of at most `MAX_IMAGE_COUNT` images,
    until accuracy is plausible. If the class order is only assumed (`SortedNames`), it gets the whole
    sample, however small, which must confirm that order.
    """
    data.check_labels(len(classes))
    if data.labels is None or data.trust_labels or not len(data):
        return
    is_order_assumed = isinstance(data.classes, SortedNames)
    indices = _sample_by_class(data.labels)
    labels = data.labels[indices]
    if not is_order_assumed and (len(indices) < MIN_IMAGE_COUNT or len(labels.unique()) < 2):
        return
    predictions = labels[:0]
    for batch in indices.split(BATCH_SIZE):
        predictions = torch.cat([predictions, predict(data.take(batch)).cpu()])
        accuracy = float((predictions == labels[: len(predictions)]).float().mean())
        if accuracy >= PLAUSIBLE_ACCURACY and not is_order_assumed:
            return
    if is_order_assumed and (accuracy <= MAX_UNCONFIRMED_ACCURACY or _has_class_cycle(labels, predictions)):
        raise InputError(
            "The labels are names, but the model has none, and its predictions do not confirm that its "
            f"classes are the sorted names (accuracy {accuracy:.0%} on {len(indices)} images). "
            "Pass classes= to feint.Classifier (--classes)."
        )
    if explanation := _explain_errors(labels, predictions, classes):
        cause, mapping = explanation
        label = int(labels[(mapping[labels] == predictions) & (labels != predictions)].mode().values)
        remapped_accuracy = float((mapping[labels] == predictions).float().mean())
        label_name, class_name = (_describe_class(index, classes) for index in (label, int(mapping[label])))
        raise InputError(
            f"The labels do not match the model's classes: accuracy on {len(labels)} images is "
            f"{accuracy:.0%}, but {remapped_accuracy:.0%} if {cause}. For example, label {label_name} "
            f"is predicted as {class_name}. If the labels are correct, "
            "pass feint.Data(images, labels, trust_labels=True) (--trust-labels)."
        )


def _sample_by_class(labels: Tensor) -> Tensor:
    """Draw several images of each of some classes: one image per class cannot reveal a permutation."""
    generator = create_generator(0)
    order, ranks = shuffle_by_class(labels, generator)
    index_in_class = torch.arange(len(labels)) - torch.searchsorted(ranks, ranks)
    quota = max(MIN_IMAGES_PER_CLASS, MAX_IMAGE_COUNT // len(labels.unique()))
    indices = order[index_in_class < quota][:MAX_IMAGE_COUNT]
    return indices[torch.randperm(len(indices), generator=generator)]


def _has_class_cycle(labels: Tensor, predictions: Tensor) -> bool:
    """True if some classes are each predicted mostly as another of them, as when two are swapped."""
    successors = {}
    for label in labels.unique().tolist():
        class_predictions = predictions[labels == label]
        mode = int(class_predictions.mode().values)
        if mode != label and (class_predictions == mode).float().mean() > 0.5:
            successors[label] = mode
    members = set(successors)
    while (reached := {successors[label] for label in members} & members) != members:
        members = reached
    return bool(members)


def _explain_errors(labels: Tensor, predictions: Tensor, classes: Sequence[str]) -> tuple[str, Tensor] | None:
    """Return the cause, and the mapping from labels to classes, that explains the errors."""
    explanations = [
        (cause, mapping)
        for cause, mapping in _list_common_mappings(classes)
        if _is_explanation(mapping, labels, predictions, MIN_PREDEFINED_KAPPA)
    ]
    # Fitted on one half and tested on the other, because some permutation fits any small sample.
    half = len(labels) // 2
    fitted = _fit_mapping(labels[:half], predictions[:half], len(classes))
    if _is_explanation(fitted, labels[half:], predictions[half:], MIN_FITTED_KAPPA):
        cause = "the classes are in another order (pass classes= to feint.Classifier, and label by name)"
        explanations.append((cause, fitted))
    return max(explanations, key=lambda pair: int((pair[1][labels] == predictions).sum()), default=None)


def _list_common_mappings(classes: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    indices = torch.arange(len(classes))
    if len(classes) == 2:
        yield "the two labels are swapped (use 1 - labels, or reverse classes=)", 1 - indices
    yield "the labels are 1-based or count a background class (subtract 1)", indices - 1
    yield "the model's class 0 is a background class (add 1 to the labels)", indices + 1
    by_digits = torch.tensor(sorted(range(len(classes)), key=str))
    yield "the labels index numbers sorted as text: 0, 1, 10, 11, 2 (label by number)", by_digits
    cause = "the model's classes are numbers sorted as text: 0, 1, 10, 11, 2 (pass that order as classes=)"
    yield cause, by_digits.argsort()
    by_name = torch.tensor(sorted(range(len(classes)), key=classes.__getitem__))
    yield "the labels index the sorted class names (label by name)", by_name
    yield "the model's outputs follow the sorted class names (sort classes=)", by_name.argsort()


def _fit_mapping(labels: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """Match labels to predictions greedily and one-to-one. An unmatched label maps to -1."""
    matches: dict[int, int] = {}
    pair_counts = Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
    for (label, prediction), _ in pair_counts.most_common():
        if label not in matches and prediction not in matches.values():
            matches[label] = prediction
    return torch.tensor([matches.get(label, -1) for label in range(class_count)])


def _is_explanation(mapping: Tensor, labels: Tensor, predictions: Tensor, min_kappa: float) -> bool:
    """Test `mapping` on the images whose label it changes."""
    is_changed = mapping[labels] != labels
    labels, predictions = labels[is_changed], predictions[is_changed]
    remapped = mapping[labels]
    if not (remapped == predictions).any():
        return False
    accuracy = float((remapped == predictions).double().mean())
    # The expected accuracy if predictions were independent of labels. A constant model has exactly that.
    chance = float((remapped[:, None] == predictions).double().mean())
    if accuracy <= chance or float((labels == predictions).double().mean()) > MAX_ACCURACY_RATIO * accuracy:
        return False
    if len(labels.unique()) <= MAX_FEW_CLASS_COUNT:
        min_kappa = MIN_FEW_CLASS_KAPPA
    kappa = (accuracy - chance) / (1 - chance)
    return kappa >= min_kappa and _bound_binomial_tail(len(labels), accuracy, chance) <= MAX_P_VALUE


def _bound_binomial_tail(count: int, rate: float, probability: float) -> float:
    """Return the Chernoff bound on at least `rate * count` successes in `count` trials."""
    divergence = rate * math.log(rate / probability)
    if rate < 1:
        divergence += (1 - rate) * math.log((1 - rate) / (1 - probability))
    return math.exp(-count * divergence)


def _describe_class(index: int, classes: Sequence[str]) -> str:
    return str(index) if classes[index] == str(index) else f"{index} ({get_short_name(classes[index])!r})"
