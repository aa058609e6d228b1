"""Standard AutoAttack (Croce and Hein 2020)."""

import copy

import torch
from pyautoattack import AutoAttack

from benchmarks.common.scoring import predict_classes


def prepare_model(model):
    """Return a frozen channels-last copy, which is the baselines' fastest form."""
    return copy.deepcopy(model).eval().requires_grad_(False).to(memory_format=torch.channels_last)


def run_autoattack(model, data, eps, norm="linf", *, seed=0, batch_size=125, only=None):
    device = next(model.parameters()).device
    attack = AutoAttack(model, eps=eps, norm=norm.capitalize(), seed=seed, device=device)
    attack.attacks_to_run = [only] if only else attack.attacks_to_run
    return attack.run_standard_evaluation(data.images.contiguous(), data.labels, batch_size=batch_size)[
        0
    ].cpu()


def find_robust_images(model, data, eps, only=None):
    model = prepare_model(model)
    return predict_classes(model, run_autoattack(model, data, eps, only=only)) == data.labels
