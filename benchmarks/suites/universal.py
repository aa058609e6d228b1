"""Universal perturbations for all ten digit classes at eps=0.35, against the tutorial's search and ART."""

import torch

import feint
from benchmarks.baselines import art_attacks, mnist_tutorial
from benchmarks.baselines.mnist_tutorial import EPS
from benchmarks.common.datasets import DIGITS_HELP, load_digits
from benchmarks.common.measurement import Row, time_call
from benchmarks.common.networks import load_small_cnn
from benchmarks.common.scoring import check_eps, predict_classes, score_universal, to_percent

STEP_COUNTS = (16, 20, 24, 28, 32, 40, 50, 70, 100, 150)


def add_arguments(parser):
    parser.add_argument("data", help=DIGITS_HELP)
    parser.add_argument("--weights", help="for small-cnn; without them, it is trained first")
    parser.add_argument("--baseline-steps", type=int, default=300)


def run_suite(options):
    train, test = load_digits(options.data)
    train = train[:55_000]
    net, images = load_small_cnn(options.weights, train).requires_grad_(False), train.images

    def run_feint(steps=None):
        return feint.universal(net, train, eps=EPS, target="all", steps=steps, seed=options.seed).delta

    def run_art():
        sample = images[: options.baseline_steps]
        return torch.stack(
            [art_attacks.run_universal(net, sample, 10, target, EPS, 0.1, 3) for target in range(10)]
        )

    def build_row(method, timing, values=None):
        check_eps(timing.output, 0, EPS)
        rates = score_universal(net, timing.output, test)
        values = {
            "Mean success (%)": rates.mean(),
            "Worst class minus tutorial": (rates - baseline_rates).min(),
        } | (values or {})
        return timing.build_row("All ten targets", method, values, is_baseline=timing is baseline)

    default = time_call(run_feint)
    baseline = time_call(mnist_tutorial.optimize_all_targets, net, images, options.baseline_steps)
    baseline_rates = score_universal(net, baseline.output, test)
    for steps in STEP_COUNTS:
        matching = time_call(run_feint, steps)
        if (score_universal(net, matching.output, test) >= baseline_rates).all():
            break
    yield build_row("feint", default)
    yield build_row("feint, minimum matching steps", matching, {"Steps": steps})
    yield build_row("Tutorial", baseline)
    yield build_row("ART", time_call(run_art))

    delta = feint.universal(net, train, eps=EPS, target=3, method="adam", penalty=0.02).delta[0]
    accuracy = to_percent(predict_classes(net, (test.images + delta).clamp(0, 1)) == test.labels)
    yield Row("The tutorial's settings for class 3", "feint", {"Accuracy (%)": accuracy})
