"""The result of `audit`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from feint.attacks.universal.result import UniversalResult
from feint.certification.result import RobustnessResult
from feint.evaluation.audit.evidence import Evidence
from feint.evaluation.audit.gate_outcome import GateOutcome, describe_gate_status, have_passed
from feint.evaluation.audit.statistics import StageStatistics
from feint.evaluation.corruptions import CorruptionScores
from feint.io.lazy_array import Pixels
from feint.metrics import Rate, format_percent
from feint.reporting.ci_files import Check, write_ci_files
from feint.reporting.components import build_report
from feint.threat_models import describe_eps

VACUOUS_BOUNDS = "On the first images, the bounds were far too loose for a certificate at this eps."


@dataclass(kw_only=True, repr=False, eq=False)
class AuditResult(RobustnessResult):
    """The result of `audit`. With several budgets, all but `curve` and the `_at` tensors is for the largest.

    Attributes:
        pixels: `images`, which may stay on disk. Index it to read only some.
        broken: Per image, whether it has an adversarial example or is misclassified without one.
        answers: The model's prediction for each of `images`.
        budgets: The values of `eps`, ascending.
        robust_at: `robust` as `[budgets, images]`.
        certified_at: `certified` as `[budgets, images]`.
        weakest_indices: The images that the report shows.
        weakest_originals: Their unperturbed pixels.
        work: The cost and the successes of each stage.
        certification_skip_reason: Why certification was attempted at no budget, if so.
        certification_budgets: The budgets at which it was attempted; None in results of version 0.1.
        noise: The universal perturbations, with `universal=True`.
        names: Each image's file name, or `image-<index in the source>`; None in results of version 0.1.
        eps_examples: The first image, and that image with a random perturbation of each budget.
        corruptions: The outcomes with `corruptions=True`.
        evidence: The hashes of the weights and the data, and more; None in results of version 0.1.
        gates: The outcome of each gate.
    """

    kind = "audit"
    separate_files = (("images", "images.safetensors"),)
    lazy_fields = (("pixels", "images"),)

    pixels: Pixels = field(metadata={"stored as": "images"})
    broken: Tensor
    answers: Tensor
    budgets: list[float] = field(metadata={"stored as": "limits"})
    robust_at: Tensor
    certified_at: Tensor
    weakest_indices: Tensor = field(metadata={"stored as": "weakest_rows"})
    weakest_originals: Tensor
    work: list[StageStatistics]
    certification_skip_reason: str | None = field(metadata={"stored as": "no_proofs"})
    certification_budgets: list[float] | None = None
    noise: UniversalResult | None
    names: list[str] | None = None
    eps_examples: Tensor | None = None
    corruptions: CorruptionScores | None = None
    evidence: Evidence | None = None
    gates: list[GateOutcome] = field(default_factory=list)

    @property
    def passed(self) -> bool | None:
        """Whether every gate holds; None without gates."""
        return have_passed(self.gates)

    @property
    def images(self) -> Tensor:
        """An adversarial example where `broken`, and the original elsewhere."""
        return self.pixels[:]

    def image(self, row: int) -> Tensor:
        """Return the image with index `row` of `images`, without reading the others."""
        return self.pixels[row]

    @property
    def robust(self) -> Tensor:
        """Per image, whether it is classified correctly, and neither broken nor undecided."""
        return self.robust_at[-1]

    @property
    def undecided(self) -> Tensor:
        """Per image, whether the attacks failed without evidence of robustness; `notes` has the causes."""
        return ~self.robust & ~self.broken

    @property
    def robust_accuracy(self) -> Rate:
        """An upper bound: a stronger attack may break more images."""
        return Rate.from_mask(self.robust)

    @property
    def noise_accuracy(self) -> Rate | None:
        """The accuracy under the worst universal perturbation, with `universal=True`."""
        return min(self.noise.scores.accuracy) if self.noise and self.noise.scores else None

    @property
    def curve(self) -> list[tuple[float, Rate, Rate]]:
        """Per budget: `eps`, the robust accuracy and the certified accuracy."""
        rows = zip(self.budgets, self.robust_at, self.certified_at, strict=True)
        return [(eps, Rate.from_mask(robust), Rate.from_mask(certified)) for eps, robust, certified in rows]

    def get_image_name(self, index: int) -> str:
        return self.names[index] if self.names else f"image-{index}"

    def list_failures(self) -> list[dict[str, Any]]:
        """Return each image that is not robust, with the smallest `eps` at which it is not."""
        first_indices = (~self.robust_at).int().argmax(0).tolist()
        rows = zip(
            *(values.tolist() for values in (self.labels, self.answers, self.correct, self.broken)),
            strict=True,
        )
        return [
            {
                "index": index,
                "name": self.get_image_name(index),
                "label": label,
                "prediction": prediction,
                "cause": "misclassified" if not is_correct else "broken" if is_broken else "undecided",
                "eps": self.budgets[first_indices[index]] if is_correct else 0.0,
            }
            for index, ((label, prediction, is_correct, is_broken), is_robust) in enumerate(
                zip(rows, self.robust.tolist(), strict=True)
            )
            if not is_robust
        ]

    def list_checks(self) -> list[Check]:
        return [Check(self.model, gate.name, gate.passed, gate.detail) for gate in self.gates]

    def write_files(self, directory: Path) -> None:
        write_ci_files(directory, build_report(self), self.finding(), self.notes, self.list_checks())
        super().write_files(directory)

    def get_skip_reason(self, eps: float) -> str | None:
        """Return why certification was not attempted at the budget `eps`, or None if it was."""
        if self.certification_budgets and eps > self.certification_budgets[-1]:
            return VACUOUS_BOUNDS
        return self.certification_skip_reason

    def describe_threat(self) -> str:
        """Return the largest budget, and the mask if there is one, as a phrase."""
        budget = describe_eps(self.settings["norm"], self.budgets[-1])
        return f"{budget} on {self.settings['mask']}" if "mask" in self.settings else budget

    def get_outcomes(self) -> dict[str, Tensor]:
        outcomes = ({"clean": self.correct} if self.true_labels else {}) | {"robust": self.robust}
        return outcomes | ({} if self.get_skip_reason(self.budgets[-1]) else {"certified": self.certified})

    def compute_metrics(self) -> dict[str, Any]:
        metrics, not_counted = super().compute_metrics(), Rate(0, 0)
        metrics.setdefault(f"certified_{self.metric_name}", not_counted)
        curve = []
        for eps, robust, certified in self.curve:
            certified = not_counted if self.get_skip_reason(eps) else certified
            curve.append({"eps": eps, "robust": robust, "certified": certified})
        noise = {f"noise_{self.metric_name}": self.noise_accuracy} if self.noise else {}
        metrics |= {"passed": self.passed, "undecided": int(self.undecided.sum()), "curve": curve} | noise
        if scores := self.corruptions:
            rates = scores.compute_rates().items()
            metrics["corruptions"] = {
                "mean": scores.mean_accuracy,
                "worst_rotation_and_shift": scores.spatial_accuracy,
                "kinds": [
                    {"name": name, "mean": mean, "severities": levels} for name, (mean, levels) in rates
                ],
            }
        return metrics | {"failures": self.list_failures()}

    def finding(self) -> str:
        robust, undecided_count = self.robust_accuracy, int(self.undecided.sum())
        value = format_percent(robust) if undecided_count else f"at most {format_percent(robust)}"
        subject = f"Within {self.describe_threat()}, robust {self.metric_name}"
        sentences = [f"{describe_gate_status(self.gates)}."] if self.gates else []
        noun = "image" if robust.count == 1 else "images"
        sentences.append(f"{subject} is {value} on {robust.count:,} {noun}.")
        if undecided_count:
            sentences.append(f"That excludes {undecided_count:,} undecided.")
        if self.true_labels:
            sentences.append(f"Clean accuracy is {format_percent(self.clean_accuracy)}.")
        if reason := self.get_skip_reason(self.budgets[-1]):
            sentences.append(f"Certification was not attempted. {reason}")
        else:
            sentences.append(f"Certified {self.metric_name} is {format_percent(self.certified_accuracy)}.")
        return " ".join(sentences)
