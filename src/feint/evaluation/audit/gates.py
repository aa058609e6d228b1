"""Release gates: the conditions under which an audit passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from feint.class_names import get_short_name
from feint.data.dataset import Data
from feint.errors import InputError
from feint.evaluation.audit.gate_outcome import GateOutcome
from feint.evaluation.audit.result import AuditResult
from feint.metrics import PairedDifference, Rate, format_percent
from feint.threat_models import describe_eps

TOLERANCE = 1e-9  # so that 9 of 10 meets 0.9


@dataclass(frozen=True, kw_only=True)
class Gates:
    """The conditions that `audit` checks, as fractions. They apply to rates, not to their intervals.

    Args:
        min_clean_accuracy: The lowest clean accuracy.
        min_accuracy: The lowest robust accuracy at the largest `eps`; or one value per `eps`, in its order.
        min_class_accuracy: The lowest robust accuracy of any class, at the largest `eps`.
        baseline: An earlier audit of the same images under the same threat model, from `audit` or `load`.
        max_regression: By how much clean accuracy, and robust accuracy at each `eps`, may be below those of
            `baseline`.

    Raises:
        InputError: A value is not in [0, 1], or `baseline` is not an audit of one model.
    """

    min_clean_accuracy: float | None = None
    min_accuracy: float | Sequence[float] | None = None
    min_class_accuracy: float | None = None
    baseline: AuditResult | None = None
    max_regression: float = 0.01

    def __post_init__(self) -> None:
        for name in ("min_clean_accuracy", "min_accuracy", "min_class_accuracy", "max_regression"):
            values: Any = getattr(self, name)
            is_list = name == "min_accuracy" and isinstance(values, list | tuple)
            for value in values if is_list else [values]:
                is_unset = value is None and not is_list and name != "max_regression"
                if not is_unset and not (isinstance(value, Real) and 0 <= float(value) <= 1):
                    raise InputError(f"{name} must be a fraction in [0, 1], such as 0.9; got {value!r}.")
        if self.baseline is not None and not isinstance(self.baseline, AuditResult):
            actual = type(self.baseline).__name__
            raise InputError(f"baseline must be an audit of one model, as from feint.load; got {actual}.")

    def __bool__(self) -> bool:
        conditions = self.min_clean_accuracy, self.min_accuracy, self.min_class_accuracy, self.baseline
        return any(condition is not None for condition in conditions)

    def check_arguments(
        self, data: Data, data_sha256: str, settings: dict[str, Any], eps: list[float]
    ) -> None:
        """Before the audit, refuse gates that it could not decide. `eps` is in the caller's order."""
        if not self:
            return
        if data.labels is None or not len(data):
            raise InputError("Gates require images with true labels, or a constant model would pass.")
        self._pair_thresholds(eps)
        if (baseline := self.baseline) is None:
            return
        for key in ("norm", "mask"):
            if baseline.settings.get(key) != settings.get(key):
                stored, current = baseline.settings.get(key), settings.get(key)
                raise InputError(f"The baseline has {key}={stored!r}; this audit has {key}={current!r}.")
        if missing := [value for value in eps if _find_budget(baseline, value) is None]:
            raise InputError(f"The baseline has eps={baseline.budgets}, which lacks {missing[0]:g}.")
        is_same = baseline.true_labels and torch.equal(baseline.labels, data.labels)
        if not is_same or (baseline.evidence and baseline.evidence.data_sha256 != data_sha256):
            raise InputError(
                "The baseline is an audit of other images or labels, so the two do not compare. "
                "Pass the same data, count, seed and preprocessing, or audit both models in one call."
            )

    def evaluate(self, result: AuditResult, eps: list[float]) -> list[GateOutcome]:
        outcomes, norm = [], result.settings["norm"]
        robust_masks = dict(zip(result.budgets, result.robust_at, strict=True))
        if self.min_clean_accuracy is not None:
            outcomes.append(_check_rate("Clean accuracy", result.clean_accuracy, self.min_clean_accuracy))
        for budget, threshold in self._pair_thresholds(eps):
            name = f"Robust accuracy within {describe_eps(norm, budget)}"
            outcomes.append(_check_rate(name, Rate.from_mask(robust_masks[budget]), threshold))
        if self.min_class_accuracy is not None:
            index, rates = next(iter(result.compute_class_rates().items()))
            prefix = f"“{get_short_name(result.classes[index])}”: "
            name = "Robust accuracy of the worst class"
            outcomes.append(_check_rate(name, rates["robust"], self.min_class_accuracy, prefix))
        if (baseline := self.baseline) is not None:
            pairs = {"clean accuracy": (result.correct, baseline.correct)}
            for budget, mask in robust_masks.items():
                earlier = baseline.robust_at[_find_budget(baseline, budget)]
                pairs[f"robust accuracy within {describe_eps(norm, budget)}"] = mask, earlier
            for name, masks in pairs.items():
                change, limit = PairedDifference.from_masks(*masks), -self.max_regression
                detail = (
                    f"{change} against {baseline.model}; a drop of {100 * self.max_regression:g} is allowed"
                )
                passed = change.value >= limit - TOLERANCE
                outcomes.append(GateOutcome(f"Change in {name}", passed, change.value, limit, detail))
        return outcomes

    def _pair_thresholds(self, eps: list[float]) -> list[tuple[float, float]]:
        thresholds = self.min_accuracy
        if not isinstance(thresholds, Sequence):
            return [] if thresholds is None else [(max(eps), thresholds)]
        if len(thresholds) != len(eps):
            raise InputError(
                f"min_accuracy has {len(thresholds)} values for {len(eps)} of eps; pass one each."
            )
        return sorted(zip(eps, thresholds, strict=True))


def _check_rate(name: str, rate: Rate, threshold: float, prefix: str = "") -> GateOutcome:
    detail = f"{prefix}{rate!r}; at least {format_percent(threshold)} is required"
    return GateOutcome(name, bool(rate >= threshold - TOLERANCE), float(rate), float(threshold), detail)


def _find_budget(audit: AuditResult, eps: float) -> int | None:
    matches = (index for index, budget in enumerate(audit.budgets) if math.isclose(budget, eps, rel_tol=1e-6))
    return next(matches, None)
