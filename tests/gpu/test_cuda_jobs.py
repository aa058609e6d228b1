"""Every job runs on CUDA, and what it reports also holds on the CPU."""

import copy
import json

import pytest
import torch
from torch import nn

import feint

pytestmark = pytest.mark.gpu

EPS = 0.3
ATTACKS = {
    "linf": lambda model, data: feint.attack(model, data, eps=EPS),
    "l2": lambda model, data: feint.attack(model, data, eps=3, norm="l2"),
    "targeted": lambda model, data: feint.attack(model, data, eps=EPS, target=3),
    "unquantized": lambda model, data: feint.attack(model, data, eps=EPS, quantize=False),
    "minimum linf": lambda model, data: feint.attack(model, data),
    "minimum l2": lambda model, data: feint.attack(model, data, norm="l2", quantize=False),
    "pgd": lambda model, data: feint.attack(model, data, eps=EPS, method="pgd"),
    "fgsm": lambda model, data: feint.attack(model, data, eps=EPS, method="fgsm"),
    "camera": lambda model, data: feint.attack(model, data, eps=0.5, survive="camera", steps=60),
    "ensemble": lambda model, data: feint.attack([model, model], data, eps=EPS, steps=10),
    "labels": lambda model, data: feint.query(model, data, eps=0.5, budget=200),
    "labels l2": lambda model, data: feint.query(model, data, norm="l2", budget=200),
    "scores": lambda model, data: feint.query(model, data, eps=EPS, sees="scores", budget=200),
    "scores l2": lambda model, data: feint.query(model, data, eps=6, norm="l2", sees="scores", budget=200),
    "surrogate": lambda model, data: feint.query(model, data, eps=EPS, surrogate=model, budget=200),
}


@pytest.fixture(scope="module")
def cpu_net(tiny_net):
    return copy.deepcopy(tiny_net).cpu()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Where the caller keeps the model and the tensors. Jobs run on CUDA in both cases."""
    return request.param


@pytest.fixture
def model(cpu_net, device):
    return copy.deepcopy(cpu_net).to(device)


def get_batch(data, count, device):
    return data[:count].images.to(device), data.labels[:count].to(device)


def predict_on_cpu(model, images):
    with torch.no_grad():
        return copy.deepcopy(model).cpu().eval()(images.cpu()).argmax(1)


def check_successes(result, cpu_model, inputs):
    predictions = predict_on_cpu(cpu_model, inputs)
    is_adversarial = torch.where(
        result.targets < 0, predictions != result.labels, predictions == result.targets
    )
    assert result.success.any()
    assert is_adversarial[result.success].all()


@pytest.mark.parametrize("attack", ATTACKS)
def test_attack_successes_hold_on_cpu(attack, model, device, test_digits):
    result = ATTACKS[attack](model, get_batch(test_digits, 8, device))
    check_successes(result, model, result.images)
    assert next(model.parameters()).device.type == device


@pytest.mark.parametrize(
    "options", [{"eps": 0.1}, {}, {"eps": 0.2, "survive": "camera", "steps": 60}], ids=str
)
def test_saved_photos_hold_on_cpu(options, photo_model, cat, device, tmp_path):
    cat.save(tmp_path / "cat.jpg")
    model = copy.deepcopy(photo_model).to(device)
    result = feint.attack(model, tmp_path / "cat.jpg", **options)
    result.score(model, views=8)
    result.transfer_to([model])
    result.save(tmp_path / "output")
    assert result.settings["device"].startswith("cuda")
    check_successes(result, model, feint.load_images(tmp_path / "output" / "cat.png", model))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_models_in_other_precisions(dtype, model, cpu_net, digits, test_digits):
    model = model.to(dtype)
    result = feint.attack(model, test_digits[:8], eps=EPS)
    check_successes(result, cpu_net, result.images)
    assert feint.audit(model, test_digits[:8], eps=EPS).robust_accuracy < 0.3
    assert feint.universal(model, digits, eps=EPS, steps=20).score(model, test_digits[:200]).rate > 0.3


def test_predictions_match_cpu(model, device, test_digits):
    images, labels = get_batch(test_digits, 64, device)
    expected = predict_on_cpu(model, images)
    assert torch.equal(feint.classify(model, images).top.indices[:, 0], expected)
    assert torch.equal(feint.evaluate(model, (images, labels)).predictions, expected)


@pytest.mark.parametrize("options", [{}, {"method": "transfer"}, {"method": "adam", "lr": 0.05}], ids=str)
def test_universal_rate_holds_on_cpu(options, model, device, digits, test_digits):
    noise = feint.universal(model, get_batch(digits, 500, device), eps=EPS, target=3, steps=30, **options)
    images, labels = get_batch(test_digits, 300, device)
    score = noise.score(model, (images, labels))
    predictions = predict_on_cpu(model, noise.apply(images))[labels.cpu() != 3]
    assert noise.settings["device"].startswith("cuda")
    assert score.rate > 0.5
    assert score.rate == pytest.approx(float((predictions == 3).float().mean()), abs=0.01)


@pytest.mark.parametrize("job", ["universal", "patch"])
def test_applied_perturbations_hold_on_cpu(job, photo_model, cat, device):
    model, photos = copy.deepcopy(photo_model).to(device), [cat.rotate(angle) for angle in range(8)]
    if job == "patch":
        noise = feint.patch(model, photos, size=36, steps=60, survive="print")
    else:
        noise = feint.universal(model, photos, eps=0.2, steps=30)
    result = feint.apply(noise, model, photos)
    check_successes(result, model, result.inputs)


def test_photo_sized_searches_run(photo_model, device):
    model = feint.Classifier(copy.deepcopy(photo_model.net).to(device), mean=0.45, std=0.25)
    images = torch.rand(8, 3, 128, 128, generator=torch.Generator().manual_seed(0)).to(device)
    assert feint.universal(model, images, eps=0.1, steps=6).delta.abs().max() == pytest.approx(0.1)
    assert feint.patch(model, images, steps=6).delta.std() > 0
    result = feint.query(model, images, eps=0.1, sees="scores", budget=20)
    assert result.distance.max() <= 0.1


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.08), ("l2", 1.5)])
def test_audit_agrees_with_cpu(norm, eps, model, cpu_net, device, test_digits, tmp_path):
    images, labels = get_batch(test_digits, 24, device)
    report = feint.audit(model, (images, labels), eps=eps, norm=norm, out=tmp_path)
    expected = feint.audit(feint.Classifier(cpu_net, device="cpu"), test_digits[:24], eps=eps, norm=norm)
    assert report.settings["device"].startswith("cuda")
    assert report.broken.any()
    assert (predict_on_cpu(model, report.images) != labels.cpu())[report.broken].all()
    assert (report.robust != expected.robust).sum() <= 1


@pytest.mark.parametrize("job", ["attack", "eot", "universal", "patch", "audit"])
def test_whole_steps_are_replayed_in_fp16(job, cpu_net, test_digits):
    model, data = feint.Classifier(cpu_net, mean=0.01, std=0.9), test_digits[:24]
    result = {
        "attack": lambda: feint.attack(model, data, eps=0.05, steps=12),
        "eot": lambda: feint.attack(model, data, eps=0.05, survive="scale,rotate,noise", steps=12),
        "universal": lambda: feint.universal(model, data, eps=EPS, steps=12),
        "patch": lambda: feint.patch(model, data, size=10, steps=12),
        "audit": lambda: feint.audit(model, data, eps=0.1),
    }[job]()
    assert result.settings["gradient path"].startswith("tuned, in fp16, with CUDA graphs of whole steps")
    assert "no CUDA graph" not in result.settings["gradient path"]


def test_certificates_hold_on_cpu(model, cpu_net, device, test_digits):
    actual = feint.certify(model, get_batch(test_digits, 24, device), eps=0.01).certified
    expected = feint.certify(feint.Classifier(cpu_net, device="cpu"), test_digits[:24], eps=0.01).certified
    assert actual.any()
    assert expected[actual].all()


@pytest.mark.parametrize("against", [None, "universal", "per-image", "certified"])
def test_training_learns(against, device, digits, test_digits, tmp_path):
    model = nn.Sequential(
        nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 10)
    )
    model, data = model.to(device), get_batch(digits, 2000, device)
    options = {"steps": 60, "lr": 0.01, "checkpoints": tmp_path / "checkpoints"}
    if against:
        trained = feint.harden(model, data, eps=0.02, against=against, **options)
    else:
        trained = feint.train(model, data, **options)
    feint.save_model(trained, tmp_path / "model")
    predictions = predict_on_cpu(feint.load_model(tmp_path / "model"), test_digits[:300].images)
    assert next(trained.parameters()).device.type == device
    assert (predictions == test_digits.labels[:300]).float().mean() > 0.6


def test_compare_runs(model, device, test_digits, tmp_path):
    images, labels = get_batch(test_digits, 100, device)
    result = feint.compare(model, model, (images, labels), eps=EPS, restarts=1, steps=5, per_image=4)
    result.save(tmp_path)
    assert result.after.clean_accuracy > 0.8


def test_command_line_uses_cuda(cli, cpu_net, tmp_path):
    feint.save_model(cpu_net, tmp_path / "model")
    options = ["--model", tmp_path / "model", "--data", "mnist-sample:test", "--out", tmp_path / "output"]
    exit_code, stdout, stderr = cli("audit", *options, "--count", 8, "--eps", EPS, "--json")
    assert exit_code == 0, stderr
    assert json.loads(stdout)["settings"]["device"].startswith("cuda")


def test_jobs_preserve_cuda_random_state(model, test_digits):
    expected = torch.cuda.get_rng_state()
    feint.attack(model, test_digits[:4], eps=0.01, steps=10)
    assert torch.equal(torch.cuda.get_rng_state(), expected)


@pytest.mark.parametrize("method", ["pgd", "trades", "mart", "one-step", "universal"])
def test_adversarial_loss_does_not_synchronize_under_autocast(method, cpu_net, digits):
    model = feint.Classifier(copy.deepcopy(cpu_net), mean=0.1, std=0.3).cuda().train()
    batch, loss = get_batch(digits, 32, "cuda"), feint.AdversarialLoss(EPS, method=method)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            with torch.autocast("cuda", torch.float16):
                value = loss(model, *batch)
            value.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
