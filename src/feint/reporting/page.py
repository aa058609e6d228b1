"""Renders a result's report as one self-contained HTML page."""

import base64
import html

from feint.reporting.components import Section, build_report
from feint.reporting.plots import encode_png

CSS_PIXELS_PER_INCH = 96


def render(result: object) -> str:
    """Render the registered report of `result`, with its finding, notes, settings and versions."""
    from jinja2 import Environment, PackageLoader, StrictUndefined  # slow to import

    environment = Environment(
        loader=PackageLoader("feint.reporting", ""), autoescape=True, undefined=StrictUndefined
    )
    template = environment.get_template("page.html")
    return template.render(result=result, report=build_report(result), encode_plot=_encode_plot)


def render_iframe(result: object) -> str:
    """Wrap the page in an iframe, so that its styles do not affect a notebook."""
    source = html.escape(render(result))
    return f'<iframe srcdoc="{source}" style="width:100%;height:720px;border:0"></iframe>'


def _encode_plot(section: Section) -> tuple[str, int]:
    """Return the plot's data URL, and its width in CSS pixels."""
    assert section.plot is not None
    figure = section.plot()
    url = f"data:image/png;base64,{base64.b64encode(encode_png(figure)).decode()}"
    return url, round(figure.get_figwidth() * CSS_PIXELS_PER_INCH)
