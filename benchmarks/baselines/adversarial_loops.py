"""PGD (Madry et al. 2018) and N-FGSM (de Jorge et al. 2022) training in plain PyTorch, by the clock."""

import time

import torch
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel

BATCH_SIZE = 64
PEAK_LR, WARMUP_FRACTION, RAMP_FRACTION, AVERAGE_FRACTION = 4e-3, 0.15, 0.25, 0.05


def create_optimizer(net):
    """In one-epoch trials on a smaller network, Adam was at least as good as the papers' SGD."""
    return torch.optim.AdamW(net.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)


def generate_schedule(optimizer, eps, seconds):
    """Set the learning rate by the clock, and yield the progress and the current budget."""
    start_time = time.perf_counter()
    while (progress := (time.perf_counter() - start_time) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = PEAK_LR * min(1.0, progress / WARMUP_FRACTION) * (1 - progress)
        yield progress, eps * min(1.0, 0.01 + progress / RAMP_FRACTION)


def attack_with_pgd(net, images, labels, eps, step_count=3):
    delta = torch.empty_like(images).uniform_(-eps, eps)
    for _ in range(step_count):
        direction = compute_sign_gradient(net, images + delta, labels)
        delta = (delta + 2 * eps / step_count * direction).clamp(-eps, eps)
    return (images + delta).clamp(0, 1)


def attack_with_nfgsm(net, images, labels, eps):
    start = images + torch.empty_like(images).uniform_(-eps, eps)
    return (start + eps * compute_sign_gradient(net, start, labels)).clamp(0, 1)


def compute_sign_gradient(net, images, labels):
    images = images.clamp(0, 1).requires_grad_()
    return torch.autograd.grad(F.cross_entropy(net(images), labels), images)[0].sign()


def generate_batches(data, flips):
    while True:
        for indices in torch.randperm(len(data)).split(BATCH_SIZE)[:-1]:
            images = data.take(indices)
            if flips:
                images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images, images.flip(3))
            yield images.contiguous(memory_format=torch.channels_last), data.labels[indices]


def train_for_duration(net, data, eps, seconds, attack, flips):
    optimizer, weights = create_optimizer(net), [0.0, 0.0]  # the previous progress, and the average's weight
    average = AveragedModel(net, avg_fn=lambda old, new, _: old + weights[1] * (new - old), use_buffers=True)
    schedule = generate_schedule(optimizer, eps, seconds)
    for (progress, radius), (images, labels) in zip(schedule, generate_batches(data, flips), strict=False):
        adversarial = attack(net.eval(), images, labels, radius)
        optimizer.zero_grad()
        F.cross_entropy(net.train()(adversarial), labels).backward()
        optimizer.step()
        weights[:] = progress, min(1.0, (progress - weights[0]) / AVERAGE_FRACTION)
        average.update_parameters(net)
    return average.module.eval()
