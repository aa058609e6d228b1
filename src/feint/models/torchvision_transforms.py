"""Conversion of torchvision and timm evaluation transforms to `Preprocessing`, mean and std."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from feint.errors import InputError, wrap_input_errors
from feint.io.pixels import as_tensor, convert_to_tensor
from feint.models.preprocessing import Preprocessing, infer_channel_count

ChannelValues = tuple[float, ...]

# Transforms are matched by class name, which covers v1, v2 and timm without importing them.
PRESET = "ImageClassification"
RESIZES = {"Resize", "ResizeKeepRatio", PRESET}
CROPS = {"CenterCrop", "CenterCropOrPad", PRESET}
NORMALIZATIONS = {"Normalize", PRESET}
TENSOR_CONVERSIONS = {"ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage", PRESET}
DTYPE_CONVERSIONS = {"ToDtype", "ConvertImageDtype"}
FORMAT_CONVERSIONS = {"Grayscale", "RGB", "ToPILImage", "ToPureTensor", "Identity"}
SUPPORTED = RESIZES | CROPS | NORMALIZATIONS | TENSOR_CONVERSIONS | DTYPE_CONVERSIONS | FORMAT_CONVERSIONS

# Height and width of the probe images, as multiples of the input size: downscaled, upscaled, odd margins.
PROBE_SCALES = ((1.0, 1.0), (1.37, 2.11), (1.93, 1.21), (0.61, 0.83))
# In 8-bit levels. Resizing a tensor, or converting to grayscale last, rounds in another order than Pillow.
MAX_PROBE_ERROR = 2.1
FIX = "Pass a feint.Preprocessing with mean= and std=, and move any other step into the model."


def convert_transform(
    transform: Any, network: nn.Module | None = None
) -> tuple[Preprocessing, ChannelValues | None, ChannelValues | None]:
    """Convert a deterministic evaluation transform to `Preprocessing`, mean and std, and verify the result.

    `transform` is a v1 or v2 `Compose`, an `nn.Sequential`, a single transform, `weights.transforms()` or
    timm's pipeline. If it accepts both grayscale and RGB, the first layer of `network` decides.
    """
    steps = _flatten_steps(transform)
    for step in steps:
        _check_step(step)
    description = ", ".join(type(step).__name__ for step in steps)
    with wrap_input_errors(f"Cannot convert preprocessing=[{description}]", FIX):
        preprocessing = _convert_geometry(steps)
        mean, std = _convert_normalization(steps)
        if grayscale_steps := _select_steps(steps, {"Grayscale"}):
            # Replicated channels cannot be perturbed separately: one channel broadcasts against `mean`.
            channel_count, output_channel_count = 1, grayscale_steps[-1].num_output_channels
            mean, std = mean.expand(output_channel_count), std.expand(output_channel_count)
        elif len(mean) == 3 or _select_steps(steps, {"RGB"}):
            channel_count = 3
        elif network is not None:
            channel_count = infer_channel_count(network, preprocessing.size)
        else:
            channel_count = 1 if _select_steps(steps, NORMALIZATIONS) else 3
        preprocessing = replace(preprocessing, channels=channel_count)
        error = _measure_probe_error(transform, steps, preprocessing, mean, std)
    if not error <= MAX_PROBE_ERROR:
        raise InputError(
            f"preprocessing=[{description}] differs from its conversion by {error:.0f}/255 on a probe image. "
            f"Put Resize and CenterCrop before the conversion to a tensor. Otherwise: {FIX}"
        )
    if mean.tolist() == [0] and std.tolist() == [1]:
        return preprocessing, None, None
    return preprocessing, tuple(mean.tolist()), tuple(std.tolist())


def _get_step_name(step: Any) -> str | None:
    """The class name of a library transform; None for a user's class, whatever its name."""
    library = type(step).__module__.partition(".")[0]
    return type(step).__name__ if library in ("torch", "torchvision", "timm") else None


def _select_steps(steps: list[Any], names: set[str]) -> list[Any]:
    return [step for step in steps if _get_step_name(step) in names]


def _flatten_steps(transform: Any) -> list[Any]:
    name = _get_step_name(transform)
    if name not in ("Compose", "Sequential"):
        return [transform]
    children = transform.transforms if name == "Compose" else transform
    return [step for child in children for step in _flatten_steps(child)]


def _check_step(step: Any) -> None:
    name = type(step).__name__
    is_random = any(getattr(step, key, 0) for key in ("random_scale_prob", "random_aspect_prob"))
    if is_random or name.startswith("Rand"):
        raise InputError(f"preprocessing= contains {name}, which is random. Pass the evaluation transform.")
    if _get_step_name(step) not in SUPPORTED:
        raise InputError(
            "preprocessing= takes a feint.Preprocessing, or a torchvision transform made of Resize, "
            f"CenterCrop, Grayscale, ToTensor, ToDtype and Normalize; got {getattr(step, '__name__', name)}. "
            f"Remove it if it only converts to RGB. Otherwise: {FIX}"
        )
    if getattr(step, "max_size", None) is not None:
        raise InputError(f"preprocessing= cannot reproduce Resize(max_size={step.max_size}). Remove it.")


def _convert_geometry(steps: list[Any]) -> Preprocessing:
    resizes, crops = _select_steps(steps, RESIZES), _select_steps(steps, CROPS)
    geometric_steps = _select_steps(steps, RESIZES | CROPS)
    if len(resizes) > 1 or len(crops) > 1 or geometric_steps[: len(resizes)] != resizes:
        names = ", ".join(type(step).__name__ for step in geometric_steps)
        raise InputError(f"preprocessing= supports one Resize followed by one CenterCrop; got {names}. {FIX}")
    preprocessing = Preprocessing()
    if crops:
        crop = crops[0]
        lengths = np.ravel(crop.crop_size if _get_step_name(crop) == PRESET else crop.size).tolist()
        fill = tuple(np.broadcast_to(getattr(crop, "fill", 0), 3).tolist())
        preprocessing = Preprocessing((lengths[0], lengths[-1]), fit="none", fill=fill)
    if not resizes:
        return preprocessing
    resize = resizes[0]
    lengths = np.ravel(resize.resize_size if _get_step_name(resize) == PRESET else resize.size).tolist()
    target_size, size = (lengths[0], lengths[-1]), preprocessing.size
    if _get_step_name(resize) == "ResizeKeepRatio":
        fit = "inside" if resize.longest else "cover"
    elif len(lengths) == 2:
        fit, size = "stretch", size or target_size
    else:
        fit = "shorter" if crops else "proportional"
    interpolation = getattr(resize.interpolation, "value", resize.interpolation).removesuffix("-exact")
    return replace(preprocessing, size=size, resize=target_size, fit=fit, interpolation=interpolation)


def _convert_normalization(steps: list[Any]) -> tuple[Tensor, Tensor]:
    """The mean and std that equal the scaling and every `Normalize`, for pixels in [0, 1]."""
    mean, std = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    for step in _select_steps(steps, NORMALIZATIONS):
        mean = mean + std * torch.as_tensor(step.mean, dtype=torch.float64).flatten()
        std = std * torch.as_tensor(step.std, dtype=torch.float64).flatten()
    white = _create_transform_input(steps, Image.new("RGB", (1, 1), "white"))
    for step in _select_steps(steps, TENSOR_CONVERSIONS | DTYPE_CONVERSIONS | {"ToPILImage"}):
        white = torch.ones(1) if _get_step_name(step) == PRESET else step(white)
    white_level = float(white.max()) if isinstance(white, Tensor) else 1.0
    is_integer = isinstance(white, Tensor) and not white.is_floating_point()
    # Without a conversion from PIL, the range of the transform's input tensors is not stated anywhere.
    is_range_unknown = not _select_steps(steps, TENSOR_CONVERSIONS) and (white_level != 1 or mean.max() > 1)
    if is_integer or is_range_unknown:
        raise InputError(
            "preprocessing= does not scale pixels to [0, 1], so the model's input range is unknown. "
            "Use ToTensor() or ToDtype(torch.float32, scale=True); for a model that takes 0 to 255, "
            "follow it with Normalize([0], [1 / 255])."
        )
    mean, std = torch.broadcast_tensors(mean / white_level, std / white_level)
    return mean, std


def _create_transform_input(steps: list[Any], image: Image.Image) -> Image.Image | Tensor:
    """`image` in the type that the first conversion in `steps` takes."""
    conversions = _select_steps(steps, TENSOR_CONVERSIONS | DTYPE_CONVERSIONS | {"ToPILImage", "Normalize"})
    if not conversions or _get_step_name(conversions[0]) in TENSOR_CONVERSIONS:
        return image
    pixels = convert_to_tensor(image)
    return pixels / 255 if _get_step_name(conversions[0]) == "Normalize" else pixels


def _measure_probe_error(
    transform: Any, steps: list[Any], preprocessing: Preprocessing, mean: Tensor, std: Tensor
) -> float:
    """The largest difference between `transform` and its conversion on noise images, in 8-bit levels."""
    generator, errors = np.random.default_rng(0), []
    height, width = preprocessing.resize or preprocessing.size or (16, 16)
    is_rgb = preprocessing.channels == 3 or _select_steps(steps, {"Grayscale"})
    for height_scale, width_scale in PROBE_SCALES:
        shape = (round(height * height_scale), round(width * width_scale), 3)
        image = Image.fromarray(generator.integers(0, 256, shape, dtype=np.uint8))
        image = image if is_rgb else image.convert("L")
        output = transform(_create_transform_input(steps, image))
        output = convert_to_tensor(output) / 255 if isinstance(output, Image.Image) else as_tensor(output)
        expected = (output * std[:, None, None] + mean[:, None, None]) * 255
        errors.append((preprocessing(image) - expected).abs().max())
    return float(torch.stack(errors).max())
