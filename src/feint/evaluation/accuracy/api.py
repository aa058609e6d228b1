"""`evaluate`: a model's clean accuracy, with its training curve if feint trained it."""

from typing import Any

import torch
from torch import nn

from feint.errors import InputError
from feint.evaluation.accuracy.result import AccuracyResult
from feint.jobs.lifecycle import start_job
from feint.jobs.prediction import predict_dataset
from feint.jobs.validation import select_held_out
from feint.training.record import get_training_record

MAX_MISCLASSIFIED_IMAGES = 24  # that the result stores


@torch.inference_mode(False)
def evaluate(
    model: nn.Module, data: Any, *, include_training: bool = False, seed: int = 0, progress: bool = True
) -> AccuracyResult:
    """Measure clean accuracy.

    Args:
        model: A module or a `Classifier`.
        data: Labeled images. If feint trained the model on all of them, the result is the training accuracy.
        include_training: Also count the images that feint trained the model on.
        seed: The random seed, for a stochastic model.
        progress: Whether to report progress on stderr.

    Returns:
        The predictions, with `accuracy` and `confusion()`.

    Raises:
        InputError: `data` has no labels, or does not match the model.
    """
    with start_job(model, data, seed=seed, progress=progress) as job:
        evaluator, is_training = job.evaluator, job.find_training_images()
        keep_training = include_training or bool(is_training.all())
        data, notes = select_held_out(job.data, evaluator.classifier, keep_training)
        if data.labels is None:
            raise InputError("evaluate() requires true labels; pass data=(images, labels).")
        predictions = predict_dataset(
            evaluator, data, lambda batch: evaluator.predict_classes(data.take(batch)), progress
        )
    misclassified_indices = (predictions != data.labels).nonzero()[:MAX_MISCLASSIFIED_IMAGES, 0]
    record = get_training_record(evaluator.classifier)
    return AccuracyResult(
        model=job.model_name,
        classes=job.classes,
        settings={"seed": seed} | record.settings | {"device": str(evaluator.device)},
        seconds=record.seconds,
        notes=job.notes + notes,
        training_image_count=int(is_training.sum()) if keep_training else 0,
        labels=data.labels.clone(),
        predictions=predictions,
        misclassified_indices=misclassified_indices,
        misclassified_images=data.take(misclassified_indices),
        history=record.history,
        validation=record.validation,
    )
