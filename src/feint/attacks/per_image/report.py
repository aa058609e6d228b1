"""The report on per-image adversarial examples."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from feint.attacks.per_image.query_report import build_query_headline, build_query_section
from feint.attacks.per_image.result import AttackResult
from feint.attacks.per_image.scoring import TransformScore
from feint.attacks.transfer_report import build_transfer_sections
from feint.io.pixels import to_float
from feint.metrics import History, format_percent
from feint.reporting import components, plots
from feint.reporting.components import Headline, Report, Section, Table, build_rate_headline, format_rate
from feint.reporting.plots import BLUE, GRAY, INK, RED, format_label
from feint.threat_models import format_norm, get_norm_label
from feint.transforms.resamplers import RESAMPLERS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PLOTTED_IMAGES = 6
SWEEP_AXIS_LABELS = {"rotate": "Angle in degrees", "scale": "Scale"}
TRANSFORMED_SUCCESS = "Transformed success rate"


@components.build_report.register(AttackResult)
def build_attack_report(result: AttackResult) -> Report:
    image_count, plotted_count = len(result.names), min(len(result.names), MAX_PLOTTED_IMAGES)
    if not image_count:
        return Report("Attack")
    text = "The model's inputs, after its resize and crop." if result.from_files else "The model's inputs."
    text += " The perturbation is amplified around gray."
    if plotted_count < image_count:
        text += f" These are the first {plotted_count} of {image_count:,}."
    plot = partial(_plot_examples, result, plotted_count)
    sections = [Section("examples", "Adversarial examples", text, plot)]
    if result.scores and len(result.scores.gallery):
        sections += _build_transform_sections(result, result.scores)
    if result.queries is not None:
        sections.append(build_query_section(result))
    sections += build_transfer_sections(result.transfers, result.model, result.names)
    text = "Distances are measured at each image's own size."
    sections.append(Section("images", "Results per image", text, table=_build_table(result)))
    headlines, timing = _build_headlines(result), partial(Headline, "Attack time", f"{result.seconds:.1f} s")
    if result.queries is not None:
        return Report("Black-box attack", [*headlines, build_query_headline(result), timing()], sections)
    if "applied" in result.settings:
        return Report(f"Applied {result.settings['applied']}", headlines, sections)
    if result.settings.get("verified"):
        return Report("Verification of adversarial examples", headlines, sections)
    if not len(result.history.loss):  # a user's attack records no steps
        return Report("Attack", [*headlines, timing()], sections)
    history = History(result.history.loss[:, :plotted_count], result.history.success[:, :plotted_count])
    names = [format_label(name, is_class_name=False) for name in result.names[:plotted_count]]
    text = "Measured on each step's candidates, before verification."
    plot = partial(plots.plot_history, history, names, "Success")
    headlines.append(timing(f"at most {len(history.loss) - 1:,} steps per image"))
    return Report("Attack", headlines, [*sections, Section("curve", "Optimization", text, plot)])


def _build_headlines(result: AttackResult) -> list[Headline]:
    headlines, norm = [], result.settings["norm"]
    if result.rate.count > 1:
        headlines.append(build_rate_headline("Attack success rate", result.rate))
    elif len(result.names) == 1 and not result.settings.get("criterion"):
        index, probability = result.after.get_ranking(0)[0]
        detail = "" if math.isnan(probability) else f"with probability {format_percent(probability)}"
        headlines.append(Headline("Predicted class", result.get_class_name(index), detail))
    if result.scores and result.scores.survive:
        headlines.append(build_rate_headline(TRANSFORMED_SUCCESS, result.scores.overall))
    if len(distances := result.distance[result.success & ~result.already]):
        title = "Median perturbation" if len(distances) > 1 else "Perturbation"
        median = format_norm(norm, float(distances.median()))
        headlines.append(Headline(title, median, f"{get_norm_label(norm)} norm"))
    return headlines


def _build_transform_sections(result: AttackResult, scores: TransformScore) -> list[Section]:
    gallery_text = "Scaled and rotated with Pillow. The attack was not optimized for these transformations."
    if scores.survive:
        ranges = "".join(f"; {name} {low:.3g} to {high:.3g}" for name, (low, high) in scores.ranges.items())
        gallery_text = f"Held-out transformations, rendered with Pillow{ranges}."
    if scores.resamplers:
        gallery_text += f" Each success rate is the lowest under {', '.join(RESAMPLERS)}."
    gallery_text += " Each caption is the prediction, in red if the attack succeeds."
    sweep_text = (
        "The probability of the adversarial classes as one parameter varies. A filled marker is a success "
        "and a hollow one a failure. The shaded range was scored."
    )
    return [
        Section("gallery", "Transformed examples", gallery_text, partial(_plot_gallery, result, scores)),
        Section("sweeps", "Success by angle and scale", sweep_text, partial(_plot_sweeps, result, scores)),
    ]


def _plot_examples(result: AttackResult, image_count: int) -> Figure:
    outcomes = _list_outcomes(result)
    titles = ("Original", "Clean prediction", "Perturbation", "Perturbed image", "Prediction")
    figure, panels = plots.create_grid(5 * image_count, 5, 2.35)
    for index in range(image_count):
        original_axes, before_axes, delta_axes, example_axes, after_axes = panels[5 * index : 5 * index + 5]
        original, example = to_float(result.original_pixels[index]), to_float(result.pixels[index])
        delta, success = example - original, result.success[index]
        gain = 0.5 / max(float(delta.abs().max()), 1e-6)
        plots.show_image(original_axes, original, format_label(result.names[index], 26, is_class_name=False))
        plots.show_image(delta_axes, 0.5 + gain * delta, f"× {gain:.3g}" if delta.any() else "none")
        plots.show_image(example_axes, example, outcomes[index], RED if success else INK)
        target = result.targets[index] if result.targets[index] >= 0 else result.after.indices[index, 0]
        colors = {int(target): RED, int(result.labels[index]): BLUE}
        plots.plot_top_classes(before_axes, result.before.get_ranking(index), result.classes, colors)
        plots.plot_top_classes(after_axes, result.after.get_ranking(index), result.classes, colors)
    for axes, title in zip(panels, titles, strict=False):
        axes.set_title(title, fontsize=11)
    return figure


def _plot_gallery(result: AttackResult, scores: TransformScore) -> Figure:
    row_count, column_count = scores.gallery.shape[:2]
    row_height = plots.WIDTH / column_count + 0.25
    figure, panels = plots.create_grid(row_count * column_count, column_count, row_height)
    for index, axes in enumerate(panels):
        row, column = divmod(index, column_count)
        prediction = scores.gallery_predictions[row, column]
        color = RED if result.criterion[row : row + 1].is_adversarial(prediction) else INK
        caption = format_label(result.classes[prediction])
        plots.show_image(axes, to_float(scores.gallery[row, column]), caption, color)
    return figure


def _plot_sweeps(result: AttackResult, scores: TransformScore) -> Figure:
    figure, panels = plots.create_grid(len(scores.sweeps), len(scores.sweeps), 3.2)
    for axes, sweep in zip(panels, scores.sweeps, strict=True):
        if sweep.name in scores.ranges:
            axes.axvspan(*scores.ranges[sweep.name], color="#eef1f6", zorder=0)
        curves = zip(sweep.probabilities, sweep.success, (RED, BLUE, GRAY), strict=False)
        for probabilities, successes, color in curves:
            axes.plot(sweep.values, probabilities, color=color, lw=1.3)
            fills = [color if success else "white" for success in successes]
            axes.scatter(sweep.values, probabilities, s=22, facecolors=fills, edgecolors=color, zorder=3)
        plots.style_axes(axes, is_percent=True)
        axes.set(xlabel=SWEEP_AXIS_LABELS[sweep.name], ylim=(-0.04, 1.04))
    if len(lines := list(panels[0].lines)) > 1:
        names = [format_label(name, 26, is_class_name=False) for name in result.names[: len(lines)]]
        figure.legend(lines, names, loc="outside upper center", ncols=len(lines), frameon=False, fontsize=9)
    return figure


def _build_table(result: AttackResult) -> Table:
    shown, format_distance = slice(components.MAX_TABLE_ROWS), partial(format_norm, result.settings["norm"])
    if result.per_image_eps is not None:  # one notation, so that the two columns can be compared
        format_distance = partial(str.format, "{:.3g}")
    label_title = "Label" if result.has_true_labels else "Clean prediction"
    columns = {
        "Image": result.names[shown],
        label_title: map(result.get_class_name, result.labels[shown]),
        "Target": map(result.get_class_name, result.targets[shown]),
        "Prediction": map(result.get_class_name, result.after.indices[shown, 0]),
        "Outcome": _list_outcomes(result)[shown],
        "Distance": map(format_distance, result.distance[shown].tolist()),
    }
    if result.settings.get("criterion"):
        del columns["Target"]
    if result.per_image_eps is not None:
        columns["eps"] = map(format_distance, result.per_image_eps[shown].tolist())
    if result.queries is not None:
        columns["Queries"] = [f"{count:,}" for count in result.queries[shown].tolist()]
    if result.scores and result.scores.survive:
        columns[TRANSFORMED_SUCCESS] = map(format_rate, result.scores.rates[shown])
    if result.scores and result.scores.resamplers:
        columns["Lowest under"] = result.scores.resamplers[shown]
    return Table(list(columns), map(list, zip(*columns.values(), strict=True)), len(result.names))


def _list_outcomes(result: AttackResult) -> list[str]:
    outcomes = ["failure"] * len(result.names)
    masks = {  # a later entry takes precedence
        "success": result.success,
        "already adversarial": result.success & result.already,
        "beyond eps": result.beyond_eps,
        "outside [0, 1]": result.out_of_range,
    }
    for outcome, mask in masks.items():
        for index in () if mask is None else mask.nonzero()[:, 0].tolist():
            outcomes[index] = outcome
    return outcomes
