"""Adversarial attacks, robustness audits, certification and adversarial training for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from feint.attacks.blackbox.api import query as query
    from feint.attacks.per_image.api import attack as attack
    from feint.attacks.per_image.external import verify_examples as verify_examples
    from feint.attacks.per_image.result import AttackResult as AttackResult
    from feint.attacks.problem import AttackProblem as AttackProblem
    from feint.attacks.universal.api import patch as patch
    from feint.attacks.universal.api import universal as universal
    from feint.attacks.universal.apply import apply as apply
    from feint.attacks.universal.result import UniversalResult as UniversalResult
    from feint.attacks.verification import Attack as Attack
    from feint.attacks.verification import CandidateTracker as CandidateTracker
    from feint.certification.api import certify as certify
    from feint.criteria import Criterion as Criterion
    from feint.criteria import Misclassification as Misclassification
    from feint.data.dataset import Data as Data
    from feint.data.images import load_images as load_images
    from feint.data.sources import load_data as load_data
    from feint.distributed import alone as alone
    from feint.errors import InputError as InputError
    from feint.evaluation.accuracy.api import evaluate as evaluate
    from feint.evaluation.audit.api import audit as audit
    from feint.evaluation.audit.gates import Gates as Gates
    from feint.evaluation.classification.api import classify as classify
    from feint.evaluation.comparison.api import compare as compare
    from feint.jobs.splits import sample_data as sample_data
    from feint.jobs.splits import split_data as split_data
    from feint.metrics import Rate as Rate
    from feint.models.classifier import Classifier as Classifier
    from feint.models.configuration import configure_model as configure_model
    from feint.models.loading import load_model as load_model
    from feint.models.loading import save_model as save_model
    from feint.models.preprocessing import Preprocessing as Preprocessing
    from feint.result_loading import load as load
    from feint.threat_models import ThreatModel as ThreatModel
    from feint.training.adversarial_loss import AdversarialLoss as AdversarialLoss
    from feint.training.adversarial_loss import perturb_batch as perturb_batch
    from feint.training.api import harden as harden
    from feint.training.api import train as train
    from feint.transforms.base import Transform as Transform

__version__ = "0.1.0"

# Loaded on first use, so that `feint --help` does not wait for torch.
_MODULES = {
    "AdversarialLoss": "training.adversarial_loss",
    "Attack": "attacks.verification",
    "CandidateTracker": "attacks.verification",
    "AttackProblem": "attacks.problem",
    "Criterion": "criteria",
    "Misclassification": "criteria",
    "ThreatModel": "threat_models",
    "Classifier": "models.classifier",
    "Data": "data.dataset",
    "AttackResult": "attacks.per_image.result",
    "Gates": "evaluation.audit.gates",
    "InputError": "errors",
    "UniversalResult": "attacks.universal.result",
    "Preprocessing": "models.preprocessing",
    "Rate": "metrics",
    "Transform": "transforms.base",
    "alone": "distributed",
    "apply": "attacks.universal.apply",
    "attack": "attacks.per_image.api",
    "audit": "evaluation.audit.api",
    "certify": "certification.api",
    "classify": "evaluation.classification.api",
    "compare": "evaluation.comparison.api",
    "configure_model": "models.configuration",
    "evaluate": "evaluation.accuracy.api",
    "harden": "training.api",
    "load": "result_loading",
    "load_data": "data.sources",
    "load_images": "data.images",
    "load_model": "models.loading",
    "patch": "attacks.universal.api",
    "perturb_batch": "training.adversarial_loss",
    "query": "attacks.blackbox.api",
    "sample_data": "jobs.splits",
    "save_model": "models.loading",
    "split_data": "jobs.splits",
    "train": "training.api",
    "universal": "attacks.universal.api",
    "verify_examples": "attacks.per_image.external",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'feint' has no attribute {name!r}")
        return getattr(import_module(f"feint.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
