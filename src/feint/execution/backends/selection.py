"""Selection of the fastest backend whose logits and gradients agree with the model's own."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from feint.devices import disable_tf32
from feint.errors import format_error
from feint.execution.backends.cuda import recording
from feint.execution.backends.cuda.passes import CudaGraphModule
from feint.execution.backends.precision import HalfPrecisionNetwork, Precision, list_half_dtypes
from feint.execution.backends.tuned import TunedNetwork
from feint.execution.gradient_check import compute_probe_gradient
from feint.execution.profile import GradientStatus, ModelProfile, compute_relative_error, run_network
from feint.execution.smooth_relu import SmoothedNetwork
from feint.models.classifier import Classifier
from feint.models.outputs import OutputKind, zero_masked_logits

MAX_REASON_LENGTH = 100


class Tolerance(NamedTuple):
    """The relative L2 errors above which a backend is wrong. Rounding alone flips ReLUs and pooling ties."""

    logits: float
    gradient: float


FLOAT32_TOLERANCE, INT8_TOLERANCE = Tolerance(1e-4, 0.05), Tolerance(1e-4, 0.2)
HALF_TOLERANCES = {torch.float16: Tolerance(0.02, 0.4), torch.bfloat16: Tolerance(0.2, 0.8)}
DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class BackendOptions:
    """What a job allows.

    Attributes:
        precision: The coarsest arithmetic.
        smoothing: For searches that average over images or transformations: `SmoothedNetwork`'s width.
        training: The weights will change.
    """

    precision: Precision = Precision.FULL
    smoothing: float = 0.0
    training: bool = False


@dataclass(frozen=True)
class Backend:
    """An equivalent of the model's network.

    Attributes:
        network: Runs it.
        name: Describes it, for a result's settings.
        tuned: The `TunedNetwork` within `network`, if there is one.
        half_dtype: The dtype of the activations, if it is not the model's own.
        step_recorder: Records whole steps of a search on `eager_network`, if CUDA graphs are possible.
    """

    network: nn.Module
    name: str = "plain"
    tuned: TunedNetwork | None = None
    half_dtype: torch.dtype | None = None
    step_recorder: recording.GraphRecorder | None = None

    @property
    def eager_network(self) -> nn.Module:
        return self.network.net if isinstance(self.network, CudaGraphModule) else self.network

    @property
    def description(self) -> str:
        """A capture can fail at any step, so this is final only after the job."""
        if not (self.step_recorder and isinstance(self.network, CudaGraphModule)):
            return self.name
        recorders = {"whole steps": self.step_recorder, "the model": self.network.recorder}
        parts = [f"with CUDA graphs of {scope}" for scope, one in recorders.items() if one.graph_count]
        failures = ((scope, one.failure) for scope, one in recorders.items() if one.failure)
        parts += [f"no CUDA graph of {scope} ({failure[:MAX_REASON_LENGTH]})" for scope, failure in failures]
        return ", ".join([self.name, *parts])


@dataclass(frozen=True)
class BackendSelector:
    """Compares candidates with the model on the probe images, where its gradient is `expected_gradient`."""

    classifier: Classifier
    profile: ModelProfile
    expected_gradient: Tensor

    def select_backend(self, options: BackendOptions, calibration_images: Tensor) -> Backend:
        backend = Backend(self.classifier.build_scoring_network())
        if not self._is_traceable:
            return self.enable_cuda_graphs(backend)
        if self.classifier.get_first_weight().dtype == torch.float32 and self.expected_gradient.any():
            device = self.profile.probe_images.device
            dtypes = (
                list_half_dtypes(device, options.precision, options.training) if self._is_wrappable else []
            )
            allows_int8 = options.precision >= Precision.FINE and not options.training and not dtypes
            with disable_tf32(device):
                backend = self._tune_network(backend, allows_int8)
            backend = self._enable_half_precision(backend, dtypes)
        if options.smoothing:
            backend = self._smooth_relus(backend, calibration_images, options.smoothing)
        # Training replaces the fused weights, which a graph refers to.
        return backend if options.training else self.enable_cuda_graphs(backend)

    def enable_cuda_graphs(self, backend: Backend) -> Backend:
        inputs = self.classifier.normalize(self.profile.probe_images)
        if not recording.is_supported(inputs.device):
            return backend
        if not self._is_wrappable:
            reason = "it is random, hides its gradients, returns probabilities or has a max_batch_size"
            return replace(backend, name=f"{backend.name}, no CUDA graph of the model ({reason})")
        activation_bytes = self.profile.total_activation_bytes
        network = CudaGraphModule(backend.network, inputs, activation_bytes)
        return replace(backend, network=network, step_recorder=recording.GraphRecorder(inputs.device))

    @property
    def _is_traceable(self) -> bool:
        """A capture would freeze a random draw, and would drop the recovery of gradients."""
        profile = self.profile
        has_gradient = profile.gradient_status in (GradientStatus.EXACT, GradientStatus.INEXACT)
        return has_gradient and not profile.is_random and not profile.recovers_gradients

    @property
    def _is_wrappable(self) -> bool:
        """The wrappers pass logits, in batches of any size."""
        profile = self.profile
        return profile.output_kind is OutputKind.LOGITS and not profile.max_batch_size and self._is_traceable

    def _tune_network(self, plain: Backend, allows_int8: bool) -> Backend:
        try:
            inputs = self.classifier.normalize(self.profile.probe_images)
            tuned = TunedNetwork(plain.network, inputs, self.profile.max_batch_size)
            if allows_int8 and tuned.set_int8(True):
                if self._is_equivalent(tuned.graph_module, INT8_TOLERANCE):
                    return Backend(tuned, "tuned, with int8 gradients", tuned)
                tuned.set_int8(False)
            if self._is_equivalent(tuned.graph_module, FLOAT32_TOLERANCE):
                return Backend(tuned, "tuned", tuned)
            reason = "its graph gave other outputs or gradients"
        except Exception as error:  # a capture runs the user's code, which may fail in any way
            reason = format_error(error)[:MAX_REASON_LENGTH]
        return replace(plain, name=f"plain ({reason})")

    def _enable_half_precision(self, backend: Backend, dtypes: list[torch.dtype]) -> Backend:
        for dtype in dtypes:
            network = HalfPrecisionNetwork(backend.network, dtype)
            with suppress(Exception):  # as for an operator without a kernel for this dtype
                if backend.tuned:
                    backend.tuned.set_dtype(dtype)
                if self._is_equivalent(network, HALF_TOLERANCES[dtype]):
                    name = f"{backend.name}, in {DTYPE_NAMES[dtype]}"
                    return replace(backend, network=network, name=name, half_dtype=dtype)
        if dtypes and backend.tuned:
            backend.tuned.set_dtype(torch.float32)
        return backend

    def _smooth_relus(self, backend: Backend, images: Tensor, width: float) -> Backend:
        """A network without ReLUs, or one that fails, is unchanged."""
        network = SmoothedNetwork(backend.network, width)
        with suppress(Exception):  # the user's code runs under a mode, and may fail in any way
            gradient = self._compute_probe_outputs(network, images)[1]
            if network.slopes and gradient.isfinite().all():
                name = f"{backend.name}, with smoothed ReLU derivatives"
                return replace(backend, network=network, name=name)
        return backend

    def _is_equivalent(self, network: nn.Module, tolerance: Tolerance) -> bool:
        logits, gradient = self._compute_probe_outputs(network, self.profile.probe_images)
        return (
            compute_relative_error(zero_masked_logits(logits), self.profile.probe_logits) <= tolerance.logits
            and compute_relative_error(gradient, self.expected_gradient) <= tolerance.gradient
        )

    def _compute_probe_outputs(self, network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        images = images.clone().requires_grad_()
        logits = run_network(self.classifier, network, images, self.profile)
        gradient = compute_probe_gradient(logits, images)
        return logits.detach(), torch.full_like(images, torch.nan) if gradient is None else gradient
