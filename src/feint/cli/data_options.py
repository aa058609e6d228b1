"""The options that select images."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import feint
from feint.cli import options
from feint.cli.output import print_message
from feint.errors import InputError, check_counts

if TYPE_CHECKING:
    from feint.jobs.splits import Splits

_MIN_ACCURACY_HELP = "Exit with 1 if the measured accuracy is below this fraction, such as 0.9."


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The arguments of `load_data`."""

    data: Annotated[str, typer.Option(help=options.DATA_HELP)]
    file_column: Annotated[str | None, typer.Option(help="The table column of images or file names.")] = None
    label_column: Annotated[str | None, typer.Option(help="The table column of labels.")] = None
    image_directory: Annotated[
        Path | None, typer.Option(help="The directory that a table's file names are relative to.")
    ] = None
    label_type: Annotated[str | None, typer.Option(help="How numeric labels are read: name or index.")] = None
    trust_labels: Annotated[
        bool, typer.Option("--trust-labels", help="Skip the check for shifted or permuted labels.")
    ] = False
    include_training: options.IncludeTraining = False

    def load_data(
        self, source: str, model: "feint.Classifier", split: str, image_directory: Path | None = None
    ) -> "feint.Data":
        arguments = options.drop_unset(
            file_column=self.file_column,
            label_column=self.label_column,
            image_directory=image_directory or self.image_directory,
            label_type=self.label_type,
        )
        data = feint.load_data(source, model, split=split, **arguments)
        data.trust_labels = self.trust_labels
        return data


@dataclass(frozen=True, kw_only=True)
class SplitOptions(DataOptions):
    """For commands that optimize on one set of images and score on another."""

    test: Annotated[str | None, typer.Option(help="The test set. Default: a fifth of --data.")] = None
    test_image_directory: Annotated[
        Path | None, typer.Option(help="--image-directory for --test, if it differs.")
    ] = None

    def load_splits(self, model: "feint.Classifier") -> "Splits":
        if self.test is None and self.test_image_directory is not None:
            raise InputError("--test-image-directory requires --test.")
        train = self.load_data(self.data, model, "train")
        test = None
        if self.test is not None:
            test = self.load_data(self.test, model, "test", self.test_image_directory)
        return feint.split_data(train, model, test, include_training=self.include_training)


@dataclass(frozen=True, kw_only=True)
class SampleOptions(DataOptions):
    """For commands that measure on a test set."""

    count: Annotated[
        int | None, typer.Option(help="Use a random sample of this many images, stratified by class.")
    ] = None

    def load_sample(self, models: list["feint.Classifier"], seed: int) -> "feint.Data":
        check_counts(count=self.count)
        data = self.load_data(self.data, models[-1], "test")
        include_training = self.select_include_training(data, models)
        if self.count is None:
            return data
        sample = feint.sample_data(data, models, self.count, include_training=include_training, seed=seed)
        if len(sample) < min(self.count, len(data)):
            print_message(f"Only {len(sample):,} images are not training images; got --count {self.count}.")
        return sample

    def select_include_training(self, data: "feint.Data", models: list["feint.Classifier"]) -> bool:
        return self.include_training


@dataclass(frozen=True, kw_only=True)
class ThresholdOptions(SampleOptions):
    """For commands that can fail a CI run on their accuracy."""

    min_accuracy: Annotated[float | None, options.create_number_option(_MIN_ACCURACY_HELP)] = None

    def __post_init__(self) -> None:
        if self.min_accuracy is not None and not 0 <= self.min_accuracy <= 1:
            raise InputError(f"--min-accuracy must be in [0, 1], such as 0.9; got {self.min_accuracy:g}.")

    def load_sample(self, models: list["feint.Classifier"], seed: int) -> "feint.Data":
        data = super().load_sample(models, seed)
        if self.min_accuracy is not None and not len(data):
            raise InputError("--min-accuracy requires at least one image, and --data has none.")
        if self.min_accuracy is not None and data.labels is None:
            raise InputError("--min-accuracy requires true labels, or a constant model would pass.")
        return data

    def check_accuracy(self, accuracy: "feint.Rate") -> None:
        if self.min_accuracy is not None and not accuracy >= self.min_accuracy:  # NaN fails too
            print_message(f"Below --min-accuracy {self.min_accuracy:g}: {accuracy!r}.")
            raise typer.Exit(1)


class AccuracyOptions(ThresholdOptions):
    """For `feint evaluate`, which reports the training accuracy if every image is a training image."""

    def select_include_training(self, data: "feint.Data", models: list["feint.Classifier"]) -> bool:
        from feint.data.selection import find_training_images

        if self.include_training or not len(data) or not find_training_images(data, *models).all():
            return self.include_training
        if self.min_accuracy is not None:  # an exit code cannot say that the rate is not held out
            raise InputError(
                "--min-accuracy requires held-out images, and the model was trained on all of --data. "
                "Pass test images, or --include-training."
            )
        return True
