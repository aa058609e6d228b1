import pytest
import torch
from torch import nn

import feint

IMAGES, LABELS = torch.arange(40, dtype=torch.uint8).view(-1, 1, 1, 1), torch.arange(40) % 2


@pytest.fixture(scope="module")
def model():
    """Trained on images 0 to 9."""
    return feint.train(nn.Sequential(nn.Flatten(), nn.Linear(1, 2)), (IMAGES[:10], LABELS[:10]), steps=1)


def list_image_indices(data):
    return data.pixels.flatten().tolist()


@pytest.mark.parametrize(("include_training", "first_index"), [(False, 10), (True, 0)])
def test_test_split_excludes_training_images_and_duplicates(include_training, first_index, model):
    train, test = (IMAGES[20:], LABELS[20:]), (IMAGES[:25], LABELS[:25])
    splits = feint.split_data(train, model, test, include_training=include_training)
    assert list_image_indices(splits.test) == list(range(first_index, 20))
    assert splits.notes[-1].startswith("5 test images")


def test_default_split_holds_out_a_fifth(model):
    train, test, _ = feint.split_data((IMAGES[10:], LABELS[10:]), model)
    assert len(test) == 6
    assert sorted(list_image_indices(train) + list_image_indices(test)) == list(range(10, 40))


def test_sample_has_its_full_size_without_training_images(model):
    sample = feint.sample_data((IMAGES, LABELS), model, 28)
    assert sample.labels.bincount().tolist() == [14, 14]
    assert min(list_image_indices(sample)) >= 10
