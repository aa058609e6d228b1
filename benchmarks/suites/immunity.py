"""Universal adversarial training at eps=0.35, against the tutorial's 20 rounds."""

import feint
from benchmarks.baselines import mnist_tutorial
from benchmarks.baselines.mnist_tutorial import EPS
from benchmarks.common.datasets import DIGITS_HELP, load_digits
from benchmarks.common.measurement import Row, time_call
from benchmarks.common.networks import load_small_cnn
from benchmarks.common.scoring import predict_classes, to_percent


def add_arguments(parser):
    parser.add_argument("data", help=DIGITS_HELP)
    parser.add_argument("--weights", help="for small-cnn; without them, it is trained first")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--no-baseline", action="store_true", help="compare with the initial network")


def describe_metrics(metrics):
    return {
        "Clean accuracy (%)": 100 * metrics.clean_accuracy,
        "Best target (%)": 100 * metrics.best_target,
        "Worst universal accuracy (%)": 100 * metrics.worst_accuracy,
        "Robust accuracy (%)": 100 * metrics.per_image_accuracy,
    }


def run_suite(options):
    (train, test), table = load_digits(options.data), "Universal adversarial training"
    train = train[:55_000]
    net = load_small_cnn(options.weights, train)
    timing = time_call(
        feint.harden, net, train, eps=EPS, against="universal", steps=options.steps, seed=options.seed
    )
    baseline = (
        None
        if options.no_baseline
        else time_call(mnist_tutorial.train_sequentially, net, train.images, train.labels)
    )
    comparison = feint.compare(baseline.output if baseline else net, timing.output, test, eps=EPS)

    # A search that shares no code with feint, on the target where feint's did best.
    target, model = (
        comparison.after.success.index(comparison.after.best_target),
        timing.output.requires_grad_(False),
    )
    delta = mnist_tutorial.optimize_perturbation(model, train.images, target, 1000)
    success = to_percent(
        predict_classes(model, (test.images + delta).clamp(0, 1))[test.labels != target] == target
    )
    yield timing.build_row(
        table, "feint", describe_metrics(comparison.after) | {"Tutorial's attack (%)": success}
    )
    if baseline:
        yield baseline.build_row(table, "Tutorial", describe_metrics(comparison.before), is_baseline=True)
    else:
        yield Row(table, "Initial network", describe_metrics(comparison.before))
