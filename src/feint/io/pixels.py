"""Conversion of tensors and arrays to validated `[N, C, H, W]` pixels."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageChops
from torch import Tensor

from feint.devices import call_with_mps_fallback
from feint.errors import InputError, wrap_input_errors
from feint.limits import check_input_size

LEVEL = 1 / 255
CHANNEL_COUNTS = (1, 3)
RANGE_TOLERANCE = 1e-5  # resizing and denormalizing overshoot by about this much


def as_tensor(values: Any) -> Tensor:
    """Return a detached tensor from a tensor, an array, or a list of equally shaped ones."""
    if isinstance(values, Tensor):
        return values.detach().as_subclass(Tensor)
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return torch.stack(list(values)).detach()
    # torch takes neither negative strides (`image[..., ::-1]`) nor read-only memory.
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def as_mask(mask: Any, shape: Sequence[int], advice: str = "") -> Tensor:
    """Return `mask` as a boolean CPU tensor that broadcasts to `shape`. `advice` follows a shape error."""
    with wrap_input_errors("mask must be a boolean tensor or array"):
        values = as_tensor(mask).cpu()
    with wrap_input_errors(f"mask of shape {list(values.shape)} does not broadcast to {list(shape)}", advice):
        values.expand(*shape)
    if not ((values == 0) | (values == 1)).all():
        raise InputError(
            "mask must be boolean, with True where pixels may change; got values other than 0 and 1."
        )
    return values.bool()


def as_pixels(images: Any, first_index: int = 0) -> Tensor:
    """Return `[N, C, H, W]` CPU pixels, `uint8` or floats in [0, 1]. They may alias the caller's memory.

    `first_index` is the first image's index in its dataset, for error messages.
    """
    with wrap_input_errors("Cannot read the images as one tensor", "Pass an [N, C, H, W] tensor or array."):
        pixels = _to_nchw(as_tensor(images).cpu())
    check_input_size(pixels.shape[1:])
    if pixels.dtype == torch.uint8 or not pixels.numel():
        return pixels
    if not pixels.is_floating_point():
        raise InputError(f"Images of dtype {pixels.dtype} are ambiguous; pass uint8, or floats in [0, 1].")
    low, high = (float(bound) for bound in torch.aminmax(pixels))
    if low >= 0 and high <= 1:
        return pixels
    if low >= -RANGE_TOLERANCE and high <= 1 + RANGE_TOLERANCE:
        return pixels.clamp(0, 1)
    if len(invalid := (~pixels.isfinite()).flatten(1).any(1).nonzero()):
        raise InputError(
            f"Image {first_index + int(invalid[0])} has a NaN or infinite pixel; remove or repair it."
        )
    if low >= 0 and high > 4:
        advice = "Divide by 255, or by the maximum pixel value; or pass uint8."
    elif low > -0.25 and high < 1.25:
        advice = "If they are normalized, pass the raw pixels; otherwise clamp them with images.clamp(0, 1)."
    else:
        advice = "They look normalized: pass the raw pixels, and pass mean and std to feint.Classifier."
    raise InputError(f"Pixels must be in [0, 1], but these range from {low:.4g} to {high:.4g}. {advice}")


def to_float(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


def resize_images(images: Tensor, size: tuple[int, int] | None) -> Tensor:
    """Resize float images differentiably, with antialiasing. `size=None` leaves them unchanged."""
    if size is None or size == images.shape[2:]:
        return images
    return call_with_mps_fallback(F.interpolate, images, size=size, mode="bilinear", antialias=True)


def unify_dtypes(parts: list[Tensor]) -> list[Tensor]:
    """Convert `parts` to floats if their dtypes differ. torch's promotion would not divide by 255."""
    return parts if len({part.dtype for part in parts}) == 1 else [to_float(part) for part in parts]


def to_uint8(pixels: Tensor) -> Tensor:
    return pixels if pixels.dtype == torch.uint8 else (pixels * 255).round().to(torch.uint8)


def compute_fingerprints(pixels: Tensor) -> Tensor:
    """Return a hash of each image's 8-bit pixels."""
    weights = _compute_hash_weights(pixels.shape[1:].numel())
    block_size = max(1, (1 << 18) // max(1, len(weights)))
    return torch.cat([(to_uint8(part).flatten(1) * weights).sum(1) for part in pixels.split(block_size)])


@functools.lru_cache(1)
def _compute_hash_weights(count: int) -> Tensor:
    """Stored results hold fingerprints, so these come from a formula and not from torch's generator."""
    weights = positions = torch.arange(1, count + 1)
    for _ in range(3):
        weights = (weights * weights % 2_147_483_647 * 48_271 + positions) % 2_147_483_647
    return weights


def _to_nchw(pixels: Tensor) -> Tensor:
    if pixels.ndim == 2:
        return pixels[None, None]
    if pixels.ndim == 3:
        is_single_image = pixels.shape[0] in CHANNEL_COUNTS or pixels.shape[2] in CHANNEL_COUNTS
        pixels = pixels[None] if is_single_image else pixels[:, None]
    if pixels.ndim != 4:
        raise InputError(f"Images must have shape [N, C, H, W]; got {list(pixels.shape)}.")
    if pixels.shape[1] > 4 and pixels.shape[3] in CHANNEL_COUNTS:  # channels last
        return pixels.permute(0, 3, 1, 2)
    return pixels


def convert_to_image(pixels: Tensor) -> Image.Image:
    """Convert a `uint8` `[C, H, W]` with one or three channels to a PIL image."""
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).contiguous().cpu().numpy())


def add_perturbation(image: Image.Image, perturbation: Tensor, size: tuple[int, int]) -> Image.Image:
    """Round `perturbation` to 8 bits, repeat its pixels to `size`, and add the part that covers `image`."""
    increase, decrease = (  # PIL images are unsigned
        convert_to_image(to_uint8(part.clamp(0, 1)))
        .resize(size, Image.Resampling.NEAREST)
        .convert(image.mode)
        for part in (perturbation, -perturbation)
    )
    result = ImageChops.subtract(ImageChops.add(image, increase), decrease)
    result.info = dict(image.info)
    return result


def convert_to_tensor(image: Image.Image) -> Tensor:
    """Convert a PIL image to `[C, H, W]`, keeping its dtype."""
    return torch.from_numpy(np.array(image).reshape(image.height, image.width, -1)).permute(2, 0, 1)
