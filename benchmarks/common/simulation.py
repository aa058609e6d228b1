"""A printer and a camera that share no code with feint's transformations."""

import io
import random

import numpy as np
from PIL import Image, ImageChops, ImageFilter

# How much of red, green and blue light a full layer of cyan, magenta and yellow ink lets through.
INKS = np.array([[0.15, 0.72, 0.92], [0.90, 0.18, 0.62], [0.99, 0.94, 0.16]])


def simulate_printer(photo):
    """Impure inks that spread, on tinted paper. It shares no code or formula with feint's transforms."""
    cover = 1 - np.asarray(photo.convert("RGB")) / 255
    black = cover.min(2, keepdims=True)
    cover, gain = (cover - black) / (1.001 - black), random.uniform(0, 0.5)
    cover, black = (part + gain * part * (1 - part) for part in (cover, black))
    light = (1 - cover[..., None] * (1 - INKS)).prod(2) * (1 - black * random.uniform(0.88, 0.97))
    paper = tuple(random.randint(low, 255) for low in (232, 228, 220))
    return ImageChops.multiply(
        Image.fromarray((255 * light).round().astype(np.uint8)), Image.new("RGB", photo.size, paper)
    )


def simulate_camera(photo):
    sheet = photo.resize(
        [round(2 * side * zoom) for zoom in [random.uniform(0.8, 1.2)] for side in photo.size]
    )
    frame = Image.new("RGB", (2 * photo.width, 2 * photo.height))
    frame.paste(sheet, [(length - side) // 2 for length, side in zip(frame.size, sheet.size, strict=True)])
    shift = [random.uniform(-0.05, 0.05) * side for side in frame.size]
    return simulate_sensor(
        frame.rotate(random.uniform(-22.5, 22.5), Image.Resampling.BICUBIC, translate=shift).reduce(2)
    )


def simulate_sensor(frame):
    """Blur, exposure, noise and JPEG compression."""
    pixels = np.asarray(frame.filter(ImageFilter.GaussianBlur(random.random()))) * random.uniform(0.8, 1.2)
    pixels += np.random.normal(0, random.uniform(0, 0.03 * 255), pixels.shape)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=random.randint(60, 95))
    return Image.open(file)
