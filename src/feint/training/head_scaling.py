"""Scaling of an overconfident model's last layer before training. It changes no prediction."""

import math

import torch.nn.functional as F

from feint.data.dataset import Data
from feint.execution.evaluator import Evaluator
from feint.execution.profile import compute_relative_error
from feint.models.outputs import zero_masked_logits
from feint.training.trainable_models import copy_weights, load_weights

MAX_LOGIT_GAP, SCALED_LOGIT_GAP = 4.0, 2.0  # the median distance between an image's two largest logits
MAX_SCALING_ERROR = 0.01


def scale_head(evaluator: Evaluator, sample: Data, *, is_attacked: bool) -> float:
    """Scale the last trainable layer in place if its logits are too large to train from; return the factor.

    Confident errors give a loss that a small learning rate can lower only by destroying the features. They
    come from an attack, or from a new head with a wide initialization, as in timm's MobileNets.
    """
    assert sample.labels is not None
    logits = zero_masked_logits(evaluator.compute_logits(sample.images))
    gap = float(-logits.topk(2).values.diff().median())
    is_worse_than_chance = F.cross_entropy(logits, sample.labels) > math.log(logits.shape[1])
    layers = (list(module.parameters(recurse=False)) for module in evaluator.classifier.modules())
    head = [weights for weights in layers if weights][-1]
    if not (
        gap > MAX_LOGIT_GAP and (is_attacked or is_worse_than_chance) and all(w.requires_grad for w in head)
    ):
        return 1.0
    factor, original = SCALED_LOGIT_GAP / gap, copy_weights(evaluator.classifier)
    for weight in head:
        weight.data *= factor
    scaled = zero_masked_logits(evaluator.compute_logits(sample.images))
    # Differences, since a final log-softmax shifts each row.
    if compute_relative_error(scaled.diff(), factor * logits.diff()) <= MAX_SCALING_ERROR:
        return factor
    load_weights(evaluator.classifier, original)  # the last registered layer is not a linear head
    return 1.0
