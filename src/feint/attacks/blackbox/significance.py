"""A sequential test that a candidate fools a random model in more than half of all draws.

Wald's likelihood ratio is a supermartingale while the true probability is at most 1/2, so by Ville's
inequality it ever reaches `1 / alpha` with a probability of at most `alpha`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

ERROR_PROBABILITY = 0.01  # per image, over all of its candidates
ALTERNATIVE_PROBABILITY = 0.9  # the success probability that the test confirms in the minimum draw count
MIN_LIKELIHOOD_RATIO = 0.25  # a candidate is rejected below it, which limits the queries spent on it
MAX_DRAWS = 60

_SUCCESS_EVIDENCE = math.log(2 * ALTERNATIVE_PROBABILITY)
_FAILURE_EVIDENCE = math.log(2 * (1 - ALTERNATIVE_PROBABILITY))
MIN_DRAWS = math.ceil(math.log(2 / ERROR_PROBABILITY) / _SUCCESS_EVIDENCE)  # for an image's first candidate


def confirm_candidates(
    draw_outcomes: Callable[[Tensor], Tensor], attempts: Tensor, max_draws: Tensor
) -> Tensor:
    """Return which candidates pass the test.

    Args:
        draw_outcomes: Maps candidate indices to whether one new draw of the model is fooled by each.
        attempts: Per candidate, its number among the tested candidates of its image, from 1. Attempt `n`
            gets `1 / (n (n + 1))` of `ERROR_PROBABILITY`; these fractions sum to 1.
        max_draws: Per candidate, the queries that remain in its budget.
    """
    required = (attempts * (attempts + 1) / ERROR_PROBABILITY).log()
    evidence = torch.zeros_like(required)
    for draw_count in range(MAX_DRAWS):
        can_pass = evidence + (max_draws - draw_count) * _SUCCESS_EVIDENCE >= required
        is_open = can_pass & (evidence < required) & (evidence >= math.log(MIN_LIKELIHOOD_RATIO))
        if not len(indices := is_open.nonzero()[:, 0]):
            break
        evidence[indices] += torch.where(draw_outcomes(indices), _SUCCESS_EVIDENCE, _FAILURE_EVIDENCE)
    return evidence >= required
