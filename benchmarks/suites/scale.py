"""The command line on ten times the data, on two processes, and when it is killed."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import feint
from benchmarks.common.datasets import list_photos
from benchmarks.common.measurement import Row
from benchmarks.common.scoring import predict_classes

FEINT = [sys.executable, "-m", "feint"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]


def start_command(command, output_directory):
    arguments = [*map(str, command), "--out", output_directory]
    return subprocess.Popen(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL)


def measure_command(command, output_directory):
    start_time = time.perf_counter()
    _, _, usage = os.wait4(start_command(command, output_directory).pid, 0)
    values = {"Seconds": time.perf_counter() - start_time, "Peak memory (MB)": usage.ru_maxrss / 1024}
    robust = json.loads((output_directory / "result.json").read_text())["figures"].get("robust_accuracy")
    return values | ({"Robust": robust["hits"]} if robust else {})


def build_audit_arguments(options):
    return [
        "audit",
        "--model",
        options.model,
        "--data",
        options.data,
        "--count",
        options.count,
        "--eps",
        options.eps,
    ]


def measure_growth(options, directory):
    files = list_photos(options.data, split="train")[0]
    for count in (options.count, 10 * options.count):
        photos = directory / str(count)
        for index in range(count):
            file = files[index * 7 % len(files)]
            (photos / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, photos / file.parent.name / f"{index}.jpg")
        for job, inputs in (("attack", [photos]), ("audit", ["--data", photos])):
            command = [*FEINT, job, *inputs, "--model", options.model, "--eps", "4/255"]
            yield Row(job, f"{count} photos", measure_command(command, directory / f"{job}-{count}"))


def measure_processes(options, directory):
    for method, launcher in (("Two processes", [*TORCHRUN, "-m", "feint"]), ("One process", FEINT)):
        values = measure_command(launcher + build_audit_arguments(options), directory / method)
        yield Row("audit", method, values, is_baseline=launcher is FEINT)


def measure_kills(options, directory):
    """Each kill comes at a random time during the start-up or the next tenth of the work."""
    command = FEINT + build_audit_arguments(options)
    values = measure_command(command, directory / "uninterrupted")
    yield Row("audit", "Uninterrupted", values)
    expected = feint.load(directory / "uninterrupted")
    startup_seconds = values["Seconds"] - expected.seconds
    for _ in range(10):
        process = start_command(command, directory / "killed")
        time.sleep(startup_seconds / 2 + random.uniform(0, startup_seconds / 2 + expected.seconds / 10))
        assert process.poll() is None, "the command ended before the kill"
        process.kill()
        process.wait()
    shard_count = len(list((directory / "killed").glob("checkpoint-*/[0-9]*.safetensors")))
    assert shard_count, "no shard finished before a kill; use a faster model and more images"
    values = measure_command(command, directory / "killed")
    actual = feint.load(directory / "killed")
    assert torch.equal(actual.images, expected.images)
    assert torch.equal(
        predict_classes(feint.load_model(options.model), actual.images) != actual.labels, actual.broken
    )
    yield Row("audit", "Resumed after ten kills", values | {"Stored shards": shard_count})


TRIALS = {"growth": measure_growth, "processes": measure_processes, "kills": measure_kills}


def add_arguments(parser):
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--count", type=int, required=True)
    parser.add_argument("--eps", default="0.3")


def run_suite(options):
    with tempfile.TemporaryDirectory() as directory:
        yield from TRIALS[options.trial](options, Path(directory))
