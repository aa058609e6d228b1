"""The files behind a dataset's pixels, for jobs whose result must survive the model's resize."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from feint.data.images import ImageSource, load_inputs
from feint.io.lazy_array import Pixels
from feint.models.preprocessing import DecodedImage, Preprocessing


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """One 8-bit file or PIL image per row of a dataset.

    Attributes:
        sources: The images of the whole dataset, which its subsets share.
        preprocessing: The resize and crop that gave the dataset's pixels.
        indices: Each row's index in `sources`.
        sizes: The `[rows, 2]` heights and widths.
    """

    sources: list[ImageSource]
    preprocessing: Preprocessing
    indices: Tensor
    sizes: Tensor

    def select_rows(self, rows: Any) -> Self:
        return replace(self, indices=self.indices[rows], sizes=self.sizes[rows])

    def list_sources(self) -> list[ImageSource]:
        return [self.sources[index] for index in self.indices.tolist()]

    def exist(self) -> bool:
        return all(source.is_file() for source in self.list_sources() if isinstance(source, Path))


def load_files(sources: list[ImageSource], preprocessing: Preprocessing) -> tuple[Pixels, ImageFiles | None]:
    """Return the model's inputs, and the files if all have 8 bits and any differs in size from its input."""
    sizes: dict[int, tuple[int, int]] = {}

    def record_size(index: int, image: DecodedImage) -> None:
        if not isinstance(image, Tensor):
            sizes[index] = image.height, image.width

    pixels = load_inputs(sources, preprocessing, record_size)
    if len(sizes) < len(sources) or all(preprocessing.preserves_size(*size) for size in set(sizes.values())):
        return pixels, None
    sources = [source.absolute() if isinstance(source, Path) else source for source in sources]
    size_rows = torch.tensor([sizes[index] for index in range(len(sources))])
    return pixels, ImageFiles(sources, preprocessing, torch.arange(len(sources)), size_rows)
