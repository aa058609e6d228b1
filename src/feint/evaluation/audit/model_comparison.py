"""The result of `audit` for several models."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from feint.evaluation.audit.evidence import Evidence
from feint.evaluation.audit.gate_outcome import GateOutcome, describe_gate_status, have_passed
from feint.evaluation.audit.result import AuditResult
from feint.evaluation.corruptions import CorruptionScores
from feint.io.directories import PathLike
from feint.metrics import PairedDifference, Rate, format_percent
from feint.reporting.ci_files import Check, write_ci_files
from feint.reporting.components import build_report
from feint.results import Result
from feint.threat_models import describe_eps

SHARED_SETTINGS = ("eps", "norm", "method", "exhaustive", "mask", "attacks", "seed")


def get_model_directory(directory: PathLike, index: int) -> Path:
    return Path(directory).expanduser() / f"model-{index + 1}"


@dataclass(frozen=True)
class ModelOutcomes:
    """What the comparison needs of one model's `AuditResult`. The field names are stored keys."""

    name: str
    correct: Tensor
    robust_at: Tensor
    corruptions: CorruptionScores | None
    gates: list[GateOutcome]
    evidence: Evidence | None


@dataclass(kw_only=True, repr=False, eq=False)
class AuditComparison(Result):
    """Audits of several models on the same images. Differences are from the first model.

    Attributes:
        models: Each model's per-image outcomes.
        budgets: The values of `eps`, ascending.
        true_labels: Whether the data had labels.
        audits: Each model's `AuditResult`, which `save` writes to `model-1/`, `model-2/` and so on. After
            `load` it is empty: load those directories.
    """

    kind = "audits"

    models: list[ModelOutcomes]
    budgets: list[float]
    true_labels: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.audits: list[AuditResult] = []

    @classmethod
    def from_audits(cls, audits: list[AuditResult]) -> Self:
        first = audits[0]
        comparison = cls(
            model=", ".join(audit.model for audit in audits),
            classes=first.classes,
            settings={key: first.settings[key] for key in SHARED_SETTINGS if key in first.settings},
            seconds=sum(audit.seconds for audit in audits),
            notes=[f"{audit.model}: {note}" for audit in audits for note in audit.notes],
            models=[
                ModelOutcomes(one.model, one.correct, one.robust_at, one.corruptions, one.gates, one.evidence)
                for one in audits
            ],
            budgets=first.budgets,
            true_labels=first.true_labels,
        )
        comparison.audits = audits
        return comparison

    @property
    def passed(self) -> bool | None:
        """Whether every model passed every gate; None without gates."""
        return have_passed(self.gates)

    @property
    def gates(self) -> list[GateOutcome]:
        return [gate for model in self.models for gate in model.gates]

    @property
    def metric_name(self) -> str:
        return "accuracy" if self.true_labels else "stability"

    def compute_rates(self) -> dict[str, list[tuple[Rate, PairedDifference | None]]]:
        """Return per metric, for each model, its rate and its paired difference from the first model."""
        models, norm = self.models, self.settings["norm"]
        masks = {"Clean accuracy": [model.correct for model in models]} if self.true_labels else {}
        for index, eps in enumerate(self.budgets):
            masks[f"Robust within {describe_eps(norm, eps)}"] = [model.robust_at[index] for model in models]
        if scores := [model.corruptions for model in models if model.corruptions]:
            masks["Common corruptions"] = [score.correct.flatten(1) for score in scores]
            masks["Worst rotation and shift"] = [score.spatially_robust for score in scores]
        return {
            title: [
                (
                    Rate(int(mask.sum()), mask.numel(), len(mask)),
                    PairedDifference.from_masks(mask, column[0]) if index else None,
                )
                for index, mask in enumerate(column)
            ]
            for title, column in masks.items()
        }

    def compute_metrics(self) -> dict[str, Any]:
        rates = self.compute_rates()
        rows = [
            {"model": model.name}
            | {
                "metrics": [
                    {"name": title, "rate": column[index][0], "difference": column[index][1]}
                    for title, column in rates.items()
                ]
            }
            for index, model in enumerate(self.models)
        ]
        return {"passed": self.passed, "models": rows}

    def finding(self) -> str:
        masks = [model.robust_at[-1] for model in self.models]
        ranking = sorted(range(len(masks)), key=lambda index: -int(masks[index].sum()))
        rates = [
            f"{format_percent(Rate.from_mask(masks[index]))} for {self.models[index].name}"
            for index in ranking
        ]
        threat = describe_eps(self.settings["norm"], self.budgets[-1])
        sentences = [f"{describe_gate_status(self.gates)}."] if self.gates else []
        subject = f"robust {self.metric_name} on {len(masks[0]):,} images"
        sentences.append(f"Within {threat}, {subject} is at most {', '.join(rates)}.")
        if len(ranking) > 1 and len(masks[0]):
            lead = PairedDifference.from_masks(masks[ranking[0]], masks[ranking[1]])
            sentences.append(
                f"The lead of the best is {'' if lead.interval[0] > 0 else 'not '}significant: {lead}."
            )
        return " ".join(sentences)

    def save(self, folder: PathLike, *, print_size: str | None = None) -> Path:
        for index, audit in enumerate(self.audits):
            audit.save(get_model_directory(folder, index), print_size=print_size)
        return self.save_summary(folder)

    def save_summary(self, folder: PathLike) -> Path:
        """As `save`, without each model's own directory."""
        return super().save(folder)

    def list_checks(self) -> list[Check]:
        return [
            Check(one.name, gate.name, gate.passed, gate.detail) for one in self.models for gate in one.gates
        ]

    def write_files(self, directory: Path) -> None:
        write_ci_files(directory, build_report(self), self.finding(), self.notes, self.list_checks())
        super().write_files(directory)
