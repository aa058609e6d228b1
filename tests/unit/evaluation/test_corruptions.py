"""Common corruptions against the library's own output, and rotations against Pillow."""

import imagecorruptions
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import feint
from feint.evaluation.corruptions import CORRUPTION_NAMES, corrupt_image, move_images
from feint.io.pixels import convert_to_tensor


def test_corruptions_are_the_librarys_and_repeat(cat):
    image = cat.resize((40, 32))
    state = np.random.get_state()[1].copy()
    first, second, other = (corrupt_image(convert_to_tensor(image), seed) for seed in (0, 0, 1))
    assert list(CORRUPTION_NAMES) == imagecorruptions.get_corruption_names()
    assert torch.equal(first, second)
    assert not torch.equal(first[0], other[0])
    assert (np.random.get_state()[1] == state).all()
    expected = imagecorruptions.corrupt(np.array(image), 4, "contrast")
    assert torch.equal(
        first[5 * CORRUPTION_NAMES.index("contrast") + 3], torch.from_numpy(expected).permute(2, 0, 1) / 255
    )


def test_a_rotation_and_shift_agrees_with_pillow(cat):
    image = cat.resize((60, 60))
    expected = convert_to_tensor(image.rotate(15, Image.Resampling.BILINEAR, translate=(6, -3))) / 255
    actual = move_images(convert_to_tensor(image)[None] / 255, torch.tensor([[0.5, 1, -0.5]]))[0]
    assert (actual - expected)[:, 15:45, 15:45].abs().max() < 0.01


def test_an_audit_reports_both_and_saves_them(tmp_path):
    """Class 1 if the mean exceeds 0.5. Black borders darken an image by less than a third."""
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    net[2].weight.data, net[2].bias.data = torch.tensor([[0.0], [10.0]]), torch.tensor([0.0, -5])
    images = torch.tensor([0.45, 0.55, 0.9]).view(-1, 1, 1, 1).repeat(1, 1, 20, 20)
    feint.audit(net, (images, torch.tensor([0, 1, 1])), eps=0.01, corruptions=True, out=tmp_path)
    scores = feint.load(tmp_path).corruptions
    rates = scores.compute_rates()
    assert scores.spatially_robust.tolist() == [True, False, True]
    assert rates["pixelate"][0] == 1
    assert rates["brightness"][1] == [pytest.approx(2 / 3)] * 5
    assert scores.mean_accuracy == pytest.approx(sum(mean for mean, _ in rates.values()) / 15)
    assert "jpeg compression" in (tmp_path / "summary.md").read_text()
