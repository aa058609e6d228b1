"""What a black-box attack adds to the report."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from feint.attacks.per_image.result import AttackResult
from feint.reporting import plots
from feint.reporting.components import Headline, Section
from feint.threat_models import get_norm_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CURVE_POINT_COUNT = 200


def build_query_headline(result: AttackResult) -> Headline:
    assert result.queries is not None
    queries = result.queries[~result.already] if result.rate.count else result.queries
    title = "Median queries" if len(queries) > 1 else "Queries"
    detail = f"of a budget of {result.settings['budget']:,} per image"
    return Headline(title, f"{int(queries.median()):,}", detail)


def build_query_section(result: AttackResult) -> Section:
    constraint = "within eps" if result.settings["eps"] else "at any distance"
    text = (
        f"Left: the fraction of images with an adversarial example {constraint}. "
        "Right: the median over images of the smallest adversarial perturbation so far."
    )
    return Section("queries", "Success by query count", text, lambda: _plot_query_curves(result))


def _plot_query_curves(result: AttackResult) -> Figure:
    assert result.improvements is not None
    assert result.queries is not None
    max_exponent = float(result.queries.max().clamp_min(10).log10())
    query_counts = torch.logspace(0, max_exponent, CURVE_POINT_COUNT).round().unique().double()
    image_indices, query_indices, improved_distances = result.improvements.T.contiguous()
    # [images, query counts]: the smallest distance found within that many queries.
    distances = torch.full((len(result.names) * len(query_counts),), torch.inf, dtype=torch.float64)
    cells = image_indices.long() * len(query_counts) + torch.bucketize(query_indices, query_counts)
    distances.scatter_reduce_(0, cells, improved_distances, "amin")
    distances = distances.view(-1, len(query_counts)).cummin(1).values[~result.already]
    eps = result.settings["eps"]
    is_within = distances <= eps + 1e-6 if eps else distances.isfinite()
    success = is_within & result.success[~result.already, None]

    figure, panels = plots.create_grid(2, 2, 3.4)
    if len(distances):
        curves = success.double().mean(0), distances.median(0).values
        for axes, curve, color in zip(panels, curves, (plots.RED, plots.BLUE), strict=True):
            axes.step(query_counts.numpy(), curve.numpy(), where="post", color=color)
    titles = "Success rate", f"Smallest perturbation ({get_norm_label(result.settings['norm'])})"
    for axes, title in zip(panels, titles, strict=True):
        plots.style_axes(axes, is_percent=axes is panels[0])
        axes.set(xscale="log", xlabel="Queries per image", xlim=(1, float(query_counts[-1])))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter("")
        axes.set_title(title, fontsize=11)
    panels[1].set_ylim(0)
    return figure
