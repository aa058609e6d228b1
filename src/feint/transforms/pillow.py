"""Pillow implementations of the built-in transformations, for verification and scoring.

They share only parameter values with the differentiable ones, so an adversarial example that overfits the
interpolation of those fails here.
"""

import io

import torch
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor

from feint.transforms.ranges import GEOMETRIC_NAMES, PRINTER_NAMES, ParamValues, compute_inverse_homography
from feint.transforms.resamplers import Resampler


def transform_scene(image: Image.Image, values: ParamValues, resampler: Resampler) -> Image.Image:
    """Apply all transformations but noise and JPEG, one by one. `values` holds one sample."""
    sample = {name: value[0].tolist() for name, value in values.items()}
    channel_count = len(image.getbands())
    if "gamut" in sample:
        image = ImageEnhance.Color(image).enhance(sample["gamut"][0])
    if any(name in sample for name in PRINTER_NAMES):
        gamma, black = sample.get("tone", [1])[0], sample.get("ink", [0])[0]
        whites = sample.get("paper", [1, 1, 1])[:channel_count]
        curves = (
            black + (white - black) * (level / 255) ** gamma for white in whites for level in range(256)
        )
        image = image.point([round(255 * value) for value in curves])
    if any(name in sample for name in GEOMETRIC_NAMES):
        image = _transform_geometry(image, values, resampler)
    if "blur" in sample:
        image = image.filter(ImageFilter.GaussianBlur(sample["blur"][0]))
    if "brightness" in sample:
        image = ImageEnhance.Brightness(image).enhance(sample["brightness"][0])
    if "contrast" in sample:
        image = ImageEnhance.Contrast(image).enhance(sample["contrast"][0])
    if "colour" in sample:
        gains = sample["colour"][:channel_count]
        image = image.point([min(255, round(level * gain)) for gain in gains for level in range(256)])
    return image


def compress_jpeg(image: Image.Image, quality: float) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=round(quality))
    return Image.open(file)


def _transform_geometry(image: Image.Image, values: ParamValues, resampler: Resampler) -> Image.Image:
    """Resize, paste at the center of a black frame, and warp."""
    size = width, height = image.size
    if "scale" in values:
        scale = float(values["scale"])
        scaled = resampler.resize_image(image, (max(1, round(width * scale)), max(1, round(height * scale))))
        image = Image.new(image.mode, (max(width, scaled.width), max(height, scaled.height)))
        image.paste(scaled, ((image.width - scaled.width) // 2, (image.height - scaled.height) // 2))
    unscaled = {name: value for name, value in values.items() if name != "scale"}
    homography = compute_inverse_homography(unscaled, 1, height, width)[0]
    center = width / 2 + (image.width - width) // 2, height / 2 + (image.height - height) // 2
    matrix = _create_translation(*center) @ homography @ _create_translation(-width / 2, -height / 2)
    return resampler.warp_image(image, size, (matrix / matrix[2, 2]).flatten()[:8].tolist())


def _create_translation(x: float, y: float) -> Tensor:
    return torch.tensor([[1, 0, x], [0, 1, y], [0, 0, 1]])
