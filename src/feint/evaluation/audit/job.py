"""The audit of one model: plan it, run its shards, and assemble the result."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from feint.attacks.geometry import has_standard_geometry, maximize_inner_product
from feint.certification.api import predict_labels
from feint.certification.graph import UnsupportedModelError
from feint.certification.verifier import TRIAL_IMAGE_COUNT, BoundVerifier, are_bounds_vacuous
from feint.data.dataset import Data
from feint.errors import InputError
from feint.evaluation import corruptions
from feint.evaluation.audit.diagnostics import (
    UNRELIABLE_GRADIENTS,
    Diagnostic,
    describe_profile,
    merge_diagnostics,
)
from feint.evaluation.audit.evidence import collect_evidence, hash_data
from feint.evaluation.audit.gates import Gates
from feint.evaluation.audit.result import VACUOUS_BOUNDS, AuditResult
from feint.evaluation.audit.schedule import AuditSchedule
from feint.evaluation.audit.shard import AuditColumns, AuditPlan, ShardAudit, ShardSummary
from feint.evaluation.audit.statistics import sum_statistics
from feint.evaluation.audit.universal_search import UniversalSearch
from feint.execution.backends.precision import Precision
from feint.execution.profile import ProfileDepth
from feint.io.directories import PathLike
from feint.io.pixels import as_mask
from feint.jobs.fingerprint import fingerprint_component
from feint.jobs.lifecycle import Job, start_job
from feint.jobs.sharding import MAX_SHARD_PIXELS, ShardOutput
from feint.models.classifier import Classifier
from feint.progress import ProgressCallback
from feint.rng import create_generator
from feint.threat_models import ThreatModel, check_threat_model

# The long stages run on a few images of each shard, which for a small model costs the same as for many.
MIN_SHARD_IMAGES, MAX_SHARD_IMAGES, SHARD_ACTIVATION_BYTES = 128, 1024, 128 << 20
WEAKEST_IMAGE_COUNT = 8
SQUARE_BEAT_STANDARD = (
    "Square Attack outperformed the gradient attacks, so the model's gradients may be masked, and "
    'method="autoattack" may overstate its robustness. The default method adapts to that.'
)


@dataclass(frozen=True, kw_only=True)
class AuditRequest:
    """The validated arguments of `audit`, for every model. `eps` is in the caller's order."""

    threat_model: ThreatModel
    eps: list[float]
    schedule: AuditSchedule
    mask: Any
    exhaustive: bool
    universal: bool
    corruptions: bool
    gates: Gates
    include_training: bool
    seed: int
    progress: bool

    @property
    def budgets(self) -> list[float]:
        return sorted(set(self.eps))

    def get_settings(self) -> dict[str, Any]:
        """Those that format 1 lacks are absent at their defaults, so that its checkpoints resume."""
        settings = {"eps": self.budgets[-1], "norm": self.threat_model.name, "exhaustive": self.exhaustive}
        optional = {
            "attacks": ", ".join(stage.name for stage in self.schedule.custom),
            "method": self.schedule.fixed and "autoattack",
            "corruptions": self.corruptions,
        }
        return settings | {"seed": self.seed} | {key: value for key, value in optional.items() if value}


def audit_model(
    request: AuditRequest, classifier: Classifier, data: Data, checkpoints: PathLike | None
) -> AuditResult:
    """Return the unsaved result. Saving it deletes the checkpoint."""
    threat_model, budgets, settings = request.threat_model, request.budgets, request.get_settings()
    with start_job(
        classifier,
        data,
        seed=request.seed,
        progress=request.progress,
        include_training=request.include_training,
        convert_data=False,
        depth=ProfileDepth.THOROUGH,
    ) as job:
        evaluator, data, mask = job.evaluator, job.data, request.mask
        schedule = _adapt_schedule(request, job)
        components: list[object] = [stage.attack for stage in schedule.custom]
        components += [] if threat_model.is_built_in else [threat_model]
        if mask is not None:
            components.append(mask := _parse_mask(mask, data.pixels.shape))
            settings["mask"] = f"{mask.float().mean():.1%} of the pixels"
            mask = mask.expand(data.pixels.shape)
        data_sha256 = hash_data(data)
        request.gates.check_arguments(data, data_sha256, settings, request.eps)
        run_settings = settings | {"audited at": budgets, "universal": request.universal}
        checkpoint = job.open_run(
            run_settings, checkpoints, map(fingerprint_component, components)
        ).checkpoint

        search = UniversalSearch(data, len(job.classes), budgets[-1], threat_model, job.seed, job.progress)
        directory = checkpoint.directory if checkpoint else None
        universal_result = (
            search.find_strongest(classifier, checkpoints=directory) if request.universal else None
        )
        # On a CPU the only reduced precision is int8, which is too coarse for a claim of robustness.
        is_exact = request.exhaustive or schedule.fixed or evaluator.device.type == "cpu"
        evaluator.prepare_gradients(Precision.FULL if is_exact else Precision.FINE)
        verifier, certification_budgets, skip_reason = _plan_certification(job, threat_model, budgets)
        forward_passes, backward_passes = evaluator.forward_passes, evaluator.backward_passes
        perturbations = list(universal_result.delta) if universal_result else []
        plan = AuditPlan(
            evaluator, threat_model, budgets, mask, schedule, verifier, certification_budgets, perturbations
        )
        columns, summaries, diagnostics = _audit_shards(job, plan, request)

    passes = {
        "forward passes": forward_passes + sum(summary.forward_passes for summary in summaries),
        "backward passes": backward_passes + sum(summary.backward_passes for summary in summaries),
    }
    weakest_indices = _find_weakest(columns)
    threat = {"norm": threat_model.name, "eps": budgets, "mask": settings.get("mask")}
    packages = [corruptions.PACKAGE] if request.corruptions else []
    result = AuditResult(
        model=job.model_name,
        classes=job.classes,
        settings=settings | evaluator.get_metadata() | passes,
        seconds=job.seconds,
        labels=columns.labels,
        true_labels=data.labels is not None,
        correct=columns.correct,
        certified=columns.certified[:, -1],
        pixels=columns.images,
        broken=columns.broken[:, -1],
        answers=columns.predictions,
        budgets=budgets,
        robust_at=(~columns.broken & ~columns.undecided).T,
        certified_at=columns.certified.T,
        weakest_indices=weakest_indices,
        weakest_originals=data.take(weakest_indices),
        work=sum_statistics(row for summary in summaries for row in summary.statistics),
        certification_skip_reason=skip_reason,
        certification_budgets=certification_budgets,
        noise=universal_result,
        names=data.origin.list_names(),
        eps_examples=_create_eps_examples(job, plan),
        corruptions=columns.get_corruption_scores(),
        evidence=collect_evidence(classifier, data, data_sha256, threat, packages),
    )
    result.gates = request.gates.evaluate(result, request.eps)
    diagnostics += [Diagnostic.UNDECIDED] if columns.undecided.any() else []
    model_notes = _describe_standard_run(job, result) if schedule.fixed else describe_profile(evaluator)
    result.add_notes(job.exclusion_notes + model_notes + [item.note for item in diagnostics])
    return job.finalize_result(result, None)


def _adapt_schedule(request: AuditRequest, job: Job) -> AuditSchedule:
    threat_model, schedule = request.threat_model, request.schedule
    sample = job.data.get_sample().to(job.device)
    check_threat_model(threat_model, sample)
    if schedule.fixed and job.evaluator.profile.is_random:
        raise InputError('method="autoattack" overstates the robustness of a random model. Omit method.')
    if threat_model.is_sparse:
        return schedule.adapt_to_sparse_norm()
    return schedule if has_standard_geometry(threat_model, sample) else schedule.generalize_norm()


def _describe_standard_run(job: Job, result: AuditResult) -> list[str]:
    square_count = sum(row.broken for row in result.work if row.stage == "Square Attack")
    counts = torch.tensor([[square_count, sum(row.broken for row in result.work)]])
    is_masked = Diagnostic.MASKED_GRADIENT in merge_diagnostics([], counts)
    return [*job.evaluator.notes, *([SQUARE_BEAT_STANDARD] if is_masked else [])]


def _create_eps_examples(job: Job, plan: AuditPlan) -> Tensor | None:
    """Return the first image, and then that image with a random perturbation of each size."""
    if not len(job.data):
        return None
    original, eps = job.data.take(slice(1)), torch.tensor(plan.budgets).to(job.device)
    direction = torch.randn(original.shape, generator=create_generator(0))
    direction = direction if plan.mask is None else direction * plan.mask[:1]
    images, directions = (one.to(job.device).expand(len(eps), -1, -1, -1) for one in (original, direction))
    perturbed = images + maximize_inner_product(plan.threat_model, directions, images, eps)
    return torch.cat([original, perturbed.cpu()])


def _parse_mask(mask: Any, shape: torch.Size) -> Tensor:
    values = as_mask(mask, shape, "Its first dimension is that of the counted images.")
    if not values.any():
        raise InputError("mask must be True for at least one pixel.")
    return values


def _plan_certification(
    job: Job, threat_model: ThreatModel, budgets: list[float]
) -> tuple[BoundVerifier | None, list[float], str | None]:
    """Return a verifier and the budgets at which it may succeed, or the reason for not certifying."""
    evaluator, data = job.evaluator, job.data
    if not len(data):
        return None, [], None
    try:
        trial_data, _ = predict_labels(evaluator, Data(data.take(slice(TRIAL_IMAGE_COUNT)), None))
        budgets = [eps for eps in budgets if not are_bounds_vacuous(evaluator, trial_data, threat_model, eps)]
        if not budgets:
            return None, [], VACUOUS_BOUNDS
        return BoundVerifier(evaluator, data.get_sample(), threat_model), budgets, None
    except UnsupportedModelError as error:
        return None, [], error.reason


def _audit_shards(
    job: Job, plan: AuditPlan, request: AuditRequest
) -> tuple[AuditColumns, list[ShardSummary], list[Diagnostic]]:
    """One shard may be too small to detect gradient masking. If others detect it, it is audited again."""

    def audit_shard(
        earlier: AuditColumns | None,
        indices: Tensor,
        generator: torch.Generator,
        report_progress: ProgressCallback,
    ) -> ShardOutput:
        shard, exhaustive = (
            ShardAudit(plan, job.load_shard(indices), indices),
            request.exhaustive or bool(earlier),
        )
        shard.certify_images()
        shard.attack_images(generator, exhaustive, report_progress)
        output = shard.build_output(
            earlier.broken[indices].sum(1) if earlier else torch.zeros(()), exhaustive
        )
        if not request.corruptions:
            return output
        if earlier and (known := earlier.get_corruption_scores()):
            scores = corruptions.CorruptionScores(known.correct[indices], known.spatially_robust[indices])
        else:
            scores = corruptions.score_corruptions(job.evaluator, shard.data.images, shard.labels, job.seed)
        columns = replace(
            output.columns, corruptions=scores.correct, spatially_robust=scores.spatially_robust
        )
        return replace(output, columns=columns)

    shard_size = max(MIN_SHARD_IMAGES, SHARD_ACTIVATION_BYTES // job.evaluator.profile.total_activation_bytes)
    shard_size = min(shard_size, MAX_SHARD_IMAGES, MAX_SHARD_PIXELS // job.data.pixels.shape[1:].numel())
    shard_size = max(shard_size, job.evaluator.batch_size)
    merged = job.map_shards(partial(audit_shard, None), shard_size, "Auditing")
    columns, summaries = merged.get_columns(AuditColumns), merged.get_metadata(ShardSummary)
    success_counts = torch.tensor([summary.success_counts for summary in summaries])
    diagnostics = merge_diagnostics([summary.diagnostics for summary in summaries], success_counts)
    indices = (~columns.is_exhaustive & (~columns.broken & ~columns.certified).any(1)).nonzero()[:, 0]
    if len(indices) and not UNRELIABLE_GRADIENTS.isdisjoint(diagnostics):
        second_pass, title = partial(audit_shard, columns), "Auditing masked gradients"
        merged = job.map_shards(second_pass, shard_size, title, indices=indices, stage=1)
    return merged.get_columns(AuditColumns), merged.get_metadata(ShardSummary), diagnostics


def _find_weakest(columns: AuditColumns) -> Tensor:
    """Return the correct images that are broken at the smallest budgets, the least confident first."""
    indices = (columns.correct & columns.broken[:, -1]).nonzero()[:, 0]
    indices = indices[columns.clean_margins[indices].argsort(descending=True, stable=True)]
    return indices[columns.broken[indices].sum(1).argsort(descending=True, stable=True)][:WEAKEST_IMAGE_COUNT]
