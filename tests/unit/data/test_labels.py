"""Every source's labels map to the model's classes, or are refused."""

import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data.imagenet_info import ImageNetInfo
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import datasets, models, transforms

import feint
from feint.data.dataset import as_data, build_data

CIFAR = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
SORTED_NUMBERS = sorted(map(str, range(12)))


def create_model(classes=None, output_count=None):
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, output_count or len(classes)))
    return feint.Classifier(net, classes=classes)


def resolve(labels, model, classes=None, label_type=None):
    return build_data(torch.zeros(len(labels), 1, 2, 2), labels, model, classes, label_type)


def write_image_folder(directory, levels, **options):
    """One image per class, whose gray level is the index that the model expects."""
    for name, level in levels.items():
        (directory / name).mkdir(parents=True)
        Image.new("L", (2, 2), level).save(directory / name / "0.png")
    transform = transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    return datasets.ImageFolder(directory, transform, **options)


def get_levels(data):
    return data.pixels[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("classes", "labels", "expected"),
    [
        (["1", "2", "3"], ["0", "1", "2"], [0, 1, 2]),
        (["1", "2", "3"], ["3.0", "1.0"], [2, 0]),
        (["007", "042"], ["42", "7"], [1, 0]),
        (["cat", "dog"], ["1.0", "00"], [1, 0]),
        (["1", "2", "3"], [1, 2], [1, 2]),
        (SORTED_NUMBERS, ["10", "2"], [2, 4]),
        (["a", "A", "1"], ["A", "1", "a"], [1, 2, 0]),
        (["thé", "café"], [unicodedata.normalize("NFD", "Café")], [1]),
        (["cat", "dog"], np.array(["dog", "cat"]), [1, 0]),
        (["cat", "dog"], np.array([b"dog", b"cat"]), [1, 0]),
        (["LABEL_0", "LABEL_1"], ["LABEL_1"], [1]),
        (["daisy", "domestic cat"], ["n02121808"], [1]),
    ],
)
def test_labels_are_all_names_or_all_indices(classes, labels, expected):
    assert resolve(labels, create_model(classes)).labels.tolist() == expected


@pytest.mark.parametrize(
    ("classes", "labels", "message"),
    [
        (["1", "2", "3"], ["1", "2"], "ambiguous.*label_type"),
        (["cat", "dog"], ["cat", "1"], "all names or all indices"),
        (["cat", "dog"], ["cat", 1], "all names or all indices"),
        (["cab, taxi", "dog"], ["cab", "taxi"], "both map to class 0"),
        (["cat", "dog"], ["1", "01"], "both map to class 1"),
        (["cat", "dog"], ["cat", " "], "Image 1 has no label"),
        (["cat", "dog"], [[1, 0], [1, 1]], "Image 1 .* multi-label"),
        (["cat", "dog"], ["n02930766"], "no class for n02930766"),
    ],
)
def test_ambiguous_labels_are_refused(classes, labels, message):
    with pytest.raises(feint.InputError, match=message):
        resolve(labels, create_model(classes))


@pytest.mark.parametrize(("label_type", "expected"), [("name", [0, 1]), ("index", [1, 2])])
def test_label_type_settles_numeric_labels(label_type, expected):
    assert (
        resolve(["1", "2"], create_model(["1", "2", "3"]), label_type=label_type).labels.tolist() == expected
    )


def test_out_of_range_labels_get_the_one_based_hint():
    with pytest.raises(feint.InputError, match="1-based"):
        resolve([1, 2, 3], None).check_labels(3)


@pytest.mark.parametrize(
    ("source_classes", "model_classes", "expected"),
    [
        (CIFAR, ["plane", "car", *CIFAR[2:]], [0, 1]),
        (CIFAR, ["automobile", "airplane", *CIFAR[2:]], [1, 0]),
        (CIFAR, ["background", *CIFAR], [1, 2]),
        (CIFAR, ["automobile", "airplane"], [1, 0]),
        (["0 - zero", "1 - one"], ["0", "1"], [0, 1]),
        (["cats", "dogs"], ["cat", "dog"], [0, 1]),
        (["male", "female"], ["female", "male"], [1, 0]),
        (["cat", "dog"], ["LABEL_0", "LABEL_1"], [0, 1]),
        (["0", "2"], ["cat", "dog", "fox"], [0, 2]),
        (["1", "2"], ["2", "1", "3"], [1, 0]),
    ],
)
def test_source_classes_map_by_name(source_classes, model_classes, expected):
    assert resolve([0, 1], create_model(model_classes), source_classes).labels.tolist() == expected


@pytest.mark.parametrize("model_classes", [["cat", "dog", "wolf"], ["dogs", "cats", "fox"], ["a", "b", "c"]])
def test_unmatched_source_classes_are_refused(model_classes):
    with pytest.raises(feint.InputError, match="do not match"):
        resolve([0, 1, 2], create_model(model_classes), ["cat", "dog", "fox"])


def test_plural_names_that_moved_are_refused():
    with pytest.raises(feint.InputError, match="do not match"):
        resolve([0, 1], create_model(["automobiles", "airplanes", *CIFAR[2:]]), CIFAR)


@pytest.mark.parametrize("subset", ["imagenet-1k", "imagenet-12k", "imagenet-22k-ms"])
@pytest.mark.parametrize("has_names", [True, False])
def test_wordnet_ids_follow_the_synset_list_of_the_head(subset, has_names):
    info = ImageNetInfo(subset)
    model = create_model(info.label_descriptions() if has_names else None, info.num_classes())
    expected = [info.num_classes() - 1, 134, 517]
    assert resolve([info.label_names()[index] for index in expected], model).labels.tolist() == expected


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: dataset,
        lambda dataset: Subset(Subset(dataset, [2, 0, 1]), [0, 1]),
        lambda dataset: DataLoader(Subset(dataset, [2, 0]), batch_size=2, shuffle=True),
        lambda dataset: DataLoader(dataset, batch_size=None),
    ],
)
@pytest.mark.parametrize("target_transform", [None, torch.tensor, lambda index: torch.eye(3)[index]])
def test_image_folder_follows_the_model_classes(wrap, target_transform, tmp_path):
    levels = {"night": 0, "day": 1, "dusk": 2}
    dataset = write_image_folder(tmp_path, levels, target_transform=target_transform)
    data = as_data(wrap(dataset), create_model(list(levels)))
    assert data.labels.tolist() == get_levels(data)


def test_labels_that_the_caller_remapped_are_not_mapped_again(tmp_path):
    dataset = write_image_folder(tmp_path, {"night": 0, "day": 1}, target_transform=lambda index: 1 - index)
    data = as_data(dataset, create_model(["night", "day"]))
    assert data.labels.tolist() == get_levels(data)


@pytest.mark.parametrize("classes", [["a", "b", "c"], None])
def test_concatenated_datasets_number_their_classes_independently(classes, tmp_path):
    first = write_image_folder(tmp_path / "first", {"a": 0, "c": 2})
    second = write_image_folder(tmp_path / "second", {"b": 1, "c": 2})
    assert as_data(ConcatDataset([first, second]), create_model(classes, 3)).labels.tolist() == [0, 2, 1, 2]


@pytest.mark.parametrize("classes", [list(map(str, range(12))), list("abcdefghijkl")])
def test_numeric_directories_give_the_same_labels_from_both_loaders(classes, tmp_path):
    dataset = write_image_folder(tmp_path, {str(index): index for index in range(12)})
    model = create_model(classes)
    for data in (as_data(dataset, model), feint.load_data(tmp_path, model)):
        assert data.labels.tolist() == get_levels(data)


def test_torchvision_and_timm_name_the_same_imagenet_classes():
    categories, info = models.ResNet18_Weights.DEFAULT.meta["categories"], ImageNetInfo()
    expected = [134, 264, 474, 517, 638, 639]  # two each of crane, cardigan and maillot
    wordnet_ids = [info.label_names()[index] for index in expected]
    assert resolve(wordnet_ids, create_model(categories)).labels.tolist() == expected
    assert resolve(expected, create_model(info.label_descriptions()), categories).labels.tolist() == expected


def test_bare_module_keeps_the_indices_of_an_image_folder(tmp_path):
    dataset = write_image_folder(tmp_path, {"night": 0, "day": 1})
    assert as_data(dataset, create_model(output_count=5).net).labels.tolist() == dataset.targets


def test_data_is_remapped_once_the_model_has_names():
    data = resolve(["dog", "fox"], create_model(output_count=3))
    assert as_data(data, create_model(["cat", "fox", "dog"])).labels.tolist() == [2, 1]


def test_sorted_names_must_cover_every_output():
    data = resolve(["dog", "fox"], create_model(output_count=3))
    with pytest.raises(feint.InputError, match="classes="):
        data.check_labels(3)
    assert data.pad_classes(3).classes == ["dog", "fox", "unused 2"]


@pytest.mark.parametrize("class_count", [3, 1000])
def test_resolving_names_does_not_call_the_model(class_count):
    model = create_model([f"class {index}" for index in range(class_count)])
    calls = []
    model.net.register_forward_hook(lambda *_: calls.append(1))
    as_data(resolve(["class 2"], model), model)
    assert not calls
