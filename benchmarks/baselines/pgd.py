"""Targeted PGD in torchattacks, and the search for its best settings."""

import torch
import torch.nn.functional as F
import torchattacks


def run_in_batches(attack, images, labels, batch_size):
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    return torch.cat([attack(*batch).cpu() for batch in batches])


def run_targeted_pgd(model, images, targets, eps, step_count, step_size, batch_size):
    attack = torchattacks.PGD(model, eps=eps, alpha=step_size, steps=step_count, random_start=False)
    attack.set_mode_targeted_by_label(quiet=True)
    return run_in_batches(attack, images, targets, batch_size)


def tune_pgd(model, images, targets, eps, batch_size, max_step_count=100):
    """Return the minimum step count, and its step size, that reaches the most targets."""
    device = next(model.parameters()).device
    images, targets = images.to(device), targets.to(device)
    iterates, success_counts = {levels / 255: images.clone() for levels in (1, 2, 3)}, {}
    for step_count in range(max_step_count + 1):
        for step_size, iterate in iterates.items():
            success_count = 0
            for batch, batch_targets in zip(
                iterate.split(batch_size), targets.split(batch_size), strict=True
            ):
                logits = model(inputs := batch.clone().requires_grad_())
                success_count += int((logits.argmax(1) == batch_targets).sum())
                (gradient,) = torch.autograd.grad(F.cross_entropy(logits, batch_targets), inputs)
                batch -= step_size * gradient.sign()
            iterate.clamp_(images - eps, images + eps).clamp_(0, 1)
            if success_count == len(images):
                return step_count, step_size
            success_counts[step_count, step_size] = success_count
    return max(success_counts, key=success_counts.get)
