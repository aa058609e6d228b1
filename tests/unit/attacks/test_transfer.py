"""Ensemble attacks, and transfer to other models."""

import copy
import json

import pytest
import torch
from PIL import Image
from torch import nn

import feint
from feint.execution.smooth_relu import SmoothReluGradients


def test_a_transfer_attack_transfers_better_than_the_default(net, tiny_net, test_digits):
    images, labels = test_digits.images[:40], test_digits.labels[:40]
    is_correct, rates = net(images).argmax(1) == labels, []
    for method in ("auto", "transfer"):
        result = feint.attack(tiny_net, images, labels, eps=0.2, method=method)
        own, other = result.transfer_to([tiny_net, net])
        assert own.rate == result.rate > 0.9
        assert other.rate == feint.Rate.from_mask((net(result.images).argmax(1) != labels)[is_correct])
        rates.append(other.rate)
    assert rates[1] > rates[0] + 0.2


def test_success_on_an_ensemble_fools_each_model_at_any_logit_scale(net, tiny_net, test_digits):
    scaled_net = copy.deepcopy(net)
    scaled_net[-1].weight.data *= 1000
    scaled_net[-1].bias.data *= 1000
    plain, scaled = (
        feint.attack([tiny_net, one], test_digits[:12], eps=0.3, target=8, steps=20)
        for one in (net, scaled_net)
    )
    both = (tiny_net(plain.images).argmax(1) == 8) & (net(plain.images).argmax(1) == 8)
    assert torch.equal(plain.success, both)
    assert both.sum() >= 4
    assert abs(scaled.rate - plain.rate) < 0.2


def test_a_universal_perturbation_for_an_ensemble_is_stronger_on_the_second_model(
    net, tiny_net, digits, test_digits, tmp_path, monkeypatch
):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")
    single, ensemble = (
        feint.universal(m, digits, eps=0.3, target=[2, 3], steps=20) for m in (tiny_net, [tiny_net, net])
    )
    test = test_digits[:100]
    (first,), (own, second) = single.transfer_to(net, test), ensemble.transfer_to([tiny_net, net], test)
    assert second.rates == ensemble.score(net, test).success
    assert second.rate > first.rate + 0.15
    assert own.rate > 0.6
    ensemble.save(tmp_path)
    assert feint.load(tmp_path).transfers[1].rate == second.rate
    assert "transfer" in ensemble.plots()


def test_each_model_uses_its_own_preprocessing(cli, photo_model, cat, tmp_path, monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")  # plots take most of the time
    other = copy.copy(photo_model)
    other.preprocessing, other.name = feint.Preprocessing((32, 32), fit="stretch"), "other"
    for name, model in (("a", photo_model), ("b", other)):
        feint.save_model(model, tmp_path / name)
    cat.save(tmp_path / "cat.png")
    command = [
        "attack",
        tmp_path / "cat.png",
        "--eps",
        0.3,
        "--json",
        "--out",
        tmp_path / "out",
        "--model",
        tmp_path / "a",
    ]
    for option in ("--also", "--model"):
        code, out, _ = cli(*command, option, tmp_path / "b")
        before, after = (
            feint.classify(other, Image.open(directory / "cat.png")).top.indices[0, 0]
            for directory in (tmp_path, tmp_path / "out")
        )
        column = json.loads(out)["figures"]["transfer"][1]
        assert code == 0
        assert column["model"] == "other"
        assert column["success"]["hits"] == int(before != after)
    assert before != after


def test_models_with_another_class_order_are_refused(photo_model, cat):
    shuffled = copy.copy(photo_model)
    shuffled.classes = photo_model.classes[::-1]
    with pytest.raises(feint.InputError, match="another order"):
        feint.attack([photo_model, shuffled], cat, eps=0.1)
    with pytest.raises(feint.InputError, match="another order"):
        feint.attack(photo_model, cat, eps=0.1, steps=1).transfer_to(shuffled)


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(inplace=True), nn.Hardtanh(-2, 3), torch.Tensor.relu_],
)
def test_smooth_relu_gradients_change_only_the_backward_pass(activation):
    values = torch.linspace(-8, 8, 400).view(2, -1).requires_grad_()
    plain = activation(values * 1)
    with SmoothReluGradients():
        smoothed = activation(values * 1)
    exact_gradient, smoothed_gradient = (
        torch.autograd.grad(output.sum(), values)[0] for output in (plain, smoothed)
    )
    assert torch.equal(smoothed, plain)
    assert 0 < (smoothed_gradient - exact_gradient).abs().mean() < 0.1
    assert (smoothed_gradient[exact_gradient == 0] > 0.3).any()
