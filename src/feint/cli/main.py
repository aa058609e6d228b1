"""The entry point. Each command imports its job late, so that `--help` does not wait for torch."""

import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

import feint
from feint.cli import attack_commands, audit_command, evaluation_commands, options, training_commands
from feint.cli.command import register_command
from feint.cli.output import print_message
from feint.errors import InputError, format_error, is_out_of_memory

BAD_INPUT_EXIT_CODE = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"feint {feint.__version__}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Attack, audit, certify and adversarially train image classifiers."""


@register_command(app)
def demo(
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("feint-demo"),
    seed: options.Seed = 0,
) -> None:
    """Train, attack and harden a small CNN, then attack a photo."""
    from feint.cli.demo import run_demo

    run_demo(out, seed)


for module in (attack_commands, audit_command, evaluation_commands, training_commands):
    app.add_typer(module.app)


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit with its code. `arguments` defaults to those of the process."""
    if arguments is None:
        arguments = sys.argv[1:]
        # Collecting garbage among the libraries' objects would double the startup time, and slow the exit.
        gc.disable()  # until `resume_garbage_collection`
        atexit.register(gc.freeze)
    try:
        sys.exit(app(arguments or ["--help"], prog_name="feint", standalone_mode=False) or 0)
    except InputError as error:
        print_message(error)
    except typer.TyperException as error:  # Typer would wrap it in usage text
        print_message(f"{error.format_message()} See --help.")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        print_message(
            f"Out of memory ({format_error(error)}). Lower --max-batch-size, --batch-size or the image size."
        )
    sys.exit(BAD_INPUT_EXIT_CODE)
