"""Shifted and permuted labels are refused; poor models are not."""

import pytest
import torch
from torch import nn

import feint
from feint.data.label_checks import check_label_alignment
from feint.data.labels import SortedNames

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


class Predictor:
    """Looks up fixed predictions by the row index that each image holds."""

    def __init__(self, predictions):
        self.predictions, self.image_count = predictions, 0

    def __call__(self, images):
        self.image_count += len(images)
        return self.predictions[(images.flatten() * len(self.predictions)).round().long()]


def check(labels, predictions, classes, **options):
    """Return the number of images that were predicted."""
    classes = list(map(str, range(classes))) if isinstance(classes, int) else classes
    images = (torch.arange(len(labels)) / len(labels)).view(-1, 1, 1, 1)
    predictor = Predictor(predictions)
    check_label_alignment(feint.Data(images, labels, **options), classes, predictor)
    return predictor.image_count


def add_errors(truth, error_rate, class_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    is_error = torch.rand(len(truth), generator=generator) < error_rate
    return torch.where(is_error, torch.randint(class_count, truth.shape, generator=generator), truth)


@pytest.mark.parametrize(
    ("classes", "label_of_class", "message"),
    [
        (10, list(range(1, 10)), "1-based"),
        (1000, list(range(1, 1000)), "1-based"),
        (2, [1, 0], "swapped"),
        (12, [0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 2, 3], "labels index numbers sorted as text"),
        (12, [0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9], "model's classes are numbers sorted as text"),
        (NAMES, [9, 4, 8, 7, 2, 1, 6, 5, 0, 3], "labels index the sorted class names"),
        (3, [1, 2, 0], "another order"),
        (200, [(7 * index + 3) % 200 for index in range(200)], "another order"),
    ],
)
def test_misaligned_labels_are_refused_with_the_cause(classes, label_of_class, message):
    truth = torch.arange(4000) % len(label_of_class)
    predictions = add_errors(truth, 0.1, len(label_of_class))
    with pytest.raises(feint.InputError, match=message):
        check(torch.tensor(label_of_class)[truth], predictions, classes)


def test_background_class_is_detected_with_one_image_per_class():
    labels = torch.arange(1000)
    with pytest.raises(feint.InputError, match="add 1"):
        check(labels, add_errors(labels + 1, 0.4, 1001), 1001)


def test_swapped_labels_are_detected_in_imbalanced_data():
    labels = (torch.arange(1000) < 40).long()
    with pytest.raises(feint.InputError, match="swapped"):
        check(labels, 1 - labels, 2)


@pytest.mark.parametrize("class_count", [2, 3, 10, 100])
@pytest.mark.parametrize("image_count", [20, 40, 300])
def test_random_weak_and_constant_models_are_accepted(class_count, image_count):
    labels = torch.arange(image_count) % class_count
    assert check(labels, torch.ones_like(labels), class_count) <= 256
    for seed in range(10):
        assert check(labels, add_errors(labels, 1 - 0.05 * seed, class_count, seed), class_count) <= 256


def test_untrained_networks_are_accepted(test_digits):
    for seed in range(20):
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
        predictions = net(test_digits[:500].images).argmax(1)
        assert check(test_digits.labels[:500], predictions, 10) <= 256


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (torch.arange(19) % 2, {}),
        (torch.zeros(100, dtype=torch.long), {}),
        (torch.arange(100) % 2, {"trust_labels": True}),
    ],
)
def test_inconclusive_or_trusted_labels_cost_no_model_call(labels, options):
    assert check(labels, 1 - labels, 2, **options) == 0


def test_accurate_model_predicts_one_batch():
    labels = torch.arange(1000) % 10
    assert check(labels, labels, 10) == 16


@pytest.mark.parametrize("class_of_label", [[1, 0], [0, 0], [0, 1, 2, 3, 4, 7, 5, 6]])
def test_assumed_class_order_must_be_confirmed(class_of_label):
    class_count = len(class_of_label)
    labels = torch.arange(class_count).repeat(2)
    data = feint.Data(torch.zeros(len(labels), 1, 1, 1), labels, SortedNames(NAMES[:class_count]))
    data.pixels[:, 0, 0, 0] = labels / class_count
    check_label_alignment(data, data.classes, Predictor(torch.arange(class_count)))
    with pytest.raises(feint.InputError, match="classes="):
        check_label_alignment(data, data.classes, Predictor(torch.tensor(class_of_label)))
