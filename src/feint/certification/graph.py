"""Interval bound propagation (Gowal et al. 2018) and CROWN-IBP (Zhang et al. 2020) through a network."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certification.operators import (
    FLOAT32_UNIT_ROUNDOFF,
    Affine,
    BoundOperator,
    Convolution,
    Dense,
    Interval,
    Rounding,
)
from feint.errors import InputError
from feint.threat_models import ThreatModel
from feint.threat_models.builtin import DenseThreatModel


class UnsupportedModelError(InputError):
    """There is no sound bound for this model or threat model. `reason` is the message without `advice`."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"{reason} {advice}".strip())
        self.reason = str(InputError(reason))  # with control characters escaped


@dataclass(frozen=True)
class Ball:
    """All points in [0, 1] within `eps` of each image."""

    images: Tensor
    threat_model: ThreatModel
    eps: float

    def __post_init__(self) -> None:
        if not (self.threat_model.is_built_in and isinstance(self.threat_model, DenseThreatModel)):
            reason = f"There is no sound bound for the norm {self.threat_model.name}."
            raise UnsupportedModelError(reason, 'Pass norm="linf" or norm="l2"; audit supports any norm.')

    def __getitem__(self, rows: Tensor) -> "Ball":
        return replace(self, images=self.images[rows])

    def add_rounding_error(self) -> "Ball":
        """Return a float64 ball that also contains the boundary points after their rounding to float32."""
        error = self.threat_model.compute_norm(torch.full(self.images[:1].shape, 2 * FLOAT32_UNIT_ROUNDOFF))
        eps = self.eps * (1 + 4 * FLOAT32_UNIT_ROUNDOFF) + error.item()
        return Ball(self.images.double(), self.threat_model, eps)


@dataclass(frozen=True)
class Node:
    operator: BoundOperator
    inputs: tuple[int, ...]  # the indices of the values that it sums: 0 is the image, and node n writes n + 1

    def sum_inputs(self, intervals: list[Interval]) -> Interval:
        total, *others = (intervals[index] for index in self.inputs)
        for other in others:
            total = Interval(total.center + other.center, total.radius + other.radius)
        return total


@dataclass(frozen=True)
class BoundGraph:
    """A network whose last node writes the logits. `rounding` is None in training, which proves nothing."""

    nodes: list[Node]
    rounding: Rounding | None

    def propagate_intervals(self, ball: Ball) -> list[Interval]:
        """Return bounds on the image and on the output of every node."""
        images, eps = ball.images, ball.eps
        intervals = [Interval.from_bounds((images - eps).clamp_min(0), (images + eps).clamp_max(1))]
        l2_bounds = {}
        if not ball.threat_model.is_elementwise:
            l2_bounds[0] = _L2Bound(images, torch.full_like(images, eps**2), torch.zeros_like(images))
        for node in self.nodes:
            operator, inputs = node.operator, node.sum_inputs(intervals)
            l2_bound = l2_bounds.get(node.inputs[0])
            outputs = operator.forward(inputs, self.rounding)
            if l2_bound and isinstance(operator, Affine) and not operator.mixes_elements:
                l2_bounds[len(intervals)] = l2_bound.propagate(operator, inputs, self.rounding)
            elif l2_bound and isinstance(operator, Dense | Convolution):
                outputs = l2_bound.propagate(operator, inputs, self.rounding).intersect(outputs)
            intervals.append(outputs)
        return intervals

    def compute_interval_margins(self, intervals: list[Interval], labels: Tensor) -> Tensor:
        """Return `[N, classes]` lower bounds on the label's logit minus each logit; 0 for the label."""
        logits, last, columns = intervals[-1], self.nodes[-1], labels[:, None]
        center = logits.center.gather(1, columns) - logits.center
        radius = logits.radius.gather(1, columns) + logits.radius
        if isinstance(last.operator, Dense):  # the logits share their inputs, so bound the difference itself
            inputs, weight = last.sum_inputs(intervals), last.operator.weight.to(center)
            error = last.operator.propagate_radius(torch.zeros_like(inputs.radius), inputs, self.rounding)
            joint_radius = torch.einsum("nkh,nh->nk", (weight[labels, None] - weight).abs(), inputs.radius)
            radius = radius.minimum(joint_radius + error.gather(1, columns) + error)
        return (center - radius).scatter(1, columns, 0)

    def compute_linear_margins(
        self, ball: Ball, intervals: list[Interval], labels: Tensor, competing_classes: Tensor, adaptive: bool
    ) -> Tensor:
        """Return per row a lower bound on the margin over one class, from a backward linear relaxation."""
        assert self.rounding is not None
        class_count = intervals[-1].center.shape[1]
        difference = F.one_hot(labels, class_count) - F.one_hot(competing_classes, class_count)
        slopes, bound = {len(self.nodes): difference.to(ball.images)}, ball.images.new_zeros(len(labels))
        for output, node in reversed(list(enumerate(self.nodes, 1))):
            inputs = node.sum_inputs(intervals)
            slope, offset = node.operator.backward(slopes.pop(output), inputs, self.rounding, adaptive)
            bound += offset
            for index in node.inputs:
                slopes[index] = slopes[index] + slope if index in slopes else slope
        return bound + ball.threat_model.minimize_linear(slopes[0], ball.images, ball.eps)


@dataclass(frozen=True)
class _L2Bound:
    """Each value is within `√squared_radius + error` of `center`.

    An L2 ball is far smaller than its bounding box, which tightens the first operator that mixes pixels.
    """

    center: Tensor
    squared_radius: Tensor
    error: Tensor

    def propagate(self, operator: Affine, inputs: Interval, rounding: Rounding | None) -> "_L2Bound":
        squared_radius = operator.apply_linear(self.squared_radius, torch.square)
        error = operator.propagate_radius(self.error, inputs, rounding)
        return _L2Bound(operator.apply(self.center), squared_radius, error)

    def intersect(self, interval: Interval) -> Interval:
        radius = self.squared_radius.clamp_min(1e-30).sqrt() + self.error  # sqrt has no gradient at 0
        lower, upper = self.center - radius, self.center + radius
        return Interval.from_bounds(interval.lower.maximum(lower), interval.upper.minimum(upper))
