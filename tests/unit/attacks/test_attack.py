import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import feint
from feint.threat_models import THREAT_MODELS

ORDER = {"linf": torch.inf, "l2": 2}


def create_linear_case(norm, classes=5):
    """Return a linear model, images well inside [0, 1], and their exact distances to a boundary."""
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(192, classes)), 0.3 + 0.4 * torch.rand(24, 3, 8, 8)
    with torch.no_grad():
        logits = model(images)
        top, weight = logits.argmax(1), model[1].weight
        dual_norms = (weight[top, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
        return model, images, ((logits.amax(1, True) - logits) / dual_norms).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("norm", ORDER)
def test_success_matches_the_exact_distance_of_a_linear_model(norm):
    model, images, exact_distance = create_linear_case(norm, classes=2)
    eps = float(exact_distance.sort().values[11:13].mean())
    assert torch.equal(
        feint.attack(model, images, eps=eps, norm=norm, quantize=False).success, exact_distance < eps
    )


@pytest.mark.parametrize("norm", ORDER)
def test_minimum_norm_matches_the_exact_distance_of_a_linear_model(norm):
    model, images, exact_distance = create_linear_case(norm)
    result = feint.attack(model, images, norm=norm, quantize=False)
    ratio = result.distance / exact_distance
    assert result.success.all()
    assert ratio.min() >= 1
    assert ratio.median() < 1.01
    assert ratio.mean() < 1.05


@given(st.sampled_from(list(THREAT_MODELS.values())), st.integers(0, 999), st.floats(1 / 255, 0.5))
def test_quantized_images_are_8_bit_and_within_eps(threat_model, seed, eps):
    generator = torch.Generator().manual_seed(seed)
    eps = round(20 * eps) if threat_model.is_discrete else eps
    originals, radius = (
        torch.randint(256, (3, 2, 5, 5), generator=generator) / 255,
        torch.full((3,), 1.0 * eps),
    )
    delta = threat_model.project_onto_ball(torch.randn(originals.shape, generator=generator), radius)
    quantized = threat_model.quantize_images(originals, delta, radius)
    assert torch.equal((quantized * 255).round().clamp(0, 255) / 255, quantized)
    assert (threat_model.compute_norm(quantized - originals) <= eps + 1e-6).all()


@pytest.mark.parametrize("target", [None, 3, list(range(10))])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.15), ("l2", 2.0), ("linf", None), ("l2", None)])
def test_success_and_distance_hold_for_the_returned_pixels(norm, eps, target, tiny_net, test_digits):
    images, labels = test_digits.images[:10], test_digits.labels[:10]
    result = feint.attack(tiny_net, images, labels, eps=eps, norm=norm, target=target)
    predictions = torch.cat([tiny_net(image[None]) for image in result.images]).argmax(1)
    is_adversarial = predictions != labels if target is None else predictions == torch.tensor(target)
    distance = (result.images - images).flatten(1).norm(p=ORDER[norm], dim=1)
    assert result.success.sum() >= (3 if eps else 10)
    assert is_adversarial[result.success].all()
    assert torch.equal((result.images * 255).round() / 255, result.images)
    torch.testing.assert_close(result.distance, distance)
    assert eps is None or distance.max() <= eps + 1e-6


def run_reference_pgd(net, images, labels, eps, lr, steps):
    adversarial = images
    for _ in range(steps):
        adversarial = adversarial.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(net(adversarial), labels), adversarial)
        adversarial = (
            (adversarial.detach() + lr * gradient.sign()).clamp(images - eps, images + eps).clamp(0, 1)
        )
    return adversarial


@pytest.mark.parametrize(("method", "steps", "lr"), [("fgsm", 1, None), ("pgd", 5, 0.004)])
def test_fgsm_and_pgd_match_a_reference_implementation(method, steps, lr, tiny_net):
    images = torch.rand(8, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    labels = tiny_net(images).argmax(1)
    options = {"method": method, "steps": steps, "lr": lr, "init": "zero", "quantize": False}
    result = feint.attack(tiny_net, images, labels, eps=0.01, **options)
    expected, is_unbroken = (
        run_reference_pgd(tiny_net, images, labels, 0.01, lr or 0.01, steps),
        ~result.success,
    )
    assert is_unbroken.any()
    assert ((result.images - expected)[is_unbroken].abs() < 1e-6).float().mean() > 0.99


def test_the_default_attack_is_at_least_as_strong_as_long_pgd(tiny_net, test_digits):
    images, labels = test_digits.images[:40], test_digits.labels[:40]
    broken = tiny_net(run_reference_pgd(tiny_net, images, labels, 12 / 255, 1 / 255, 60)).argmax(1) != labels
    assert 4 < broken.sum() <= feint.attack(tiny_net, images, labels, eps=12 / 255).success.sum() < 40


def test_successes_stop_early_and_failures_take_every_step(tiny_net, test_digits):
    result = feint.attack(tiny_net, test_digits[:20], eps=0.05, steps=30, batch_size=7)
    step_counts = result.history.steps - 1
    assert (step_counts[~result.success] == 30).all()
    assert 0 < step_counts[result.success].float().mean() < 10


def test_images_that_are_already_misclassified_are_unchanged_and_not_counted(tiny_net, test_digits):
    images = test_digits.images[:5]
    result = feint.attack(tiny_net, images, (tiny_net(images).argmax(1) + 1) % 10, eps=0.1)
    assert result.already.all()
    assert torch.equal(result.images, images)
    assert result.rate.count == 0


def test_saving_a_loaded_result_does_not_replace_its_input_file(photo_model, cat, tmp_path, monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")
    cat.save(path := tmp_path / "cat.png")
    expected = path.read_bytes()
    feint.attack(photo_model, path, eps=0.1, steps=1).save(tmp_path)
    feint.load(tmp_path).save(tmp_path)
    assert path.read_bytes() == expected


def test_an_empty_batch_gives_an_empty_result(tiny_net, tmp_path):
    result = feint.attack(tiny_net, torch.empty(0, 1, 28, 28), eps=0.1)
    assert result.images.shape == (0, 1, 28, 28)
    assert result.score(tiny_net).rate.shape == (0,)
    assert "no images" in result.save(tmp_path).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 0.5 / 255}, "below 1/255"),
        ({"eps": 0.01, "norm": "l2"}, "Rounding the images"),
        ({"survive": "rotate", "lr": 0.1}, "lr requires eps"),
        ({"eps": 0.1, "target": [1, 2]}, "3 images but 2 targets"),
        ({"eps": 0.1, "survive": "wobble"}, "choose from .*scale"),
        ({"eps": 0.1, "survive": "jpeg=0:500"}, "from 1 to 100"),
        ({"eps": 0.1, "survive": lambda x: x.detach()}, "keep the gradient"),
    ],
)
def test_invalid_options_are_refused(options, message, tiny_net):
    with pytest.raises(feint.InputError, match=message):
        feint.attack(tiny_net, torch.rand(3, 1, 28, 28), **options)
