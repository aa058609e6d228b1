"""Adversarial examples under transformations, against the published EOT settings."""

import torch

import feint
from benchmarks.baselines.plain_loops import run_published_eot
from benchmarks.common.datasets import list_photos
from benchmarks.common.measurement import Row, time_call
from benchmarks.common.networks import MOBILENET, load_frozen_model
from benchmarks.common.scoring import DAISY, score_eot

EPS = 5 / 255
SCREENING_COUNT = 60


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--baseline-steps", type=int, default=300)
    parser.add_argument("--camera", action="store_true", help="instead, survive=camera on files")


def describe_rates(seconds, rates):
    return {"Seconds": seconds / len(rates), "Mean success (%)": rates.mean(), "Worst photo (%)": rates.min()}


def run_suite(options):
    model, (files, _, targets) = load_frozen_model(MOBILENET), list_photos(options.photos, options.count)
    if options.camera:
        arguments = {"eps": 8 / 255, "target": targets, "survive": "camera", "seed": options.seed}
        timing = time_call(feint.attack, model, files, **arguments)
        rates = 100 * timing.output.score(model).rate
        yield Row("camera at 8/255 on files, per photo", "feint", describe_rates(timing.seconds, rates))
        return

    images, table = feint.load_images(files, model), "scale,rotate at 5/255, per photo"
    arguments = {"eps": EPS, "target": DAISY, "survive": "scale,rotate", "seed": options.seed}
    timings = [time_call(feint.attack, model, image[None], **arguments) for image in images]
    rates, excesses = torch.zeros(len(images)), torch.zeros(len(images))
    for index, result in enumerate(timing.output for timing in timings):
        rates[index] = score_eot(model, result.images[0], SCREENING_COUNT)
        if rates[index] < 100 or not result.success:  # no reported rate can exceed 100%
            rates[index] = score_eot(model, result.images[0])
            reported_rate = 100 * result.score(model).rate[0]
            excesses[index] = reported_rate - rates[index]
            values = {
                "Steps": result.history.steps[0],
                "Reported (%)": reported_rate,
                "Pillow (%)": rates[index],
            }
            yield timings[index].build_row("Photos below 100% or without success", files[index].name, values)
    values = describe_rates(sum(timing.seconds for timing in timings), rates) | {
        "Successes": sum(timing.output.success.sum() for timing in timings),
        "Largest excess of the reported rate (points)": excesses.max(),
    }
    yield Row(table, "feint", values)
    # The baseline's time does not depend on the photo.
    timing = time_call(
        run_published_eot, model, images[rates.argmin()][None], DAISY, EPS, options.baseline_steps
    )
    values = {"Worst photo (%)": score_eot(model, timing.output[0])}
    yield timing.build_row(table, "Published EOT, on feint's worst photo", values, is_baseline=True)
