"""Retention of freed heap memory during a job.

glibc returns a backward pass's activations to the system, and the next pass takes page faults: about a
tenth of a step on a CPU.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
MAX_REUSED_BYTES = 32 << 20  # glibc maps fresh pages for anything larger
_RETAINED_BYTES = 1 << 30
_MALLOC_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")

_active_jobs: list[None] = []


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """On exit, set the thresholds that glibc's dynamic adjustment reaches with large tensors."""
    is_user_configured = any(name in os.environ for name in _MALLOC_VARIABLES)
    if is_user_configured or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, MAX_REUSED_BYTES)
    mallopt(_TRIM_THRESHOLD, _RETAINED_BYTES)
    _active_jobs.append(None)
    try:
        yield
    finally:
        _active_jobs.pop()
        if not _active_jobs:
            mallopt(_TRIM_THRESHOLD, 2 * MAX_REUSED_BYTES)
