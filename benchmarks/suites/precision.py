"""Successes per second of one search in each precision, which is what `Precision` is chosen by.

Use an `--eps` at which only some images succeed. On a CPU without kernels for fp16 or bf16, they are
emulated: the successes are then meaningful, and the seconds are not.
"""

from contextlib import ExitStack
from unittest import mock

import torch

import feint
from benchmarks.common.measurement import time_call
from feint.attacks.per_image import api as attack_api
from feint.execution.backends import selection
from feint.execution.backends.precision import Precision

DTYPES = {"float32": [], "int8": [], "fp16": [torch.float16], "bf16": [torch.bfloat16]}


def force_precision(name):
    stack = ExitStack()
    level = Precision.FULL if name == "float32" else Precision.FINE
    stack.enter_context(mock.patch.object(attack_api, "_choose_precision", lambda *_: level))
    stack.enter_context(mock.patch.object(selection, "list_half_dtypes", lambda *_: DTYPES[name]))
    if DTYPES[name] and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        stack.enter_context(mock.patch.object(torch.backends.mkldnn, "is_available", lambda: False))
    return stack


def compare_precisions(table, count_successes, names):
    """`count_successes` runs the search, and returns its result and their number."""
    for name in names:
        with force_precision(name):
            timing = time_call(count_successes)
        result, count = timing.output
        values = {"Successes": count, "Per second": count / timing.seconds}
        method = f"{name} ({result.settings['gradient path']})"
        yield timing.build_row(table, method, values, is_baseline=name == "float32")


def add_arguments(parser):
    parser.add_argument("model", help="as for feint.load_model")
    parser.add_argument("data", help="as for feint.load_data; its test split is used")
    parser.add_argument("--weights")
    parser.add_argument("--job", choices=["attack", "audit"], default="attack")
    parser.add_argument("--eps", type=float, required=True)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--steps", type=int, default=10, help="for attack, which is targeted")
    parser.add_argument("--precisions", nargs="+", choices=DTYPES, default=list(DTYPES))


def run_suite(options):
    model = feint.load_model(options.model, weights=options.weights)
    data = feint.load_data(options.data, model, split="test")
    data = data[torch.arange(options.count) * len(data) // options.count].load_into_memory()

    def run_attack():
        result = feint.attack(
            model, data, eps=options.eps, target=(data.labels + 1) % 10, steps=options.steps
        )
        return result, int(result.success.sum())

    def run_audit():
        result = feint.audit(model, data, eps=options.eps, seed=options.seed)
        return result, int((result.broken & result.correct).sum())

    run_job = run_attack if options.job == "attack" else run_audit
    yield from compare_precisions(options.job, run_job, options.precisions)
