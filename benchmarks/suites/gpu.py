"""Four jobs on one GPU against their baselines, and the precisions against each other.

It uses local weights and data. Seed 0 is a cold start.
"""

from functools import partial

import torch

import feint
from benchmarks.baselines import mnist_tutorial, pgd
from benchmarks.baselines.autoattack import prepare_model, run_autoattack
from benchmarks.baselines.plain_loops import run_published_eot
from benchmarks.common.datasets import DIGIT_EPS, DIGITS_HELP, list_photos, load_digits
from benchmarks.common.measurement import time_call
from benchmarks.common.networks import load_trades_cnn
from benchmarks.common.scoring import (
    DAISY,
    check_eps,
    predict_classes,
    score_eot,
    score_universal,
    to_percent,
)
from benchmarks.suites.precision import compare_precisions

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EOT_EPS, TARGETED_EPS = 5 / 255, 4 / 255
PGD_BATCH_SIZE = 250
PRECISION_EPS, PRECISION_STEPS = 1 / 255, 5  # at which only some photos reach their targets


def compare_methods(table, run_feint, baseline_name, run_baseline, score):
    for method, run in (("feint", run_feint), (baseline_name, run_baseline)):
        timing = time_call(run)
        yield timing.build_row(table, method, score(timing.output), is_baseline=run is run_baseline)


def load_photos(options, count):
    model = feint.load_model(options.photo_model).to(DEVICE)
    files, labels, targets = list_photos(options.photos, count, split="")
    return model, feint.load_images(files, model), labels, targets


def measure_universal(options):
    net = feint.load_model("small-cnn", weights=options.plain_weights).net.to(DEVICE)
    (train, test), baseline_net = load_digits(options.digits), prepare_model(net)
    yield from compare_methods(
        "Ten universal perturbations",
        lambda: feint.universal(net, train, eps=mnist_tutorial.EPS, target="all", seed=options.seed).delta,
        "Tutorial",
        partial(
            mnist_tutorial.optimize_all_targets, baseline_net, train.images.to(DEVICE), options.baseline_steps
        ),
        lambda delta: {"Mean success (%)": score_universal(baseline_net, delta.cpu(), test).mean()},
    )


def measure_eot(options):
    model, image, _, _ = load_photos(options, 1)
    baseline_model = prepare_model(model)
    yield from compare_methods(
        "EOT on one photo",
        lambda: (
            feint.attack(
                model, image, eps=EOT_EPS, target=DAISY, survive="scale,rotate", seed=options.seed
            ).images
        ),
        "Published EOT",
        partial(run_published_eot, baseline_model, image.to(DEVICE), DAISY, EOT_EPS, options.baseline_steps),
        lambda images: {"Success (%)": score_eot(baseline_model, images[0])},
    )


def measure_targeted(options):
    model, images, labels, targets = load_photos(options, options.count)
    baseline_model = prepare_model(model)
    # Another batch size than the timed run's, so that cuDNN's plans for that run are not cached.
    step_count, step_size = pgd.tune_pgd(
        baseline_model, images, targets, TARGETED_EPS, PGD_BATCH_SIZE // 2, 40
    )

    def score(adversarial):
        check_eps(adversarial, images, TARGETED_EPS)
        return {"Success (%)": to_percent(predict_classes(baseline_model, adversarial) == targets)}

    yield from compare_methods(
        f"{len(images):,} photos to their targets",
        lambda: feint.attack(model, images, labels, eps=TARGETED_EPS, target=targets).images,
        "torchattacks' PGD",
        partial(
            pgd.run_targeted_pgd,
            baseline_model,
            images,
            targets,
            TARGETED_EPS,
            step_count,
            step_size,
            PGD_BATCH_SIZE,
        ),
        score,
    )


def measure_audit(options):
    net, data = (
        load_trades_cnn(options.trades_weights).to(DEVICE),
        load_digits(options.digits)[1][: options.count],
    )
    baseline_net = prepare_model(net)

    def score(adversarial):
        check_eps(adversarial, data.images, DIGIT_EPS)
        return {"Robust": (predict_classes(baseline_net, adversarial) == data.labels).sum()}

    yield from compare_methods(
        f"Audit of {len(data):,} digits",
        lambda: feint.audit(net, data, eps=DIGIT_EPS, seed=options.seed).images,
        "AutoAttack",
        partial(run_autoattack, baseline_net, data, DIGIT_EPS, seed=options.seed, batch_size=len(data)),
        score,
    )


def measure_precisions(options):
    model, images, labels, targets = load_photos(options, options.count)

    def count_successes():
        result = feint.attack(model, images, labels, eps=PRECISION_EPS, target=targets, steps=PRECISION_STEPS)
        return result, int(result.success.sum())

    feint.attack(model, images, labels, eps=PRECISION_EPS, steps=1)  # so that the first is no cold start
    yield from compare_precisions("Precisions", count_successes, ["float32", "fp16", "bf16"])


JOBS = {
    "universal": measure_universal,
    "eot": measure_eot,
    "targeted": measure_targeted,
    "audit": measure_audit,
    "precision": measure_precisions,
}


def add_arguments(parser):
    parser.add_argument("--digits", default="mnist-sample", help=DIGITS_HELP)
    parser.add_argument("--plain-weights", required=True, help="weights of small-cnn")
    parser.add_argument("--trades-weights", required=True, help="weights of the TRADES MNIST model")
    parser.add_argument("--photos", required=True, help="a directory with index.csv")
    parser.add_argument("--photo-model", required=True, help="a timm directory of MobileNetV2")
    parser.add_argument("--count", type=int, default=1000, help="images for targeted and audit")
    parser.add_argument("--baseline-steps", type=int, default=300, help="for universal and eot")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))


def run_suite(options):
    # Load the CUDA context, cuDNN, cuBLAS and torch's lazy imports outside all timings.
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(8, 2)).to(DEVICE)
    net(torch.rand(2, 3, 3, 3, device=DEVICE)).sum().backward()
    torch.optim.Adam(net.parameters()).step()
    for name in options.only:
        yield from JOBS[name](options)
