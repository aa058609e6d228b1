"""A 48-pixel patch on ResNet-18 against ART's, scored on held-out photos with independent placements."""

import random

import torch
import torchvision.transforms.functional as TF
from PIL import Image

import feint
from benchmarks.baselines.art_attacks import run_patch_for_duration
from benchmarks.common.datasets import list_photos
from benchmarks.common.measurement import time_call
from benchmarks.common.networks import RESNET, load_frozen_model
from benchmarks.common.scoring import predict_classes, to_percent, to_pil_image
from benchmarks.common.simulation import simulate_printer, simulate_sensor

SIZE, MAX_ANGLE, SCALES = 48, 22.5, (0.8, 1.2)
TARGETS = (859, 1, 779, 629, 953)  # toaster, goldfish, school bus, lipstick, pineapple
STEP_COUNTS = (50, 75, 110, 160, 240, 360, 540)


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("--targets", type=int, nargs="+", default=TARGETS)
    parser.add_argument("--print", action="store_true", help="optimize for and score under printing")
    parser.add_argument("--steps", type=int, help="of three photos each, in place of the stopping rule")
    parser.add_argument("--art-seconds", type=float, help="instead, time how soon feint matches ART's patch")


def score_patch(model, patch, images, target, is_printed=False):
    generator, patch, patched = random.Random(0), to_pil_image(patch), []
    for image in images:
        side, photo = round(SIZE * generator.uniform(*SCALES)), to_pil_image(image)
        placed = (simulate_printer(patch) if is_printed else patch).convert("RGBA")
        placed = placed.resize((side, side), Image.Resampling.BICUBIC)
        placed = placed.rotate(
            generator.uniform(-MAX_ANGLE, MAX_ANGLE), Image.Resampling.BICUBIC, expand=True
        )
        photo.paste(placed, [generator.randint(0, length - placed.width) for length in photo.size], placed)
        patched.append(TF.to_tensor(simulate_sensor(photo) if is_printed else photo))
    return to_percent(predict_classes(model, torch.stack(patched), 8) == target)


def run_suite(options):
    model, (files, labels, _) = load_frozen_model(RESNET), list_photos(options.photos)
    train = feint.load_images(list_photos(options.photos, split="train")[0], model)
    test = feint.load_images(files, model)

    def run_feint(target, **arguments):
        arguments |= {"size": SIZE, "survive": "print" if options.print else None, "seed": options.seed}
        return feint.patch(model, train, target=target, **arguments).delta[0]

    def build_row(method, timing, target):
        rate = score_patch(model, timing.output, test[labels != target], target, options.print)
        table = f"A patch for {model.classes[target]}"
        return timing.build_row(table, method, {"Success (%)": rate}, is_baseline=method == "ART")

    for target in options.targets:
        if not options.art_seconds:
            arguments = {"steps": options.steps, "batch_size": 3} if options.steps else {}
            yield build_row("feint", time_call(run_feint, target, **arguments), target)
            continue
        timing = time_call(run_patch_for_duration, model, train, target, SIZE, options.art_seconds)
        yield (baseline := build_row("ART", timing, target))
        for steps in STEP_COUNTS:
            yield (
                row := build_row(f"feint, {steps} steps", time_call(run_feint, target, steps=steps), target)
            )
            if row.values["Success (%)"] >= baseline.values["Success (%)"]:
                break
