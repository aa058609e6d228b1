"""Reduced precision for searches. What a job reports always comes from the model's own precision."""

from contextlib import nullcontext
from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from feint.models.outputs import flatten_scores, select_scores
from feint.threat_models import broadcast_rows

# Of an image's largest cotangent in fp16. Gradients then neither underflow in a deep network's first layers,
# nor overflow unless a layer amplifies them a thousand times.
LOSS_SCALE = 64.0


class Precision(IntEnum):
    """The coarsest arithmetic that does not weaken a search; `python -m benchmarks precision` measures it."""

    FULL = 0  # float32, which on CUDA is TF32 where torch's settings allow it
    FINE = 1  # on CUDA fp16, which has the mantissa of TF32; on a CPU, a transformer's backward pass in int8
    COARSE = 2  # bf16 as well, which rounds a pixel by up to half an 8-bit level


def list_half_dtypes(device: torch.device, precision: Precision, training: bool) -> list[torch.dtype]:
    """Return the dtypes that `precision` allows and that `device` is fast at, the most exact first."""
    dtypes = []
    if device.type == "cuda":
        has_fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if precision >= Precision.FINE and not training:  # changing weights could overflow unnoticed
            dtypes.append(torch.float16)
    else:
        has_fast_bf16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return [*dtypes, torch.bfloat16] if precision >= Precision.COARSE and has_fast_bf16 else dtypes


class HalfPrecisionNetwork(nn.Module):
    """Runs `net` under autocast, and returns float32 scores."""

    def __init__(self, net: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.net, self.dtype = net, dtype

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.clone(memory_format=torch.channels_last)
        is_scaled, factors = self.dtype == torch.float16 and inputs.requires_grad, list[Tensor]()

        def scale_cotangent(cotangent: Tensor) -> Tensor:
            # Per image, because the gradient of a confident image's loss can be far below fp16's range.
            factors[:] = [(cotangent.abs().amax(1) / LOSS_SCALE).clamp_min(1e-37)]
            return cotangent / factors[0][:, None]

        if is_scaled:
            inputs.register_hook(lambda gradient: gradient * broadcast_rows(factors[0], gradient))
        # On a CPU, the fused attention's backward pass is up to ten times slower in bf16.
        attention = sdpa_kernel(SDPBackend.MATH) if inputs.is_cpu else nullcontext()
        # A graph must not refer to autocast's cached weights, which are freed when the context exits.
        with torch.autocast(inputs.device.type, self.dtype, cache_enabled=False), attention:
            scores = flatten_scores(select_scores(self.net(inputs)), len(inputs)).float()
        if is_scaled:
            scores.register_hook(scale_cotangent)
        return scores
