"""Guarantees of the procedure that `train` and every kind of `harden` share."""

import copy
from functools import partial

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler
from torchvision import transforms

import feint
from feint.io.checkpoints import Checkpoint
from feint.training import batches
from feint.training.config import TrainingConfig
from feint.training.fine_tuning import TrialConfig
from feint.training.methods import TrainingMethod
from feint.training.procedure import train_copy
from feint.training.record import get_training_record
from feint.training.schedule import Schedule
from feint.training.validation import split_validation

JOBS = {
    "train": feint.train,
    "universal": partial(feint.harden, eps=0.01, against="universal"),
    "per-image": partial(feint.harden, eps=0.01, against="per-image", attack_steps=1),
    "certified": partial(feint.harden, eps=0.01, against="certified"),
}
parametrize_jobs = pytest.mark.parametrize("job", JOBS)
CLASS_COUNT = 4


def create_data(count, seed=0, class_count=CLASS_COUNT):
    """Noisy 4×4 images in which the row of the label is brighter."""
    labels = torch.arange(count) % class_count
    images = 0.3 + 0.1 * torch.rand(count, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
    images[torch.arange(count), 0, labels] += 0.3
    return images, labels


def create_linear(output_count=CLASS_COUNT):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(16, output_count))


def create_accurate_model(scale=1.0):
    """A perfect classifier. The smaller `scale`, the more one step of Adam changes its first layer."""
    first, second = nn.Linear(16, CLASS_COUNT, bias=False), nn.Linear(CLASS_COUNT, CLASS_COUNT, bias=False)
    first.weight.data = scale * torch.eye(CLASS_COUNT).repeat_interleave(4, dim=1)
    second.weight.data = 3 / scale * torch.eye(CLASS_COUNT)
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(), second)


def compute_accuracy(model):
    images, labels = create_data(100, seed=1)
    return float((model(images).argmax(1) == labels).float().mean())


def get_settings(model):
    return get_training_record(feint.Classifier(model)).settings


def compute_fingerprints(images):
    return set(feint.Data(images, None).compute_fingerprints().tolist())


def record_training_batches(model):
    recorded_batches = []
    model.register_forward_pre_hook(
        lambda module, inputs: (
            recorded_batches.append(inputs[0].detach().clone()) if module.training else None
        )
    )
    return recorded_batches


class NoisyDataset(Dataset):
    """Pixel (0, 3) identifies the image, and the others are noisy."""

    def __init__(self):
        self.images, self.labels = create_data(40)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index] + 0.1 * torch.rand(1, 4, 4)
        image[0, 0, 3] = index / 100
        return image, self.labels[index]


@parametrize_jobs
@pytest.mark.parametrize("count", [20, 200])
def test_lr_that_destroys_the_model_is_refused(job, count):
    with pytest.raises(feint.InputError, match=r"lr=5 made the model worse"):
        JOBS[job](create_accurate_model(1e-3), create_data(count), lr=5, steps=2)


@parametrize_jobs
def test_default_lr_keeps_the_accuracy_of_a_sensitive_model(job):
    model = create_accurate_model(1e-4)
    trained = JOBS[job](model, create_data(200), steps=4)
    assert compute_accuracy(trained) > 0.9
    assert get_settings(trained)["lr"] < 1e-3
    assert not torch.equal(trained[1].weight, model[1].weight)


def train_without_trials(model, data, method, adapts_lr=True):
    trials = TrialConfig(min_relearning_steps=1)
    config = TrainingConfig(
        method=method, schedule=Schedule(1, 64, 3e-3), adapts_lr=adapts_lr, settings={}, trials=trials
    )
    return train_copy(model, data, feint.Data(*data), config)


def test_default_lr_is_retried_lower_after_a_regression():
    trained = train_without_trials(create_accurate_model(2e-3), create_data(200), TrainingMethod())
    assert get_settings(trained)["lr"] == pytest.approx(3e-4)
    assert compute_accuracy(trained) > 0.9


@pytest.mark.parametrize(
    ("adapts_lr", "robust_count", "is_retried"),
    [(True, 0, True), (True, 2, True), (True, 4, False), (False, 0, False)],
)
def test_large_loss_below_significance_is_retried_but_not_refused(adapts_lr, robust_count, is_retried):
    class LowerLastClass(TrainingMethod):
        def compute_loss(self, model, batch, step):
            return model.classifier.net[1].bias[-1], super().compute_loss(model, batch, step)[1]

        def compute_robust_mask(self, model, batch):
            return (torch.arange(15) < robust_count) & (model.classifier.net[1].bias[-1] < 0)

    # One step at lr=3e-3 misclassifies the last class: 3 of 15 images, 1.7 standard errors.
    images, labels = create_data(15)
    model = create_linear()
    model[1].weight.data = 2e-3 * torch.eye(CLASS_COUNT).repeat_interleave(4, dim=1)
    model[1].bias.data.zero_()
    trained = train_without_trials(model, (images, labels), LowerLastClass(), adapts_lr)
    assert get_settings(trained)["lr"] == pytest.approx(3e-4 if is_retried else 3e-3)
    assert (trained(images).argmax(1) == labels).sum() == (15 if is_retried else 12)


def test_default_lr_is_kept_for_an_untrained_model():
    assert get_settings(feint.train(create_linear(), create_data(200), steps=2))["lr"] == 3e-3


def test_constant_model_is_not_counted_as_a_gain_in_robustness():
    # No classifier separates the classes within this eps, so only a constant one has any robust accuracy.
    with pytest.raises(feint.InputError, match="robust accuracy did not rise"):
        feint.harden(create_accurate_model(), create_data(200), eps=0.5, against="per-image", lr=1, steps=20)


def test_batch_norm_is_frozen_if_batch_statistics_cost_accuracy():
    images, labels = create_data(200)
    # Two classes never occur, so batch statistics amplify the noise in their logits.
    model = nn.Sequential(*create_accurate_model(), nn.BatchNorm1d(CLASS_COUNT))
    trained = feint.train(model, (images[labels < 2], labels[labels < 2]), steps=10)
    assert torch.equal(trained[-1].running_mean, model[-1].running_mean)
    assert compute_accuracy(trained) > 0.9


@parametrize_jobs
def test_non_finite_weights_are_refused(job):
    model = nn.Sequential(*create_linear(), nn.Linear(CLASS_COUNT, CLASS_COUNT))
    with pytest.raises(feint.InputError, match=r"diverged.*lr below"):
        JOBS[job](model, create_data(8), lr=1e30, steps=5)


def test_weights_that_overflow_float16_are_refused():
    with pytest.raises(feint.InputError, match=r"diverged.*lr below"):
        feint.train(create_linear().half(), create_data(8), lr=1e6, steps=1)


def test_unchanged_model_is_not_returned_as_hardened():
    with pytest.raises(feint.InputError, match="lr=1e-09 changed no weight"):
        JOBS["universal"](create_linear().bfloat16(), create_data(8), lr=1e-9, steps=2)


@pytest.mark.parametrize("job", ["train", "universal", "per-image"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_result_is_the_rounded_float32_result(job, dtype):
    model = create_linear().to(dtype)
    train_model = partial(JOBS[job], data=create_data(20), lr=0.01, steps=5)
    actual, expected = train_model(model), train_model(copy.deepcopy(model).float())
    torch.testing.assert_close(actual[1].weight, expected[1].weight.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("output_count", "activation"), [(2, nn.Softmax(1)), (2, nn.LogSoftmax(1)), (1, nn.Sigmoid())]
)
@pytest.mark.parametrize("job", ["train", "per-image"])
def test_output_activation_does_not_change_the_trained_weights(job, output_count, activation):
    model = create_linear(output_count)
    train_model = partial(JOBS[job], data=create_data(20, class_count=2), lr=0.1, steps=4)
    expected = train_model(feint.Classifier(model, output="logits")).net
    actual = train_model(nn.Sequential(*model, activation))
    torch.testing.assert_close(actual[1].weight, expected[1].weight, rtol=0, atol=1e-3)


@parametrize_jobs
@pytest.mark.parametrize(("count", "batch_size"), [(8, 1), (1, 8)])
def test_batch_norm_with_one_image_per_batch_is_refused(job, count, batch_size):
    model = nn.Sequential(*create_linear(), nn.BatchNorm1d(CLASS_COUNT))
    with pytest.raises(feint.InputError, match="batch_size"):
        JOBS[job](model, create_data(count), batch_size=batch_size, steps=2)


class PreprocessedModel(nn.Module):
    def __init__(self, preprocess):
        super().__init__()
        self.preprocess, self.head = preprocess, create_linear()

    def forward(self, images):
        return self.head(self.preprocess(images))


@pytest.mark.parametrize("job", ["universal", "per-image"])
def test_hardening_recovers_detached_input_gradients(job):
    actual, expected = (
        JOBS[job](PreprocessedModel(preprocess), create_data(20), eps=0.1, lr=0.1, steps=4).head[1].weight
        for preprocess in (lambda images: images.detach(), lambda images: images)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.01)


def test_only_hardening_requires_input_gradients():
    model = PreprocessedModel(lambda images: (255 * images).byte() / 255)
    assert compute_accuracy(feint.train(model, create_data(20), lr=0.1, steps=20)) > 0.9
    with pytest.raises(feint.InputError, match="no gradients"):
        JOBS["per-image"](model, create_data(20), steps=1)


@parametrize_jobs
def test_pruned_model_stays_pruned(job):
    model = create_linear()
    prune.l1_unstructured(model[1], "weight", 0.5)
    trained = JOBS[job](model, create_data(8), steps=2)
    trained(create_data(1)[0])  # the pruning hook recomputes `weight`
    assert torch.equal(trained[1].weight == 0, model[1].weight == 0)
    assert not torch.equal(trained[1].weight, model[1].weight)


def test_validation_keeps_a_training_image_of_every_class():
    images, _ = create_data(100)
    labels = torch.arange(100).clamp(max=90)
    training_indices, validation_indices = split_validation(feint.Data(images, labels), TrainingMethod(), 0)
    assert len(labels[training_indices].unique()) == 91
    assert sorted([*training_indices.tolist(), *validation_indices.tolist()]) == list(range(100))


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, partial(DataLoader, batch_size=7, shuffle=True)])
def test_augmentation_differs_in_every_epoch_and_excludes_validation_images(wrap):
    model = create_linear()
    recorded_batches = record_training_batches(model)
    trained = feint.train(model, wrap(NoisyDataset()), lr=0.01, steps=3)  # one step per epoch
    images = torch.cat(recorded_batches)
    assert len(compute_fingerprints(images)) == 3 * 32
    assert len(images[:, 0, 0, 3].unique()) == 32
    assert compute_fingerprints(images) <= set(feint.Classifier(trained).training_fingerprints.tolist())


def test_static_dataset_is_not_read_in_every_epoch():
    read_indices = []

    class CountingDataset(TensorDataset):
        def __getitem__(self, index):
            read_indices.append(index)
            return super().__getitem__(index)

    feint.train(create_linear(), CountingDataset(*create_data(8)), epochs=40)
    assert read_indices.count(0) < 10


def test_weighted_sampler_sets_the_frequency_of_each_image():
    images, labels = create_data(20)
    model, sampler = create_linear(), WeightedRandomSampler(torch.tensor([0.0, 8, 1, 1])[labels], 20)
    recorded_batches = record_training_batches(model)
    feint.train(model, DataLoader(TensorDataset(images, labels), sampler=sampler), steps=30)
    counts = torch.cat(recorded_batches).sum(3).argmax(2).flatten().bincount()
    assert (counts / counts.sum()).tolist() == pytest.approx([0, 0.8, 0.1, 0.1], abs=0.06)


@parametrize_jobs
def test_resumed_run_with_augmentation_equals_an_uninterrupted_one(job, tmp_path, monkeypatch):
    train_model = partial(JOBS[job], create_accurate_model(1e-2), NoisyDataset(), steps=12, batch_size=8)
    expected, load_batch = train_model(), batches.BatchLoader.load_batch

    def load_batch_or_interrupt(self, step, generator):
        if step == 10:  # past the steps of an lr trial
            raise KeyboardInterrupt
        return load_batch(self, step, generator)

    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    with monkeypatch.context() as patch:
        patch.setattr(batches.BatchLoader, "load_batch", load_batch_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_model(checkpoints=tmp_path)
    actual = train_model(checkpoints=tmp_path)
    assert torch.equal(actual[1].weight, expected[1].weight)
    assert torch.equal(*(feint.Classifier(model).training_fingerprints for model in (actual, expected)))


def test_checkpoint_of_another_process_count_is_refused(tmp_path):
    train_model = partial(feint.train, create_linear(), create_data(8), steps=2, checkpoints=tmp_path)
    train_model()
    (file,) = tmp_path.iterdir()
    state = {name: tensor.clone() for name, tensor in load_file(file).items()}
    state["attempt/process_count"].fill_(2)
    save_file(state, file)
    with pytest.raises(feint.InputError, match="process count of 2, but this run has 1"):
        train_model()


@parametrize_jobs
def test_training_fingerprints_accumulate_on_a_bare_module(job):
    first, second = create_data(40), create_data(40, seed=1)
    model = create_linear()
    trained = JOBS[job](feint.train(model, first, steps=1), second, steps=1)
    expected = compute_fingerprints(torch.cat([first[0], second[0]]))
    assert set(feint.Classifier(trained).training_fingerprints.tolist()) == expected
    assert len(feint.Classifier(model).training_fingerprints) == 0


def test_training_fingerprints_include_images_before_the_transform():
    images, labels = create_data(12)
    pixels = (255 * images).round().byte()

    class PhotoDataset(TensorDataset):
        def __getitem__(self, index):
            return self.transform(Image.fromarray(pixels[index, 0].numpy())), labels[index]

    dataset = PhotoDataset(pixels)
    dataset.transform = transforms.Compose([transforms.RandomInvert(1), transforms.ToTensor()])
    trained = feint.train(create_linear(), DataLoader(Subset(dataset, range(8)), batch_size=4), steps=1)
    fingerprints = set(feint.Classifier(trained).training_fingerprints.tolist())
    assert fingerprints & compute_fingerprints(pixels) == compute_fingerprints(pixels[:8])


@parametrize_jobs
def test_training_keeps_the_dataset_digest_and_adopts_class_names(job):
    model = feint.Classifier(create_linear())
    model.trained_on = "digest"
    trained = JOBS[job](model, feint.Data(*create_data(8), ["n", "e", "s", "w"]), steps=1)
    assert trained.trained_on == "digest"
    assert trained.classes == ["n", "e", "s", "w"]


def test_hardening_refuses_permuted_labels_only_for_a_trained_model():
    images, labels = create_data(200)
    data, model = (images, (labels + 1) % CLASS_COUNT), create_accurate_model()
    with pytest.raises(feint.InputError, match="labels do not match"):
        JOBS["universal"](model, data, steps=1)
    model[-1].weight.data /= 100  # as unconfident as a random initialization
    assert isinstance(JOBS["universal"](model, data, steps=1), nn.Sequential)


@pytest.mark.parametrize(("job", "is_scaled"), [("train", False), ("per-image", True)])
def test_overconfident_head_is_scaled_before_an_attack_without_changing_a_prediction(job, is_scaled):
    model, (images, labels) = create_accurate_model(), create_data(40)
    model[-1].weight.data *= 100
    logits = JOBS[job](model, (images, labels), steps=1, lr=1e-6)(images).detach()
    assert torch.equal(logits.argmax(1), labels)
    assert -logits.topk(2).values.diff().median() == pytest.approx(2 if is_scaled else 360, rel=0.1)


def test_new_head_with_a_wide_initialization_is_learned_at_a_small_lr():
    model = create_accurate_model()
    model[-1].weight.data = 30 * model[-1].weight.data.roll(1, 0)
    model[1].requires_grad_(False)
    assert compute_accuracy(feint.train(model, create_data(40), steps=60, lr=0.05)) > 0.9
