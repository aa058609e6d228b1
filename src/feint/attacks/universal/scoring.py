"""Scoring universal perturbations and patches on held-out images and files."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Protocol

import torch
from PIL import Image
from torch import Tensor

from feint.attacks.parameterization import open_for_model, reduce_example
from feint.attacks.universal.score import UniversalScore
from feint.data.dataset import Data
from feint.data.image_files import ImageFiles
from feint.data.images import get_preprocessing
from feint.io.pixels import to_float
from feint.jobs.lifecycle import Job
from feint.jobs.prediction import predict_dataset
from feint.models.preprocessing import Preprocessing
from feint.rng import create_generator
from feint.transforms.compose import Compose

EXAMPLE_COUNT = 8
SCORING_STREAM = 1  # independent of the random parameters of an optimization with the same seed


class Perturbations(Protocol):
    """What scoring needs of a `UniversalResult`."""

    targets: list[int | None]
    classes: list[str]

    def list_resamplers(self, transform: Compose) -> list[str]: ...

    def perturb_images(
        self, images: Tensor, row: int, transform: Compose, indices: Iterable[int], seed: int, resampler: str
    ) -> Tensor: ...

    def perturb_file(
        self, image: Image.Image, original: Tensor, row: int, preprocessing: Preprocessing
    ) -> Image.Image: ...


def score_perturbations(
    job: Job, result: Perturbations, data: Data, transform: Compose, to_input: Callable[[Tensor], Tensor]
) -> UniversalScore:
    """Score on `data`, whose images `to_input` maps to the model's inputs; on its files, if it has any."""
    rows, resamplers = range(len(result.targets)), result.list_resamplers(transform)

    def predict_tensors(batch: slice) -> Tensor:
        images, indices = data.take(batch), range(batch.start, batch.stop)
        predictions = [job.evaluator.predict_classes(to_input(images))]
        for resampler in resamplers[:1] if data.files else resamplers:
            for row in rows:
                perturbed = result.perturb_images(images, row, transform, indices, job.seed, resampler)
                predictions.append(job.evaluator.predict_classes(to_input(perturbed)))
        return torch.stack(predictions, 1)

    predictions = predict_dataset(job.evaluator, data, predict_tensors, job.progress).T.contiguous()
    input_size_predictions = None
    if data.files:
        input_size_predictions = predictions[1:]
        predictions = _predict_files(job, result, data, data.files, transform).T.contiguous()
    labels = predictions[0] if data.labels is None else data.labels.clone()
    example_indices = _select_example_indices(labels)
    variants = predictions[1:].view(len(resamplers), len(rows), len(data))
    score = UniversalScore(
        model=job.evaluator.classifier.name,
        targets=result.targets,
        class_count=len(result.classes),
        has_true_labels=data.labels is not None,
        labels=labels,
        clean=predictions[0],
        noisy=variants[0],
        excluded_count=len(job.data) - len(data),
        example_indices=example_indices,
        example_images=data.take(example_indices),
        seed=job.seed,
        survive=str(transform) or None,
        input_size_predictions=input_size_predictions,
    )
    if len(resamplers) == 1:
        return score
    hits = torch.tensor([[rate.hits for rate in replace(score, noisy=noisy).success] for noisy in variants])
    lowest = hits.argmin(0)
    return replace(score, noisy=variants[lowest, rows], resamplers=[resamplers[index] for index in lowest])


def _predict_files(
    job: Job, result: Perturbations, data: Data, files: ImageFiles, transform: Compose
) -> Tensor:
    """Return per file its clean prediction, and then those for each resampler and perturbation."""
    own = get_preprocessing(job.evaluator.classifier)
    preprocess, sources = own if own.size else files.preprocessing, files.list_sources()
    resamplers, target_count = result.list_resamplers(transform), len(result.targets)

    def render_inputs(index: int, image: Image.Image, row: int) -> Tensor:
        example = result.perturb_file(image, data.pixels[index], row, files.preprocessing)
        if not transform:
            return preprocess(example)[None]
        reduced, inputs = reduce_example(preprocess, example), []
        for resampler in resamplers:
            generator = create_generator(job.seed, SCORING_STREAM, index)
            inputs.append(preprocess(transform.transform_with_pillow(reduced, generator, None, resampler)))
        return torch.stack(inputs)

    def predict_batch(batch: slice) -> Tensor:
        # One decoded file at a time, since a batch of large photos would not fit in memory.
        predictions = []
        for index in range(batch.start, batch.stop):
            image = open_for_model(files.preprocessing, sources[index])
            variants = torch.stack([render_inputs(index, image, row) for row in range(target_count)], 1)
            inputs = torch.cat([preprocess(image)[None], variants.flatten(0, 1)])
            predictions.append(job.evaluator.predict_classes(to_float(inputs)))
        return torch.stack(predictions)

    return predict_dataset(job.evaluator, data, predict_batch, job.progress)


def _select_example_indices(labels: Tensor) -> Tensor:
    """Select independently of the outcome: the first image of each class, then the first of the others."""
    first_indices = [int((labels == label).nonzero()[0]) for label in labels.unique()[:EXAMPLE_COUNT]]
    indices = list(dict.fromkeys([*first_indices, *range(min(len(labels), EXAMPLE_COUNT))]))
    return torch.tensor(indices[:EXAMPLE_COUNT], dtype=torch.long)
