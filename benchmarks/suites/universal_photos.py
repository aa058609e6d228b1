"""A universal perturbation for an ImageNet model at eps=10/255, on inputs and on files, against ART."""

import math
import random

import timm.data
import torch
import torchvision.transforms.functional as TF
from PIL import Image, ImageOps

import feint
from benchmarks.baselines import art_attacks
from benchmarks.common.measurement import time_call
from benchmarks.common.networks import MOBILENET, load_frozen_model
from benchmarks.common.scoring import check_eps, predict_classes, to_percent, to_pil_image

EPS = 10 / 255
CALIBRATION_COUNT = 12


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("--model", default=MOBILENET)
    parser.add_argument("--target", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--art-step", type=float, default=1.0, help="as a multiple of eps; 0 skips ART")
    parser.add_argument("--files", action="store_true", help="optimize on files, and not on tensors")
    parser.add_argument("--save", help="a directory for feint's result")


def time_art(model, images, target, step_size, seconds):
    """ART has no timeout, so an untimed first run decides how many images and passes fit."""

    def run_art(image_count, pass_count):
        return art_attacks.run_universal(
            model, images[:image_count], 1000, target, EPS, step_size, pass_count
        )

    visit_count = CALIBRATION_COUNT * seconds / time_call(run_art, CALIBRATION_COUNT, 1).seconds
    pass_count = math.ceil(visit_count / len(images))
    return time_call(run_art, max(1, int(visit_count / pass_count)), pass_count)


def resize_randomly(photo):
    """Crop to an aspect ratio of up to 3:2, and resize the shorter side to 240 to 1,200 pixels."""
    ratio, side = random.uniform(1, 1.5), 240 * 5 ** random.random()
    size = [round(side * ratio), round(side)][:: random.choice((1, -1))]
    return ImageOps.fit(photo, size, Image.Resampling.LANCZOS)


def predict_files(result, model, name, photos):
    """Return the predictions for `photos`, clean and after `feint.apply`, with timm's own preprocessing."""
    net = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    applied = feint.apply(result, model, photos)
    predictions = []
    for index, photo in enumerate(photos):
        check_eps(applied.image(index)[None], TF.to_tensor(photo), EPS)
        pair = torch.stack([preprocess(photo), preprocess(to_pil_image(applied.image(index)))])
        predictions.append(predict_classes(net, pair))
    return torch.stack(predictions).T


def run_suite(options):
    model, target = load_frozen_model(options.model), options.target
    train, test = (feint.load_data(options.photos, model, split=split) for split in ("train", "test"))
    table = f"{options.model}, target {target}"

    def compute_rate(clean, predictions):
        return to_percent(
            predictions != clean if target is None else predictions[test.labels != target] == target
        )

    def score_inputs(delta):
        check_eps(delta, 0, EPS)
        clean = predict_classes(model, test.images, 4) if target is None else None
        return {
            "Success (%)": compute_rate(clean, predict_classes(model, (test.images + delta).clamp(0, 1), 4))
        }

    arguments = {"eps": EPS, "target": target, "steps": options.steps, "seed": options.seed}
    timing = time_call(feint.universal, model, train if options.files else train.drop_files(), **arguments)
    if options.save:
        timing.output.save(options.save)
    values = score_inputs(timing.output.delta[0])
    if options.files:
        photos = [Image.open(file).convert("RGB") for file in test.files.list_sources()]
        values["Reported on files (%)"] = 100 * float(timing.output.score(model, test).rate)
        for name, sized in (
            ("On files (%)", photos),
            ("At other sizes (%)", [*map(resize_randomly, photos)]),
        ):
            values[name] = compute_rate(*predict_files(timing.output, model, options.model, sized))
    yield timing.build_row(table, "feint", values)
    if options.art_step:
        images = train.images[torch.randperm(len(train))]
        timing = time_art(model, images, target, options.art_step * EPS, timing.seconds)
        yield timing.build_row(table, "ART", score_inputs(timing.output))
