"""Oversized input is refused. It runs as a script, under a memory limit that no such input would fit in."""

import resource
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import feint

MEMORY_LIMIT = 2 << 30


def write_png_header(path, width, height):
    Image.new("RGB", (1, 1)).save(path)
    data, header = path.read_bytes(), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    return path


def write_sparse_file(path):
    with path.open("wb") as file:
        file.truncate(2 * MEMORY_LIMIT)
    return path


def check_limits(directory):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 20_000))
    wide_model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1_000_001))
    image = torch.rand(1, 3, 512, 512)
    (directory / "x-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 10**6, 1000, 1000))
    with zipfile.ZipFile(directory / "x.npz", "w") as archive:
        archive.writestr("images.npy", "")
        archive.filelist[0].file_size = 1 << 40
    cases = [
        (
            "89 megapixels",
            lambda: feint.classify(model, write_png_header(directory / "a.png", 10_000, 10_000)),
        ),
        ("exceeds limit", lambda: feint.attack(model, write_png_header(directory / "b.png", 10**5, 10**5))),
        ("50 to 1", lambda: feint.classify(model, write_png_header(directory / "c.png", 10**6, 2))),
        ("limit is 1 GiB", lambda: feint.classify(model, write_sparse_file(directory / "d.png"))),
        ("limit is 1 GiB", lambda: feint.load_data(write_sparse_file(directory / "e.csv"))),
        ("limit is 16 GiB", lambda: feint.load_data(directory / "x-images-idx3-ubyte")),
        ("limit is 16 GiB", lambda: feint.load_data(directory / "x.npz")),
        ("limit is 16 GiB", lambda: feint.universal(model, image, eps=0.1, target="all")),
        ("1,000,000 classes", lambda: feint.audit(wide_model, image, eps=0.1)),
        ("67,108,864 values", lambda: feint.attack(model, torch.zeros(()).expand(1, 3, 30_000, 30_000))),
        ("67,108,864 values", lambda: feint.Preprocessing((30_000, 30_000))),
    ]
    for message, case in cases:
        with pytest.raises(feint.InputError, match=message):
            case()
    assert feint.evaluate(model, (image, [7])).accuracy.count == 1  # input within the limits fits


def test_oversized_input_is_refused_under_a_memory_limit(tmp_path):
    process = subprocess.run([sys.executable, __file__, tmp_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    check_limits(Path(sys.argv[1]))
