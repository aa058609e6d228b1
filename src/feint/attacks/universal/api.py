"""`universal` and `patch`: one perturbation, or one patch, that fools a model on most images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from feint.attacks.ensemble import resolve_method
from feint.attacks.initialization import parse_init
from feint.attacks.universal import presets
from feint.attacks.universal.application import GRAY, AdditiveApplication
from feint.attacks.universal.job import resolve_universal_targets, run_universal_attack
from feint.attacks.universal.objective import UniversalProblem
from feint.attacks.universal.result import PatchResult, UniversalResult
from feint.errors import InputError, check_counts, check_positive
from feint.execution.evaluator import Evaluator
from feint.io.directories import PathLike
from feint.io.pixels import CHANNEL_COUNTS, as_mask, to_uint8
from feint.jobs.fingerprint import fingerprint_component
from feint.jobs.lifecycle import as_classifiers, start_job
from feint.losses import CustomLoss, LossFunction
from feint.models.classifier import as_classifier
from feint.models.preprocessing import is_photo_sized
from feint.threat_models import Linf, ThreatModel, check_threat_model, get_threat_model
from feint.transforms.compose import parse_transform
from feint.transforms.patch_placement import PatchPlacement, parse_patch_transform

DEFAULT_PATCH_FRACTION = 48 / 224  # of the shorter image side


def universal(
    model: nn.Module | Sequence[nn.Module],
    data: Any,
    *,
    eps: float,
    target: Any = None,
    norm: str | ThreatModel = "linf",
    loss: LossFunction | None = None,
    mask: Any = None,
    survive: Any = None,
    penalty: float = 0.0,
    steps: int | None = None,
    method: str = "auto",
    init: Any = None,
    lr: float | None = None,
    batch_size: int | None = None,
    out: PathLike | None = None,
    checkpoints: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> UniversalResult:
    """Optimize one universal adversarial perturbation per target (Moosavi-Dezfooli et al. 2017).

    Args:
        model: A model, or a list of models to attack as an ensemble.
        data: The images to optimize on. Without labels, the model's predictions are used. If they are files,
            the perturbation is optimized through the model's resize, for `feint.apply`.
        eps: The perturbation budget, for pixels in [0, 1].
        target: A class index or name, a list of them, "all", or None for an untargeted perturbation.
        norm: "linf", "l2" or a `ThreatModel`.
        loss: A differentiable function from `(outputs, labels)` to `[N]` values. It is maximized on the
            labels, or minimized on the target.
        mask: True where pixels may change. It broadcasts to `[targets, C, H, W]`.
        survive: Transformations of the perturbed images to optimize over, as for `attack`.
        penalty: The weight of ½‖δ‖² in the loss, for a less visible perturbation.
        steps: The exact number of steps. By default each perturbation runs until it stops improving; on
            photos, at most for a budget that suits the model's cost and the device.
        method: "auto"; "transfer", which adds input diversity and which an ensemble always uses; or "adam",
            the baseline: Adam on cross-entropy from zero, by default for 1,000 steps of 64 images.
        init: "random", "zero", or initial perturbations: one for all targets, or one each.
        lr: The step size in pixel units. Except under "adam", it decays from this value in each round.
        batch_size: The number of images per step and target.
        out: The directory for the checkpoint and then the result. Repeating the call resumes it.
        checkpoints: As `out`, but the result is not saved, so that it can be scored first.
        seed: The random seed.
        progress: Whether to report progress.

    Returns:
        The perturbations. Their `score` method measures the success rate on held-out images.

    Raises:
        InputError: An argument is invalid, the model has no input gradient, or a user's component breaks
            its contract.
    """
    threat_model, classifiers = get_threat_model(norm), as_classifiers(model)
    threat_model.check_eps(eps)
    method, eps = resolve_method(classifiers, method, ("auto", "transfer", "adam")), float(eps)
    check_counts(steps=steps, batch_size=batch_size)
    check_positive(lr=lr)
    if not 0 <= penalty < math.inf:
        raise InputError(f"penalty must be finite and at least 0; got penalty={penalty!r}.")
    init = ("zero" if method == "adam" else "random") if init is None else init
    settings = {"eps": eps, "norm": threat_model.name, "penalty": penalty, "method": method}
    custom_loss = None if loss is None else CustomLoss(loss)
    settings |= {"loss": custom_loss.name} if custom_loss else {}
    settings |= {} if mask is None else {"mask": "given"}
    transform = parse_transform(survive)
    settings |= {"survive": str(transform)} if transform else {}
    settings |= _get_common_settings(steps, init, lr, batch_size, seed)

    with start_job(classifiers, data, seed=seed, progress=progress) as job:
        shape = job.data.pixels.shape[1:]
        targets = resolve_universal_targets(job, target, shape)
        check_threat_model(threat_model, job.data.get_sample().to(job.evaluator.device))
        init = parse_init(init, (len(targets), *shape))
        masks = None if mask is None else _parse_mask(mask, (len(targets), *shape))
        problem = UniversalProblem(job.data, targets, shape, threat_model, eps, init, seed, masks)
        transform.check_channel_count(shape[0])
        attack = _select_attack(job.evaluator, problem, method, steps)
        assert isinstance(attack.application, AdditiveApplication)
        attack = replace(
            attack,
            application=replace(attack.application, transform=transform),
            loss=custom_loss or attack.loss,
            penalty=penalty,
            is_transfer=method == "transfer",
        ).apply_options(steps, batch_size, lr)
        components = (None if threat_model.is_built_in else threat_model, loss, masks)
        fingerprints = chain(
            (fingerprint_component(component) for component in components if component is not None),
            transform.compute_fingerprints(job.data.get_sample(), fingerprint_component),
        )
        fields = run_universal_attack(job, attack, problem, settings, checkpoints or out, fingerprints)
        if not threat_model.is_built_in:
            fields["delta"] = _verify_norms(fields["delta"].to(job.evaluator.device), threat_model, eps).cpu()
    result = UniversalResult(**fields)
    result.threat_model, result.transform = threat_model, transform
    return job.finalize_result(result, out)


def patch(
    model: nn.Module,
    data: Any,
    *,
    size: int | None = None,
    target: Any = None,
    shape: str = "square",
    survive: Any = None,
    steps: int | None = None,
    init: Any = None,
    lr: float | None = None,
    batch_size: int | None = None,
    out: PathLike | None = None,
    checkpoints: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> PatchResult:
    """Optimize one adversarial patch per target, for any position, angle and scale (Brown et al. 2017).

    Args:
        model: The model.
        data: The images to optimize on. Without labels, the model's predictions are used.
        size: The side or diameter in pixels of the model's input. By default 48/224 of the shorter side.
        target: A class index or name, a list of them, "all", or None for an untargeted patch.
        shape: "square" or "round".
        survive: Transformations as for `attack`, in addition to "scale=0.8:1.2,rotate=22.5". Scale, rotation
            and those of "print" that model the printer apply to the patch, and all others to the whole image.
        steps: The exact number of steps. By default each patch runs until it stops improving.
        init: "zero" for gray, "random", or initial pixels.
        lr: The first step size of each round, in pixel units.
        batch_size: The number of images per step and target.
        out: The directory for the checkpoint and then the result. Repeating the call resumes it.
        checkpoints: As `out`, but the result is not saved, so that it can be scored first.
        seed: The random seed.
        progress: Whether to report progress.

    Returns:
        The patches. Their `score` method measures the success rate on held-out images.

    Raises:
        InputError: An argument is invalid, the patch does not fit the images, the model has no input
            gradient, or a user's `Transform` breaks its contract.
    """
    check_counts(size=size, steps=steps, batch_size=batch_size)
    check_positive(lr=lr)
    transform, init = parse_patch_transform(survive), "zero" if init is None else init

    with start_job(as_classifier(model), data, seed=seed, progress=progress) as job:
        channel_count, height, width = image_shape = job.data.pixels.shape[1:]
        size = size or max(1, round(DEFAULT_PATCH_FRACTION * min(height, width)))
        patch_shape = torch.Size([channel_count, size, size])
        targets = resolve_universal_targets(job, target, patch_shape)
        if channel_count not in CHANNEL_COUNTS:
            raise InputError(f"A patch requires grayscale or RGB images; got {channel_count} channels.")
        placement = PatchPlacement(torch.empty(0, *patch_shape), shape, transform)
        placement.check_image_size(height, width)
        settings = {"size": size, "shape": shape, "survive": str(transform)}
        settings |= _get_common_settings(steps, init, lr, batch_size, seed)
        init = parse_init(init, (len(targets), *patch_shape))
        init = init if isinstance(init, str) else init - GRAY
        problem = UniversalProblem(job.data, targets, patch_shape, Linf(), GRAY, init, seed)
        attack = presets.create_patch_attack(placement, is_photo_sized(image_shape))
        attack = attack.apply_options(steps, batch_size, lr)
        fingerprints = transform.compute_fingerprints(job.data.get_sample(), fingerprint_component)
        fields = run_universal_attack(job, attack, problem, settings, checkpoints or out, fingerprints)
    fields["delta"] = to_uint8(GRAY + fields["delta"]) / 255
    result = PatchResult(**fields, image_shape=list(image_shape))
    result.transform = transform
    return job.finalize_result(result, out)


def _select_attack(
    evaluator: Evaluator, problem: UniversalProblem, method: str, steps: int | None
) -> presets.UniversalAttack:
    if method == "adam":
        return presets.create_adam_attack()
    if not is_photo_sized(problem.shape):
        return presets.create_default_attack(problem.threat_model, problem.eps)
    image_count = presets.MAX_PHOTO_IMAGE_COUNT if steps else presets.compute_photo_image_count(evaluator)
    return presets.create_tiled_attack(problem.threat_model, problem.eps, image_count)


def _verify_norms(delta: Tensor, threat_model: ThreatModel, eps: float) -> Tensor:
    """Check the outcome of a user's projection, and remove any excess that is due to rounding."""
    norms = threat_model.compute_norm(delta)
    if not (norms <= eps * 1.001).all():
        raise InputError(
            f"{type(threat_model).__name__}.project_perturbation returned a perturbation of norm "
            f"{norms.max():.6g} for eps={eps:.6g}."
        )
    return threat_model.rescale_perturbation(delta, norms.clamp_max(eps))


def _parse_mask(mask: Any, shape: tuple[int, ...]) -> Tensor:
    masks = as_mask(mask, shape).expand(shape)
    if not masks.flatten(1).any(1).all():
        raise InputError("mask must be True for at least one pixel of each target.")
    return masks


def _get_common_settings(
    steps: int | None, init: Any, lr: float | None, batch_size: int | None, seed: int
) -> dict[str, Any]:
    init_name = init if isinstance(init, str) else "given"
    return {"steps": steps, "init": init_name, "lr": lr, "batch_size": batch_size, "seed": seed}
