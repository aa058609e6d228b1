"""Every job, through Python and the command line, against its fastest baseline at equal strength."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import feint
from benchmarks.baselines.jobs import create_dataset_jobs, create_per_image_jobs
from benchmarks.common import networks
from benchmarks.common.datasets import load_correct_photos, load_digits
from benchmarks.common.measurement import Row, time_call
from benchmarks.common.scoring import to_pil_image

DIGIT_MODELS = {"cnn": "small-cnn", "transformer": f"{networks.__file__}:build_digit_transformer"}


def add_arguments(parser):
    parser.add_argument("model", help="cnn or transformer, for digits; or a model's name, for single photos")
    parser.add_argument("data", help="mnist or a directory of IDX files; or the photos")
    parser.add_argument("--count", type=int, help="by default 2,000 digits or 4 photos")
    parser.add_argument("--only", nargs="+", help="names of jobs")
    parser.add_argument("--no-commands", action="store_true")


def prepare_digits(options, directory):
    train, test = load_digits(options.data)
    model = feint.train(feint.load_model(DIGIT_MODELS[options.model]), train, steps=400).requires_grad_(False)
    feint.save_model(model, directory / "model")
    data, eps = test[-(options.count or 2000) :], 38 / 255
    for index, (image, label) in enumerate(zip(data.images, data.labels.tolist(), strict=True)):
        (directory / "files" / str(label)).mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(directory / "files" / str(label) / f"{index}.png")
    jobs = create_per_image_jobs(model, data, eps, 125) | create_dataset_jobs(model, train, test[:1000], eps)
    return jobs, directory / "model", 1


def prepare_photos(options, directory):
    model = networks.load_frozen_model(options.model)
    files, images, labels, _ = load_correct_photos(options.data, options.count or 4, model)
    (class_directory := directory / "files" / files[0].parent.name).mkdir(parents=True)
    shutil.copy(files[0], class_directory)
    return create_per_image_jobs(model, feint.Data(images, labels), 4 / 255, 1), options.model, len(images)


def time_command(arguments):
    timing = time_call(
        subprocess.run, [sys.executable, "-m", "feint", *map(str, arguments)], capture_output=True, text=True
    )
    assert timing.output.returncode in (0, 1), timing.output.stderr
    assert "Traceback" not in timing.output.stderr, timing.output.stderr
    return timing.seconds


def run_suite(options):
    with tempfile.TemporaryDirectory() as name:
        directory, prepare = Path(name), prepare_digits if options.model in DIGIT_MODELS else prepare_photos
        jobs, model_source, call_count = prepare(options, directory)
        for table in options.only or jobs:
            job = jobs[table]
            timing = time_call(job.run_feint)
            values = {"Seconds": timing.seconds / call_count, "Score": job.score(timing.output)}
            if job.command and not options.no_commands:
                arguments = [directory / "files" if part == "FILES" else part for part in job.command]
                arguments += [] if table == "classify" else ["--out", directory / table]
                values["Command seconds"] = time_command([*arguments, "--model", model_source])
            yield Row(table, "feint", values)
            for effort in job.efforts:
                baseline = time_call(job.run_baseline, effort)
                if (score := job.score(baseline.output)) >= values["Score"] - job.tolerance:
                    break
            values = {"Seconds": baseline.seconds / call_count, "Score": score, "Effort": effort}
            yield Row(table, job.baseline_name, values, is_baseline=True)
