"""L1 and L0, against exact projections and a linear model's exact optimum."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import feint
from feint.threat_models import THREAT_MODELS


def sample_problem(seed, shape):
    generator = torch.Generator().manual_seed(seed)
    return 2 * torch.randn(shape, generator=generator), torch.rand(shape, generator=generator)


@given(st.integers(0, 1000), st.floats(0.01, 8))
def test_the_l1_projection_is_the_nearest_feasible_point(seed, eps):
    delta, images = sample_problem(seed, (1, 2, 3, 3))
    actual = THREAT_MODELS["l1"].project_perturbation(delta.clone(), torch.tensor([eps]), images)
    thresholds = torch.linspace(0, 10, 20_001)[:, None, None, None]  # the optimum is a soft threshold
    candidates = (images + delta.sign() * (delta.abs() - thresholds).clamp_min(0)).clamp(0, 1) - images
    expected = candidates[candidates.abs().sum((1, 2, 3)) <= eps][0]
    assert actual.abs().sum() <= eps
    assert (images + actual - 0.5).abs().max() <= 0.5 + 1e-6
    torch.testing.assert_close(actual[0], expected, atol=5e-3, rtol=0)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_the_l0_projection_is_the_nearest_feasible_point(seed, count):
    delta, images = sample_problem(seed, (1, 3, 2, 3))
    actual = THREAT_MODELS["l0"].project_perturbation(delta.clone(), torch.tensor([float(count)]), images)
    clipped = (images + delta).clamp(0, 1) - images
    masks = (
        torch.isin(torch.arange(6), torch.tensor(kept)) for kept in itertools.combinations(range(6), count)
    )
    expected = min((clipped * mask.view(2, 3) - delta).norm() for mask in masks)
    assert actual.any(1).sum() <= count
    assert (actual - delta).norm() <= expected + 1e-5


def compute_exact_distances(net, images, labels, norm):
    """Towards each class, a linear model's optimum changes the steepest values first, as far as they go."""
    weights = net[1].weight.detach()
    slopes = (weights - weights[labels, None]).view(len(images), -1, *images.shape[1:])
    logits = net(images).detach()
    gaps = (logits.gather(1, labels[:, None]) - logits).scatter(1, labels[:, None], torch.inf)[:, :, None]
    rooms = torch.where(slopes > 0, 1 - images[:, None], images[:, None])
    if norm == "l0":
        gains = (slopes.abs() * rooms).sum(2).flatten(2).sort(descending=True).values.cumsum(2)
        return (gains <= gaps).sum(2).amin(1) + 1.0
    slopes, order = slopes.abs().flatten(2).sort(descending=True)
    rooms = rooms.flatten(2).gather(2, order)
    remaining = gaps - ((slopes * rooms).cumsum(2) - slopes * rooms)
    return (remaining / slopes).clamp_min(0).minimum(rooms).sum(2).amin(1)


@pytest.fixture(scope="module")
def linear_problem():
    torch.manual_seed(0)
    net, images = (
        nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3)),
        torch.randint(256, (16, 3, 8, 8)) / 255,
    )
    net[1].bias.data[0] += 0.6
    return net, images, net(images).argmax(1)


@pytest.mark.parametrize(("norm", "tolerance"), [("l1", 1.03), ("l0", 1.0)])
def test_the_minimum_norm_is_that_of_a_linear_model(norm, tolerance, linear_problem):
    result = feint.attack(*linear_problem, norm=norm.upper(), quantize=norm == "l0", steps=120)
    ratios = result.distance / compute_exact_distances(*linear_problem, norm)
    assert result.success.all()
    assert ratios.min() >= 0.999
    assert ratios.median() <= tolerance


@pytest.mark.parametrize("norm", ["l1", "l0"])
def test_within_eps_exactly_the_breakable_images_are_broken(norm, linear_problem):
    net, images, labels = linear_problem
    distances = compute_exact_distances(net, images, labels, norm)
    eps = float(distances.median()) * (1.01 if norm == "l1" else 1)
    audit = feint.audit(net, (images, labels), eps=eps, norm=norm)
    assert torch.equal(audit.broken, distances <= eps)
    assert audit.robust.any()
    attack = feint.attack(net, images, labels, eps=eps, norm=norm, steps=30)
    assert attack.success.sum() >= audit.broken.sum() - 2
    for adversarial in (audit.images, attack.images):
        delta = adversarial - images
        norms = delta.abs().sum((1, 2, 3)) if norm == "l1" else delta.any(1).sum((1, 2))
        assert norms.max() <= eps * (1 + 1e-5)


def test_l0_counts_the_pixels_of_a_file(photo_model, cat, tmp_path):
    cat.resize((90, 80)).save(tmp_path / "cat.png")
    result = feint.attack(photo_model, tmp_path / "cat.png", eps=3000, norm="l0", out=tmp_path / "output")
    original, example = (Image.open(directory / "cat.png") for directory in (tmp_path, tmp_path / "output"))
    count = sum(
        original.getpixel(xy) != example.getpixel(xy) for xy in itertools.product(range(90), range(80))
    )
    assert result.success.all()
    assert 0 < count == result.distance[0] <= 3000
    with pytest.raises(feint.InputError, match="averages into one"):
        feint.attack(photo_model, cat.resize((900, 800)), eps=3, norm="l0")


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        (feint.attack, {"eps": 0.5, "norm": "l0"}, "number of pixels"),
        (feint.attack, {"eps": 2, "norm": "l1", "method": "pgd"}, "one pixel per step"),
        (feint.attack, {"eps": 2, "norm": "l0", "survive": "rotate"}, "neither survive"),
        (feint.universal, {"eps": 2, "norm": "l0"}, "attack, audit and verify_examples only"),
        (feint.certify, {"eps": 2, "norm": "l1"}, "no sound bound"),
    ],
)
def test_unsupported_combinations_are_refused(job, options, message, linear_problem):
    with pytest.raises(feint.InputError, match=message):
        job(*linear_problem[:2], **options)
