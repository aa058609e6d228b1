"""The general methods of `ThreatModel` on built-in and user norms, and the check of a user's class."""

import pytest
import torch
from custom_components import L1, WeightedLinf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import feint
from feint.errors import InputError
from feint.threat_models import L2, Linf, check_threat_model, describe_eps, get_threat_model

SHAPE = (4, 3, 5, 6)
WEIGHTS = torch.linspace(0.1, 3, 90).view(SHAPE[1:])
NORMS = {"linf": Linf(), "l2": L2(), "l1": L1(), "weighted": WeightedLinf(WEIGHTS)}
for_each_norm = pytest.mark.parametrize("threat_model", NORMS.values(), ids=NORMS)
SEEDS, SCALES = st.integers(0, 1000), st.sampled_from([0.3, 1.0, 2.6, 8.0, 40.0])


def sample_problem(threat_model, seed, level_count):
    """Return 8-bit images, perturbations on the ball's boundary before clamping, and eps."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(-30, 286, SHAPE, generator=generator).clamp(0, 255) / 255
    delta = torch.randn(SHAPE, generator=generator) * level_count / 255
    eps = threat_model.compute_norm(delta) * torch.tensor([0.1, 0.3, 0.6, 0.9])
    return images, threat_model.project_perturbation(delta, eps, images), eps


@for_each_norm
@given(SEEDS, SCALES, st.booleans())
def test_quantized_images_are_8_bit_and_within_eps(threat_model, seed, level_count, unquantized):
    images, delta, eps = sample_problem(threat_model, seed, level_count)
    if unquantized:
        images = images * 0.97
        eps = eps + threat_model.compute_norm((images * 255).round() / 255 - images)
    actual = threat_model.quantize_images(images, delta, eps)
    assert torch.equal((actual * 255).round().clamp(0, 255) / 255, actual)
    assert (threat_model.compute_norm(actual - images) <= eps * (1 + 1e-5) + 5e-7).all()


@pytest.mark.parametrize("name", ["linf", "l1", "weighted"])
@given(SEEDS, SCALES)
def test_quantization_keeps_a_quantized_perturbation(name, seed, level_count):
    images, delta, _ = sample_problem(NORMS[name], seed, level_count)
    expected = ((images + delta) * 255).round() / 255
    eps = NORMS[name].compute_norm((expected * 255).round() - (images * 255).round()) / 255
    assert torch.equal(NORMS[name].quantize_images(images, expected - images, eps), expected)


@given(SEEDS, SCALES)
def test_weighted_quantization_reaches_each_pixels_own_bound(seed, level_count):
    signs = torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed)).sign()
    images, eps = torch.full(SHAPE, 128 / 255), torch.full((4,), level_count / 255)
    actual = NORMS["weighted"].quantize_images(images, signs * WEIGHTS * level_count / 255, eps)
    assert torch.equal(
        (actual * 255).round() - 128, signs * (WEIGHTS.double() * level_count + 1e-5).floor().float()
    )


@given(SEEDS, SCALES)
def test_l1_quantization_spends_the_budget(seed, level_count):
    images, delta, _ = sample_problem(L1(), seed, level_count)
    eps = L1().compute_norm(delta)
    assert (L1().compute_norm(L1().quantize_images(images, delta, eps) - images) > eps - 3 / 255).all()


@for_each_norm
@given(SEEDS, SCALES)
def test_ball_projection_is_the_nearest_point(threat_model, seed, level_count):
    _, inside, eps = sample_problem(threat_model, seed, level_count)
    outside = (
        torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed + 1)) * level_count / 255
    ).clamp(-1, 1)
    projected = threat_model.project_onto_ball(outside, eps)
    assert (threat_model.compute_norm(projected) <= eps * (1 + 1e-5) + 1e-6).all()
    # The Euclidean projection onto a convex set makes an obtuse angle with every point of the set.
    assert (((outside - projected) * (inside - projected)).sum((1, 2, 3)) <= 1e-6).all()
    torch.testing.assert_close(threat_model.project_onto_ball(inside, eps), inside)


@pytest.mark.parametrize(
    ("name", "compute_dual_norm"),
    [("l1", lambda g: g.abs().amax((1, 2, 3))), ("weighted", lambda g: (g.abs() * WEIGHTS).sum((1, 2, 3)))],
)
@given(SEEDS, st.sampled_from([1e-8, 1.0, 1e8]))
def test_projected_adam_steps_reach_the_dual_norm(name, compute_dual_norm, seed, scale):
    threat_model, eps = NORMS[name], torch.full((4,), 0.1)
    gradient = scale * torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))
    direction = threat_model.compute_adam_direction(gradient, threat_model.compute_gradient_scale(gradient))
    assert (threat_model.compute_norm(direction) <= 1 + 1e-5).all()
    delta = torch.zeros(SHAPE)
    for _ in range(8):
        delta = threat_model.project_onto_ball(delta + 0.1 * direction, eps)
    assert ((delta * gradient).sum((1, 2, 3)) >= 0.99 * eps * compute_dual_norm(gradient)).all()


def test_only_linf_norms_are_box_shaped():
    assert [name for name in NORMS if NORMS[name].is_box_shaped(torch.zeros(SHAPE))] == ["linf", "weighted"]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 28, 28), (3, 96, 128)])
def test_valid_threat_models_pass_the_check(shape):
    subclasses = [type("Renamed", (base,), {"name": "renamed"})() for base in (Linf, L2)]
    for threat_model in (L1(), WeightedLinf(0.05 + torch.rand(shape)), *subclasses):
        check_threat_model(threat_model, torch.zeros(1, *shape))


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [
        ("name", 2, "be a string"),
        ("is_elementwise", True, "largest absolute value"),
        ("compute_norm", lambda self, delta: delta.abs().sum(), r"float32 \[5\]; got float32 \[\]"),
        ("compute_norm", lambda self, delta: delta.abs().sum((1, 2, 3)).numpy(), "got ndarray"),
        ("compute_norm", lambda self, delta: delta.square().sum((1, 2, 3)), "halve"),
        ("compute_norm", lambda self, delta: delta.abs_().sum((1, 2, 3)), "not modify"),
        ("compute_norm", lambda self, delta: 1 / 0, "division by zero"),
        ("project_perturbation", lambda self, delta, eps, images: delta, "within each row's eps"),
        ("project_perturbation", lambda self, delta, eps, images: delta / 2, r"in \[0, 1\]"),
        ("project_perturbation", lambda self, delta, eps, images: delta * 0, "unchanged"),
        ("sample_perturbation", lambda self, shape, generator: torch.ones(shape), "at most 1"),
        ("sample_perturbation", lambda self, shape, generator: torch.rand(shape) / 100, "from generator"),
        ("compute_steepest_direction", lambda self, gradient: -gradient, "positive inner product"),
        ("compute_steepest_direction", lambda self, gradient: gradient.sign(), "norm of 1"),
        ("compute_steepest_direction", lambda self, g: g / self.compute_norm(g).view(-1, 1, 1, 1), "finite"),
    ],
)
def test_contract_violation_names_class_and_method(member, value, message):
    with pytest.raises(InputError, match=rf"Broken\.{member} .*{message}"):
        check_threat_model(type("Broken", (L1,), {member: value})(), torch.zeros(SHAPE))


@pytest.mark.parametrize("name", ["L2", "linf", "l1", "l0"])
def test_built_in_name_is_refused(name):
    with pytest.raises(InputError, match=r"Broken\.name .*built-in name"):
        get_threat_model(type("Broken", (L1,), {"name": name})())


@pytest.mark.parametrize("job", [feint.attack, feint.audit])
@pytest.mark.parametrize("factor", [0.98, 1.1])
def test_weighted_norm_breaks_a_linear_model_only_beyond_its_optimum(job, factor):
    torch.manual_seed(0)
    net, images = nn.Sequential(nn.Flatten(), nn.Linear(90, 2)), torch.full(SHAPE, 128 / 255)
    dual_norm = ((net[1].weight[1] - net[1].weight[0]).abs() * WEIGHTS.flatten()).sum()
    net[1].bias.data += (torch.tensor([0.1, 0.0]) * dual_norm - net(images)[0]).detach()
    result = job(net, (images, [0] * 4), eps=0.1 * factor, norm=NORMS["weighted"])
    assert (net(result.images).argmax(1) == 1).tolist() == [factor > 1] * 4


def test_norm_argument_is_a_name_or_an_instance():
    assert get_threat_model("LInf").name == "linf"
    assert describe_eps(get_threat_model(L1()).name, 12) == "L1 norm 12"
    with pytest.raises(InputError, match="got the class L1"):
        get_threat_model(L1)
