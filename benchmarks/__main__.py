"""Run a suite repeatedly, write every sample to JSON, and print Markdown tables."""

import argparse
import importlib
import json
import pkgutil
import sys
from pathlib import Path

from benchmarks import suites
from benchmarks.common.tables import format_tables


def main(arguments=None):
    arguments = sys.argv[1:] if arguments is None else arguments
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", choices=[*names, "tables"], help="`tables FILE` prints an earlier run")
    name = parser.parse_args(arguments[:1]).suite
    if name == "tables":
        parser.add_argument("file", type=Path)
        print(format_tables(json.loads(parser.parse_args(arguments).file.read_text())))
        return

    from benchmarks.common.measurement import repeat_suite  # imports torch

    suite = importlib.import_module(f"benchmarks.suites.{name}")
    parser.description = suite.__doc__
    parser.add_argument("--repeats", type=int, default=3, help="runs of the suite, with seeds 0, 1, ...")
    parser.add_argument("--out", type=Path, default=Path(f"build/benchmarks/{name}.json"))
    suite.add_arguments(parser)
    print(format_tables(repeat_suite(suite.run_suite, parser.parse_args(arguments))))


if __name__ == "__main__":
    main()
