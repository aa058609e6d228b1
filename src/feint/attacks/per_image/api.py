"""`attack`: a separate perturbation for each image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from feint.attacks.ensemble import create_ensemble, resolve_method
from feint.attacks.gradient_attack import (
    GradientAttack,
    create_default_attack,
    create_pgd_attack,
    create_transfer_attack,
)
from feint.attacks.initialization import Initialization, parse_init
from feint.attacks.per_image.eot import PHOTO_SMOOTHING, MinimumEpsSearch, create_eot_attack
from feint.attacks.per_image.image_set import ImageSet, parse_eps
from feint.attacks.per_image.job import PerImageJob, Solver
from feint.attacks.per_image.minimum_norm import MinimumNormAttack
from feint.attacks.per_image.result import AttackResult, check_output_directory
from feint.attacks.per_image.sparse import SparseMinimumNormAttack, create_sparse_attack
from feint.attacks.problem import AttackProblem
from feint.attacks.quantization import check_quantizable
from feint.attacks.verification import Attack, CandidateTracker, run_custom_attack
from feint.class_names import resolve_image_targets
from feint.criteria import Criterion, parse_criterion
from feint.errors import InputError, check_counts, check_positive
from feint.execution.backends.precision import Precision
from feint.io.directories import PathLike
from feint.io.lazy_array import iterate_blocks
from feint.jobs.fingerprint import fingerprint_component
from feint.jobs.lifecycle import as_classifiers, start_job
from feint.jobs.sharding import MAX_SHARD_PIXELS
from feint.losses import CustomLoss, LossFunction
from feint.models.preprocessing import is_photo_sized
from feint.threat_models import ThreatModel, check_threat_model, get_threat_model
from feint.transforms.compose import parse_transform

METHODS = ("auto", "transfer", "pgd", "fgsm")
DEFAULT_STEPS = {"pgd": 40, "fgsm": 1}
SLOW_SHARD_DIVISOR = 8  # a slow attack gets smaller shards, so that an interruption loses no more time
MAX_DEFERRED_IMAGE_COUNT = 2  # so few images may be finished before selecting a backend would pay off
MIN_BF16_EPS = 3 / 255  # bf16 rounds a pixel by up to half a level


@torch.inference_mode(False)
def attack(
    model: nn.Module | Sequence[nn.Module],
    images: Any,
    labels: Any = None,
    *,
    eps: float | Sequence[float] | Tensor | None = None,
    target: Any = None,
    norm: str | ThreatModel = "linf",
    mask: Any = None,
    loss: LossFunction | None = None,
    criterion: Criterion | None = None,
    survive: Any = None,
    quantize: bool = True,
    steps: int | None = None,
    method: str | Attack = "auto",
    init: Any = None,
    lr: float | None = None,
    batch_size: int | None = None,
    out: PathLike | None = None,
    checkpoints: PathLike | None = None,
    include_training: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> AttackResult:
    """Find an adversarial example for each image, with gradients.

    Args:
        model: A model, or a list of models that must all be fooled.
        images: Files, directories or PIL images, which keep their size and are attacked through the model's
            resize and crop; or tensors or a dataset, at the model's input size.
        labels: The true classes. By default, the model's predictions.
        eps: The perturbation budget in [0, 1] pixel units, or one per image. None finds each image's
            minimum-norm perturbation; with `survive`, the smallest `eps` at which the attack succeeds.
        target: A class index or name, one per image, or None for an untargeted attack.
        norm: "linf", "l2", "l1", "l0" (`eps` is then a number of pixels) or a `ThreatModel`.
        mask: A boolean tensor that broadcasts to `[N, C, H, W]` (for files, at their own size), and is True
            where pixels may change. The other pixels are returned exactly.
        loss: A function from `(outputs, labels)` to `[N]` values, which the attack maximizes. For a targeted
            image it gets the target, and is minimized.
        criterion: A `Criterion` that defines success, in place of misclassification and `target`.
        survive: Transformations to optimize over (EOT, Athalye et al. 2018): "scale,rotate", "camera",
            "rotate=30,jpeg=70:90", a mapping of names to ranges, a `Transform`, a differentiable function of
            a batch, or a list of those.
        quantize: Return 8-bit images, so that the examples survive saving.
        steps: The exact number of steps for images that do not succeed. By default they stop when they stall.
        method: "auto"; "transfer", which continues past success so that the examples transfer to other
            models, and is the method for a list of models; "pgd" (Madry et al. 2018; by default 40 steps from
            a random start); "fgsm" (Goodfellow et al. 2015); or an `Attack`.
        init: "zero", "random", or the initial perturbations.
        lr: The step size in pixel units. Except for "pgd" and "fgsm", it is the first step's, and decays.
        batch_size: The most images that are optimized at once.
        out: A directory that the results stream to, and are saved in at the end. The same call resumes.
        checkpoints: As `out`, but without the final save, so that you can score first.
        include_training: Also count the images that feint trained the model on in the rates.
        seed: The random seed.
        progress: Whether to report progress on stderr.

    Returns:
        The examples, each success verified on the model. `score` measures them under new transformations.

    Raises:
        InputError: An argument is invalid, two do not combine, the model has no gradients, or a component
            breaks its contract.
    """
    threat_model, transform, models = (
        get_threat_model(norm, allows_l0=True),
        parse_transform(survive),
        as_classifiers(model),
    )
    check_counts(steps=steps, batch_size=batch_size)
    check_positive(lr=lr)
    check_output_directory(out)
    options = {"survive": transform or None, "init": init, "lr": lr}
    if isinstance(method, str):
        method_name = resolve_method(models, method, METHODS)
        _check_built_in_options(method_name, eps, steps, options)
        _check_sparse_options(threat_model, method_name, options)
    else:
        method_name = f"{type(method).__name__}()"
        options |= {"loss": loss, "steps": steps, "batch_size": batch_size}
        _check_custom_attack(method, len(models), options)
    custom_loss = None if loss is None else CustomLoss(loss)
    image_set = ImageSet(images, labels, models[0], mask)
    pixels, budget = image_set.data.pixels, parse_eps(eps, len(image_set.data), threat_model)
    checked_criterion = parse_criterion(criterion, target, len(pixels))
    if init is None:
        init = "random" if method_name == "pgd" else "zero"
    if image_set.sources and not (quantize and isinstance(init, str)):
        raise InputError("quantize=False and a tensor as init require tensors; get those from load_images.")
    transform.check_channel_count(pixels.shape[1])
    if threat_model.is_discrete and budget is not None:
        image_set.check_pixel_budget(budget)
    init, steps = parse_init(init, pixels.shape), steps or DEFAULT_STEPS.get(method_name)

    with start_job(models, image_set.data, seed=seed, progress=progress, convert_data=False) as job:
        evaluator, sample = job.evaluator, job.data.get_sample()
        check_threat_model(threat_model, sample.to(evaluator.device))
        if quantize and budget is not None:
            check_quantizable(pixels, budget, threat_model)
        ensemble = create_ensemble(job.evaluators, sample) if method_name == "transfer" else None
        targets = resolve_image_targets(target, job.classes, len(pixels))
        image_job = PerImageJob(
            job, image_set, threat_model, budget, targets, checked_criterion, quantize, ensemble, transform
        )
        settings = image_job.get_settings() | {
            "quantize": quantize,
            "steps": steps,
            "method": method_name,
            "lr": lr,
            "batch_size": batch_size,
            "init": init if isinstance(init, str) else "given",
            "seed": seed,
        }
        settings |= {"loss": custom_loss.name} if custom_loss else {}
        job.open_run(settings, checkpoints or out, _iterate_hash_parts(image_job, init, loss, method))

        if isinstance(method, str):
            _prepare_gradients(image_job, method_name)
            built_in = replace(_create_attack(image_job, method_name, steps, lr), batch_size=batch_size)
            if custom_loss:
                built_in = replace(built_in, loss=custom_loss)
            solve: Solver = partial(_run_built_in_attack, built_in, init)
            if isinstance(built_in, GradientAttack) and eps is None:
                solve = partial(_run_minimum_eps_search, MinimumEpsSearch(built_in))
            # A separate pass over the originals would cost a seventh of an easy attack.
            is_exact = (
                not (transform or ensemble) and evaluator.has_exact_estimates and evaluator.sample_count == 1
            )
            starts_at_originals = isinstance(init, str) and init == "zero"
            solver_predicts = is_exact and starts_at_originals and job.data.labels is not None
            image_job = replace(image_job, solver_predicts=solver_predicts)
        else:
            evaluator.prepare_gradients()
            solve = partial(_run_custom_attack, method)
        shard_pixels = MAX_SHARD_PIXELS // (SLOW_SHARD_DIVISOR if transform or ensemble or eps is None else 1)
        values_per_image = max(pixels.shape[1:].numel(), len(job.classes))
        shard_size = max(shard_pixels // values_per_image, batch_size or 1, evaluator.batch_size)
        excluded = None if include_training else job.find_training_images()
        result = image_job.run(solve, "Attacking", settings, excluded, shard_size)
    return job.finalize_result(result, out)


def _check_built_in_options(method: str, eps: Any, steps: int | None, options: dict[str, Any]) -> None:
    given = [name for name, value in options.items() if value is not None]
    requiring_eps = [name for name in given if name != "survive"]
    if eps is None and (requiring_eps or method != "auto"):
        cause = requiring_eps[0] if requiring_eps else f"method={method!r}"
        raise InputError(f"{cause} requires eps; got eps=None. Pass eps (for example 8/255).")
    if "survive" in given and method != "auto":
        raise InputError(f"survive requires method='auto' and one model; got method={method!r}.")
    if method == "fgsm" and steps not in (None, 1):
        raise InputError(f"method='fgsm' takes one step; got steps={steps}. For more, pass method='pgd'.")


def _check_sparse_options(threat_model: ThreatModel, method: str, options: dict[str, Any]) -> None:
    if threat_model.is_sparse and method in DEFAULT_STEPS:
        raise InputError(
            f"method={method!r} changes one pixel per step under norm={threat_model.name!r}. Omit method."
        )
    if threat_model.is_discrete and (method != "auto" or options["survive"]):
        raise InputError('norm="l0" supports neither survive, method="transfer" nor several models.')


def _check_custom_attack(method: Any, model_count: int, options: dict[str, Any]) -> None:
    if isinstance(method, type) or not isinstance(method, Attack):
        raise InputError(f"method must be {', '.join(METHODS)} or an Attack instance; got {method!r}.")
    name = type(method).__name__
    if given := [option for option, value in options.items() if value is not None]:
        raise InputError(f"{given[0]} configures the built-in methods, and {name} would ignore it. Omit it.")
    if model_count > 1:
        raise InputError(f"{name} takes one model; got {model_count}. Check other models with transfer_to().")


def _iterate_hash_parts(
    image_job: PerImageJob, init: Initialization, *components: Any
) -> Iterator[Tensor | bytes]:
    yield image_job.targets
    yield from () if isinstance(init, str) else iterate_blocks(init)
    yield from image_job.iterate_hash_parts()
    yield from (fingerprint_component(one) for one in components if not isinstance(one, str | None))


def _prepare_gradients(image_job: PerImageJob, method: str) -> None:
    """Select the backends now, so that a process without work has the same notes as the others."""
    job, precision = image_job.job, _choose_precision(image_job, method)
    is_short = image_job.eps is not None and not (image_job.transform or image_job.ensemble)
    is_single_cpu = job.evaluator.device.type == "cpu" and job.run.distributed.world_size == 1
    if is_short and is_single_cpu and len(job.data) <= MAX_DEFERRED_IMAGE_COUNT:
        job.evaluator.defer_gradients(min(precision, Precision.FINE))  # the logits stay exact
        return
    smoothing = PHOTO_SMOOTHING if image_job.transform and is_photo_sized(job.data.pixels.shape) else 0.0
    for evaluator in job.evaluators:
        evaluator.require_gradients()
        evaluator.prepare_gradients(precision, smoothing)


def _choose_precision(image_job: PerImageJob, method: str) -> Precision:
    if image_job.transform or image_job.ensemble:
        return Precision.COARSE
    if image_job.eps is None or method == "fgsm":
        return Precision.FULL
    is_coarse = image_job.threat_model.is_elementwise and torch.as_tensor(image_job.eps).min() >= MIN_BF16_EPS
    is_photo = is_photo_sized(image_job.job.data.pixels.shape)
    return Precision.COARSE if is_coarse and is_photo and method == "auto" else Precision.FINE


def _create_attack(
    image_job: PerImageJob, method: str, steps: int | None, lr: float | None
) -> GradientAttack | MinimumNormAttack:
    if image_job.transform:
        return create_eot_attack(image_job.transform, image_job.threat_model, steps, lr)
    is_sparse = image_job.threat_model.is_sparse
    if image_job.eps is None:
        attack_class = SparseMinimumNormAttack if is_sparse else MinimumNormAttack
        return attack_class(steps=steps, max_extra_steps=0) if steps else attack_class()
    if method == "transfer":
        return create_transfer_attack(steps, lr)
    if steps and method != "auto":
        return create_pgd_attack(steps, lr)
    return (create_sparse_attack if is_sparse else create_default_attack)(image_job.threat_model, steps, lr)


def _run_built_in_attack(
    built_in: GradientAttack | MinimumNormAttack,
    init: Initialization,
    problem: AttackProblem,
    tracker: CandidateTracker,
    indices: Tensor,
) -> Tensor:
    if isinstance(built_in, GradientAttack):
        built_in = replace(built_in, init=init if isinstance(init, str) else init[indices])
    objective = built_in.create_objective(problem, tracker)
    objective.run()
    if not tracker.get_best(problem.indices).is_feasible.all():  # its failure would suggest robustness
        name = type(problem.threat_model).__name__
        raise InputError(f"{name}.project_perturbation left an example outside eps, by {name}.compute_norm.")
    return objective.initial_outputs


def _run_minimum_eps_search(
    search: MinimumEpsSearch, problem: AttackProblem, tracker: CandidateTracker, indices: Tensor
) -> None:
    search.generate_candidates(problem, tracker)


def _run_custom_attack(
    method: Attack, problem: AttackProblem, tracker: CandidateTracker, indices: Tensor
) -> None:
    # The originals are the fallback for images without a candidate, and may be adversarial already.
    tracker.submit_candidates(problem.apply_perturbation(torch.zeros_like(problem.images)))
    run_custom_attack(method, replace(problem, requires_gradients=True), tracker)
