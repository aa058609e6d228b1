"""The report section on transfer to other models."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from feint.attacks.transfer_result import TransferResult
from feint.metrics import format_percent
from feint.reporting import plots
from feint.reporting.components import Section, Table, format_rate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_MATRIX_ROWS = 12


def build_transfer_sections(
    transfers: list[TransferResult], source_model: str, names: Sequence[str]
) -> list[Section]:
    """Return one section, or none without `transfers`. `names` are those of the images or perturbations."""
    if not transfers:
        return []
    text = (
        f"The attack used {source_model}. Each model applies its own preprocessing, and its rate excludes "
        "the images that are adversarial for it without a perturbation."
    )
    if len(names) > MAX_MATRIX_ROWS:
        text += f" The first {MAX_MATRIX_ROWS} of {len(names):,} rows are drawn."
    rates = [(transfer.model, transfer.rate) for transfer in transfers]
    rows = [[model, format_rate(rate), f"{rate.hits:,} of {rate.count:,}"] for model, rate in rates]
    plot, table = partial(_plot_matrix, transfers, names), Table(["Model", "Success rate", "Successes"], rows)
    return [Section("transfer", "Transfer to other models", text, plot, table)]


def _plot_matrix(transfers: list[TransferResult], names: Sequence[str]) -> Figure:
    names = [plots.format_label(name, 24, is_class_name=False) for name in names[:MAX_MATRIX_ROWS]]
    columns = [[*transfer.rates[: len(names)], transfer.rate] for transfer in transfers]
    width = min(plots.WIDTH, 2.2 + 1.7 * len(columns))
    figure, (axes,) = plots.create_grid(1, 1, 1.0 + 0.32 * (len(names) + 1), width)
    axes.imshow(list(zip(*columns, strict=True)), cmap="Reds", vmin=0, vmax=1.15, aspect="auto")
    for column, rates in enumerate(columns):
        for row, rate in enumerate(rates):
            text, color = format_percent(rate), "white" if rate > 0.6 else plots.INK
            if rate.count == 1 and row < len(names):
                text = "success" if rate.hits else "failure"
            axes.text(column, row, text, ha="center", va="center", color=color, size=9)
    models = [transfer.model.rpartition("/")[2] for transfer in transfers]
    models = [plots.format_label(model, 22, is_class_name=False) for model in models]
    axes.set_xticks(range(len(models)), models, fontsize=9, rotation=30 if len(models) > 5 else 0)
    axes.set_yticks(range(len(names) + 1), [*names, "All"], fontsize=9)
    axes.axhline(len(names) - 0.5, color="white", lw=4)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return figure
