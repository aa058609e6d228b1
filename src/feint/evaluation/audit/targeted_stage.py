"""MultiTargeted PGD (Gowal et al. 2019) on the pairs of image and class that are within reach."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.evaluation.audit.gradient_stage import GradientStage
from feint.evaluation.audit.search_record import SearchRecord, StageAttack


@dataclass(frozen=True)
class RankedTargetsStage(StageAttack):
    """Ranks targets by the margin that one full step towards each reaches, and attacks the best pairs.

    That step finds the classes whose logit is low but sensitive, as MALT does (Melamed et al. 2024).

    Attributes:
        attack: The attack on a pair.
        class_count: The competing classes per image that get one step.
        reach: Pairs are attacked in order of margin, while that is above -`reach` times the largest gain.
        min_pair_count: The smallest round.
    """

    attack: GradientStage
    class_count: int = 20
    reach: float = 1.5
    min_pair_count: int = 32

    def search_images(self, record: SearchRecord, indices: Tensor) -> None:
        GradientStage(1, "zero", self.class_count, targeted=True).search_images(record, indices)
        indices = indices[~record.broken[indices]]
        margins, classes = record.class_margins[indices].topk(min(self.class_count, record.class_count - 1))
        margins, order = margins.flatten().sort(descending=True, stable=True)
        images, classes = indices[order // classes.shape[1]], classes.flatten()[order]
        round_size, start, max_gain = max(self.min_pair_count, len(indices) // 2), 0, 0.0
        stop = round_size
        while start < min(stop, len(margins)):
            pairs = torch.arange(start, min(stop, len(margins)), device=indices.device)
            if len(pairs := pairs[~record.broken[images[pairs]]]):
                self.attack.search_pairs(record, images[pairs], classes[pairs])
                gains = record.class_margins[images[pairs], classes[pairs]] - margins[pairs]
                max_gain = max(max_gain, float(gains.nan_to_num(0, 0, 0).max()))
            start, stop = stop, min(stop + 2 * round_size, int((margins >= -self.reach * max_gain).sum()))
