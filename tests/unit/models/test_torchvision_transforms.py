import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torch import nn
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from feint import InputError
from feint.models.torchvision_transforms import convert_transform

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
TO_NORMALIZED = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
EXACT_TRANSFORMS = {
    "v1": v1.Compose([v1.Resize(20), v1.CenterCrop(16), *TO_NORMALIZED]),
    "v2": v2.Compose(
        [v2.Resize(20), v2.CenterCrop((16, 12)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    ),
    "nested": v1.Compose([v1.Compose([v1.Resize((12, 18), Image.BICUBIC)]), v1.Compose(TO_NORMALIZED)]),
    "no geometry": v1.Compose(TO_NORMALIZED),
    "resize only": v1.Compose([v1.Resize(16), *TO_NORMALIZED]),
    "crop only": v1.Compose([v1.CenterCrop(34), *TO_NORMALIZED]),
    "single transform": v1.ToTensor(),
    "two normalizations": v1.Compose([*TO_NORMALIZED, v1.Normalize([0.1], [2.0])]),
    "grayscale": v1.Compose([v1.Grayscale(), v1.Resize((8, 8)), v1.ToTensor(), v1.Normalize([0.1], [0.3])]),
    "replicated grayscale": v1.Compose([v1.Grayscale(3), v1.Resize((8, 8)), *TO_NORMALIZED]),
    "unscaled": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([120.0] * 3, [60.0] * 3)]),
    "preset": ResNet18_Weights.DEFAULT.transforms(),
    "timm": create_transform(32, interpolation="bicubic"),
    "timm non-square": create_transform((3, 24, 32)),
    "timm squash": create_transform(32, crop_mode="squash"),
    "timm border": create_transform(32, crop_mode="border"),
}


def create_image():
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (31, 46, 3), dtype=np.uint8))


def apply_conversion(transform, image):
    preprocessing, mean, std = convert_transform(transform)
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (mean or [0], std or [1]))
    return (preprocessing(image) / 255 - mean) / std


@pytest.mark.parametrize("name", EXACT_TRANSFORMS)
def test_conversion_equals_transform(name):
    transform, image = EXACT_TRANSFORMS[name], create_image()
    torch.testing.assert_close(apply_conversion(transform, image), transform(image).as_subclass(torch.Tensor))


@pytest.mark.parametrize(
    ("transform", "convert_input"),
    [
        (v1.Compose([v1.ToTensor(), v1.Resize(20), v1.CenterCrop(16)]), lambda image: image),
        (v2.Compose([v2.ToImage(), v2.Resize(20), v2.ToDtype(torch.float32, True)]), lambda image: image),
        (nn.Sequential(v1.Resize((9, 9)), v1.ConvertImageDtype(torch.float32)), v1.PILToTensor()),
        (nn.Sequential(v1.Resize((9, 9)), v1.Normalize([0.5] * 3, [1.0] * 3)), v1.ToTensor()),
    ],
)
def test_tensor_resize_differs_only_by_rounding(transform, convert_input):
    image = create_image()
    error = apply_conversion(transform, image) - transform(convert_input(image))
    assert error.abs().max() <= 1.01 / 255


@pytest.mark.parametrize("channel_count", [1, 3])
def test_network_decides_ambiguous_channel_count(channel_count):
    transform = v1.Compose([v1.ToTensor(), v1.Normalize([0.5], [0.5])])
    assert convert_transform(transform, nn.Conv2d(channel_count, 2, 1))[0].channels == channel_count


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([v1.RandomHorizontalFlip(0.001), v1.ToTensor()], "RandomHorizontalFlip, which is random"),
        ([v2.RandomApply([v2.Resize(8)]), v1.ToTensor()], "RandomApply, which is random"),
        ([v1.ColorJitter(0.1), v1.ToTensor()], "got ColorJitter"),
        ([v1.ToTensor(), v1.Lambda(lambda pixels: pixels.flip(0))], "got Lambda"),
        ([v1.Resize(8, max_size=10), v1.ToTensor()], "max_size=10"),
        ([v1.CenterCrop(8), v1.Resize(16), v1.ToTensor()], "got CenterCrop, Resize"),
        ([v1.ToTensor(), v1.Resize((8, 8), antialias=False)], "differs from its conversion"),
        ([v1.PILToTensor()], "does not scale"),
        ([v1.Normalize([120.0] * 3, [60.0] * 3)], "does not scale"),
    ],
)
def test_irreproducible_transform_is_refused(steps, message):
    with pytest.raises(InputError, match=message):
        convert_transform(v1.Compose(steps))


@pytest.mark.parametrize("value", [(224, 224), 224, "imagenet", {"size": 224}, abs, nn.ReLU()])
def test_other_values_are_refused(value):
    with pytest.raises(InputError, match=r"takes a feint\.Preprocessing"):
        convert_transform(value)
