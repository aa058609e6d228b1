"""Measure how universal perturbations transfer between four MNIST networks."""

import torch
from experiment import Experiment
from torch import nn

import feint


def build_networks():
    torch.manual_seed(0)
    return {
        "Same architecture": feint.load_model("small-cnn", seed=1).net,
        "Strided": nn.Sequential(
            nn.Conv2d(1, 16, 3, 2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, 2),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 6 * 6, 10),
        ),
        "Dense": nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)),
    }


def main(arguments=None):
    experiment = Experiment(__doc__, arguments)
    steps = experiment.scale_count(1000)
    models = [feint.Classifier(experiment.model.net, name="Standard")] + [
        feint.train(feint.Classifier(net, name=name), experiment.train, steps=steps, seed=1)
        for name, net in build_networks().items()
    ]
    attacks = {model.name: (model, "auto") for model in models}
    attacks["Standard, transfer"] = (models[0], "transfer")
    attacks["The first three"] = (models[:3], "transfer")
    print(f"{'Source model':20}", *(f"{model.name:>18}" for model in models))
    for name, (source, method) in attacks.items():
        scores = experiment.run_universal_attack(source, method=method).transfer_to(models, experiment.test)
        print(f"{name:20}", *(f"{score.rate:>18.1%}" for score in scores))


if __name__ == "__main__":
    main()
