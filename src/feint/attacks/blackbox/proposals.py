"""Proposal distributions that need fewer queries than those of Square Attack."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from feint.attacks.square import SquareProposals


class TextureProposals(SquareProposals):
    """Fine stripes, to which networks are far more sensitive than to noise."""

    full_texture_step_count = 10  # later steps replace one window
    initial_area_fraction = 0.2
    area_halving_steps = (30, 70, 200, 500, 1000, 2000, 4000, 8000)
    gray_fraction = 0.6
    gray_periods, color_periods = (2.5, 8.0), (3.0, 20.0)  # ranges, in pixels
    uniform_side = 8  # a window of this side has one color, and one of twice this side in half of all cases

    def get_side(self, step: int, query_count: int) -> int:
        fraction = self.initial_area_fraction / 2 ** sum(step > point for point in self.area_halving_steps)
        is_full = step < self.full_texture_step_count
        return max(self.shape[2:]) if is_full else self.get_side_for_area(fraction)

    def sample_initial(self) -> Tensor:
        return self.sample_stripes(self.shape[0], *self.shape[2:])

    def sample_next(self, delta: Tensor, side: int) -> Tensor:
        count, sizes = len(delta), self.shape[2:]
        if side >= max(sizes):
            return self.sample_stripes(count, *sizes)
        tops, lefts = (torch.randint(size - side + 1, (count,), generator=self.generator) for size in sizes)
        stripes = self.sample_stripes(count, side, side)
        for row, (top, left) in enumerate(zip(tops.tolist(), lefts.tolist(), strict=True)):
            delta[row, :, top : top + side, left : left + side] = stripes[row]
        return delta

    def sample_stripes(self, count: int, height: int, width: int) -> Tensor:
        angle, period_draw, gray_draw, uniform_draw = torch.rand(4, count, 1, 1, generator=self.generator)
        is_gray = gray_draw < self.gray_fraction
        low, high = (torch.where(is_gray, self.gray_periods[end], self.color_periods[end]) for end in (0, 1))
        frequency = 2 * math.pi / (low * (high / low) ** period_draw)
        frequency *= uniform_draw * min(height, width) > self.uniform_side
        phase = 2 * math.pi * torch.rand(count, self.shape[1], 1, generator=self.generator)
        y = frequency * (math.pi * angle).sin() * torch.arange(height) + phase[:, :1].where(is_gray, phase)
        x = frequency * (math.pi * angle).cos() * torch.arange(width)
        # sin(y + x) by the angle sum identity, which avoids a sine per pixel
        waves = torch.stack([y.sin(), y.cos()], 3).flatten(1, 2) @ torch.cat([x.cos(), x.sin()], 1)
        return waves.view(count, -1, height, width).sign_().mul_(self.eps)


class TileProposals(SquareProposals):
    """For small images: flips every tile in turn (Moon et al. 2019), in the same order for all rows."""

    side_fractions = (1 / 4.5, 1 / 7, 1 / 10, 1 / 14, 1 / 28)  # per pass, relative to the image's side
    order_noise = 0.5  # on the tiles' distances from the center, relative to the image's side

    def __init__(self, images: Tensor, eps: float, generator: torch.Generator) -> None:
        super().__init__(images, eps, generator)
        self._sides = [self.get_side_for_area(fraction**2) for fraction in self.side_fractions]
        self._tiles = self._iterate_tiles()

    def sample_initial(self) -> Tensor:
        (count, channels, height, width), side = self.shape, self._sides[0]
        signs = self.sample_signs(count, channels, math.ceil(height / side), math.ceil(width / side))
        return self.eps * signs.repeat_interleave(side, 2).repeat_interleave(side, 3)[..., :height, :width]

    def sample_next(self, delta: Tensor, side: int) -> Tensor:
        tile = delta[(..., *next(self._tiles))]
        color = self.sample_signs(*tile.shape[:2], 1, 1)
        is_unchanged = (tile.sum((2, 3), keepdim=True) * color > 0).all(1, keepdim=True)
        tile.copy_(self.eps * torch.where(is_unchanged, -color, color))
        return delta

    def _iterate_tiles(self) -> Iterator[tuple[slice, slice]]:
        """Go outward from the center, which matters most. Every pass but the first shifts the grid."""
        size = torch.tensor(self.shape[2:])
        for pass_index, side in enumerate(itertools.cycle(self._sides)):
            shifts = torch.randint(side, (2,), generator=self.generator) * min(pass_index, 1)
            starts = (torch.arange(-shift, end, side) for shift, end in zip(shifts, size, strict=True))
            corners = torch.cartesian_prod(*starts)
            distances = ((2 * corners + side - size).abs() / size).sum(1)
            distances += self.order_noise * torch.rand(len(corners), generator=self.generator)
            for top, left in corners[distances.argsort()].tolist():
                yield slice(max(top, 0), top + side), slice(max(left, 0), left + side)
