"""`perturb_batch` and `AdversarialLoss`, against a linear model's exact optimum and the published losses."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from custom_components import L1
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import feint
from feint.training.inner_attack import compute_attack_loss

EPS = 0.1
METHODS = ["pgd", "trades", "mart", "one-step", "universal"]
parametrize_methods = pytest.mark.parametrize("method", METHODS)
IMAGES = 0.2 + 0.6 * torch.rand(12, 2, 4, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 2


class ViewFlatten(nn.Module):
    def forward(self, images):
        return images.view(len(images), -1)


def create_linear(scale=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(ViewFlatten(), nn.Linear(32, 2))
    model[1].weight.data *= scale
    return model


def create_cnn():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, 3))


def compute_optimum(model, norm="linf", eps=EPS):
    direction = (1 - 2 * LABELS).view(-1, 1, 1, 1) * model[1].weight.detach().diff(dim=0).view(1, 2, 4, 4)
    return IMAGES + eps * (direction.sign() if norm == "linf" else direction / direction[0].norm())


@pytest.mark.parametrize("scale", [1, 1e4])  # at 1e4, the cross-entropy's own gradient is zero
@pytest.mark.parametrize("labels", [LABELS, F.one_hot(LABELS).float(), LABELS.float(), LABELS.int()[:, None]])
def test_attack_reaches_the_optimum_even_after_a_success(scale, labels):
    model = create_linear(scale)
    torch.testing.assert_close(feint.perturb_batch(model, IMAGES, labels, eps=EPS), compute_optimum(model))


def test_l2_attack_reaches_the_optimum():
    model = create_linear()
    actual = feint.perturb_batch(model, IMAGES, LABELS, eps=EPS, norm="L2", steps=20)
    torch.testing.assert_close(actual, compute_optimum(model, "l2"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("is_binary", [False, True])
def test_probabilities_give_the_loss_of_their_logits(is_binary):
    model = create_linear()
    activation = nn.Softmax(1)
    if is_binary:
        activation = nn.Sequential(nn.Linear(2, 1, bias=False), nn.Sigmoid(), nn.Flatten(0))
        activation[0].weight.data = torch.tensor([[-1.0, 1]])
    actual = feint.AdversarialLoss(EPS)(nn.Sequential(model, activation), IMAGES, LABELS)
    torch.testing.assert_close(actual, F.cross_entropy(model(compute_optimum(model)), LABELS))


@given(st.integers(0, 2**31), st.integers(2, 6))
def test_attack_loss_has_the_direction_of_the_soft_cross_entropy(seed, class_count):
    logits, log_targets = torch.randn(2, 5, class_count, generator=torch.Generator().manual_seed(seed))
    logits, log_targets = logits.double().requires_grad_(), log_targets.double().log_softmax(1)
    (actual,) = torch.autograd.grad(compute_attack_loss(logits, log_targets).sum(), logits)
    (expected,) = torch.autograd.grad(-F.cross_entropy(logits, log_targets.exp()), logits)
    torch.testing.assert_close(F.normalize(actual), F.normalize(expected))


@given(st.sampled_from(["linf", "l2", L1()]), st.floats(1e-3, 0.9), st.integers(1, 3))
def test_examples_stay_within_eps_and_the_pixel_range(norm, eps, steps):
    images = IMAGES.round()
    adversarial = feint.perturb_batch(create_cnn(), images, LABELS, eps=eps, norm=norm, steps=steps)
    order = {"linf": torch.inf, "l2": 2}.get(norm, 1)
    assert (adversarial - images).flatten(1).norm(order, dim=1).max() <= eps * 1.001
    assert torch.equal(adversarial, adversarial.clamp(0, 1))


@pytest.mark.parametrize("method", ["pgd", "trades", "mart", "one-step"])
def test_loss_equals_the_published_formula(method):
    model, inputs = create_cnn().eval(), []
    model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].detach()))
    actual = feint.AdversarialLoss(EPS, method=method)(model, IMAGES, LABELS)
    start, adversarial, clean = (model(x).softmax(1) for x in (inputs[0], inputs[-1][-12:], IMAGES))

    def compute_kl(reference):
        return (reference * (reference / adversarial).log()).sum(1)

    rows, cross_entropy = torch.arange(12), F.nll_loss(adversarial.log(), LABELS, reduction="none")
    competitor = adversarial.scatter(1, LABELS[:, None], 0).amax(1)
    expected = {
        "pgd": cross_entropy,
        "trades": -clean[rows, LABELS].log() + 6 * compute_kl(clean),
        "mart": cross_entropy
        - (1.0001 - competitor).log()
        + 5 * (1 - clean[rows, LABELS]) * compute_kl(clean),
        "one-step": cross_entropy + compute_kl(start),
    }
    torch.testing.assert_close(actual, expected[method].mean())


@pytest.mark.parametrize("is_in_place", [False, True])
def test_secant_gradients_cross_a_threshold_that_masks_the_true_gradient(is_in_place):
    threshold = nn.Conv2d(2, 2, 1, groups=2)
    threshold.load_state_dict({"weight": torch.full((2, 1, 1, 1), 1.0), "bias": torch.full((2,), -0.58)})
    model = nn.Sequential(threshold, nn.ReLU(is_in_place), nn.Flatten(), nn.Linear(32, 1))
    model[3].load_state_dict({"weight": torch.full((1, 32), 10.0), "bias": torch.tensor([-3.0])})
    images, labels = torch.full_like(IMAGES, 0.5), torch.zeros_like(LABELS)
    expected = F.softplus(model(images + EPS)).mean()
    masked, actual = (
        feint.AdversarialLoss(EPS, secant_gradients=flag)(model, images, labels) for flag in (False, True)
    )
    assert masked < expected / 10
    torch.testing.assert_close(actual, expected)


def test_zero_eps_gives_the_cross_entropy_of_soft_labels():
    model, labels = create_cnn().eval(), torch.randn(12, 3).softmax(1)
    actual = feint.AdversarialLoss(0, label_smoothing=0.2)(model, IMAGES, labels)
    torch.testing.assert_close(actual, F.cross_entropy(model(IMAGES), labels, label_smoothing=0.2))


def test_universal_perturbations_are_shared_and_persist():
    model, inputs, loss = create_linear(), [], feint.AdversarialLoss(EPS, method="universal")
    model.register_forward_hook(lambda _, arguments, __: inputs.append(arguments[0].detach()))
    losses = [loss(model, IMAGES, torch.zeros_like(LABELS)).item() for _ in range(12)]
    delta = (inputs[-1] - IMAGES).unflatten(0, (3, 4))
    torch.testing.assert_close(delta, delta[:1].expand_as(delta))
    assert sum(losses[4:]) / 8 > losses[0] + 0.02


@parametrize_methods
def test_only_the_training_pass_changes_the_model(method):
    model = create_cnn()
    model[3].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    expected, images = copy.deepcopy(model), IMAGES.clone()
    feint.perturb_batch(model, images, LABELS, eps=EPS)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    feint.AdversarialLoss(EPS, method=method)(model, images, LABELS)
    assert model[1].num_batches_tracked == 1
    assert [module.training for module in model.modules()] == [m.training for m in expected.modules()]
    assert [weight.grad is None for weight in model.parameters()] == [False] + [True] * 5
    assert (model[0].weight.grad == 1).all()
    assert torch.equal(images, IMAGES)


def test_randomness_is_fresh_and_follows_the_global_generator():
    perturb = partial(feint.perturb_batch, create_cnn(), IMAGES, LABELS, eps=EPS, steps=1)
    torch.manual_seed(1)
    first, second = perturb(), perturb()
    torch.manual_seed(1)
    assert torch.equal(perturb(), first)
    assert not torch.equal(first, second)


@parametrize_methods
def test_no_value_is_read_on_the_host_and_the_model_is_not_probed(method):
    # A meta tensor has no values, so any read raises.
    model, calls, loss = (
        feint.Classifier(create_cnn(), std=0.5).to("meta"),
        [],
        feint.AdversarialLoss(EPS, method=method, steps=1),
    )
    model.net.register_forward_pre_hook(lambda *_: calls.append(None))
    for _ in range(2):
        assert loss(model, IMAGES.to("meta"), LABELS.to("meta")).is_meta
    assert len(calls) == 2 * (3 if method == "trades" else 2)


@parametrize_methods
def test_loss_trains_under_autocast_and_validates_under_inference_mode(method):
    model, loss = create_cnn(), feint.AdversarialLoss(EPS, method=method)
    with torch.inference_mode():
        assert not loss(model, IMAGES.clone(), LABELS.clone()).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(model, IMAGES.bfloat16(), LABELS)
    value.backward()
    assert value.dtype == torch.float32
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert model[0].weight.grad.any()


@parametrize_methods
def test_distributed_wrapper_gives_the_gradients_of_its_module(method):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    gradients = []
    try:
        for wrap in (nn.Sequential, partial(DistributedDataParallel, static_graph=True)):
            net, loss = create_cnn(), feint.AdversarialLoss(EPS, method=method)
            model = feint.Classifier(wrap(net), mean=0.5, std=0.5)
            for _ in range(3):
                loss(model, IMAGES, LABELS).backward()
            gradients.append(net[0].weight.grad)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*gradients)
    assert "forward" not in vars(model.net)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": (IMAGES - 0.5) / 0.25}, "If they are normalized"),
        ({"images": IMAGES / 0 * 0}, "finite pixels"),
        ({"images": (255 * IMAGES).byte()}, "torch.uint8"),
        ({"labels": LABELS + 2}, "from 0 to 2"),
        ({"labels": LABELS[:5]}, "12 class indices"),
        ({"labels": 2.0 * LABELS}, r"labels.long\(\)"),
        ({"labels": 1.0 * LABELS}, "2 classes, but the model has 3"),
        ({"labels": torch.ones(12, 3)}, "sum to 1"),
        ({"eps": 8}, "8/255"),
        ({"steps": 0}, "steps"),
        ({"model": lambda images: images.detach().mean(3).flatten(1)}, "no gradient"),
    ],
)
def test_invalid_input_is_refused_and_restores_the_modes(arguments, message):
    model = create_cnn()
    with pytest.raises(feint.InputError, match=message):
        feint.perturb_batch(**{"model": model, "images": IMAGES, "labels": LABELS, "eps": EPS} | arguments)
    assert all(module.training for module in model.modules())


def test_universal_loss_refuses_a_label_out_of_range():
    with pytest.raises(feint.InputError, match="from 0 to 2"):
        feint.AdversarialLoss(EPS, method="universal")(create_cnn(), IMAGES, LABELS + 2)
