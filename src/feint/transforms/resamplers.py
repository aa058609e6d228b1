"""Implementations of resizing and warping that share no code with the differentiable transformations.

An adversarial example can overfit one library's interpolation, so scores use several.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from feint.io.pixels import convert_to_image, convert_to_tensor, to_uint8

Size = tuple[int, int]  # width, height


class Resampler(Protocol):
    def resize_image(self, image: Image.Image, size: Size) -> Image.Image: ...

    def warp_image(self, image: Image.Image, size: Size, coefficients: Sequence[float]) -> Image.Image:
        """`coefficients` are the first eight entries of the homography from output to input pixels."""


@dataclass(frozen=True)
class PillowResampler:
    """Its resize is antialiased."""

    resize_filter: Image.Resampling
    warp_filter: Image.Resampling

    def resize_image(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self.resize_filter)

    def warp_image(self, image: Image.Image, size: Size, coefficients: Sequence[float]) -> Image.Image:
        return image.transform(size, Image.Transform.PERSPECTIVE, coefficients, self.warp_filter)


class TorchvisionResampler:
    """Bilinear without antialiasing, as in OpenCV and TensorFlow. torchvision is slow to import."""

    def resize_image(self, image: Image.Image, size: Size) -> Image.Image:
        from torchvision.transforms.v2 import functional

        pixels = functional.resize(convert_to_tensor(image) / 255, list(size[::-1]), antialias=False)
        return convert_to_image(to_uint8(pixels))

    def warp_image(self, image: Image.Image, size: Size, coefficients: Sequence[float]) -> Image.Image:
        from torchvision.transforms.v2 import functional

        pixels = functional.perspective(convert_to_tensor(image) / 255, None, None, coefficients=coefficients)
        return convert_to_image(to_uint8(pixels[:, : size[1], : size[0]]))


# Scores store these names. The first blurs most.
RESAMPLERS: dict[str, Resampler] = {
    "Pillow bilinear": PillowResampler(Image.Resampling.BILINEAR, Image.Resampling.BILINEAR),
    "Pillow bicubic": PillowResampler(Image.Resampling.BICUBIC, Image.Resampling.BICUBIC),
    "torchvision bilinear": TorchvisionResampler(),
}
DEFAULT_RESAMPLER = "Pillow bilinear"
