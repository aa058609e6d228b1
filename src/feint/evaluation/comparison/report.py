"""The comparison report."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from feint.attacks.universal.report import plot_examples
from feint.evaluation.accuracy.report import build_training_sections
from feint.evaluation.comparison.result import ComparisonResult, ModelMetrics
from feint.metrics import format_percent
from feint.reporting import plots
from feint.reporting.components import (
    Headline,
    Report,
    Section,
    Table,
    build_report,
    format_interval,
    format_rate,
)
from feint.reporting.plots import BLUE, GRAY, format_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METRIC_TITLES = {
    "per_image_accuracy": "Robust accuracy",
    "certified_accuracy": "Certified accuracy",
    "worst_accuracy": "Under universal attack",
    "clean_accuracy": "Clean accuracy",
    "best_target": "Best target's success",
}
MODEL_COLORS = {"Before": GRAY, "After": BLUE}


@build_report.register(ComparisonResult)
def build_comparison_report(result: ComparisonResult) -> Report:
    after, settings = result.after, result.settings
    models = {"Before": result.before, "After": after}
    metric_names = [*result.rank_metrics(), "clean_accuracy"]
    plotted_names = [name for name in metric_names if name != "certified_accuracy"]
    targets = [after.noise.get_target_name(index) for index in range(len(after.noise.delta))]
    columns = [model.scores.success for model in models.values()]
    columns += [model.scores.accuracy for model in models.values()]
    rows = [[target, *map(format_rate, rates)] for target, *rates in zip(targets, *columns, strict=True)]
    sections = [
        Section(
            "accuracy",
            "Accuracy, before and after",
            "A universal perturbation is the same for all images. Robust accuracy is under per-image "
            "attacks, which are far stronger: resisting the first says nothing about the second. Both were "
            "run on each model, and give upper bounds. Lines are 95% intervals.",
            partial(_plot_accuracies, models, plotted_names),
        ),
        Section(
            "success",
            "Universal attack success per target",
            "The fraction of other classes' images that are classified as the target, on "
            f"{len(after.scores.labels):,} held-out images. Each perturbation is the strongest of "
            f"{settings['restarts']} restarts of {settings['steps']} steps.",
            partial(_plot_success, models, targets[:-1]),
            Table(["Target", "Success before", "Success after", "Accuracy before", "Accuracy after"], rows),
        ),
        Section(
            "noise",
            "Universal perturbations",
            "The strongest per target, magnified. In a one-channel image, red brightens and blue darkens.",
            partial(_plot_perturbations, models, [*targets[:-1], "any"]),
        ),
        Section(
            "examples",
            "Adversarial examples for the second model",
            "Held-out images under its worst universal perturbation. Under each: true class → prediction.",
            lambda: plot_examples(after.noise, after.scores, [_find_worst_target(after)]),
        ),
        Section(
            "confusion",
            "Confusion matrices",
            "A row is a true class and a column a prediction.",
            partial(_plot_confusions, models, targets, result.classes),
        ),
    ]
    sections += build_training_sections(result.history, result.validation)
    headlines = [_build_headline(result, name) for name in (*metric_names, "best_target")]
    return Report("Comparison", headlines, sections)


def _build_headline(result: ComparisonResult, name: str) -> Headline:
    before, after = getattr(result.before, name), getattr(result.after, name)
    detail = f"before: {'none' if before is None else format_percent(before)}"
    if after is None:
        return Headline(METRIC_TITLES[name], "none", detail)
    value = f"≤ {format_percent(after)}" if name == "per_image_accuracy" else format_percent(after)
    return Headline(METRIC_TITLES[name], value, f"{detail}\n{format_interval(after)} of {after.count:,}")


def _plot_accuracies(models: dict[str, ModelMetrics], names: list[str]) -> Figure:
    figure, (axes,) = plots.create_grid(1, 1, 3.4, 8)
    series = [
        (title, MODEL_COLORS[title], [getattr(model, name) for name in names])
        for title, model in models.items()
    ]
    plots.plot_rate_bars(axes, series, [METRIC_TITLES[name] for name in names])
    axes.set_xlim(-0.6, 2.6)
    return figure


def _plot_success(models: dict[str, ModelMetrics], targets: list[str]) -> Figure:
    figure, (axes,) = plots.create_grid(1, 1, 3.4)
    series = [(title, MODEL_COLORS[title], model.success) for title, model in models.items()]
    plots.plot_rate_bars(axes, series, list(map(format_label, targets)))
    axes.set_xlabel("Target")
    return figure


def _plot_perturbations(models: dict[str, ModelMetrics], targets: list[str]) -> Figure:
    count = len(targets)
    figure, panels = plots.create_grid(2 * count, count, min(2.2, plots.WIDTH / count + 0.25))
    for row, (title, model) in enumerate(models.items()):
        amplitude = float(model.noise.delta.abs().max()) or 1.0
        for column, delta in enumerate(model.noise.delta):
            plots.show_perturbation(panels[row * count + column], delta, amplitude)
        panels[row * count].set_ylabel(title)
    for axes, target in zip(panels[:count], targets, strict=True):
        axes.set_title(format_label(target, 11), fontsize=9)
    return figure


def _plot_confusions(models: dict[str, ModelMetrics], targets: list[str], classes: list[str]) -> Figure:
    figure, panels = plots.create_grid(4, 2, 4.2, 8.4)
    for row, (title, model) in enumerate(models.items()):
        worst, scores = _find_worst_target(model), model.scores
        captions = {None: "clean", worst: f"perturbed towards {format_label(targets[worst])}"}
        for axes, (index, caption) in zip(panels[2 * row :], captions.items(), strict=False):
            predictions = scores.get_predictions(index)
            plots.show_confusion(axes, scores.labels, predictions, classes, f"{title}: {caption}", 7.5)
    return figure


def _find_worst_target(model: ModelMetrics) -> int:
    return model.scores.accuracy.index(model.worst_accuracy)
