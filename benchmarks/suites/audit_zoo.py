"""The audit against standard AutoAttack on a zoo of small models, image by image.

AutoAttack takes minutes per model, so its outcomes and time are cached beside the trained weights.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import feint
from benchmarks.baselines.autoattack import prepare_model, run_autoattack
from benchmarks.common.measurement import Row, time_call
from benchmarks.common.scoring import check_eps, predict_classes
from benchmarks.common.zoo import TEST_HALF, ZOO, load_zoo_model


def add_arguments(parser):
    parser.add_argument("inputs", help="the directory of data sets and published weights; see common/zoo.py")
    parser.add_argument("--models", nargs="+", choices=ZOO, default=list(TEST_HALF))
    parser.add_argument("--norms", nargs="+", choices=["linf", "l2"], default=["linf", "l2"])
    parser.add_argument("--methods", nargs="*", choices=["auto", "autoattack"], default=["auto"])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--cache", type=Path, default=Path("build/zoo"))


def load_baseline(file, model, data, eps, norm, seed):
    if not file.exists():
        timing = time_call(run_autoattack, prepare_model(model), data, eps, norm, seed=seed, batch_size=250)
        robust = predict_classes(model, timing.output) == data.labels
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file({"robust": robust, "seconds": torch.tensor(timing.seconds)}, file)
    stored = load_file(file)
    return stored["robust"], float(stored["seconds"])


def run_suite(options):
    for name in options.models:
        model, data = load_zoo_model(name, options.cache, options.inputs)
        data = data[: options.count]
        for norm in options.norms:
            eps, table = getattr(ZOO[name], norm), f"{name}, {norm}, {len(data)} images"
            file = options.cache / f"autoattack-{name}-{norm}-{len(data)}-{options.seed}.safetensors"
            expected, seconds = load_baseline(file, model, data, eps, norm, options.seed)
            for method in options.methods:
                timing = time_call(
                    feint.audit, model, data, eps=eps, norm=norm, method=method, seed=options.seed
                )
                check_eps(timing.output.images, data.images, eps, norm)
                robust = predict_classes(model, timing.output.images) == data.labels
                values = {"Robust": robust.sum(), "Broken by AutoAttack alone": (robust & ~expected).sum()}
                yield timing.build_row(table, f"feint, {method}", values)
            yield Row(table, "AutoAttack", {"Seconds": seconds, "Robust": expected.sum()}, is_baseline=True)
