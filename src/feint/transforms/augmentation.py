"""Transforms that keep an attack from overfitting to its models or images."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.devices import call_with_mps_fallback, move_to_device
from feint.rng import sample_uniform


@dataclass(frozen=True)
class InputDiversity:
    """A random affine warp with wraparound, and a color gain, for transferability (Xie et al. 2019).

    Attributes:
        channel_count: The number of image channels.
        strength: Scales all ranges.
        max_shift: In half image sides.
        max_angle: In radians.
        max_log_scale: Per axis.
        max_log_gain: For all channels together; each channel adds up to half as much.
    """

    channel_count: int
    strength: float = 1.0
    max_shift: float = 1.0
    max_angle: float = 0.45
    max_log_scale: float = 0.4
    max_log_gain: float = 0.2

    def sample_params(self, sample_count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return `[N, 2, 3]` affine matrices and `[N, C]` gains."""
        uniform = torch.rand(6 + self.channel_count, sample_count, generator=generator)
        uniform = self.strength * (2 * uniform - 1)
        cos, sin = (self.max_angle * uniform[0]).cos(), (self.max_angle * uniform[0]).sin()
        scale_x, scale_y = (self.max_log_scale * uniform[1:3]).exp()
        shift_x, shift_y = self.max_shift * uniform[3:5]
        entries = [scale_x * cos, -scale_x * sin, shift_x, scale_y * sin, scale_y * cos, shift_y]
        gain = (self.max_log_gain * (uniform[5] + uniform[6:] / 2 - self.strength / 2)).exp()
        return torch.stack(entries, 1).view(sample_count, 2, 3), gain.T

    def transform_batch(self, images: Tensor, params: tuple[Tensor, Tensor]) -> Tensor:
        matrix, gain = (move_to_device(tensor, images.device) for tensor in params)
        grid = (F.affine_grid(matrix, list(images.shape), align_corners=False) + 1) % 2 - 1
        warped = call_with_mps_fallback(
            F.grid_sample, images, grid, padding_mode="border", align_corners=False
        )
        return (warped * gain[:, :, None, None]).clamp(0, 1)


@dataclass(frozen=True)
class RandomFlipShift:
    """A horizontal flip with probability 1/2, then a shift by whole pixels.

    Attributes:
        max_shift: As a fraction of each side.
        flips: Whether to flip.
        is_circular: Whether pixels wrap around. Otherwise the border is repeated.
    """

    max_shift: float = 0.1
    flips: bool = True
    is_circular: bool = True

    def sample_params(self, sample_count: int, generator: torch.Generator) -> Tensor:
        return sample_uniform(generator, sample_count, 3)

    def transform_batch(self, images: Tensor, params: Tensor) -> Tensor:
        params = move_to_device(params, images.device)
        for axis, draws in ((2, params[:, 1:2]), (3, params[:, 2:])):
            side = images.shape[axis]
            indices = (
                torch.arange(side, device=images.device)
                - ((2 * draws - 1) * self.max_shift * side).round().long()
            )
            indices = indices % side if self.is_circular else indices.clamp(0, side - 1)
            if axis == 3 and self.flips:
                indices = torch.where(params[:, :1] < 0.5, side - 1 - indices, indices)
            indices = indices[:, None].unsqueeze(5 - axis)
            images = images.gather(axis, indices.expand_as(images))
        return images
