"""Isolation of a job from the caller's model, random state and backend flags."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from feint.execution.backends.cpu.heap import retain_freed_memory
from feint.models.classifier import Classifier
from feint.models.copying import copy_module
from feint.rng import seed_generators


@contextmanager
def preserve_model_state(
    classifier: Classifier, seed: int, *, training: bool = False
) -> Iterator[Classifier]:
    """Yield `classifier` in eval mode, or a copy on the job's device, and restore its modes and buffers."""
    device = classifier.get_job_device()
    modules = classifier.list_modules()
    modes = [(module, module.training) for module in modules]
    device_context = torch.accelerator.device_index(device.index) if device.type == "cuda" else nullcontext()
    with (
        device_context,
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        seed_generators(seed, device, modules),
        retain_freed_memory(),
    ):
        buffers = [
            (module, name, buffer, buffer.clone())
            for module in ([] if training else modules)
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        try:
            if any(mode for _, mode in modes):
                classifier.eval()
            is_on_device = torch.empty(0, device=device).device == classifier.get_first_weight().device
            for name, buffer in classifier.named_buffers(recurse=False):  # a graph cannot copy from the host
                setattr(classifier, name, buffer.to(classifier.get_first_weight().device))
            yield classifier if is_on_device else copy_module(classifier).to(device)
        finally:
            for module, mode in modes:
                if module.training != mode:
                    module.training = mode
            for module, name, buffer, value in buffers:  # some layers update buffers even in eval mode
                module._buffers[name] = buffer
                if not torch.equal(buffer, value):
                    buffer.data.copy_(value)
