"""The result of a per-image attack."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from feint.attacks.ensemble import prepare_model_inputs
from feint.attacks.per_image.file_names import assign_file_names
from feint.attacks.per_image.image_list import ImageList, encode_png, write_png
from feint.attacks.per_image.scoring import (
    DEFAULT_SAMPLE_COUNT,
    TransformScore,
    compute_example_input,
    score_transformations,
)
from feint.attacks.transfer_result import TransferResult, describe_transfers, get_transfer_figures
from feint.class_names import UNTARGETED, get_short_name
from feint.criteria import Misclassification
from feint.data.dataset import Data
from feint.data.image_discovery import has_image_suffix
from feint.data.images import ImageSource, get_preprocessing
from feint.errors import InputError, check_counts
from feint.execution.evaluator import Evaluator, open_evaluator
from feint.io.directories import PathLike
from feint.io.lazy_array import Pixels, iterate_blocks
from feint.io.pixels import CHANNEL_COUNTS, convert_to_image, convert_to_tensor, to_float
from feint.jobs.lifecycle import as_classifiers
from feint.jobs.prediction import predict_dataset
from feint.jobs.validation import describe_exclusion
from feint.metrics import History, Rate, TopClasses, format_percent
from feint.models.preprocessing import Preprocessing
from feint.results import Result
from feint.threat_models import describe_eps, format_norm, get_norm_label
from feint.transforms.compose import Compose, parse_transform

NO_PNG = (
    "The adversarial examples are saved in inputs.safetensors and not as PNG files, because the model's "
    "resize would remove the perturbation. To get adversarial files, attack the files themselves."
)


@dataclass(kw_only=True, repr=False, eq=False)
class AttackResult(Result):
    """One adversarial example per image; where the attack failed, its best candidate.

    Attributes:
        names: The name of each image.
        original_pixels: The unperturbed images, at the model's input size.
        pixels: The examples at the model's input size, `uint8` if quantized. `inputs` has them as floats.
        labels: The true classes, or the model's predictions if `has_true_labels` is false.
        has_true_labels: Whether labels were given.
        targets: The target class of each image, or -1 for an untargeted attack.
        success: Whether each example was verified as adversarial.
        distance: The norm of each perturbation, at the image's own size.
        before: The top classes of the unperturbed images.
        after: The top classes of the examples.
        history: The loss and success at each step.
        from_files: Whether the images were files or PIL images, which keep their own size.
        files: The PNG file name of each example, or empty if they cannot be saved as PNG.
        scores: The latest `score`, which the report includes.
        transfers: The latest `transfer_to`, which the report includes.
        queries: For `query`, the number of queries per image.
        improvements: For `query`, each (image index, query count, distance) at which a distance decreased.
        excluded: A mask of the images that are not held out, which rates exclude, or None.
        per_image_eps: The perturbation budget of each image, if `eps` was not one number.
        initially_adversarial: For a custom criterion, which images met it unperturbed.
        beyond_eps: For `verify_examples`, a mask of the examples whose distance is above `eps`.
        out_of_range: For `verify_examples`, a mask of the examples with NaN or a pixel outside [0, 1].
    """

    # The finding and the report also read these optional `settings`: "criterion" (the name of a custom one),
    # "mask" (truthy), "applied" (from `apply`) and "verified" (truthy, from `verify_examples`).
    kind = "attack"
    separate_files = (("pixels", "inputs.safetensors"),)
    lazy_fields = (("pixels", "pixels"), ("original_pixels", "original_pixels"))

    names: list[str]
    original_pixels: Pixels
    pixels: Pixels
    labels: Tensor
    has_true_labels: bool = field(metadata={"stored as": "labelled"})
    targets: Tensor
    success: Tensor
    distance: Tensor
    before: TopClasses
    after: TopClasses
    history: History
    from_files: bool = field(default=False, metadata={"stored as": "from_photos"})
    files: list[str] = field(default_factory=list)
    scores: TransformScore | None = None
    transfers: list[TransferResult] = field(default_factory=list)
    queries: Tensor | None = None
    improvements: Tensor | None = field(default=None, metadata={"stored as": "gains"})
    excluded: Tensor | None = None
    per_image_eps: Tensor | None = None
    initially_adversarial: Tensor | None = None
    beyond_eps: Tensor | None = None
    out_of_range: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._full_size_images = ImageList()
        self._sources: list[ImageSource] = []
        self._transform: Compose | None = None

    def attach_sources(
        self, sources: list[ImageSource], images: ImageList, transform: Compose, preprocessing: Preprocessing
    ) -> None:
        """Attach what `result.json` cannot store: the input files, their examples and the transformations."""
        self._transform, self.from_files, self._full_size_images = transform, bool(sources), images
        self._sources = [source.absolute() if isinstance(source, Path) else source for source in sources]
        self.add_notes(describe_exclusion(int((~self.is_held_out).sum())))
        _, channels, height, width = self.pixels.shape
        fits_png = self.pixels.dtype == torch.uint8 and channels in CHANNEL_COUNTS
        if self.from_files or (fits_png and preprocessing.preserves_size(height, width)):
            self.files = assign_file_names(self.names, Path(), [])
        elif fits_png:
            self.add_notes([NO_PNG])

    @property
    def images(self) -> Any:
        """The examples in [0, 1], each at its own size: `[N, C, H, W]`, or a list if the sizes differ."""
        if not self.from_files:
            return self.inputs
        images = [self.image(index) for index in range(len(self.names))]
        return torch.stack(images) if len({image.shape for image in images}) == 1 else images

    def image(self, row: int) -> Tensor:
        """Return `images[row]` without reading the other images."""
        pixels = convert_to_tensor(self._full_size_images[row]) if self.from_files else self.pixels[row]
        return to_float(pixels)

    @property
    def inputs(self) -> Tensor:
        """The examples as the model receives them: for files, after its resize and crop."""
        return to_float(self.pixels[:])

    @property
    def criterion(self) -> Misclassification:
        if name := self.settings.get("criterion"):
            raise InputError(
                f"score() and transfer_to() measure misclassification; this attack used criterion={name}. "
                "Call feint.verify_examples(model, images, result.images, criterion=...) instead."
            )
        return Misclassification.from_targets(self.targets, self.labels)

    @property
    def already(self) -> Tensor:
        """A mask of the images that were adversarial without a perturbation."""
        if self.initially_adversarial is not None:
            return self.initially_adversarial
        return self.criterion.is_adversarial(self.before.indices[:, 0])

    @property
    def rate(self) -> Rate:
        """The attack success rate on the held-out images that were not adversarial already."""
        return Rate.from_mask(self.success[~self.already & self.is_held_out])

    @property
    def is_held_out(self) -> Tensor:
        return torch.ones_like(self.success) if self.excluded is None else ~self.excluded

    def score(
        self,
        model: nn.Module,
        *,
        survive: Any = None,
        views: int = DEFAULT_SAMPLE_COUNT,
        seed: int = 0,
        progress: bool = True,
    ) -> TransformScore:
        """Classify each example under newly sampled transformations, which other libraries render.

        Scaling and rotation have three independent implementations, and each image gets its lowest rate.

        Args:
            model: The attacked model, or another with the same classes.
            survive: The transformations; by default those of the attack. Without any, each example is
                classified unchanged.
            views: The number of transformations per image.
            seed: The random seed.
            progress: Whether to report progress on stderr.

        Returns:
            The success rate of each image. It is also stored in `scores`.

        Raises:
            InputError: The model has other classes, `survive` is invalid, or the criterion was a custom one.
        """
        check_counts(views=views)
        criterion, channels = self.criterion, self.pixels.shape[1]
        survive = (self._transform or self.settings["survive"]) if survive is None else survive
        transform = parse_transform(survive)
        preprocessing = get_preprocessing(model) if self.from_files else Preprocessing(channels=channels)
        transform.check_channel_count(channels)

        examples = self._full_size_images or self.pixels
        if self.names:
            sample = compute_example_input(preprocessing, examples[0])[None]
        else:
            sample = Data(self.pixels, None).get_sample()
        with open_evaluator(model, sample, seed) as evaluator:
            self.check_classes(evaluator.classes)
            scores = score_transformations(
                evaluator,
                examples,
                preprocessing,
                criterion,
                self._is_valid,
                transform,
                views,
                seed,
                progress,
            )
        self.scores = scores.bind_result(self)
        self.add_notes(evaluator.notes)
        return scores

    def transfer_to(self, models: Any, *, seed: int = 0) -> list[TransferResult]:
        """Measure how the examples transfer to other models, each through its own preprocessing.

        Args:
            models: A model or a list of models with the same classes.
            seed: The random seed, for stochastic models.

        Returns:
            Per model, the success rate on the images that were not adversarial for it already. The list is
            also stored in `transfers`.

        Raises:
            InputError: A model has other classes, the criterion was a custom one, or the result was loaded
                and lacks the original files.
        """
        if self.from_files and not self._sources:
            raise InputError("A loaded result lacks the original files; use score(model), or attack again.")
        originals: Any = self._sources or self.original_pixels
        examples: Any = self._full_size_images or self.pixels
        transfers = []
        for model in as_classifiers(models) if self.names else []:
            with open_evaluator(model, prepare_model_inputs(model, examples[:1]), seed) as evaluator:
                self.check_classes(evaluator.classes)
                eligible = ~self._find_adversarial(evaluator, originals) & self.is_held_out
                success = self._find_adversarial(evaluator, examples) & eligible & self._is_valid
            transfers.append(TransferResult(model.name, success.long(), eligible.long(), len(success)))
        self.transfers = transfers
        return transfers

    def save(self, folder: PathLike, *, print_size: str | None = None) -> Path:
        check_output_directory(folder)
        if self.files:
            input_files = [path for source in self._sources if (path := _get_source_path(source))]
            # A loaded result does not know its input files, so it keeps the names that avoided them.
            names = self.names if self._sources else self.files
            self.files = assign_file_names(names, Path(folder).expanduser(), input_files)
        return super().save(folder, print_size=print_size)

    def list_printable_images(self) -> list[tuple[str, Image.Image]]:
        if not self.files:
            raise InputError("print_size requires examples that can be saved as PNG; attack image files.")
        rows = zip(self.names, self.success, self._iterate_pil_images(), strict=True)
        return [(name if success else f"{name} (attack failed)", image) for name, success, image in rows]

    def write_files(self, directory: Path) -> None:
        pngs: Iterator[bytes] = map(encode_png, self._iterate_pil_images())
        if self.from_files:  # those on disk are copied without decoding
            pngs = map(self._full_size_images.get_png, range(len(self.files)))
        for file_name, png in zip(self.files, pngs, strict=False):
            write_png(png, directory / file_name)
        super().write_files(directory)

    def open_saved_images(self, directory: Path) -> dict[str, Any]:
        attributes = {"files": self.files, "_full_size_images": self._open_png_files(directory)}
        return super().open_saved_images(directory) | attributes

    @classmethod
    def read_files(cls, directory: Path, record: dict[str, Any]) -> Self:
        result = super().read_files(directory, record)
        images = result._open_png_files(directory)
        result._full_size_images = ImageList(list(images)) if isinstance(result.pixels, Tensor) else images
        return result

    def check_classes(self, classes: list[str]) -> None:
        """A model that returned only labels may have more classes than were observed."""
        is_unnamed = self.classes == [str(index) for index in range(len(self.classes))]
        if not (is_unnamed and self.after.probabilities.isnan().any() and len(classes) >= len(self.classes)):
            super().check_classes(classes)

    def get_class_name(self, index: Tensor | int) -> str:
        return "any wrong class" if index == UNTARGETED else get_short_name(self.classes[int(index)])

    def compute_metrics(self) -> dict[str, Any]:
        missing: list[Any] = [None] * len(self.names)
        columns: dict[str, list[Any]] = {
            "name": self.names,
            "file": self.files or missing,
            "label": self.labels.tolist(),
            "target": [None if target == UNTARGETED else target for target in self.targets.tolist()],
            "success": self.success.tolist(),
            "already": self.already.tolist(),
            "distance": self.distance.tolist(),
            "prediction": self.after.indices[:, 0].tolist(),
            "survival": self.scores.rates if self.scores else missing,
        }
        violations = {"beyond_eps": self.beyond_eps, "out_of_range": self.out_of_range}
        optional = {"queries": self.queries, "eps": self.per_image_eps} | violations
        columns |= {key: values.tolist() for key, values in optional.items() if values is not None}
        return {
            "success": self.rate,
            "already": int(self.already.sum()),
            **({"survival": self.scores.overall} if self.scores else {}),
            **{key: int(mask.sum()) for key, mask in violations.items() if mask is not None},
            **get_transfer_figures(self.transfers),
            "images": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
        }

    def finding(self) -> str:
        if not self.names:
            return "There were no images to attack."
        # Describe the images of `rate`; if there are none, all attacked images.
        attacked = ~self.already & self.is_held_out if self.rate.count else ~self.already
        succeeded, already_count = self.success & attacked, int(self.already.sum())
        if attacked.any():
            sentences = [f"{self._describe_constraint(succeeded)}, {self._describe_outcome(attacked)}."]
            if already_count:
                sentences.append(f"Without a perturbation, {self._describe_goal(f'{already_count:,} more')}.")
            if not self.rate.count:
                sentences.append("None of the attacked images is held out.")
        else:
            subject = self.names[0] if already_count == 1 else f"all {already_count:,} images"
            sentences = [f"No perturbation was needed: {self._describe_goal(subject)}."]
        for mask, violation in ((self.beyond_eps, "beyond eps"), (self.out_of_range, "outside [0, 1]")):
            if mask is not None and mask.any():
                sentences.append(f"Rejected as {violation}: {int(mask.sum()):,} of {len(mask):,} examples.")
        if self.scores and self.scores.survive:
            count, percent = self.scores.overall.count, format_percent(self.scores.overall)
            sentences.append(f"Under {count:,} held-out transformations, success is {percent}.")
        if self.queries is not None and succeeded.any():
            median = "a median of " if succeeded.sum() > 1 else ""
            sentences.append(f"That took {median}{int(self.queries[succeeded].median()):,} queries.")
        text = " ".join(sentences) + describe_transfers(self.transfers)
        if not self.success.all():
            text += " A failed attack does not show that the model is robust."
        return self.append_scoring_model(text, self.scores.model if self.scores else self.model)

    @property
    def _is_valid(self) -> Tensor:
        """An example that `verify_examples` rejected is no success on any model."""
        if self.beyond_eps is None or self.out_of_range is None:
            return torch.ones_like(self.success)
        return ~(self.beyond_eps | self.out_of_range)

    def _describe_constraint(self, succeeded: Tensor) -> str:
        norm, eps = self.settings["norm"], self.settings["eps"]
        if "applied" in self.settings:
            return f"With the {self.settings['applied']}"
        if self.per_image_eps is not None:
            text = f"Within per-image budgets of up to {describe_eps(norm, float(self.per_image_eps.max()))}"
        elif eps is not None:
            text = f"Within {describe_eps(norm, eps)}"
        elif succeeded.any():
            distance = format_norm(norm, float(self.distance[succeeded].median()))
            text = f"At {'median ' if succeeded.sum() > 1 else ''}{get_norm_label(norm)} distance {distance}"
        else:
            text = "At any distance that was tried"
        return f"{text}, inside the mask" if self.settings.get("mask") else text

    def _describe_outcome(self, attacked: Tensor) -> str:
        name, rate = self.names[0], Rate.from_mask(self.success[attacked])
        condition = " reliably under transformations" if self.settings["survive"] else ""
        if len(self.names) > 1:
            noun = "supplied examples" if self.settings.get("verified") else "perturbed images"
            return self._describe_goal(f"{rate.hits:,} of {rate.count:,} {noun}") + condition
        if not rate.hits and ("applied" in self.settings or self.settings.get("verified")):
            return f"the attack on {name} fails"
        if not rate.hits:
            return f"no perturbation was found with which {self._describe_goal(name)}{condition}"
        if self.settings.get("criterion"):
            return self._describe_goal(name) + condition
        before, after = (self.get_class_name(top.indices[0, 0]) for top in (self.before, self.after))
        probability = self.after.probabilities[0, 0]
        confidence = "" if probability.isnan() else f" ({format_percent(float(probability))})"
        return f"the model classifies {name} as “{after}”{confidence} instead of “{before}”"

    def _describe_goal(self, subject: str) -> str:
        if name := self.settings.get("criterion"):
            return f"the criterion {name} is met for {subject}"
        if len(self.targets.unique()) > 1:
            return f"the model predicts the target class for {subject}"
        if self.targets[0] == UNTARGETED:
            return f"the model misclassifies {subject}"
        return f"the model classifies {subject} as “{self.get_class_name(self.targets[0])}”"

    def _find_adversarial(self, evaluator: Evaluator, images: Any) -> Tensor:
        def predict_batch(batch: slice) -> Tensor:
            return evaluator.predict_classes(prepare_model_inputs(evaluator.classifier, images[batch]))

        return self.criterion.is_adversarial(predict_dataset(evaluator, images, predict_batch))

    def _open_png_files(self, directory: Path) -> ImageList:
        return ImageList.from_files([directory / Path(name).name for name in self.files if self.from_files])

    def _iterate_pil_images(self) -> Iterator[Image.Image]:
        if self.from_files:
            return iter(self._full_size_images)
        return (convert_to_image(image) for block in iterate_blocks(self.pixels) for image in block)


def check_output_directory(directory: PathLike | None) -> None:
    """Refuse an output path that looks like an image file."""
    if directory is not None and has_image_suffix(Path(directory).name) and not Path(directory).is_dir():
        raise InputError(
            f"{directory} must be a directory. Adversarial examples are saved in it as PNG, because JPEG "
            "would remove the perturbation; to withstand JPEG compression, attack with --survive jpeg."
        )


def _get_source_path(source: ImageSource) -> Path | None:
    name = source if isinstance(source, Path) else getattr(source, "filename", "")
    return Path(name).absolute() if name else None
