"""A Dataset or DataLoader gives each image once, and can be read again."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

import feint
from feint.data.dataset import as_data

IMAGES = torch.arange(10, dtype=torch.uint8).view(10, 1, 1, 1).expand(10, 1, 2, 2)
LABELS = torch.arange(10) % 3
DATASET = TensorDataset(IMAGES, LABELS)
MODEL = feint.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), classes=["a", "b", "c"])


class ItemDataset(torch_data.Dataset):
    def __init__(self, get_item):
        self.get_item = get_item

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return self.get_item(index)


class StreamDataset(torch_data.IterableDataset):
    def __init__(self, get_items):
        self.get_items = get_items

    def __iter__(self):
        return iter(self.get_items())


def get_augmented_item(index):
    image = IMAGES[index].clone()
    image[0, 1, 1] = torch.randint(256, ())
    return image, LABELS[index]


def get_ids(data):
    return data.pixels[:, 0, 0, 0].long()


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 4, "drop_last": True, "shuffle": True},
        {"sampler": torch_data.RandomSampler(DATASET, replacement=True)},
        {"sampler": torch_data.WeightedRandomSampler([9.0] + [1.0] * 9, 10)},
        {"sampler": torch_data.DistributedSampler(DATASET, num_replicas=3, rank=0)},
        {"batch_sampler": torch_data.BatchSampler(range(10), 4, drop_last=True)},
        {"batch_sampler": [[9, 8, 7], [0, 1, 2, 3, 4, 5, 6]]},
    ],
)
def test_loader_gives_each_image_once(options):
    data = as_data(DataLoader(DATASET, **options), MODEL)
    assert sorted(get_ids(data).tolist()) == list(range(10))
    assert torch.equal(data.labels, LABELS[get_ids(data)])


def test_iterable_loader_keeps_its_last_batch():
    loader = DataLoader(StreamDataset(lambda: zip(IMAGES, LABELS, strict=True)), 4, drop_last=True)
    assert len(as_data(loader, MODEL)) == 10


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_subset_sampler_still_selects_its_subset(generator):
    loader = DataLoader(DATASET, sampler=torch_data.SubsetRandomSampler([1, 5, 7], generator))
    assert sorted(get_ids(as_data(loader, MODEL)).tolist()) == [1, 5, 7]


def test_custom_sampler_that_repeats_images_is_refused():
    with pytest.raises(feint.InputError, match=r"loader\.dataset"):
        as_data(DataLoader(DATASET, sampler=[0, 1, 1]), MODEL)


def test_shuffled_loader_keeps_the_order_that_checkpoint_names_depend_on():
    loader = DataLoader(DATASET, batch_size=10, shuffle=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = next(iter(loader))[0]
    assert torch.equal(as_data(loader, MODEL).pixels, expected)


def test_generator_of_a_loader_is_untouched():
    generator = torch.Generator()
    state = generator.get_state()
    as_data(DataLoader(DATASET, shuffle=True, generator=generator), MODEL)
    assert torch.equal(generator.get_state(), state)


@pytest.mark.parametrize(("image_key", "label_key"), [("image", "label"), ("pixel_values", "labels")])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: DataLoader(dataset, 4)])
def test_items_may_be_dicts(image_key, label_key, wrap):
    dataset = ItemDataset(lambda index: {"id": "x", label_key: LABELS[index], image_key: IMAGES[index]})
    dataset.features = {label_key: SimpleNamespace(names=["c", "b", "a"])}
    data = as_data(wrap(dataset), MODEL)
    assert torch.equal(data.pixels, IMAGES)
    assert torch.equal(data.labels, 2 - LABELS)


@pytest.mark.parametrize(
    ("get_item", "message"),
    [
        (lambda index: {"photo": IMAGES[index]}, "keys photo"),
        (lambda index: {"image": IMAGES[index], "fine_label": 0}, "fine_label"),
        (lambda index: (IMAGES[index], [1, 0, 1]), "multi-label"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: DataLoader(dataset, 4)])
def test_unsupported_items_are_refused(get_item, message, wrap):
    with pytest.raises(feint.InputError, match=message):
        as_data(wrap(ItemDataset(get_item)), MODEL)


def test_reload_augments_the_same_rows_again():
    loader = DataLoader(ItemDataset(get_augmented_item), 4, shuffle=True)
    data = as_data(as_data(loader, MODEL).split()[0], MODEL)
    reloaded = data.reload(1)
    assert torch.equal(get_ids(reloaded), get_ids(data))
    assert torch.equal(reloaded.labels, data.labels)
    assert not torch.equal(reloaded.pixels, data.pixels)
    assert torch.equal(reloaded.pixels, data.reload(1).pixels)


def test_static_data_has_no_reload():
    assert as_data((IMAGES, LABELS), MODEL)[:3].reload is None


@pytest.mark.parametrize("is_one_shot", [True, False])
def test_reload_keeps_the_rows_of_a_stream_that_shuffles_or_ends(is_one_shot):
    def get_items():
        return (DATASET[index] for index in torch.randperm(10))

    items = get_items()
    data = as_data(StreamDataset((lambda: items) if is_one_shot else get_items), MODEL)
    assert torch.equal(data.reload(1).pixels, data.pixels)


def test_reload_refuses_a_stream_that_shuffles_and_augments():
    data = as_data(StreamDataset(lambda: map(get_augmented_item, torch.randperm(10))), MODEL)
    with pytest.raises(feint.InputError, match="map-style"):
        data.reload(1)
