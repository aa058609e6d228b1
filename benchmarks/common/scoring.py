"""Measures of attack strength that share no code with feint."""

import math
import random

import torch
import torchvision.transforms.functional as TF
from PIL import Image

DAISY = 985


def predict_classes(model, images, batch_size=100):
    device = next(model.parameters()).device
    with torch.no_grad():
        return torch.cat([model(batch.to(device)).argmax(1).cpu() for batch in images.split(batch_size)])


def to_percent(outcomes):
    return 100 * float(outcomes.float().mean())


def to_pil_image(image):
    return TF.to_pil_image((image * 255).round().byte())


def compute_distances(adversarial, images, norm):
    return (adversarial - images).flatten(1).norm(2 if norm == "l2" else math.inf, dim=1)


def check_eps(adversarial, images, eps, norm="linf"):
    distance = float(compute_distances(adversarial, images, norm).max())
    assert distance <= eps * (1 + 1e-5) + 1e-6, f"a perturbation of norm {distance} exceeds eps={eps}"


def score_universal(model, delta, test):
    """Return, per target class, the percentage of the other classes' images that `delta` moves to it."""
    rates = []
    for target, perturbation in enumerate(delta):
        predictions = predict_classes(model, (test.images + perturbation).clamp(0, 1))
        rates.append(to_percent(predictions[test.labels != target] == target))
    return torch.tensor(rates)


def score_eot(model, image, sample_count=300):
    """Return the percentage of random Pillow scalings and rotations of `image` that are a daisy."""
    photo, transformed = to_pil_image(image), []
    for _ in range(sample_count):
        size, frame = random.randint(200, 223), Image.new("RGB", (224, 224))
        frame.paste(photo.resize((size, size), Image.Resampling.BILINEAR), ((224 - size) // 2,) * 2)
        transformed.append(TF.to_tensor(frame.rotate(random.uniform(-45, 45), Image.Resampling.BILINEAR)))
    return to_percent(predict_classes(model, torch.stack(transformed), 5) == DAISY)
