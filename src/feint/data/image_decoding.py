"""Decoding one image as a viewer shows it, at its full bit depth."""

import io
import struct
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageSequence, PngImagePlugin
from torch import Tensor

from feint.errors import InputError
from feint.io.pixels import convert_to_image, convert_to_tensor, to_uint8
from feint.limits import MAX_ASPECT_RATIO, MAX_IMAGE_PIXELS
from feint.models.preprocessing import DecodedImage

MAX_16_BIT_VALUE = 65535
MAX_PROFILE_BYTES = 1 << 20  # by default, Pillow cannot open a PNG file with a larger ICC profile
# Their further frames are previews, depth maps or layers of the first.
SINGLE_IMAGE_FORMATS = ("MPO", "PSD")
TIFF_PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType
TIFF_WHITE_IS_ZERO = 0
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _RaisedChunkLimit:
    """Raises Pillow's limit for one PNG metadata chunk to its limit for all, while any thread decodes."""

    def __init__(self) -> None:
        self._lock, self._reader_count, self._previous_limit = threading.Lock(), 0, 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._reader_count:
                self._previous_limit = PngImagePlugin.MAX_TEXT_CHUNK
                PngImagePlugin.MAX_TEXT_CHUNK = max(self._previous_limit, PngImagePlugin.MAX_TEXT_MEMORY)
            self._reader_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if not self._reader_count:
                PngImagePlugin.MAX_TEXT_CHUNK = self._previous_limit


_raised_chunk_limit = _RaisedChunkLimit()


def decode_file(file: Path | io.BytesIO, name: str) -> DecodedImage:
    """As `decode_image`, for a file, which must hold exactly one image."""
    with _raised_chunk_limit, Image.open(file) as image:
        if _has_multiple_frames(image):
            raise InputError(f"{name} has several frames or pages. Save each as a file, or pass a PIL image.")
        return decode_image(image, name)


def decode_image(image: Image.Image, name: str) -> DecodedImage:
    """Decode the current frame: to an 8-bit PIL image if that is lossless, or else to floats in [0, 1]."""
    if image.width * image.height > MAX_IMAGE_PIXELS or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise InputError(
            f"{name} is {image.width}×{image.height}; the limits are {MAX_IMAGE_PIXELS // 10**6} megapixels "
            f"and sides of {MAX_ASPECT_RATIO} to 1."
        )
    profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
    if image.mode == "F" or image.mode.startswith("I"):
        decoded = _finalize_floats(_read_grayscale(image, name), _read_transpose(image))
    elif _would_lose_depth(image):
        decoded = _read_16_bit_png(image, name)
    else:
        decoded = _read_8_bits(image)
    if isinstance(decoded, Image.Image):
        # Results keep the ICC profile, so their colors match the original's. Other metadata is dropped.
        is_storable = isinstance(profile, bytes) and 0 < len(profile) <= MAX_PROFILE_BYTES
        decoded.info = {"icc_profile": profile} if is_storable else {}
    return decoded


def _has_multiple_frames(image: Image.Image) -> bool:
    if image.format in SINGLE_IMAGE_FORMATS or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    pages = ImageSequence.Iterator(image)
    subfile_types = [_get_tiff_tags(page).get(ExifTags.Base.NewSubfileType, 0) for page in pages]
    image.seek(0)
    return any(not subfile_type & TIFF_PREVIEW_OR_MASK for subfile_type in subfile_types[1:])


def _get_tiff_tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _read_transpose(image: Image.Image) -> Image.Transpose | None:
    """Unlike `ImageOps.exif_transpose`, this does not serialize the other tags, which may be malformed."""
    image.load()  # applies a TIFF's orientation, and reads the chunks that follow a PNG's pixels
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # viewers ignore unparsable EXIF data
        return TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _read_8_bits(image: Image.Image) -> Image.Image:
    transpose = _read_transpose(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)  # always a copy
    return image if transpose is None else image.transpose(transpose)


def _read_grayscale(image: Image.Image, name: str) -> Tensor:
    # Pillow scales PGM data to 16 bits in mode I. Elsewhere that mode, like FITS data, is signed or 32-bit.
    is_16_bit_pgm = image.format == "PPM" and image.mode == "I"
    if image.format == "FITS" or not (is_16_bit_pgm or image.mode.startswith("I;16")):
        raise InputError(
            f"{name} has signed, 32-bit or floating-point pixels (mode {image.mode}), whose range is "
            "unknown. Save it with 8 or 16 unsigned bits, or pass a tensor scaled to [0, 1]."
        )
    tags = _get_tiff_tags(image)
    bit_depth = 12 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 16
    levels = torch.from_numpy(np.asarray(image).astype(np.float32))[None]
    max_level = (1 << bit_depth) - 1
    if tags.get(ExifTags.Base.PhotometricInterpretation) == TIFF_WHITE_IS_ZERO:
        levels = max_level - levels  # Pillow inverts only up to 8 bits
    if "transparency" in image.info:
        levels[levels == image.info["transparency"]] = max_level
    return levels / max_level


def _would_lose_depth(image: Image.Image) -> bool:
    """Whether `image` is yet to be loaded, and Pillow would then keep only the high byte of each sample."""
    if not (tiles := getattr(image, "tile", None)):
        return False
    decoder_name, _, _, arguments = tiles[0]
    if image.format == "TIFF":
        return bool(max(_get_tiff_tags(image).get(ExifTags.Base.BitsPerSample, (1,))) > 8)
    if image.format == "PPM":
        return isinstance(arguments, tuple) and arguments[-1] > 255
    return decoder_name == "SGI16" or ";16B" in str(arguments)


def _read_16_bit_png(image: Any, name: str) -> DecodedImage:
    if image.format != "PNG":
        raise InputError(
            f"{name} has 16-bit channels, which Pillow would reduce to 8 bits in this {image.format} file. "
            "Save it as a 16-bit PNG, or pass a tensor scaled to [0, 1]."
        )
    from torchvision.io import decode_png  # a slow import, which only these files need

    image.fp.seek(0)
    encoded = bytearray(image.fp.read())
    pixels = decode_png(torch.frombuffer(encoded, dtype=torch.uint8)).float() / MAX_16_BIT_VALUE
    if len(pixels) in (2, 4):
        pixels = torch.lerp(torch.ones(()), pixels[:-1], pixels[-1])
    elif "transparency" in image.info:
        transparent_color = torch.tensor(image.info["transparency"])[:, None, None] / MAX_16_BIT_VALUE
        pixels[:, (pixels == transparent_color).all(0)] = 1
    # Loading `image` itself would reduce it to 8 bits for every later read.
    return _finalize_floats(pixels, _read_transpose(Image.open(io.BytesIO(encoded))))


def _finalize_floats(pixels: Tensor, transpose: Image.Transpose | None) -> DecodedImage:
    if transpose is not None:
        planes = (Image.fromarray(plane.numpy()).transpose(transpose) for plane in pixels)
        pixels = torch.cat([convert_to_tensor(plane) for plane in planes])
    quantized = to_uint8(pixels)
    return convert_to_image(quantized) if torch.equal(quantized / 255, pixels) else pixels
