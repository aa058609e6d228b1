"""No training entry point returns a harmed model or freezes the data's augmentation."""

from functools import partial

import pytest
import torch
from linear_problem import EPS, build_problem
from torch.utils.data import DataLoader, Dataset

import feint

PROBLEM = build_problem(image_count=120)
DATA = PROBLEM.images, PROBLEM.labels
TRAINERS = {
    "train": feint.train,
    **{
        against: partial(feint.harden, eps=EPS / 4, against=against)
        for against in ("universal", "per-image", "certified")
    },
}
every_trainer = pytest.mark.parametrize("trainer", TRAINERS)


def compute_accuracy(model):
    return float((model(PROBLEM.images).argmax(1) == PROBLEM.labels).float().mean())


@every_trainer
def test_model_destroyed_by_lr_is_not_returned(trainer):
    model = PROBLEM.build_classifier()
    try:
        trained = TRAINERS[trainer](model, DATA, steps=1, lr=100.0, batch_size=2)
    except feint.InputError as error:
        assert "lr" in str(error)
    else:
        assert compute_accuracy(trained) > 0.9


@every_trainer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_model_keeps_its_accuracy_or_is_refused(trainer, dtype):
    model = PROBLEM.build_classifier().to(dtype)
    try:
        trained = TRAINERS[trainer](model, DATA, steps=4, lr=1e-3)
    except feint.InputError as error:
        assert "float" in str(error)
    else:
        assert trained.net[1].weight.dtype == dtype
        assert compute_accuracy(trained) > 0.9


class AugmentedDataset(Dataset):
    """Every read sets one pixel to a new random value."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        image = PROBLEM.images[5 * index].clone()
        image[0, 0, 0] = torch.rand(())
        return image, PROBLEM.labels[5 * index]


@every_trainer
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, partial(DataLoader, batch_size=5, shuffle=True)])
def test_every_epoch_trains_on_new_augmentations(trainer, wrap):
    model, pixel_values = PROBLEM.build_classifier(), set()

    def record_training_pixels(module, inputs):
        if module.training:
            with torch._C.DisableTorchFunction():  # the bound tracer refuses reads of pixel values
                pixel_values.update(inputs[0][:, 0, 0, 0].mul(1e4).round().tolist())

    model.net.register_forward_pre_hook(record_training_pixels)
    options = {} if trainer == "train" else {"eps": 1e-7}  # too small to change a recorded value
    TRAINERS[trainer](model, wrap(AugmentedDataset()), epochs=4, batch_size=8, lr=1e-4, **options)
    assert len(pixel_values) > 2.5 * len(AugmentedDataset())
