"""EOT: its schedule, early stopping, the smallest `eps`, and scores on independent implementations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import feint
from feint.io.pixels import convert_to_image, convert_to_tensor
from feint.rng import create_generator
from feint.schedules import RestartSchedule
from feint.transforms.compose import Compose
from feint.transforms.resamplers import RESAMPLERS


class Sharpness(nn.Module):
    """Predicts class 1 while the center has more contrast between neighboring pixels than `threshold`."""

    def __init__(self, threshold):
        super().__init__()
        self.threshold = nn.Parameter(torch.tensor(threshold))

    def forward(self, images):
        contrast = images[:, :, 8:24, 8:24].diff(dim=3).abs().mean((1, 2, 3))
        return 50 * torch.stack([self.threshold.expand(len(images)), contrast], 1) - 1


def create_brightness_model(threshold):
    """Return a linear model that predicts class 1 if the mean of an 8×8 image is above `threshold`."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model[1].weight.data = torch.stack([torch.zeros(64), torch.ones(64)])
    model[1].bias.data = torch.tensor([64 * threshold, 0.0])
    return model


def transform_plainly(image, side, angle):
    frame = Image.new(image.mode, image.size)
    frame.paste(image.resize((side, side), Image.Resampling.BILINEAR), ((image.width - side) // 2,) * 2)
    return convert_to_tensor(frame.rotate(angle, Image.Resampling.BILINEAR))


@given(st.integers(1, 3000))
def test_every_cycle_decays_to_its_end(max_steps):
    schedule = RestartSchedule(1.0, None, max_steps)
    decay, ends = schedule.compute_decay(torch.arange(max_steps)), schedule.cycle_ends
    assert ends[-1] == max_steps
    assert (decay == 1).nonzero()[:, 0].tolist() == [0, *ends[:-1]]
    assert decay.min() > 0
    assert (decay.diff() < 0).sum() == max_steps - len(ends)


@given(st.integers(40, 64), st.floats(-45, 45), st.sampled_from(list(RESAMPLERS)))
def test_resamplers_agree_with_plain_pillow_code(cat, side, angle, resampler):
    image, values = (
        cat.resize((64, 64)),
        {"scale": torch.tensor([[side / 64]]), "rotate": torch.tensor([[angle]])},
    )
    actual = convert_to_tensor(Compose().transform_with_pillow(image, create_generator(0), values, resampler))
    error = (actual.float() - transform_plainly(image, side, angle)).abs().mean()
    assert error < (0.2 if resampler == "Pillow bilinear" else 4)


def test_score_is_that_of_the_lowest_resampler():
    pixels = torch.randint(256, (1, 1, 32, 32), generator=create_generator(0), dtype=torch.uint8)
    image, generator = convert_to_image(pixels[0]), create_generator(1)
    samples = zip(
        torch.randint(29, 33, (200,), generator=generator).tolist(), torch.linspace(-45, 45, 200), strict=True
    )
    transformed = torch.stack([transform_plainly(image, side, float(angle)) for side, angle in samples]) / 255
    model = Sharpness(float(transformed[:, :, 8:24, 8:24].diff(dim=3).abs().mean((1, 2, 3)).median()))

    result = feint.attack(model, pixels, eps=1 / 255, target=1, steps=1)
    score = result.score(model, survive="scale=0.891:1.015,rotate", views=200)
    assert score.resamplers == ["Pillow bilinear"]
    assert score.rate[0] == pytest.approx(0.5, abs=0.15)  # it is 1 under the sharper resamplers
    assert result.score(model, survive="jpeg", views=2).resamplers == []


def test_stalled_image_stops_early_unless_steps_are_given():
    model, images = create_brightness_model(0.9), torch.full((1, 1, 8, 8), 100, dtype=torch.uint8)
    options = {"eps": 0.1, "target": 1, "survive": "brightness=0.99:1.01"}
    default, fixed = (feint.attack(model, images, steps=steps, **options) for steps in (None, 260))
    assert not default.success
    assert (default.history.steps, fixed.history.steps) == (129, 261)


@pytest.mark.parametrize("as_files", [False, True])
def test_smallest_eps_matches_the_closed_form(as_files):
    """At half the brightness, the level must be at least 122 for its half to be above 60.5."""
    model = feint.Classifier(
        create_brightness_model(60.5 / 255), preprocessing=feint.Preprocessing((8, 8), channels=1)
    )
    images = [Image.new("L", (16, 16), level) for level in (140, 119, 109, 82)]
    images = images if as_files else feint.load_images(images, model)
    result = feint.attack(model, images, target=1, survive="brightness=0.5:0.5", steps=3)
    assert result.success.all()
    assert (result.distance[:3] * 255).round().tolist() == pytest.approx([0, 3, 13], abs=1)
    assert 40 <= round(float(result.distance[3]) * 255) <= 44
    assert (result.score(model, views=3).rate == 1).all()


def test_image_that_no_eps_moves_is_no_success():
    model, images = create_brightness_model(0.6), torch.full((1, 1, 8, 8), 0.8)
    result = feint.attack(model, images, target=1, survive="brightness=0.5:0.5", steps=2)
    assert not result.success
