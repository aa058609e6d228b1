"""Device selection, and operations that differ between devices."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without synchronizing: a blocking copy to a CUDA device waits for its queued kernels."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def call_with_mps_fallback(function: Callable[..., Tensor], *tensors: Tensor, **options: Any) -> Tensor:
    """Return `function(*tensors, **options)`, computed on the CPU if the first tensor is on MPS.

    MPS has no backward kernel for `grid_sample` before torch 2.13, or for antialiased `interpolate` before
    2.14. The copies are differentiable.
    """
    if not tensors[0].is_mps:
        return function(*tensors, **options)
    return function(*(tensor.cpu() for tensor in tensors), **options).to(tensors[0].device)


def get_accelerator() -> torch.device | None:
    """Return this process's accelerator. Under `torchrun`, local ranks take the devices round-robin."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or "LOCAL_RANK" not in os.environ:
        return accelerator
    if accelerator.type == "mps" and int(os.getenv("WORLD_SIZE", "1")) > 1:
        return None  # no collective backend takes MPS tensors
    return torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


@functools.cache  # never evicted, since a CUDA graph may refer to the tensor
def get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return `values` as a float32 tensor that must not be modified. Only the first call copies them."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32).to(device)


@contextmanager
def disable_tf32(device: torch.device) -> Iterator[None]:
    """Compute in true float32 on CUDA, so that a verified result also holds on a CPU."""
    cudnn: Any = torch.backends.cudnn
    settings = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul] if device.type == "cuda" else []
    changed = [setting for setting in settings if setting.fp32_precision == "tf32"]
    for setting in changed:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting in changed:
            setting.fp32_precision = "tf32"
