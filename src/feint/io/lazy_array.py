"""Arrays of images that are not in memory, and whose rows are read on indexing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.errors import InputError, wrap_input_errors

BLOCK_VALUES = 1 << 21  # per block of `iterate_blocks`


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array with a tensor's `shape` and `dtype`. Indexing reads the rows and returns a tensor."""

    read_rows: Callable[[list[int]], Tensor]
    indices: Tensor  # the argument of `read_rows` for each row
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    fingerprints: Tensor | None = None  # indexed by `indices`, if they are precomputed

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), *self.row_shape])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> Tensor:
        indices = self.indices[rows]
        shape = (*indices.shape, *self.row_shape)
        if not indices.numel():
            return torch.empty(shape, dtype=self.dtype)
        return self.read_rows(indices.flatten().tolist()).reshape(shape)


Pixels = Tensor | LazyArray


def select_rows(pixels: Pixels, rows: Any) -> Pixels:
    """Select `rows` without reading them."""
    return pixels[rows] if isinstance(pixels, Tensor) else replace(pixels, indices=pixels.indices[rows])


def iterate_blocks(pixels: Pixels) -> Iterator[Tensor]:
    """Yield all rows in blocks. An empty array yields one empty block."""
    block_size = max(1, BLOCK_VALUES // max(1, pixels.shape[1:].numel()))
    return (pixels[start : start + block_size] for start in range(0, max(1, len(pixels)), block_size))


class VersionedFile:
    """A path that is read later, and refused if the file has been replaced in the meantime."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._version = self._read_version()

    def get_path(self) -> Path:
        if self._read_version() != self._version:
            raise InputError(
                f"{self._path} has been replaced since it was opened. Load it again; "
                "files that feint replaced are in the subdirectory earlier/."
            )
        return self._path

    def _read_version(self) -> tuple[int, int]:
        with wrap_input_errors(f"Cannot read {self._path}", "The file is missing."):
            status = self._path.stat()
        return status.st_size, status.st_mtime_ns
