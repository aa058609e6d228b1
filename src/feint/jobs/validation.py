"""Validation of a dataset against a model, and the held-out rule."""

from collections.abc import Callable, Sequence

from torch import Tensor

from feint.data.dataset import Data
from feint.data.label_checks import check_label_alignment
from feint.data.selection import exclude_training_images
from feint.execution.evaluator import Evaluator
from feint.execution.output_inference import check_single_label
from feint.models.classifier import Classifier
from feint.models.outputs import OutputKind

EXCLUSION_PREFIX = "Rates leave out"


def validate_data(evaluator: Evaluator, data: Data, to_input: Callable[[Tensor], Tensor]) -> list[str]:
    """Refuse labels that are out of range or misordered, and a multi-label model; return the class names."""
    data.check_labels(len(evaluator.classes))
    classes = data.get_class_names(evaluator.classifier, evaluator.classes)
    if evaluator.profile.output_kind is OutputKind.SIGMOIDS:
        predictions = evaluator.predict_classes(to_input(data.get_sample()))
        labels = data.labels[: len(predictions)] if data.labels is not None and len(data) else None
        check_single_label(evaluator.classifier, predictions, labels)
    check_label_alignment(data, classes, lambda images: evaluator.predict_classes(to_input(images)))
    return classes


def select_held_out(
    data: Data, models: Classifier | Sequence[Classifier], include_training: bool
) -> tuple[Data, list[str]]:
    """Return the images that count toward a rate, and a note if training images were excluded."""
    classifiers = [models] if isinstance(models, Classifier) else models
    held_out = data if include_training else exclude_training_images(data, *classifiers)
    return held_out, describe_exclusion(len(data) - len(held_out))


def describe_exclusion(image_count: int) -> list[str]:
    note = (
        f"{EXCLUSION_PREFIX} {image_count:,} images that feint used in training or in a search. "
        "To count them, pass include_training=True (--include-training)."
    )
    return [note] if image_count else []
