"""What `train` and `harden` share: validate the input, open the run, and train a copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from feint.data.dataset import Data, as_data
from feint.data.label_checks import check_label_alignment
from feint.data.selection import sample_stratified
from feint.distributed import get_distributed_context
from feint.errors import InputError
from feint.io.checkpoints import get_checkpoint_file, has_checkpoints
from feint.jobs.fingerprint import fingerprint_component
from feint.jobs.lifecycle import Job, start_job
from feint.models.classifier import Classifier, as_classifier
from feint.models.loading import REPLICA_ATTRIBUTE
from feint.training.augmentation import select_augmentation
from feint.training.config import Attempt, TrainingConfig
from feint.training.fine_tuning import is_trained
from feint.training.methods import RobustTraining, TrainingMethod
from feint.training.record import set_training_record
from feint.training.sampling import compute_untransformed_fingerprints, detect_sampling
from feint.training.trainable_models import (
    copy_for_training,
    find_batch_norms,
    open_training_evaluator,
)
from feint.training.trainer import DataSplit, Trainer
from feint.training.validation import (
    split_validation,
)

MAX_GIVEN_VALIDATION_IMAGES = 2000


@torch.inference_mode(False)
def train_copy(
    model: nn.Module, source: Any, data: Data, config: TrainingConfig, earlier: Sequence[TrainingConfig] = ()
) -> nn.Module:
    """Return a trained copy of `model`, with its type, device and dtypes. `data` was read from `source`.

    `earlier` has the same call under earlier versions' defaults. One with a checkpoint replaces `config`.
    """
    check_training_data(data)
    classifier, sample = copy_for_training(model, data), data.get_sample()
    _check_batch_size(classifier, config.schedule.batch_size, len(data))
    training_indices, validation_indices = torch.arange(len(data)), torch.arange(0)
    if config.validation is None:
        training_indices, validation_indices = split_validation(data, config.method, config.seed)
    _check_batch_size(classifier, config.schedule.batch_size, len(training_indices))
    has_second_epoch = config.schedule.steps > max(1, len(training_indices) // config.schedule.batch_size)
    needs_reload = has_second_epoch or config.augment == "auto" or not config.schedule.is_step_limited
    sampling = detect_sampling(source, data, needs_reload=needs_reload)
    with start_job(
        classifier, data, seed=config.seed, progress=config.progress, convert_data=False, training=True
    ) as job:
        config.method.check_model(job.evaluator, sample)
        _resolve_classes(job, config.method)
        validation = job.data[validation_indices]
        validation_weights = sampling.get_weights(validation_indices)
        extra: list[Tensor | bytes] = [] if sampling.weights is None else [sampling.weights]
        if config.validation is not None:
            validation = _load_validation(job, config)
            validation_weights = torch.ones(len(validation))
            extra += [validation.compute_fingerprints(), torch.as_tensor(validation.labels)]
        config, process_count = _open_training_run(job, [config, *earlier], extra)
        augmentation = select_augmentation(config.augment, job.data, is_augmented=sampling.is_augmented)

    split = DataSplit(training_indices, validation, validation_weights)
    with open_training_evaluator(classifier, sample, config.seed) as (evaluator, dtypes):
        config.method.prepare_evaluator(evaluator)
        trainer = Trainer(job, config, evaluator, dtypes, sampling, augmentation, split)
        record = trainer.train_model(Attempt(config.schedule.lr, process_count))

    fingerprints = [data.compute_fingerprints(), compute_untransformed_fingerprints(source, classifier)]
    fingerprints += [] if config.validation is None else [validation.compute_fingerprints()]
    classifier.training_fingerprints = torch.cat([classifier.training_fingerprints, *fingerprints]).unique()
    settings = config.settings | ({"run": job.run.name} if job.run.checkpoint else {}) | record.settings
    set_training_record(classifier, record._replace(settings=settings, seconds=job.seconds))
    vars(classifier.net)[REPLICA_ATTRIBUTE] = not job.run.distributed.is_main_process
    classifier.to(as_classifier(model).get_first_weight().device).eval()
    return classifier if isinstance(model, Classifier) else classifier.net


def check_training_data(data: Data) -> None:
    if data.labels is None or not len(data):
        raise InputError("Training requires labeled images; pass an (images, labels) pair.")


def _check_batch_size(classifier: Classifier, batch_size: int, image_count: int) -> None:
    if 1 in (batch_size, classifier.max_batch_size, image_count) and find_batch_norms(classifier):
        raise InputError(
            "A model with BatchNorm needs at least 2 images per training batch; "
            f"got batch_size={batch_size}, max_batch_size={classifier.max_batch_size} "
            f"and {image_count:,} training images."
        )


def _resolve_classes(job: Job, method: TrainingMethod) -> None:
    """Check the labels. A trained model that is hardened keeps its classes; any other can learn new ones."""
    evaluator, classifier = job.evaluator, job.evaluator.classifier
    keeps_classes = isinstance(method, RobustTraining) and is_trained(evaluator)
    if not keeps_classes:
        job.data = job.data.pad_classes(len(job.classes))
    job.data.check_labels(len(job.classes))
    if keeps_classes:
        check_label_alignment(job.data, job.classes, evaluator.predict_classes)
    if job.data.classes and classifier.classes is None:
        classifier.classes = job.data.get_class_names(classifier, job.classes)


def _load_validation(job: Job, config: TrainingConfig) -> Data:
    """Return a sample of the caller's validation images, without those that are also training images."""
    data, image_shape = as_data(config.validation, job.evaluator.classifier), job.data.pixels.shape[1:]
    if data.labels is None or not len(data) or data.pixels.shape[1:] != image_shape:
        raise InputError(f"validation must be labeled images of the size of data, {job.data}; got {data}.")
    data.pad_classes(len(job.classes)).check_labels(len(job.classes))
    if is_trained(job.evaluator):
        check_label_alignment(data, job.classes, job.evaluator.predict_classes)
    is_training = torch.isin(data.compute_fingerprints(), job.data.compute_fingerprints())
    if is_training.all():
        raise InputError(f"All {len(data):,} images of validation are also in data. Pass others, or omit it.")
    return sample_stratified(data[~is_training], MAX_GIVEN_VALIDATION_IMAGES, config.seed)


def _open_training_run(
    job: Job, configs: list[TrainingConfig], extra: list[Tensor | bytes]
) -> tuple[TrainingConfig, int]:
    """Open the first run that has a checkpoint, or else the first; return it with its hash's process count.

    That is 1, so that any process count finds the checkpoint. Format 1 has the actual count.
    """
    config, distributed = configs[0], get_distributed_context()
    components: list[object] = [config.updates.optimizer, config.augment]
    if isinstance(config.method, RobustTraining) and not config.method.threat_model.is_built_in:
        components.append(config.method.threat_model)
    extra = extra + [fingerprint_component(part) for part in components if not isinstance(part, str | None)]
    runs = [(one, count) for one in configs for count in sorted({1, distributed.world_size})]

    def find_checkpointed_run() -> int:
        if config.checkpoints is None or len(runs) == 1 or not has_checkpoints(config.checkpoints):
            return 0
        for index, (one, count) in enumerate(runs):
            name = job.compute_hash(one.settings | {"processes": count}, extra)
            if get_checkpoint_file(config.checkpoints, name).exists():
                return index
        return 0

    config, process_count = runs[distributed.run_and_broadcast(find_checkpointed_run)]
    job.open_run(config.settings | {"processes": process_count}, config.checkpoints, extra)
    return config, process_count
