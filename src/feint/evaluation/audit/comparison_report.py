"""The report of an audit of several models."""

from __future__ import annotations

from typing import TYPE_CHECKING

from feint.evaluation.audit.evidence_report import build_gate_status, format_gate, list_evidence
from feint.evaluation.audit.model_comparison import AuditComparison
from feint.reporting import plots
from feint.reporting.components import Report, Section, Table, build_report, format_rate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@build_report.register(AuditComparison)
def build_comparison_report(result: AuditComparison) -> Report:
    rates, names = result.compute_rates(), [model.name for model in result.models]

    def plot_rates() -> Figure:
        figure, (axes,) = plots.create_grid(1, 1, 3.8)
        series = [
            (
                plots.format_label(name, 28, is_class_name=False),
                f"C{index}",
                [column[index][0] for column in rates.values()],
            )
            for index, name in enumerate(names)
        ]
        plots.plot_rate_bars(axes, series, [title.replace(" within ", " within\n") for title in rates])
        return figure

    rows = [
        [title, name, format_rate(rate), str(difference or "")]
        for title, column in rates.items()
        for name, (rate, difference) in zip(names, column, strict=True)
    ]
    text = (
        "All models got the same images, so each difference has a paired interval, which is narrower than "
        "the two rates' own. model-1/, model-2/ and so on have each model's full report."
    )
    table = Table(["Metric", "Model", "Rate (95% interval)", f"Difference from {names[0]}"], rows)
    sections = [
        Section(
            "models",
            "By model",
            text,
            plot_rates if len(result.models[0].correct) else None,
            table,
            in_summary=True,
        )
    ]
    if gates := [[model.name, *format_gate(gate)] for model in result.models for gate in model.gates]:
        table = Table(["Model", "Gate", "Outcome", "Measured and required"], gates)
        sections.insert(0, Section("gates", "Gates", "", table=table, in_summary=True))
    records = [list_evidence(model.evidence) for model in result.models if model.evidence]
    rows = []
    for key in records[0]:
        if len({record[key] for record in records}) == 1:
            rows.append([key, "All", records[0][key]])
        else:
            rows += [[key, name, record[key]] for name, record in zip(names, records, strict=True)]
    sections.append(
        Section("evidence", "What was audited", "", table=Table(["", "Model", ""], rows), in_summary=True)
    )
    return Report("Audit of several models", [], sections, build_gate_status(result.gates))
