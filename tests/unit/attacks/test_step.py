"""A per-image step is a pure tensor function, which an accelerator can run without waiting for the host."""

import copy
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import feint
from feint.attacks import gradient_attack
from feint.attacks.ensemble import create_ensemble
from feint.attacks.parameterization import TensorParameterization
from feint.attacks.per_image.eot import create_eot_attack
from feint.attacks.per_image.minimum_norm import MinimumNormAttack
from feint.attacks.problem import create_problem
from feint.execution.backends.selection import Backend
from feint.execution.evaluator import open_evaluator
from feint.losses import CustomLoss
from feint.optimizers import APGD
from feint.rng import create_generator
from feint.threat_models import L2, Linf
from feint.transforms.compose import parse_transform

META = torch.device("meta")
DEFAULT = gradient_attack.create_default_attack(Linf(), steps=14)
ATTACKS = {
    "default": DEFAULT,
    "custom loss": replace(DEFAULT, loss=CustomLoss(lambda outputs, labels: outputs[:, 0])),
    "apgd": replace(DEFAULT, optimizer=APGD(14)),
    "pgd": gradient_attack.create_pgd_attack(6),
    "minimum norm": MinimumNormAttack(steps=9, max_extra_steps=5),
    "eot": create_eot_attack(parse_transform("scale,rotate,blur,noise"), Linf(), steps=6),
    "transfer": gradient_attack.create_transfer_attack(steps=6),
}


@contextmanager
def open_problem(name, network, data, threat_model, device=None):
    with open_evaluator(feint.Classifier(network), data.get_sample()) as evaluator:
        evaluator.prepare_gradients()
        ensemble = create_ensemble([evaluator], data.get_sample()) if name == "transfer" else None
        if device:  # first compute what the profile and the ensemble cache
            assert evaluator.logit_scale > 0
            assert ensemble is None or ensemble.members[0].input_diversity
            evaluator.classifier = copy.deepcopy(evaluator.classifier).to(device)
            evaluator.device, evaluator.network = device, evaluator.classifier.net
            evaluator.backend = Backend(evaluator.network)
            evaluator.profile = replace(evaluator.profile, probe_images=data.get_sample().to(device))
            evaluator.has_non_finite_gradient = evaluator.has_non_finite_gradient.to(device)
        eps = torch.inf if name == "minimum norm" else 0.12 if threat_model.is_elementwise else 2.0
        parameterization = TensorParameterization(
            data.pixels, (torch.arange(28) > 3).expand(data.pixels.shape)
        )
        criterion, generator = feint.Misclassification.from_labels(data.labels), create_generator(0)
        terms = parameterization, data.labels, criterion, threat_model, eps, generator
        yield create_problem(evaluator, *terms, quantize=True, ensemble=ensemble)


def list_tensors(state):
    tensors = []
    state.map_tensors(tensors.append)
    return tensors


@pytest.mark.parametrize("name", ATTACKS)
def test_a_step_neither_synchronizes_nor_changes_shapes(name, tiny_net, test_digits):
    """Meta tensors have no values, so a host read or a data-dependent shape raises an error."""
    with open_problem(name, tiny_net, test_digits[:5], L2() if name == "pgd" else Linf(), META) as problem:
        loop = ATTACKS[name].create_objective(problem, feint.CandidateTracker(problem)).create_loop()
        assert loop.read_back_interval > 1
        loop.state.objective_state.get("is_untransformed", torch.zeros(5))[1] = True
        state = loop.compute_step(loop.state, {}).state
        assert state.delta.is_meta
        for before, after in zip(list_tensors(loop.state), list_tensors(state), strict=True):
            assert (before.shape, before.dtype, before.device) == (after.shape, after.dtype, after.device)
        with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta|data-independent"):
            loop.objective.collect_finished(state)


@pytest.mark.parametrize("name", ATTACKS)
def test_a_step_does_not_modify_its_input(name, tiny_net, test_digits):
    with open_problem(name, tiny_net, test_digits[:5], Linf()) as problem:
        loop = ATTACKS[name].create_objective(problem, feint.CandidateTracker(problem)).create_loop()
        state = loop.compute_step(loop.state, {}).state
        expected = state.map_tensors(torch.clone)
        loop.compute_step(state, {})
    assert all(map(torch.equal, list_tensors(state), list_tensors(expected)))


@pytest.mark.parametrize("name", ["default", "apgd", "pgd", "minimum norm"])
def test_the_read_back_interval_does_not_change_the_result(name, tiny_net, test_digits):
    trackers = []
    with open_problem(name, tiny_net, test_digits[:12], Linf()) as problem:
        for interval in (1, 4):
            trackers.append(feint.CandidateTracker(problem))
            replace(ATTACKS[name], read_back_interval=interval, batch_size=5).generate_candidates(
                problem, trackers[-1]
            )
    expected, actual = trackers
    assert (expected.history.steps % 4).any()  # some rows stop between two read-backs
    assert torch.equal(actual.history.steps, expected.history.steps)
    assert torch.equal(actual.success, expected.success)
    assert torch.equal(actual.get_examples(problem.indices), expected.get_examples(problem.indices))
