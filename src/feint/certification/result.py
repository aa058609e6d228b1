"""The result of `certify`, and the base class that it shares with the result of `audit`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from feint.metrics import Rate, format_percent
from feint.results import Result
from feint.threat_models import describe_eps


@dataclass(kw_only=True, repr=False, eq=False)
class RobustnessResult(Result):
    """The outcomes that a certification and an audit share.

    Attributes:
        labels: Per image, the true class, or the model's prediction if `true_labels` is False.
        true_labels: Whether the data had labels.
        correct: Per image, whether the unperturbed image is classified as its label.
        certified: Per image, whether no perturbation within `eps` can change a correct prediction.
    """

    labels: Tensor
    true_labels: bool
    correct: Tensor
    certified: Tensor

    @property
    def metric_name(self) -> str:
        """Either "accuracy" or, without labels, "stability": a constant model would then score 100%."""
        return "accuracy" if self.true_labels else "stability"

    @property
    def clean_accuracy(self) -> Rate:
        return Rate.from_mask(self.correct)

    @property
    def certified_accuracy(self) -> Rate:
        """A lower bound on the robust accuracy."""
        return Rate.from_mask(self.certified)

    def get_outcomes(self) -> dict[str, Tensor]:
        """Return the per-image masks that have a rate, by "clean", "robust" or "certified"."""
        return ({"clean": self.correct} if self.true_labels else {}) | {"certified": self.certified}

    def compute_class_rates(self) -> dict[int, dict[str, Rate]]:
        """Return the rates of `get_outcomes` for each class that has images, the least robust class first."""
        outcomes, counts = self.get_outcomes(), self.labels.bincount().tolist()
        hits = {name: self.labels[mask].bincount(minlength=len(counts)) for name, mask in outcomes.items()}
        rates = {
            index: {name: Rate(int(hits[name][index]), count) for name in hits}
            for index, count in enumerate(counts)
            if count
        }
        key = "robust" if "robust" in outcomes else "certified"
        return dict(sorted(rates.items(), key=lambda item: item[1][key]))

    def compute_metrics(self) -> dict[str, Any]:
        totals = {
            f"{name}_{self.metric_name}": Rate.from_mask(mask) for name, mask in self.get_outcomes().items()
        }
        class_rates = sorted(self.compute_class_rates().items())
        return totals | {
            "classes": [
                {"class": index, "name": self.classes[index], **rates} for index, rates in class_rates
            ]
        }


@dataclass(kw_only=True, repr=False, eq=False)
class CertificationResult(RobustnessResult):
    """The result of `certify`.

    Attributes:
        margin: Per image, a lower bound within `eps` on the label's logit minus the highest other logit.
    """

    kind = "certify"

    margin: Tensor

    def finding(self) -> str:
        rate = self.certified_accuracy
        outcome = "provably stay correct" if self.true_labels else "provably keep their prediction"
        clean = f" Clean accuracy is {format_percent(self.clean_accuracy)}." if self.true_labels else ""
        fraction = f"{format_percent(rate)} of {rate.count:,} images"
        budget = describe_eps(self.settings["norm"], self.settings["eps"])
        return f"Under any perturbation within {budget}, {fraction} {outcome}.{clean}"
