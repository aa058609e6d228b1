"""Which images count toward a rate."""

import pytest
import torch
from torch import nn

import feint
from feint.data.selection import exclude_training_images, find_training_images, sample_stratified


def create_data(labels):
    return feint.Data(torch.arange(len(labels), dtype=torch.uint8).view(-1, 1, 1, 1), labels)


def get_ids(data):
    return data.pixels.flatten().tolist()


def test_sample_is_proportional_by_class():
    data = create_data(torch.tensor([0] * 60 + [1] * 30 + [2] * 10))
    for seed in range(5):
        sample = sample_stratified(data, 20, seed)
        assert sample.labels.bincount().tolist() == [12, 6, 2]
        assert len(set(get_ids(sample))) == 20


def test_sample_depends_only_on_its_seed():
    data = create_data(torch.arange(100) % 4)
    assert get_ids(sample_stratified(data, 10, 1)) == get_ids(sample_stratified(data, 10, 1))
    assert get_ids(sample_stratified(data, 10, 1)) != get_ids(sample_stratified(data, 10, 2))


@pytest.mark.parametrize("has_labels", [True, False])
def test_every_image_is_equally_likely_with_fewer_draws_than_classes(has_labels):
    data = create_data(torch.tensor([0, 0, 0, 0, 1, 2, 3, 3]))
    data.labels = data.labels if has_labels else None
    counts = torch.tensor([get_ids(sample_stratified(data, 2, seed)) for seed in range(1000)]).flatten()
    assert counts.bincount().tolist() == pytest.approx([250] * 8, abs=55)  # four standard deviations


def test_training_images_are_left_out():
    data, model = create_data(torch.arange(6) % 2), feint.Classifier(nn.Flatten())
    assert exclude_training_images(data, model) is data
    model.training_fingerprints = data[2:5].compute_fingerprints()
    assert find_training_images(data, model).tolist() == [False, False, True, True, True, False]
    assert get_ids(exclude_training_images(data, model)) == [0, 1, 5]
    with pytest.raises(feint.InputError, match="include_training=True"):
        exclude_training_images(data[2:4], model)


def test_training_images_of_every_model_are_left_out():
    data, models = create_data(torch.arange(6) % 2), [feint.Classifier(nn.Flatten()) for _ in range(2)]
    for model, training_data in zip(models, (data[:2], data[3:5]), strict=True):
        model.training_fingerprints = training_data.compute_fingerprints()
    assert get_ids(exclude_training_images(data, *models)) == [2, 5]


def test_format_1_digest_leaves_the_held_out_part():
    data, model = create_data(torch.arange(50) % 2), feint.Classifier(nn.Flatten())
    model.trained_on = data.compute_digest()
    assert get_ids(exclude_training_images(data, model)) == get_ids(data.split()[1])
    assert len(exclude_training_images(data[1:], model)) == 49


def test_fingerprints_of_distinct_images_differ(digits):
    one_pixel_images = torch.eye(784, dtype=torch.uint8).view(784, 1, 28, 28)
    pixels = torch.cat([digits.pixels[:], one_pixel_images])
    distinct_count = len({image.tobytes() for image in pixels.numpy()})
    assert len(feint.Data(pixels, None).compute_fingerprints().unique()) == distinct_count
