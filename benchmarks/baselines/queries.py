"""Foolbox's and ART's HopSkipJump and the reference Square Attack, with their queries counted.

The counter credits a baseline with the best image that it ever queried, which need not be an 8-bit image.
"""

import contextlib
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from feint.execution.backends.tuned import TunedNetwork

INITIAL_PROBE_COUNT = 20  # per gradient estimate; the default of 100 suits budgets of tens of thousands


def select_fastest_runtime(model, sample):
    """The black box: the same network in ONNX Runtime or fused in PyTorch, whichever is quicker here."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "model.onnx"
        torch.onnx.export(model, (sample,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
        session = onnxruntime.InferenceSession(file, options)
    fused = TunedNetwork(model.net, sample)

    def predict_with_onnx(images):
        return torch.from_numpy(session.run(None, {"x": images.numpy()})[0])

    def predict_with_torch(images):
        with torch.no_grad():
            return fused(model.normalize(images))

    def time_runtime(predict):
        predict(sample)
        start_time = time.perf_counter()
        predict(sample)
        return time.perf_counter() - start_time

    return min(predict_with_onnx, predict_with_torch, key=time_runtime)


class AttackFinished(Exception):
    pass


class QueryCounter(torch.nn.Module):
    def __init__(self, predict, image, label, target, order, eps, budget):
        super().__init__()
        self.predict, self.image, self.label, self.target = predict, image, label, target
        self.order, self.eps, self.budget = order, eps, budget
        self.queries, self.distance = 0, math.inf

    def forward(self, images):
        images = images.float().clamp(0, 1)
        logits = self.predict(images[: self.budget - self.queries].contiguous())
        for image, prediction in zip(images, logits.argmax(1), strict=False):
            self.queries += 1
            if prediction != self.label if self.target is None else prediction == self.target:
                self.distance = min(self.distance, float((image - self.image).flatten().norm(self.order)))
            if self.queries == self.budget or self.distance <= (self.eps or 0) + 1e-6:
                raise AttackFinished
        return logits


def run_foolbox(counter, start):
    import foolbox

    if counter.target is None:
        criterion = foolbox.criteria.Misclassification(counter.label[None])
    else:
        criterion = foolbox.criteria.TargetedMisclassification(counter.target[None])
    attack = foolbox.attacks.HopSkipJumpAttack(
        steps=10_000,
        initial_gradient_eval_steps=INITIAL_PROBE_COUNT,
        constraint="l2" if counter.order == 2 else "linf",
    )
    model = foolbox.PyTorchModel(counter.eval(), (0, 1), device="cpu")
    attack.run(model, counter.image[None], criterion, starting_points=None if start is None else start[None])


def run_art(counter, start):
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import BlackBoxClassifier

    def predict_one_hot(images):
        return np.eye(1000, dtype=np.float32)[counter(torch.from_numpy(images)).argmax(1).numpy()]

    model = BlackBoxClassifier(predict_one_hot, tuple(counter.image.shape), 1000, clip_values=(0, 1))
    attack = HopSkipJump(
        model,
        batch_size=8,
        targeted=counter.target is not None,
        norm=counter.order,
        max_iter=10_000,
        init_eval=INITIAL_PROBE_COUNT,
        verbose=False,
    )
    label_or_target = counter.label if counter.target is None else counter.target
    options = {} if start is None else {"x_adv_init": start[None].numpy()}
    attack.generate(counter.image[None].numpy(), label_or_target[None].numpy(), **options)


def run_square(counter, start):
    """With the paper's settings for ImageNet."""
    import torchattacks

    counter.register_parameter("anchor", torch.nn.Parameter(torch.zeros(1)))  # it looks for a device there
    attack = torchattacks.Square(counter, eps=counter.eps, n_queries=10_000, p_init=0.05, resc_schedule=False)
    attack(counter.image[None], counter.label[None])


BASELINES = {"foolbox": run_foolbox, "art": run_art, "square": run_square}


def run_baseline(name, counter, start):
    """Return the query count, and the smallest distance of an adversarial query."""
    with contextlib.suppress(AttackFinished):
        BASELINES[name](counter, start)
    return counter.queries, counter.distance
