"""Time to a robust accuracy. Each baseline gets a multiple of feint's time, from the same initial weights."""

import copy
from functools import partial

import torch

import feint
from benchmarks.baselines import adversarial_loops, art_trainers
from benchmarks.common.measurement import time_call
from benchmarks.common.training import add_training_arguments, load_inputs, score_model

BASELINES = {
    "n-fgsm": partial(adversarial_loops.train_for_duration, attack=adversarial_loops.attack_with_nfgsm),
    "pgd": partial(adversarial_loops.train_for_duration, attack=adversarial_loops.attack_with_pgd),
    "art-pgd": partial(art_trainers.train_for_duration, fit=art_trainers.fit_pgd),
    "art-trades": partial(art_trainers.train_for_duration, fit=art_trainers.fit_trades),
    "art-fast": art_trainers.train_fast,
}


def add_arguments(parser):
    add_training_arguments(parser)
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--time-factor", type=float, default=2, help="the baselines' time over feint's")


def run_suite(options):
    net, train, test = load_inputs(options)
    table, arguments = f"{options.model} at eps={options.eps:.3g}", {"eps": options.eps, "seed": options.seed}
    timing = time_call(feint.harden, net, train, against="per-image", epochs=options.epochs, **arguments)
    yield timing.build_row(table, "feint", score_model(timing.output, test, options, "feint"))
    seconds, flips = options.time_factor * timing.seconds, train.pixels.shape[1] == 3
    for name in options.baselines:
        initial = copy.deepcopy(net).to(memory_format=torch.channels_last)
        timing = time_call(BASELINES[name], initial, train, options.eps, seconds, flips=flips)
        yield timing.build_row(table, name, score_model(timing.output, test, options, name))
