"""The evaluator: every model call of a search or a score goes through it."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from feint.devices import disable_tf32
from feint.errors import InputError, is_out_of_memory
from feint.execution.backends.precision import Precision
from feint.execution.backends.selection import Backend, BackendOptions, BackendSelector
from feint.execution.batching import choose_batch_size
from feint.execution.gradient_check import GradientRecovery, check_gradient
from feint.execution.model_state import preserve_model_state
from feint.execution.profile import GradientStatus, ModelProfile, ProfileDepth, run_network
from feint.execution.profile_cache import get_profile
from feint.models.classifier import Classifier, as_classifier
from feint.models.outputs import convert_to_probabilities

# Takes a batch's logits and its slice of all images. Returns a loss per image, or None for no gradient.
Loss = Callable[[Tensor, slice], Tensor | None]
# Takes the network's input, and returns a mode that changes the backward pass.
Surrogate = Callable[[Tensor], TorchFunctionMode]

RANDOM_MODEL_SAMPLE_COUNT = 20
RANDOM_MODEL_STEP_SAMPLE_COUNT = 4
CLAMP_EPSILON = 1e-7
CALIBRATION_IMAGE_COUNT = 4
DEFERRED_PASS_COUNT = 10  # backward passes that cost about as much as selecting a backend
FLOPS_PER_ACTIVATION_BYTE = 20  # fitted to the CPU times of MobileNetV2, ResNet-18 and Inception-v3

RANDOM = "The model gives different predictions for the same image, so they are treated as random draws."
RECOVERED = (
    "The model hides gradients behind rounding, detach or no_grad. The search differentiated through those."
)
INEXACT = (
    "The model's gradient is zero or disagrees with a finite difference, so the search may have been misled. "
    "A failure here is no evidence of robustness."
)


@contextmanager
def open_evaluator(
    model: nn.Module,
    sample: Tensor,
    seed: int = 0,
    *,
    training: bool = False,
    depth: ProfileDepth = ProfileDepth.STANDARD,
) -> Iterator["Evaluator"]:
    """Profile `model` and run a job on it in eval mode, then restore the model and the random state.

    Args:
        model: The model.
        sample: A few real images, for the profile.
        seed: Seeds the global generators.
        training: The model is feint's own copy, whose buffers keep their changes.
        depth: How much the profile verifies.

    Raises:
        InputError: The profile is ambiguous or unsupported.
    """
    original = as_classifier(model)
    with preserve_model_state(original, seed, training=training) as classifier:
        with disable_tf32(classifier.get_first_weight().device):
            profile = get_profile(original, classifier, sample, depth)
        if profile.depends_on_batch and not training:
            raise InputError(
                "The model's output for an image depends on the other images in its batch, as with BatchNorm "
                "that has no running statistics, so no result would hold in another batch. If it is deployed "
                "on single images, pass Classifier(net, max_batch_size=1) (--max-batch-size 1)."
            )
        yield Evaluator(classifier, profile, sample, depth is ProfileDepth.ONE_PREDICTION)


class Evaluator:
    """Batched logits from the user's own model, and input gradients from the fastest backend that agrees."""

    def __init__(
        self, classifier: Classifier, profile: ModelProfile, sample: Tensor, reuses_probe: bool = False
    ) -> None:
        self._reuses_probe = reuses_probe
        self.classifier, self.profile, self._sample = classifier, profile, sample
        self.network, self.device = classifier.build_scoring_network(), profile.probe_images.device
        self.classes = classifier.get_class_names(profile.probe_logits.shape[1])
        self.logit_scale, self.logit_tolerance = profile.logit_scale, profile.logit_tolerance
        self.batch_size = choose_batch_size(profile)
        # Model calls per image: for a verification, and in a step of a search.
        self.sample_count = RANDOM_MODEL_SAMPLE_COUNT if profile.is_random else 1
        self.step_sample_count = RANDOM_MODEL_STEP_SAMPLE_COUNT if profile.is_random else 1
        self.forward_passes = self.backward_passes = 0  # in images
        self.has_non_finite_gradient = torch.zeros((), dtype=torch.bool, device=self.device)
        self.backend = Backend(self.network)
        self._options, self._is_selected, self._is_deferred = BackendOptions(), False, False
        self._is_tf32_disabled = False

    @property
    def notes(self) -> list[str]:
        profile = self.profile
        conditions = {
            RANDOM: profile.is_random,
            RECOVERED: profile.recovers_gradients and profile.gradient_status is not GradientStatus.MISSING,
            INEXACT: profile.gradient_status in (GradientStatus.INEXACT, GradientStatus.FLAT),
        }
        return [note for note, applies in conditions.items() if applies]

    @property
    def has_exact_estimates(self) -> bool:
        """Whether the backend's logits are those of `compute_logits`, up to float32's rounding."""
        return not self.backend.half_dtype and (self.device.type != "cuda" or self._is_tf32_disabled)

    def get_metadata(self) -> dict[str, str]:
        return {"device": str(self.device), "gradient path": self.backend.description}

    def split_batches(self, count: int) -> list[slice]:
        """Split evenly: a small last batch would cost nearly as much as a full one."""
        parts = math.ceil(count / self.batch_size)
        return [slice(part * count // parts, (part + 1) * count // parts) for part in range(parts)]

    def map_batches(self, count: int, function: Callable[[slice], Tensor]) -> list[Tensor]:
        """Call `function` on consecutive slices. After an out-of-memory error, the batch size is halved."""
        parts, start = [], 0
        while start < count:
            rows = slice(start, start + (count - start) // math.ceil((count - start) / self.batch_size))
            try:
                parts.append(function(rows))
                start = rows.stop
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    if self.profile.memory_format == torch.preserve_format:
                        raise
                    # The error may be from a branch that the probe did not take.
                    self.profile = replace(self.profile, memory_format=torch.preserve_format)
                elif rows.stop - start == 1:
                    raise InputError(f"One image does not fit in the memory of {self.device}.") from error
                else:
                    self.batch_size = (rows.stop - start) // 2
        return parts

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the user's own model's logits in full precision, on the CPU, for every reported figure."""
        if self._is_probed(images):
            return self.profile.raw_probe_logits.cpu().clone()
        with torch.no_grad(), disable_tf32(self.device):
            parts = self.map_batches(
                len(images), lambda rows: self.compute_training_logits(images[rows]).cpu()
            )
        logits = torch.cat(parts) if parts else torch.empty(0, len(self.classes))
        if logits.isnan().any():
            raise InputError("The model returned NaN scores, so it has no prediction. Check its weights.")
        return logits

    def sample_logits(self, images: Tensor) -> Tensor:
        """Return `[sample_count, images, classes]` logits; `sample_count` is 1 unless the model is random."""
        return torch.stack([self.compute_logits(images) for _ in range(self.sample_count)])

    def predict_classes(self, images: Tensor) -> Tensor:
        return self.compute_logits(images).argmax(1)

    def compute_probabilities(self, images: Tensor) -> Tensor:
        """Return the user's own model's probabilities, averaged over several calls if it is random."""
        return self.to_probabilities(self.sample_logits(images)).mean(0)

    def to_probabilities(self, logits: Tensor) -> Tensor:
        return convert_to_probabilities(logits, self.profile.output_kind)

    def compute_training_logits(self, images: Tensor) -> Tensor:
        """Return the live model's logits with their graph, for training it."""
        return self._run(self.network, images)

    def estimate_logits(self, images: Tensor) -> Tensor:
        """Return the backend's logits, which steer a search and are never reported."""
        network = self.get_backend().network
        with torch.no_grad():
            return torch.cat(self.map_batches(len(images), lambda rows: self._run(network, images[rows])))

    def compute_input_gradient(
        self, images: Tensor, loss: Loss, surrogate: Surrogate | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the logits, and the gradient of each image's loss with respect to that image."""
        if self._is_deferred:
            if (pass_count := self.backward_passes) < DEFERRED_PASS_COUNT:
                with suppress(Exception):  # the gradient check below names the cause
                    logits, gradient = self._compute_gradient(self.network, images, loss, surrogate)
                    is_usable = gradient.any() and not self.has_non_finite_gradient
                    if is_usable or self.backward_passes == pass_count:
                        return logits, gradient
            self._is_deferred = False
            self.require_gradients()
        backend = self.get_backend()
        if self.profile.gradient_status is GradientStatus.UNAVAILABLE:
            return self.estimate_logits(images), torch.zeros_like(images)
        return self._compute_gradient(self.network if surrogate else backend.network, images, loss, surrogate)

    def refresh_backend(self) -> None:
        """Update the backend with weights that have been trained since it was selected."""
        if tuned := self.get_backend().tuned:
            tuned.refresh_weights()

    def require_gradients(self) -> None:
        """Check the input gradient, and recover it if it is hidden.

        Raises:
            InputError: There is none, so a gradient attack would fail whatever the model's robustness.
        """
        causes: dict[GradientStatus | None, str] = {
            GradientStatus.MISSING: "they are zero or not finite, as after NumPy code or an integer cast",
            GradientStatus.UNAVAILABLE: "autograd fails on it, as with checkpoint(use_reentrant=True)",
        }
        if cause := causes.get(self._selector.profile.gradient_status):
            raise InputError(
                f"{self.classifier.name} has no gradients with respect to its input ({cause}), which this "
                "job needs. feint.query (feint attack --sees scores) and feint.audit work without them."
            )

    def prepare_gradients(
        self, precision: Precision = Precision.FULL, smoothing: float = 0.0, *, training: bool = False
    ) -> None:
        """Select the backend now. `BackendOptions` describes the arguments."""
        self._options, self._is_selected = BackendOptions(precision, smoothing, training), False
        self.get_backend()

    def defer_gradients(self, precision: Precision) -> None:
        """As `require_gradients` and `prepare_gradients`, for a job that may end before they pay off."""
        self._options, self._is_deferred = BackendOptions(precision), True

    def get_backend(self) -> Backend:
        if not self._is_selected:
            images = self._sample[: min(self.batch_size, CALIBRATION_IMAGE_COUNT)].to(self.device)
            self.backend, self._is_selected = self._selector.select_backend(self._options, images), True
        return self.backend

    @contextmanager
    def use_backend(self, backend: Backend) -> Iterator[None]:
        previous, self.backend = self.get_backend(), backend
        try:
            yield
        finally:
            self.backend = previous

    @contextmanager
    def use_full_precision(self) -> Iterator[None]:
        """Make the estimates exact within the block."""
        self.get_backend()
        if self.has_exact_estimates:
            yield
            return
        with self.use_backend(self._full_precision_backend), disable_tf32(self.device):
            self._is_tf32_disabled = True
            try:
                yield
            finally:
                self._is_tf32_disabled = False

    def recover_from_overflow(self) -> None:
        """Continue in float32 if a gradient has overflowed in fp16. Call it in a read-back."""
        if self.backend.half_dtype == torch.float16 and self.has_non_finite_gradient:
            self.has_non_finite_gradient.zero_()
            self.prepare_gradients(Precision.FULL, self._options.smoothing)

    def time_gradient(self) -> float:
        """Return seconds per image, for progress estimates only: no result depends on timing."""
        probe = self.profile.probe_images
        images = probe[torch.arange(min(self.batch_size, 4 if probe.is_cpu else 64)) % len(probe)]
        for _ in range(2):  # the first call packs the weights
            started = time.perf_counter()
            self.compute_input_gradient(images, lambda logits, _: logits[:, 0])[1].cpu()
        return (time.perf_counter() - started) / len(images)

    def estimate_cost(self) -> float:
        """Return the FLOPs of one image's forward pass, plus the equivalent of its memory traffic."""
        with FlopCounterMode(display=False) as counter:
            self.compute_logits(self.profile.probe_images[:1])
        return (
            float(counter.get_total_flops()) + FLOPS_PER_ACTIVATION_BYTE * self.profile.total_activation_bytes
        )

    def _is_probed(self, images: Tensor) -> bool:
        """Whether the profile has these images' logits already, as for `ProfileDepth.ONE_PREDICTION`."""
        probe = self.profile.probe_images
        is_possible = self._reuses_probe and not self.profile.is_random and images.shape == probe.shape
        return is_possible and torch.equal(images.to(probe), probe)

    @functools.cached_property
    def _selector(self) -> BackendSelector:
        with disable_tf32(self.device):
            self.profile, gradient = check_gradient(self.classifier, self.profile)
        return BackendSelector(self.classifier, self.profile, gradient)

    @functools.cached_property
    def _full_precision_backend(self) -> Backend:
        return self._selector.enable_cuda_graphs(Backend(self.network))

    def _compute_gradient(
        self, network: nn.Module, images: Tensor, loss: Loss, surrogate: Surrogate | None
    ) -> tuple[Tensor, Tensor]:
        gradient = torch.zeros_like(images)
        enter_modes = functools.partial(_enter_modes, surrogate, self.profile.recovers_gradients)

        def differentiate(rows: slice) -> Tensor:
            # A model that clamps its input can return a zero gradient at exactly 0 and 1.
            batch = images[rows].detach().clamp(CLAMP_EPSILON, 1 - CLAMP_EPSILON).requires_grad_()
            logits = self._run(network, batch, enter_modes)
            if (losses := loss(logits, rows)) is not None:
                self.backward_passes += len(batch)
                if losses.requires_grad:
                    gradient[rows] = torch.autograd.grad(losses.sum(), batch, materialize_grads=True)[0]
            return logits.detach()

        logits = self.map_batches(len(images), differentiate)
        self.has_non_finite_gradient |= ~gradient.sum().isfinite()
        return torch.cat(logits), gradient.nan_to_num_(0, 0, 0)

    def _run(
        self,
        network: nn.Module,
        images: Tensor,
        enter_modes: Callable[[Tensor], AbstractContextManager[object]] = nullcontext,
    ) -> Tensor:
        self.forward_passes += len(images)
        return run_network(self.classifier, network, images, self.profile, enter_modes)


@contextmanager
def _enter_modes(surrogate: Surrogate | None, recovers_gradients: bool, inputs: Tensor) -> Iterator[None]:
    # Recovery is the inner mode, so that it does not undo the surrogate's own `detach` calls.
    with surrogate(inputs) if surrogate else nullcontext():  # noqa: SIM117
        with GradientRecovery() if recovers_gradients else nullcontext():
            yield
