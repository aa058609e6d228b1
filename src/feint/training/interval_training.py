"""Certified training by interval bound propagation (Gowal et al. 2018)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certification.graph import Ball
from feint.certification.tracing import trace_graph
from feint.certification.verifier import BoundVerifier
from feint.execution.evaluator import Evaluator
from feint.training.methods import Batch, RobustTraining
from feint.training.trainable_models import TrainableModel


@dataclass(kw_only=True)
class IntervalTraining(RobustTraining):
    """Minimizes cross-entropy at the worst-case logits that the interval bounds allow.

    Bounds cost twice a clean pass, so they cover a batch's hardest images and a sample of the rest.

    Attributes:
        clean_weight: The weight of the clean loss.
        hard_fraction: The fraction of the batch, by clean loss, that is always bounded.
        easy_stride: One in this many of the other images is bounded.
        easy_weight: The weight of those images.
    """

    metric_title = "Certified accuracy"
    delays_warmup = False

    warmup_fraction: float = 0.3
    warmup_exponent: int = 2  # an untrained network's bounds are so wide that all ReLUs would die
    clean_weight: float = 0.4
    hard_fraction: float = 0.25
    easy_stride: int = 6
    easy_weight: float = 3.0

    def check_model(self, evaluator: Evaluator, sample: Tensor) -> None:
        BoundVerifier(evaluator, sample, self.threat_model)  # refuses a model or norm without a sound bound

    def compute_loss(self, model: TrainableModel, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        images, labels = batch
        graph, logits = trace_graph(model.classifier, images)
        clean_losses = F.cross_entropy(logits, labels, reduction="none")
        hard_count = int(self.hard_fraction * len(labels))
        hard, easy = clean_losses.argsort(descending=True).tensor_split([hard_count])
        rows = torch.cat([hard, easy[:: self.easy_stride]])
        ball = Ball(images[rows], self.threat_model, self.compute_warmup_eps(progress))
        margins = graph.compute_interval_margins(graph.propagate_intervals(ball), labels[rows])
        losses = F.cross_entropy(-margins, labels[rows], reduction="none")
        robust_loss = (losses[:hard_count].sum() + self.easy_weight * losses[hard_count:].sum()) / len(labels)
        return (1 - self.clean_weight) * robust_loss + self.clean_weight * clean_losses.mean(), logits

    @torch.no_grad()
    def compute_robust_mask(self, model: TrainableModel, batch: Batch) -> Tensor:
        def certify_rows(rows: slice) -> Tensor:
            ball, labels = Ball(batch.images[rows], self.threat_model, self.eps), batch.labels[rows]
            graph, _ = trace_graph(model.classifier, ball.images)
            margins = graph.compute_interval_margins(graph.propagate_intervals(ball), labels)
            return margins.scatter(1, labels[:, None], 1).amin(1) > 0

        return torch.cat(model.evaluator.map_batches(len(batch.images), certify_rows))
