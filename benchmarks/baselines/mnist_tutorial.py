"""Universal perturbations and immunity as in Hvass Pedersen's TensorFlow Tutorial #12 (2016)."""

import copy

import torch
import torch.nn.functional as F

EPS = 0.35
BATCH_SIZE = 64


def optimize_perturbation(net, images, target, steps, start=None):
    """Adam on cross-entropy with an L2 penalty. `net` is frozen, so no time goes to weight gradients."""
    delta = (torch.zeros_like(images[0]) if start is None else start.clone()).requires_grad_()
    optimizer = torch.optim.Adam([delta], lr=1e-2)
    targets = torch.full((BATCH_SIZE,), target, device=images.device)
    for _ in range(steps):
        batch = images[torch.randint(len(images), (BATCH_SIZE,), device=images.device)]
        loss = F.cross_entropy(net((batch + delta).clamp(0, 1)), targets) + 0.02 * delta.square().sum() / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        delta.data.clamp_(-EPS, EPS)
    return delta.detach()


def optimize_all_targets(net, images, step_count=300):
    return torch.stack([optimize_perturbation(net, images, target, step_count) for target in range(10)])


def train_sequentially(net, images, labels):
    """Two rounds per class, each 500 steps on the perturbation and 200 on the weights."""
    net = copy.deepcopy(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-4)
    for target in range(10):
        delta = None
        for _ in range(2):
            delta = optimize_perturbation(net.requires_grad_(False), images, target, 500, delta)
            net.requires_grad_()
            for _ in range(200):
                indices = torch.randint(len(images), (BATCH_SIZE,))
                optimizer.zero_grad()
                F.cross_entropy(net((images[indices] + delta).clamp(0, 1)), labels[indices]).backward()
                optimizer.step()
    return net
