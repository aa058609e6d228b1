"""`audit`: bound a model's robust accuracy, with attacks from above and certificates from below."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from feint.attacks.verification import Attack
from feint.data.dataset import Data, as_data, build_data, select_unused
from feint.data.images import get_preprocessing
from feint.data.selection import find_training_images
from feint.distributed import get_distributed_context
from feint.errors import InputError, check_choice
from feint.evaluation.audit.gates import Gates
from feint.evaluation.audit.job import AuditRequest, audit_model
from feint.evaluation.audit.model_comparison import AuditComparison, get_model_directory
from feint.evaluation.audit.schedule import STANDARD_STAGES, AuditSchedule, Stage
from feint.evaluation.audit.search_record import CustomStage
from feint.evaluation.corruptions import check_corruptible
from feint.io.directories import PathLike
from feint.jobs.lifecycle import as_classifiers
from feint.jobs.runner import save_in_all_processes
from feint.jobs.validation import describe_exclusion
from feint.models.classifier import Classifier
from feint.threat_models import ThreatModel, get_threat_model

METHODS = ("auto", "autoattack")
RESERVED_STAGE_NAMES = ("PGD", "APGD", "Square")  # the built-in names that a class name can equal


@torch.inference_mode(False)
def audit(
    model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
    data: Any,
    *,
    eps: float | Iterable[float],
    norm: str | ThreatModel = "linf",
    mask: Any = None,
    method: str = "auto",
    attacks: Sequence[Attack] = (),
    exhaustive: bool = False,
    universal: bool = False,
    corruptions: bool = False,
    gates: Gates | None = None,
    out: PathLike | None = None,
    include_training: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Any:
    """Measure robust accuracy with an adaptive schedule of attacks, and certified accuracy where possible.

    Args:
        model: The classifier. A list, or a mapping from names to models, is audited on the same images.
        data: Images that the model was not trained on. Without labels, the metric is called stability.
        eps: The perturbation budget, for pixels in [0, 1]; or several, for a curve. The main metrics are
            for the largest.
        norm: "linf", "l2", "l1", "l0" (`eps` is then a number of pixels) or a `ThreatModel`. Only the first
            two are certified.
        mask: A boolean tensor that broadcasts to the model's inputs, and is True where pixels may change.
        method: "auto"; or "autoattack", the standard AutoAttack under L∞ or L2 (APGD-CE, APGD-T, FAB-T and
            Square Attack), for papers and leaderboards.
        attacks: More attacks. Each runs on the images that are still unbroken after the built-in stages, and
            has its own row in `work`.
        exhaustive: Run every stage of the default method on every image.
        universal: Also optimize universal perturbations on a fifth of the images, and score them on the rest.
        corruptions: Also measure accuracy under the 15 common corruptions at five severities, and under each
            image's worst rotation and shift. It requires the extra `feint[corruptions]`.
        gates: The conditions under which the result has `passed`.
        out: A directory for the checkpoints and the result. The same call resumes.
        include_training: Also count images that feint trained the model on.
        seed: The random seed.
        progress: Whether to report progress on stderr.

    Returns:
        An `AuditResult` with per-image outcomes, adversarial examples and rates; for a list or a mapping, an
        `AuditComparison`.

    Raises:
        InputError: An argument is invalid, or `norm` or one of `attacks` breaks its contract.
    """
    threat_model, is_comparison = (
        get_threat_model(norm, allows_l0=True),
        isinstance(model, list | tuple | Mapping),
    )
    classifiers = as_classifiers(list(model.values()) if isinstance(model, Mapping) else model)
    data = as_data(data, classifiers[0])
    _check_options(threat_model, method, exhaustive, universal, mask, gates)
    if corruptions:
        check_corruptible(data.pixels.shape)
    schedule = AuditSchedule(custom=_build_custom_stages(attacks))
    request = AuditRequest(
        threat_model=threat_model,
        eps=_parse_budgets(eps, threat_model, len(data)),
        schedule=replace(schedule, fixed=STANDARD_STAGES) if method == "autoattack" else schedule,
        mask=mask,
        exhaustive=exhaustive,
        universal=universal,
        corruptions=corruptions,
        gates=gates or Gates(),
        include_training=include_training,
        seed=seed,
        progress=progress,
    )
    if not is_comparison:
        result = audit_model(request, classifiers[0], data, out)
        return save_in_all_processes(result, out)
    names = list(map(str, model)) if isinstance(model, Mapping) else [one.name for one in classifiers]
    comparison = _audit_models(request, classifiers, names, data, out)
    if out is not None:
        for index, one in enumerate(comparison.audits):
            save_in_all_processes(one, get_model_directory(out, index))
        get_distributed_context().run_and_broadcast(lambda: comparison.save_summary(out))
    return comparison


def _audit_models(
    request: AuditRequest, classifiers: list[Classifier], names: list[str], data: Data, out: PathLike | None
) -> AuditComparison:
    """Every checkpoint stays until all audits are finished, so that a resumed call repeats none."""
    datasets = [data, *(_convert_data(data, classifiers[0], other) for other in classifiers[1:])]
    masks = [find_training_images(*pair) for pair in zip(datasets, classifiers, strict=True)]
    is_excluded = torch.stack(masks).any(0) & (not request.include_training)
    datasets = [select_unused(one, is_excluded, "training", ", or include_training=True") for one in datasets]
    audits = []
    for index, (classifier, name) in enumerate(zip(classifiers, names, strict=True)):
        checkpoints = None if out is None else get_model_directory(out, index)
        audits.append(
            audit_model(replace(request, include_training=True), classifier, datasets[index], checkpoints)
        )
        audits[-1].model = f"{name} ({index + 1})" if names.count(name) > 1 else name
    comparison = AuditComparison.from_audits(audits)
    for result in (comparison, *audits):
        result.add_notes(describe_exclusion(int(is_excluded.sum())))
    return comparison


def _convert_data(data: Data, first: Classifier, other: Classifier) -> Data:
    """Return the first model's `data` for another model, through its own resize and crop of the files."""
    paths = data.origin.list_paths()
    if paths and not data.origin.is_transformed and get_preprocessing(other) != get_preprocessing(first):
        data = data.replace_pixels(build_data(paths, None, other).pixels)
    elif (
        (size := get_preprocessing(other).size)
        and size != data.pixels.shape[2:]
        and size != get_preprocessing(first).size
    ):
        raise InputError(
            f"{other.name} takes {size[0]}×{size[1]} pixels; got {list(data.pixels.shape[2:])}. "
            "Models with different input sizes need image files as data."
        )
    return as_data(data, other)


def _check_options(
    threat_model: ThreatModel, method: str, exhaustive: bool, universal: bool, mask: Any, gates: Any
) -> None:
    check_choice("method", method, METHODS)
    if method == "autoattack" and (exhaustive or threat_model.name not in ("linf", "l2")):
        raise InputError('method="autoattack" requires norm="linf" or "l2", and no exhaustive=True.')
    if universal and (mask is not None or threat_model.is_discrete):
        raise InputError('universal=True does not support mask or norm="l0". Pass only one of them.')
    if not isinstance(gates, Gates | None):
        raise InputError(f"gates must be a feint.Gates; got {type(gates).__name__}.")


def _parse_budgets(eps: Any, threat_model: ThreatModel, image_count: int) -> list[float]:
    if getattr(eps, "ndim", 0) > 1 or (getattr(eps, "shape", None) == (image_count,) and image_count > 1):
        raise InputError(
            f"eps has shape {list(eps.shape)} for {image_count} images, but audit takes no per-image eps. "
            "For a curve over these values, pass eps.flatten().tolist()."
        )
    eps = eps.tolist() if hasattr(eps, "tolist") else eps
    budgets = list(eps) if isinstance(eps, Iterable) and not isinstance(eps, str) else [eps]
    if not budgets:
        raise InputError("eps is an empty list; pass at least one value.")
    for budget in budgets:
        threat_model.check_eps(budget)
    return list(map(float, budgets))


def _build_custom_stages(attacks: Any) -> tuple[Stage, ...]:
    if not isinstance(attacks, list | tuple):
        raise InputError(f"attacks must be a list of attacks; got {type(attacks).__name__}.")
    stages: list[Stage] = []
    for index, attack in enumerate(attacks):
        if isinstance(attack, type) or not isinstance(attack, Attack):
            raise InputError(f"attacks[{index}] must be an object with generate_candidates; got {attack!r}.")
        name = type(attack).__name__
        is_taken = name in (*RESERVED_STAGE_NAMES, *(stage.name for stage in stages))
        stages.append(Stage(f"{name} (attacks[{index}])" if is_taken else name, CustomStage(attack)))
    return tuple(stages)
