"""Black-box attacks: queries until a success, or the distance reached within a budget."""

import math
import time
from typing import NamedTuple

import numpy as np

import feint
from benchmarks.baselines.queries import QueryCounter, run_baseline, select_fastest_runtime
from benchmarks.common.datasets import load_correct_photos
from benchmarks.common.measurement import time_call
from benchmarks.common.networks import MOBILENET, load_frozen_model
from benchmarks.common.scoring import compute_distances


class Setting(NamedTuple):
    sees: str
    norm: str
    eps: float | None
    budget: int
    baselines: list[str]


SETTINGS = {
    "label-linf": Setting("label", "linf", 13 / 255, 1000, ["foolbox", "art"]),
    "label-l2": Setting("label", "l2", None, 2000, ["foolbox", "art"]),
    "targeted": Setting("label", "l2", None, 2000, ["foolbox", "art"]),
    "scores": Setting("scores", "linf", 13 / 255, 1000, ["square"]),
}


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--model", default=MOBILENET)
    parser.add_argument("--surrogate", help="a model that guides a second run of feint")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--split", default="test")
    parser.add_argument("--budget", type=int)
    parser.add_argument("--only", nargs="+", help="feint, surrogate, or baselines")


def run_suite(options):
    sees, norm, eps, budget, baselines = SETTINGS[options.setting]
    budget, model = options.budget or budget, load_frozen_model(options.model)
    _, images, labels, _ = load_correct_photos(options.photos, options.count, model, options.split)
    predict, is_targeted = select_fastest_runtime(model, images[:4]), options.setting == "targeted"
    # A photo's target is the class of one far down the list, which is also where its search starts.
    targets, starts = (
        values.roll(len(values) // 2, 0) if is_targeted else None for values in (labels, images)
    )

    def run_feint(surrogate):
        query_count, model_seconds = 0, 0.0

        def query_model(batch):
            nonlocal query_count, model_seconds
            start_time = time.perf_counter()
            logits = predict(batch)
            query_count, model_seconds = (
                query_count + len(batch),
                model_seconds + time.perf_counter() - start_time,
            )
            return logits if sees == "scores" else logits.argmax(1)

        arguments = {"eps": eps, "sees": sees, "norm": norm, "budget": budget, "seed": options.seed}
        result = feint.query(
            query_model, images, labels, target=targets, starts=starts, surrogate=surrogate, **arguments
        )
        assert query_count == result.queries.sum()
        assert result.queries.max() <= budget
        predictions = predict(result.images).argmax(1)
        success = predictions == targets if is_targeted else predictions != labels
        distances = compute_distances(result.images, images, norm).where(success, math.inf)
        overhead = {"Time outside the model (%)": 100 * (1 - model_seconds / result.seconds)}
        return result.queries.numpy(), distances.numpy(), overhead

    def run_each_image(name):
        runs = []
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            target, start = (targets[index], starts[index]) if is_targeted else (None, None)
            counter = QueryCounter(
                predict, image, label, target, 2 if norm == "l2" else math.inf, eps, budget
            )
            runs.append(run_baseline(name, counter, start))
        return *np.array(runs).T, {}

    for name in options.only or [*baselines, "feint", *(["surrogate"] if options.surrogate else [])]:
        surrogate = load_frozen_model(options.surrogate) if name == "surrogate" else None
        timing = time_call(run_each_image, name) if name in baselines else time_call(run_feint, surrogate)
        queries, distances, overhead = timing.output
        values = {"Median distance": np.median(distances)}
        if eps:
            success = distances <= eps + 1e-6
            median = np.median(np.where(success, queries, np.inf))
            values = {"Successes": success.sum(), "Median queries": median, "Mean queries": queries.mean()}
        table = f"{options.setting}, {options.model}, {len(images)} photos, budget {budget}"
        yield timing.build_row(table, name, values | overhead, is_baseline=name in baselines)
