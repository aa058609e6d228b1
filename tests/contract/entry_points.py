"""Every entry point, in the form in which the contract's tests call it."""

import inspect
import math

import pytest
import torch
from torch import nn

import feint
from feint.data.dataset import as_data
from feint.io.pixels import convert_to_image, to_uint8


def run_apply(model, data):
    """`apply` takes only files and PIL images."""
    dataset = as_data(data, model)
    perturbation = feint.universal(model, dataset, eps=0.3, steps=2)
    return feint.apply(
        perturbation, model, [convert_to_image(one) for one in to_uint8(dataset.images)], dataset.labels
    )


def run_compare(model, data, eps=0.3):
    dataset = as_data(data, model)
    # It needs ten different images.
    images = torch.cat(
        [dataset.images.roll(shift, 3) for shift in range(math.ceil(10 / max(1, len(dataset))))]
    )
    labels = dataset.labels.repeat(10)[: len(images)]
    return feint.compare(model, model, (images, labels), eps=eps, restarts=1, steps=1, per_image=1)


def create_harden_job(against):
    return lambda model, data, eps=0.3: feint.harden(model, data, eps=eps, against=against, steps=2)


# Each takes a model and data. Those that take eps or a target have a parameter of that name.
JOBS = {
    "universal": lambda model, data, eps=0.3, target=None: feint.universal(
        model, data, eps=eps, target=target, steps=4
    ),
    "attack": lambda model, data, eps=0.3, target=None: feint.attack(
        model, data, eps=eps, target=target, steps=4, init="random"
    ),
    "eot": lambda model, data, eps=0.3, steps=2, survive="camera": feint.attack(
        model, data, eps=eps, steps=steps, survive=survive
    ),
    "minimum norm": lambda model, data, target=None: feint.attack(model, data, target=target, steps=4),
    "transfer": lambda model, data, eps=0.3: feint.attack([model, model], data, eps=eps, steps=2),
    "query": lambda model, data, eps=0.3, target=None: feint.query(
        model, data, eps=eps, target=target, budget=30
    ),
    "patch": lambda model, data, target=None: feint.patch(model, data, size=5, target=target, steps=2),
    "apply": run_apply,
    "classify": lambda model, data, target=None: feint.classify(model, data, expect=target),
    "evaluate": lambda model, data: feint.evaluate(model, data),
    "audit": lambda model, data, eps=0.3: feint.audit(model, data, eps=eps),
    "certify": lambda model, data, eps=0.002: feint.certify(model, data, eps=eps),
    "compare": run_compare,
    "train": lambda model, data: feint.train(model, data, steps=2),
    "universal training": create_harden_job("universal"),
    "per-image training": create_harden_job("per-image"),
    "certified training": create_harden_job("certified"),
}
PER_IMAGE = ["attack", "eot", "minimum norm", "transfer", "query", "apply"]
TRAINING = ["train", "universal training", "per-image training", "certified training"]
CERTIFICATION_JOBS = ["certify", "certified training"]
parametrize_jobs = pytest.mark.parametrize("job", JOBS)


def list_jobs_with_option(option):
    return [job for job, run in JOBS.items() if option in inspect.signature(run).parameters]


def parametrize_jobs_except(*jobs):
    return pytest.mark.parametrize("job", [job for job in JOBS if job not in jobs])


def compute_job_output(job, model, data, **options):
    """Run a job and return its main tensor."""
    return get_job_output(job, JOBS[job](model, data, **options))


def get_job_output(job, result):
    if isinstance(result, nn.Module):
        return next(result.parameters()).detach()
    if job in ("classify", "compare"):
        return result.top.indices[:, 0] if job == "classify" else result.after.noise.delta
    return getattr(
        result,
        next(name for name in ("delta", "images", "predictions", "certified") if hasattr(result, name)),
    )
