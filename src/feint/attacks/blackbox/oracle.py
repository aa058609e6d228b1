"""The only access of a search to the model: it counts queries, enforces the budget and marks successes."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.attacks.blackbox.client import ModelClient
from feint.attacks.blackbox.problem import QueryProblem
from feint.attacks.blackbox.responses import Responses
from feint.attacks.blackbox.significance import MIN_DRAWS, confirm_candidates
from feint.attacks.verification import is_within_eps
from feint.errors import InputError, format_error
from feint.io.pixels import LEVEL
from feint.threat_models import TINY

QUERIES_PER_RESERVED_QUERY, MAX_RESERVED_QUERIES = 100, 20  # the search leaves these for repeats
# A candidate that fools the model in at most half of all draws passes this many repeats in under 1% of cases.
REPEAT_COUNT = 7


class ModelFailedError(Exception):
    """A call of the model failed after the search had begun."""


class Oracle:
    """The counterpart of `CandidateTracker` for a model whose every call counts.

    The rule is that of `verify_candidates`, applied to each query's own response: the exact input of the
    example, within `eps`, beyond the rounding tolerance, and in most draws of a random model.

    Attributes:
        best_images: By image index, the nearest image that fooled the model, even if it is beyond `eps`.
        distance: Per image, the distance of its best image, or infinity.
        improvements: The image index, query count and distance of each new best image.
        is_revoked: Per image, whether its success awaits `retest_revoked`.
        is_unverified: Per image, whether its best image awaits its repeats.
    """

    def __init__(
        self,
        client: ModelClient,
        problem: QueryProblem,
        clean: Responses,
        on_progress: Callable[[float], None],
    ) -> None:
        self.client, self.problem, self.on_progress = client, problem, on_progress
        budget, image_count = problem.budget, len(clean.labels)
        if client.is_random and budget < MIN_DRAWS + 2:
            raise InputError(
                f"The model draws random numbers, so confirming a success takes {MIN_DRAWS} more queries; "
                f"got budget={budget}. Pass a budget of at least {MIN_DRAWS + 2}."
            )
        reserved = min(1 + budget // QUERIES_PER_RESERVED_QUERY, MAX_RESERVED_QUERIES)
        min_reserved = min(math.ceil(REPEAT_COUNT / max(1, image_count)), budget // 4)
        self.search_budget = budget - max(reserved, min_reserved)
        self.query_counts = torch.ones(image_count, dtype=torch.long)  # the query of the original
        self.best_images: dict[int, Tensor] = {}
        self.distance = torch.where(problem.criterion.is_adversarial(clean.labels), 0, torch.inf)
        self.clean_responses, self.best_responses = clean, clean[torch.arange(image_count)]
        self.improvements: list[tuple[int, int, float]] = []
        self.is_random = False
        self.is_revoked = torch.zeros(image_count, dtype=torch.bool)
        self.is_unverified = torch.ones(image_count, dtype=torch.bool)
        self.test_counts = torch.zeros(image_count, dtype=torch.long)  # of candidates on a random model
        self._stop_distance = problem.eps or (LEVEL if problem.quantize else 0.0)
        self._repeat_count = 0  # over all images
        if client.is_random:
            self.revoke_successes()

    @property
    def success(self) -> Tensor:
        return self._is_feasible(self.distance)

    def get_active_mask(self, indices: Tensor) -> Tensor:
        """Return which images need and may make more queries. A revoked one restarts after its retest."""
        is_finished = is_within_eps(self.distance[indices], self._stop_distance) | self.is_revoked[indices]
        return ~is_finished & (self.query_counts[indices] < self.search_budget)

    def get_active_rows(self, indices: Tensor) -> Tensor:
        return self.get_active_mask(indices).nonzero()[:, 0]

    def get_best_images(self, indices: Tensor) -> Tensor:
        """Return each index's best image, or else its original."""
        images = self.problem.get_images(indices)
        for row, index in enumerate(indices.tolist()):
            if index in self.best_images:
                images[row] = self.best_images[index]
        return images

    def query_model(self, indices: Tensor, images: Tensor) -> Tensor:
        """Query candidates, which are clamped and quantized in place. An index may occur several times.

        Returns:
            Margins that are positive where the model is fooled: ±1 if decision-based, −∞ past the budget.
        """
        query_numbers = self.query_counts[indices] + (indices[:, None] == indices).tril().sum(1)
        if not (is_allowed := query_numbers <= self.search_budget).all():
            margins = torch.full((len(indices),), -torch.inf)
            if is_allowed.any():
                margins[is_allowed] = self.query_model(indices[is_allowed], images[is_allowed])
            return margins
        images.clamp_(0, 1)
        if self.problem.quantize:
            images.mul_(255).round_().div_(255)
        responses, criterion = self._send_queries(indices, images), self.problem.criterion[indices]
        is_fooled = responses.is_adversarial(criterion)
        rows = is_fooled.nonzero()[:, 0]
        distances = self.problem.compute_distances(images[rows], indices[rows]) if len(rows) else rows
        untested: dict[int, tuple[float, int]] = {}  # by index, the nearest candidate's distance and row
        for row, distance in zip(rows.tolist(), distances.tolist(), strict=True):
            if not distance < self.distance[index := int(indices[row])]:
                continue
            if self.is_random and self._is_feasible(torch.tensor(distance)):
                is_fooled[row] = False
                untested[index] = min((distance, row), untested.get(index, (math.inf, 0)))
            else:
                self._store_best(index, images[row], responses[row], distance, int(query_numbers[row]))
        if untested:
            rows = torch.tensor([row for _, row in untested.values()])
            is_fooled[rows] = self._test_candidates(indices[rows], images[rows])
        elif not self.problem.eps:  # this search spends the whole budget, so detect randomness before its end
            self.repeat_successes(indices[query_numbers == self.search_budget // 2], max_repeats=1)
        if self.client.sees != "scores":
            return 2.0 * is_fooled - 1
        margins = responses.compute_search_margin(criterion)
        # A rejected candidate can have a positive margin, which the search must still be able to increase.
        deficits = -F.softplus(-margins) if self.is_random else margins
        return torch.where(is_fooled, margins.clamp_min(TINY), deficits.clamp(-1e30, -TINY))

    def repeat_successes(self, indices: Tensor, max_repeats: int = REPEAT_COUNT) -> None:
        """Query successes again. If a response changes, all are revoked, since the model is then random."""
        indices = successes = indices[self.success[indices]]
        for repeat in range(max_repeats):
            indices = indices[self.query_counts[indices] < self.problem.budget]
            if self.is_random or not len(indices):
                break
            # Single queries reveal a dependence on the batch: a few do with scores, and all must with labels.
            single_count = len(indices) if self.best_responses.logits is None else REPEAT_COUNT
            images = self.get_best_images(indices)
            responses = self._send_queries(indices, images, single_count if repeat == 0 else 0)
            self._repeat_count += len(indices)
            if not responses.is_consistent(self.best_responses[indices], self.problem.criterion[indices]):
                self.revoke_successes()
            elif self._repeat_count >= REPEAT_COUNT:
                indices = indices[~responses.has_equal_scores(self.best_responses[indices])]
        self.is_unverified[successes] &= max_repeats < REPEAT_COUNT

    def retest_revoked(self, indices: Tensor) -> None:
        """Restore the revoked successes that pass the significance test."""
        if len(indices := indices[self.is_revoked[indices]]):
            self.is_revoked[indices] = False
            self._test_candidates(indices, self.get_best_images(indices))

    def _is_feasible(self, distance: Tensor) -> Tensor:
        return is_within_eps(distance, self.problem.eps) if self.problem.eps else distance.isfinite()

    def _store_best(
        self, index: int, image: Tensor, response: Responses, distance: float, query_count: int
    ) -> None:
        self.best_images[index], self.best_responses[index] = image.clone(), response
        self.distance[index], self.is_unverified[index] = distance, not self.is_random
        self.improvements.append((index, query_count, distance))

    def revoke_successes(self) -> None:
        self.is_random, self.is_revoked = True, self.success
        self.distance[self.is_revoked] = math.inf
        self.improvements = [entry for entry in self.improvements if not self.is_revoked[entry[0]]]

    def _test_candidates(self, indices: Tensor, images: Tensor) -> Tensor:
        """Store the candidates that fool a random model in most draws, and return which do."""
        latest = self.clean_responses[indices]

        def draw_outcomes(rows: Tensor) -> Tensor:
            # Responses that change without a visible generator may depend on the batch, so must hold alone.
            single_count = 0 if self.client.is_random else len(rows)
            latest[rows] = responses = self._send_queries(indices[rows], images[rows], single_count)
            return self.problem.criterion[indices[rows]].is_adversarial(responses.labels)

        self.test_counts[indices] += 1
        remaining_counts = self.problem.budget - self.query_counts[indices]
        passed = confirm_candidates(draw_outcomes, self.test_counts[indices], remaining_counts)
        is_original = (images == self.problem.get_images(indices)).flatten(1).all(1)
        distances = self.problem.compute_distances(images, indices).masked_fill(is_original, 0).tolist()
        for row, index in enumerate(indices.tolist()):
            if passed[row]:
                count = int(self.query_counts[index])
                self._store_best(index, images[row], latest[row], distances[row], count)
            elif is_original[row]:  # the first response to it was atypical
                self.clean_responses[index] = latest[row]
        return passed

    def _send_queries(self, indices: Tensor, images: Tensor, single_count: int = 0) -> Responses:
        """Count and send the queries, the first `single_count` of them one at a time."""
        responses, parameterization, start = [], self.problem.parameterization, 0
        while start < len(indices):
            rows = slice(start, start + (1 if start < single_count else self.client.batch_size))
            start = rows.stop
            examples = parameterization.build_examples(images[rows], indices[rows])
            inputs = parameterization.compute_inputs(examples).clone()  # a model may modify its input
            self.query_counts.index_add_(0, indices[rows], torch.ones_like(indices[rows]))  # even if it fails
            try:
                responses.append(self.client.query_batch(inputs))
            except Exception as error:
                raise ModelFailedError(f"{type(error).__name__}: {format_error(error)}") from error
        self.on_progress(float(self.query_counts.sum()) / (len(self.query_counts) * self.problem.budget))
        return Responses.concatenate(responses)
