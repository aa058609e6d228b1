"""Five steps of `perturb_batch` against torchattacks' PGD-10, on one batch at a time."""

from functools import partial

import torch
import torch.nn.functional as F
import torchattacks

import feint
from benchmarks.baselines.autoattack import prepare_model
from benchmarks.common.measurement import time_call
from feint.cli.options import parse_number

STEP_FRACTIONS = (0.25, 0.4)  # of eps; the baseline gets the better one


def add_arguments(parser):
    parser.add_argument("model", help="anything that load_model takes")
    parser.add_argument("data", help="its test split is used")
    parser.add_argument("--eps", type=parse_number, required=True)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--batch-count", type=int, default=3)


def run_suite(options):
    model = feint.load_model(options.model)
    data = feint.load_data(options.data, model, split="test")
    data = feint.sample_data(data, model, options.batch_size * options.batch_count)
    batches = list(
        zip(data.images.split(options.batch_size), data.labels.split(options.batch_size), strict=True)
    )

    def attack_batches(attack):
        return [attack(images, labels) for images, labels in batches]

    @torch.no_grad()
    def compute_loss(outputs):
        return F.cross_entropy(torch.cat([model(images) for images in outputs]), data.labels)

    def attack_with_baseline(fraction, images, labels):
        attack = torchattacks.PGD(baseline_model, options.eps, fraction * options.eps, steps=10)
        return attack(images.contiguous(memory_format=torch.channels_last), labels)

    baseline_model = prepare_model(model.eval())
    baselines = [time_call(attack_batches, partial(attack_with_baseline, step)) for step in STEP_FRACTIONS]
    timing = time_call(attack_batches, partial(feint.perturb_batch, model, eps=options.eps))
    fastest = min(baselines, key=lambda baseline: baseline.seconds)
    baseline_loss = max(compute_loss(baseline.output) for baseline in baselines)
    yield timing.build_row(
        options.model, "feint", {"Loss (%)": 100 * compute_loss(timing.output) / baseline_loss}
    )
    yield fastest.build_row(options.model, "torchattacks", {"Loss (%)": 100}, is_baseline=True)
