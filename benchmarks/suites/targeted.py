"""Time until every photo is its target at eps=4/255. Each baseline takes its minimum step count."""

import foolbox

import feint
from benchmarks.baselines import art_attacks, pgd
from benchmarks.common.datasets import list_photos
from benchmarks.common.measurement import time_call
from benchmarks.common.networks import MOBILENET, load_frozen_model
from benchmarks.common.scoring import check_eps, predict_classes, to_percent

EPS, BATCH_SIZE = 4 / 255, 4


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--pgd", type=int, nargs=2, metavar=("STEPS", "LEVELS"), help="skips the tuning")


def run_foolbox(model, images, targets, eps, step_count, step_size, batch_size):
    attack = foolbox.attacks.LinfPGD(abs_stepsize=step_size, steps=step_count, random_start=False)
    wrapped = foolbox.PyTorchModel(model, (0, 1))

    def attack_batch(batch, batch_targets):
        return attack.run(
            wrapped, batch, foolbox.criteria.TargetedMisclassification(batch_targets), epsilon=eps
        )

    return pgd.run_in_batches(attack_batch, images, targets, batch_size)


def run_suite(options):
    model, (files, labels, targets) = load_frozen_model(MOBILENET), list_photos(options.photos, options.count)
    images = feint.load_images(files, model)
    if not options.pgd:  # all three baselines run the same PGD from zero
        step_count, step_size = pgd.tune_pgd(model, images, targets, EPS, BATCH_SIZE)
        options.pgd = step_count, round(step_size * 255)
    step_count, levels = options.pgd
    timings = {
        "feint": time_call(lambda: feint.attack(model, images, labels, eps=EPS, target=targets).images)
    }
    baselines = {
        "torchattacks": pgd.run_targeted_pgd,
        "Foolbox": run_foolbox,
        "ART": art_attacks.run_targeted_pgd,
    }
    for method, run in baselines.items():
        timings[method] = time_call(run, model, images, targets, EPS, step_count, levels / 255, BATCH_SIZE)
    table = f"{len(images)} photos; PGD takes {step_count} steps of {levels}/255"
    for method, timing in timings.items():
        check_eps(timing.output, images, EPS)
        values = {"Success (%)": to_percent(predict_classes(model, timing.output, BATCH_SIZE) == targets)}
        yield timing.build_row(table, method, values, is_baseline=method in baselines)
