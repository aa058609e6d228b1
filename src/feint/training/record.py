"""What a training run stores on the network that it returns, and in its checkpoint directory."""

from typing import Any, NamedTuple

from feint.io.checkpoints import get_checkpoint_directory, remove_checkpoint
from feint.io.directories import PathLike
from feint.metrics import History, ValidationCurve
from feint.models.classifier import Classifier

RECORD_ATTRIBUTE = "feint_training"


class TrainingRecord(NamedTuple):
    """The defaults describe a model that feint did not train."""

    history: History | None
    settings: dict[str, Any]
    seconds: float = 0.0
    validation: ValidationCurve | None = None


def set_training_record(model: Classifier, record: TrainingRecord) -> None:
    """Store plain types only, so that the network can be unpickled without feint."""
    curves = {"history": record.history, "validation": record.validation}
    plain_curves = {name: vars(curve) for name, curve in curves.items() if curve}
    vars(model.net)[RECORD_ATTRIBUTE] = {
        "settings": record.settings,
        "seconds": record.seconds,
    } | plain_curves


def get_training_record(model: Classifier) -> TrainingRecord:
    if not (stored := vars(model.net).get(RECORD_ATTRIBUTE)):
        return TrainingRecord(None, {})
    validation = ValidationCurve(**stored["validation"]) if "validation" in stored else None
    return TrainingRecord(History(**stored["history"]), stored["settings"], stored["seconds"], validation)


def remove_training_checkpoint(model: Classifier, directory: PathLike) -> None:
    """Delete the checkpoint of the run that trained `model`. Until then, the same call skips the training."""
    if run_name := get_training_record(model).settings.get("run"):
        remove_checkpoint(get_checkpoint_directory(directory, run_name))
