"""IDX, the file format of MNIST and its relatives."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feint.data.formats.splits import Listing, ReadOptions, check_unsplit_source, infer_split, read_split
from feint.errors import InputError, wrap_input_errors
from feint.limits import MAX_ARRAY_BYTES, check_bytes

GZIP_MAGIC = b"\x1f\x8b"
UNSIGNED_BYTES = b"\x00\x00\x08"
IDX_NAME_PATTERN = re.compile(r"idx\d.ubyte", re.IGNORECASE)
IMAGES_NAME_PATTERN = re.compile(r"(?!\.)(.*?)[-_.]?images.idx3.ubyte(\.gz)?", re.IGNORECASE)


def find_idx_files(directory: Path) -> dict[str, Path]:
    """Return the images files in `directory` by their prefixes, such as `train` and `t10k`."""
    files = sorted(directory.iterdir(), reverse=True)  # of `x` and `x.gz`, the former is kept
    matches = ((IMAGES_NAME_PATTERN.fullmatch(file.name), file) for file in files)
    return {match[1].lower(): file for match, file in matches if match and file.is_file()}


def read_idx_directory(directory: Path, files: dict[str, Path], options: ReadOptions) -> Listing:
    """Read the requested split from the `files` that `find_idx_files` returned."""
    if len(files) == 1 and not any(map(infer_split, files)):
        return read_idx_file(next(iter(files.values())), options)
    return read_split(directory, files, options, read_idx_file)


def read_idx_file(images_file: Path, options: ReadOptions) -> Listing:
    """Read an images file, and the labels file that is named like it."""
    check_unsplit_source(images_file, images_file.name, options)
    pixels = _read_values(images_file)
    if pixels.ndim != 3:
        raise InputError(f"{images_file} holds shape {list(pixels.shape)}, not images; name the images file.")
    name = re.sub(r"images(.)idx3", r"labels\1idx1", images_file.name.lower()).removesuffix(".gz")
    matches = [file for file in images_file.parent.iterdir() if file.name.lower() in (name, f"{name}.gz")]
    if "labels" not in name or not matches:
        raise InputError(f"{images_file} has no labels file beside it, such as x-labels-idx1-ubyte.")
    labels = _read_values(min(matches))
    if labels.shape != pixels.shape[:1]:
        raise InputError(f"{min(matches)} has {len(labels):,} labels for {len(pixels):,} images.")
    return Listing(pixels[:, None], labels.long())


def _read_values(path: Path) -> Tensor:
    with wrap_input_errors(f"Cannot read {path}", "Replace the damaged file."), path.open("rb") as raw:
        # Browsers unpack .gz files without renaming them, so the extension is unreliable.
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == GZIP_MAGIC else raw
        magic = stream.read(4)
        if len(magic) < 4 or magic[:3] != UNSIGNED_BYTES:
            raise InputError(f"{path} is not an IDX file of 8-bit values.")
        shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
        size = math.prod(shape)
        check_bytes(path, size, MAX_ARRAY_BYTES, "Use class directories, which are streamed.")
        values = np.empty(size, np.uint8)
        # Reading on to the end is also what makes gzip verify its checksum.
        if stream.readinto(values.data) != size or stream.read(1):
            raise InputError(f"{path} does not hold the {size:,} values that it declares; replace it.")
    return torch.from_numpy(values.reshape(shape))
