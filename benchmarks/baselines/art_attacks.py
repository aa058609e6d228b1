"""Attacks of the Adversarial Robustness Toolbox (ART)."""

import time

import numpy as np
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier


def wrap_model(model, shape, class_count, optimizer=None):
    loss = torch.nn.CrossEntropyLoss()
    return PyTorchClassifier(model, loss, tuple(shape), class_count, optimizer=optimizer, clip_values=(0, 1))


def encode_targets(target, count, class_count):
    return np.eye(class_count, dtype=np.float32)[[target] * count]


def run_targeted_pgd(model, images, targets, eps, step_count, step_size, batch_size):
    attack = evasion.ProjectedGradientDescent(
        wrap_model(model, images.shape[1:], 1000),
        eps=eps,
        eps_step=step_size,
        max_iter=step_count,
        targeted=True,
        batch_size=batch_size,
        verbose=False,
    )
    return torch.as_tensor(attack.generate(images.numpy(), targets.numpy()))


def run_universal(model, images, class_count, target, eps, step_size, pass_count):
    estimator = wrap_model(model, images.shape[1:], class_count)
    inner = {"eps": step_size, "targeted": target is not None}
    options = {"delta": 0.001, "max_iter": pass_count, "eps": eps}
    if target is None:
        attack = evasion.UniversalPerturbation(estimator, "fgsm", inner, verbose=False, **options)
        attack.generate(images.numpy())
    else:
        attack = evasion.TargetedUniversalPerturbation(estimator, "fgsm", inner, **options)
        attack.generate(images.numpy(), encode_targets(target, len(images), class_count))
    return torch.as_tensor(attack.noise).float().reshape(images.shape[1:])


def create_patch_attack(model, shape, class_count, size, batch_size, pass_count=1):
    """For a square patch at scales of 0.8 to 1.2 and angles within ±22.5°."""
    return evasion.AdversarialPatchPyTorch(
        wrap_model(model, shape, class_count),
        22.5,
        0.8 * size / shape[1],
        1.2 * size / shape[1],
        learning_rate=0.05,
        max_iter=pass_count,
        batch_size=batch_size,
        patch_shape=(shape[0], size, size),
        patch_type="square",
        optimizer="Adam",
        verbose=False,
    )


def run_patch_for_duration(model, images, target, size, seconds):
    attack, start_time = create_patch_attack(model, images.shape[1:], 1000, size, 4), time.perf_counter()
    while time.perf_counter() - start_time < seconds:
        batch = images[torch.randperm(len(images))[:40]]
        patch, _ = attack.generate(batch.numpy(), encode_targets(target, len(batch), 1000))
    return torch.from_numpy(patch)
