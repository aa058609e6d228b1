"""`verify_examples`: the verification and report for another tool's adversarial examples."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from feint.attacks.parameterization import open_for_model
from feint.attacks.per_image.image_set import ImageSet, parse_eps, read_source_bytes
from feint.attacks.per_image.job import PerImageJob
from feint.attacks.per_image.result import AttackResult
from feint.attacks.problem import AttackProblem
from feint.attacks.quantization import is_8_bit
from feint.attacks.verification import CandidateTracker, is_within_eps
from feint.class_names import resolve_image_targets
from feint.criteria import Criterion, parse_criterion
from feint.data.dataset import Data
from feint.data.images import ImageSource, list_image_names, list_image_sources
from feint.errors import InputError, wrap_input_errors
from feint.io.lazy_array import iterate_blocks
from feint.io.pixels import RANGE_TOLERANCE, as_pixels, as_tensor, to_float, to_uint8
from feint.jobs.lifecycle import start_job
from feint.models.classifier import as_classifier
from feint.threat_models import ThreatModel, check_threat_model, get_threat_model


@torch.inference_mode(False)
def verify_examples(
    model: nn.Module,
    images: Any,
    adversarial_images: Any,
    labels: Any = None,
    *,
    eps: float | Sequence[float] | Tensor | None = None,
    norm: str | ThreatModel = "linf",
    target: Any = None,
    criterion: Criterion | None = None,
    include_training: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> AttackResult:
    """Check another tool's adversarial examples as feint checks its own.

    Args:
        model: The attacked model.
        images: The originals: tensors or a dataset at the model's input size, or files or PIL images.
        adversarial_images: One example per original, in the same form, order and size.
        labels: The true classes. By default, the model's predictions for `images`.
        eps: The perturbation budget, or one per image. None only measures the distances.
        norm: "linf", "l2" or a `ThreatModel`.
        target: A class index or name, one per image, or None for an untargeted attack.
        criterion: A `Criterion` that defines success, in place of misclassification and `target`.
        include_training: Also count the images that feint trained the model on in the rate.
        seed: The random seed, for a random model.
        progress: Whether to report progress on stderr.

    Returns:
        The result, with a report. Examples beyond `eps` or outside [0, 1] are no successes; `beyond_eps` and
        `out_of_range` mark them, and the finding counts them. The latter are stored clamped.

    Raises:
        InputError: An argument is invalid, or the examples do not match the originals.
    """
    threat_model, classifier = get_threat_model(norm, allows_l0=True), as_classifier(model)
    image_set = ImageSet(images, labels, classifier)
    count, sources = len(image_set.data), list_image_sources(adversarial_images) or []
    budget, checked_criterion = parse_eps(eps, count, threat_model), parse_criterion(criterion, target, count)
    if image_set.sources or sources:
        _check_pairing(image_set.sources, sources, adversarial_images)
        pixels, out_of_range = None, torch.zeros(count, dtype=torch.bool)
    else:
        pixels, out_of_range = _read_pixels(adversarial_images, image_set.data.pixels.shape)

    def submit_examples(problem: AttackProblem, tracker: CandidateTracker, indices: Tensor) -> None:
        for rows in problem.evaluator.split_batches(len(problem)):
            if pixels is None:
                examples: Any = [_open_example(image_set, sources, index) for index in indices[rows].tolist()]
            else:
                examples = to_float(pixels[indices[rows]]).to(problem.images.device)
            tracker.submit_examples(examples, problem.indices[rows])
            tracker.finalize_examples(problem.indices[rows])
        tracker.revoke_successes(problem.indices[out_of_range[indices]])

    with start_job(classifier, image_set.data, seed=seed, progress=progress, convert_data=False) as job:
        check_threat_model(threat_model, job.data.get_sample().to(job.evaluator.device))
        targets = resolve_image_targets(target, job.classes, count)
        quantize = pixels is None or pixels.dtype == torch.uint8
        image_job = PerImageJob(
            job, image_set, threat_model, budget, targets, checked_criterion, quantize, optimize=False
        )
        settings = image_job.get_settings() | {"verified": True, "seed": seed}
        contents = map(read_source_bytes, sources) if pixels is None else iterate_blocks(pixels)
        job.open_run(settings, None, chain([targets], image_job.iterate_hash_parts(), contents))
        excluded = None if include_training else job.find_training_images()
        result = image_job.run(submit_examples, "Verifying", settings, excluded)
    result.out_of_range = out_of_range
    result.beyond_eps = ~is_within_eps(result.distance, torch.inf if budget is None else budget)
    return job.finalize_result(result, None)


def _read_pixels(examples: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Return the examples clamped to [0, 1], as `uint8` if that is exact, and which ones were outside it."""
    with wrap_input_errors("Cannot read adversarial_images as one tensor", "Pass [N, C, H, W] pixels."):
        values = examples.pixels[:] if isinstance(examples, Data) else as_tensor(examples).cpu()
    is_outside = torch.zeros_like(values, dtype=torch.bool)
    if values.is_floating_point():
        is_outside = ~((values.float() - 0.5).abs() <= 0.5 + RANGE_TOLERANCE)
        values = values.float().nan_to_num(0).clamp_(0, 1)
        values = to_uint8(values) if is_8_bit(values) else values
    if (pixels := as_pixels(values)).shape != shape:
        raise InputError(f"adversarial_images must have shape {list(shape)}; got {list(pixels.shape)}.")
    return pixels, as_pixels(is_outside.byte()).flatten(1).amax(1).bool()


def _check_pairing(originals: list[ImageSource], examples: list[ImageSource], argument: Any) -> None:
    if len(originals) != len(examples):
        raise InputError(
            f"images has {len(originals)} files and adversarial_images has {len(examples)}. Pass one file "
            "per original, or tensors for both; load_images reads files as tensors."
        )
    if len(examples) > 1 and isinstance(argument, str | Path):  # a directory, whose order is implicit
        names = (list_image_names(sources, len(sources)) for sources in (originals, examples))
        for pair in zip(*names, strict=True):
            if Path(pair[0]).stem != Path(pair[1]).stem:
                raise InputError(
                    f"adversarial_images has {pair[1]} where images has {pair[0]}. "
                    "Pass lists of files in matching order."
                )


def _open_example(image_set: ImageSet, sources: list[ImageSource], index: int) -> Image.Image:
    example = open_for_model(image_set.preprocessing, sources[index])
    channel_count, height, width = image_set.layouts[index].shape
    if (len(example.mode), example.height, example.width) != (channel_count, height, width):
        raise InputError(
            f"Example {index} is {example.width}×{example.height} with {len(example.mode)} channels, "
            f"but its original is {width}×{height} with {channel_count}. For examples at the model's input "
            "size, pass tensors from load_images."
        )
    return example
