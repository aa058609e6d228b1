"""`apply`: universal perturbations and patches on image files."""

import json

import numpy as np
import pytest
import torch
from custom_components import L1
from PIL import Image
from torch import nn

import feint


@pytest.fixture(autouse=True)
def skip_report_rendering(monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")


@pytest.fixture(scope="module")
def photos(cat):
    return [cat.rotate(angle).resize((110 + angle, 90 + angle // 2)) for angle in range(0, 200, 20)]


def test_perturbed_files_are_within_eps_and_verified(photos, photo_model, cli, tmp_path):
    result_directory, input_directory, output_directory = (
        tmp_path / name for name in ("result", "in", "out")
    )
    result = feint.universal(
        photo_model, photos[:6], eps=16 / 255, target="all", steps=40, out=result_directory
    )
    feint.save_model(photo_model, tmp_path / "model")
    input_directory.mkdir()
    for index, photo in enumerate(photos[5:]):
        photo.save(input_directory / f"{index}.png")
    command = [
        "apply",
        result_directory,
        input_directory,
        "--model",
        tmp_path / "model",
        "--out",
        output_directory,
    ]
    assert "daisy" in cli(*command)[2]
    code, stdout, _ = cli(*command, "--target", "daisy", "--json")
    rows, notes = json.loads(stdout)["figures"]["images"], json.loads(stdout)["notes"]

    files = [output_directory / row["file"] for row in rows]
    for file, photo in zip(files, photos[5:], strict=True):
        assert np.abs(np.asarray(Image.open(file), int) - np.asarray(photo)).max() == 16
    actual = feint.load_images(files, photo_model)
    expected = result.apply(feint.load_images(photos[5:], photo_model), 1)
    assert (actual - expected).abs().mean() < result.delta[1].abs().mean() / 2
    is_target = (photo_model(actual).argmax(1) == 1).tolist()
    assert [row["success"] for row in rows] == is_target
    assert code == (not all(is_target))
    assert "Rates leave out 1 " in notes[0]


def test_l2_budget_holds_at_the_input_size(photos, photo_model):
    applied = feint.apply(
        feint.universal(photo_model, photos, eps=2.0, norm="l2", steps=5), photo_model, photos
    )
    norms = (applied.inputs - feint.load_images(photos, photo_model)).flatten(1).norm(dim=1)
    assert (norms > 1).all()
    assert (norms < 2.1).all()


def test_user_threat_model_reaches_the_linear_optimum_on_files(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model[1].weight.data = torch.stack([torch.zeros(64), torch.linspace(0, 1, 64) ** 8])
    model[1].bias.data = torch.tensor([model[1].weight.data.sum() * 0.4 + 0.19, 0])
    model = feint.Classifier(model, preprocessing=feint.Preprocessing((8, 8), channels=1))
    # Only 0.2 on the last pixel gains the margin of 0.19 that level 102 needs. Level 101 needs more.
    images = [Image.new("L", (8, 8), level) for level in (102, 101)]
    result = feint.universal(model, images, eps=0.2, target=1, norm=L1(), steps=40, out=tmp_path / "result")
    with pytest.raises(feint.InputError, match=r"L1.*norm="):
        feint.apply(feint.load(tmp_path / "result"), model, images)
    with pytest.raises(feint.InputError, match="L1"):
        feint.apply(result, model, images, norm="l2")

    applied = feint.apply(feint.load(tmp_path / "result"), model, images, norm=L1(), out=tmp_path / "out")
    assert applied.success.tolist() == [True, False]
    assert applied.distance.tolist() == pytest.approx([0.2, 0.2])
    assert torch.equal(feint.apply(result, model, images).inputs, applied.inputs)
    assert feint.load(tmp_path / "out").finding() == applied.finding()


def test_patch_on_a_file_has_its_size_at_the_input(photo_model):
    white = Image.new("RGB", (300, 200), "white")
    result = feint.patch(
        photo_model, [white], size=12, survive="scale=1:1,rotate=0:0", steps=1, init=torch.zeros(1)
    )
    applied = feint.apply(result, photo_model, [white] * 5)
    assert ((applied.inputs.mean(1) < 0.5).sum((1, 2)) - 144).abs().max() <= 24
    assert applied.images.shape == (5, 3, 200, 300)


def test_tensors_and_other_results_are_refused(photos, photo_model):
    result = feint.universal(photo_model, photos, eps=0.1, steps=1)
    with pytest.raises(feint.InputError, match=r"noise\.apply"):
        feint.apply(result, photo_model, torch.rand(1, 3, 48, 48))
    with pytest.raises(feint.InputError, match="kind='classify'"):
        feint.apply(feint.classify(photo_model, photos), photo_model, photos)
