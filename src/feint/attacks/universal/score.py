"""The held-out score of universal perturbations or patches."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from feint.metrics import Rate, compute_confusion_matrix
from feint.results import Score


@dataclass(kw_only=True, repr=False, eq=False)
class UniversalScore(Score):
    """A model's predictions on held-out images, clean and under each perturbation.

    Attributes:
        model: The name of the scored model.
        targets: The target of each perturbation, or None if it is untargeted.
        class_count: The number of classes.
        has_true_labels: If False, `labels` are the model's clean predictions.
        labels: The `[images]` labels.
        clean: The `[images]` predictions without a perturbation.
        noisy: The `[targets, images]` predictions under each perturbation.
        excluded_count: The number of images that were excluded because the optimization used them.
        example_indices: The indices of the images that the report shows.
        example_images: Their clean pixels.
        seed: The seed of the patch placements.
        survive: The transformations of the perturbed images.
        resamplers: Per target, the implementation of scaling and rotation with the lowest success rate, which
            `noisy` is from. It is empty for patches and without such transformations.
        input_size_predictions: If the images were files that the model resizes, `noisy` is for the perturbed
            files, and these are the predictions with the perturbation added at the model's input size.
    """

    model: str
    targets: list[int | None]
    class_count: int
    has_true_labels: bool = field(metadata={"stored as": "labelled"})
    labels: Tensor
    clean: Tensor
    noisy: Tensor
    excluded_count: int = field(metadata={"stored as": "left_out"})
    example_indices: Tensor = field(metadata={"stored as": "example_rows"})
    example_images: Tensor
    seed: int = 0
    survive: str | None = None
    resamplers: list[str] = field(default_factory=list)
    input_size_predictions: Tensor | None = None

    @property
    def input_size_rate(self) -> Rate | None:
        """If `rate` is for files, the same rate with the perturbation added at the model's input size."""
        predictions = self.input_size_predictions
        return None if predictions is None else replace(self, noisy=predictions).rate

    @property
    def success(self) -> list[Rate]:
        """The attack success rate per target.

        A targeted rate is over the images of other classes, and an untargeted rate over the correctly
        classified images.
        """
        return [
            Rate.from_mask((predictions != self.labels)[self.clean == self.labels])
            if target is None
            else Rate.from_mask(predictions[self.labels != target] == target)
            for target, predictions in zip(self.targets, self.noisy, strict=True)
        ]

    @property
    def rate(self) -> Rate:
        """The attack success rate over all targets."""
        rates = self.success
        return Rate(sum(rate.hits for rate in rates), sum(rate.count for rate in rates), len(self.labels))

    @property
    def accuracy(self) -> list[Rate]:
        """The accuracy on all images under each perturbation."""
        return [Rate.from_mask(predictions == self.labels) for predictions in self.noisy]

    @property
    def clean_accuracy(self) -> Rate:
        """The accuracy without a perturbation."""
        return Rate.from_mask(self.clean == self.labels)

    @property
    def metric_name(self) -> str:
        """What `accuracy` measures. Without labels it is only stability, which a constant model maximizes."""
        return "accuracy" if self.has_true_labels else "stability"

    def get_predictions(self, row: int | None = None) -> Tensor:
        """Return the predictions under perturbation `row`, or the clean ones."""
        return self.clean if row is None else self.noisy[row]

    def confusion(self, row: int | None = None) -> Tensor:
        """Return the confusion matrix of `get_predictions(row)`, with one row per label."""
        return compute_confusion_matrix(self.labels, self.get_predictions(row), self.class_count)

    def compute_metrics(self) -> dict[str, Any]:
        rows = [
            {"target": target, "success": success, self.metric_name: accuracy}
            for target, success, accuracy in zip(self.targets, self.success, self.accuracy, strict=True)
        ]
        clean = {"clean_accuracy": self.clean_accuracy} if self.has_true_labels else {}
        input_size = {} if self.input_size_rate is None else {"success_at_input_size": self.input_size_rate}
        return {"images": len(self.labels), **clean, "success": self.rate, **input_size, "patterns": rows}
