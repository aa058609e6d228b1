"""The number of images in one call of a model."""

import torch

from feint.execution.backends.cpu.heap import MAX_REUSED_BYTES
from feint.execution.profile import ModelProfile

MAX_CPU_BATCH_BYTES = MAX_REUSED_BYTES * 3 // 4  # for the largest activation
MAX_CPU_BATCH_SIZE = 128
MAX_ACCELERATOR_BATCH_BYTES = 2 << 30  # for all activations, on a device that does not report its memory
MAX_ACCELERATOR_BATCH_SIZE = 4096
FREE_MEMORY_FRACTION = 1 / 2  # the rest is for the search's own tensors, graphs and cuDNN's workspaces


def choose_batch_size(profile: ModelProfile) -> int:
    device = profile.probe_images.device
    if device.type == "cpu":
        batch_size = min(MAX_CPU_BATCH_BYTES // profile.max_activation_bytes, MAX_CPU_BATCH_SIZE)
        return max(batch_size, torch.get_num_threads() // 2, 1)
    budget = (
        FREE_MEMORY_FRACTION * get_free_bytes(device)
        if device.type == "cuda"
        else MAX_ACCELERATOR_BATCH_BYTES
    )
    batch_size = min(max(1, int(budget / profile.total_activation_bytes)), MAX_ACCELERATOR_BATCH_SIZE)
    # A power of two, so that small changes in free memory change neither the shards nor their random draws.
    return 1 << (batch_size.bit_length() - 1)


def get_free_bytes(device: torch.device) -> int:
    """Return the memory that no process uses, plus what torch has cached."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes
