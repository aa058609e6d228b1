"""The arguments and scores that the training suites share."""

from pathlib import Path

import torch

import feint
from benchmarks.baselines.autoattack import find_robust_images
from benchmarks.common.datasets import load_digits
from benchmarks.common.networks import build_strided_cnn
from benchmarks.common.scoring import predict_classes, to_percent
from feint.cli.options import parse_number

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def add_training_arguments(parser):
    parser.add_argument("model", help="a built-in network, or strided-cnn")
    parser.add_argument("data", help="a source with train and test splits")
    parser.add_argument("--eps", type=parse_number, required=True)
    parser.add_argument("--epochs", type=float)
    add_scoring_arguments(parser)


def add_scoring_arguments(parser):
    parser.add_argument("--count", type=int, default=500, help="test images to audit")
    parser.add_argument("--autoattack-count", type=int, default=0, help="how many of them AutoAttack checks")
    parser.add_argument("--models", type=Path, help="a directory for the trained models")


def load_inputs(options):
    is_strided = options.model == "strided-cnn"
    net = build_strided_cnn() if is_strided else feint.load_model(options.model, seed=options.seed).net
    return net.to(DEVICE), *load_digits(options.data)


def score_model(model, test, options, name):
    """Return the clean accuracy on `test`, and the robust accuracy on its first images."""
    if options.models:
        feint.save_model(model, options.models / name)
    values = {"Clean accuracy (%)": to_percent(predict_classes(model.eval(), test.images) == test.labels)}
    if options.count:
        robust = feint.audit(model, test[: options.count], eps=options.eps, include_training=True).robust
        values["Robust under the audit (%)"] = to_percent(robust)
    if count := min(options.count, options.autoattack_count):
        reference = find_robust_images(model, test[:count], options.eps)
        values[f"Of {count}: robust under the audit"] = robust[:count].sum()
        values["Under AutoAttack"] = reference.sum()
        values["Broken by AutoAttack alone"] = (robust[:count] & ~reference).sum()
    return values
