"""Untargeted transfer at eps=16/255 from ResNet-18, against torchattacks' DI-FGSM with momentum."""

import torchattacks

import feint
from benchmarks.baselines.pgd import run_in_batches
from benchmarks.common.datasets import load_correct_photos
from benchmarks.common.measurement import Row, time_call
from benchmarks.common.networks import MOBILENET, RESNET, load_frozen_model
from benchmarks.common.scoring import predict_classes, to_pil_image

EPS = 16 / 255
VICTIMS = {
    "MobileNetV2": MOBILENET,
    "Inception-v3": "timm/inception_v3.tv_in1k",
    "ViT": "google/vit-base-patch16-224",
}


def add_arguments(parser):
    parser.add_argument("photos")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--split", default="test")
    parser.add_argument("--baseline-steps", type=int, nargs="*", default=[20, 50])
    parser.add_argument("--steps", type=int, nargs="*", default=[6, 0], help="for feint; 0 is its default")


def run_suite(options):
    source, victims = (
        load_frozen_model(RESNET),
        {name: load_frozen_model(model) for name, model in VICTIMS.items()},
    )
    _, images, labels, _ = load_correct_photos(options.photos, options.count, source, options.split)
    table = f"Images still classified correctly, of {len(images)}"

    def count_correct(adversarial):
        """As 8-bit photos, through each model's own resize and crop."""
        photos = [to_pil_image(image) for image in adversarial]
        counts = {
            name: int((predict_classes(model, feint.load_images(photos, model), 4) == labels).sum())
            for name, model in victims.items()
        }
        return counts | {"Mean": sum(counts.values()) / len(counts)}

    yield Row(table, "Unperturbed", count_correct(images))
    for steps in options.baseline_steps:
        attack = torchattacks.DIFGSM(source, EPS, 2 / 255, steps, decay=1.0, diversity_prob=0.7)
        timing = time_call(run_in_batches, attack, images, labels, 5)
        yield timing.build_row(
            table, f"DI-FGSM, {steps} steps", count_correct(timing.output), is_baseline=True
        )
    for steps in options.steps:
        arguments = {"eps": EPS, "method": "transfer", "steps": steps or None, "seed": options.seed}
        timing = time_call(feint.attack, source, images, labels, **arguments)
        yield timing.build_row(table, f"feint, steps={steps or None}", count_correct(timing.output.images))
