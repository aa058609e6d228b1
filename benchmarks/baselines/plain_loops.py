"""Baselines in plain PyTorch."""

import copy
import random

import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF


def run_published_eot(model, image, target, eps, step_count=300):
    """Athalye et al. (2018): gradient descent at 0.1, with 10 scalings and rotations per step."""

    def transform_image(image):
        size = random.randint(200, 223)
        before, after = (224 - size) // 2, 224 - size - (224 - size) // 2
        padded = F.pad(F.interpolate(image, size, mode="bilinear"), (before, after, before, after))
        return rotate_images(padded, random.uniform(-45, 45))

    adversarial, targets = image.clone().requires_grad_(), torch.full((10,), target, device=image.device)
    for _ in range(step_count):
        logits = model(torch.cat([transform_image(adversarial) for _ in range(10)]))
        (gradient,) = torch.autograd.grad(F.cross_entropy(logits, targets), adversarial)
        adversarial.data = (adversarial.data - 0.1 * gradient).clamp(image - eps, image + eps).clamp(0, 1)
    return adversarial.detach().cpu()


def rotate_images(images, angle):
    return TF.rotate(images, float(angle), TF.InterpolationMode.BILINEAR)


def run_tuned_eot(model, images, targets, eps, step_count):
    """Decaying sign steps on two rotations within ±20° each."""
    delta = torch.zeros_like(images, requires_grad=True)
    for step in range(step_count):
        rotated = torch.cat([rotate_images(images + delta, angle) for angle in 40 * torch.rand(2) - 20])
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(rotated), targets.repeat(2)), delta)
        moved = (delta - eps / 2 * (1 - step / step_count) * gradient.sign()).clamp(-eps, eps)
        delta.data = (images + moved).clamp(0, 1) - images
    return (images + delta).detach()


def run_tuned_universal(model, images, target, eps, step_count):
    """Adam with a decaying rate, on 16 images per step."""
    delta = torch.zeros_like(images[0], requires_grad=True)
    optimizer = torch.optim.Adam([delta])
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = eps * (1 - step / step_count)
        optimizer.zero_grad()
        batch = images[torch.randint(len(images), (16,))]
        F.cross_entropy(model((batch + delta).clamp(0, 1)), torch.full((16,), target)).backward()
        optimizer.step()
        delta.data.clamp_(-eps, eps)
    return delta.detach()


def train_network(model, images, labels, step_count, create_attack=None):
    """Adam with a one-cycle schedule. `create_attack(net)` gives the attack of adversarial training."""
    net = copy.deepcopy(model).requires_grad_().train()
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=step_count, pct_start=0.1)
    attack = create_attack(net) if create_attack else lambda batch, _: batch
    for indices in torch.randint(len(images), (step_count, 64)):
        loss = F.cross_entropy(net(attack(images[indices], labels[indices])), labels[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return net.eval()
