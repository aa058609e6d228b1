"""The `audit` command and its gates."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import feint
from feint.cli import options
from feint.cli.command import register_command
from feint.cli.data_options import SampleOptions
from feint.cli.model_options import ModelOptions
from feint.cli.output import OutputOptions, guard_output, print_message
from feint.errors import InputError

app = typer.Typer()

_MIN_ACCURACY_HELP = "Fail below this robust accuracy at the largest --eps; or one value per --eps (0.9,0.8)."
_MAX_REGRESSION_HELP = "With --baseline: the allowed drop of clean and robust accuracy. Default: 0.01."


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    """The arguments of `Gates`."""

    min_accuracy: Annotated[str | None, typer.Option(metavar="NUMBERS", help=_MIN_ACCURACY_HELP)] = None
    min_clean_accuracy: Annotated[
        float | None, options.create_number_option("Fail below this clean accuracy.")
    ] = None
    min_class_accuracy: Annotated[
        float | None, options.create_number_option("Fail if any class is below this robust accuracy.")
    ] = None
    baseline: Annotated[Path | None, typer.Option(help="An earlier audit of the same images, as a gate.")] = (
        None
    )
    max_regression: Annotated[float | None, options.create_number_option(_MAX_REGRESSION_HELP)] = None

    def create_gates(self, out: Path) -> "feint.Gates":
        if self.max_regression is not None and self.baseline is None:
            raise InputError("--max-regression requires --baseline.")
        if self.baseline and self.baseline.expanduser().resolve() == out.expanduser().resolve():
            raise InputError(
                "--out would replace --baseline, so that a second run would pass. Use two directories."
            )
        thresholds = None if self.min_accuracy is None else options.parse_numbers(self.min_accuracy)
        arguments = options.drop_unset(
            min_accuracy=thresholds[0] if thresholds and len(thresholds) == 1 else thresholds,
            min_clean_accuracy=self.min_clean_accuracy,
            min_class_accuracy=self.min_class_accuracy,
            baseline=self.baseline and feint.load(self.baseline),
            max_regression=self.max_regression,
        )
        return feint.Gates(**arguments)


@register_command(app)
def audit(
    model: Annotated[list[str], typer.Option(help=f"{options.MODEL_HELP} Repeat it to compare models.")],
    eps: Annotated[
        list[str], typer.Option(metavar="NUMBERS", help=f"{options.EPS_HELP} Several (0.1,0.2) give a curve.")
    ],
    data_options: SampleOptions,
    gate_options: GateOptions,
    model_options: ModelOptions,
    output_options: OutputOptions,
    norm: options.Norm = "linf",
    method: Annotated[str, typer.Option(help="auto, or autoattack (the standard AutoAttack).")] = "auto",
    universal: Annotated[bool, typer.Option("--universal", help="Also run universal attacks.")] = False,
    corruptions: Annotated[
        bool, typer.Option("--corruptions", help="Also test common corruptions, rotations and shifts.")
    ] = False,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Run every attack on every image.")
    ] = False,
    weights: options.Weights = None,
    seed: options.Seed = 0,
) -> None:
    """Measure robust accuracy under an ensemble of attacks.

    It also measures certified accuracy, on the test split of --data, and writes junit.xml and summary.md. It
    exits with 1 if a gate fails. After an interruption, the same command resumes.
    """
    eps_values = options.parse_numbers(",".join(eps))
    with guard_output(output_options.out):
        gates = gate_options.create_gates(output_options.out)
        classifiers, _ = model_options.load_models(model, None, weights, seed)
        if len(set(model)) < len(model):
            raise InputError("--model names one model twice.")
        result = feint.audit(
            classifiers[0] if len(model) == 1 else dict(zip(model, classifiers, strict=True)),
            data_options.load_sample(classifiers[::-1], seed),  # which loads for the last of them
            eps=eps_values,
            norm=norm,
            method=method,
            exhaustive=exhaustive,
            universal=universal,
            corruptions=corruptions,
            gates=gates,
            include_training=data_options.include_training,
            out=output_options.out,
            seed=seed,
        )
    output_options.print_saved_result(result)
    for check in result.list_checks():
        if not check.passed:
            print_message(f"{check.suite} failed the gate “{check.name}”: {check.detail}.")
    raise typer.Exit(1 if result.passed is False else 0)
