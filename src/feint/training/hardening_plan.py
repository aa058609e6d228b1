"""The arguments of `harden`: their validation, and their combination with a recipe's defaults."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from feint.errors import (
    InputError,
    check_choice,
    check_counts,
    check_fraction,
    check_non_negative,
    check_positive,
)
from feint.io.directories import PathLike
from feint.models.classifier import as_classifier
from feint.threat_models import ThreatModel
from feint.training.adversarial_loss import DEFAULT_BETAS, AdversarialLoss
from feint.training.adversarial_training import AdversarialTraining, UniversalTraining
from feint.training.augmentation import AUGMENT_NAMES, Augment
from feint.training.config import TrainingConfig
from feint.training.interval_training import IntervalTraining
from feint.training.methods import RobustTraining
from feint.training.recipes import LEARNING_RATES, WEIGHT_DECAYS, Recipe
from feint.training.schedule import Schedule
from feint.training.weight_updates import OptimizerConfig, OptimizerFactory, create_user_optimizer

PER_IMAGE_METHODS = ("pgd", "trades", "mart", "one-step")


@dataclass(frozen=True, kw_only=True)
class HardeningArguments:
    """None selects the recipe's default."""

    threat_model: ThreatModel
    eps: float
    against: str
    method: str | None
    attack_steps: int | None
    beta: float | None
    epochs: float | None
    steps: int | None
    time_budget: float | None
    optimizer: str | OptimizerFactory | None
    lr: float | None
    weight_decay: float | None
    weight_average: float | None
    batch_size: int | None
    augment: Augment | None
    validation: Any
    checkpoints: PathLike | None
    seed: int
    progress: bool

    def __post_init__(self) -> None:
        self.threat_model.check_eps(self.eps)
        check_choice("against", self.against, ("universal", "per-image", "certified"))
        check_counts(steps=self.steps, batch_size=self.batch_size, attack_steps=self.attack_steps)
        check_positive(epochs=self.epochs, lr=self.lr, time_budget=self.time_budget)
        check_non_negative(beta=self.beta, weight_decay=self.weight_decay)
        check_fraction(weight_average=self.weight_average)
        if self.against != "per-image" and (self.method or self.attack_steps):
            raise InputError(
                f'method and attack_steps require against="per-image"; got against={self.against!r}.'
            )
        if self.method:
            check_choice("method", self.method, PER_IMAGE_METHODS)
        if self.beta is not None and (self.method or self.against) not in DEFAULT_BETAS:
            raise InputError(
                'beta requires method="trades", "mart" or "one-step", or against="universal"; '
                f"got method={self.method!r} and against={self.against!r}."
            )
        if isinstance(self.augment, str):
            check_choice("augment", self.augment, AUGMENT_NAMES)
        if isinstance(self.optimizer, str):
            check_choice("optimizer", self.optimizer, LEARNING_RATES)
        elif self.optimizer is not None and self.weight_decay is not None:
            raise InputError("weight_decay does not apply to your own optimizer; set it there.")

    def build_config(self, recipe: Recipe, model: nn.Module, image_count: int) -> TrainingConfig:
        updates, batch_size = self._build_updates(recipe), self.batch_size or recipe.batch_size
        schedule = Schedule(
            self.steps or recipe.compute_step_count(self.epochs, image_count, batch_size),
            batch_size,
            self.lr or _get_default_lr(recipe, model, updates.optimizer),
            recipe.decay,
            recipe.warmup_fraction,
            self.time_budget,
            is_step_limited=bool(self.steps or self.epochs or not self.time_budget),
        )
        method = self.method or ("pgd" if self.attack_steps else recipe.method)
        augment = recipe.augment if self.augment is None else self.augment
        augment = {True: "auto", False: "none"}[augment] if isinstance(augment, bool) else augment
        settings = {
            "against": self.against,
            "eps": float(self.eps),
            "norm": self.threat_model.name,
            "method": method,
            "steps": schedule.steps,
            "attack steps": self.attack_steps,
            "lr": schedule.lr,
            "batch_size": batch_size,
            "seed": self.seed,
            "optimizer": updates.optimizer if isinstance(updates.optimizer, str) else "your own",
            "weight decay": updates.weight_decay if isinstance(updates.optimizer, str) else None,
            "weight average": updates.weight_average,
            "augment": augment if isinstance(augment, str) else "your own",
        }
        optional = {"beta": self.beta, "time budget": self.time_budget}
        settings |= {name: value for name, value in optional.items() if value is not None}
        settings |= {} if schedule.is_step_limited else {"steps": None}
        return TrainingConfig(
            self._build_method(recipe, method),
            schedule,
            self.lr is None and isinstance(updates.optimizer, str),
            settings,
            self.seed,
            self.checkpoints,
            self.progress,
            updates,
            augment,
            self.validation,
        )

    def _build_updates(self, recipe: Recipe) -> OptimizerConfig:
        updates = recipe.updates
        if self.optimizer is not None and self.optimizer != updates.optimizer:
            decay = (
                WEIGHT_DECAYS[self.optimizer]
                if isinstance(self.optimizer, str) and updates.weight_decay
                else 0.0
            )
            # The sparsity is a multiple of Adam's step size, which other optimizers do not share.
            sparsity = updates.input_sparsity if self.optimizer == "adam" else 0.0
            updates = replace(updates, optimizer=self.optimizer, weight_decay=decay, input_sparsity=sparsity)
        given: dict[str, Any] = {"weight_decay": self.weight_decay, "weight_average": self.weight_average}
        return replace(updates, **{name: value for name, value in given.items() if value is not None})

    def _build_method(self, recipe: Recipe, method: str | None) -> RobustTraining:
        budget: dict[str, Any] = {
            "threat_model": self.threat_model,
            "eps": float(self.eps),
            "eps_multiplier": recipe.eps_multiplier,
        }
        if self.against == "certified":
            return IntervalTraining(**budget)
        loss = AdversarialLoss(
            self.eps,
            method=method or "universal",
            steps=self.attack_steps or (1 if method == "one-step" else recipe.attack_steps),
            norm=self.threat_model,
            secant_gradients=recipe.secant_gradients,
            beta=recipe.betas.get(method or "universal") if self.beta is None else self.beta,
        )
        return (AdversarialTraining if method else UniversalTraining)(loss=loss, **budget)


def _get_default_lr(recipe: Recipe, model: nn.Module, optimizer: str | OptimizerFactory) -> float:
    if isinstance(optimizer, str):
        return recipe.compute_lr(model, optimizer)
    # Empty stand-ins, since an optimizer must not touch the caller's weights.
    weights = [nn.Parameter(torch.empty_like(weight)) for weight in as_classifier(model).parameters()]
    return float(create_user_optimizer(optimizer, weights).param_groups[0]["lr"])
