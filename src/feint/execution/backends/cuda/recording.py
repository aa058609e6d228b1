"""Recording of CUDA graphs, and the choice of the batch sizes that get one."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from feint.errors import format_error
from feint.execution.tracing import EagerDispatchMode

Output = TypeVar("Output")

# A batch is padded to at most this multiple of its size, or by this many bytes of activations if that is
# more. Below that size a pass is bound by kernel latency, so the padding rows cost almost nothing.
MAX_PADDING_FACTOR = 2
FREE_PADDING_BYTES = 256 << 20
# With more activations, the kernels take longer than their launches, and a graph would only cost memory.
MAX_GRAPH_BYTES = 4 << 30


class GraphError(Exception):
    """A replay would not reproduce the eager call."""


def is_supported(device: torch.device) -> bool:
    return device.type == "cuda"


def select_capacity(row_count: int, capacities: Iterable[int], row_bytes: int) -> int | None:
    """Return the smallest of `capacities` that needs little padding, a new one, or None for no graph.

    New capacities are powers of two or 1.5 times one, so that a graph needs at most half more memory.
    """
    if row_count * row_bytes > MAX_GRAPH_BYTES:
        return None
    free_rows = FREE_PADDING_BYTES // row_bytes
    max_capacity = max(MAX_PADDING_FACTOR * row_count, row_count + free_rows)
    if usable := [capacity for capacity in capacities if row_count <= capacity <= max_capacity]:
        return min(usable)
    power = 1 << (row_count - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= row_count else power


def check_replay(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise `GraphError` if the relative L2 error of the finite values exceeds `tolerance`."""
    actual, expected = (values.double().nan_to_num(0, 0, 0) for values in (actual, expected))
    if not (actual - expected).norm() <= tolerance * expected.norm():
        raise GraphError(f"the replayed {name} differs from the eager one")


class GraphRecorder:
    """Records graphs that share one memory pool, so a replay overwrites the others' intermediate values.

    Attributes:
        graph_count: The number of graphs that were recorded and passed their check.
        failure: Why the latest failed attempt failed, or None.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.graph_count = device, 0
        self.failure: str | None = None
        self._latest_graph: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def try_capture(self, capture: Callable[[], Output]) -> Output | None:
        """Return the result of `capture`, which calls `warm_up` and `record_graph`; None if it fails."""
        try:
            result = capture()
        except Exception as error:  # a capture runs the user's code, which may fail in any way
            self.failure, self._latest_graph = format_error(error) or type(error).__name__, None
            return None
        self.graph_count += 1
        return result

    def warm_up(self, function: Callable[[], Output]) -> Output:
        """Call `function` eagerly, which selects its kernels. It raises if a graph could not replay it."""
        with _use_capture_stream(self.device), _forbid_synchronization(), HostTensorDetector():
            return function()

    def record_graph(self, function: Callable[[], Output]) -> tuple[Callable[[], None], Output]:
        """Return a function that replays the kernels of `function`, and the tensors that it then fills."""
        pool = self._latest_graph.pool() if self._latest_graph else torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would empty the allocator's cache for every capture.
        with _use_capture_stream(self.device), _pause_garbage_collection():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                _end_capture(graph, pool)
        self._latest_graph = graph
        return graph.replay, output


class HostTensorDetector(EagerDispatchMode):
    """Raises on work with CPU tensors, whose values a graph would freeze. Constant scalars are allowed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor)
        is_copy = func._opname.strip("_") in ("to_copy", "copy", "index_put")
        if any(tensor.is_cpu and (tensor.numel() > 1 or is_random or is_copy) for tensor in tensors):
            raise GraphError(f"{func._opname} uses a CPU tensor")
        return result


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One per device: cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device)


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    stream = _get_capture_stream(device)
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.synchronize(device)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an older graph during a capture invalidates the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # After an invalidated capture, torch leaves the allocator and the random generator in capture mode.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        empty_graph = torch.cuda.CUDAGraph()
        empty_graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        empty_graph.capture_end()
        raise
