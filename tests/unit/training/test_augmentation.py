"""The default augmentation keeps the labels, whatever the data set is called."""

import numpy as np
import pytest
import torch
from PIL import Image

import feint
from feint.data.sources import SAMPLES
from feint.rng import create_generator
from feint.training.augmentation import Augmentation, select_augmentation
from feint.transforms.augmentation import RandomFlipShift


def select_default(images, labels, is_augmented=False):
    return select_augmentation("auto", feint.Data(images, labels), is_augmented=is_augmented)


def create_photo_crops(count):
    """Color crops at random positions, half of them mirrored."""
    photo = (
        torch.from_numpy(np.array(Image.open(SAMPLES / "cat.jpg").resize((96, 96)))).permute(2, 0, 1) / 255
    )
    corners = torch.randint(64, (count, 2), generator=create_generator(0)).tolist()
    crops = torch.stack([photo[:, top : top + 32, left : left + 32] for top, left in corners])
    return torch.where(torch.rand(count, 1, 1, 1, generator=create_generator(1)) < 0.5, crops, crops.flip(3))


@pytest.mark.parametrize("count", [3, 100, 600])
def test_digits_are_never_flipped(count, digits):
    augmentation = select_default(digits[:count].images, digits.labels[:count])
    assert not augmentation.flips
    assert count < 100 or 0 < augmentation.max_shift <= 2 / 28


@pytest.mark.parametrize("count", [150, 600])
def test_digits_of_either_polarity_at_random_positions_on_photos_are_not_flipped(count, digits):
    small = torch.nn.functional.interpolate(digits[:count].images, 18, mode="area")
    shift = RandomFlipShift(7 / 32, flips=False)
    masks = shift.transform_batch(
        torch.nn.functional.pad(small, (7,) * 4), shift.sample_params(count, create_generator(2))
    )
    colors = torch.rand(count, 3, 1, 1, generator=create_generator(3))
    assert not select_default(create_photo_crops(count).lerp(colors, masks), digits.labels[:count]).flips


def test_symmetric_photos_are_flipped_and_shifted_unless_their_source_augments_them():
    images = create_photo_crops(200)
    labels = torch.arange(200) % 2
    assert select_default(images, labels) == Augmentation(flips=True, max_shift=1 / 8)
    assert select_default(images, labels, is_augmented=True) == Augmentation()


def test_labels_that_are_positions_get_no_flip_and_no_shift():
    images, labels = create_photo_crops(200) / 2, torch.arange(200) % 2
    images[torch.arange(200), :, :, 15 + labels] = 1
    assert select_default(images, labels) == Augmentation()


def test_flip_and_shift_equal_pillows():
    pixels = np.random.default_rng(0).integers(256, size=(8, 16), dtype=np.uint8)
    params = torch.tensor([[0.0, 1.0, 0.0]])  # flip, 2 pixels down, 4 to the left
    actual = RandomFlipShift(0.25, is_circular=False).transform_batch(
        torch.tensor(pixels)[None, None], params
    )
    expected = Image.fromarray(pixels).transpose(Image.FLIP_LEFT_RIGHT).rotate(0, translate=(-4, 2))
    assert np.array_equal(actual[0, 0, 2:, :-4], np.array(expected)[2:, :-4])
    assert torch.equal(actual[0, 0, 0], actual[0, 0, 2])
