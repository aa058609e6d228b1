"""A model is profiled once, and again after any change that matters."""

import gc
import weakref

import pytest
import torch
from torch import nn

import feint
from feint.execution.profile import ProfileDepth
from feint.execution.profile_cache import get_profile

SETTINGS = {"softmax": False, "noise": False}
IMAGE = torch.rand(1, 3, 128, 128, generator=torch.Generator().manual_seed(0))


class CountingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 4))
        self.batch_sizes, self.uses_batch_mean = [], False

    def forward(self, images):
        self.batch_sizes.append(len(images))
        logits = self.net(images - images.mean(0) if self.uses_batch_mean else images)
        logits = logits + torch.randn(4) if SETTINGS["noise"] else logits
        return logits.softmax(1) if SETTINGS["softmax"] else logits


def test_one_image_is_classified_in_one_pass():
    model = CountingModel()
    results = [feint.classify(model, IMAGE, top=4) for _ in range(2)]
    assert model.batch_sizes == [1, 1]
    for result in results:
        torch.testing.assert_close(result.top.probabilities, model(IMAGE).softmax(1).sort(descending=True)[0])


def test_a_reused_profile_saves_passes_and_changes_no_result():
    model, images, counts = CountingModel(), [], []
    for _ in range(2):
        model.batch_sizes.clear()
        images.append(feint.attack(model, IMAGE, eps=0.1, steps=3).images)
        counts.append(sum(model.batch_sizes))
    assert counts[1] == counts[0] - 2
    assert torch.equal(*images)


def test_changed_weights_and_outputs_are_noticed(monkeypatch):
    model = CountingModel()
    feint.classify(model, IMAGE)
    model.net[2].bias.data += torch.arange(4.0)
    expected = model(IMAGE).softmax(1).max()
    torch.testing.assert_close(feint.classify(model, IMAGE).top.probabilities[0, 0], expected)
    monkeypatch.setitem(SETTINGS, "softmax", True)
    torch.testing.assert_close(feint.classify(model, IMAGE).top.probabilities[0, 0], expected)


def test_new_randomness_is_noticed(monkeypatch):
    model = CountingModel()
    assert not feint.classify(model, IMAGE).notes
    monkeypatch.setitem(SETTINGS, "noise", True)
    assert "random" in feint.classify(model, IMAGE).notes[0]


def test_a_changed_attribute_is_noticed():
    model = CountingModel()
    feint.attack(model, IMAGE, eps=0.1, steps=1)
    model.uses_batch_mean = True
    with pytest.raises(feint.InputError, match="other images in its batch"):
        feint.attack(model, IMAGE, eps=0.1, steps=1)


def test_the_cache_does_not_keep_a_model_alive():
    model = CountingModel()
    feint.classify(model, IMAGE)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_reused_profile_has_bitwise_equal_logits():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = feint.Classifier(nn.Sequential(*layers, nn.Linear(16, 10))).eval()
    first, second = (get_profile(model, model, IMAGE, ProfileDepth.STANDARD) for _ in range(2))
    assert torch.equal(first.raw_probe_logits, second.raw_probe_logits)
