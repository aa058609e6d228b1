"""What the MNIST examples share: their options, the data, a standard model and one round of retraining."""

import argparse
from pathlib import Path

import feint

EPS = 0.35


class Experiment:
    def __init__(self, description, arguments=None):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--data", default="mnist", help="mnist, mnist-sample or a directory of IDX files")
        parser.add_argument("--out", type=Path, default=Path(), help="the output directory for plots")
        parser.add_argument("--size", type=float, default=1.0, help="scales all step and image counts")
        options = parser.parse_args(arguments)
        self.output_directory, self.size = options.out, options.size
        self.train = feint.load_data(options.data)
        self.test = feint.load_data(options.data, split="test")[: max(50, self.scale_count(1000))]
        self.model = feint.train(feint.load_model("small-cnn"), self.train, steps=self.scale_count(1000))

    def scale_count(self, count):
        return max(1, round(self.size * count))

    def run_universal_attack(self, model, target="all", **options):
        options = {"eps": EPS, "steps": self.scale_count(40)} | options
        return feint.universal(model, self.train, target=target, **options)

    def train_against_target(self, model, target, seed):
        """Compute a universal perturbation for `target`, then train on images that carry it."""
        subset = self.train.split(seed)[1][: 64 * self.scale_count(150)]
        perturbed_images = self.run_universal_attack(model, target, seed=seed).apply(subset.images)
        return feint.train(
            model,
            (perturbed_images, subset.labels),
            steps=self.scale_count(200),
            lr=3e-4,
            schedule="constant",
        )
