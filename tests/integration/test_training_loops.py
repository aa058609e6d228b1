"""The examples for a plain loop, Lightning and Transformers' `Trainer` train a provably more robust model."""

import importlib
from pathlib import Path

import pytest
import torch
from torch import nn

import feint

EPS = 0.1
GENERATOR = torch.Generator().manual_seed(0)
LABELS = torch.arange(320) % 2
# The first three rows are noise-free features that EPS can flip. The last row is noisy but robust.
OFFSETS = torch.tensor([0.05, 0.05, 0.05, 0.25]).view(1, 1, 4, 1) * (2 * LABELS - 1).view(-1, 1, 1, 1)
NOISE = torch.randn(320, 1, 4, 4, generator=GENERATOR) * torch.tensor([0, 0, 0, 0.1]).view(1, 1, 4, 1)
DATA = feint.Data((0.5 + OFFSETS + NOISE).clamp(0, 1), LABELS)


class CenteredLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 2)
        self.linear.weight.data = 0.1 * torch.tensor([[0.0], [1]]) * (torch.arange(16) < 12)
        self.linear.bias.data.zero_()

    def forward(self, pixel_values):
        return self.linear(4 * pixel_values.flatten(1) - 2)


def compute_exact_robust_accuracy(net, model):
    signs = (2 * LABELS - 1).view(-1, 1, 1, 1)
    worst = DATA.images - EPS * signs * net.linear.weight.diff(dim=0).sign().view(1, 1, 4, 4)
    return float((model(worst.clamp(0, 1)).argmax(1) == LABELS).float().mean())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain_loop", {}),
        ("lightning_loop", {"precision": "bf16-mixed", "accelerator": "cpu", "enable_progress_bar": False}),
        ("transformers_trainer", {"bf16": True, "use_cpu": True, "disable_tqdm": True}),
    ],
)
def test_example_loop_raises_the_exact_robust_accuracy(name, options, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example, net = importlib.import_module(name), CenteredLinear()
    monkeypatch.setattr(example, "MEAN", 0.0, raising=False)
    monkeypatch.setattr(example, "STD", 1.0, raising=False)
    assert compute_exact_robust_accuracy(net, net) == 0
    torch.manual_seed(0)
    model = example.train_model(net, DATA, EPS, 8, **options)
    assert compute_exact_robust_accuracy(net, model) > 0.9
