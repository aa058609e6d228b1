"""Certification of images, with the cheapest bound that decides each one."""

from collections.abc import Callable

import torch
from torch import Tensor

from feint.certification.graph import Ball, UnsupportedModelError
from feint.certification.tracing import get_float64_device, trace_checked_graph, trace_graph
from feint.data.dataset import Data
from feint.execution.evaluator import Evaluator
from feint.execution.profile import ModelProfile
from feint.threat_models import ThreatModel

MAX_BATCH_VALUES = 1 << 22
MIN_MARGIN = 1e-5  # a softmax can round a smaller margin to a tie
MAX_ACTIVATION = 1e30  # beyond it, the model's own sums could overflow
TRIAL_IMAGE_COUNT = 4
VACUOUS_MARGIN = -100  # in logit units


@torch.no_grad()
def are_bounds_vacuous(evaluator: Evaluator, data: Data, threat_model: ThreatModel, eps: float) -> bool:
    """Return whether the interval margins of the first few images are all far too low for a certificate."""
    assert data.labels is not None
    _check_profile(evaluator.profile)
    rows = torch.arange(TRIAL_IMAGE_COUNT) % len(data)
    ball = Ball(data.take(rows).to(evaluator.device), threat_model, eps)
    graph, _ = trace_graph(evaluator.classifier, ball.images)
    labels = data.labels[rows].to(evaluator.device)
    margins = graph.compute_interval_margins(graph.propagate_intervals(ball), labels)
    return not (margins.amin(1) > VACUOUS_MARGIN * evaluator.logit_scale).any()


def _check_profile(profile: ModelProfile) -> None:
    if profile.is_random:
        raise UnsupportedModelError("The model draws random numbers, so it has no bounds.")
    if not profile.has_exact_logits:
        raise UnsupportedModelError("Probabilities without a final softmax or sigmoid have no bounds.")


class BoundVerifier:
    """Bounds a model's margins. It raises `UnsupportedModelError` if there is no sound bound."""

    def __init__(self, evaluator: Evaluator, sample: Tensor, threat_model: ThreatModel) -> None:
        self.threat_model, self.device = threat_model, get_float64_device(evaluator.device)
        ball = self._build_ball(sample[:1], 0)
        _check_profile(evaluator.profile)
        self.graph = trace_checked_graph(evaluator.classifier, sample)
        with torch.no_grad():
            sizes = [interval.center.numel() for interval in self.graph.propagate_intervals(ball)]
        self.batch_size = max(1, MAX_BATCH_VALUES // (sum(sizes) + sizes[-1] * sizes[-2]))

    @torch.no_grad()
    def compute_margins(
        self, data: Data, eps: float, report_progress: Callable[[float], None] = lambda count: None
    ) -> Tensor:
        """Return per image a lower bound on its label's margin within `eps`. A positive one certifies it."""
        assert data.labels is not None
        margins = torch.empty(len(data), dtype=torch.float64)
        for start in range(0, len(data), self.batch_size):
            rows = slice(start, start + self.batch_size)
            ball = self._build_ball(data.take(rows), eps)
            margins[rows] = self._compute_batch_margins(ball, data.labels[rows].to(self.device)).cpu()
            report_progress(min(rows.stop, len(data)))
        return margins

    def _build_ball(self, images: Tensor, eps: float) -> Ball:
        return Ball(images.to(self.device), self.threat_model, eps).add_rounding_error()

    def _compute_batch_margins(self, ball: Ball, labels: Tensor) -> Tensor:
        intervals = self.graph.propagate_intervals(ball)
        margins = self.graph.compute_interval_margins(intervals, labels) - MIN_MARGIN
        margins.scatter_(1, labels[:, None], torch.inf)

        def tighten_margins(selected: Tensor) -> None:
            for adaptive in (False, True):  # the first suits networks trained on intervals, the second others
                pairs = (selected & (margins <= 0)).nonzero()
                for start in range(0, len(pairs), self.batch_size):
                    rows, classes = pairs[start : start + self.batch_size].T
                    subset = [interval[rows] for interval in intervals]
                    bound = self.graph.compute_linear_margins(
                        ball[rows], subset, labels[rows], classes, adaptive
                    )
                    margins[rows, classes] = margins[rows, classes].fmax(bound - MIN_MARGIN)

        # The lowest margin goes first: where it stays negative, the other classes need no backward pass.
        lowest = margins.argmin(1, keepdim=True)
        tighten_margins(torch.zeros_like(margins, dtype=torch.bool).scatter(1, lowest, True))
        tighten_margins(margins.gather(1, lowest) > 0)
        magnitudes = torch.stack([interval.magnitude.flatten(1).amax(1) for interval in intervals]).amax(0)
        return torch.where(magnitudes < MAX_ACTIVATION, margins.amin(1), -torch.inf)
