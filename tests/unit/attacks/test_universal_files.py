"""Universal perturbations on image files, under transformations, and from other tools."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import feint
from feint.attacks.universal.file_resize import perturb_file
from feint.rng import create_generator
from feint.threat_models import L2, Linf

EPS = 16 / 255
PREPROCESSING = feint.Preprocessing((24, 24), (28, 28), interpolation="bicubic")
SIZES = st.tuples(st.integers(30, 200), st.integers(30, 200))


@pytest.fixture(autouse=True)
def skip_report_rendering(monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")


def read_with_torchvision(image):
    return TF.to_tensor(TF.center_crop(TF.resize(image, 28, TF.InterpolationMode.BICUBIC), 24))


def create_gray_files(levels, size=(90, 70)):
    return [Image.new("RGB", size, (level,) * 3) for level in levels]


def create_smooth_perturbation():
    coarse = torch.rand(1, 3, 6, 6, generator=create_generator(0)) - 0.5
    return EPS * F.interpolate(coarse, 24, mode="bicubic")[0]


def create_linear_model(weight, bias):
    net = nn.Sequential(nn.Flatten(), nn.Linear(weight.numel(), 2))
    net[1].weight.data = torch.stack([torch.zeros(weight.numel()), weight.flatten()])
    net[1].bias.data = torch.tensor([bias, 0.0])
    return feint.Classifier(net, preprocessing=PREPROCESSING)


@given(SIZES)
def test_reachable_perturbation_is_reproduced_on_any_file(size):
    (image,), delta = create_gray_files([128], size), create_smooth_perturbation()
    example = perturb_file(image, PREPROCESSING(image), delta, PREPROCESSING, Linf(), EPS)
    error = read_with_torchvision(example) - read_with_torchvision(image) - delta
    assert error.abs().mean() < 0.5 / 255


@given(SIZES, st.sampled_from([(Linf(), 0.05), (L2(), 0.3), (L2(), 2.0)]))
def test_budget_and_mask_hold(size, budget):
    (threat_model, eps), (image,) = budget, create_gray_files([128], size)
    signs = torch.randn(1, 3, 24, 24, generator=create_generator(0)).sign() * (torch.arange(24) < 12)
    delta = threat_model.rescale_perturbation(signs, torch.tensor([eps]))[0]
    example = perturb_file(image, PREPROCESSING(image), delta, PREPROCESSING, threat_model, eps)
    change = np.asarray(example, int) - np.asarray(image)
    assert not change[:, size[0] // 2 + max(size) // 20 + 2 :].any()
    if threat_model.is_elementwise:
        assert np.abs(change).max() == 12
    else:
        assert eps / 2 < (read_with_torchvision(example) - read_with_torchvision(image)).norm() <= eps + 1e-4


def test_search_through_the_resize_approaches_the_optimum_on_files():
    weight = torch.randn(3, 24, 24, generator=create_generator(0))
    weight -= weight.mean()
    model, files = create_linear_model(weight, 100.0), create_gray_files(range(120, 130), (70, 70))
    pixels = torch.zeros(1, 3, 70, 70, requires_grad=True)
    inputs = F.interpolate(pixels, 28, mode="bicubic", antialias=True)[..., 2:26, 2:26]
    optimum = EPS * torch.autograd.grad((inputs * weight).sum(), pixels)[0].abs().sum()

    result = feint.universal(model, files, eps=EPS, target=1, steps=30)
    applied = feint.apply(result, model, files[:1])
    # The perturbation keeps the signs of the weights, which correlate with them by √(2/π), or 0.8.
    assert 0.8 * optimum < (applied.inputs * weight).sum() <= optimum


def test_rate_is_that_of_the_written_files(tmp_path, cli):
    """The checkerboard's margin survives only in part, and darker images need more of it."""
    checkerboard = (-1.0) ** (torch.arange(24)[:, None] + torch.arange(24)).expand(3, 24, 24)
    model = create_linear_model((checkerboard + 0.2) / 100, 17.28 * (0.2 * 200 / 255))
    feint.save_model(model, tmp_path / "model")
    for split, levels in (("train", range(101, 110, 2)), ("test", range(100, 200, 10))):
        (tmp_path / split / "0").mkdir(parents=True)
        for level, image in zip(levels, create_gray_files(levels), strict=True):
            image.save(tmp_path / split / "0" / f"{level}.png")
    options = [f"--model={tmp_path / 'model'}", "--target=1"]
    data = [f"--data={tmp_path / 'train'}", f"--test={tmp_path / 'test'}"]
    assert (
        cli("universal", *options, *data, "--eps=16/255", "--steps=10", "--out", tmp_path / "result")[0] == 0
    )
    cli("apply", tmp_path / "result", tmp_path / "test", *options, "--out", tmp_path / "out")

    result, written = feint.load(tmp_path / "result"), (tmp_path / "out").glob("1*.png")
    inputs = torch.stack([read_with_torchvision(Image.open(file)) for file in written])
    assert 0 < result.scores.rate.hits == model(inputs).argmax(1).sum() < result.scores.input_size_rate.hits
    assert "held-out image files" in result.finding()

    test = feint.load_data(tmp_path / "test", model)
    assert result.transfer_to(model, test)[0].rate.hits == result.scores.rate.hits
    expected = result.scores.noisy
    assert torch.equal(result.score(model, test[torch.tensor([9, 0])]).noisy, expected[:, [9, 0]])
    (tmp_path / "test" / "0" / "100.png").unlink()
    assert result.score(model, test).input_size_rate is None
    assert "input size" in result.notes[-1]


def test_files_at_the_input_size_are_scored_as_tensors():
    model = feint.Classifier(
        create_linear_model(torch.ones(3, 24, 24), 900.0).net, preprocessing=feint.Preprocessing((24, 24))
    )
    result = feint.universal(model, create_gray_files([100], (24, 24)), eps=EPS, steps=2)
    assert result.score(model, create_gray_files([120], (24, 24))).input_size_rate is None


def test_perturbation_survives_independent_rotations(tiny_net, digits, test_digits, tmp_path):
    images = test_digits.images[:100][test_digits.labels[:100] != 3]

    def compute_rate(result):
        rotated = TF.rotate(result.apply(images), 80, TF.InterpolationMode.BILINEAR)
        return float((tiny_net(rotated).argmax(1) == 3).float().mean())

    options = {"eps": 0.35, "target": 3, "steps": 30}
    robust = feint.universal(tiny_net, digits, survive="rotate=70:90", out=tmp_path, **options)
    plain = feint.universal(tiny_net, digits, **options)
    assert compute_rate(robust) > compute_rate(plain) + 0.3
    score = feint.load(tmp_path).score(tiny_net, test_digits[:100])
    assert float(score.rate) == pytest.approx(compute_rate(robust), abs=0.15)
    assert len(score.resamplers) == 1
    plain_rate = plain.score(tiny_net, test_digits[:100], survive="rotate=70:90").rate
    assert float(plain_rate) == pytest.approx(compute_rate(plain), abs=0.15)


@pytest.mark.parametrize("form", ["tensor", "channels last", "half", "levels", "safetensors"])
def test_other_tools_perturbation_gives_the_same_files(form, tmp_path):
    levels = (create_smooth_perturbation() * 255).round()
    model, files, delta = create_linear_model(levels, 0.0), create_gray_files([128]), levels / 255
    expected = perturb_file(files[0], PREPROCESSING(files[0]), delta, PREPROCESSING, Linf(), EPS)
    save_file({"uap": delta[None]}, tmp_path / "delta.safetensors")
    arrays = {
        "channels last": delta.permute(1, 2, 0)[None].double(),
        "half": delta.half(),
        "levels": levels.char(),
    }
    with (tmp_path / "DELTA.NPY").open("wb") as file:
        np.save(file, arrays.get(form, delta).numpy())
    source = {"tensor": delta, "safetensors": tmp_path / "delta.safetensors"}.get(
        form, tmp_path / "DELTA.NPY"
    )
    result = feint.apply(source, model, files, target=1, eps=EPS)
    assert torch.equal(result.image(0), TF.to_tensor(expected))
    assert "another tool" in result.notes[0]


@pytest.mark.parametrize(
    ("array", "eps", "message"),
    [
        (torch.full((3, 24, 24), -10.0), None, "0–255"),
        (torch.full((3, 24, 24), -0.17), 10 / 255, "std"),
        (torch.full((3, 24, 24), 0.6), None, "like an image"),
        (torch.full((3, 24, 24), torch.nan), None, "finite"),
        (torch.full((3, 32, 32), -0.01), None, r"\[3, 24, 24\]"),
        (torch.full((2, 3, 24, 24), -0.01), None, "shape"),
        ("delta.pt", None, r"\.npy or \.safetensors"),
        ("missing.npy", None, "Cannot read"),
    ],
)
def test_ambiguous_perturbation_is_refused(array, eps, message):
    with pytest.raises(feint.InputError, match=message):
        feint.apply(array, create_linear_model(torch.ones(3, 24, 24), 0.0), create_gray_files([128]), eps=eps)


def test_command_applies_an_array(cli, tmp_path):
    feint.save_model(create_linear_model(torch.ones(3, 24, 24) / 100, 17.28 * 130 / 255), tmp_path / "model")
    np.save(tmp_path / "delta.npy", np.full((24, 24, 3), 0.02, np.float32))
    create_gray_files([128])[0].save(tmp_path / "gray.png")
    arguments = tmp_path / "delta.npy", tmp_path / "gray.png", "--model", tmp_path / "model"
    assert cli("apply", *arguments, "--out", tmp_path / "out")[0] == 0
    assert np.asarray(Image.open(tmp_path / "out" / "gray.png")).max() == 133
