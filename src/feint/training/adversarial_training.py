"""`AdversarialLoss` as a training method, with the stronger attacks that validate it."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from feint.execution.backends.precision import Precision
from feint.execution.evaluator import Evaluator
from feint.io.checkpoints import State, prefix_keys, select_prefix
from feint.training.adversarial_loss import AdversarialLoss
from feint.training.methods import Batch, RobustTraining
from feint.training.perturbation_pool import PerturbationPool
from feint.training.trainable_models import TrainableModel


@dataclass(kw_only=True)
class AdversarialTraining(RobustTraining):
    """Per-image adversarial training.

    Attributes:
        loss: The loss at the start of the run. Its `eps` follows the ramp.
        max_attack_steps: The limit of `strengthen_attack`, which doubles the attack's steps.
        validation_attack_steps: The validation attack's steps, or four times the training attack's if more.
    """

    selects_weights = True
    attack_precision = Precision.COARSE

    loss: AdversarialLoss
    max_attack_steps: int = 40
    validation_attack_steps: int = 10
    _loss: AdversarialLoss = field(init=False)

    def __post_init__(self) -> None:
        self._loss = replace(self.loss, steps=self.loss.step_count)

    @property
    def passes_per_image(self) -> int:
        return super().passes_per_image + 2 * self._loss.step_count

    def prepare_evaluator(self, evaluator: Evaluator) -> None:
        evaluator.require_gradients()
        evaluator.prepare_gradients(self.attack_precision, training=True)

    def compute_loss(self, model: TrainableModel, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        self._loss.eps = self.compute_warmup_eps(progress)
        return self._loss.compute_loss(model, *batch)

    def compute_robust_mask(self, model: TrainableModel, batch: Batch) -> Tensor:
        is_robust = model.compute_correct_mask(*batch)
        steps = max(self.validation_attack_steps, 4 * self._loss.step_count)
        attacks = [AdversarialLoss(self.eps, steps=count, norm=self.threat_model) for count in (1, steps)]
        attacks += [replace(attacks[1], secant_gradients=True)] if self._loss.secant_gradients else []
        for attack in attacks:  # each runs only on the images that are still robust
            if len(rows := is_robust.nonzero()[:, 0]):
                is_robust[rows] = _compute_attacked_mask(
                    model, Batch(batch.images[rows], batch.labels[rows]), attack
                )
        return is_robust

    def compute_trained_mask(self, model: TrainableModel, batch: Batch) -> Tensor:
        method = "one-step" if self._loss.method == "one-step" else "pgd"  # TRADES does not attack the label
        return _compute_attacked_mask(
            model, batch, replace(self._loss, eps=self.eps, method=method, beta=None)
        )

    def strengthen_attack(self) -> None:
        steps = self._loss.step_count
        self._loss.steps = max(steps, min(2 * steps, self.max_attack_steps))

    def get_metadata(self) -> dict[str, int]:
        return {"attack steps": self._loss.step_count}

    def get_state(self) -> State:
        return {"attack steps": torch.tensor(self._loss.step_count)} | prefix_keys(pool=self._loss.pool.state)

    def load_state(self, state: State) -> None:
        self._loss.steps = int(state.get("attack steps", self._loss.step_count))
        self._loss.pool.state = select_prefix(state, "pool")


@dataclass(kw_only=True)
class UniversalTraining(AdversarialTraining):
    """Universal adversarial training. It validates against a new pool, by its worst perturbation.

    Attributes:
        validation_pool: Targeted perturbations with short steps are the strongest on a hardened model.
        validation_batch_size: The images in each of that pool's steps. It takes `validation_attack_steps`
            passes over the validation images.
    """

    selects_weights = False
    attack_precision = Precision.FULL
    metric_title = "Accuracy under a universal perturbation"

    validation_batch_size: int = 96
    validation_pool: PerturbationPool = field(
        default_factory=lambda: PerturbationPool(
            12, (0.15, 0.3), max_lifetime=math.inf, targeted_fraction=0.75
        )
    )

    def compute_robust_mask(self, model: TrainableModel, batch: Batch) -> Tensor:
        (images, labels), attack = batch, replace(self._loss, eps=self.eps)
        attack.pool = pool = replace(self.validation_pool, state={})
        batch_count = max(1.0, len(images) / self.validation_batch_size)
        for _ in range(round(self.validation_attack_steps * batch_count)):
            rows = torch.randperm(len(images), device=images.device)[: self.validation_batch_size]
            attack.perturb_batch(model, images[rows], labels[rows])
        masks = (
            model.compute_correct_mask((images + delta).clamp(0, 1), labels) for delta in pool.state["delta"]
        )
        return min(masks, key=lambda mask: int(mask.sum()))


def _compute_attacked_mask(model: TrainableModel, batch: Batch, loss: AdversarialLoss) -> Tensor:
    return model.compute_correct_mask(loss.perturb_batch(model, *batch)[0], batch.labels)
