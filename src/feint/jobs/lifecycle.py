"""The lifecycle that every job shares: validate the inputs, run resumable work, and finalize the result.

Example:
    with start_job(model, data, seed=seed, progress=progress, include_training=False) as job:
        job.open_run(settings, out)
        merged = job.map_shards(process_shard, shard_size, "Attacking")
    return job.finalize_result(MyResult(**job.get_result_fields(), settings=settings, ...), out)
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor

from feint.class_names import check_same_classes
from feint.data.dataset import as_data
from feint.data.images import get_preprocessing
from feint.data.selection import find_training_images
from feint.errors import InputError
from feint.execution.evaluator import Evaluator, open_evaluator
from feint.execution.profile import ProfileDepth
from feint.io.directories import PathLike
from feint.io.pixels import resize_images, to_float
from feint.jobs.context import Run, compute_run_hash
from feint.jobs.runner import JobRunner
from feint.jobs.validation import select_held_out, validate_data
from feint.models.classifier import Classifier, as_classifier


class ResultFields(TypedDict):
    """The arguments of `Result` that follow from the job."""

    model: str
    classes: list[str]
    notes: list[str]
    seconds: float


@dataclass(kw_only=True)
class Job(JobRunner):
    """One call of an entry point. Its evaluators run only inside `start_job`; the rest stays usable after.

    Attributes:
        evaluators: One per model.
        classes: The class names of the first model, or those of the data if the model has none.
        exclusion_notes: The note on training images that were removed from `data`, if any were.
    """

    evaluators: list[Evaluator]
    classes: list[str]
    exclusion_notes: list[str]

    @property
    def evaluator(self) -> Evaluator:
        return self.evaluators[0]

    @property
    def model_name(self) -> str:
        return " + ".join(evaluator.classifier.name for evaluator in self.evaluators)

    @property
    def notes(self) -> list[str]:
        model_notes = dict.fromkeys(note for evaluator in self.evaluators for note in evaluator.notes)
        return [*model_notes, *self.exclusion_notes]

    def get_result_fields(self) -> ResultFields:
        return ResultFields(
            model=self.model_name, classes=self.classes, notes=self.notes, seconds=self.seconds
        )

    def find_training_images(self) -> Tensor:
        """Return a mask of the images in `data` that any of the models is known to have been trained on."""
        return find_training_images(self.data, *(evaluator.classifier for evaluator in self.evaluators))

    def open_run(
        self, settings: Mapping[str, Any], directory: PathLike | None, extra: Iterable[Tensor | bytes] = ()
    ) -> Run:
        """As `join_run`. The run hash covers the models, the data, `settings` and `extra`.

        `extra` has parts such as `fingerprint_component` of a user's loss, and is iterated only if needed.
        """
        logits = [evaluator.profile.probe_logits.flatten().float().cpu() for evaluator in self.evaluators]
        tolerance = 10 * max(evaluator.logit_tolerance for evaluator in self.evaluators)
        run = self.join_run(
            partial(self.compute_hash, settings, extra), directory, torch.cat(logits), tolerance
        )
        for evaluator in self.evaluators:  # free memory differs, but all processes must form the same shards
            evaluator.batch_size = run.distributed.run_and_broadcast(partial(int, evaluator.batch_size))
        return run

    def compute_hash(self, settings: Mapping[str, Any], extra: Iterable[Tensor | bytes]) -> str:
        models = [(evaluator.classifier, evaluator.classes) for evaluator in self.evaluators]
        return compute_run_hash(models, self.data, settings, extra)


def as_classifiers(models: Any) -> list[Classifier]:
    """Wrap one model, or each of a list or tuple of models."""
    model_list = list(models) if isinstance(models, list | tuple) else [models]
    if not model_list:
        raise InputError("The list of models is empty; pass at least one model.")
    return [as_classifier(model) for model in model_list]


@contextmanager
def start_job(
    models: Any,
    data: Any,
    *,
    seed: int,
    progress: bool,
    include_training: bool = True,
    convert_data: bool = True,
    to_input: Callable[[Tensor], Tensor] = to_float,
    check_classes: Callable[[list[str]], None] = lambda _: None,
    depth: ProfileDepth = ProfileDepth.STANDARD,
    training: bool = False,
) -> Iterator[Job]:
    """Validate the models and the data, and open one evaluator per model.

    Args:
        models: A model or a list. The models after the first get images resized to their own input size.
        data: Anything that `as_data` accepts.
        seed: Seeds the global generators, which are restored on exit.
        progress: Whether to report progress.
        include_training: False removes the models' training images from `job.data`. A job that returns
            every image keeps them, and excludes `job.find_training_images()` from its rates.
        convert_data: False if `data` is `Data` that was already converted for the first model.
        to_input: Maps images of another model's size to the first model's input, for scoring.
        check_classes: Checks the first model's class names before the labels are checked.
        depth: How much the profile verifies.
        training: The model is feint's own copy. The caller checks the labels, which it need not know yet.

    Raises:
        InputError: A model or the data is invalid, they do not match, or no image is held out.
    """
    start_time, classifiers = time.perf_counter(), as_classifiers(models)
    data = as_data(data, classifiers[0]) if convert_data else data
    data, exclusion_notes = select_held_out(data, classifiers, include_training)
    sample = to_input(data.get_sample())
    with ExitStack() as stack:
        evaluators: list[Evaluator] = []
        for classifier in classifiers:
            size = get_preprocessing(classifier).size if evaluators else None
            opened = open_evaluator(
                classifier, resize_images(sample, size), seed, training=training, depth=depth
            )
            evaluators.append(stack.enter_context(opened))
        first = evaluators[0]
        check_classes(first.classes)
        for evaluator in evaluators[1:]:
            check_same_classes(first.classes, evaluator.classes, evaluator.classifier.name)
        yield Job(
            evaluators=evaluators,
            data=data,
            device=first.device,
            classes=first.classes if training else validate_data(first, data, to_input),
            exclusion_notes=exclusion_notes,
            seed=seed,
            progress=progress,
            start_time=start_time,
        )
