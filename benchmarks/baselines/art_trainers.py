"""ART's adversarial trainers each within a time budget."""

import copy
import math
import time

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.defences import trainer

from benchmarks.baselines.adversarial_loops import BATCH_SIZE, create_optimizer, generate_schedule
from benchmarks.baselines.art_attacks import wrap_model

PGD_STEP_COUNT, CLASS_COUNT = 3, 10
CALIBRATION_COUNT = 1280


class SingleModule(torch.nn.Module):
    """ART splits a `Sequential` into layers, and its trainers then take the first one's output for logits."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images):
        return self.net(images)


def convert_batch(data, indices, flips):
    images = data.take(indices)
    images = images.flip(3) if flips and torch.rand(()) < 0.5 else images
    return images.numpy(), np.eye(CLASS_COUNT, dtype=np.float32)[data.labels[indices]]


def train_for_duration(net, data, eps, seconds, fit, flips):
    """ART has no schedules, so it gets the optimizer and schedules of the plain loops."""
    optimizer = create_optimizer(net)
    classifier = wrap_model(SingleModule(net), data.pixels.shape[1:], CLASS_COUNT, optimizer)
    for _, radius in generate_schedule(optimizer, eps, seconds):
        attack = {"eps": radius, "eps_step": 2 * radius / PGD_STEP_COUNT, "max_iter": PGD_STEP_COUNT}
        indices = torch.randperm(len(data))[: 10 * BATCH_SIZE]
        fit(classifier, *convert_batch(data, indices, flips), attack | {"num_random_init": 1})
    return net


def fit_pgd(classifier, images, labels, attack):
    method = trainer.AdversarialTrainerMadryPGD(classifier, 1, BATCH_SIZE, **attack)
    method.attack.set_params(batch_size=BATCH_SIZE)
    method.fit(images, labels)


def fit_trades(classifier, images, labels, attack):
    inner = ProjectedGradientDescent(classifier, batch_size=BATCH_SIZE, verbose=False, **attack)
    method = trainer.AdversarialTrainerTRADESPyTorch(classifier, inner, 3.0)
    method.fit(images, labels, batch_size=BATCH_SIZE, nb_epochs=1)


def train_fast(net, data, eps, seconds, flips):
    """Fast is Better than Free. Its schedule takes at least five epochs, so the time decides their size."""

    def fit(net, sample_count):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.0, momentum=0.9, weight_decay=5e-4)
        classifier = wrap_model(SingleModule(net), data.pixels.shape[1:], CLASS_COUNT, optimizer)
        epoch_count = max(5, math.ceil(sample_count / len(data)))
        batch = convert_batch(data, torch.arange(sample_count // epoch_count), flips)
        trainer.AdversarialTrainerFBFPyTorch(classifier, eps).fit(
            *batch, batch_size=BATCH_SIZE, nb_epochs=epoch_count
        )

    start_time = time.perf_counter()
    fit(copy.deepcopy(net), CALIBRATION_COUNT)
    fit(net, int(CALIBRATION_COUNT * seconds / (time.perf_counter() - start_time)))
    return net
