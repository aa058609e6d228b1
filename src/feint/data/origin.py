"""Where a dataset's rows come from, for reports that name their images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor


@dataclass(frozen=True, eq=False)
class DataOrigin:
    """The source of a dataset, which its subsets share.

    Attributes:
        indices: Each row's index in the source.
        paths: The file of each of the source's images, if they are files.
        source: The argument of `load_data`, or the type of a `Dataset`.
        split: The split that was read, if the source has splits.
        is_transformed: Whether a `Dataset`'s own transform made the pixels, so that `paths` only name them.
    """

    indices: Tensor
    paths: Sequence[Path] | None = None
    source: str | None = None
    split: str | None = None
    is_transformed: bool = False

    def select_rows(self, rows: Any) -> Self:
        return replace(self, indices=self.indices[rows])

    def list_paths(self) -> list[Path] | None:
        return [self.paths[index] for index in self.indices.tolist()] if self.paths else None

    def list_names(self) -> list[str]:
        """Return each row's path below the directory of all files, or else `image-<index in the source>`."""
        if not self.paths:
            return [f"image-{index}" for index in self.indices.tolist()]
        root = os.path.commonpath([path.parent for path in self.paths])
        return [path.relative_to(root).as_posix() for path in self.list_paths() or ()]
