"""Threat models: how a perturbation is measured, stepped, projected and quantized.

A stored result has only the name of its threat model, and a user's class may not be at hand. The functions
that take `norm: str` therefore accept any name.
"""

from feint.errors import InputError, check_choice
from feint.threat_models.base import LEVEL_TOLERANCE as LEVEL_TOLERANCE
from feint.threat_models.base import TINY as TINY
from feint.threat_models.base import AttackDefaults as AttackDefaults
from feint.threat_models.base import ThreatModel as ThreatModel
from feint.threat_models.base import broadcast_rows as broadcast_rows
from feint.threat_models.base import compute_l2_norm as compute_l2_norm
from feint.threat_models.builtin import L2 as L2
from feint.threat_models.builtin import BuiltInThreatModel
from feint.threat_models.builtin import Linf as Linf
from feint.threat_models.sparse import L0, L1
from feint.threat_models.validation import check_threat_model as check_threat_model

THREAT_MODELS: dict[str, BuiltInThreatModel] = {"linf": Linf(), "l2": L2(), "l1": L1(), "l0": L0()}


def get_threat_model(norm: str | ThreatModel, *, allows_l0: bool = False) -> ThreatModel:
    """Return the threat model for a job's `norm` argument: a name in any case, or a `ThreatModel`."""
    if isinstance(norm, ThreatModel):
        # A class of the user's may be called L1 or L0: stored names are case-sensitive.
        is_reserved = str(norm.name) in THREAT_MODELS or str(norm.name).lower() in ("linf", "l2")
        if is_reserved and not norm.is_built_in:
            raise InputError(f"{type(norm).__name__}.name must not be a built-in name; got {norm.name!r}.")
        return norm
    if isinstance(norm, type):
        raise InputError(f"norm must be a name or a ThreatModel instance; got the class {norm.__name__}.")
    name = norm.lower() if isinstance(norm, str) else norm
    check_choice("norm", name, THREAT_MODELS)
    if name == "l0" and not allows_l0:
        raise InputError('norm="l0" is supported by attack, audit and verify_examples only.')
    return THREAT_MODELS[name]


def describe_eps(norm: str, eps: float) -> str:
    """Return a stored perturbation budget as a phrase for findings."""
    return THREAT_MODELS[norm].describe_eps(eps) if norm in THREAT_MODELS else f"{norm} norm {eps:.3g}"


def format_norm(norm: str, value: float) -> str:
    """Return a stored distance or budget as text for tables."""
    return THREAT_MODELS[norm].format_norm(value) if norm in THREAT_MODELS else f"{value:.3g}"


def get_norm_label(norm: str) -> str:
    """Return a stored norm's name for axes and headings, such as "L∞"."""
    return THREAT_MODELS[norm].label if norm in THREAT_MODELS else norm
