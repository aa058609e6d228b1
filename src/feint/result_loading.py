"""`load`: open a saved result."""

from pathlib import Path
from typing import Any

from feint.attacks.per_image.result import AttackResult
from feint.attacks.universal.result import PatchResult, UniversalResult
from feint.certification.result import CertificationResult
from feint.errors import InputError
from feint.evaluation.accuracy.result import AccuracyResult
from feint.evaluation.audit.model_comparison import AuditComparison
from feint.evaluation.audit.result import AuditResult
from feint.evaluation.classification.result import ClassificationResult
from feint.evaluation.comparison.result import ComparisonResult
from feint.io.directories import RESULT_FILE, PathLike
from feint.io.records import read_json
from feint.results import FORMAT, Result

RESULT_TYPES: tuple[type[Result], ...] = (
    UniversalResult,
    PatchResult,
    AccuracyResult,
    AttackResult,
    ClassificationResult,
    ComparisonResult,
    AuditResult,
    AuditComparison,
    CertificationResult,
)


def load(folder: PathLike) -> Any:
    """Open a result that `save` or a command wrote.

    Args:
        folder: The result's directory.

    Returns:
        The result, with the type that it had.

    Raises:
        InputError: The directory has no result, or one that is damaged or from a newer version of feint.
    """
    path = Path(folder).expanduser()
    record = read_json(path / RESULT_FILE, FORMAT)
    for result_type in RESULT_TYPES:
        if result_type.kind == record.get("kind"):
            return result_type.read_files(path, record)
    raise InputError(f"{path} holds a result of an unknown kind, {record.get('kind')!r}. Upgrade feint.")
