"""The audit report."""

from __future__ import annotations

from itertools import zip_longest
from typing import TYPE_CHECKING

from feint.certification.report import OUTCOME_COLORS, build_class_section, build_headlines
from feint.evaluation.audit import evidence_report
from feint.evaluation.audit.result import AuditResult
from feint.evaluation.corruptions import MAX_ANGLE, MAX_SHIFT_FRACTION, SEVERITY_COUNT, CorruptionScores
from feint.metrics import format_percent
from feint.reporting import plots
from feint.reporting.components import (
    Headline,
    Report,
    Section,
    Table,
    build_rate_headline,
    build_report,
    format_interval,
    format_rate,
)
from feint.threat_models import format_norm

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOT_ATTEMPTED = "not attempted"
UNTESTED_THREATS = (
    "A larger eps or another norm; patches and other visible edits; images from another "
    "distribution; an adaptive attack on this model"
)
CORRUPTION_SCOPE = (
    f"15 kinds at 5 severities; a grid of rotations up to {MAX_ANGLE}°, "
    f"with shifts up to {MAX_SHIFT_FRACTION:.0%} of a side"
)
STAGE_SOURCES = {
    "PGD": "Madry et al. 2018",
    "Full-precision PGD": "Madry et al. 2018",
    "Euclidean PGD": "Madry et al. 2018",
    "MultiTargeted PGD": "Gowal et al. 2019",
    "PGD with BPDA": "Athalye et al. 2018",
    "PGD with ODI": "Tashiro et al. 2020",
    **dict.fromkeys(("APGD", "APGD-CE", "APGD-T"), "Croce and Hein 2020"),
    "FAB-T": "Croce and Hein 2020",
    "Square Attack": "Andriushchenko et al. 2020",
    "Finite differences": "Chen et al. 2017",
    "Frank-Wolfe": "Chen et al. 2020",
    "Sparse PGD": "Croce and Hein 2019, 2021",
    "Sparse random search": "Croce et al. 2022",
}


@build_report.register(AuditResult)
def build_audit_report(result: AuditResult) -> Report:
    headlines = build_headlines(result)
    if result.get_skip_reason(result.budgets[-1]):
        headlines.append(
            Headline(f"Certified {result.metric_name}", "n/a", f"Certification was {NOT_ATTEMPTED}.")
        )
    sections = [evidence_report.build_gate_section(result)] if result.gates else []
    sections += [evidence_report.build_advice_section(result)] if len(result.labels) else []
    sections += [] if result.eps_examples is None else [evidence_report.build_eps_section(result)]
    sections += [_build_curve_section(result)] if len(result.budgets) > 1 else []
    sections.append(build_class_section(result))
    if result.corruptions and len(result.labels):
        headlines.append(build_rate_headline("Worst rotation and shift", result.corruptions.spatial_accuracy))
        mean = result.corruptions.mean_accuracy
        headlines.append(
            Headline(
                "Common corruptions",
                format_percent(mean),
                f"Mean of 75\n95% interval {format_interval(mean)}",
            )
        )
        sections.append(_build_corruption_section(result.corruptions))
    if len(result.weakest_indices):
        text = (
            "Correctly classified images that are broken at the smallest eps, the least confident first. "
            "Above: the original, with its name. Below: its adversarial example, as true class → prediction."
        )
        sections.append(Section("weakest", "The weakest images", text, lambda: _plot_weakest(result)))
    if result.noise and (rate := result.noise_accuracy) is not None:
        headlines.append(build_rate_headline("Under universal attack", rate))
        parts = {section.name: section for section in build_report(result.noise).sections}
        text = f"{result.noise.finding()} {parts['noise'].text}"
        plot, table = parts["noise"].plot, parts["success"].table
        sections.append(Section("noise", "Universal perturbations", text, plot, table))
    sections += [] if result.robust.all() else [evidence_report.build_failure_section(result)]
    sections += [evidence_report.build_evidence_section(result.evidence)] if result.evidence else []
    sections += [_build_scope_section(result), _build_work_section(result)]
    first_plot = "curve" if len(result.budgets) > 1 else "classes"
    return Report("Audit", headlines, sections, evidence_report.build_gate_status(result.gates), first_plot)


def _build_corruption_section(scores: CorruptionScores) -> Section:
    rates = dict(sorted(scores.compute_rates().items(), key=lambda item: item[1][0]))
    rows = [
        [name.replace("_", " "), format_rate(mean), *map(format_percent, levels)]
        for name, (mean, levels) in rates.items()
    ]
    text = (
        "Accuracy at severities 1 to 5, the worst corruption first. The strengths are those of "
        "ImageNet-C, on the model's input. On small images they are far stronger than in CIFAR-10-C."
    )
    table = Table(["Corruption", "Mean", *map(str, range(1, SEVERITY_COUNT + 1))], rows)
    return Section("corruptions", "Common corruptions", text, table=table, in_summary=True)


def _build_curve_section(result: AuditResult) -> Section:
    labels = [format_norm(result.settings["norm"], eps) for eps in result.budgets]
    curves = {"robust": [robust for _, robust, _ in result.curve]}
    # Certification is skipped only from some budget upwards.
    curves["certified"] = [certified for eps, _, certified in result.curve if not result.get_skip_reason(eps)]

    def plot_curve() -> Figure:
        figure, (axes,) = plots.create_grid(1, 1, 3.8, 8)
        for name, measured in curves.items():
            if measured:
                rates, budgets = [result.clean_accuracy, *measured], [0, *result.budgets[: len(measured)]]
                axes.plot(budgets, rates, marker="o", color=OUTCOME_COLORS[name], label=name.title())
                low, high = zip(*(rate.interval for rate in rates), strict=True)
                axes.fill_between(budgets, low, high, color=OUTCOME_COLORS[name], alpha=0.15, lw=0)
        axes.set_xticks(result.budgets, labels)
        axes.set(xlabel="eps", ylabel=result.metric_name.title())
        plots.style_axes(axes, is_percent=True)
        axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
        return figure

    columns = (map(format_rate, rates) for rates in curves.values())
    cells = zip_longest(labels, *columns, fillvalue=NOT_ATTEMPTED)
    text = (
        f"Robust {result.metric_name} is an upper bound and certified {result.metric_name} a lower bound. "
        "Bands are 95% intervals."
    )
    table = Table(["eps", "Robust", "Certified"], list(map(list, cells)))
    return Section("curve", "By perturbation budget", text, plot_curve, table, in_summary=True)


def _plot_weakest(result: AuditResult) -> Figure:
    count = len(result.weakest_indices)
    figure, panels = plots.create_grid(2 * count, count, 1.65, max(3, plots.WIDTH * count / 8))
    for column, index in enumerate(result.weakest_indices.tolist()):
        names = (result.classes[int(classes[index])] for classes in (result.labels, result.answers))
        plots.show_image(
            panels[column],
            result.weakest_originals[column],
            plots.format_label(result.get_image_name(index).rpartition("/")[2], 16, is_class_name=False),
        )
        caption = plots.format_prediction(*names)
        plots.show_image(panels[count + column], result.image(index), caption, plots.RED)
    return figure


def _build_scope_section(result: AuditResult) -> Section:
    schedule = "each on every image" if result.settings["exhaustive"] else "the long ones only on near misses"
    schedule = "as in the standard AutoAttack" if "method" in result.settings else schedule
    attacks = f"The stages below, {schedule}. Every adversarial example was verified on the model itself"
    method = "Interval and linear bounds (CROWN-IBP), including floating-point rounding"
    reason = result.get_skip_reason(result.budgets[-1])
    rows = [
        ["Perturbations", f"Any within {result.describe_threat()}, not limited to 8-bit values"],
        ["Attacks", attacks],
        ["Certification", f"Not attempted. {reason}" if reason else method],
        ["Universal perturbations", "Optimized on a fifth of the images" if result.noise else "Not tested"],
        ["Corruptions", CORRUPTION_SCOPE if result.corruptions else "Not tested"],
        ["Not tested", UNTESTED_THREATS],
    ]
    text = "Attacks give an upper bound, and certificates a lower one. Misclassified images count as broken."
    return Section("scope", "What was and was not tested", text, table=Table([], rows))


def _build_work_section(result: AuditResult) -> Section:
    rows = []
    for row in result.work:
        counts = row.images, row.broken, row.forward_passes, row.backward_passes
        rows.append(
            [
                row.stage,
                STAGE_SOURCES.get(row.stage, ""),
                *(f"{count:,}" for count in counts),
                f"{row.seconds:.1f}",
            ]
        )
    table = Table(
        ["Stage", "After", "Images", "Broken", "Forward passes", "Backward passes", "Seconds"], rows
    )
    text = "Stages skip certified and broken images. An image that a stage attacks again counts again."
    return Section("work", "Attack stages", text, table=table if rows else None)
