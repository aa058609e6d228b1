"""The benchmark runner records every sample, and generates its tables from the record."""

import json
import math
from argparse import Namespace

from benchmarks.__main__ import main
from benchmarks.common import measurement


def test_tables_give_medians_and_speedups_within_each_repeat(tmp_path, capsys, monkeypatch):
    def run_suite(options):
        yield measurement.Row("Toy", "fast", {"Seconds": [1, 2, 8][options.seed], "Distance": math.inf})
        yield measurement.Row("Toy", "slow", {"Seconds": [10, 6, 32][options.seed]}, is_baseline=True)

    monkeypatch.setattr(measurement, "measure_matmul_flops", lambda: 1e9)
    measurement.repeat_suite(run_suite, Namespace(repeats=3, out=tmp_path / "toy.json"))
    assert len(json.loads((tmp_path / "toy.json").read_text())["samples"]) == 6
    main(["tables", str(tmp_path / "toy.json")])
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "| Method | Seconds | Distance | Speedup | Fastest run | Slowest run |",
        "| --- | --- | --- | --- | --- | --- |",
        "| fast | 2 | inf | 4 | 1 | 8 |",
        "| slow | 10 |  | 1 | 6 | 32 |",
    ]
