"""A result's full-size examples: in memory, or as PNG files that are decoded on demand."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from feint.data.images import open_8_bit_image
from feint.errors import InputError, wrap_input_errors
from feint.io.lazy_array import VersionedFile


class ImageList(Sequence[Image.Image]):
    """A sequence of images, each given as itself or as a function that returns its PNG bytes."""

    def __init__(self, items: Sequence[Image.Image | Callable[[], bytes]] = ()) -> None:
        self._items = items

    @classmethod
    def from_files(cls, paths: list[Path]) -> "ImageList":
        return cls([partial(_read_file, VersionedFile(path)) for path in paths])

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ImageList(self._items[index])
        if isinstance(item := self._items[index], Image.Image):
            return item
        with wrap_input_errors(f"The PNG file of image {index} is damaged"):
            return _decode_png(item())

    def get_png(self, index: int) -> bytes:
        item = self._items[index]
        return encode_png(item) if isinstance(item, Image.Image) else item()


def encode_png(image: Image.Image) -> bytes:
    """Encode `image`, and check that it decodes to the pixels that were verified."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)  # a perturbation hardly compresses at any level
    expected = open_8_bit_image(image) if image.has_transparency_data else image
    if _decode_png(file.getvalue()).tobytes() != expected.tobytes():
        raise InputError("An image does not survive being saved as PNG. Check the Pillow installation.")
    return file.getvalue()


def write_png(png: bytes, path: Path) -> None:
    """Write `png`, and check it by reading it back."""
    path.write_bytes(png)
    if path.read_bytes() != png:
        raise InputError(f"{path.name} does not read back as it was written. Check the disk.")


def _decode_png(png: bytes) -> Image.Image:
    return open_8_bit_image(Image.open(io.BytesIO(png)))


def _read_file(file: VersionedFile) -> bytes:
    return file.get_path().read_bytes()
