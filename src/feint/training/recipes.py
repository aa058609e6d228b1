"""The defaults of `harden`, which depend on the size of `eps` relative to the images' contrast."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from feint.data.dataset import Data
from feint.data.selection import sample_stratified
from feint.models.classifier import as_classifier
from feint.rng import create_generator
from feint.threat_models import ThreatModel, compute_l2_norm
from feint.training.weight_updates import OptimizerConfig

# Budgets relative to the contrast: 8/255 is 0.15 on CIFAR-10, and 0.3 is 1.0 on MNIST.
MAX_ONE_STEP_BUDGET, MIN_THRESHOLDING_BUDGET = 0.2, 0.6
MAX_MEASURED_IMAGES = 128
# By optimizer: the `lr` for small models, and the exponent by which it falls with the weight count.
LEARNING_RATES = {"muon": (7e-3, 0.25), "adam": (1e-2, 0.75), "sgd": (0.1, 0.0)}
WEIGHT_DECAYS = {"muon": 0.1, "adam": 0.1, "sgd": 5e-4}


@dataclass(frozen=True)
class Recipe:
    """Default hyperparameters. `OptimizerConfig`, `Schedule` and `AdversarialLoss` describe most fields.

    Attributes:
        epochs: The length of the run, if that gives `min_steps` or more.
        max_weight_count: Above it, `lr` is lowered: an update of one size changes a larger model more.
    """

    epochs: int
    batch_size: int = 64
    min_steps: int = 1000
    max_weight_count: float = 250_000
    decay: str = "cosine"
    warmup_fraction: float = 0.1
    updates: OptimizerConfig = field(default_factory=OptimizerConfig)
    augment: Any = "none"
    method: str | None = None
    attack_steps: int = 4
    betas: dict[str, float] = field(default_factory=lambda: {"trades": 3.0})
    secant_gradients: bool = False
    eps_multiplier: float = 1.25

    def compute_step_count(self, epochs: float | None, image_count: int, batch_size: int) -> int:
        steps_per_epoch = max(1, image_count // batch_size)
        if epochs:
            return math.ceil(epochs * steps_per_epoch)
        return max(self.min_steps, self.epochs * steps_per_epoch)

    def compute_lr(self, model: nn.Module, optimizer: str) -> float:
        weight_count = max(1, sum(weight.numel() for weight in as_classifier(model).parameters()))
        lr, exponent = LEARNING_RATES[optimizer]
        return lr * min(1.0, float((self.max_weight_count / weight_count) ** exponent))


CERTIFIED_RECIPE = Recipe(
    epochs=38,
    batch_size=128,
    max_weight_count=1_250_000,
    updates=OptimizerConfig(betas=(0.9, 0.95)),  # the gradient's scale changes as the budget grows
    eps_multiplier=1.05,
)
_ADVERSARIAL_RECIPE = Recipe(
    epochs=10,
    decay="linear",
    warmup_fraction=0.05,
    updates=OptimizerConfig("muon", WEIGHT_DECAYS["muon"], betas=(0.9, 0.99), weight_average=0.05),
    augment="auto",
    method="pgd",
    betas={"trades": 3.0, "one-step": 0.25},
    eps_multiplier=1.0,
)


def select_recipe(against: str, data: Data, threat_model: ThreatModel, eps: float) -> Recipe:
    if against == "certified":
        return CERTIFIED_RECIPE
    recipe = _ADVERSARIAL_RECIPE
    # The thresholds were measured under the built-in norms, so another gets the multi-step attack.
    budget = (
        measure_relative_budget(data, threat_model, eps)
        if threat_model.is_built_in and not threat_model.is_sparse
        else math.nan
    )
    is_large = budget >= MIN_THRESHOLDING_BUDGET and threat_model.is_elementwise
    if against == "per-image":
        recipe = replace(recipe, eps_multiplier=1.25, secant_gradients=True) if is_large else recipe
        return replace(recipe, method="one-step") if budget <= MAX_ONE_STEP_BUDGET else recipe
    recipe = replace(recipe, epochs=6, method=None, attack_steps=1, eps_multiplier=1.15)
    if is_large:
        # Not for per-image training, where the model learns to read the attack's own trace in the background.
        updates = replace(recipe.updates, input_sparsity=0.2)
        return replace(recipe, updates=updates, betas={"universal": 3.0})
    return recipe


def measure_relative_budget(data: Data, threat_model: ThreatModel, eps: float) -> float:
    """Return the length of a full-size perturbation, over that of an image minus its mean level."""
    images = sample_stratified(data, MAX_MEASURED_IMAGES).images.float()
    gradient = torch.randn(images[:1].shape, generator=create_generator(0))
    direction = threat_model.compute_steepest_direction(gradient)
    contrast = compute_l2_norm(images - images.mean((1, 2, 3), keepdim=True)).mean()
    return float(eps * compute_l2_norm(direction) / contrast)
