"""Timing, and the record of repeated runs."""

import json
import math
import platform
import random
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

import feint

for _name in feint.__all__:  # imports are outside every timing, as those of the baselines are
    getattr(feint, _name)


@dataclass
class Row:
    """One run of one method. Speedups are relative to the fastest baseline of the same `table`."""

    table: str
    method: str
    values: dict[str, float] = field(default_factory=dict)
    is_baseline: bool = False


@dataclass(frozen=True)
class Timing:
    output: Any
    seconds: float

    def build_row(self, table, method, values=None, *, is_baseline=False):
        return Row(table, method, {"Seconds": self.seconds} | (values or {}), is_baseline)


def time_call(function, *arguments, **options):
    """Time one call, with all of its set-up."""
    start_time = time.perf_counter()
    output = function(*arguments, **options)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return Timing(output, time.perf_counter() - start_time)


def repeat_suite(run_suite, options):
    """Return the record of all repeats. `options.out` is rewritten after every row."""
    record = {
        "environment": describe_environment(),
        "options": {name: str(value) for name, value in vars(options).items()},
        "samples": [],
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for seed in range(options.repeats):
        options.seed = seed
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(seed)
        for row in run_suite(options):
            values = {
                name: float(value) if math.isfinite(value) else None for name, value in row.values.items()
            }
            record["samples"].append(asdict(row) | {"values": values, "seed": seed})
            options.out.write_text(json.dumps(record, indent=1) + "\n")
    return record


def measure_matmul_flops():
    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(time_call(torch.matmul, matrix, matrix).seconds for _ in range(4))


def describe_environment():
    return {
        "feint": feint.__version__,
        "torch": torch.__version__,
        "CPU": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "matmul GFLOP/s": round(measure_matmul_flops() / 1e9),
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }
