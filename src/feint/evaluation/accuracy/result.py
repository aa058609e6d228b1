"""The result of `evaluate`."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from feint.metrics import History, Rate, ValidationCurve, compute_confusion_matrix, format_percent
from feint.results import Result


@dataclass(kw_only=True, repr=False, eq=False)
class AccuracyResult(Result):
    """A model's predictions on clean, labeled images.

    Attributes:
        labels: The true class of each image.
        predictions: The predicted class of each image.
        misclassified_indices: The indices of the first few misclassified images.
        misclassified_images: Those images.
        history: The training curve, if feint trained the model.
        training_image_count: How many of the counted images feint trained the model on.
        validation: The validation accuracies over time, if feint hardened the model.
    """

    kind = "evaluation"

    labels: Tensor
    predictions: Tensor
    misclassified_indices: Tensor = field(metadata={"stored as": "mistake_rows"})
    misclassified_images: Tensor = field(metadata={"stored as": "mistake_images"})
    history: History | None
    training_image_count: int = 0
    validation: ValidationCurve | None = None

    @property
    def accuracy(self) -> Rate:
        """The clean accuracy."""
        return Rate.from_mask(self.predictions == self.labels)

    def confusion(self) -> Tensor:
        """Return the confusion matrix, with a row per true class and a column per predicted class."""
        return compute_confusion_matrix(self.labels, self.predictions, len(self.classes))

    def compute_metrics(self) -> dict[str, Any]:
        return {"accuracy": self.accuracy}

    def finding(self) -> str:
        accuracy = self.accuracy
        metric, images = "Clean accuracy", "test images"
        if self.training_image_count == accuracy.count:
            metric, images = "Training accuracy", "training images, none held out"
        elif self.training_image_count:
            images = f"images, of which {self.training_image_count:,} are training images"
        return (
            f"{metric} is {format_percent(accuracy)} on {accuracy.count:,} {images}, with "
            f"{accuracy.count - accuracy.hits:,} misclassified. No attack was run."
        )
