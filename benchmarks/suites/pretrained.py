"""Harden a pretrained MobileNetV3 that was fine-tuned on four CIFAR-10 classes at 64×64, at eps=4/255."""

import timm
import torch
import torch.nn.functional as F

import feint
from benchmarks.common.datasets import load_digits
from benchmarks.common.measurement import Row, time_call
from benchmarks.common.training import add_scoring_arguments, score_model

TABLE, SIZE = "Fine-tuned MobileNetV3-small", 64


def add_arguments(parser):
    parser.add_argument("data", help="CIFAR-10")
    parser.add_argument("--classes", type=int, nargs="+", default=[6, 7, 8, 9], help="0 to 3 were tuned on")
    parser.add_argument("--train-count", type=int, default=2000)
    parser.add_argument("--steps", type=int)
    parser.set_defaults(eps=4 / 255)
    add_scoring_arguments(parser)


def select_classes(data, classes, count):
    data = data[torch.isin(data.labels, classes)][:count]
    return feint.Data(
        F.interpolate(data.images, SIZE, mode="bilinear"), torch.searchsorted(classes, data.labels)
    )


def run_suite(options):
    classes = torch.tensor(sorted(options.classes))
    train, test = (select_classes(data, classes, options.train_count) for data in load_digits(options.data))
    net = timm.create_model(
        "hf-hub:timm/mobilenetv3_small_100.lamb_in1k", pretrained=True, num_classes=len(classes)
    )
    model = feint.Classifier(net, mean=net.pretrained_cfg["mean"], std=net.pretrained_cfg["std"])
    model = feint.train(model, train, seed=options.seed)
    yield Row(TABLE, "Before", score_model(model, test, options, "before"))
    timing = time_call(
        feint.harden,
        model,
        train,
        eps=options.eps,
        against="per-image",
        steps=options.steps,
        seed=options.seed,
    )
    yield timing.build_row(TABLE, "feint", score_model(timing.output, test, options, "feint"))
