"""The options that describe a model."""

import gc
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import feint
from feint.cli.options import parse_numbers
from feint.errors import InputError

_SIZE_HELP = "The model's input size, such as 224. Image files are resized and center-cropped to it."
_CLASSES_HELP = "Class names in output order: cat,dog, a text file with one name per line, or a JSON list."


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The arguments of `configure_model`."""

    classes: Annotated[str | None, typer.Option(metavar="NAMES|FILE", help=_CLASSES_HELP)] = None
    mean: Annotated[
        str | None, typer.Option(metavar="NUMBERS", help="The normalization mean, such as 0.485,0.456,0.406.")
    ] = None
    std: Annotated[
        str | None, typer.Option(metavar="NUMBERS", help="The normalization std, such as 0.229,0.224,0.225.")
    ] = None
    size: Annotated[str | None, typer.Option(metavar="N|HxW", help=_SIZE_HELP)] = None
    output: Annotated[str | None, typer.Option(help="The model's outputs: logits or probabilities.")] = None
    task: Annotated[str | None, typer.Option(help="The model's task: multiclass or binary.")] = None
    max_batch_size: Annotated[int | None, typer.Option(help="The maximum images per model call.")] = None

    def load_model(self, source: str, weights: Path | None, seed: int) -> "feint.Classifier":
        model = feint.configure_model(
            feint.load_model(source, seed=seed),
            weights=weights,
            classes=None if self.classes is None else _parse_classes(self.classes),
            mean=None if self.mean is None else parse_numbers(self.mean),
            std=None if self.std is None else parse_numbers(self.std),
            size=None if self.size is None else _parse_size(self.size),
            output=self.output,
            task=self.task,
            max_batch_size=self.max_batch_size,
        )
        resume_garbage_collection()
        return model

    def load_models(
        self, sources: list[str], also: list[str] | None, weights: Path | None, seed: int
    ) -> tuple[list["feint.Classifier"], list["feint.Classifier"]]:
        """Return the models to attack, and those of the transfer matrix: all, or none if there is one."""
        if weights and len(sources) > 1:
            raise InputError("--weights requires a single --model. Save each model as a directory.")
        models = [self.load_model(source, weights, seed) for source in sources]
        transfer_models = [*models, *(feint.load_model(source, seed=seed) for source in also or [])]
        return models, transfer_models if len(transfer_models) > 1 else []


@dataclass(frozen=True, kw_only=True)
class PatchModelOptions(ModelOptions):
    """For `feint patch`, whose --size is that of the patch."""

    size: Annotated[str | None, typer.Option("--input-size", metavar="N|HxW", help=_SIZE_HELP)] = None


def resume_garbage_collection() -> None:
    """Call after the heavy imports, whose objects live until exit and need no collecting."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def _parse_classes(text: str) -> str | list[str]:
    from feint.models.configuration import strip_class_names

    if os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises for a list longer than a file name can be)
        return text
    if "," not in text:
        raise InputError(f"--classes {text} is neither a file nor a comma-separated list of class names.")
    return strip_class_names(text.split(","))


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX×,]([1-9]\d*))?", text)):
        raise InputError(f"The input size must be N or HEIGHTxWIDTH, such as 224 or 224x320; got {text!r}.")
    return int(match[1]), int(match[2] or match[1])
