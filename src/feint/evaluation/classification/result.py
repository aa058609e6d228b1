"""The result of `classify`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from feint.class_names import get_short_name
from feint.errors import InputError
from feint.metrics import Rate, TopClasses, format_percent
from feint.results import Result


@dataclass(kw_only=True, repr=False, eq=False)
class ClassificationResult(Result):
    """The most probable classes of each image.

    Attributes:
        names: The name of each image.
        top: The class `indices` and their `probabilities`, as `[N, top]`.
        sample_images: The first few images, after preprocessing.
        expected: The class index that `expect` named, or None.
        excluded: A mask of the training images, which `rate` excludes, or None.
    """

    kind = "classify"

    names: list[str]
    top: TopClasses
    sample_images: Tensor = field(metadata={"stored as": "pictures"})
    expected: int | None = None
    excluded: Tensor | None = None

    @property
    def rate(self) -> Rate:
        """The fraction of held-out images that are classified as the expected class."""
        if self.expected is None:
            raise InputError("rate requires an expected class; call classify(model, images, expect=CLASS).")
        is_expected = self.top.indices[:, 0] == self.expected
        return Rate.from_mask(is_expected if self.excluded is None else is_expected[~self.excluded])

    def compute_metrics(self) -> dict[str, Any]:
        images = [{"name": name, "top": self._list_classes(index)} for index, name in enumerate(self.names)]
        expectation = {} if self.expected is None else {"expected": self.expected, "success": self.rate}
        return {"images": images, **expectation}

    def format_table(self) -> list[str]:
        """Return lines of text: each image's name, then its top classes."""
        lines = []
        for image_index, name in enumerate(self.names):
            lines.append(name)
            for index, probability in self.top.get_ranking(image_index):
                lines.append(f"{format_percent(probability):>8} {index:>5}  {self.classes[index]}")
        return lines if self.expected is None else [*lines, self.finding()]

    def write_files(self, directory: Path) -> None:
        (directory / "top.png").write_bytes(self.png())
        super().write_files(directory)

    def finding(self) -> str:
        if self.expected is not None:
            name = get_short_name(self.classes[self.expected])
            return f"The model predicts “{name}” for {self.rate!r} of the images."
        if len(self.names) != 1:
            count = len(self.top.indices[:, 0].unique())
            noun = "class" if count == 1 else "classes"
            return f"The model assigns {len(self.names):,} images to {count:,} {noun}."
        index, probability = self.top.get_ranking(0)[0]
        name = get_short_name(self.classes[index])
        return f"The model classifies {self.names[0]} as “{name}” ({format_percent(probability)})."

    def _list_classes(self, image_index: int) -> list[dict[str, Any]]:
        return [
            {"class": index, "name": self.classes[index], "probability": probability}
            for index, probability in self.top.get_ranking(image_index)
        ]
