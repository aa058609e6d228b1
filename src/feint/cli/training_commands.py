"""The commands that train a model. Each saves it before scoring it, so that a failure cannot lose it."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

import typer

import feint
from feint.cli import options
from feint.cli.command import register_command
from feint.cli.data_options import SplitOptions
from feint.cli.model_options import ModelOptions
from feint.cli.output import OutputOptions, guard_output
from feint.errors import InputError

if TYPE_CHECKING:
    from feint.jobs.splits import Splits
    from feint.results import Result

_LR_HELP = "The peak learning rate. Omit it for a pretrained model: short trials then select it."

app = typer.Typer()


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The arguments that `train` and `harden` share."""

    epochs: Annotated[float | None, typer.Option(help="The number of passes over the training set.")] = None
    steps: Annotated[int | None, typer.Option(help="The number of steps, instead of --epochs.")] = None
    lr: Annotated[float | None, options.create_number_option(_LR_HELP)] = None
    batch_size: Annotated[int | None, typer.Option(help="Images per step.")] = None


@dataclass(frozen=True, kw_only=True)
class HardeningOptions:
    """The arguments of `harden` whose defaults depend on the data."""

    method: Annotated[str | None, typer.Option(help="For per-image: pgd, trades, mart or one-step.")] = None
    attack_steps: Annotated[int | None, typer.Option(help="For per-image: the inner attack's steps.")] = None
    beta: Annotated[float | None, typer.Option(help="The weight of the KL divergence in --method.")] = None
    time_budget: Annotated[float | None, typer.Option(help="The seconds to train for.")] = None
    optimizer: Annotated[str | None, typer.Option(help="muon, adam or sgd.")] = None
    weight_decay: Annotated[float | None, typer.Option(help="The weight decay.")] = None
    weight_average: Annotated[
        float | None, typer.Option(help="The fraction of the run that the weights are averaged over, or 0.")
    ] = None
    augment: Annotated[str | None, typer.Option(help="auto, none, flip, shift or flip,shift.")] = None


@register_command(app)
def train(
    model: options.Model,
    training_options: TrainingOptions,
    data_options: SplitOptions,
    model_options: ModelOptions,
    output_options: OutputOptions,
    schedule: Annotated[str, typer.Option(help="The learning rate schedule: cosine or constant.")] = "cosine",
    weights: options.Weights = None,
    seed: options.Seed = 0,
) -> None:
    """Train a model, and save it as a directory for --model.

    After an interruption, the same command resumes.
    """
    with guard_output(output_options.out):
        classifier = model_options.load_model(model, weights, seed)
        splits = _load_labeled_splits(data_options, classifier)
        arguments = options.drop_unset(**asdict(training_options), schedule=schedule)
        out, include_training = output_options.out, data_options.include_training
        trained = feint.train(classifier, splits.train, checkpoints=out, seed=seed, **arguments)
        output_options.save_model(trained)
        result = feint.evaluate(trained, splits.test, include_training=include_training, seed=seed)
    _finalize_training(result, trained, splits, output_options)


@register_command(app)
def harden(
    model: options.Model,
    eps: options.Eps,
    against: Annotated[
        str,
        typer.Option(
            help="per-image (adversarial training), universal (universal adversarial training), or "
            "certified (interval bound propagation)."
        ),
    ],
    training_options: TrainingOptions,
    hardening_options: HardeningOptions,
    data_options: SplitOptions,
    model_options: ModelOptions,
    output_options: OutputOptions,
    norm: options.Norm = "linf",
    validation: Annotated[
        str | None, typer.Option(help="Validation images, in place of a part of --data.")
    ] = None,
    no_compare: Annotated[
        bool, typer.Option("--no-compare", help="Skip the comparison, and report only clean accuracy.")
    ] = False,
    weights: options.Weights = None,
    seed: options.Seed = 0,
) -> None:
    """Run adversarial or certified training on a model.

    The new model is saved, then compared with the original. After an interruption, the same command resumes.
    """
    from feint.evaluation.comparison.api import check_comparison_data

    with guard_output(output_options.out):
        classifier = model_options.load_model(model, weights, seed)
        splits = _load_labeled_splits(data_options, classifier)
        if not no_compare:
            check_comparison_data(splits.test)
        arguments = options.drop_unset(**asdict(training_options), **asdict(hardening_options))
        if validation is not None:
            arguments["validation"] = data_options.load_data(validation, classifier, "validation")
        arguments |= {"checkpoints": output_options.out, "seed": seed}
        hardened = feint.harden(classifier, splits.train, eps=eps, against=against, norm=norm, **arguments)
        output_options.save_model(hardened)
        arguments = {"include_training": data_options.include_training, "seed": seed}
        result = (
            feint.evaluate(hardened, splits.test, **arguments)
            if no_compare
            else feint.compare(classifier, hardened, splits.test, eps=eps, norm=norm, **arguments)
        )
    _finalize_training(result, hardened, splits, output_options)


def _load_labeled_splits(data_options: SplitOptions, model: "feint.Classifier") -> "Splits":
    splits = data_options.load_splits(model)
    if splits.test.labels is None:
        raise InputError("Training requires true labels; pass labeled images as --data and --test.")
    return splits


def _finalize_training(
    result: "Result", model: "feint.Classifier", splits: "Splits", output_options: OutputOptions
) -> None:
    from feint.training.record import remove_training_checkpoint

    result.add_notes(splits.notes)
    output_options.save_and_print_result(result)
    remove_training_checkpoint(model, output_options.out)
