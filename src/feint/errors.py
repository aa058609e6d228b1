"""The exception for invalid input, and shared argument checks."""

import errno
import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real

from feint.terminal import escape_controls

_OUT_OF_MEMORY_MESSAGES = re.compile(
    "out of memory"  # CUDA, ROCm, MPS and XPU allocators
    "|(can't|cannot|failed to) allocate memory"  # POSIX CPU allocator, mmap, ONNX Runtime
    "|not enough memory"  # Windows CPU allocator
    "|bad[_ ]alloc"  # std::bad_alloc, which MSVC words "bad allocation"
    "|_alloc(ation)?_failed"  # status codes of cuBLAS, cuDNN, cuFFT and MIOpen
    "|_out_of_(device|host)_memory"  # status codes of oneAPI
    "|invalid buffer size",  # MPS, for one buffer above Metal's limit
    re.IGNORECASE,
)


class InputError(ValueError):
    """Invalid or ambiguous input. The message is one line that names the cause and the remedy."""

    def __str__(self) -> str:
        return escape_controls(super().__str__())  # tracebacks print it, and it quotes users' text


@contextmanager
def wrap_input_errors(context: str, advice: str = "") -> Iterator[None]:
    """Turn a failure in the user's code or file into an `InputError` that starts with `context`.

    Out-of-memory errors propagate unchanged, so that the caller can retry with a smaller batch.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"{context} ({format_error(error) or type(error).__name__}). {advice}".strip()
        ) from error


def format_error(error: Exception) -> str:
    return escape_controls(" ".join(str(error).split())[:300])


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Most backends have no exception type for it, only a message."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, ValueError | LookupError):  # these quote file and class names
        return False
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_MESSAGES.search(str(error)))


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} cannot be {value!r}; choose from {', '.join(choices)}.")


def check_counts(minimum: int = 1, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and minimum <= value < 2**63):
            raise InputError(f"{name} must be an integer of at least {minimum}; got {value!r}.")


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < value < math.inf):
            raise InputError(f"{name} must be a number above zero; got {value!r}.")


def check_non_negative(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
            raise InputError(f"{name} must be a number of at least zero; got {value!r}.")


def check_fraction(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 <= value < 1):
            raise InputError(f"{name} must be a number of at least 0 and below 1; got {value!r}.")
