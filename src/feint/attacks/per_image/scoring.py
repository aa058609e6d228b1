"""Scoring adversarial examples under freshly sampled transformations, on independent implementations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from feint.attacks.parameterization import Examples, reduce_example
from feint.criteria import Misclassification
from feint.execution.evaluator import Evaluator
from feint.io.pixels import CHANNEL_COUNTS, to_float, to_uint8
from feint.metrics import Rate
from feint.models.preprocessing import Preprocessing
from feint.progress import track_progress
from feint.results import Score
from feint.rng import create_generator
from feint.transforms.compose import Compose, parse_transform

DEFAULT_SAMPLE_COUNT = 300
PILOT_SAMPLE_COUNT = 60  # per resampler; they reveal a failure rate of 5% with a probability of 95%
GALLERY_IMAGE_COUNT, GALLERY_SAMPLE_COUNT = 3, 6
SWEEP_VALUES = {"rotate": torch.linspace(-90, 90, 25), "scale": torch.linspace(0.5, 1.5, 17)}
_SCORING_STREAM = 1  # independent of the parameters of an attack with the same seed


@dataclass(frozen=True)
class Sweep:
    """The outcomes as the parameter of one transformation varies."""

    name: str = field(metadata={"stored as": "view"})
    values: Tensor
    success: Tensor = field(metadata={"stored as": "fooled"})  # [gallery images, values]
    probabilities: Tensor = field(metadata={"stored as": "chance"})  # of the adversarial classes


@dataclass(kw_only=True, repr=False, eq=False)
class TransformScore(Score):
    """The predictions for each adversarial example under random transformations.

    Attributes:
        resamplers: Per image, the implementation of scaling and rotation with the lowest success rate, which
            `predictions` are from. It is empty if the transformations have no geometry.
    """

    model: str
    survive: str  # empty if the examples were not transformed
    ranges: dict[str, Any]
    predictions: Tensor  # [images, samples]
    fooled: Tensor  # [images, samples]
    gallery: Tensor  # [gallery images, samples, C, H, W]
    gallery_predictions: Tensor
    sweeps: list[Sweep]
    resamplers: list[str] = field(default_factory=list)

    @property
    def rate(self) -> Tensor:
        """Per image, the fraction of transformations under which it stays adversarial."""
        return self.fooled.double().mean(1)

    @property
    def rates(self) -> list[Rate]:
        """As `rate`, with counts and confidence intervals."""
        return [Rate.from_mask(outcomes) for outcomes in self.fooled]

    @property
    def overall(self) -> Rate:
        """The rate over all transformations of these images. Its interval does not cover other images."""
        return Rate.from_mask(self.fooled)


def compute_example_input(preprocessing: Preprocessing, example: Image.Image | Tensor) -> Tensor:
    """Return the model's input for an image at its own size, or for pixels at the model's size."""
    return to_float(example if isinstance(example, Tensor) else preprocessing(example))


def score_transformations(
    evaluator: Evaluator,
    examples: Examples,
    preprocessing: Preprocessing,
    criterion: Misclassification,
    is_valid: Tensor,
    transform: Compose,
    sample_count: int,
    seed: int,
    progress: bool,
) -> TransformScore:
    """Classify `sample_count` transformations of each image; for an empty `transform`, the image itself."""
    indices, generator = range(len(criterion)), create_generator(seed, _SCORING_STREAM)
    sample_count = sample_count if transform else evaluator.sample_count
    predictions = torch.empty(len(indices), sample_count, dtype=torch.long)
    resamplers = []
    with track_progress("Scoring", predictions.numel(), progress) as update_progress:
        if transform:
            for index in indices:
                image = reduce_example(preprocessing, examples[index])
                render = partial(transform.render_with_pillow, image, preprocessing, generator=generator)
                resampler, predictions[index] = _score_worst_resampler(
                    evaluator, render, criterion[index : index + 1], transform.resamplers, sample_count
                )
                resamplers.append(resampler)
                update_progress((index + 1) * sample_count)
        else:
            for batch in evaluator.split_batches(len(indices)):
                inputs = torch.stack(
                    [compute_example_input(preprocessing, examples[i]) for i in indices[batch]]
                )
                for sample in range(sample_count):
                    predictions[batch, sample] = evaluator.predict_classes(inputs)
                update_progress(batch.stop * sample_count)

    gallery_indices = indices[:GALLERY_IMAGE_COUNT] if preprocessing.channels in CHANNEL_COUNTS else ()
    images = [reduce_example(preprocessing, examples[index]) for index in gallery_indices]
    render_samples = (transform or parse_transform("scale,rotate")).render_with_pillow
    gallery = [render_samples(image, preprocessing, GALLERY_SAMPLE_COUNT, generator) for image in images]
    gallery_predictions = [evaluator.predict_classes(inputs) for inputs in gallery]

    def run_sweep(name: str, values: Tensor) -> Sweep:
        def compute_logits(image: Image.Image) -> Tensor:
            samples = ({name: value} for value in values.view(-1, 1, 1))
            rendered = (Compose().transform_with_pillow(image, generator, sample) for sample in samples)
            return evaluator.compute_logits(torch.stack(list(map(preprocessing, rendered))) / 255)

        logits = torch.cat([compute_logits(image) for image in images])
        repeated = criterion[torch.arange(len(images)).repeat_interleave(len(values))]
        outcomes = repeated.is_adversarial(logits.argmax(1)), repeated.compute_probability(logits)
        return Sweep(name, values.clone(), *(outcome.view(len(images), -1) for outcome in outcomes))

    return TransformScore(
        model=evaluator.classifier.name,
        survive=str(transform),
        ranges={name: list(bounds) for name, bounds in transform.ranges.items()},
        predictions=predictions,
        fooled=criterion.is_adversarial(predictions.T).T & is_valid[:, None],
        gallery=to_uint8(torch.stack(gallery)) if images else torch.empty(0),
        gallery_predictions=torch.stack(gallery_predictions) if images else torch.empty(0),
        sweeps=[run_sweep(name, values) for name, values in SWEEP_VALUES.items() if images],
        resamplers=resamplers if len(transform.resamplers) > 1 else [],
    )


def _score_worst_resampler(
    evaluator: Evaluator,
    render: Callable[..., Tensor],
    criterion: Misclassification,
    resamplers: list[str],
    sample_count: int,
) -> tuple[str, Tensor]:
    """Return the resampler under which one example succeeds least often, and its predictions.

    All samples go to each resampler that fails in a pilot, or else to the one with the smallest margin.
    """

    def compute_margins(name: str, count: int) -> tuple[Tensor, Tensor]:
        batches = (render(rows.stop - rows.start, resampler=name) for rows in evaluator.split_batches(count))
        logits = torch.cat([torch.empty(0, len(evaluator.classes)), *map(evaluator.compute_logits, batches)])
        return criterion[torch.zeros(count, dtype=torch.long)].compute_margin(logits), logits.argmax(1)

    pilot_count = min(PILOT_SAMPLE_COUNT, sample_count)
    pilots = {name: compute_margins(name, pilot_count) for name in resamplers}
    failing = [name for name, (margins, _) in pilots.items() if margins.min() <= 0]
    predictions = {
        name: torch.cat([pilots[name][1], compute_margins(name, sample_count - pilot_count)[1]])
        for name in failing or [min(pilots, key=lambda name: float(pilots[name][0].min()))]
    }
    return min(predictions.items(), key=lambda item: int(criterion.is_adversarial(item[1]).sum()))
