"""Digits, and photos in a directory with an index.csv of file, label and target."""

import csv
from pathlib import Path

import torch

import feint
from benchmarks.common.scoring import predict_classes

DIGIT_EPS = 0.3
DIGITS_HELP = "mnist, fashion-mnist or a directory of IDX files"


def load_digits(source):
    return feint.load_data(source, split="train"), feint.load_data(source, split="test")


def list_photos(directory, count=None, split="test"):
    """Return files, labels and targets, evenly spaced in the split, which is sorted by class."""
    with (Path(directory) / "index.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["file"].startswith(split)]
    rows = [rows[index * len(rows) // count] for index in range(count)] if count else rows
    labels, targets = (torch.tensor([int(row[key]) for row in rows]) for key in ("label", "target"))
    return [Path(directory) / row["file"] for row in rows], labels, targets


def load_correct_photos(directory, count, model, split="test"):
    """Return the files, images, labels and targets of `count` photos that `model` classifies correctly."""
    files, labels, targets = list_photos(directory, count * 4 // 3 + 2, split)
    images = feint.load_images(files, model)
    correct = (predict_classes(model, images, 8) == labels).nonzero()[:, 0]
    assert len(correct) >= count, f"only {len(correct)} photos are classified correctly; count={count}"
    indices = correct[torch.arange(count) * len(correct) // count]
    return [files[index] for index in indices], images[indices], labels[indices], targets[indices]
