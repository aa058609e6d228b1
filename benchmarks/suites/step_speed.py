"""The cost of a PGD step at equal work, against torchattacks and the matrix-multiply limit.

Both get the model as it is most often wrapped: `Sequential(Normalize, net)`.
"""

from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import Normalize

import feint
from benchmarks.baselines.pgd import run_targeted_pgd
from benchmarks.common.datasets import list_photos
from benchmarks.common.measurement import Row, measure_matmul_flops, time_call
from benchmarks.common.networks import MOBILENET, RESNET, load_frozen_model

# Image and step counts. The larger models get fewer, which counts against feint: its set-up is included.
MODELS = {
    MOBILENET: (10, 40),
    RESNET: (10, 40),
    "timm/mobilenetv3_small_100.lamb_in1k": (20, 40),
    "timm/resnet50.a1_in1k": (4, 20),
    "timm/inception_v3.tv_in1k": (4, 20),
    "google/vit-base-patch16-224": (2, 20),
}
EPS = 1e-4  # so small that no image finishes early


class Logits(nn.Module):
    def forward(self, output):
        return getattr(output, "logits", output)


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--steps", type=int, help="by default 40, or 20 for the large models")


def measure_model(name, directory, flops, step_count):
    (count, steps), model = MODELS[name], load_frozen_model(name)
    steps = step_count or steps
    files, labels, targets = list_photos(directory, count)
    images = feint.load_images(files, model)
    model = nn.Sequential(
        Normalize(model.mean.flatten().tolist(), model.std.flatten().tolist()), model.net, Logits()
    ).eval()
    with FlopCounterMode(display=False) as counter:
        model(images[:1].clone().requires_grad_()).sum().backward()

    def time_baseline(batch_size, step_count=2):
        return time_call(run_targeted_pgd, model, images, targets, EPS, step_count, EPS / 4, batch_size)

    batch_size = min(
        (size for size in (2, 4, 5, 10, 20) if count % size == 0),
        key=lambda size: time_baseline(size).seconds,
    )
    baseline = time_baseline(batch_size, steps)
    arguments = {"eps": EPS, "lr": EPS / 4, "steps": steps, "method": "pgd", "quantize": False}
    timing = time_call(feint.attack, model, images, labels, target=targets, **arguments)
    assert (timing.output.history.steps == steps + 1).all()
    column = "ms per image and step"
    for method, run in (("feint", timing), ("torchattacks", baseline)):
        yield run.build_row(
            name, method, {column: 1000 * run.seconds / (count * steps)}, is_baseline=run is baseline
        )
    yield Row(name, "Arithmetic bound", {column: 1000 * counter.get_total_flops() / flops})


def run_suite(options):
    flops = measure_matmul_flops()
    for name in options.models:
        yield from measure_model(name, options.photos, flops, options.steps)
