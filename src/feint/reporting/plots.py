"""Plots that several reports share. They use neither pyplot nor its global state.

matplotlib takes longer to import than many jobs take to run, so it is imported only when a plot is drawn.
"""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from feint.class_names import get_short_name
from feint.metrics import History, Rate, compute_confusion_matrix, format_percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

WIDTH = 10.0  # in inches
RED, BLUE, GREEN, GRAY, INK = "#c2362f", "#2463a6", "#2e8b57", "#8a919c", "#1d2330"
MAX_CLASS_COUNT = 12  # in a confusion matrix
MAX_BAR_COUNT = 10  # in a chart of top classes


def encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # drawn as a box; the page's tables have the full text
        figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()


def format_label(text: str, max_length: int = 18, *, is_class_name: bool = True) -> str:
    """Truncate a user's text and escape it for mathtext. A class name is reduced to its first synonym."""
    text = get_short_name(text) if is_class_name else text
    text = "".join(character if character.isprintable() else " " for character in text)
    return (text if len(text) <= max_length else text[: max_length - 1] + "…").replace("$", r"\$")


def format_prediction(label: str, prediction: str) -> str:
    label, prediction = format_label(label, 16), format_label(prediction, 14)
    return f"{label} → {prediction}" if len(label + prediction) < 12 else f"{label}\n→ {prediction}"


def create_grid(
    count: int, columns: int, row_height: float, width: float = WIDTH
) -> tuple[Figure, list[Axes]]:
    from matplotlib.figure import Figure

    row_count = max(1, math.ceil(count / columns))
    figure = Figure(figsize=(width, row_count * row_height))
    figure.set_layout_engine("constrained", h_pad=0.07)
    vars(figure)["_repr_png_"] = partial(encode_png, figure)  # Jupyter otherwise needs pyplot to display it
    return figure, [figure.add_subplot(row_count, columns, index + 1) for index in range(count)]


def style_axes(axes: Axes, *, is_percent: bool = False) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e8ec")
    axes.set_axisbelow(True)
    if is_percent:
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.set_ylim(-0.02, 1.02)


def hide_ticks(axes: Axes) -> None:
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_color("#d5d9e0")


def show_image(axes: Axes, image: Tensor, caption: str = "", color: str = INK) -> None:
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    interpolation = "nearest" if image.shape[-1] <= 64 else "antialiased"
    axes.imshow(pixels.clamp(0, 1).numpy(), cmap="gray", vmin=0, vmax=1, interpolation=interpolation)
    axes.set_xlabel(caption, color=color, fontsize=9, labelpad=2)
    hide_ticks(axes)


def show_perturbation(axes: Axes, delta: Tensor, amplitude: float) -> None:
    """Show an RGB perturbation amplified around gray, and any other as red (positive) and blue (negative)."""
    if len(delta) == 3:
        return show_image(axes, 0.5 + delta / (2 * amplitude))
    bound = 1.15 * amplitude
    axes.imshow(delta.mean(0).numpy(), cmap="RdBu_r", vmin=-bound, vmax=bound, interpolation="nearest")
    hide_ticks(axes)


def plot_rate_bars(
    axes: Axes, series: Sequence[tuple[str, str, Sequence[Rate]]], names: Sequence[str]
) -> None:
    """Draw grouped bars with confidence intervals. A series is a title, a color and one rate per name."""
    width = 0.8 / len(series)
    for index, (title, color, rates) in enumerate(series):
        positions = [group + (index - (len(series) - 1) / 2) * width for group in range(len(rates))]
        errors = [[rate - rate.interval[0] for rate in rates], [rate.interval[1] - rate for rate in rates]]
        bars = axes.bar(positions, rates, width, yerr=errors, color=color, label=title, error_kw={"lw": 0.8})
        if len(series) * len(names) <= 24:
            texts = [format_percent(rate).replace("100.0", "100") for rate in rates]  # avoids overlaps
            axes.bar_label(bars, texts, fontsize=7.5, padding=2)
    rotation, alignment = (35, "right") if sum(map(len, names)) > 90 else (0, "center")
    axes.set_xticks(range(len(names)), names, rotation=rotation, ha=alignment)
    padding = max(0.6, 2.5 - len(names) / 2)
    style_axes(axes, is_percent=True)
    axes.set(xlim=(-padding, len(names) - 1 + padding), ylim=(0, 1.1), yticks=[0, 0.25, 0.5, 0.75, 1])
    if len(series) > 1:
        axes.legend(ncols=len(series), loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)


def plot_top_classes(
    axes: Axes, ranking: Sequence[tuple[int, float]], classes: Sequence[str], colors: Mapping[int, str]
) -> None:
    """Draw one bar per (class index, probability), with the name above it so that long names fit."""
    ranking = ranking[:MAX_BAR_COUNT]
    for rank, (index, probability) in enumerate(ranking):
        is_known = not math.isnan(probability)  # NaN for a model that returns only labels
        axes.barh(rank, 1, 0.3, color="#eceef2")
        axes.barh(rank, probability if is_known else 1, 0.3, color=colors.get(index, GRAY))
        axes.text(0, rank - 0.22, format_label(classes[index], 20), fontsize=9)
        axes.text(1, rank - 0.22, format_percent(probability) if is_known else "", fontsize=9, ha="right")
    axes.set(xlim=(0, 1), ylim=(max(len(ranking), 5) - 0.6, -0.7))
    axes.set_axis_off()


def show_confusion(
    axes: Axes, labels: Tensor, predictions: Tensor, classes: Sequence[str], title: str, font_size: float
) -> None:
    """Draw a confusion matrix, shaded per row. Beyond `MAX_CLASS_COUNT`, the rarer classes are pooled."""
    shown, pooled_names = torch.arange(len(classes)), []
    if len(classes) > MAX_CLASS_COUNT:
        frequencies = torch.cat([labels, predictions]).bincount(minlength=len(classes))
        shown, pooled_names = frequencies.topk(MAX_CLASS_COUNT - 1).indices.sort().values, ["others"]
    groups = torch.full((len(classes),), len(shown)).index_put((shown,), torch.arange(len(shown)))
    names = [format_label(classes[index], 12) for index in shown] + pooled_names
    counts = compute_confusion_matrix(groups[labels], groups[predictions], len(names))
    fractions = counts / counts.sum(1, keepdim=True).clamp_min(1)
    axes.imshow(fractions.numpy(), cmap="Blues", vmin=0, vmax=1)
    for row, column in counts.nonzero().tolist():
        text, color = str(int(counts[row, column])), "white" if fractions[row, column] > 0.55 else INK
        axes.text(column, row, text, ha="center", va="center", size=font_size, color=color, in_layout=False)
    rotation = 0 if max(map(len, names)) <= 2 else 90
    axes.set_xticks(range(len(names)), names, fontsize=font_size + 1, rotation=rotation)
    axes.set_yticks(range(len(names)), names, fontsize=font_size + 1)
    axes.tick_params(length=0)
    axes.spines[:].set_color("#d5d9e0")
    axes.set_title(title, fontsize=10)


def plot_history(history: History, names: Sequence[str], success_title: str) -> Figure:
    """Plot loss and success per step, one line per name. A long curve is drawn as a moving average."""
    from matplotlib import colormaps

    figure, panels = create_grid(2, 2, 3.4)
    window = max(1, min(len(history.loss) // 12, max(8, len(history.loss) // 100)))
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    titles = ("Loss", success_title)
    for axes, values, title in zip(panels, (history.loss, history.success), titles, strict=True):
        for index, name in enumerate(names):
            curve = values[: int(history.steps[index]), index]
            padded = torch.cat([curve.new_full((window - 1,), torch.nan), curve])
            smoothed = padded.unfold(0, window, 1).nanmean(1) if len(curve) else curve
            steps, marker = range(1, len(curve) + 1), "o" if len(curve) <= 12 else ""
            axes.plot(
                steps, smoothed.numpy(), lw=1.3, color=palette(index % 20), label=name, marker=marker, ms=3
            )
        style_axes(axes, is_percent=values is history.success)
        axes.locator_params(axis="x", integer=True)
        axes.set_title(title, fontsize=11)
        axes.set_xlabel("Step" if window == 1 else f"Step (mean of the last {window})")
    if len(names) > 1:
        lines, columns = list(panels[0].lines), 2 if len(names) > 12 else 1
        figure.legend(lines, names, loc="outside right center", ncols=columns, frameon=False, fontsize=8)
    return figure
