"""The job that `attack`, `apply` and `verify_examples` share: solve a problem per shard, and merge them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from feint.attacks.ensemble import Ensemble
from feint.attacks.per_image.image_list import ImageList, encode_png
from feint.attacks.per_image.image_set import ImageSet
from feint.attacks.per_image.result import AttackResult
from feint.attacks.problem import AttackProblem, create_problem
from feint.attacks.quantization import is_8_bit
from feint.attacks.verification import CandidateTracker
from feint.criteria import CheckedCriterion, Misclassification
from feint.data.images import list_image_names
from feint.io.lazy_array import Pixels
from feint.io.pixels import convert_to_image, to_float, to_uint8
from feint.jobs.fingerprint import fingerprint_component
from feint.jobs.lifecycle import Job
from feint.jobs.prediction import predict_dataset, predict_top_classes
from feint.jobs.sharding import MAX_SHARD_PIXELS, ShardOutput
from feint.metrics import History, TopClasses
from feint.progress import ProgressCallback
from feint.threat_models import ThreatModel, check_threat_model
from feint.transforms.compose import Compose

# Takes a shard's problem, tracker and indices in the job, and submits a candidate for every image. It may
# return the model's outputs for the unperturbed images.
Solver = Callable[[AttackProblem, CandidateTracker, Tensor], Tensor | None]


@dataclass(frozen=True)
class _Columns:
    labels: Tensor
    success: Tensor
    distance: Tensor
    before: Tensor
    before_probabilities: Tensor = field(metadata={"stored as": "before probabilities"})
    after: Tensor
    after_probabilities: Tensor = field(metadata={"stored as": "after probabilities"})
    loss_curve: Tensor = field(metadata={"stored as": "loss curve"})
    success_curve: Tensor = field(metadata={"stored as": "success curve"})
    original_pixels: Pixels
    pixels: Pixels
    initially_adversarial: Tensor | None = None


@dataclass(frozen=True)
class PerImageJob:
    """The terms that hold for all shards.

    Attributes:
        job: The open job, on `images.data`.
        images: The images and the mask.
        threat_model: The norm.
        eps: One budget, one per image, or None for no bound.
        targets: The target class of each image, or -1.
        criterion: A user's criterion, which replaces the labels and targets.
        quantize: Whether the examples must be 8-bit images.
        ensemble: For a transfer attack, the models.
        transform: The transformations that the examples must survive.
        optimize: False if the examples are given, so that no search space is needed.
        solver_predicts: The solver returns the outputs for the unperturbed images, which saves a pass.
    """

    job: Job
    images: ImageSet
    threat_model: ThreatModel
    eps: Tensor | float | None
    targets: Tensor
    criterion: CheckedCriterion | None = None
    quantize: bool = True
    ensemble: Ensemble | None = None
    transform: Compose = field(default_factory=Compose)
    optimize: bool = True
    solver_predicts: bool = False

    def get_settings(self) -> dict[str, Any]:
        """Return the terms as settings. Those that format 1 lacks are absent at their defaults."""
        eps = float(self.eps.max()) if isinstance(self.eps, Tensor) else self.eps
        settings = {"eps": eps, "norm": self.threat_model.name, "survive": str(self.transform) or None}
        optional = {"criterion": self.criterion and self.criterion.name, "mask": self.images.mask is not None}
        return settings | {key: value for key, value in optional.items() if value}

    def iterate_hash_parts(self) -> Iterator[Tensor | bytes]:
        """Yield what the run hash needs beyond the settings, the data and the targets."""
        yield from self.images.iterate_contents()
        yield from self.transform.compute_fingerprints(self.job.data.get_sample(), fingerprint_component)
        if isinstance(self.eps, Tensor):
            yield self.eps
        if not self.threat_model.is_built_in:
            yield fingerprint_component(self.threat_model)
        if self.criterion:
            yield fingerprint_component(self.criterion.criterion)

    def run(
        self,
        solve: Solver,
        description: str,
        settings: dict[str, Any],
        excluded: Tensor | None,
        shard_size: int | None = None,
    ) -> AttackResult:
        """Solve all shards, and return the result for `Job.finalize_result`. Rates omit `excluded` images."""
        job, images = self.job, self.images
        stores_uint8 = self.quantize and images.are_masked_pixels_quantized()
        merged = job.map_shards(
            partial(self._process_shard, solve, stores_uint8),
            shard_size or max(1, MAX_SHARD_PIXELS // job.data.pixels.shape[1:].numel()),
            description,
        )
        columns = merged.get_columns(_Columns)
        result = AttackResult(
            **job.get_result_fields(),
            settings=settings | job.evaluator.get_metadata() if self.optimize else settings,
            names=list_image_names(images.sources, len(job.data)),
            original_pixels=columns.original_pixels,
            pixels=columns.pixels,
            labels=columns.labels,
            has_true_labels=job.data.labels is not None,
            targets=self.targets,
            success=columns.success,
            distance=columns.distance,
            before=TopClasses(columns.before, columns.before_probabilities),
            after=TopClasses(columns.after, columns.after_probabilities),
            history=History(columns.loss_curve.T, columns.success_curve.T),
            excluded=excluded,
            per_image_eps=self.eps if isinstance(self.eps, Tensor) else None,
            initially_adversarial=columns.initially_adversarial,
        )
        result.attach_sources(images.sources, ImageList(merged.files), self.transform, images.preprocessing)
        return result

    def _process_shard(
        self,
        solve: Solver,
        stores_uint8: bool,
        indices: Tensor,
        generator: torch.Generator,
        report_progress: ProgressCallback,
    ) -> ShardOutput:
        evaluator, data = self.job.evaluator, self.job.load_shard(indices)
        originals, before = data.pixels[:], None
        # A solver's first candidates are the rounded originals, whose predictions may differ.
        if not (self.solver_predicts and len(data)) or (self.quantize and not is_8_bit(originals)):
            before = predict_top_classes(evaluator, data)
        labels = before.indices[:, 0] if before and data.labels is None else data.labels
        assert labels is not None
        criterion = Misclassification.from_targets(self.targets[indices], labels)
        problem = create_problem(
            evaluator,
            self.images.create_parameterization(indices, originals, optimize=self.optimize),
            labels,
            self.criterion[indices] if self.criterion else criterion,
            self.threat_model,
            self.eps[indices] if isinstance(self.eps, Tensor) else self.eps or torch.inf,
            generator,
            quantize=self.quantize,
            ensemble=self.ensemble,
        )
        if not problem.parameterization.is_exact and self.optimize:  # files have shapes of their own
            check_threat_model(self.threat_model, problem.images)
        initially_adversarial = self._find_adversarial(problem) if self.criterion else None
        tracker = CandidateTracker(problem, on_progress=report_progress)
        if not len(problem):
            tracker.submit_images(problem.images, problem.indices)
        elif (outputs := solve(problem, tracker, indices)) is not None and before is None:
            before = TopClasses.from_probabilities(evaluator.to_probabilities(outputs))
        assert before
        tracker.finalize_examples(problem.indices)

        best = tracker.get_best(problem.indices)
        after = TopClasses.from_probabilities(evaluator.to_probabilities(best.outputs.cpu()).mean(1))
        columns = _Columns(
            labels,
            tracker.success.cpu(),
            best.distance.cpu(),
            before.indices,
            before.probabilities,
            after.indices,
            after.probabilities,
            tracker.history.loss.T,
            tracker.history.success.T,
            originals if originals.dtype == torch.uint8 else to_float(originals),
            (to_uint8(best.inputs) if stores_uint8 else best.inputs).cpu(),
            initially_adversarial,
        )
        files = tracker.get_examples(problem.indices) if self.images.sources else []
        if isinstance(files, Tensor):
            files = [convert_to_image(image) for image in to_uint8(files)]
        return ShardOutput(columns, files=list(map(encode_png, files)) if self.job.run.checkpoint else files)

    @staticmethod
    def _find_adversarial(problem: AttackProblem) -> Tensor:
        """Return which unperturbed images meet the criterion, in most draws of a random model."""

        def predict_batch(rows: slice) -> Tensor:
            outputs = problem.evaluator.sample_logits(to_float(problem.parameterization.originals[rows]))
            margins = map(problem.criterion[rows].compute_margin, outputs.to(problem.images.device))
            return (torch.stack(list(margins)).cpu() > 0).float().mean(0) > 0.5

        return predict_dataset(problem.evaluator, problem, predict_batch)
