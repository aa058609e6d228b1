"""`compare`: attack two models, with universal perturbations and per image."""

import time
from typing import Any

import torch
from torch import nn

from feint.certification.api import certify
from feint.data.dataset import Data, as_data
from feint.data.selection import sample_stratified
from feint.errors import InputError, check_counts
from feint.evaluation.accuracy.api import evaluate
from feint.evaluation.audit.api import audit
from feint.evaluation.audit.universal_search import DEFAULT_RESTARTS, DEFAULT_STEPS, UniversalSearch
from feint.evaluation.comparison.result import ComparisonResult, ModelMetrics
from feint.jobs.validation import select_held_out
from feint.models.classifier import as_classifier
from feint.threat_models import ThreatModel, get_threat_model
from feint.training.record import get_training_record

MIN_IMAGE_COUNT = 10


@torch.inference_mode(False)
def compare(
    before: nn.Module,
    after: nn.Module,
    data: Any,
    *,
    eps: float,
    norm: str | ThreatModel = "linf",
    restarts: int = DEFAULT_RESTARTS,
    steps: int = DEFAULT_STEPS,
    per_image: int = 200,
    include_training: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> ComparisonResult:
    """Measure two models under universal and per-image attacks, each run separately on each model.

    Args:
        before: The baseline model.
        after: The model to compare with it, with the same classes.
        data: Labeled images. Universal perturbations are optimized on a fifth of them, at most 2,000, and
            scored on the rest.
        eps: The perturbation budget, for pixels in [0, 1].
        norm: "linf", "l2" or a `ThreatModel`.
        restarts: Universal attacks per target, of which the strongest counts.
        steps: The steps of each universal attack.
        per_image: The size of the stratified sample that per-image attacks run on.
        include_training: Also count images that feint trained either model on.
        seed: The random seed.
        progress: Whether to report progress on stderr.

    Returns:
        The metrics of both models, on the same images.

    Raises:
        InputError: The models' classes differ, or fewer than 10 labeled images can be counted.
    """
    start_time, threat_model = time.perf_counter(), get_threat_model(norm)
    threat_model.check_eps(eps)
    eps = float(eps)
    check_counts(restarts=restarts, steps=steps, per_image=per_image)
    models = {"Before": as_classifier(before), "After": as_classifier(after)}
    data, notes = select_held_out(as_data(data, after), list(models.values()), include_training)
    check_comparison_data(data)
    # Both models count the same images, so the jobs below must not exclude any themselves.
    options: dict[str, Any] = {"include_training": True, "seed": seed, "progress": progress}
    evaluations = [evaluate(model, data, **options) for model in models.values()]
    evaluations[1].check_classes(evaluations[0].classes)
    classes = evaluations[1].classes
    search = UniversalSearch(data, len(classes), eps, threat_model, seed, progress, restarts, steps)
    audit_data = sample_stratified(search.split_data()[0], per_image, seed)
    options |= {"eps": eps, "norm": threat_model}

    metrics: list[ModelMetrics] = []
    for (title, model), evaluation in zip(models.items(), evaluations, strict=True):
        universal_result = search.find_strongest(model, metrics[0].noise.delta if metrics else None)
        audited = audit(model, audit_data, **options)
        certified = certify(model, data, **options).certified if audited.certified.any() else None
        correct = evaluation.predictions == evaluation.labels
        metrics.append(ModelMetrics(universal_result, correct, audited.robust, certified))
        notes += [f"{title}: {note}" for note in (*universal_result.notes, *audited.notes)]

    record = get_training_record(models["After"])
    settings = {"eps": eps, "norm": threat_model.name, "restarts": restarts, "steps": steps, "seed": seed}
    return ComparisonResult(
        model=models["After"].name,
        classes=classes,
        settings=settings | {f"training: {name}": value for name, value in record.settings.items()},
        seconds=time.perf_counter() - start_time,
        notes=list(dict.fromkeys(notes)),
        before=metrics[0],
        after=metrics[1],
        history=record.history,
        validation=record.validation,
        training_seconds=record.seconds,
    )


def check_comparison_data(data: Data) -> None:
    if data.labels is None or len(data) < MIN_IMAGE_COUNT:
        raise InputError(
            f"compare() requires at least {MIN_IMAGE_COUNT} labeled, held-out images; got {data}. "
            "Pass more test images; feint harden also takes --no-compare."
        )
