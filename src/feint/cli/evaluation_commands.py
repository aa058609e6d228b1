"""The commands that measure predictions, accuracy and robustness."""

from pathlib import Path
from typing import Annotated

import typer

import feint
from feint.cli import options
from feint.cli.command import register_command
from feint.cli.data_options import AccuracyOptions, SampleOptions, ThresholdOptions
from feint.cli.model_options import ModelOptions
from feint.cli.output import OutputOptions, exit_unless_main_process, guard_output, print_result

app = typer.Typer()


@register_command(app)
def classify(
    images: options.Images,
    model: options.Model,
    model_options: ModelOptions,
    out: Annotated[Path | None, typer.Option(help="An output directory for a report and top.png.")] = None,
    expect: Annotated[str | None, typer.Option(help="Also report how often this class is the top-1.")] = None,
    top: Annotated[int, typer.Option(help="The number of classes to show.")] = 5,
    weights: options.Weights = None,
    include_training: options.IncludeTraining = False,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Show the top classes of each image."""
    with guard_output(out):
        classifier = model_options.load_model(model, weights, seed)
        result = feint.classify(
            classifier, images, top=top, expect=expect, include_training=include_training, seed=seed
        )
    exit_unless_main_process()
    report_lines = [f"Report: {result.save(out)}"] if out else []
    print_result(result, [*result.format_table(), *result.notes, *report_lines], json)


@register_command(app)
def evaluate(
    model: options.Model,
    data_options: AccuracyOptions,
    model_options: ModelOptions,
    output_options: OutputOptions,
    weights: options.Weights = None,
    seed: options.Seed = 0,
) -> None:
    """Measure clean accuracy on the test split of --data."""
    with guard_output(output_options.out):
        classifier = model_options.load_model(model, weights, seed)
        data = data_options.load_sample([classifier], seed)
        result = feint.evaluate(classifier, data, include_training=data_options.include_training, seed=seed)
    output_options.save_and_print_result(result)
    data_options.check_accuracy(result.accuracy)


@register_command(app)
def certify(
    model: options.Model,
    eps: options.Eps,
    data_options: ThresholdOptions,
    model_options: ModelOptions,
    output_options: OutputOptions,
    norm: options.Norm = "linf",
    weights: options.Weights = None,
    seed: options.Seed = 0,
) -> None:
    """Measure certified accuracy on the test split of --data.

    After an interruption, the same command resumes.
    """
    with guard_output(output_options.out):
        classifier = model_options.load_model(model, weights, seed)
        data = data_options.load_sample([classifier], seed)
        result = feint.certify(
            classifier,
            data,
            eps=eps,
            norm=norm,
            out=output_options.out,
            include_training=data_options.include_training,
            seed=seed,
        )
    output_options.print_saved_result(result)
    data_options.check_accuracy(result.certified_accuracy)


@register_command(app)
def compare(
    before: Annotated[str, typer.Option(help=f"The baseline model. {options.MODEL_HELP}")],
    after: Annotated[str, typer.Option(help="The model to compare with it, such as a hardened one.")],
    eps: options.Eps,
    data_options: SampleOptions,
    model_options: ModelOptions,
    output_options: OutputOptions,
    norm: options.Norm = "linf",
    per_image: Annotated[int | None, typer.Option(help="Images for per-image attacks. Default: 200.")] = None,
    restarts: Annotated[int | None, typer.Option(help="Restarts per universal attack. Default: 4.")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps per universal attack. Default: 200.")] = None,
    before_weights: Annotated[Path | None, typer.Option(help="A state dict for --before.")] = None,
    after_weights: Annotated[Path | None, typer.Option(help="A state dict for --after.")] = None,
    seed: options.Seed = 0,
) -> None:
    """Compare two models under per-image and universal attacks.

    It uses the test split of --data. Options that describe a model, such as --mean, apply to both.
    """
    with guard_output(output_options.out):
        baseline = model_options.load_model(before, before_weights, seed)
        candidate = model_options.load_model(after, after_weights, seed)
        data = data_options.load_sample([baseline, candidate], seed)
        arguments = options.drop_unset(per_image=per_image, restarts=restarts, steps=steps)
        arguments["include_training"] = data_options.include_training
        result = feint.compare(baseline, candidate, data, eps=eps, norm=norm, seed=seed, **arguments)
    output_options.save_and_print_result(result)
