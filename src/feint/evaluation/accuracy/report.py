"""The report on clean accuracy and training."""

from __future__ import annotations

from typing import TYPE_CHECKING

from feint.evaluation.accuracy.result import AccuracyResult
from feint.metrics import History, ValidationCurve
from feint.reporting import plots
from feint.reporting.components import Headline, Report, Section, build_rate_headline, build_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@build_report.register(AccuracyResult)
def build_accuracy_report(result: AccuracyResult) -> Report:
    headlines = [build_rate_headline("Clean accuracy", result.accuracy)]
    text = "Rows are true classes, and columns are predicted classes."
    sections = [Section("confusion", "Confusion matrix", text, lambda: _plot_confusion(result))]
    if count := len(result.misclassified_indices):
        text = f"The first {count}. Captions: true class → prediction."
        sections += [Section("mistakes", "Misclassified images", text, lambda: _plot_misclassified(result))]
    if history := result.history:
        headlines.append(Headline("Training time", f"{result.seconds:.1f} s", f"{len(history.loss):,} steps"))
    sections = [*build_training_sections(history, result.validation), *sections]
    return Report("Training" if history else "Accuracy", headlines, sections)


def build_training_sections(history: History | None, validation: ValidationCurve | None) -> list[Section]:
    sections = []
    if validation:
        text = (
            f"On {validation.image_count:,} images that the weights were not trained on. These checks are "
            "brief and steer the run, so they are no test figures; feint audit measures those."
        )
        sections.append(
            Section("validation", "Validation during training", text, lambda: _plot_validation(validation))
        )
    if history:
        text = "Measured on each step's training batch."
        sections.append(
            Section("curve", "Training", text, lambda: plots.plot_history(history, [""], "Accuracy"))
        )
    return sections


def _plot_validation(curve: ValidationCurve) -> Figure:
    figure, (axes,) = plots.create_grid(1, 1, 3.4, 8)
    series = (
        ("Clean accuracy", curve.clean_accuracy, plots.GRAY),
        (curve.title, curve.robust_accuracy, plots.BLUE),
    )
    for title, values, color in series:
        label = f"{plots.format_label(title, 50, is_class_name=False)} (last: {values[-1]:.1%})"
        axes.plot(curve.steps.numpy(), values.numpy(), color=color, marker="o", ms=4, label=label)
    plots.style_axes(axes, is_percent=True)
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel("Step")
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return figure


def _plot_confusion(result: AccuracyResult) -> Figure:
    figure, (axes,) = plots.create_grid(1, 1, 5.6, 6)
    plots.show_confusion(axes, result.labels, result.predictions, result.classes, "", 9)
    axes.set(xlabel="Predicted", ylabel="True")
    return figure


def _plot_misclassified(result: AccuracyResult) -> Figure:
    indices, images = result.misclassified_indices, result.misclassified_images
    figure, panels = plots.create_grid(len(indices), 8, 1.5)
    for axes, index, image in zip(panels, indices, images, strict=True):
        label, prediction = result.classes[result.labels[index]], result.classes[result.predictions[index]]
        plots.show_image(axes, image, plots.format_prediction(label, prediction), plots.RED)
    return figure
