"""The certification report, and the parts of it that the audit report shares."""

from typing import TYPE_CHECKING

from feint.certification.result import CertificationResult, RobustnessResult
from feint.metrics import Rate
from feint.reporting import plots
from feint.reporting.components import (
    Headline,
    Report,
    Section,
    Table,
    build_rate_headline,
    build_report,
    format_rate,
)
from feint.reporting.plots import BLUE, GRAY, GREEN, format_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OUTCOME_COLORS = {"clean": GRAY, "robust": BLUE, "certified": GREEN}


@build_report.register(CertificationResult)
def build_certification_report(result: CertificationResult) -> Report:
    text = (
        "A certified image keeps its class under every perturbation within eps, including the model's "
        "floating-point rounding. An image without a certificate may still be robust; an audit attacks those."
    )
    sections = [build_class_section(result), Section("scope", "What it means", text)]
    return Report("Certificate", build_headlines(result), sections)


def build_headlines(result: RobustnessResult) -> list[Headline]:
    headlines = []
    for name, mask in result.get_outcomes().items():
        title = f"{name.title()} {result.metric_name}" + (", at most" if name == "robust" else "")
        headlines.append(build_rate_headline(title, Rate.from_mask(mask)))
    return headlines


def build_class_section(result: RobustnessResult) -> Section:
    """Return the per-class rates, ordered by the robust or else the certified rate."""
    outcomes, counts, rates = (
        result.get_outcomes(),
        result.labels.bincount().tolist(),
        result.compute_class_rates(),
    )
    order = list(rates)

    def plot_classes() -> "Figure":
        figure, (axes,) = plots.create_grid(1, 1, 3.6)
        shown = sorted(order[: plots.MAX_CLASS_COUNT])
        series = [
            (name.title(), OUTCOME_COLORS[name], [rates[index][name] for index in shown]) for name in outcomes
        ]
        plots.plot_rate_bars(axes, series, [format_label(result.classes[index]) for index in shown])
        axes.set_xlabel("Class" if len(shown) == len(rates) else f"The {len(shown)} weakest classes")
        return figure

    rows = (
        [result.classes[index], f"{counts[index]:,}", *map(format_rate, rates[index].values())]
        for index in order
    )
    table = Table(["Class", "Images", *map(str.title, outcomes)], rows, len(rates))
    text = f"{result.metric_name.title()} with 95% intervals. The table has the weakest class first."
    return Section("classes", "By class", text, plot_classes if rates else None, table)
