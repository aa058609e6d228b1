"""A linear classifier with images whose robustness is known in closed form, and ways to store them."""

import functools
import io
import json
from dataclasses import dataclass

import pyarrow
import torch
from entry_points import JOBS
from PIL import Image
from pyarrow import parquet
from torch import nn
from torchvision import datasets, transforms

import feint

EPS = 8 / 255
SIDE, PHOTO_SIDE = 6, 8
MEAN, STD = 0.5, 0.25
NAMES = ["night", "day", "fog", "masked"]  # not in sorted order
MIN_SLACK = 0.15  # images nearer to the robustness boundary, as a fraction of EPS, are left out
CROP = [transforms.CenterCrop(SIDE), transforms.ToTensor()]
COMPOSE = transforms.Compose([*CROP, transforms.Normalize([MEAN] * 3, [STD] * 3)])


@dataclass(frozen=True)
class LinearProblem:
    weight: torch.Tensor  # [classes, pixels], for normalized pixels
    images: torch.Tensor
    labels: torch.Tensor
    label_texts: list[str]  # rows are sorted by these, as a listing of class directories is
    is_robust: torch.Tensor

    def build_network(self):
        linear = nn.Linear(*self.weight.shape[::-1], bias=False)
        linear.weight.data = self.weight.clone()
        return nn.Sequential(nn.Flatten(), linear).eval()

    def build_classifier(self, **options):
        options = {"classes": NAMES[: len(self.weight)], "preprocessing": build_preprocessing()} | options
        return feint.Classifier(self.build_network(), mean=MEAN, std=STD, **options)

    def build_photos(self):
        """Return PIL images whose center crops are `images`."""
        padded = nn.functional.pad(self.images, [(PHOTO_SIDE - SIDE) // 2] * 4)
        return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in (padded * 255).round().byte()]


def build_preprocessing():
    return feint.Preprocessing((SIDE, SIDE), fit="none")


def build_problem(class_count=3, image_count=12, seed=0, uses_names=True):
    """Return correctly classified images, of which about half are robust at L∞ `EPS`."""
    generator = torch.Generator().manual_seed(seed)
    weight = 0.3 * torch.randn(class_count, 3 * SIDE * SIDE, generator=generator)
    weight -= weight.mean(0)
    labels = torch.arange(8 * image_count) % class_count
    strength = 2.5 * EPS * torch.rand(len(labels), 1, generator=generator)
    noise = 0.05 * torch.rand(len(labels), weight.shape[1], generator=generator) - 0.025
    pixels = ((MEAN + strength * weight[labels].sign() + noise) * 255).round() / 255
    # No pixel is within EPS of 0 or 1, so the L∞ distance to a boundary is margin / ‖weight difference‖₁.
    differences = weight[labels, None] - weight
    distances = (differences @ (pixels - MEAN)[..., None])[..., 0] / differences.abs().sum(2)
    radius = distances.nan_to_num(torch.inf).amin(1) / EPS
    is_clear = (radius > MIN_SLACK) & ((radius - 1).abs() > MIN_SLACK)
    texts = NAMES[:class_count] if uses_names else [str(index) for index in range(class_count)]
    rows = torch.cat(
        [
            (is_clear & (labels == texts.index(text))).nonzero()[: image_count // class_count, 0]
            for text in sorted(texts)
        ]
    )
    images = pixels[rows].view(-1, 3, SIDE, SIDE)
    return LinearProblem(weight, images, labels[rows], [texts[i] for i in labels[rows]], radius[rows] > 1)


PROBLEM = build_problem(image_count=6)


@functools.cache
def run_reference_job(job):
    """Return the job's result on `PROBLEM` in its plainest form: cropped tensors and the model's indices."""
    return JOBS[job](PROBLEM.build_classifier(), (PROBLEM.images, PROBLEM.labels))


def write_class_directories(problem, directory):
    """Save the photos as `<label>/<row>.png`; return their relative paths."""
    paths = [f"{text}/{row:03}.png" for row, text in enumerate(problem.label_texts)]
    for path, photo in zip(paths, problem.build_photos(), strict=True):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        photo.save(directory / path)
    return paths


def load_class_directories(problem, model, directory):
    write_class_directories(problem, directory)
    return feint.load_data(directory, model)


def load_image_folder(problem, model, directory):
    write_class_directories(problem, directory)
    return datasets.ImageFolder(directory, transforms.Compose(CROP))


def load_table(problem, model, directory):
    rows = zip(write_class_directories(problem, directory), problem.label_texts, strict=True)
    (directory / "labels.csv").write_text("file,label\n" + "".join(f"{path},{text}\n" for path, text in rows))
    return feint.load_data(directory / "labels.csv", model)


def load_parquet(problem, model, directory):
    """Its integer labels index its own class names. If those are words, their order is not the model's."""
    names, cells = sorted(set(problem.label_texts)), []
    for photo in problem.build_photos():
        photo.save(buffer := io.BytesIO(), "PNG")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    table = pyarrow.table({"image": cells, "label": [names.index(text) for text in problem.label_texts]})
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(table.replace_schema_metadata(metadata), directory / "photos.parquet")
    return feint.load_data(directory / "photos.parquet", model)


class DictDataset(torch.utils.data.Dataset):
    def __init__(self, problem):
        self.problem = problem

    def __len__(self):
        return len(self.problem.labels)

    def __getitem__(self, index):
        return {"image": self.problem.images[index], "label": int(self.problem.labels[index])}


# Each takes a problem, a model and an empty directory, and returns a job's `data` argument.
LAYOUTS = {
    "tensors": lambda problem, *_: (problem.images, problem.labels),
    "tensors with strings": lambda problem, *_: (problem.images, problem.label_texts),
    "class directories": load_class_directories,
    "table": load_table,
    "Parquet": load_parquet,
    "ImageFolder": load_image_folder,
    "dict dataset": lambda problem, *_: DictDataset(problem),
}
