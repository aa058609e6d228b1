"""The audit with its defaults, against standard AutoAttack."""

from torch import nn

import feint
from benchmarks.baselines.autoattack import prepare_model, run_autoattack
from benchmarks.common.datasets import DIGIT_EPS, list_photos, load_digits
from benchmarks.common.measurement import time_call
from benchmarks.common.networks import MOBILENET, load_trades_cnn
from benchmarks.common.scoring import check_eps, predict_classes


class PassCounter(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.counts = net, {"Forward passes": 0, "Backward passes": 0}

    def forward(self, images):
        self.counts["Forward passes"] += len(images)
        logits = self.net(images)
        if logits.requires_grad:
            logits.register_hook(self.count_backward_passes)
        return logits

    def count_backward_passes(self, gradient):
        self.counts["Backward passes"] += len(gradient)


def add_arguments(parser):
    parser.add_argument("model", help="the TRADES model's weights, one-step, or mobilenet")
    parser.add_argument("data", help="mnist or a directory of IDX files; for mobilenet, the photos")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--eps", type=float, default=DIGIT_EPS)
    parser.add_argument("--norm", default="linf")


def load_model_and_data(options):
    if options.model == "mobilenet":
        model, (files, labels, _) = feint.load_model(MOBILENET), list_photos(options.data, options.count)
        return model, feint.Data(feint.load_images(files, model), labels)
    train, test = load_digits(options.data)
    if options.model != "one-step":
        return load_trades_cnn(options.model), test[: options.count]
    # One step from a random start, as in "Fast is better than free" (Wong et al. 2020).
    net = feint.train(feint.load_model("small-cnn").net, train, steps=300)
    net = feint.harden(net, train, eps=DIGIT_EPS, against="per-image", attack_steps=1, steps=2000, lr=3e-3)
    return net, test[: options.count]


def run_suite(options):
    model, data = load_model_and_data(options)
    arguments = {"eps": options.eps, "norm": options.norm, "seed": options.seed}
    audit, counter = time_call(feint.audit, model, data, **arguments), PassCounter(prepare_model(model))
    batch_size = 10 if options.model == "mobilenet" else 125
    baseline = time_call(run_autoattack, counter, data, batch_size=batch_size, **arguments)
    check_eps(audit.output.images, data.images, options.eps, options.norm)
    robust, baseline_robust = (
        predict_classes(model, images) == data.labels for images in (audit.output.images, baseline.output)
    )
    table = f"{len(data)} images, {options.norm} eps={options.eps:.3g}"
    passes = {name: audit.output.settings[name.lower()] for name in counter.counts}
    values = {"Robust": robust.sum(), "Broken only here": (baseline_robust & ~robust).sum()}
    yield audit.build_row(table, "feint", values | passes)
    values = {"Robust": baseline_robust.sum(), "Broken only here": (robust & ~baseline_robust).sum()}
    yield baseline.build_row(table, "AutoAttack", values | counter.counts, is_baseline=True)
