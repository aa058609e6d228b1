"""Threat models, criteria and optimizers, against their definitions."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from feint.criteria import Misclassification
from feint.optimizers import Adam
from feint.threat_models import THREAT_MODELS

seeds = st.integers(0, 2**31)


def sample_threat_models(*names):
    return st.sampled_from([THREAT_MODELS[name] for name in names])


def sample_normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(sample_threat_models("linf", "l2"), seeds, st.floats(1e-3, 5))
def test_projection_is_the_nearest_point_of_the_ball(threat_model, seed, eps):
    delta, radius = sample_normal(seed, 4, 2, 3, 3), torch.full((4,), eps)
    projected = threat_model.project_onto_ball(delta, radius)
    sampled = eps * threat_model.sample_perturbation(delta.shape, torch.Generator().manual_seed(seed))
    assert (threat_model.compute_norm(projected) <= radius).all()
    assert (threat_model.compute_norm(sampled) <= radius * (1 + 1e-6)).all()
    assert (
        (projected - delta).flatten(1).norm(dim=1) <= (sampled - delta).flatten(1).norm(dim=1) + 1e-4
    ).all()


@given(sample_threat_models("linf", "l2", "l1"), seeds)
def test_steepest_direction_attains_the_dual_norm(threat_model, seed):
    gradient = sample_normal(seed, 3, 20)
    dual = gradient.norm(p={"linf": 1, "l2": 2, "l1": torch.inf}[threat_model.name], dim=1)
    torch.testing.assert_close((threat_model.compute_steepest_direction(gradient) * gradient).sum(1), dual)


@given(seeds, st.integers(2, 12))
def test_positive_margin_means_adversarial(seed, class_count):
    logits = sample_normal(seed, 16, class_count)
    criterion = Misclassification(torch.arange(16) % class_count, torch.arange(16) % 3 == 0)
    assert torch.equal(criterion.compute_margin(logits) > 0, criterion.is_adversarial(logits.argmax(1)))
    class_probability = logits.softmax(1)[range(16), criterion.classes]
    torch.testing.assert_close(
        criterion.compute_probability(logits),
        torch.where(criterion.targeted, class_probability, 1 - class_probability),
    )


def test_adam_matches_torch():
    adam, actual = Adam(), torch.zeros(2, 5)
    expected = torch.zeros(2, 5, requires_grad=True)
    reference, state = (
        torch.optim.Adam([expected], lr=0.1, eps=0),
        adam.initialize_state(actual, THREAT_MODELS["linf"]),
    )
    for step in range(6):
        expected.grad = sample_normal(step, 2, 5)
        reference.step()
        direction, state = adam.compute_direction(
            expected.grad, state, torch.full((2,), step), THREAT_MODELS["linf"]
        )
        actual -= 0.1 * direction
    torch.testing.assert_close(actual, expected.detach(), atol=1e-4, rtol=0)
