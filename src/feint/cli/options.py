"""Options that several commands share. Nothing here imports torch."""

from pathlib import Path
from typing import Annotated, Any

import typer


def parse_number(text: str) -> float:
    numerator, slash, denominator = str(text).partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise typer.BadParameter(f"{text!r} is not a number; write it like 0.3 or 8/255.") from None


def parse_numbers(text: str) -> list[float]:
    return [parse_number(part) for part in text.split(",")]


def drop_unset(**arguments: Any) -> dict[str, Any]:
    """Keep the arguments that were given, so that defaults are defined only in the Python function."""
    return {name: value for name, value in arguments.items() if value is not None}


def create_number_option(help_text: str) -> Any:
    """Return an option that also takes a fraction."""
    return typer.Option(parser=parse_number, metavar="NUMBER", help=help_text)


EPS_HELP = "The perturbation budget, for pixels in [0, 1], such as 0.3 or 8/255."
MODEL_HELP = (
    "A Hugging Face id (timm/resnet18.a1_in1k), torchvision/NAME, a model directory, file.py:function, "
    "file.onnx, or a built-in network (small-cnn)."
)
DATA_HELP = "Class directories, a CSV, .npz, Parquet or IDX file, or a data set name such as mnist-sample."

Model = Annotated[str, typer.Option(help=MODEL_HELP)]
Weights = Annotated[Path | None, typer.Option(help="A state dict or training checkpoint for --model.")]
Images = Annotated[list[Path], typer.Argument(help="Image files, or directories of them.")]
Eps = Annotated[float, create_number_option(EPS_HELP)]
Norm = Annotated[
    str, typer.Option(help="The norm that --eps bounds: linf, l2, l1, or for attack and audit l0.")
]
IncludeTraining = Annotated[
    bool, typer.Option("--include-training", help="Also count images that feint trained the model on.")
]
Seed = Annotated[int, typer.Option(help="The random seed.")]
Json = Annotated[bool, typer.Option("--json", help="Print result.json to stdout.")]
