"""Collectives for the processes that `torchrun` started. A single process has a world size of 1."""

import atexit
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from threading import Thread
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from feint.errors import InputError

Value = TypeVar("Value")

# One process may finish hours before another. A dead process is detected at once, regardless of this.
COLLECTIVE_TIMEOUT = timedelta(days=14)

_alone = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Under `torchrun`, run the enclosed jobs in this process only, as when each has its own images."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def get_rank() -> int:
    """Return the rank without initializing the process group."""
    if _alone.get() or not dist.is_available():
        return 0
    return dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"]) if _is_launched() else 0


def get_distributed_context() -> "DistributedContext":
    """Initialize the process group if necessary. This is a collective call."""
    if _alone.get() or not dist.is_available() or not (dist.is_initialized() or _is_launched()):
        return DistributedContext()
    if not dist.is_initialized():
        dist.init_process_group()
        atexit.register(_destroy_process_groups)
    return _create_context(dist.group.WORLD) if dist.get_world_size() > 1 else DistributedContext()


@dataclass(frozen=True)
class DistributedContext:
    """A process's rank and its collectives. Every process must make the same calls in the same order."""

    rank: int = 0
    world_size: int = 1
    _gloo_group: Any = None  # the default group may support only GPUs

    @property
    def is_main_process(self) -> bool:
        """Only the main process reads checkpoints and writes files."""
        return self.rank == 0

    def select_local(self, items: Any) -> Any:
        return items[self.rank :: self.world_size]

    def get_group(self, tensor: Tensor) -> Any:
        """Return the process group for `tensor`. NCCL rejects two ranks on one GPU; gloo accepts them."""
        use_gloo = tensor.is_cpu or (tensor.is_cuda and _is_any_gpu_shared(self, tensor.device))
        return self._gloo_group if use_gloo else dist.group.WORLD

    def all_reduce_sum(self, *tensors: Tensor) -> None:
        """Sum each tensor over the processes, in place."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.all_reduce(tensor, group=self.get_group(tensor))

    def all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._gloo_group)
        return values

    def run_and_broadcast(self, function: Callable[[], Value]) -> Value:
        """Call `function` on the main process, and return its value or raise its `InputError` on all."""
        if self.world_size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.is_main_process:
            try:
                outcome = [function()]
            except InputError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, group=self._gloo_group)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        value: Value = outcome[0]
        return value

    def check_same_run(self, run_hash: str) -> None:
        if len(set(self.all_gather(run_hash))) > 1:
            raise InputError(
                "The processes were given different models, data or settings. Pass the same to each, and "
                "feint divides the work; or run them independently, inside `with feint.alone():`."
            )

    def dispatch_tasks(
        self, count: int, run_task: Callable[[int], Value], on_output: Callable[[Value], None]
    ) -> None:
        """Run each task index below `count` on the next idle process; call `on_output` on the main one."""
        if not self.is_main_process:
            task = [self.rank]
            while task[0] < count:
                dist.send_object_list([run_task(task[0])], 0, group=self._gloo_group)
                dist.recv_object_list(task, 0, group=self._gloo_group)
            return

        pending, errors = itertools.count(self.world_size), list[Exception]()

        def serve_worker(rank: int) -> None:
            index, output = rank, list[Any]([None])
            try:
                while index < count:
                    dist.recv_object_list(output, rank, group=self._gloo_group)
                    dist.send_object_list([index := next(pending)], rank, group=self._gloo_group)
                    on_output(output[0])
            except Exception as error:
                errors.append(error)

        # Threads, so that no worker waits for the main process's own task. Daemons, so that a failing main
        # process can exit, which stops the workers.
        threads = [
            Thread(target=serve_worker, args=[rank], daemon=True) for rank in range(1, self.world_size)
        ]
        for thread in threads:
            thread.start()
        index = 0
        while index < count and not errors:
            on_output(run_task(index))
            index = next(pending)
        for thread in () if errors else threads:
            thread.join()
        if errors:
            raise errors[0]


def _is_launched() -> bool:
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ and int(os.getenv("WORLD_SIZE", "1")) > 1


@functools.cache
def _create_context(world: object) -> DistributedContext:
    return DistributedContext(
        dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    )


@functools.cache
def _is_any_gpu_shared(distributed: DistributedContext, device: torch.device) -> bool:
    """A collective on the first call. UUIDs identify GPUs across machines and `CUDA_VISIBLE_DEVICES`."""
    uuids = distributed.all_gather(str(torch.cuda.get_device_properties(device).uuid))
    return len(set(uuids)) < distributed.world_size


def _destroy_process_groups() -> None:
    _is_any_gpu_shared.cache_clear()
    _create_context.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
