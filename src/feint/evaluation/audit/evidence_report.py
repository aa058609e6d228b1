"""The sections of an audit's report that a release decision rests on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from feint.class_names import get_short_name
from feint.evaluation.audit.evidence import ATLAS_TECHNIQUES, Evidence
from feint.evaluation.audit.gate_outcome import GateOutcome, describe_gate_status, have_passed
from feint.evaluation.audit.result import AuditResult
from feint.metrics import format_percent
from feint.reporting import plots
from feint.reporting.components import GateStatus, Section, Table
from feint.threat_models import format_norm, get_norm_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_INTERVAL_WIDTH = 0.1  # above it, the report advises more images
MAX_SHOWN_BUDGETS = 4


def build_gate_status(gates: list[GateOutcome]) -> GateStatus:
    return GateStatus(have_passed(gates), describe_gate_status(gates))


def format_gate(gate: GateOutcome) -> list[str]:
    return [gate.name, "Passed" if gate.passed else "FAILED", gate.detail]


def build_gate_section(result: AuditResult) -> Section:
    table = Table(["Gate", "Outcome", "Measured and required"], list(map(format_gate, result.gates)))
    return Section("gates", "Gates", "", table=table, in_summary=True)


def build_advice_section(result: AuditResult) -> Section:
    rows = [list(row) for row in _list_advice(result)]
    return Section("advice", "What to do next", "", table=Table([], rows), in_summary=True)


def _list_advice(result: AuditResult) -> Iterator[tuple[str, str]]:
    robust, clean, failed_names = (
        result.robust_accuracy,
        result.clean_accuracy,
        [gate.name for gate in result.gates if not gate.passed],
    )
    if not result.true_labels:
        yield "Add labels", "Without them, a model that always gives the same class is perfectly stable."
    if undecided_count := int(result.undecided.sum()):
        yield (
            "Resolve the undecided images",
            f"The attacks had no signal on {undecided_count:,}; the note above has the causes.",
        )
    if any(name.startswith("Change") for name in failed_names):
        yield "Find the regression", "Compare the weights' hash and the preprocessing with the baseline's."
    if "Clean accuracy" in failed_names:
        yield (
            "Raise clean accuracy",
            "Check the preprocessing and the class order first; both are listed below.",
        )
    if robust < clean / 2 or any(name.startswith("Robust accuracy within") for name in failed_names):
        fraction = format_percent(1 - robust / clean) if clean else "all"
        yield (
            "Harden the model",
            (
                f"An attacker breaks {fraction} of the correctly classified images. If this threat "
                "applies, run adversarial training (feint harden --against per-image), and audit again."
            ),
        )
    for index, rates in list(result.compute_class_rates().items())[:1]:
        if rates["robust"].interval[1] < robust.interval[0] or any(
            "worst class" in name for name in failed_names
        ):
            name, rate = get_short_name(result.classes[index]), rates["robust"]
            yield "Inspect the worst class", f"“{name}” has {rate!r}. Its failures are listed below."
    if (width := robust.interval[1] - robust.interval[0]) > MAX_INTERVAL_WIDTH:
        yield (
            "Audit more images",
            f"With {robust.count:,}, the 95% interval is {100 * width:.0f} points wide.",
        )
    if not result.gates:
        yield (
            "Set gates",
            "Pass --min-accuracy or --baseline (gates= in Python), so that an audit can pass or fail.",
        )
    elif not failed_names:
        yield "Keep this audit as the baseline", "Pass its directory as --baseline when the model changes."


def build_eps_section(result: AuditResult) -> Section:
    assert result.eps_examples is not None
    examples, norm = result.eps_examples, result.settings["norm"]
    shown = list(enumerate(result.budgets, 1))[-MAX_SHOWN_BUDGETS:]

    def plot_examples() -> Figure:
        figure, panels = plots.create_grid(len(shown) + 2, len(shown) + 2, 2.1, min(8, 2 * (len(shown) + 2)))
        plots.show_image(panels[0], examples[0], "Original")
        for axes, (row, eps) in zip(panels[1:], shown, strict=False):
            plots.show_image(axes, examples[row], f"{get_norm_label(norm)} {format_norm(norm, eps)}")
        delta = examples[-1] - examples[0]
        plots.show_perturbation(panels[-1], delta, float(delta.abs().max()) or 1)
        panels[-1].set_xlabel("The change, amplified", fontsize=9, labelpad=2)
        return figure

    text = f"A random perturbation. An attacker may choose any within {result.describe_threat()}."
    return Section("eps", "How large eps is", text, plot_examples)


def build_failure_section(result: AuditResult) -> Section:
    rows = (
        [
            failure["name"],
            get_short_name(result.classes[failure["label"]]),
            failure["cause"],
            "" if not failure["eps"] else format_norm(result.settings["norm"], failure["eps"]),
            "" if failure["cause"] == "undecided" else get_short_name(result.classes[failure["prediction"]]),
        ]
        for failure in result.list_failures()
    )
    table = Table(["Image", "Class", "Failure", "At eps", "Prediction"], rows, int((~result.robust).sum()))
    return Section(
        "failures",
        "Failures",
        "Every image that is not robust, with the smallest eps that broke it.",
        table=table,
    )


def list_evidence(evidence: Evidence) -> dict[str, str]:
    preprocessing, threat = evidence.preprocessing, evidence.threat_model
    source, weights = evidence.data_source or "Images in memory", evidence.weights_sha256
    budgets = ", ".join(format_norm(threat["norm"], eps) for eps in threat["eps"])
    mask = f", on {threat['mask']}" if threat["mask"] else ""
    return {
        "Date": evidence.date,
        "Weights": f"SHA-256 {weights}" if weights else "Unknown: the model is a function without tensors",
        "Data": f"{source}, {evidence.data_split} split" if evidence.data_split else source,
        "Images": f"SHA-256 {evidence.data_sha256}",
        "Input": "×".join(map(str, preprocessing["input_shape"])) + " pixels in [0, 1]",
        "Resize and crop": _format_items(preprocessing["resize_and_crop"]) or "None",
        "Normalization": _format_items({key: preprocessing[key] for key in ("mean", "std")})
        or "No mean and std, and no Normalize layer",
        "Threat model": f"White-box, untargeted, {get_norm_label(threat['norm'])}, eps {budgets}{mask}",
        "MITRE ATLAS": "; ".join(f"{key} {ATLAS_TECHNIQUES.get(key, '')}" for key in threat["mitre_atlas"]),
        "Environment": _format_items(evidence.environment),
    }


def build_evidence_section(evidence: Evidence) -> Section:
    table = Table([], [list(item) for item in list_evidence(evidence).items()])
    return Section(
        "evidence", "What was audited", "result.json has the same record.", table=table, in_summary=True
    )


def _format_items(items: dict[str, Any] | None) -> str:
    def format_value(value: Any) -> str:
        return f"({', '.join(f'{item:.4g}' for item in value)})" if isinstance(value, list) else str(value)

    return ", ".join(f"{key} {format_value(value)}" for key, value in (items or {}).items() if value)
