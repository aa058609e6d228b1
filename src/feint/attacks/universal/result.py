"""The results of `universal` and `patch`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from feint.attacks.ensemble import prepare_model_inputs
from feint.attacks.per_image.image_list import encode_png, write_png
from feint.attacks.transfer_result import TransferResult, describe_transfers, get_transfer_figures
from feint.attacks.universal.file_resize import perturb_file
from feint.attacks.universal.score import UniversalScore
from feint.attacks.universal.scoring import SCORING_STREAM, score_perturbations
from feint.class_names import get_short_name
from feint.data.dataset import Data, as_data
from feint.errors import InputError
from feint.io.lazy_array import Pixels
from feint.io.pixels import as_pixels, to_float
from feint.jobs.lifecycle import as_classifiers, start_job
from feint.jobs.validation import EXCLUSION_PREFIX, select_held_out
from feint.metrics import History, format_percent
from feint.models.classifier import Classifier, as_classifier
from feint.models.preprocessing import Preprocessing
from feint.results import Result
from feint.rng import create_generator
from feint.threat_models import THREAT_MODELS, ThreatModel, describe_eps
from feint.transforms.compose import Compose, parse_stored_transform, parse_transform
from feint.transforms.patch_placement import PatchPlacement, parse_patch_transform
from feint.transforms.resamplers import DEFAULT_RESAMPLER

NOT_ON_FILES = (
    "The rates are for the model's input size, because the image files are gone or the custom norm is not "
    "available. On files they can be lower."
)


@dataclass(kw_only=True, repr=False, eq=False)
class UniversalResult(Result):
    """One universal perturbation per target.

    Attributes:
        delta: The `[targets, C, H, W]` perturbations.
        targets: The target of each perturbation, or None if it is untargeted.
        history: The loss and success rate of each step's batch.
        used_fingerprints: Those of the images that the optimization used, which no score counts.
        scores: The latest result of `score`, which the report shows.
        transfers: The latest result of `transfer_to`.
    """

    kind = "universal"
    separate_files = (("delta", "noise.safetensors"),)
    noun: ClassVar[str] = "universal perturbation"
    plural_noun: ClassVar[str] = "universal perturbations"

    delta: Tensor
    targets: list[int | None]
    history: History
    used_fingerprints: Tensor = field(metadata={"stored as": "seen"})
    scores: UniversalScore | None = None
    transfers: list[TransferResult] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        # These can be a user's code, which is not saved.
        self.threat_model: ThreatModel | None = None
        self.transform: Compose | None = None

    def apply(self, images: Any, row: int = 0, *, survive: Any = None, seed: int = 0) -> Tensor:
        """Add a perturbation to images and clamp them, or paste a patch on each at a random pose.

        Args:
            images: A tensor or array of images of the optimized size.
            row: The index of the perturbation in `delta`.
            survive: Transformations to apply as well. For a patch, by default those it was optimized for.
            seed: The seed of the patch placements and the transformations.

        Returns:
            The perturbed `[N, C, H, W]` images in [0, 1].

        Raises:
            InputError: The images have another shape, or `row` is out of range.
        """
        if not -len(self.delta) <= row < len(self.delta):
            raise InputError(f"row must be an index into targets={self.targets}; got row={row}.")
        pixels = as_pixels(images)
        self.check_size(pixels)
        is_plain = survive is None and not isinstance(self, PatchResult)
        transform = Compose() if is_plain else self.resolve_transform(survive)
        return self.perturb_images(pixels, row, transform, range(len(pixels)), seed)

    def score(
        self,
        model: nn.Module,
        data: Any,
        *,
        survive: Any = None,
        include_training: bool = False,
        seed: int = 0,
        progress: bool = True,
    ) -> UniversalScore:
        """Evaluate each perturbation on held-out images, and store the score in `scores`.

        If `data` is image files, a perturbation is put on each file as by `feint.apply`, and the model reads
        that file through its own resize and crop.

        Args:
            model: The model, which runs in full precision.
            data: The test images. Those that the optimization used are excluded.
            survive: Transformations as for the optimization. By default, those that it used.
            include_training: Whether to count the model's training images.
            seed: The random seed.
            progress: Whether to report progress.

        Returns:
            The predictions, success rates and accuracies.

        Raises:
            InputError: The classes or the image shape do not match, or no image is held out.
        """
        classifier, transform = as_classifier(model), self.resolve_transform(survive)
        data, notes = select_held_out(as_data(data, classifier), classifier, include_training)
        self.scores = self._score(classifier, data, to_float, transform, seed, progress).bind_result(self)
        if not self.transfers:  # an earlier exclusion applied only to the replaced scores
            self.notes = [note for note in self.notes if not note.startswith(EXCLUSION_PREFIX)]
        self.add_notes(notes)
        return self.scores

    def transfer_to(
        self,
        models: Any,
        data: Any,
        *,
        survive: Any = None,
        include_training: bool = False,
        seed: int = 0,
        progress: bool = True,
    ) -> list[TransferResult]:
        """Score on other models, each with its own preprocessing, and store the outcome in `transfers`.

        Args:
            models: A model or a list of models.
            data: The test images, of the optimized size. All models are scored on the same ones.
            survive: As for `score`.
            include_training: Whether to count the training images of any of the models.
            seed: The random seed.
            progress: Whether to report progress.

        Returns:
            The success rates on each model.

        Raises:
            InputError: As for `score`.
        """
        classifiers, transform, transfers = as_classifiers(models), self.resolve_transform(survive), []
        data, notes = select_held_out(as_data(data, classifiers[0]), classifiers, include_training)
        self.add_notes(notes)
        for model in classifiers:
            score = self._score(model, data, partial(prepare_model_inputs, model), transform, seed, progress)
            hits, counts = torch.tensor([(rate.hits, rate.count) for rate in score.success]).T
            transfers.append(TransferResult(model.name, hits, counts, len(score.labels)))
        self.transfers = transfers
        return transfers

    def finding(self) -> str:
        count, scores = len(self.targets), self.scores
        subject = f"{count} {self.plural_noun}" if count > 1 else f"One {self.noun}"
        subject += f" {self.describe_constraint()}"
        if scores is None or not scores.rate.count:
            reason = "call score with held-out images" if scores is None else "no held-out image is eligible"
            return f"{subject}. The success rate is unknown: {reason}.{describe_transfers(self.transfers)}"
        text = f"{subject} {self._describe_effect(scores)}."
        if (input_size_rate := scores.input_size_rate) is not None:
            text += (
                f" Added at the model's input size, the success rate is {format_percent(input_size_rate)}."
            )
        if scores.has_true_labels:
            text += f" Accuracy is {format_percent(scores.clean_accuracy)} on clean images"
            text += f" and {format_percent(min(scores.accuracy))} under "
            text += "the strongest one." if count > 1 else "attack."
        return self.append_scoring_model(text, scores.model) + describe_transfers(self.transfers)

    def compute_metrics(self) -> dict[str, Any]:
        return (self.scores.compute_metrics() if self.scores else {}) | get_transfer_figures(self.transfers)

    def describe_constraint(self) -> str:
        text = f"within {describe_eps(self.settings['norm'], self.settings['eps'])}"
        return f"{text}, under transformations," if self.scores and self.scores.survive else text

    def get_target_name(self, row: int) -> str:
        target = self.targets[row]
        return "any wrong class" if target is None else get_short_name(self.classes[target])

    def get_image_shape(self) -> list[int]:
        return list(self.delta.shape[1:])

    def check_size(self, pixels: Pixels) -> None:
        if (actual := list(pixels.shape[1:])) != (expected := self.get_image_shape()):
            raise InputError(f"The {self.noun} is for images of shape {expected}; got {actual}.")

    def get_threat_model(self) -> ThreatModel | None:
        """Return None for a loaded result of a user's `ThreatModel`, of which only the name is stored."""
        return self.threat_model or THREAT_MODELS.get(self.settings.get("norm", "linf"))

    def resolve_transform(self, survive: Any) -> Compose:
        if survive is None:
            return self.transform or parse_transform(self.settings.get("survive"))
        return self._parse_transform(survive)

    def list_resamplers(self, transform: Compose) -> list[str]:
        return transform.resamplers

    def perturb_images(
        self,
        images: Tensor,
        row: int,
        transform: Compose,
        indices: Iterable[int],
        seed: int,
        resampler: str = DEFAULT_RESAMPLER,
    ) -> Tensor:
        """As `apply`. An image's random parameters depend only on `seed` and on its entry in `indices`."""
        outputs = (to_float(images) + self.delta[row]).clamp(0, 1)
        for output, index in zip(outputs, indices, strict=True) if transform else ():
            output[:] = transform.transform_pixels(
                output, create_generator(seed, SCORING_STREAM, index), resampler
            )
        return outputs

    def perturb_file(
        self, image: Image.Image, original: Tensor, row: int, preprocessing: Preprocessing
    ) -> Image.Image:
        """Put a perturbation on `image`, which `preprocessing` turns into `original`."""
        threat_model = self.get_threat_model()
        assert threat_model
        return perturb_file(
            image, original, self.delta[row], preprocessing, threat_model, self.settings["eps"]
        )

    def _parse_transform(self, survive: Any) -> Compose:
        transform = parse_transform(survive)
        transform.check_channel_count(self.delta.shape[1])
        return transform

    def _describe_effect(self, scores: UniversalScore) -> str:
        rate, success = format_percent(scores.rate), scores.success
        noun = "image" if scores.input_size_predictions is None else "image file"
        if len(self.targets) > 1:
            rows = sorted((row for row in range(len(success)) if success[row].count), key=success.__getitem__)
            worst, best = (
                f"{format_percent(success[row])} for “{self.get_target_name(row)}”"
                for row in (rows[0], rows[-1])
            )
            return f"(one per target) succeed on {rate} of held-out {noun}s, from {worst} to {best}"
        images = f"{rate} of {scores.rate.count:,} held-out {noun if scores.rate.count == 1 else noun + 's'}"
        if self.targets[0] is not None:
            return f"makes the model predict “{self.get_target_name(0)}” for {images} of other classes"
        if scores.has_true_labels:
            return f"makes the model misclassify {images} that it otherwise classifies correctly"
        return f"changes the prediction on {images}"

    def _score(
        self,
        classifier: Classifier,
        data: Data,
        to_input: Callable[[Tensor], Tensor],
        transform: Compose,
        seed: int,
        progress: bool,
    ) -> UniversalScore:
        self.check_size(data.pixels)
        with start_job(
            classifier,
            data,
            seed=seed,
            progress=progress,
            convert_data=False,
            to_input=to_input,
            check_classes=self.check_classes,
        ) as job:
            held_out = data.exclude_fingerprints(self.used_fingerprints)
            if isinstance(self, PatchResult):  # its placement already resamples it
                held_out = held_out.drop_files()
            elif held_out.files and not (held_out.files.exist() and self.get_threat_model()):
                held_out = held_out.drop_files()
                self.add_notes([NOT_ON_FILES])
            score = score_perturbations(job, self, held_out, transform, to_input)
        self.add_notes(job.notes)
        return score


@dataclass(kw_only=True, repr=False, eq=False)
class PatchResult(UniversalResult):
    """One adversarial patch per target. `delta` holds their `[targets, C, size, size]` pixels in [0, 1].

    Attributes:
        image_shape: The `[C, H, W]` shape of the images that the patches were optimized on.
    """

    kind = "patch"
    separate_files = (("delta", "patch.safetensors"),)
    noun, plural_noun = "patch", "patches"

    image_shape: list[int]

    def describe_constraint(self) -> str:
        return "of {0}×{0} pixels at random positions".format(self.settings["size"])

    def get_image_shape(self) -> list[int]:
        return self.image_shape

    def get_placement(self, row: int, transform: Compose | None = None) -> PatchPlacement:
        """Return the placement of patch `row`; by default without a user's transforms."""
        transform = transform or parse_stored_transform(self.settings["survive"])
        return PatchPlacement(self.delta[row][None], self.settings["shape"], transform)

    def list_resamplers(self, transform: Compose) -> list[str]:
        return [DEFAULT_RESAMPLER]

    def _parse_transform(self, survive: Any) -> Compose:
        transform = parse_patch_transform(survive)
        self.get_placement(0, transform).check_image_size(*self.image_shape[1:])
        return transform

    def perturb_images(
        self,
        images: Tensor,
        row: int,
        transform: Compose,
        indices: Iterable[int],
        seed: int,
        resampler: str = DEFAULT_RESAMPLER,
    ) -> Tensor:
        placement, outputs = self.get_placement(row, transform), torch.empty(images.shape)
        for output, image, index in zip(outputs, images, indices, strict=True):
            generator = create_generator(seed, SCORING_STREAM, index)
            output[:] = placement.transform_with_pillow(image, generator)
        return outputs

    def list_printable_images(self) -> list[tuple[str, Image.Image]]:
        rows = range(len(self.delta))
        return [(self.get_target_name(row), self.get_placement(row).render_patch()) for row in rows]

    def write_files(self, directory: Path) -> None:
        for row, (_, image) in enumerate(self.list_printable_images()):
            name = "patch.png" if len(self.delta) == 1 else f"patch-{row}.png"
            write_png(encode_png(image), directory / name)
        super().write_files(directory)
