"""Saving and printing what a command produced."""

import json
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import feint
from feint.cli import options
from feint.errors import InputError
from feint.io.directories import RESULT_FILE, WriteError, check_writable, write_directory_atomically
from feint.terminal import print_line

if TYPE_CHECKING:
    from feint.results import Result


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Where a command writes its result."""

    out: Annotated[Path, typer.Option(help="The output directory.")]
    json: options.Json = False

    def save_model(self, model: "feint.Classifier") -> None:
        from feint.distributed import get_rank
        from feint.models.loading import write_model

        def save(directory: Path) -> None:
            with write_directory_atomically(directory) as scratch:
                write_model(model, scratch)
                (scratch / RESULT_FILE).touch()  # replacing it archives an earlier result with its model
            (directory / RESULT_FILE).unlink()

        if not get_rank():
            self._save_with_fallback(save)
            print_message(f"The model is saved in {self.out}.")

    def save_and_print_result(self, result: "Result", print_size: str | None = None) -> None:
        exit_unless_main_process()
        self._save_with_fallback(lambda directory: result.save(directory, print_size=print_size))
        self.print_saved_result(result)

    def print_saved_result(self, result: "Result") -> None:
        from feint.results import REPORT_FILE

        exit_unless_main_process()
        lines = [result.finding(), *result.notes, f"Report: {self.out / REPORT_FILE}"]
        print_result(result, lines, self.json)

    def _save_with_fallback(self, save: Callable[[Path], object]) -> None:
        """If `out` fails and holds no checkpoint to resume from, save to a temporary directory and say so."""
        try:
            save(self.out)
        except WriteError as error:
            if any(self.out.glob("checkpoint-*")):
                raise
            with suppress(WriteError, OSError):
                save(fallback_directory := Path(tempfile.mkdtemp(prefix="feint-")))
                raise InputError(f"{error} The results are in {fallback_directory}.") from error
            raise


@contextmanager
def guard_output(out: Path | None) -> Iterator[None]:
    """Fail before the job if `out` is not writable, and keep the model's own prints off stdout."""
    if out:
        check_writable(out)
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_message(message)
        yield


def exit_unless_main_process() -> None:
    """Under torchrun, only rank 0 runs the rest of a command."""
    from feint.distributed import get_rank

    if get_rank():
        raise typer.Exit(0)


def print_message(message: object) -> None:
    """Print an error, a warning or a status line on stderr."""
    print_line(f"feint: {' '.join(str(message).split())}", sys.stderr)


def print_result(result: "Result", lines: list[str], as_json: bool) -> None:
    for line in lines:
        print_line(line, sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(result.as_json(), indent=2))  # ASCII, with control characters escaped
