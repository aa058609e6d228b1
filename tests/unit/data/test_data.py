import gzip
import shutil
import urllib.error

import pytest
import torch
import torchvision

import feint
from feint.data.sources import SAMPLES

IMAGES, LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


@pytest.fixture
def idx_directory(tmp_path):
    for name in (IMAGES, LABELS):
        (tmp_path / name).write_bytes(gzip.decompress((SAMPLES / f"{name}.gz").read_bytes()))
    return tmp_path


def test_idx_files_are_read_as_torchvision_reads_them(idx_directory, test_digits):
    assert torch.equal(
        test_digits.pixels[:, 0], torchvision.datasets.mnist.read_image_file(idx_directory / IMAGES)
    )
    assert torch.equal(test_digits.labels, torchvision.datasets.mnist.read_label_file(idx_directory / LABELS))


@pytest.mark.parametrize("name", [IMAGES, f"{IMAGES}.gz", "t10k-images.idx3-ubyte"])
def test_uncompressed_files_load_under_conventional_names(name, idx_directory, test_digits):
    shutil.move(idx_directory / IMAGES, idx_directory / name)
    shutil.move(
        idx_directory / LABELS, idx_directory / name.replace("images", "labels").replace("idx3", "idx1")
    )
    assert torch.equal(feint.load_data(idx_directory).pixels, test_digits.pixels)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-1], "does not hold"),
        (lambda data: gzip.compress(data)[:-20], "damaged"),
        (lambda data: b"<html>" + data, "not an IDX file"),
        (lambda data: data[:4] + b"\x7f" + data[5:], "the limit is"),
    ],
)
def test_damaged_files_are_refused(corrupt, message, idx_directory):
    (idx_directory / IMAGES).write_bytes(corrupt((idx_directory / IMAGES).read_bytes()))
    with pytest.raises(feint.InputError, match=message):
        feint.load_data(idx_directory)


def test_failed_download_suggests_the_builtin_dataset(monkeypatch, tmp_path):
    def raise_url_error(*_, **__):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("urllib.request.urlopen", raise_url_error)
    with pytest.raises(feint.InputError, match=r"Cannot download cifar10.*mnist-sample"):
        feint.load_data("cifar10")


def test_split_parts_are_disjoint(digits):
    remaining, held_out = digits.split()
    assert (len(remaining), len(held_out)) == (8000, 2000)
    assert len(held_out.exclude_fingerprints(remaining.compute_fingerprints())) == 2000
