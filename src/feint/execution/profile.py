"""The model profile: what was verified about a model before a job relies on it."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor, nn

from feint.errors import InputError, wrap_input_errors
from feint.execution.output_inference import (
    AFFINE_OPERATIONS,
    PROBABILITY_TOLERANCE,
    check_task_supported,
    check_tuple_output,
    infer_output_kind,
)
from feint.execution.tracing import ForwardTrace
from feint.models.classifier import Classifier
from feint.models.outputs import (
    OutputKind,
    compute_logits,
    convert_scores,
    flatten_scores,
    select_scores,
    zero_masked_logits,
)
from feint.models.preprocessing import is_photo_sized
from feint.rng import create_generator, seed_generators, watch_generators

PROBE_PIXEL_COUNT = 8 * 32 * 32
# Repeated calls reveal generators that cannot be watched. Jobs that claim robustness make more of them.
REPEAT_COUNT, THOROUGH_REPEAT_COUNT, THOROUGH_PHOTO_REPEAT_COUNT = 2, 128, 8
REPEAT_TOLERANCE, CUDA_REPEAT_TOLERANCE = 1e-7, 1e-5
LAYOUT_TOLERANCE = 4e-6
BATCH_TOLERANCE = 2e-4
# The largest activation and all activations of a model that cannot be traced, as multiples of its input.
UNTRACED_ACTIVATION_RATIOS = 16, 256


class ProfileDepth(Enum):
    ONE_PREDICTION = auto()  # the job's only image is the probe, and no batch is tried without need
    STANDARD = auto()
    THOROUGH = auto()  # looks harder for randomness, for a job that claims robustness


class GradientStatus(Enum):
    EXACT = auto()  # autograd, after any recovery, agrees with a finite difference
    INEXACT = auto()
    FLAT = auto()  # zero, and so is the finite difference
    MISSING = auto()  # zero or not finite, although the outputs change
    UNAVAILABLE = auto()  # autograd raises an error


@dataclass(frozen=True)
class ModelProfile:
    """What was verified about a model on a few probe images.

    Attributes:
        output_kind: What the outputs are.
        has_exact_logits: Whether the logits are the model's own, and not logarithms of probabilities.
        is_random: Whether the model draws random numbers, or gives different outputs for one input.
        depends_on_batch: Whether an image's output depends on the other images of its batch.
        max_batch_size: The most images per call, if the model has such a limit.
        memory_format: The fastest input layout that leaves the outputs unchanged.
        relative_tolerance: The rounding error of a logit, as a fraction of the largest logit.
        max_activation_bytes: The size of the largest activation, per image.
        total_activation_bytes: The size of all activations, per image.
        probe_images: The images on which this was verified.
        raw_probe_logits: Their logits.
        gradient_status: None until a job asks for gradients.
        recovers_gradients: Whether gradients are taken through `no_grad`, `detach` and rounding.
    """

    output_kind: OutputKind
    has_exact_logits: bool
    is_random: bool
    depends_on_batch: bool
    max_batch_size: int | None
    memory_format: torch.memory_format
    relative_tolerance: float
    max_activation_bytes: int
    total_activation_bytes: int
    probe_images: Tensor
    raw_probe_logits: Tensor
    gradient_status: GradientStatus | None = None
    recovers_gradients: bool = False

    @functools.cached_property
    def probe_logits(self) -> Tensor:
        """With zeros for masked classes."""
        return zero_masked_logits(self.raw_probe_logits)

    @property
    def logit_scale(self) -> float:
        """The unit by which losses divide logits. It is about 1 for a calibrated model."""
        logits = self.probe_logits
        mean_lead = float((logits.amax(1) - logits.mean(1)).mean())
        return mean_lead / (2 * math.log(max(10, logits.shape[1]))) or 1.0

    @property
    def logit_tolerance(self) -> float:
        """A margin that rounding cannot reverse, for example in another batch."""
        return self.relative_tolerance * float(self.probe_logits.abs().max())


@torch.no_grad()
def build_profile(
    classifier: Classifier, sample: Tensor, depth: ProfileDepth = ProfileDepth.STANDARD
) -> ModelProfile:
    """Profile `classifier`, which must be in eval mode, on the first images of `sample`, without gradients.

    Raises:
        InputError: The model fails on the images, or its outputs are ambiguous or unsupported.
    """
    probe, thorough = _Probe(classifier, sample, depth), depth is ProfileDepth.THOROUGH
    try:
        profile = probe.build_profile(classifier.max_batch_size)
    except _BatchSizeError:
        profile = probe.build_profile(max_batch_size=1)
    if is_photo_sized(sample.shape):
        repeat_count = THOROUGH_PHOTO_REPEAT_COUNT if thorough else 0
    else:
        repeat_count = THOROUGH_REPEAT_COUNT if thorough else REPEAT_COUNT
    if profile.depends_on_batch:
        repeat_count = max(repeat_count, 4)
    if repeat_count and not profile.is_random and not probe.is_repeatable(profile, repeat_count):
        profile = replace(profile, is_random=True, depends_on_batch=probe.uses_batch_statistics)
    return profile


@torch.no_grad()
def update_probe(
    classifier: Classifier, profile: ModelProfile, sample: Tensor, depth: ProfileDepth
) -> ModelProfile | None:
    """Return a deterministic model's `profile` for new images, or None if their logits contradict it."""
    images = _Probe(classifier, sample, depth).images
    watch, profile = (
        watch_generators(classifier.list_modules(), images.device),
        replace(profile, probe_images=images),
    )
    with suppress(Exception):  # `build_profile` names the cause
        logits = _run_probe(classifier, classifier.build_scoring_network(), images, profile)
        could_be_probabilities = logits.min() >= 0 and logits.max() <= 1 + PROBABILITY_TOLERANCE
        is_same_width = logits.shape[1] == profile.raw_probe_logits.shape[1]
        if is_same_width and not (could_be_probabilities or logits.isnan().any() or watch.were_used):
            return replace(profile, raw_probe_logits=logits)
    return None


def run_network(
    classifier: Classifier,
    network: nn.Module,
    images: Tensor,
    profile: ModelProfile,
    enter_modes: Callable[[Tensor], AbstractContextManager[object]] = nullcontext,
) -> Tensor:
    """Return the logits of `network`, which is the classifier's own or a backend's equivalent."""
    parts = []
    for batch in images.split(profile.max_batch_size) if profile.max_batch_size else [images]:
        inputs = classifier.normalize(batch)
        if inputs is batch or profile.memory_format != torch.preserve_format:
            inputs = inputs.clone(memory_format=profile.memory_format)  # a model may modify its input
        with enter_modes(inputs):
            parts.append(compute_logits(network, inputs, profile.output_kind))
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(profile.probe_images.device)


def _run_probe(classifier: Classifier, network: nn.Module, images: Tensor, profile: ModelProfile) -> Tensor:
    """Run in the layout of the first pass, so that a new and a reused profile have bitwise equal logits."""
    return run_network(classifier, network, images, replace(profile, memory_format=torch.preserve_format))


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


def wrap_shape_errors(images: Tensor) -> AbstractContextManager[None]:
    """For the first call of a model, which most often fails on the size of the images."""
    shape = "×".join(map(str, images.shape[1:]))
    advice = "Check their size and channels. If it takes one image per batch, pass max_batch_size=1."
    return wrap_input_errors(f"The model cannot take {shape} images", advice)


class _BatchSizeError(Exception):
    """A call with several images failed, which may be because the model takes only one."""


class _Probe:
    def __init__(self, classifier: Classifier, sample: Tensor, depth: ProfileDepth) -> None:
        check_task_supported(classifier)
        classifier.check_normalization()
        self.classifier, self.network = classifier, classifier.build_scoring_network()
        self.uses_batch_statistics, self.is_prediction = False, depth is ProfileDepth.ONE_PREDICTION
        sample = sample[: max(1, PROBE_PIXEL_COUNT // sample.shape[2:].numel())]
        sample = sample.to(classifier.get_first_weight().device)
        # Flat regions tie in pooling, where two correct gradients can differ. Noise breaks the ties.
        self.images = sample if self.is_prediction else 0.95 * sample + 0.05 * _sample_noise(sample)

    @functools.cached_property
    def second_batch(self) -> Tensor:
        """The first image again, at another index of a batch with another size and other statistics."""
        images = self.images
        return torch.cat([_sample_noise(images)[: 2 if len(images) == 2 else 1].round(), images[:1]])

    def build_profile(self, max_batch_size: int | None) -> ModelProfile:
        classifier, images = self.classifier, self.images
        watch = watch_generators(classifier.list_modules(), images.device)
        first_batch, *other_batches = images.split(max_batch_size or len(images))
        inputs = classifier.normalize(first_batch).clone()
        with self._wrap_errors(first_batch):
            with ForwardTrace(inputs) as trace:
                output = self.network(inputs)
            raw_scores = select_scores(output)
            scores = flatten_scores(raw_scores, len(inputs))
        self.uses_batch_statistics = trace.uses_batch_statistics
        check_tuple_output(classifier, output, len(inputs), trace)
        origin = trace.get_origin(raw_scores)
        if self.is_prediction and origin in AFFINE_OPERATIONS and not trace.uses_batch_statistics:
            memory_format, second_scores = torch.preserve_format, scores  # these are logits
        else:
            memory_format, second_scores = self._run_second_batch(scores[:1], max_batch_size)
        is_random = watch.were_used or trace.uses_generator
        output_kind = self._infer_output_kind(torch.cat([scores, second_scores]), origin, max_batch_size)
        activation_input = trace.find_input(raw_scores)
        logits = convert_scores(scores, len(scores), output_kind, activation_input).to(images.device)
        dtypes = [dtype for dtype in (*trace.dtypes, scores.dtype) if dtype.is_floating_point]
        rounding_error = 4 * max(torch.finfo(dtype).eps for dtype in dtypes)
        batch_error = 0.0 if is_random else _compare_scores(second_scores[-1:], scores[:1])
        depends_on_batch = batch_error > max(BATCH_TOLERANCE, 4 * rounding_error)
        sizes = [first_batch.nbytes, *trace.activation_bytes]
        max_bytes, total_bytes = max(sizes), sum(sizes)
        if origin is None:
            max_bytes, total_bytes = (ratio * first_batch.nbytes for ratio in UNTRACED_ACTIVATION_RATIOS)
        profile = ModelProfile(
            output_kind=output_kind,
            has_exact_logits=output_kind is OutputKind.LOGITS or activation_input is not None,
            is_random=is_random,
            depends_on_batch=depends_on_batch or (trace.uses_batch_statistics and max_batch_size != 1),
            max_batch_size=max_batch_size,
            memory_format=memory_format,
            relative_tolerance=max(
                classifier.get_rounding_error(), rounding_error, 0.0 if depends_on_batch else 2 * batch_error
            ),
            max_activation_bytes=max_bytes // len(inputs),
            total_activation_bytes=total_bytes // len(inputs),
            probe_images=images,
            raw_probe_logits=logits,
        )
        # Randomness and saturated probabilities hide a dependence from the comparison of scores above.
        if (is_random or output_kind is not OutputKind.LOGITS) and not profile.depends_on_batch:
            tolerance = max(BATCH_TOLERANCE, 4 * rounding_error)
            profile = replace(profile, depends_on_batch=self._logits_depend_on_batch(profile, tolerance))
        other_logits = (_run_probe(classifier, self.network, batch, profile) for batch in other_batches)
        return replace(profile, raw_probe_logits=torch.cat([logits, *other_logits]))

    def is_repeatable(self, profile: ModelProfile, repeat_count: int) -> bool:
        def run_once() -> Tensor:
            return run_network(self.classifier, self.network, self.images[:2], profile)

        expected = run_once()
        tolerance = REPEAT_TOLERANCE if expected.is_cpu else CUDA_REPEAT_TOLERANCE
        return all(_compare_scores(run_once(), expected) <= tolerance for _ in range(repeat_count))

    def _logits_depend_on_batch(self, profile: ModelProfile, tolerance: float) -> bool:
        """Compare the first image's logits beside two different images, under the same random draws."""

        def run_beside(neighbor: Tensor) -> Tensor:
            with seed_generators(0, self.images.device, self.classifier.list_modules()):
                batch = torch.cat([self.images[:1], neighbor])
                return run_network(self.classifier, self.network, batch, profile)[:1]

        expected = run_beside(self.images[:1])
        if _compare_scores(run_beside(self.second_batch[:1]), expected) <= tolerance:
            return False
        # A generator that cannot be seeded changes the logits too.
        return all(_compare_scores(run_beside(self.images[:1]), expected) <= tolerance for _ in range(4))

    def _run_second_batch(
        self, expected: Tensor, max_batch_size: int | None
    ) -> tuple[torch.memory_format, Tensor]:
        """On a CPU, convolutions and pooling run up to twice as fast on channels-last inputs."""
        if expected.is_cpu and self.classifier.get_first_weight().dtype == torch.float32:
            with suppress(Exception):  # as when the model flattens with `.view`
                scores = self._compute_scores(self.second_batch, max_batch_size, torch.channels_last)
                if _compare_scores(scores[-1:], expected) <= LAYOUT_TOLERANCE:
                    return torch.channels_last, scores
        return torch.preserve_format, self._compute_scores(self.second_batch, max_batch_size)

    def _infer_output_kind(
        self, scores: Tensor, origin: str | None, max_batch_size: int | None
    ) -> OutputKind:
        """Extreme images cost more passes, so they are only tried where the probe images are inconclusive."""
        with suppress(InputError):
            if (kind := infer_output_kind(self.classifier, scores, origin)) is not OutputKind.SIGMOIDS:
                return kind
        image = self.images[:1]
        noise = torch.rand(5, *image.shape[1:], generator=create_generator(1)).to(image).round()
        extremes = torch.cat([torch.zeros_like(image), torch.ones_like(image), 1 - image, noise])
        scores = torch.cat([scores, self._compute_scores(extremes, max_batch_size)])
        return infer_output_kind(self.classifier, scores, origin)

    def _compute_scores(
        self,
        images: Tensor,
        max_batch_size: int | None,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> Tensor:
        parts = []
        for batch in images.split(max_batch_size or len(images)):
            inputs = self.classifier.normalize(batch).clone(memory_format=memory_format)
            with self._wrap_errors(batch):
                parts.append(flatten_scores(select_scores(self.network(inputs)), len(batch)))
        return torch.cat(parts)

    @contextmanager
    def _wrap_errors(self, batch: Tensor) -> Iterator[None]:
        try:
            with wrap_shape_errors(batch):
                yield
        except Exception as error:
            if len(batch) == 1:
                raise
            raise _BatchSizeError from error


def _sample_noise(images: Tensor) -> Tensor:
    return torch.rand(images.shape, generator=create_generator(0)).to(images)


def _compare_scores(actual: Tensor, expected: Tensor) -> float:
    if torch.equal(actual, expected):  # the usual case, which costs less than a small model's pass
        return 0.0
    return compute_relative_error(zero_masked_logits(actual.float()), zero_masked_logits(expected.float()))
