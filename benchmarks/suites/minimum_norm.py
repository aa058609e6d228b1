"""Minimum-norm perturbations without quantization, against adversarial-library's DDN and FMN."""

import math
from functools import partial

import feint
from benchmarks.baselines.minimum_norm import ddn, fmn
from benchmarks.baselines.pgd import run_in_batches
from benchmarks.common.datasets import list_photos
from benchmarks.common.measurement import time_call
from benchmarks.common.networks import MOBILENET, load_frozen_model
from benchmarks.common.scoring import compute_distances, predict_classes

BATCH_SIZE = 4
# The first radius and step are scaled down to the size of these perturbations.
BASELINES = {
    "l2": {"DDN": partial(ddn, init_norm=0.3, levels=None), "FMN": partial(fmn, norm=2, α_init=0.3)},
    "linf": {"FMN": partial(fmn, norm=math.inf, α_init=0.3)},
}


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--baseline-steps", type=int, default=100)


def run_suite(options):
    model = load_frozen_model(MOBILENET)
    images = feint.load_images(list_photos(options.photos, options.count)[0], model)
    labels = predict_classes(model, images)
    for norm, baselines in BASELINES.items():
        timings = {
            "feint": time_call(
                lambda norm=norm: feint.attack(model, images, labels, norm=norm, quantize=False).images
            )
        }
        for method, run in baselines.items():
            attack = partial(run, model, steps=options.baseline_steps)
            timings[method] = time_call(run_in_batches, attack, images, labels, BATCH_SIZE)
        for method, timing in timings.items():
            success = predict_classes(model, timing.output, BATCH_SIZE) != labels
            distances = compute_distances(timing.output, images, norm).where(success, math.inf)
            values = {"Median distance": distances.median(), "Successes": success.sum()}
            yield timing.build_row(
                f"{norm}, {len(images)} photos", method, values, is_baseline=method in baselines
            )
