"""Image files, from reading to the saved result."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

import feint
from feint.data.images import open_image
from feint.io.pixels import convert_to_tensor
from feint.models.preprocessing import FITS

TORCHVISION_TRANSFORM = transforms.Compose(
    [
        transforms.Resize(56, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(48),
        transforms.ToTensor(),
    ]
)


def to_levels(photo):
    return np.asarray(photo).astype(int)


@given(st.integers(20, 200), st.integers(20, 200))
def test_preprocessing_matches_torchvision(photo_model, cat, width, height):
    photo = cat.resize((width, height))
    assert torch.equal(feint.load_images(photo, photo_model)[0], TORCHVISION_TRANSFORM(photo))


@given(st.integers(30, 200), st.integers(30, 200), st.sampled_from(FITS), st.integers(1, 3))
def test_the_linear_map_is_the_resize_and_crop(cat, width, height, fit, block):
    preprocessing = feint.Preprocessing((24, 32), (28, 36), fit, "bicubic")
    blocks = cat.resize((math.ceil(width / block), math.ceil(height / block)))
    photo = blocks.resize((blocks.width * block, blocks.height * block), Image.Resampling.NEAREST)
    vertical, horizontal = preprocessing.compute_resize_matrices(height, width, block)
    expected = preprocessing(photo.crop((0, 0, width, height)))
    assert (vertical @ convert_to_tensor(blocks).float() @ horizontal.T - expected).abs().max() < 1.5


@pytest.mark.parametrize(("norm", "eps"), [("linf", 8 / 255), ("l2", 60.0), ("linf", None), ("l2", None)])
def test_saved_files_keep_their_size_stay_within_eps_and_are_adversarial(
    norm, eps, photo_model, cat, tmp_path, monkeypatch
):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")  # plots take most of the time
    originals = {"small": cat.resize((40, 50)), "middle": cat, "large": cat.resize((1003, 701))}
    for name, photo in originals.items():
        photo.save(tmp_path / f"{name}.bmp")
    result = feint.attack(photo_model, tmp_path, eps=eps, norm=norm, steps=None if eps else 15)
    result.save(tmp_path / "out")
    assert result.success.all()
    for file, distance in zip(result.files, result.distance, strict=True):
        original, saved = originals[file.removesuffix(".png")], Image.open(tmp_path / "out" / file)
        actual_distance = np.linalg.norm(
            (to_levels(saved) - to_levels(original)).ravel() / 255, np.inf if norm == "linf" else 2
        )
        assert actual_distance == pytest.approx(float(distance))
        assert actual_distance <= (eps or np.inf) + 1e-9
        assert (
            photo_model(TORCHVISION_TRANSFORM(saved)[None]).argmax()
            != photo_model(TORCHVISION_TRANSFORM(original)[None]).argmax()
        )
    loaded = feint.load(tmp_path / "out")
    assert all(map(torch.equal, loaded.images, result.images))
    assert loaded.score(photo_model).rate.tolist() == [1] * 3


def save_with_orientation(photo, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def save_16_bit(photo, path):
    Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257).save(path)


@pytest.mark.parametrize(
    ("name", "save", "is_grayscale", "tolerance"),
    [
        ("rotated.png", save_with_orientation, False, 0),
        ("rotated.JPG", save_with_orientation, False, 5),
        ("palette.gif", lambda photo, path: photo.quantize().save(path), False, 4),
        ("alpha.png", lambda photo, path: photo.convert("RGBA").save(path), False, 0),
        ("cmyk.jpeg", lambda photo, path: photo.convert("CMYK").save(path, quality=95), False, 3),
        ("Ünï cöde 猫.WEBP", lambda photo, path: photo.save(path, lossless=True), False, 0),
        ("gray.png", lambda photo, path: photo.convert("L").save(path), True, 0),
        ("deep.png", save_16_bit, True, 0),
        ("deep.tif", save_16_bit, True, 0),
    ],
)
def test_files_are_read_as_a_viewer_shows_them(
    name, save, is_grayscale, tolerance, cat, photo_model, tmp_path
):
    save(cat, tmp_path / name)
    (tmp_path / ".DS_Store").write_text("x")
    (tmp_path / "Thumbs.db").write_text("x")
    (tmp_path / f"._{name}").write_text("x")
    expected = cat.convert("L") if is_grayscale else cat
    assert np.abs(to_levels(open_image(tmp_path / name)) - to_levels(expected)).mean() <= tolerance
    result = feint.attack(photo_model, tmp_path, eps=8 / 255, steps=2)
    assert result.images.shape == (1, 3, 80, 120)


def test_transparent_parts_are_white():
    assert open_image(Image.new("RGBA", (4, 4), (10, 20, 30, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_output_names_collide_with_no_output_or_input(photo_model, cat, tmp_path):
    for name in ("cat.png", "CAT.jpg", "cat.webp"):
        cat.save(tmp_path / name)
    before = (tmp_path / "cat.png").read_bytes()
    result = feint.attack(photo_model, tmp_path, eps=8 / 255)
    result.save(tmp_path)
    assert len({"cat.png", *(file.lower() for file in result.files)}) == 4
    assert (tmp_path / "cat.png").read_bytes() == before
    assert all((tmp_path / f).exists() for f in result.files)


def test_a_truncated_file_is_named_before_any_work(photo_model, cat, tmp_path, monkeypatch):
    cat.save(tmp_path / "a.jpg")
    (tmp_path / "z.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:1500])
    monkeypatch.setitem(vars(photo_model.net), "forward", lambda _: pytest.fail("the model ran"))
    with pytest.raises(feint.InputError, match=r"z\.jpg"):
        feint.attack(photo_model, tmp_path, eps=8 / 255)


def test_tensors_are_not_saved_as_files_that_the_model_would_resize(photo_model, cat, tmp_path):
    result = feint.attack(photo_model, feint.load_images(cat, photo_model), eps=8 / 255)
    result.save(tmp_path)
    assert not list(tmp_path.glob("*.png"))
    assert torch.equal(feint.load(tmp_path).images, result.images)


def test_names_are_escaped_in_the_report(photo_model, cat, tmp_path):
    cat.save(tmp_path / "<img src=x onerror=1> $\\frac$.png")
    result = feint.attack(photo_model, tmp_path, eps=0.2, target=2)
    page = result.score(photo_model).save(tmp_path / "out").read_text()
    assert "<img src=x" not in page
    assert "<b>$" not in page
    assert "&lt;b&gt;$x^$" in page


def test_classify_gives_the_models_own_ranking(photo_model, cat):
    expected = photo_model(TORCHVISION_TRANSFORM(cat)[None]).softmax(1).topk(3)
    top = feint.classify(photo_model, cat, top=3).top
    assert torch.equal(top.indices, expected.indices)
    assert torch.allclose(top.probabilities, expected.values)
