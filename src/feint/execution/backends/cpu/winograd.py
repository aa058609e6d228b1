"""3×3 convolution with a quarter of the multiplications: Winograd's F(4×4, 3×3) (Lavin and Gray 2016).

Pixels become 36 coefficients per 4×4 tile, each coefficient's channels are mixed by its own matrix, and the
coefficients become pixels again. Both changes of basis are sparse sums of whole channel vectors, which is
what `embedding_bag` computes, in one pass together with the padding and tiling.
"""

import functools
import math
import operator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]

_TO_TILES = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_FILTERS_TIMES_24 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_FROM_TILES = ((1, 0, 0, 0), (1, 1, 1, 1), (1, -1, 1, -1), (1, 2, 4, 8), (1, -2, 4, -8), (0, 0, 0, 1))

# With fewer input × output channels, the changes of basis cost more than is saved. By CPU capability.
_MIN_CHANNEL_COUNTS = {"AVX2": (32, 64), "AVX512": (64, 64)}
_MIN_TILE_COUNT = 16  # with fewer, so does reading the four times larger weights
_MAX_PADDED_AREA_RATIO = 1.8  # tiled area over true area
_BATCH_BYTES = 6 << 20  # of coefficients at once, so that they stay in the cache


class Winograd:
    def __init__(self, weight: Tensor, padding: Pair) -> None:
        self.weight, self.padding = weight, padding

    @staticmethod
    def can_replace(weight: Tensor, stride: Pair, dilation: Pair, groups: int) -> bool:
        is_plain = weight.shape[2:] == (3, 3) and stride == dilation == (1, 1) and groups == 1
        is_float32 = weight.dtype == torch.float32  # the changes of basis magnify rounding
        min_counts = _MIN_CHANNEL_COUNTS.get(torch.backends.cpu.get_cpu_capability())
        if not (is_plain and is_float32 and weight.is_cpu and min_counts):
            return False
        return all(map(operator.ge, sorted(weight.shape[:2]), min_counts))

    def is_faster(self, shape: torch.Size) -> bool:
        height, width = self._get_output_size(shape)
        tiles = math.ceil(height / 4) * math.ceil(width / 4)
        return shape[0] * tiles >= _MIN_TILE_COUNT and 16 * tiles <= _MAX_PADDED_AREA_RATIO * height * width

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        result = self._allocate_images(len(x), len(self.weight), self._get_output_size(x.shape))
        for rows in self._split_batch(x.shape):
            tiles = self._convert_to_tiles(x[rows], x.shape, backward=False)
            self._write_pixels(tiles @ self._tile_weights, x.shape, bias, result[rows], backward=False)
        return result

    def compute_gradients(
        self, gradient: Tensor, shape: torch.Size, x: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the gradient for an input of `shape`, and, given that input `x`, for the weight.

        These are the same three linear maps, transposed.
        """
        result = self._allocate_images(shape[0], shape[1], (shape[2], shape[3]))
        tile_gradient = None if x is None else torch.zeros_like(self._tile_weights)
        for rows in self._split_batch(shape):
            tiles = self._convert_to_tiles(gradient[rows], shape, backward=True)
            self._write_pixels(tiles @ self._tile_weights.mT, shape, None, result[rows], backward=True)
            if x is not None and tile_gradient is not None:
                tile_gradient.baddbmm_(self._convert_to_tiles(x[rows], shape, backward=False).mT, tiles)
        if tile_gradient is None:
            return result, None
        taps = _build_filter_basis().T @ tile_gradient.flatten(1)
        return result, taps.view(3, 3, shape[1], -1).permute(3, 2, 0, 1)

    @functools.cached_property
    def _tile_weights(self) -> Tensor:
        taps = self.weight.permute(2, 3, 1, 0).reshape(9, -1)
        return (_build_filter_basis() @ taps).view(36, self.weight.shape[1], -1)

    def _get_output_size(self, shape: torch.Size) -> Pair:
        return shape[2] + 2 * self.padding[0] - 2, shape[3] + 2 * self.padding[1] - 2

    def _allocate_images(self, count: int, channels: int, size: Pair) -> Tensor:
        return torch.empty(count, channels, *size, dtype=torch.float32, memory_format=torch.channels_last)

    def _split_batch(self, shape: torch.Size) -> list[slice]:
        size = max(1, _BATCH_BYTES // (9 * shape[2] * shape[3] * max(self.weight.shape[:2])))
        return [slice(start, start + size) for start in range(0, shape[0], size)]

    def _convert_to_tiles(self, images: Tensor, shape: torch.Size, backward: bool) -> Tensor:
        """Return `[coefficient, tile, channel]` values. `shape` is that of the convolution's input."""
        to_tiles, _ = _build_basis_changes(len(images), (shape[2], shape[3]), self.padding, backward)
        pixels = images.detach().permute(0, 2, 3, 1).reshape(-1, images.shape[1])
        return to_tiles(pixels).view(-1, 36, images.shape[1]).transpose(0, 1)

    def _write_pixels(
        self, tiles: Tensor, shape: torch.Size, bias: Tensor | None, out: Tensor, backward: bool
    ) -> None:
        _, from_tiles = _build_basis_changes(len(out), (shape[2], shape[3]), self.padding, backward)
        out = out.permute(0, 2, 3, 1)
        torch.add(from_tiles(tiles.flatten(0, 1)).view(out.shape), 0 if bias is None else bias, out=out)


def _build_filter_basis() -> Tensor:
    filters = torch.tensor(_FILTERS_TIMES_24) / 24
    return torch.kron(filters, filters)


class _SparseMatrix(NamedTuple):
    columns: Tensor
    starts: Tensor
    values: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return F.embedding_bag(self.columns, rows, self.starts, mode="sum", per_sample_weights=self.values)


@functools.lru_cache(maxsize=128)
def _build_basis_changes(
    count: int, size: Pair, padding: Pair, backward: bool
) -> tuple[_SparseMatrix, _SparseMatrix]:
    """From pixels to `[tile, coefficient]` rows, and from `[coefficient, tile]` rows to pixels."""
    output = (size[0] + 2 * padding[0] - 2, size[1] + 2 * padding[1] - 2)
    tile_columns = math.ceil(output[1] / 4)
    tiles = math.ceil(output[0] / 4) * tile_columns
    sides = [(_TO_TILES, size, padding), (_FROM_TILES, output, (0, 0))]
    maps = []
    for is_last, (basis, (height, width), (top, left)) in enumerate(reversed(sides) if backward else sides):
        one_axis = torch.tensor(basis, dtype=torch.float32)
        both_axes = torch.kron(one_axis, one_axis)
        coefficient, position = both_axes.nonzero().T
        tile = torch.arange(tiles)[:, None]
        y = 4 * (tile // tile_columns) + position // one_axis.shape[1] - top
        x = 4 * (tile % tile_columns) + position % one_axis.shape[1] - left
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        pixel = y * width + x
        if is_last:
            rows, columns, lengths = pixel, coefficient * count * tiles + tile, (height * width, tiles)
        else:
            rows, columns, lengths = 36 * tile + coefficient, pixel, (36 * tiles, height * width)
        values = both_axes[coefficient, position].expand_as(pixel)
        maps.append(_repeat_for_batch(rows[inside], columns[inside], values[inside], lengths, count))
    return maps[0], maps[1]


def _repeat_for_batch(
    rows: Tensor, columns: Tensor, values: Tensor, lengths: Pair, count: int
) -> _SparseMatrix:
    """Repeat one image's matrix; `lengths` are its row and column offsets per image."""
    rows, order = rows.sort(stable=True)
    image = torch.arange(count)[:, None]
    starts = torch.searchsorted(rows, torch.arange(lengths[0])) + image * len(rows)
    columns = columns[order] + image * lengths[1]
    return _SparseMatrix(columns.flatten().int(), starts.flatten().int(), values[order].repeat(count))
