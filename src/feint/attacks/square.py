"""Square Attack (Andriushchenko et al. 2020): a score-based random search."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from feint.attacks.geometry import has_standard_geometry
from feint.attacks.loop import get_read_back_interval
from feint.devices import move_to_device
from feint.optimizers import select_rows
from feint.rng import sample_uniform, select_generator
from feint.threat_models import TINY, ThreatModel, broadcast_rows

# Maps image indices and candidate images to margins. A positive margin ends that image's search.
MarginFunction = Callable[[Tensor, Tensor], Tensor]

INITIAL_AREA_FRACTION = 0.8  # of the image that a window covers
AREA_HALVING_POINTS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # fractions of the query budget
MAX_PARALLEL_PROPOSALS = 8
INITIAL_BUMP_COUNT = 25


def run_square_attack(
    images: Tensor,
    compute_margins: MarginFunction,
    threat_model: ThreatModel,
    proposals: "SquareProposals",
    query_count: int,
    start: Tensor | None = None,
    batch_size: int = 1,
    mask: Tensor | None = None,
    confirm_margins: Callable[[Tensor], Tensor] = lambda margins: margins,
    schedule_length: int | None = None,
) -> Tensor:
    """Search for a perturbation with a positive margin, keeping each proposal that does not lower it.

    Args:
        images: The `[N, C, H, W]` original images.
        compute_margins: Evaluates every candidate.
        threat_model: Projects the proposals.
        proposals: The proposal distribution, which holds `eps`.
        query_count: The maximum number of candidates per image.
        start: The initial perturbations; by default, `proposals` samples them.
        batch_size: Several proposals per image are evaluated at once to fill a batch of this size.
        mask: True where pixels of `images` may change.
        confirm_margins: In a read-back, maps each image's highest margin to 0 if it is a false success.
        schedule_length: The query count that the window sizes are planned for, if not `query_count`.

    Returns:
        Each image's highest margin.
    """

    def evaluate(indices: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        originals, eps = images[indices], delta.new_full((len(indices),), proposals.eps)
        delta = delta if mask is None else delta * mask[indices]
        if threat_model.is_elementwise:
            # A clipped pixel keeps its sign, so that the next proposal tries the opposite one.
            delta = threat_model.project_onto_ball(delta, eps)
        else:
            delta = threat_model.project_perturbation(delta, eps, originals)
        return delta, compute_margins(indices, originals.add_(delta).clamp_(0, 1))

    active, used_count = torch.arange(len(images), device=images.device), 1
    delta, best_margins = evaluate(active, proposals.sample_initial() if start is None else start.clone())
    interval = get_read_back_interval(images.device)
    for step in itertools.count():
        if step % interval == 0 or used_count >= query_count:
            best_margins = confirm_margins(best_margins)
            if used_count >= query_count or not len(active := active[best_margins[active] <= 0]):
                break
        copy_count = max(1, min(batch_size // len(active), MAX_PARALLEL_PROPOSALS, query_count - used_count))
        indices, side = (
            active.repeat(copy_count),
            proposals.get_side(used_count, schedule_length or query_count),
        )
        candidates, margins = evaluate(indices, proposals.sample_next(delta[indices], side))
        margins, best_copies = margins.view(copy_count, -1).max(0)
        candidates = candidates[best_copies * len(active) + torch.arange(len(active), device=images.device)]
        is_accepted = margins >= best_margins[active]  # accepting ties crosses plateaus
        delta[active] = select_rows(is_accepted, candidates, delta[active])
        best_margins[active] = margins.where(is_accepted, best_margins[active])
        used_count += copy_count
    return best_margins


class SquareProposals:
    """For an elementwise threat model: vertical stripes, then windows of one color."""

    def __init__(self, images: Tensor, eps: float, generator: torch.Generator) -> None:
        self.shape, self.device, self.eps = images.shape, images.device, eps
        self.generator = select_generator(generator, images.device)

    def get_side(self, step: int, query_count: int) -> int:
        """Return the window's side in pixels after `step` of `query_count` queries."""
        halving_count = sum(step > point * query_count for point in AREA_HALVING_POINTS)
        return self.get_side_for_area(INITIAL_AREA_FRACTION / 2**halving_count)

    def get_side_for_area(self, fraction: float) -> int:
        return min(max(1, round(math.sqrt(fraction * self.shape[2:].numel()))), *self.shape[2:])

    def sample_initial(self) -> Tensor:
        count, channels, _, width = self.shape
        return (self.eps * self.sample_signs(count, channels, 1, width)).expand(self.shape).clone()

    def sample_next(self, delta: Tensor, side: int) -> Tensor:
        """Return a variation of each perturbation. It may modify `delta`."""
        window = self.sample_windows(len(delta), side)[0]
        color = self.sample_signs(len(delta), self.shape[1], 1, 1)
        is_unchanged = ((delta * color >= 0) | ~window).flatten(1).all(1)
        color = torch.where(broadcast_rows(is_unchanged, color), -color, color)
        return torch.where(window, self.eps * color, delta)

    def sample_signs(self, *shape: int) -> Tensor:
        return self._sample_integers(2, shape) * 2.0 - 1

    def sample_windows(self, count: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return masks of random square windows, and the y and x offsets from their centers."""

        def sample_offsets(size: int) -> Tensor:
            corners = self._sample_integers(size - side + 1, (count, 1))
            return torch.arange(size, device=self.device) - corners - (side - 1) / 2

        y, x = sample_offsets(self.shape[2])[:, None, :, None], sample_offsets(self.shape[3])[:, None, None]
        return (y.abs() < side / 2) & (x.abs() < side / 2), y, x

    def _sample_integers(self, bound: int, shape: tuple[int, ...]) -> Tensor:
        values = torch.randint(bound, shape, generator=self.generator, device=self.generator.device)
        return move_to_device(values, self.device)


class BumpProposals(SquareProposals):
    """For a Euclidean norm: clears one window, and spends the freed budget on bumps in another."""

    def __init__(
        self, images: Tensor, eps: float, generator: torch.Generator, threat_model: ThreatModel
    ) -> None:
        super().__init__(images, eps, generator)
        self.threat_model = threat_model

    def sample_initial(self) -> Tensor:
        side = max(1, min(self.shape[2:]) // 5)
        bumps = (self._sample_bumps(self.shape[0], side)[0] for _ in range(INITIAL_BUMP_COUNT))
        return self.eps * self.threat_model.compute_steepest_direction(sum(bumps, torch.zeros(())))

    def sample_next(self, delta: Tensor, side: int) -> Tensor:
        normalize = self.threat_model.compute_steepest_direction
        bumps, window = self._sample_bumps(len(delta), min(max(3, side), *self.shape[2:]))
        kept = delta * ~(window | self.sample_windows(len(delta), side)[0])
        free_norm = (self.eps**2 - self.threat_model.compute_norm(kept).square()).clamp_min(0).sqrt()
        direction = normalize(normalize(bumps) + normalize(delta * window))
        return kept + broadcast_rows(free_norm, delta) * direction

    def _sample_bumps(self, count: int, side: int) -> tuple[Tensor, Tensor]:
        """Return pairs of adjacent peaks of opposite sign, and their windows."""
        window, y, x = self.sample_windows(count, side)
        is_vertical = self.sample_signs(count, 1, 1, 1) > 0
        along, across = torch.where(is_vertical, y, x), torch.where(is_vertical, x, y)
        height = self._compute_heights(along, across, side) * window
        return height * self.sample_signs(count, self.shape[1], 1, 1), window

    def _compute_heights(self, along: Tensor, across: Tensor, side: int) -> Tensor:
        distance = torch.maximum((along.abs() - side / 4).abs(), across.abs())
        return (along + TINY).sign() / (1 + distance).square()


class StandardBumpProposals(BumpProposals):
    """With the paper's odd windows and sharper peaks, for the standard AutoAttack."""

    def sample_next(self, delta: Tensor, side: int) -> Tensor:
        return super().sample_next(delta, min(max(3, side) | 1, *self.shape[2:]))

    def _compute_heights(self, along: Tensor, across: Tensor, side: int) -> Tensor:
        row, column, half = along + (side - 1) / 2, across + (side - 1) / 2, side // 2
        is_first = row < half
        peak_row = torch.where(is_first, half // 2, half + (side - half) // 2)
        distance = torch.maximum((row - peak_row).abs(), (column - half).abs())
        # Approximates the paper's sum of 1/k² for k from distance + 1 to half + 1.
        return (1 / (distance + 0.6) - 1 / (half + 1.5)) * torch.where(is_first, 1, -1)


class SteepestProposals(BumpProposals):
    """For any norm: adds a steepest step along random bumps. The projection restores the budget."""

    def sample_initial(self) -> Tensor:
        return self.sample_next(torch.zeros(self.shape, device=self.device), min(self.shape[2:]))

    def sample_next(self, delta: Tensor, side: int) -> Tensor:
        direction = self.threat_model.compute_steepest_direction(self._sample_bumps(len(delta), side)[0])
        length = self.eps * move_to_device(sample_uniform(self.generator, len(delta)), self.device)
        length = length.minimum(1 / direction.flatten(1).abs().amax(1))  # no pixel can change by more than 1
        return delta + broadcast_rows(length, delta) * direction


class PixelProposals(SquareProposals):
    """For L1 and L0: replaces some pixels with random ones at 0 or 1, as Sparse-RS (Croce et al. 2022)."""

    def sample_initial(self) -> Tensor:
        return self._sample_pixels(self.shape[0], self.eps)

    def sample_next(self, delta: Tensor, side: int) -> Tensor:
        count = max(1.0, self.eps * side**2 / self.shape[2:].numel() / 2)
        is_kept = move_to_device(sample_uniform(self.generator, len(delta), 1, *self.shape[2:]), self.device)
        pixels = self._sample_pixels(len(delta), count)
        return pixels.where(pixels != 0, delta * (is_kept * self.eps >= count))

    def _sample_pixels(self, row_count: int, pixel_count: float) -> Tensor:
        area = self.shape[2:].numel()
        positions = self._sample_integers(area, (row_count, 1, min(math.ceil(pixel_count), area)))
        values = self.sample_signs(row_count, self.shape[1], positions.shape[2])
        pixels = values.new_zeros(row_count, self.shape[1], area).scatter_(
            2, positions.expand_as(values), values
        )
        return pixels.view(row_count, *self.shape[1:])


def create_proposals(
    threat_model: ThreatModel, images: Tensor, eps: float, generator: torch.Generator
) -> SquareProposals:
    """Return the proposal distribution that suits `threat_model`."""
    if threat_model.is_elementwise:
        return SquareProposals(images, eps, generator)
    if threat_model.is_sparse:
        return PixelProposals(images, eps, generator)
    proposals_class = BumpProposals if has_standard_geometry(threat_model, images) else SteepestProposals
    return proposals_class(images, eps, generator, threat_model)
