"""Image files and PIL images as a model's inputs."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from feint.data.caching import cache_blocks
from feint.data.image_decoding import decode_file, decode_image
from feint.data.image_discovery import find_image_files
from feint.errors import InputError, wrap_input_errors
from feint.io.lazy_array import Pixels, VersionedFile
from feint.io.pixels import to_float, unify_dtypes
from feint.limits import MAX_FILE_BYTES, check_bytes
from feint.models.classifier import as_classifier
from feint.models.preprocessing import DecodedImage, Preprocessing, infer_channel_count
from feint.progress import track_progress

ImageSource = Path | Image.Image
ImageCallback = Callable[[int, DecodedImage], None]

BLOCK_SIZE = 64
MIN_PROGRESS_FILE_COUNT = 2000


class EmbeddedImage(NamedTuple):
    """The bytes of an image file that another file contains."""

    filename: str
    content: bytes


def list_image_sources(images: Any) -> list[ImageSource] | None:
    """Return the files and PIL images in `images`, with directories expanded; None if it holds pixels."""
    types = (str, os.PathLike, Image.Image)
    if isinstance(images, types):
        images = [images]
    elif isinstance(images, Iterator):  # as from Path.glob
        images = list(images)
    if not (isinstance(images, list | tuple) and images and all(isinstance(item, types) for item in images)):
        return None
    groups = ([item] if isinstance(item, Image.Image) else list_image_files(item) for item in images)
    return [source for group in groups for source in group]


def list_image_files(name: Any) -> list[Path]:
    """Return the file `name`, or the image files below the directory `name`."""
    path = Path(name).expanduser()
    with wrap_input_errors(f"Cannot read {path}"):
        if not path.exists():
            raise InputError(f"There is no file {path}.")
    return find_image_files(path) if path.is_dir() else [path]


def list_image_names(sources: list[ImageSource] | None, count: int) -> list[str]:
    """Return each image's file name, or `image-<index>` if it has none."""
    paths = map(_get_path, sources) if sources else [""] * count
    return [Path(path).name or f"image-{index}" for index, path in enumerate(paths)]


def open_image(source: ImageSource | EmbeddedImage) -> DecodedImage:
    """Decode `source` as a viewer shows it: upright, grayscale or RGB, with transparent parts on white."""
    name = _get_path(source) or "A PIL image"
    with wrap_input_errors(f"Cannot read {name} as an image", "Remove or replace it."):
        if isinstance(source, Image.Image):
            return decode_image(source, name)
        if isinstance(source, EmbeddedImage):
            return decode_file(io.BytesIO(source.content), name)
        check_bytes(source, source.stat().st_size, MAX_FILE_BYTES, "Save it smaller.")
        return decode_file(source, name)


def open_8_bit_image(source: ImageSource | EmbeddedImage) -> Image.Image:
    """As `open_image`, for jobs whose adversarial examples are 8-bit files."""
    return require_8_bit_image(open_image(source), source)


def require_8_bit_image(image: DecodedImage, source: ImageSource | EmbeddedImage) -> Image.Image:
    if isinstance(image, Tensor):
        raise InputError(
            f"{_get_path(source) or 'A PIL image'} has more than 8 bits per channel, which 8-bit PNG results "
            "would lose. Convert it to 8 bits; or in Python, pass feint.load_images(files, model) to attack "
            "or query with quantize=False, or to noise.apply."
        )
    return image


def get_preprocessing(model: nn.Module | None) -> Preprocessing:
    """Return the model's preprocessing. Without one, files keep their size and get the model's channels."""
    if model is None:
        return Preprocessing()
    classifier = as_classifier(model)
    return classifier.preprocessing or Preprocessing(channels=infer_channel_count(classifier))


def load_images(images: Any, model: nn.Module) -> Tensor:
    """Read images through the model's resize and crop, at their full bit depth.

    Args:
        images: A file, a directory or a PIL image, or a list of them. Directories are read recursively.
        model: The model whose `preprocessing` is applied. Its normalization is not: jobs apply that.

    Returns:
        `[N, C, H, W]` floats in [0, 1].

    Raises:
        InputError: An image cannot be read, or the images differ in size after preprocessing.
    """
    if (sources := list_image_sources(images)) is None:
        raise InputError(f"images must be files, directories or PIL images; got {type(images).__name__}.")
    return to_float(read_inputs(sources, get_preprocessing(model)))


def read_inputs(sources: Sequence[ImageSource | EmbeddedImage], preprocessing: Preprocessing) -> Tensor:
    """Return `uint8` model inputs, or floats in [0, 1] if any image has more than 8 bits per channel."""
    return torch.cat(unify_dtypes(list(_read_blocks(sources, preprocessing))))


def load_inputs(
    sources: list[ImageSource], preprocessing: Preprocessing, callback: ImageCallback | None = None
) -> Pixels:
    """As `read_inputs`, but a large dataset is only validated now, and is read again on demand.

    `callback` receives each index and decoded image.
    """
    files = [VersionedFile(source) if isinstance(source, Path) else source for source in sources]

    def read_all_blocks() -> Iterator[Tensor]:
        with track_progress("Reading", len(sources), len(sources) > MIN_PROGRESS_FILE_COUNT) as show_progress:
            for block_count, block in enumerate(_read_blocks(sources, preprocessing, callback), 1):
                yield block
                show_progress(block_count * BLOCK_SIZE)

    def read_rows(indices: list[int]) -> Tensor:
        selected = (files[index] for index in indices)
        paths = [file.get_path() if isinstance(file, VersionedFile) else file for file in selected]
        return read_inputs(paths, preprocessing)

    return cache_blocks(read_all_blocks(), len(sources), read_rows)


def _get_path(source: ImageSource | EmbeddedImage) -> str:
    return str(source if isinstance(source, Path) else getattr(source, "filename", ""))


def _read_blocks(
    sources: Sequence[ImageSource | EmbeddedImage],
    preprocessing: Preprocessing,
    callback: ImageCallback | None = None,
) -> Iterator[Tensor]:
    def read_input(index: int) -> Tensor:
        image = open_image(sources[index])
        if callback:
            callback(index, image)
        return preprocessing(image)

    # Pillow decodes and resizes without the GIL, but two threads must not decode one PIL image.
    thread_count = torch.get_num_threads() if len(set(map(id, sources))) == len(sources) else 1
    shape = None
    with ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(sources), BLOCK_SIZE):
            inputs = list(pool.map(read_input, range(len(sources))[start : start + BLOCK_SIZE]))
            shape = shape or inputs[0].shape
            if mismatches := [index for index, image in enumerate(inputs, start) if image.shape != shape]:
                name, first = (_get_path(sources[index]) or f"image {index}" for index in (mismatches[0], 0))
                raise InputError(
                    f"{name} differs in size from {first}, and the model has no input size. "
                    "Pass preprocessing=Preprocessing(size=(H, W)) to feint.Classifier (--size)."
                )
            yield torch.stack(unify_dtypes(inputs))
