"""The commands that attack a model."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import feint
from feint.cli import options
from feint.cli.command import register_command
from feint.cli.data_options import SplitOptions
from feint.cli.model_options import ModelOptions, PatchModelOptions
from feint.cli.output import OutputOptions, exit_unless_main_process, guard_output
from feint.errors import InputError
from feint.reporting.print_size import parse_print_size

if TYPE_CHECKING:
    from feint.jobs.splits import Splits

_SURVIVE_HELP = (
    "Transformations to optimize over (expectation over transformation, EOT): a preset (print, camera), "
    "or names with optional ranges (scale,rotate=30,jpeg=70:90)."
)
Models = Annotated[list[str], typer.Option(help=f"{options.MODEL_HELP} Repeat it to attack an ensemble.")]
Also = Annotated[list[str] | None, typer.Option(help="Another model to measure transfer on. Repeatable.")]
Targets = Annotated[
    list[str] | None, typer.Option(help="The target class, or 'all'. Repeatable. Default: untargeted.")
]
Survive = Annotated[str | None, typer.Option(help=_SURVIVE_HELP)]
PrintSize = Annotated[str | None, typer.Option(help="Also write print.pdf at this width, such as 8cm.")]

app = typer.Typer()


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The hyperparameters that gradient attacks share."""

    init: Annotated[str | None, typer.Option(help="The initial perturbation: random or zero.")] = None
    steps: Annotated[int | None, typer.Option(help="The exact number of optimization steps.")] = None
    lr: Annotated[float | None, options.create_number_option("The step size.")] = None
    batch_size: Annotated[int | None, typer.Option(help="Images per step.")] = None


@register_command(app)
def attack(
    images: options.Images,
    model: Models,
    optimizer_options: OptimizerOptions,
    model_options: ModelOptions,
    output_options: OutputOptions,
    eps: Annotated[float | None, options.create_number_option(options.EPS_HELP)] = None,
    norm: options.Norm = "linf",
    target: Annotated[str | None, typer.Option(help="The target class. Default: untargeted.")] = None,
    label: Annotated[str | None, typer.Option(help="The true class. Default: the predicted one.")] = None,
    method: Annotated[str | None, typer.Option(help="auto (the default), transfer, pgd or fgsm.")] = None,
    survive: Survive = None,
    print_size: PrintSize = None,
    also: Also = None,
    sees: Annotated[
        str | None,
        typer.Option(help="Run a black-box attack: label (decision-based) or scores (score-based)."),
    ] = None,
    budget: Annotated[int | None, typer.Option(help="With --sees: queries per image. Default: 1000.")] = None,
    surrogate: Annotated[
        list[str] | None, typer.Option(help="With --sees: a surrogate model for gradients. Repeatable.")
    ] = None,
    start: Annotated[Path | None, typer.Option(help="With --sees: an image of the target class.")] = None,
    weights: options.Weights = None,
    include_training: options.IncludeTraining = False,
    seed: options.Seed = 0,
) -> None:
    """Write adversarial examples of images as PNG files.

    Without --eps, it minimizes the perturbation's norm. It exits with 1 if the attack fails on any image.
    """
    from feint.attacks.per_image.result import check_output_directory
    from feint.data.images import list_image_sources

    check_output_directory(output_options.out)
    _check_print_size(print_size)
    gradient_arguments = options.drop_unset(survive=survive, method=method, **asdict(optimizer_options))
    batch_size = gradient_arguments.pop("batch_size", None)
    arguments = options.drop_unset(eps=eps, target=target, batch_size=batch_size)
    arguments |= {"norm": norm, "include_training": include_training, "seed": seed}
    if sees and gradient_arguments:
        raise InputError(f"--{min(gradient_arguments)} needs gradients, so it cannot be used with --sees.")
    if sees and len(model) > 1:
        raise InputError("--sees queries one model; pass the others as --surrogate or --also.")
    if not sees and (unused := options.drop_unset(budget=budget, surrogate=surrogate or None, start=start)):
        raise InputError(f"--{min(unused)} needs --sees label or --sees scores.")
    with guard_output(output_options.out):
        files = list_image_sources(images) or []
        labels = [label] * len(files) if label else None
        models, transfer_models = model_options.load_models(model, also, weights, seed)
        if sees:
            transfer_models = transfer_models[1:]  # scoring on the queried model would exceed the budget
        _check_transfer_models(transfer_models, files[:1], seed)
        if sees:
            surrogates = [feint.load_model(name, seed=seed) for name in surrogate or []]
            arguments |= options.drop_unset(budget=budget, surrogate=surrogates or None, starts=start)
            result = feint.query(
                models[0], files, labels, sees=sees, checkpoints=output_options.out, **arguments
            )
            exit_unless_main_process()
        else:
            arguments |= gradient_arguments
            result = feint.attack(models, files, labels, checkpoints=output_options.out, **arguments)
            exit_unless_main_process()
            result.score(models[0], seed=seed)
        try:
            if transfer_models:
                result.transfer_to(transfer_models, seed=seed)
        except InputError as error:  # a queried model's classes are known only now; keep its results
            result.add_notes([f"The other models could not be scored. {error}"])
    output_options.save_and_print_result(result, print_size)
    raise typer.Exit(0 if result.success.all() else 1)


@register_command(app)
def universal(
    model: Models,
    eps: options.Eps,
    optimizer_options: OptimizerOptions,
    data_options: SplitOptions,
    model_options: ModelOptions,
    output_options: OutputOptions,
    norm: options.Norm = "linf",
    target: Targets = None,
    method: Annotated[str, typer.Option(help="auto, transfer, or adam (Adam on cross-entropy).")] = "auto",
    survive: Survive = None,
    penalty: Annotated[float, typer.Option(help="The weight of an L2 penalty on the perturbation.")] = 0.0,
    also: Also = None,
    weights: options.Weights = None,
    seed: options.Seed = 0,
) -> None:
    """Find universal adversarial perturbations.

    It optimizes on --data and scores on held-out images. After an interruption, the same command resumes.
    """
    with guard_output(output_options.out):
        models, transfer_models = model_options.load_models(model, also, weights, seed)
        splits = data_options.load_splits(models[0])
        _check_transfer_models(transfer_models, splits.train.get_sample(), seed)
        arguments = options.drop_unset(**asdict(optimizer_options), checkpoints=output_options.out, seed=seed)
        arguments |= {
            "target": _parse_targets(target),
            "method": method,
            "penalty": penalty,
            "survive": survive,
        }
        result = feint.universal(models, splits.train, eps=eps, norm=norm, **arguments)
        _score_held_out(result, models[0], transfer_models, splits, data_options.include_training, seed)
    output_options.save_and_print_result(result)


@register_command(app)
def patch(
    model: options.Model,
    optimizer_options: OptimizerOptions,
    data_options: SplitOptions,
    model_options: PatchModelOptions,
    output_options: OutputOptions,
    target: Targets = None,
    patch_size: Annotated[
        int | None, typer.Option("--size", help="The patch's side in pixels. Default: 48 for 224 pixels.")
    ] = None,
    shape: Annotated[str, typer.Option(help="The patch's shape: square or round.")] = "square",
    survive: Survive = None,
    print_size: PrintSize = None,
    also: Also = None,
    weights: options.Weights = None,
    seed: options.Seed = 0,
) -> None:
    """Find an adversarial patch.

    It optimizes on --data and scores on held-out images. After an interruption, the same command resumes.
    """
    _check_print_size(print_size)
    with guard_output(output_options.out):
        (classifier,), transfer_models = model_options.load_models([model], also, weights, seed)
        splits = data_options.load_splits(classifier)
        _check_transfer_models(transfer_models, splits.train.get_sample(), seed)
        arguments = options.drop_unset(**asdict(optimizer_options), checkpoints=output_options.out, seed=seed)
        arguments |= {"target": _parse_targets(target), "shape": shape, "survive": survive}
        result = feint.patch(classifier, splits.train, size=patch_size, **arguments)
        _score_held_out(result, classifier, transfer_models, splits, data_options.include_training, seed)
    output_options.save_and_print_result(result, print_size)


@register_command(app)
def apply(
    source: Annotated[
        Path,
        typer.Argument(
            help="The --out directory of feint universal or patch, or a .npy or .safetensors perturbation."
        ),
    ],
    images: options.Images,
    model: options.Model,
    model_options: ModelOptions,
    output_options: OutputOptions,
    target: Annotated[
        str | None,
        typer.Option(help="Selects one of several saved perturbations, or names a file's target class."),
    ] = None,
    eps: Annotated[
        float | None, options.create_number_option("A perturbation file's budget. Default: its norm.")
    ] = None,
    norm: Annotated[
        str | None, typer.Option(help="A perturbation file's norm: linf (the default) or l2.")
    ] = None,
    weights: options.Weights = None,
    include_training: options.IncludeTraining = False,
    seed: options.Seed = 0,
) -> None:
    """Apply a saved perturbation or patch to image files.

    Each adversarial example is verified on the model. It exits with 1 if any of them fails.
    """
    out = output_options.out
    if out.resolve() == source.resolve():
        raise InputError(f"--out must differ from {source}, whose report it would replace.")
    with guard_output(out):
        saved = source if source.expanduser().is_file() else feint.load(source)
        classifier = model_options.load_model(model, weights, seed)
        result = feint.apply(
            saved,
            classifier,
            images,
            target=target,
            eps=eps,
            norm=norm,
            include_training=include_training,
            out=out,
            seed=seed,
        )
    output_options.print_saved_result(result)
    raise typer.Exit(0 if result.success.all() else 1)


def _parse_targets(names: list[str] | None) -> Any:
    """`--target 3,5` is two classes; a class whose name has a comma is selected by one of its parts."""
    parts = [part for name in names or [] for part in name.split(",")]
    return parts[0] if len(parts) == 1 else parts or None


def _score_held_out(
    result: "feint.UniversalResult",
    model: "feint.Classifier",
    transfer_models: list["feint.Classifier"],
    splits: "Splits",
    include_training: bool,
    seed: int,
) -> None:
    exit_unless_main_process()
    result.score(model, splits.test, include_training=include_training, seed=seed)
    if transfer_models:
        result.transfer_to(transfer_models, splits.test, include_training=include_training, seed=seed)
    result.add_notes(splits.notes)


def _check_transfer_models(models: list["feint.Classifier"], images: Any, seed: int) -> None:
    """Refuse a model that cannot be scored before the attack, whose results would otherwise be lost."""
    from feint.attacks.ensemble import prepare_model_inputs
    from feint.class_names import check_same_classes

    class_lists = [
        feint.classify(model, prepare_model_inputs(model, images), seed=seed, progress=False).classes
        for model in models
    ]
    for model, classes in zip(models, class_lists, strict=True):
        check_same_classes(class_lists[0], classes, model.name)


def _check_print_size(print_size: str | None) -> None:
    if print_size is not None:
        parse_print_size(print_size)
