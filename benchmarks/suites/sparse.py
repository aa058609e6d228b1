"""Minimum L1 and L0 distances, against adversarial-library's FMN and σ-zero at 1,000 steps.

L0 counts pixels. σ-zero minimizes the number of channel values, which differs on color images.
"""

import math
from functools import partial
from pathlib import Path

import feint
from benchmarks.baselines.autoattack import prepare_model
from benchmarks.baselines.minimum_norm import fmn, sigma_zero
from benchmarks.common.measurement import time_call
from benchmarks.common.scoring import predict_classes
from benchmarks.common.zoo import TEST_HALF, ZOO, load_zoo_model

# FMN's best first step differs between models.
BASELINES = {
    "l1": {f"FMN, α={size}": partial(fmn, norm=1, steps=1000, α_init=size) for size in (0.1, 1)},
    "l0": {"σ-zero": partial(sigma_zero, num_steps=1000)},
}


def add_arguments(parser):
    parser.add_argument("inputs", help="the directory of data sets and published weights; see common/zoo.py")
    parser.add_argument("--models", nargs="+", choices=ZOO, default=list(TEST_HALF))
    parser.add_argument("--count", type=int, default=31, help="correctly classified images")
    parser.add_argument("--cache", type=Path, default=Path("build/zoo"))


def measure_model(name, options):
    model, data = load_zoo_model(name, options.cache, options.inputs)
    data = data[: 4 * options.count]
    data = data[predict_classes(model, data.images) == data.labels][: options.count]
    images, labels = data.images.contiguous(), data.labels
    for norm, baselines in BASELINES.items():
        attack = partial(feint.attack, model, images, labels, norm=norm, quantize=False)
        timings = {"feint": time_call(lambda attack=attack: attack().images)}
        timings |= {
            key: time_call(run, prepare_model(model), images, labels) for key, run in baselines.items()
        }
        for method, timing in timings.items():
            delta, success = timing.output - images, predict_classes(model, timing.output) != labels
            distances = delta.abs().sum((1, 2, 3)) if norm == "l1" else delta.any(1).sum((1, 2)).float()
            values = {
                "Median distance": distances.where(success, math.inf).median(),
                "Successes": success.sum(),
            }
            yield timing.build_row(f"{name}, {norm}", method, values, is_baseline=method in baselines)


def run_suite(options):
    for name in options.models:
        yield from measure_model(name, options)
