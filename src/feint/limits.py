"""Size limits. Each is far above ordinary inputs, and is checked before memory is allocated."""

import math
from collections.abc import Sequence

from feint.errors import InputError

MAX_IMAGE_PIXELS = 89_000_000  # where Pillow begins to suspect a decompression bomb
MAX_ASPECT_RATIO = 50
MAX_INPUT_VALUES = 1 << 26  # 4,700 × 4,700 in RGB
MAX_CLASS_COUNT = 1_000_000
MAX_MATRIX_CLASS_COUNT = 10_000
MAX_FILE_BYTES = 1 << 30  # of an image or a CSV
MAX_ARRAY_BYTES = 16 << 30  # of an unpacked IDX or .npz file, or of all universal perturbations


def check_input_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_INPUT_VALUES:
        raise InputError(
            f"An input of {'×'.join(map(str, shape))} exceeds the limit of {MAX_INPUT_VALUES:,} values. "
            "Resize it; for files, give the Classifier a Preprocessing with a size."
        )


def check_class_count(count: int) -> None:
    if count > MAX_CLASS_COUNT:
        raise InputError(f"The model returns {count:,} scores; the limit is {MAX_CLASS_COUNT:,} classes.")


def check_bytes(subject: object, size: int, max_size: int, advice: str) -> None:
    if size > max_size:
        raise InputError(
            f"{subject} needs {size / 2**30:,.1f} GiB; the limit is {max_size >> 30} GiB. {advice}"
        )
