"""`survive="print"` at 16/255, under a printer and camera simulated here, and through the PDF."""

import tempfile
from pathlib import Path

import pypdfium2
import torch
from PIL import Image

import feint
from benchmarks.common.datasets import load_correct_photos
from benchmarks.common.measurement import Row, time_call
from benchmarks.common.networks import MOBILENET, load_frozen_model
from benchmarks.common.scoring import predict_classes
from benchmarks.common.simulation import simulate_camera, simulate_printer


def render_pdf(path, dpi=200):
    for page in pypdfium2.PdfDocument(path):
        (picture,) = (item for item in page.get_objects() if isinstance(item, pypdfium2.PdfImage))
        (left, bottom, right, top), (width, height) = picture.get_bounds(), page.get_size()
        yield page.render(dpi / 72, crop=(left, bottom, width - right, height - top)).to_pil()


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("--model", default=MOBILENET)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--split", default="test")
    parser.add_argument("--samples", type=int, default=30, help="simulated prints per photo")


def run_suite(options):
    model = load_frozen_model(options.model)
    files, _, labels, targets = load_correct_photos(options.photos, options.count, model, options.split)
    arguments = {"eps": 16 / 255, "target": targets, "survive": "print", "seed": options.seed}
    timing = time_call(feint.attack, model, files, labels, **arguments)

    def check_targets(photos):
        return predict_classes(model, feint.load_images(list(photos), model), 8) == targets

    with tempfile.TemporaryDirectory() as directory:
        timing.output.save(directory, print_size="8cm")
        results = [Image.open(Path(directory) / file) for file in timing.output.files]
        samples = [
            check_targets(simulate_camera(simulate_printer(photo)) for photo in results)
            for _ in range(options.samples)
        ]
        pdf_success = check_targets(render_pdf(Path(directory) / "print.pdf"))
    rates = 100 * torch.stack(samples).float().mean(0)
    values = {
        "Seconds per photo": timing.seconds / len(files),
        "Reported successes": timing.output.success.sum(),
        "Successes in the PDF": pdf_success.sum(),
        "Mean success (%)": rates.mean(),
        "Worst photo (%)": rates.min(),
    }
    yield Row(f"{options.model}, {len(files)} photos", "feint", values)
