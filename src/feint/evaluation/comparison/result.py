"""The result of `compare`: two models side by side."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from feint.attacks.universal.result import UniversalResult
from feint.attacks.universal.score import UniversalScore
from feint.metrics import History, Rate, ValidationCurve, format_percent
from feint.results import Result
from feint.threat_models import describe_eps

METRIC_NAMES = ("clean_accuracy", "best_target", "worst_accuracy", "per_image_accuracy", "certified_accuracy")
TRAINED_METRICS = {"universal": "worst_accuracy", "certified": "certified_accuracy"}


@dataclass(frozen=True)
class ModelMetrics:
    """One model's metrics in a comparison.

    Attributes:
        noise: The strongest universal perturbation per target. The last one is untargeted.
        correct: Per test image, whether it is classified correctly without an attack.
        robust: Per audited image, whether it is robust.
        certified: Per test image, whether it is certified; None if no audited image is.
    """

    noise: UniversalResult
    correct: Tensor
    robust: Tensor = field(metadata={"stored as": "withstood"})
    certified: Tensor | None = None

    @property
    def scores(self) -> UniversalScore:
        assert self.noise.scores is not None
        return self.noise.scores

    @property
    def clean_accuracy(self) -> Rate:
        return Rate.from_mask(self.correct)

    @property
    def success(self) -> list[Rate]:
        """Per target, the fraction of other classes' images that are classified as the target."""
        return self.scores.success[:-1]

    @property
    def best_target(self) -> Rate:
        """The highest of `success`."""
        return max(self.success, key=lambda rate: rate.hits / max(1, rate.count))

    @property
    def worst_accuracy(self) -> Rate:
        """The accuracy under the worst universal perturbation found, targeted or not."""
        return min(self.scores.accuracy)

    @property
    def per_image_accuracy(self) -> Rate:
        """The robust accuracy. It is an upper bound: a stronger attack may break more images."""
        return Rate.from_mask(self.robust)

    @property
    def certified_accuracy(self) -> Rate | None:
        """A lower bound on the robust accuracy, or None if it was not measured."""
        return None if self.certified is None else Rate.from_mask(self.certified)

    def compute_metrics(self) -> dict[str, Any]:
        rates = {name: rate for name in METRIC_NAMES if (rate := getattr(self, name)) is not None}
        return rates | {"patterns": self.scores.compute_metrics()["patterns"]}


@dataclass(kw_only=True, repr=False, eq=False)
class ComparisonResult(Result):
    """The result of `compare`.

    Attributes:
        before: The metrics of the baseline model.
        after: The metrics of the second model.
        history: The second model's training curve, if feint trained it.
        training_seconds: The duration of that training.
        validation: Its validation accuracies over time, if it was a run of `harden`.
    """

    kind = "compare"

    before: ModelMetrics
    after: ModelMetrics
    history: History | None
    training_seconds: float
    validation: ValidationCurve | None = None

    def compute_metrics(self) -> dict[str, Any]:
        return {"before": self.before.compute_metrics(), "after": self.after.compute_metrics()}

    def rank_metrics(self) -> list[str]:
        """Return the names of the accuracies under attack, led by the one that `after` was trained for.

        Per-image robust accuracy leads where that is unknown, since it is the stronger threat model.
        """
        names = ["per_image_accuracy", "worst_accuracy"]
        if self.before.certified is not None or self.after.certified is not None:
            names.insert(1, "certified_accuracy")
        trained_for = TRAINED_METRICS.get(self.settings.get("training: against", ""))
        return sorted(names, key=lambda name: name != trained_for)

    def finding(self) -> str:
        def describe_change(name: str) -> str:
            rates = getattr(self.before, name), getattr(self.after, name)
            before, after = ("none" if rate is None else format_percent(rate) for rate in rates)
            return f"goes from {before} to {after}"

        subjects = {
            "per_image_accuracy": "Robust accuracy under per-image attacks "
            f"(an upper bound, on {len(self.after.robust):,} images)",
            "certified_accuracy": "Certified accuracy",
            "worst_accuracy": "Accuracy under the worst universal perturbation found",
            "clean_accuracy": "Clean accuracy",
        }
        first, *others = (
            f"{subjects[name]} {describe_change(name)}." for name in (*self.rank_metrics(), "clean_accuracy")
        )
        budget = describe_eps(self.settings["norm"], self.settings["eps"])
        return " ".join([f"Within {budget}, {first[0].lower()}{first[1:]}", *others])
