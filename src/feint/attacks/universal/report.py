"""The report of universal perturbations or patches."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from feint.attacks.transfer_report import build_transfer_sections
from feint.attacks.universal.result import PatchResult, UniversalResult
from feint.attacks.universal.score import UniversalScore
from feint.data.images import open_8_bit_image
from feint.io.pixels import convert_to_tensor
from feint.metrics import History, format_percent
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
from feint.reporting.plots import BLUE, INK, RED, format_label
from feint.transforms.compose import Compose, parse_stored_transform
from feint.transforms.resamplers import RESAMPLERS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PERTURBATION_COUNT, MAX_MATRIX_COUNT, MAX_EXAMPLE_ROW_COUNT = 20, 11, 3


@build_report.register(UniversalResult)
def build_universal_report(result: UniversalResult) -> Report:
    scores, rows = result.scores, _select_rows(result, MAX_PERTURBATION_COUNT)
    target_names = [result.get_target_name(row) for row in range(len(result.delta))]
    labels = [format_label(target_names[row]) for row in rows]
    title = (result.plural_noun if len(result.delta) > 1 else result.noun).capitalize()
    name = "patch" if isinstance(result, PatchResult) else "noise"
    description = _describe_perturbations(result, len(rows))
    perturbations = Section(name, title, description, lambda: _plot_perturbations(result, rows))
    transfers = build_transfer_sections(result.transfers, result.model, target_names)
    history = History(result.history.loss[:, rows], result.history.success[:, rows])
    optimization = Section(
        "curve",
        "Optimization",
        "Measured on each step's batch, so these rates are not held out. Unless the number of steps is "
        "fixed, the step size restarts in each round, and a target stops when a round no longer improves it.",
        lambda: plots.plot_history(history, labels, "Attack success rate"),
    )
    used_count = len(result.used_fingerprints)
    duration = Headline("Optimization time", f"{result.seconds:.1f} s", f"{used_count:,} images used")
    if scores is None or not len(scores.labels):
        return Report(title, [duration], [perturbations, *transfers, optimization])

    headlines = [build_rate_headline("Attack success rate", scores.rate)]
    if (input_size_rate := scores.input_size_rate) is not None:
        headlines = [
            build_rate_headline("Success rate on files", scores.rate),
            build_rate_headline("At the model's input size", input_size_rate),
        ]
    if scores.has_true_labels:
        headlines.append(build_rate_headline("Clean accuracy", scores.clean_accuracy))
    metric = (
        f"worst-case {scores.metric_name}" if len(result.delta) > 1 else f"{scores.metric_name} under attack"
    )
    headlines += [build_rate_headline(metric.capitalize(), min(scores.accuracy)), duration]
    reference = "label" if scores.has_true_labels else "clean prediction"
    text = (
        f"Held-out images, selected regardless of the outcome. Captions show {reference} → prediction, "
        "in red where they differ."
    )
    if str(transform := _get_example_transform(result, scores)) != (scores.survive or str(transform)):
        text += " The predictions include custom transformations that these images do not show."
    shown_rows = _select_rows(result, MAX_EXAMPLE_ROW_COUNT, spread=True)
    sections = [
        Section("examples", "Adversarial examples", text, lambda: plot_examples(result, scores, shown_rows)),
        Section(
            "success",
            "Success rate per target",
            _describe_success(scores),
            lambda: _plot_success(scores, rows, labels),
            _build_success_table(result, scores),
        ),
        *transfers,
        Section(
            "confusion",
            "Confusion matrices",
            f"A row is a {reference} and a column is a prediction. A dark diagonal means that the model is "
            "unaffected, and a dark column that the attack succeeds.",
            lambda: _plot_confusion(result, scores),
        ),
    ]
    return Report(title, headlines, [perturbations, *sections, optimization])


def plot_examples(result: UniversalResult, scores: UniversalScore, rows: Sequence[int]) -> Figure:
    """Plot the score's example images: clean, and under each perturbation in `rows`."""
    indices, transform = scores.example_indices.tolist(), _get_example_transform(result, scores)
    count = len(indices)
    figure, panels = plots.create_grid(count * (1 + len(rows)), count, 1.6, 1.25 * count + 0.3)
    for position, row in enumerate([None, *rows]):
        images, row_panels = scores.example_images, panels[position * count :]
        if row is not None:
            images = result.perturb_images(images, row, transform, indices, scores.seed)
        for axes, image, index in zip(row_panels, images, indices, strict=False):
            label, prediction = scores.labels[index], scores.get_predictions(row)[index]
            caption = plots.format_prediction(result.classes[label], result.classes[prediction])
            plots.show_image(axes, image, caption, INK if label == prediction else RED)
        row_panels[0].set_ylabel(textwrap.fill(_format_row_title(result, row), 16), fontsize=9)
    return figure


def _get_example_transform(result: UniversalResult, scores: UniversalScore) -> Compose:
    """Return the score's transformations, without those of a user's transforms that are not available."""
    survive = scores.survive or result.settings.get("survive", "")
    if result.transform and str(result.transform) == survive:
        return result.transform
    return parse_stored_transform(survive)


def _select_rows(result: UniversalResult, max_count: int, spread: bool = False) -> list[int]:
    """Return all rows if they fit; otherwise the strongest, or rows spread from strongest to weakest."""
    rows = list(range(len(result.delta)))
    if len(rows) <= max_count or result.scores is None:
        return rows[:max_count]
    success = result.scores.success
    rows.sort(key=lambda row: -success[row].hits / max(1, success[row].count))
    if spread:
        return [rows[round(rank * (len(rows) - 1) / (max_count - 1))] for rank in range(max_count)]
    return sorted(rows[:max_count])


def _format_row_title(result: UniversalResult, row: int | None) -> str:
    if row is None:
        return "Clean"
    name = format_label(result.get_target_name(row), 15)
    return "Untargeted" if result.targets[row] is None else f"Target: {name}"


def _plot_perturbations(result: UniversalResult, rows: Sequence[int]) -> Figure:
    column_count = min(len(rows), 6 if len(rows) in (11, 12) else 5)
    width = min(plots.WIDTH, 3.4 * column_count)
    figure, panels = plots.create_grid(len(rows), column_count, width / column_count + 0.75, width)
    amplitude = float(result.delta[list(rows)].abs().max()) or 1.0
    for axes, row in zip(panels, rows, strict=True):
        axes.set_title(_format_row_title(result, row), fontsize=10)
        if isinstance(result, PatchResult):
            image = open_8_bit_image(result.get_placement(row).render_patch())
            plots.show_image(axes, convert_to_tensor(image) / 255)
        else:
            plots.show_perturbation(axes, delta := result.delta[row], amplitude)
            statistics = f"min {delta.min():.2g} · max {delta.max():.2g}\nstd {delta.std(correction=0):.2g}"
            axes.set_xlabel(statistics, fontsize=8.5)
    return figure


def _plot_success(scores: UniversalScore, rows: Sequence[int], labels: Sequence[str]) -> Figure:
    figure, (axes,) = plots.create_grid(1, 1, 3.4)
    success, accuracy = scores.success, scores.accuracy
    series = [
        ("Attack success rate", RED, [success[row] for row in rows]),
        (f"{scores.metric_name.capitalize()} under attack", BLUE, [accuracy[row] for row in rows]),
    ]
    plots.plot_rate_bars(axes, series, labels)
    axes.set_xlabel("Target")
    return figure


def _plot_confusion(result: UniversalResult, scores: UniversalScore) -> Figure:
    rows = [None, *_select_rows(result, MAX_MATRIX_COUNT)]
    column_count = 2 if len(rows) <= 4 else 3
    figure, panels = plots.create_grid(len(rows), column_count, plots.WIDTH / column_count + 0.45)
    for axes, row in zip(panels, rows, strict=True):
        predictions, title = scores.get_predictions(row), _format_row_title(result, row)
        plots.show_confusion(axes, scores.labels, predictions, result.classes, title, 18 / column_count)
    return figure


def _describe_perturbations(result: UniversalResult, shown_count: int) -> str:
    survive = (result.scores and result.scores.survive) or result.settings.get("survive", "")
    ranges = survive.replace(",", ", ").replace("=", " ").replace(":", " to ")
    if isinstance(result, PatchResult):
        text = "Pasted on each image at a random position."
    elif result.delta.shape[1] == 3:
        text = "The same perturbation is added to every image. It is shown amplified around mid-gray."
    else:
        text = "The same perturbation is added to every image. Red brightens a pixel and blue darkens it."
    if ranges:
        text += f" The simulated transformations are {ranges}."
    if shown_count < len(result.delta):
        selection = "strongest" if result.scores else "first"
        text += f" The {selection} {shown_count} of {len(result.delta):,} are shown."
    return text


def _describe_success(scores: UniversalScore) -> str:
    text = f"On {len(scores.labels):,} held-out images, with 95% confidence intervals."
    if scores.input_size_predictions is not None:
        text += " Each file was perturbed at its own size, and read through the model's resize and crop."
    if scores.survive and scores.resamplers:
        text += f" Each rate is the lowest under {', '.join(RESAMPLERS)}."
    if scores.excluded_count:
        text += f" Another {scores.excluded_count:,} were excluded because the optimization used them."
    if any(target is not None for target in scores.targets):
        text += " A targeted rate is over the images of other classes, including misclassified ones."
    if None in scores.targets:
        text += " An untargeted rate is over the images that are classified correctly when clean."
    if not scores.has_true_labels:
        text += " The images have no labels, so the model's clean predictions serve as labels."
    return text


def _build_success_table(result: UniversalResult, scores: UniversalScore) -> Table:
    header = [
        "Target",
        "Success rate",
        "Successes",
        f"{scores.metric_name.capitalize()} under attack",
        "Steps",
    ]
    rows, step_counts = [], result.history.steps.tolist()
    for row, (rate, accuracy) in enumerate(zip(scores.success, scores.accuracy, strict=True)):
        cells = [format_rate(rate), f"{rate.hits:,} of {rate.count:,}", format_percent(accuracy)]
        rows.append([result.get_target_name(row), *cells, str(step_counts[row])])
    return Table(header, rows)
