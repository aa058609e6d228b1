"""`classify`: the most probable classes of each image."""

from typing import Any

from torch import nn

from feint.class_names import find_class_index
from feint.data.dataset import as_data
from feint.data.images import list_image_names, list_image_sources
from feint.errors import check_counts
from feint.evaluation.classification.result import ClassificationResult
from feint.execution.profile import ProfileDepth
from feint.jobs.lifecycle import start_job
from feint.jobs.prediction import predict_top_classes
from feint.jobs.validation import describe_exclusion
from feint.metrics import DEFAULT_TOP_COUNT
from feint.models.classifier import as_classifier

MAX_SAMPLE_IMAGES = 12  # that the result stores


def classify(
    model: nn.Module,
    images: Any,
    *,
    top: int = DEFAULT_TOP_COUNT,
    expect: Any = None,
    include_training: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> ClassificationResult:
    """Predict the most probable classes of each image.

    Args:
        model: A module or a `Classifier`.
        images: Files, directories, PIL images, pixels or a dataset.
        top: The number of classes per image.
        expect: A class index or name. The result's `rate` is then the fraction of images classified as it:
            for photographs of a printed adversarial example, the physical success rate.
        include_training: Also count the images that feint trained the model on in `rate`.
        seed: The random seed, for a stochastic model.
        progress: Whether to report progress on stderr.

    Returns:
        The predictions, as `top.indices` and `top.probabilities`.

    Raises:
        InputError: An argument is invalid, or the images do not match the model.
    """
    check_counts(top=top)
    sources = list_image_sources(images)
    classifier = as_classifier(model)
    data = as_data((sources, None) if sources else images, classifier)
    depth = ProfileDepth.ONE_PREDICTION if len(data) == 1 else ProfileDepth.STANDARD
    with start_job(classifier, data, seed=seed, progress=progress, convert_data=False, depth=depth) as job:
        expected = None if expect is None else find_class_index(expect, job.classes)
        top_classes = predict_top_classes(job.evaluator, job.data, top, progress)
    excluded = None if include_training or expected is None else job.find_training_images()
    result = ClassificationResult(
        **job.get_result_fields(),
        settings={"seed": seed, "device": str(job.evaluator.device)},
        names=list_image_names(sources, len(job.data)),
        top=top_classes,
        expected=expected,
        excluded=excluded,
        sample_images=job.data.pixels[:MAX_SAMPLE_IMAGES].clone(),
    )
    result.add_notes(describe_exclusion(0 if excluded is None else int(excluded.sum())))
    return result
