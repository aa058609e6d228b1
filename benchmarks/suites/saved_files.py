"""Saved files read back by timm alone, and the time for 12-megapixel photos against small ones."""

import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import feint
from benchmarks.common.datasets import list_photos
from benchmarks.common.measurement import Row, time_call
from benchmarks.common.networks import MOBILENET, load_frozen_model
from benchmarks.common.scoring import predict_classes

EPS = 4 / 255
ATTACKS = {"4/255": {"eps": EPS}, "scale,rotate at 8/255": {"eps": 8 / 255, "survive": "scale,rotate"}}


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("--count", type=int, default=50)


def check_files(result, originals, targets):
    net = timm.create_model(f"hf-hub:{MOBILENET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    with tempfile.TemporaryDirectory() as directory:
        result.save(directory)
        saved = [Image.open(Path(directory) / file).convert("RGB") for file in result.files]
    is_target = predict_classes(net, torch.stack([transform(photo) for photo in saved]), 4) == targets
    pairs = zip(saved, originals, strict=True)
    return {
        "Files": len(saved),
        "Reported successes": result.success.sum(),
        "Confirmed by timm": is_target[result.success].sum(),
        "Largest change (levels)": max(np.abs(np.asarray(a, int) - np.asarray(b)).max() for a, b in pairs),
    }


def run_suite(options):
    model, (files, _, targets) = load_frozen_model(MOBILENET), list_photos(options.photos, options.count)
    small = [Image.open(file).convert("RGB") for file in files]
    large = [photo.resize((4000, 3000), Image.Resampling.BICUBIC) for photo in small[:4]]
    for size, sources, photos in (("299×299", files, small), ("4000×3000", large, large)):
        result = feint.attack(model, sources, eps=EPS, target=targets[: len(photos)])
        yield Row("Saved files", size, check_files(result, photos, targets[: len(photos)]))
        for name, arguments in ATTACKS.items():
            pairs = zip(photos[:4], targets.tolist(), strict=False)
            seconds = [
                time_call(feint.attack, model, photo, target=target, **arguments).seconds
                for photo, target in pairs
            ]
            yield Row(f"Per photo, {name}", size, {"Seconds": np.mean(seconds)})
