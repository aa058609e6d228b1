"""`harden` with a user's threat model, against the exact L1 robust accuracy of a linear model."""

import pytest
import torch
from custom_components import L1
from torch import nn

import feint
from feint.training.inner_attack import InnerAttack

EPS = 0.5
GENERATOR = torch.Generator().manual_seed(0)
LABELS = torch.arange(400) % 2
# Pixel 0 is a noise-free but fragile feature. The other 15 are noisy, and robust together.
IMAGES = 0.4 + 0.2 * LABELS.view(-1, 1, 1, 1) + 0.1 * torch.randn(400, 1, 4, 4, generator=GENERATOR)
IMAGES[:, 0, 0, 0] = 0.4 + 0.2 * LABELS
TRAIN, TEST = (IMAGES[:300].clamp(0, 1), LABELS[:300]), (IMAGES[300:].clamp(0, 1), LABELS[300:])


def create_fragile_model():
    linear = nn.Linear(16, 2)
    linear.weight.data.zero_()[1, 0] = 4
    linear.bias.data = torch.tensor([0.0, -2])
    return nn.Sequential(nn.Flatten(), linear)


@torch.no_grad()
def compute_exact_robust_accuracy(model):
    """The optimal L1 attack spends its budget on the pixels in the order of their absolute weights."""
    images, signs = TEST[0].flatten(1), 2 * TEST[1] - 1
    weights = signs[:, None] * model[1].weight.diff(dim=0)
    order = weights.abs().argsort(1, descending=True)
    headroom = torch.where(weights > 0, images, 1 - images).gather(1, order)
    spent = headroom.cumsum(1).clamp_max(EPS).diff(prepend=torch.zeros(len(images), 1))
    margins = signs * model(images).diff()[:, 0] - (spent * weights.abs().gather(1, order)).sum(1)
    return float((margins > 0).float().mean())


@pytest.mark.parametrize(
    ("against", "method"), [("per-image", "pgd"), ("per-image", "trades"), ("universal", None)]
)
def test_robust_accuracy_rises_under_a_custom_norm(against, method):
    model = create_fragile_model()
    hardened = feint.harden(
        model, TRAIN, eps=EPS, norm=L1(), against=against, method=method, steps=50, lr=0.15
    )
    assert compute_exact_robust_accuracy(model) == 0
    assert compute_exact_robust_accuracy(hardened) > 0.9
    assert hardened.feint_training["settings"]["norm"] == "L1"


def test_inner_attack_uses_a_budget_of_many_pixels_in_four_steps():
    generator = torch.Generator().manual_seed(0)
    images, gradient = torch.zeros(4, 1, 28, 28), torch.randn(4, 1, 28, 28, generator=generator)
    adversarial = InnerAttack(4).perturb_batch(lambda _: gradient, images, L1(), 20)
    optimum = (-gradient).flatten(1).topk(20).values.sum(1)  # 20 black pixels become white
    assert (adversarial.sum((1, 2, 3)) <= 20.001).all()
    assert ((-gradient * adversarial).sum((1, 2, 3)) > 0.98 * optimum).all()


def test_certified_training_refuses_a_custom_norm():
    with pytest.raises(feint.InputError, match="no sound bound for the norm L1"):
        feint.harden(create_fragile_model(), TRAIN, eps=EPS, norm=L1(), against="certified")


@pytest.mark.parametrize("against", ["per-image", "universal"])
def test_norm_that_breaks_its_contract_is_named(against):
    class Unbounded(L1):
        def project_perturbation(self, delta, eps, images):
            return delta

    with pytest.raises(feint.InputError, match=r"Unbounded\.project_perturbation"):
        feint.harden(create_fragile_model(), TRAIN, eps=EPS, norm=Unbounded(), against=against)
