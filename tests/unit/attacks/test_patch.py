"""Adversarial patches, printing, and scoring photographs of a print."""

import json

import numpy as np
import pypdfium2
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import feint
from feint.rng import create_generator
from feint.transforms.compose import parse_transform
from feint.transforms.patch_placement import PatchPlacement


class Dimming:
    def __init__(self, min_factor):
        self.min_factor = min_factor

    def sample_params(self, sample_count, generator):
        return torch.empty(sample_count, 1, 1, 1).uniform_(self.min_factor, 0.5, generator=generator)

    def transform_batch(self, images, params):
        return images * params


def read_pdf_images(path):
    """Yield each page's embedded image, its rendering, and its width in centimeters."""
    for page in pypdfium2.PdfDocument(path):
        (image,) = (item for item in page.get_objects() if isinstance(item, pypdfium2.PdfImage))
        left, bottom, right, top = image.get_bounds()
        crop = (left, bottom, page.get_width() - right, page.get_height() - top)
        embedded = ImageOps.flip(image.get_bitmap().to_pil())  # stored bottom-up, with a flipping matrix
        yield embedded, page.render(4, crop=crop).to_pil(), (right - left) / 72 * 2.54


@given(st.sampled_from(["square", "round"]), st.integers(0, 1000))
def test_differentiable_placement_matches_pillow(shape, seed):
    image, ramp = torch.full((3, 60, 80), 0.5), torch.linspace(0, 1, 24).expand(24, 24)
    patches = torch.stack([ramp, ramp.T, torch.zeros(24, 24)])[None]
    placement = PatchPlacement(patches, shape, parse_transform("scale=0.7:1.4,rotate=60"))
    actual = placement.transform_batch(image[None], placement.sample_params(1, create_generator(seed)))[0]
    expected = placement.transform_with_pillow(image, create_generator(seed))
    # Pillow rounds to whole pixels, which causes differences along the edge.
    assert (actual - expected).abs().sum() < 0.3 * (expected - image).abs().sum()


@pytest.fixture
def skip_report_rendering(monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")


@pytest.mark.usefixtures("skip_report_rendering")
def test_patch_succeeds_on_held_out_images_and_is_saved(net, digits, test_digits, tmp_path):
    result = feint.patch(net, digits, size=16, target=8, shape="round", steps=60, batch_size=8)
    result.save(tmp_path, print_size="30mm")
    test = test_digits[:200]
    score, patched = result.score(net, test), result.apply(test.images, seed=5)
    assert score.rate > 0.5
    assert (net(patched).argmax(1) == 8)[test.labels != 8].float().mean() == pytest.approx(
        score.rate, abs=0.12
    )
    assert (patched != test.images).flatten(1).sum(1).max() < 1.2**2 * 16 * 16

    saved, loaded = np.asarray(Image.open(tmp_path / "patch.png")), feint.load(tmp_path)
    assert np.array_equal(saved[..., 0], (result.delta[0, 0] * 255).round().numpy())
    assert (saved[0, 0, 1], saved[8, 8, 1]) == (0, 255)
    assert torch.equal(loaded.apply(test.images, seed=5), patched)
    assert loaded.score(net, test).finding() == result.finding()
    assert next(read_pdf_images(tmp_path / "print.pdf"))[2] == pytest.approx(3, abs=0.01)


def test_user_transform_is_hashed_and_passed_again_after_loading(tiny_net, digits, test_digits, tmp_path):
    options, test = {"steps": 2, "checkpoints": tmp_path}, test_digits[:3]
    result = feint.patch(tiny_net, digits[:20], survive=["blur", Dimming(0.3)], **options)
    with pytest.warns(match="checkpoint.*ignored"):
        feint.patch(tiny_net, digits[:20], survive=["blur", Dimming(0.3 + 1e-9)], **options)
    result.score(tiny_net, test).save(tmp_path)
    assert result.apply(test.images).max() <= 0.51

    loaded = feint.load(tmp_path)
    assert loaded.plot("examples")
    with pytest.raises(feint.InputError, match=r"Dimming.*pass survive= again"):
        loaded.score(tiny_net, test)
    assert torch.equal(loaded.apply(test.images, survive=["blur", Dimming(0.3)]), result.apply(test.images))
    assert torch.equal(
        loaded.score(tiny_net, test, survive=["blur", Dimming(0.3)]).noisy, result.scores.noisy
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 26}, "does not fit"),
        ({"shape": "star"}, "square, round"),
        ({"survive": "perspective"}, "remove perspective"),
    ],
)
def test_invalid_patch_is_refused(options, message, tiny_net, digits):
    with pytest.raises(feint.InputError, match=message):
        feint.patch(tiny_net, digits[:4], **options)


def test_patch_command(cli, tiny_net, digits, tmp_path):
    np.savez(tmp_path / "data.npz", images=digits.pixels[:20], labels=digits.labels[:20])
    model_directory, output_directory = tmp_path / "model", tmp_path / "out"
    feint.save_model(tiny_net, model_directory)
    command = [
        "patch",
        "--model",
        model_directory,
        "--data",
        tmp_path / "data.npz",
        "--out",
        output_directory,
    ]
    assert cli(*command, "--print-size", "8")[0] == 2
    assert not output_directory.exists()
    code, stdout, _ = cli(
        *command, "--target", "2,3", "--steps", 2, "--survive", "print", "--print-size", "2in"
    )
    assert code == 0
    assert "2 patches" in stdout
    assert (output_directory / "patch-1.png").exists()
    assert len(list(read_pdf_images(output_directory / "print.pdf"))) == 2


@pytest.mark.usefixtures("skip_report_rendering")
def test_print_is_lossless_true_to_size_and_scored_by_classify(cli, photo_model, cat, tmp_path):
    result = feint.attack(photo_model, cat, eps=0.4, survive="print", steps=40)
    result.save(tmp_path / "out", print_size="8cm")
    ((embedded, rendered, width),) = read_pdf_images(tmp_path / "out" / "print.pdf")
    assert width == pytest.approx(8, abs=0.01)
    assert embedded.convert("RGB").tobytes() == Image.open(tmp_path / "out" / result.files[0]).tobytes()
    error = np.asarray(rendered.resize(embedded.size), float) - np.asarray(embedded)[..., :3]
    assert np.abs(error).mean() < 25

    (tmp_path / "photos").mkdir()
    for name, photo in (("a.png", rendered), ("b.png", rendered), ("c.png", cat)):
        photo.save(tmp_path / "photos" / name)
    feint.save_model(photo_model, tmp_path / "model")
    prediction = int(result.after.indices[0, 0])
    _, stdout, _ = cli(
        "classify", tmp_path / "photos", "--model", tmp_path / "model", "--expect", prediction, "--json"
    )
    rate = json.loads(stdout)["figures"]["success"]
    assert prediction != result.labels[0]
    assert (rate["hits"], rate["count"]) == (2, 3)
