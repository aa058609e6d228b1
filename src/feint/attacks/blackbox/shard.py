"""The black-box attack on one shard of images."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from feint.attacks.blackbox.client import ModelClient
from feint.attacks.blackbox.oracle import ModelFailedError, Oracle
from feint.attacks.blackbox.problem import QueryProblem
from feint.attacks.blackbox.responses import Responses
from feint.attacks.blackbox.strategy import StartingImages, Strategy
from feint.attacks.blackbox.surrogate_prior import SurrogatePrior
from feint.attacks.ensemble import Ensemble
from feint.attacks.parameterization import FileParameterization, Parameterization, TensorParameterization
from feint.attacks.per_image.image_list import encode_png
from feint.attacks.per_image.image_set import ImageSet
from feint.criteria import Misclassification
from feint.execution.evaluator import RANDOM
from feint.io.lazy_array import Pixels
from feint.io.pixels import convert_to_image, to_float, to_uint8
from feint.jobs.runner import JobRunner
from feint.jobs.sharding import ShardOutput
from feint.progress import ProgressCallback
from feint.threat_models import ThreatModel, broadcast_rows

NO_START_NOTE = (
    "{count:,} of the images had no starting image that meets the criterion, "
    "which a decision-based attack needs. Pass starts (--start) or a surrogate."
)
UNCONFIRMED_NOTE = (
    "{count:,} of the failed images fooled the model in some draws, but not significantly more than half "
    "within the budget. They are no evidence of robustness."
)


@dataclass(frozen=True)
class QueryColumns:
    """Per-image outcomes. `improvements` has pairs of a query count and a distance, and then NaN."""

    success: Tensor
    distance: Tensor
    queries: Tensor
    improvements: Tensor
    before: Tensor
    before_probabilities: Tensor
    after: Tensor
    after_probabilities: Tensor
    is_random: Tensor  # whether the image's shard found the model to be random
    lacks_start: Tensor
    is_unconfirmed: Tensor
    is_unrepeated: Tensor
    original_pixels: Pixels
    pixels: Pixels
    search_images: Pixels  # the best images before they became examples, for a retest

    def list_improvements(self) -> Tensor:
        """Return rows of an image index, a query count and a distance."""
        pairs = self.improvements.view(len(self.improvements), self.improvements.shape[1] // 2, 2)
        is_present = ~pairs[:, :, 0].isnan()
        return torch.cat([is_present.nonzero()[:, :1], pairs[is_present]], 1)


@dataclass(kw_only=True)
class QueryJob:
    """What all shards of a black-box attack share.

    Attributes:
        clean: The responses to all originals.
        stop_cause: Why the searches stopped early. Later shards then make no queries.
    """

    runner: JobRunner
    client: ModelClient
    images: ImageSet
    clean: Responses
    criterion: Misclassification
    threat_model: ThreatModel
    eps: float | None
    budget: int
    quantize: bool
    starts: Tensor | None
    ensemble: Ensemble | None
    stop_cause: str | None = field(default=None, init=False)

    def attack_shard(
        self,
        earlier: QueryColumns | None,
        indices: Tensor,
        generator: torch.Generator,
        report: ProgressCallback,
    ) -> ShardOutput:
        """With the `earlier` outcomes, retest their successes, because the model has proved to be random."""
        problem = self._create_problem(indices)
        oracle = Oracle(self.client, problem, self.clean[indices], report)
        oracle.query_counts[indices == 0] += self.client.setup_query_count
        if earlier:
            oracle.query_counts = earlier.queries[indices]
            oracle.best_images = dict(enumerate(to_float(earlier.search_images[indices])))
            oracle.distance = earlier.distance[indices]
            oracle.revoke_successes()
        starts = StartingImages(
            None if self.starts is None else self.starts[indices], self.runner.data, self.clean.labels
        )
        prior = SurrogatePrior(self.ensemble, problem, generator) if self.ensemble else None
        strategy = Strategy(oracle, generator, starts, prior)
        if len(indices) and not self.stop_cause:
            self._run_searches(strategy, torch.arange(len(indices)))
        return self._build_output(strategy)

    def list_notes(self, columns: QueryColumns) -> list[str]:
        notes = []
        if self.stop_cause:
            note = f"{self.stop_cause}, so the search stopped early. These are the best results until then."
            if count := int(columns.is_unrepeated.sum()):
                note += f" {count:,} of the successes could not be repeated, which tests for randomness."
            notes.append(note + (" The same call resumes." if self.runner.run.checkpoint else ""))
            warnings.warn(notes[0], stacklevel=4)
        elif count := int(columns.lacks_start.sum()):
            notes.append(NO_START_NOTE.format(count=count))
        if count := int(columns.is_unconfirmed.sum()):
            notes.append(UNCONFIRMED_NOTE.format(count=count))
        return [*notes, RANDOM] if columns.is_random.any() else notes

    def _create_problem(self, indices: Tensor) -> QueryProblem:
        images, originals = self.images, self.runner.load_shard(indices).pixels[:]
        parameterization: Parameterization = TensorParameterization(originals)
        if not images.are_inputs(indices.tolist()):
            sources = [images.sources[index] for index in indices.tolist()]
            parameterization = FileParameterization(originals, sources, images.preprocessing)
        terms = self.criterion[indices], self.threat_model, self.eps, self.budget, self.quantize
        return QueryProblem(parameterization, *terms)

    def _run_searches(self, strategy: Strategy, indices: Tensor) -> None:
        oracle = strategy.oracle

        def search_and_verify(is_searching: bool) -> None:
            for is_retest in (False, True):  # of the successes from before randomness was detected
                rows = indices[oracle.is_revoked] if is_retest else indices
                oracle.retest_revoked(rows)
                if is_searching and len(rows):
                    strategy.search_images(rows)
                oracle.repeat_successes(rows[oracle.is_unverified[rows]])

        try:
            search_and_verify(is_searching=True)
        except (KeyboardInterrupt, ModelFailedError) as error:
            is_failure = isinstance(error, ModelFailedError)
            self.stop_cause = f"The model failed ({error})" if is_failure else "The job was interrupted"
            with suppress(KeyboardInterrupt, ModelFailedError):
                search_and_verify(is_searching=False)

    def _build_output(self, strategy: Strategy) -> ShardOutput:
        """Build the examples of the best images, without a query."""
        oracle, output_kind = strategy.oracle, self.client.output_kind
        success, parameterization = oracle.success, oracle.problem.parameterization
        indices, responses = torch.arange(len(success)), oracle.best_responses
        images = oracle.get_best_images(indices)
        images = images.where(broadcast_rows(success, images), oracle.problem.get_images(indices))
        examples = parameterization.build_examples(images, indices)
        inputs = parameterization.compute_inputs(examples)
        responses[~success] = oracle.clean_responses[~success]
        before, after = (one.get_top_classes(output_kind) for one in (oracle.clean_responses, responses))
        improvements = [list[float]() for _ in range(len(indices) + 1)]  # `pad_sequence` needs one
        for index, query_count, distance in oracle.improvements:
            improvements[index] += query_count, distance
        rows = [torch.tensor(values, dtype=torch.float64) for values in improvements]
        columns = QueryColumns(
            success=success,
            distance=oracle.distance.where(success, 0),
            queries=oracle.query_counts,
            improvements=pad_sequence(rows, batch_first=True, padding_value=torch.nan)[:-1],
            before=before.indices,
            before_probabilities=before.probabilities,
            after=after.indices,
            after_probabilities=after.probabilities,
            is_random=torch.full_like(success, oracle.is_random),
            lacks_start=torch.isin(indices, indices.new_tensor(list(strategy.indices_without_start)))
            & ~success,
            is_unconfirmed=(oracle.test_counts > 0) & ~success,
            is_unrepeated=oracle.is_unverified & success,
            original_pixels=parameterization.originals,
            pixels=to_uint8(inputs) if self.quantize else inputs,
            search_images=to_uint8(images) if self.quantize else images,
        )
        files: list[Image.Image] = []
        if self.images.sources:
            files += map(convert_to_image, to_uint8(examples)) if isinstance(examples, Tensor) else examples
        is_stored = self.runner.run.checkpoint and not self.stop_cause
        encoded = list(map(encode_png, files)) if is_stored else files
        return ShardOutput(columns, files=encoded, is_complete=not self.stop_cause)
