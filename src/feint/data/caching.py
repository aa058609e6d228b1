"""Caching of decoded images: a small dataset stays in memory, and a large one is streamed."""

import tempfile
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from feint.errors import InputError, wrap_input_errors
from feint.io.lazy_array import LazyArray, Pixels
from feint.io.pixels import compute_fingerprints, to_float, to_uint8, unify_dtypes

CACHE_BYTES = 128 << 20


def cache_blocks(blocks: Iterable[Tensor], count: int, read: Callable[[list[int]], Tensor]) -> Pixels:
    """Collect the `count` images of `blocks`, which `read` can read again by index."""
    pixels, dtype, start = None, torch.uint8, 0
    fingerprints: list[int] = []
    for block in blocks:
        dtype = torch.promote_types(dtype, block.dtype)
        if count * block[0].numel() * dtype.itemsize > CACHE_BYTES:
            if pixels is not None:  # the earlier blocks fitted as `uint8`
                fingerprints, pixels = compute_fingerprints(pixels[:start]).tolist(), None
            fingerprints += compute_fingerprints(block).tolist()
            continue
        pixels = block.new_empty(count, *block.shape[1:]) if pixels is None else pixels
        pixels, block = unify_dtypes([pixels, block])
        pixels[start : start + len(block)] = block
        start += len(block)
    if pixels is not None:
        return pixels
    read_rows = read if dtype == torch.uint8 else lambda indices: to_float(read(indices))
    return LazyArray(read_rows, torch.arange(count), block.shape[1:], dtype, torch.tensor(fingerprints))


def spool_blocks(blocks: Iterable[Tensor]) -> Pixels:
    """Collect images that can be read only once. A large dataset goes to a temporary file."""
    file = tempfile.SpooledTemporaryFile(CACHE_BYTES)  # noqa: SIM115
    locations: list[tuple[int, torch.dtype]] = []  # each image's file offset and stored dtype
    fingerprints: list[int] = []
    shape, dtype = torch.Size(), torch.uint8

    def read_rows(indices: list[int]) -> Tensor:
        images = torch.empty(len(indices), *shape, dtype=dtype)
        for image, (offset, stored_dtype) in zip(images, map(locations.__getitem__, indices), strict=True):
            stored = image if stored_dtype == dtype else torch.empty(shape, dtype=stored_dtype)
            file.seek(offset)
            file.readinto(stored.numpy().data)
            if stored is not image:
                image.copy_(to_float(stored))
        return images

    weakref.finalize(read_rows, file.close)
    for block in blocks:
        if locations and block.shape[1:] != shape:
            raise InputError(
                f"Image {len(locations)} has shape {list(block.shape[1:])}, and those before it "
                f"{list(shape)}. Resize them, or give a model that has an input size."
            )
        quantized = to_uint8(block)
        block = quantized if torch.equal(to_float(quantized), to_float(block)) else block.float()
        shape, dtype = block.shape[1:], torch.promote_types(dtype, block.dtype)
        locations += [(file.tell() + index * block[0].nbytes, block.dtype) for index in range(len(block))]
        fingerprints += compute_fingerprints(block).tolist()
        with wrap_input_errors(f"Cannot write to {tempfile.gettempdir()}", "Set TMPDIR to a larger disk."):
            file.write(block.contiguous().numpy().data)
    if not locations:
        raise InputError("The dataset is empty.")
    pixels = LazyArray(read_rows, torch.arange(len(locations)), shape, dtype, torch.tensor(fingerprints))
    return pixels if file.tell() > CACHE_BYTES else pixels[:]
