"""Differentiable implementations of the built-in transformations, for optimization."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.devices import call_with_mps_fallback, get_constant, move_to_device
from feint.io.pixels import convert_to_image, convert_to_tensor, to_uint8
from feint.transforms.pillow import compress_jpeg
from feint.transforms.ranges import GEOMETRIC_NAMES, ParamValues, Range, compute_inverse_homography

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# Other resamplers are sharper or softer than one bilinear pass by this variance, in pixels².
RESAMPLING_VARIANCE = (-0.05, 0.3)
MAX_JITTER = 0.6  # pixels; other resamplers also round sizes and offsets
GAMMA_OFFSET = 1e-3  # the derivative of a gamma curve can be infinite at 0


def clamp_pixels(images: Tensor) -> Tensor:
    """Clamp to [0, 1]. Unlike `clamp`, keep the gradient of pixels that only rounding puts outside."""
    clamped = images.detach().clamp(0, 1)
    return torch.addcmul(clamped, images - images.detach(), (images.detach() - clamped).abs_().le_(1e-5))


def convert_to_grayscale(images: Tensor) -> Tensor:
    if images.shape[-3] != 3:
        return images.mean(-3, keepdim=True)
    weights = get_constant(LUMA_WEIGHTS, images.device).to(images.dtype)
    return (images * weights[:, None, None]).sum(-3, keepdim=True)


def transform_scene(
    images: Tensor, values: ParamValues, ranges: dict[str, Range], generator: torch.Generator
) -> Tensor:
    """Apply all transformations but noise and JPEG, with one blur filter and one resampling pass.

    `values` are within `ranges`, and on the device of `generator`.
    """
    sample_count, channel_count = images.shape[:2]
    factors = {
        name: move_to_device(value, images.device)[:, :channel_count, None, None]
        for name, value in values.items()
    }
    if "gamut" in values:
        images = clamp_pixels(convert_to_grayscale(images).lerp(images, factors["gamut"]))
    if "tone" in values:
        images = (images + GAMMA_OFFSET) ** factors["tone"]
    if "ink" in values or "paper" in values:
        images = factors.get("ink", 0) + images * (factors.get("paper", 1) - factors.get("ink", 0))
    is_warped = any(name in values for name in GEOMETRIC_NAMES)
    if is_warped or "blur" in values:
        extra = torch.zeros(sample_count, 1, device=generator.device)
        extra = extra.uniform_(*RESAMPLING_VARIANCE, generator=generator) if is_warped else extra
        variance = _compute_blur_variance(values.get("blur", 0), extra, values.get("scale", 1))
        if variance.is_cpu:
            max_variance = float(variance.abs().max())
        else:  # reading the actual maximum would synchronize
            extremes = ranges.get("blur", (0, 0))[1], RESAMPLING_VARIANCE[1], ranges.get("scale", (1, 1))[0]
            max_variance = _compute_blur_variance(*extremes)
        images = _blur_images(images, variance, max(1, math.ceil(3 * math.sqrt(max_variance))))
    if is_warped:
        images = _warp_randomly(images, values, generator)
    if "brightness" in values:
        images = clamp_pixels(images * factors["brightness"])
    if "contrast" in values:
        mean = convert_to_grayscale(images).mean((2, 3), keepdim=True)
        images = clamp_pixels(mean.lerp(images, factors["contrast"]))
    if "colour" in values:
        images = images * factors["colour"]
    return clamp_pixels(images)


def add_gaussian_noise(images: Tensor, sigma: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(images.shape, generator=generator, device=generator.device) * sigma[:, :, None, None]
    return clamp_pixels(images + move_to_device(noise, images.device))


def simulate_jpeg(images: Tensor, quality: Tensor) -> Tensor:
    """Run the real codec forward. Backward, approximate it by chroma subsampling (BPDA)."""
    pairs = zip(to_uint8(images.detach()).cpu(), quality[:, 0].tolist(), strict=True)
    decoded = [convert_to_tensor(compress_jpeg(convert_to_image(image), level)) for image, level in pairs]
    if images.shape[1] == 3:
        luma = convert_to_grayscale(images)
        chroma = F.avg_pool2d(images - luma, 2, ceil_mode=True)
        images = luma + F.interpolate(chroma, size=images.shape[2:], mode="bilinear")
    return torch.stack(decoded).to(images) / 255 + (images - images.detach())


def _compute_blur_variance(sigma: Any, resampling_variance: Any, scale: Any) -> Any:
    """Return the variance before the resize, which includes its antialiasing. It takes numbers or tensors."""
    area_ratio = scale**-2
    return (sigma**2 + resampling_variance) * area_ratio + (area_ratio - 1) * (area_ratio > 1) / 6


def _blur_images(images: Tensor, variance: Tensor, radius: int) -> Tensor:
    """Filter with the discrete Gaussian, whose variance is exact however small. A negative one sharpens."""
    offsets = torch.arange(-radius, radius + 1, device=variance.device)
    frequencies = 2 * math.pi * offsets / len(offsets)
    spectra = (variance * (frequencies.cos() - 1)).exp()
    kernels = (spectra[:, :, None] * (frequencies[:, None] * offsets).cos()).mean(1)
    kernels = move_to_device(kernels.repeat_interleave(images.shape[1], 0), images.device)[:, None, None]
    planes = F.pad(images.reshape(1, -1, *images.shape[2:]), (radius,) * 4, mode="replicate")
    planes = F.conv2d(F.conv2d(planes, kernels, groups=len(kernels)), kernels.mT, groups=len(kernels))
    return planes.reshape(images.shape)


def _warp_randomly(images: Tensor, values: ParamValues, generator: torch.Generator) -> Tensor:
    sample_count, _, height, width = images.shape
    matrix = compute_inverse_homography(values, sample_count, height, width, generator.device)
    matrix[:, :2, 2] += matrix.new_empty(sample_count, 2).uniform_(
        -MAX_JITTER, MAX_JITTER, generator=generator
    )
    return warp_images(images, matrix, "perspective" in values)


def warp_images(images: Tensor, matrix: Tensor, has_perspective: bool) -> Tensor:
    """Resample bilinearly by the result of `compute_inverse_homography`, with black outside."""
    height, width = images.shape[2:]
    half_sides = get_constant((width / 2, height / 2, 1), matrix.device)
    matrix = move_to_device(matrix / half_sides[:, None], images.device)
    x, y = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (width, height))
    x_weight, y_weight, offset = matrix[:, :, :, None, None].unbind(2)
    points = x_weight * x + (y_weight * y[:, None] + offset)
    grid = points[:, :2] / points[:, 2:] if has_perspective else points[:, :2]
    return call_with_mps_fallback(F.grid_sample, images, grid.permute(0, 2, 3, 1), align_corners=False)
