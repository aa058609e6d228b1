"""Writes images to a PDF losslessly, at an exact physical size."""

from pathlib import Path

import numpy as np
from PIL import Image

from feint.reporting.plots import format_label

# All lengths are in inches.
PAGE_WIDTH, PAGE_HEIGHT = 8.27, 11.0  # fits both A4 and Letter
MARGIN, FOOTER_HEIGHT = 0.4, 1.0
SCALE_BAR_LENGTH = 5 / 2.54
INSTRUCTION = "Print at actual size: the line below must measure 5 cm."


def write_pdf(images: list[tuple[str, Image.Image]], width: float, path: Path) -> None:
    """Write one page per (caption, image). Pillow's PDF writer uses JPEG, which removes a perturbation."""
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Circle, Rectangle

    with PdfPages(path) as pages:
        for caption, image in images:
            height = width * image.height / image.width
            page = max(PAGE_WIDTH, width + 2 * MARGIN), max(PAGE_HEIGHT, height + 2 * MARGIN + FOOTER_HEIGHT)
            figure = Figure(page)
            left, bottom = (page[0] - width) / 2, (page[1] + FOOTER_HEIGHT - height) / 2
            axes = figure.add_axes((left / page[0], bottom / page[1], width / page[0], height / page[1]))
            on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            axes.imshow(np.asarray(on_white.convert("RGB")), interpolation="none", aspect="auto")
            axes.set_axis_off()
            if image.has_transparency_data:  # a patch needs a cut line: its border may be white
                is_round = not np.asarray(image.getchannel("A")).all()
                outline = Circle((0.5, 0.5), 0.5) if is_round else Rectangle((0, 0), 1, 1)
                outline.set(transform=axes.transAxes, fill=False, color="gray", linewidth=0.3, clip_on=False)
                axes.add_artist(outline)
            inches = figure.dpi_scale_trans
            ends = [MARGIN, MARGIN + SCALE_BAR_LENGTH], [MARGIN + 0.1] * 2
            figure.add_artist(Line2D(*ends, color="black", marker="|", transform=inches))
            text = f"{format_label(caption, 60, is_class_name=False)}\n{INSTRUCTION}"
            figure.text(MARGIN, MARGIN + 0.25, text, fontsize=9, transform=inches)
            pages.savefig(figure, bbox_inches=figure.bbox_inches)
