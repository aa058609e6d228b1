"""The report on classified images."""

from __future__ import annotations

from typing import TYPE_CHECKING

from feint.class_names import get_short_name
from feint.evaluation.classification.result import ClassificationResult
from feint.io.pixels import to_float
from feint.metrics import format_percent
from feint.reporting import plots
from feint.reporting.components import Report, Section, Table, build_rate_headline, build_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@build_report.register(ClassificationResult)
def build_classification_report(result: ClassificationResult) -> Report:
    rows = (
        ["" if rank else name, get_short_name(result.classes[index]), str(index), format_percent(probability)]
        for image_index, name in enumerate(result.names)
        for rank, (index, probability) in enumerate(result.top.get_ranking(image_index))
    )
    text = "Each image is shown after the model's resize and crop."
    if len(result.sample_images) < len(result.names):
        text += f" The first {len(result.sample_images)} of {len(result.names):,} are drawn."
    table = Table(["Image", "Class", "Index", "Probability"], rows, result.top.indices.numel())
    headlines = (
        [] if result.expected is None else [build_rate_headline("Classified as expected", result.rate)]
    )
    section = Section("top", "Top predictions", text, lambda: _plot_predictions(result), table)
    return Report("Classification", headlines, [section])


def _plot_predictions(result: ClassificationResult) -> Figure:
    figure, panels = plots.create_grid(2 * len(result.sample_images), 2, 2.6, 7.5)
    for index, image in enumerate(to_float(result.sample_images)):
        caption = plots.format_label(result.names[index], 36, is_class_name=False)
        plots.show_image(panels[2 * index], image, caption)
        ranking = result.top.get_ranking(index)
        plots.plot_top_classes(panels[2 * index + 1], ranking, result.classes, {ranking[0][0]: plots.BLUE})
    return figure
