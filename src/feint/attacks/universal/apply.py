"""`apply`: put a universal perturbation or a patch on image files."""

from functools import partial
from itertools import chain
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from feint.attacks.parameterization import FileParameterization
from feint.attacks.per_image.image_set import ImageSet
from feint.attacks.per_image.job import PerImageJob
from feint.attacks.per_image.result import AttackResult, check_output_directory
from feint.attacks.problem import AttackProblem
from feint.attacks.quantization import check_quantizable
from feint.attacks.universal.external import import_perturbation
from feint.attacks.universal.file_resize import perturb_file
from feint.attacks.universal.result import PatchResult, UniversalResult
from feint.attacks.verification import CandidateTracker
from feint.class_names import UNTARGETED, find_class_index
from feint.errors import InputError
from feint.io.directories import PathLike
from feint.jobs.lifecycle import start_job
from feint.models.classifier import as_classifier
from feint.rng import create_generator
from feint.threat_models import ThreatModel, check_threat_model, get_threat_model


@torch.inference_mode(False)
def apply(
    noise: Any,
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    target: Any = None,
    eps: float | None = None,
    norm: str | ThreatModel | None = None,
    out: PathLike | None = None,
    include_training: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> AttackResult:
    """Put a universal perturbation or a patch on image files at their own size, and verify each example.

    A file gets the perturbation that best reproduces `noise` after the model's resize and crop. An L∞ budget
    holds for the files. Any other holds at the model's input size, where it was optimized.

    Args:
        noise: The result of `universal` or `patch`, possibly from `load`. Or another tool's perturbation:
            an array, or a `.npy` or `.safetensors` file, at the model's input size, with RGB channels first
            or last, for pixels in [0, 1].
        model: The model.
        images: Files, directories or PIL images. For tensors, use `noise.apply`.
        labels: The true classes. By default, the model's predictions.
        target: The class whose perturbation to use, if there are several. For an array, the class that
            counts as a success; by default, any misclassification does.
        eps: The budget of an array, by default its norm. With it, the array may be in 0–255 units.
        norm: The norm of an array, by default L∞. Or the user-defined `ThreatModel` of a loaded result, which
            stores only its name.
        out: The directory that the examples are written to. Repeating the call resumes it.
        include_training: Whether the rate counts images that the optimization or the training used.
        seed: The seed of the patch placements.
        progress: Whether to report progress.

    Returns:
        The perturbed images, and which of them are adversarial.

    Raises:
        InputError: An argument is invalid or missing, or the model does not match `noise`.
    """
    check_output_directory(out)
    classifier = as_classifier(model)
    image_set = ImageSet(images, labels, classifier)
    if not image_set.sources:
        raise InputError("apply() takes files, directories or PIL images; for tensors, use noise.apply.")
    data, preprocessing, notes = image_set.data, image_set.preprocessing, []
    if not isinstance(noise, UniversalResult):
        noise = import_perturbation(noise, classifier, data, get_threat_model(norm or "linf"), eps, target)
        notes = noise.notes
    elif eps is not None:
        raise InputError(f"eps is for arrays; the {noise.noun} has its own budget. Omit eps.")
    row, threat_model, eps = _find_row(noise, target), _resolve_norm(noise, norm), noise.settings.get("eps")
    noise.check_size(data.pixels)
    if eps:
        check_threat_model(threat_model, data.get_sample())
        check_quantizable(data.pixels, eps, threat_model)

    def create_example(image: Image.Image, original: Tensor, index: int) -> Image.Image:
        if isinstance(noise, PatchResult):
            map_box, generator = partial(preprocessing.map_box_to_image, image), create_generator(seed, index)
            return noise.get_placement(row).paste_on_image(image, original.shape[1:], map_box, generator)
        assert eps
        return perturb_file(image, original, noise.delta[row], preprocessing, threat_model, eps)

    def submit_examples(problem: AttackProblem, tracker: CandidateTracker, indices: Tensor) -> None:
        files = problem.parameterization
        assert isinstance(files, FileParameterization)
        for batch in problem.indices.split(problem.evaluator.batch_size):
            examples = [
                create_example(files.get_source_image(i), files.originals[i], int(indices[i]))
                for i in batch.tolist()
            ]
            tracker.submit_examples(examples, batch)
            tracker.finalize_examples(batch)

    with start_job(
        classifier, data, seed=seed, progress=progress, convert_data=False, check_classes=noise.check_classes
    ) as job:
        job.classes, target = noise.classes, noise.targets[row]
        targets = torch.full((len(data),), UNTARGETED if target is None else target)
        file_eps = eps if threat_model.is_elementwise else None
        image_job = PerImageJob(job, image_set, threat_model, file_eps, targets, optimize=False)
        settings = {"applied": noise.noun, **image_job.get_settings(), "seed": seed}
        hashed_settings = settings | _get_hashed_settings(noise, threat_model) | {"target": target}
        job.open_run(hashed_settings, out, chain([noise.delta[row]], image_job.iterate_hash_parts()))
        excluded = (
            torch.isin(data.compute_fingerprints(), noise.used_fingerprints) | job.find_training_images()
        )
        result = image_job.run(submit_examples, "Applying", settings, None if include_training else excluded)
    result.add_notes(notes)
    return job.finalize_result(result, out)


def _find_row(result: UniversalResult, target: Any) -> int:
    if target is None and len(result.targets) == 1:
        return 0
    index = None if target is None else find_class_index(target, result.classes)
    if index not in result.targets:
        names = ", ".join(result.get_target_name(row) for row in range(min(len(result.targets), 12)))
        raise InputError(f"There is no {result.noun} for target={target!r}; choose from {names}.")
    return result.targets.index(index)


def _resolve_norm(result: UniversalResult, norm: str | ThreatModel | None) -> ThreatModel:
    name = result.settings.get("norm", "linf")
    threat_model = result.get_threat_model() if norm is None else get_threat_model(norm)
    if threat_model is None or threat_model.name != name:
        raise InputError(f"The {result.noun} is for the threat model {name}; pass that as norm=.")
    return threat_model


def _get_hashed_settings(result: UniversalResult, threat_model: ThreatModel) -> dict[str, Any]:
    """Return settings for the run hash only. Their wording is part of the checkpoint format."""
    if isinstance(result, PatchResult):
        limit = f"of {result.settings['size']} pixels, stuck on at random,"
        return {"limit": limit, "shape": result.settings["shape"]}
    eps = threat_model.format_norm(result.settings["eps"])
    limit = f"within ±{eps} per pixel" if threat_model.is_elementwise else f"within an L2 length of {eps}"
    return {"applied": "noise pattern", "limit": limit, "shape": None}
