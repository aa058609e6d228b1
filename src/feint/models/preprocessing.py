"""A model's resize and crop: applied to images, inverted for perturbations, and as a linear map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from feint.errors import InputError, check_choice
from feint.io.pixels import add_perturbation, convert_to_tensor
from feint.limits import check_input_size

FITS = ("shorter", "cover", "inside", "stretch", "proportional", "none")
FILTERS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow's conversion to mode L
MIN_PHOTO_SIDE = 96  # inputs of at least this size get the attack defaults that are tuned for photos

# An 8-bit PIL image; or, for a higher bit depth, `[1 or 3, H, W]` float32 pixels in [0, 1].
DecodedImage = Image.Image | Tensor


def is_photo_sized(shape: Sequence[int]) -> bool:
    return min(shape[-2:]) >= MIN_PHOTO_SIDE


@dataclass(frozen=True)
class Preprocessing:
    """How an image file becomes a model input: a resize, then a center crop.

    `Preprocessing(size=(224, 224), resize=(256, 256))` is torchvision's `Resize(256)` and `CenterCrop(224)`.

    Args:
        size: The `(height, width)` of the crop, which is the model's input size. None does not crop.
        resize: The `(height, width)` to resize to; by default, `size`.
        fit: How the aspect ratio is handled. "shorter": the shorter side gets the length of `resize`.
            "cover" and "inside": the image just covers `resize`, or just fits in it. "stretch": it gets
            exactly that size. "proportional": as "shorter", but also without `size`. "none": no resize.
        interpolation: "nearest", "box", "bilinear", "hamming", "bicubic" or "lanczos", as in Pillow.
        channels: 3 converts images to RGB, and 1 to grayscale.
        fill: The padding color, 0 to 255 per channel, where the crop extends beyond the image.
        transformers: Resize and round as Hugging Face Transformers does, which can differ from timm and
            torchvision by one 8-bit level and one pixel.

    Raises:
        InputError: An argument is invalid.
    """

    size: tuple[int, int] | None = None
    resize: tuple[int, int] | None = None
    fit: str = "shorter"
    interpolation: str = "bilinear"
    channels: int = 3
    fill: tuple[int, ...] = (0, 0, 0)
    transformers: bool = False

    def __post_init__(self) -> None:
        check_choice("fit", self.fit, FITS)
        check_choice("interpolation", self.interpolation, FILTERS)
        for pair in (self.size, self.resize):
            if pair is not None and not (isinstance(pair, tuple) and len(pair) == 2 and min(pair) > 0):
                raise InputError(f"size and resize must be (height, width) tuples; got {pair!r}.")
            check_input_size((self.channels, *(pair or ())))

    def __call__(self, image: DecodedImage) -> Tensor:
        """Return the `[C, H, W]` model input: `uint8` for a PIL image, and unrounded floats for a tensor."""
        if self.channels not in (1, 3):
            raise InputError(f"Image files have 1 or 3 channels; got channels={self.channels}. Give tensors.")
        original_size = image.shape[1:] if isinstance(image, Tensor) else image.size[::-1]
        height, width = self.compute_resized_size(*original_size)
        if self.size is None:
            check_input_size((self.channels, height, width))
        fill = torch.tensor(self.fill[: self.channels], dtype=torch.int16)[:, None, None]
        margins = self._get_margins(width, 1) + self._get_margins(height, 0)
        if isinstance(image, Tensor):
            pixels = self._resize_floats(image, height, width)
            return (F.pad(pixels - fill / 255, margins) + fill / 255).clamp(0, 1)
        return (F.pad(self._resize_bytes(image, height, width) - fill, margins) + fill).byte()

    def _resize_bytes(self, image: Image.Image, height: int, width: int) -> Tensor:
        mode = "L" if self.channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        if self.transformers and self.interpolation in ("bilinear", "bicubic"):
            batch = convert_to_tensor(image)[None]
            return F.interpolate(batch, (height, width), mode=self.interpolation, antialias=True)[0]
        return convert_to_tensor(image.resize((width, height), self._filter))

    def _resize_floats(self, pixels: Tensor, height: int, width: int) -> Tensor:
        if len(pixels) > self.channels:
            pixels = torch.tensordot(torch.tensor(LUMA_WEIGHTS), pixels, dims=1)[None]
        planes = (Image.fromarray(plane.numpy()).resize((width, height), self._filter) for plane in pixels)
        return torch.cat([convert_to_tensor(plane) for plane in planes]).expand(self.channels, -1, -1)

    def compute_resized_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width of an image after the resize and before the crop."""
        box = self.resize or self.size or (height, width)
        if self.fit == "none":
            return height, width
        if self.fit == "stretch" or (self.size is None and self.fit != "proportional"):
            return box
        if self.fit in ("shorter", "proportional") and box[0] == box[1]:
            longer = int(box[0] * max(height, width) / min(height, width))
            return (box[0], longer) if height <= width else (longer, box[0])
        ratio = (max if self.fit == "inside" else min)(height / box[0], width / box[1])
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def preserves_size(self, height: int, width: int) -> bool:
        """Return whether an image of this size is neither resized nor cropped."""
        return self.compute_resized_size(height, width) == (height, width) == (self.size or (height, width))

    def apply_perturbation(self, image: Image.Image, perturbation: Tensor) -> Image.Image:
        """Add a `perturbation` of the model input to the original RGB or grayscale `image`.

        Nearest-neighbor resampling inverts the resize, so the L-infinity norm does not grow.
        """
        height, width = self.compute_resized_size(image.height, image.width)
        margins = self._get_margins(width, 1) + self._get_margins(height, 0)
        return add_perturbation(image, F.pad(perturbation, [-margin for margin in margins]), image.size)

    def map_box_to_image(self, image: Image.Image, box: tuple[int, int, int, int]) -> tuple[int, ...]:
        """Map a `(left, top, right, bottom)` box of the model input to the original `image`."""
        height, width = self.compute_resized_size(image.height, image.width)
        offsets = self._get_margins(width, 1)[0], self._get_margins(height, 0)[0]
        scales = image.width / width, image.height / height
        return tuple(round((edge - offsets[index % 2]) * scales[index % 2]) for index, edge in enumerate(box))

    def compute_resize_matrices(self, height: int, width: int, block_size: int) -> tuple[Tensor, Tensor]:
        """Return `(A, B)` such that `A @ x @ B.T` is the model input, up to rounding and `fill`.

        `x` has one value per square of `block_size` pixels in an image of `height` and `width`. The weights
        are Pillow's, obtained by resizing an identity matrix.
        """
        matrices, resized_size = [], self.compute_resized_size(height, width)
        for axis, length in enumerate((height, width)):
            block_count = math.ceil(length / block_size)
            identity = Image.fromarray(np.eye(block_count, dtype=np.float32)[np.arange(length) // block_size])
            weights = convert_to_tensor(identity.resize((block_count, resized_size[axis]), self._filter))[0]
            matrices.append(F.pad(weights, (0, 0, *self._get_margins(resized_size[axis], axis))))
        return matrices[0], matrices[1]

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _get_margins(self, length: int, axis: int) -> tuple[int, int]:
        """Return the padding before and after `axis` that gives the input size. Negative margins crop."""
        excess = length - self.size[axis] if self.size else 0
        before = -excess // 2 if excess < 0 else -(excess // 2 if self.transformers else round(excess / 2))
        return before, -excess - before


def infer_channel_count(network: nn.Module, size: tuple[int, int] | None = None) -> int:
    """1 if the first layer of `network` takes grayscale images of `size`, otherwise 3."""
    layer = next((module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)), None)
    if isinstance(layer, nn.Linear):
        return 1 if layer.in_features % 3 or (size and layer.in_features == size[0] * size[1]) else 3
    return 1 if layer is not None and layer.in_channels == 1 else 3
