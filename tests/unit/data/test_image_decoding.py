import struct
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, PngImagePlugin
from torch import nn

import feint
from feint.data import caching
from feint.data.images import open_image

LEVELS = np.arange(64, dtype=np.uint16).reshape(8, 8) * 63 + 1  # 12-bit data
EXPECTED = torch.from_numpy(LEVELS / 65535).float()


def create_model(channel_count=1, size=(8, 8), **options):
    network = nn.Sequential(nn.Flatten(), nn.Linear(channel_count * size[0] * size[1], 2))
    return feint.Classifier(
        network, preprocessing=feint.Preprocessing(size, channels=channel_count, **options)
    )


def write_16_bit_png(path, samples, **extra_chunks):
    height, width, channel_count = samples.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    chunks = {
        "IHDR": struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0),
        **extra_chunks,
        "IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)),
        "IEND": b"",
    }
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for name, data in chunks.items():
            PngImagePlugin.putchunk(file, name.encode(), data)


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("name", ["scan.png", "scan.tif", "scan.pgm", "scan.jp2"])
def test_16_bit_grayscale_keeps_all_levels(name, tmp_path):
    Image.fromarray(LEVELS).convert("I" if name == "scan.pgm" else "I;16").save(tmp_path / name)
    model = create_model()
    assert torch.equal(feint.load_images(tmp_path, model)[0, 0], EXPECTED)
    assert torch.equal(feint.load_data(tmp_path, model).images[0, 0], EXPECTED)
    assert torch.equal(feint.load_images(Image.open(tmp_path / name), create_model(3))[0, 2], EXPECTED)


def test_declared_range_of_pgm_and_tiff_is_used(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 8 8 4095\n" + LEVELS.astype(">u2").tobytes())
    Image.fromarray(LEVELS).save(tmp_path / "b.tif", tiffinfo={262: 0})  # WhiteIsZero
    twelve_bit, inverted = feint.load_images(tmp_path, create_model())[:, 0]
    torch.testing.assert_close(twelve_bit, EXPECTED * 65535 / 4095, atol=1e-5, rtol=0)
    torch.testing.assert_close(inverted, 1 - EXPECTED)


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_16_bit_png_keeps_color_alpha_and_orientation(channel_count, tmp_path):
    samples = np.random.default_rng(0).integers(0, 65536, (8, 8, channel_count))
    write_16_bit_png(tmp_path / "a.png", samples, eXIf=create_exif(6).tobytes()[6:])
    expected = torch.from_numpy(np.rot90(samples, -1) / 65535).permute(2, 0, 1).float()
    if channel_count in (2, 4):
        expected = expected[:-1] * expected[-1] + 1 - expected[-1]
    unloaded_image = Image.open(tmp_path / "a.png")
    for source in (tmp_path, unloaded_image, unloaded_image):
        actual = feint.load_images(source, create_model(3))[0]
        torch.testing.assert_close(actual, expected.expand(3, -1, -1), atol=1e-6, rtol=0)


def test_resize_and_crop_keep_bit_depth():
    actual = feint.load_images(Image.fromarray(LEVELS), create_model(size=(4, 4), resize=(6, 6)))
    expected = F.interpolate(EXPECTED[None, None], (6, 6), mode="bilinear", antialias=True)[..., 1:5, 1:5]
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("cache_bytes", [0, 400, 10_000])
def test_mixed_bit_depths_survive_caching_and_streaming(cache_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "CACHE_BYTES", cache_bytes)
    monkeypatch.setattr("feint.data.images.BLOCK_SIZE", 2)
    images = [Image.new("L", (8, 8), 51)] * 2 + [Image.fromarray(LEVELS)] + [Image.new("L", (8, 8), 51)] * 2
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    expected = torch.full((5, 1, 8, 8), 0.2)
    expected[2] = EXPECTED
    data = feint.load_data(tmp_path, create_model())
    assert torch.equal(data.images, expected)
    assert torch.equal(data.pixels[:1], expected[:1])
    assert torch.equal(data.compute_fingerprints(), feint.Data(expected, None).compute_fingerprints())


def test_jobs_distinguish_images_within_one_8_bit_level(tmp_path):
    model = create_model()
    model.net[1].weight.data = torch.tensor([[-1.0], [1.0]]).repeat(1, 64) * 100
    model.net[1].bias.data = torch.tensor([1.0, -1.0]) * 6400 * 1030 / 65535
    images = [Image.fromarray(np.full((8, 8), level, np.uint16)) for level in (1000, 1060)]
    for label, image in enumerate(images):
        (tmp_path / str(label)).mkdir()
        image.save(tmp_path / f"{label}/scan.png")
    data = feint.load_data(tmp_path, model)
    dataset = torch.utils.data.Subset(list(zip(images, (0, 1), strict=True)), [0, 1])
    assert feint.classify(model, tmp_path).top.indices[:, 0].tolist() == [0, 1]
    assert feint.classify(model, dataset).top.indices[:, 0].tolist() == [0, 1]
    assert feint.certify(model, data, eps=20 / 65535).certified_accuracy.hits == 2
    assert feint.audit(model, data, eps=40 / 65535, progress=False).robust_accuracy.hits == 0


@pytest.mark.parametrize("job", ["attack", "query", "apply"])
def test_jobs_that_write_files_refuse_to_quantize(job, tmp_path):
    Image.fromarray(LEVELS).save(tmp_path / "scan.png")
    model = create_model()
    with pytest.raises(feint.InputError, match=r"scan\.png has more than 8 bits.*quantize=False"):
        if job == "apply":
            feint.apply(feint.universal(model, torch.rand(4, 1, 8, 8), eps=0.1, steps=1), model, tmp_path)
        else:
            getattr(feint, job)(model, tmp_path, eps=0.1)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_unknown_range_is_refused(dtype, tmp_path):
    Image.fromarray(LEVELS.astype(dtype)).save(tmp_path / "a.tif")
    with pytest.raises(feint.InputError, match=r"a\.tif.*range is unknown"):
        feint.load_images(tmp_path, create_model())


def test_16_bit_color_that_pillow_reduces_is_refused(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 8 8 65535\n" + bytes(8 * 8 * 6))
    Image.new("RGB", (16, 8)).save(tmp_path / "a.tif")
    encoded = (tmp_path / "a.tif").read_bytes()
    (tmp_path / "a.tif").write_bytes(
        encoded.replace(struct.pack("<3H", 8, 8, 8), struct.pack("<3H", 16, 16, 16))
    )
    for name in ("a.ppm", "a.tif"):
        with pytest.raises(feint.InputError, match="would reduce to 8 bits"):
            feint.load_images(tmp_path / name, create_model(3))


@pytest.mark.parametrize("suffix", [".gif", ".tif", ".png", ".webp"])
def test_multiple_frames_are_refused(suffix, tmp_path):
    first, second = (Image.new("RGB", (8, 8), color) for color in ("white", "black"))
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=[second])
    with pytest.raises(feint.InputError, match="several frames"):
        feint.load_images(tmp_path, create_model())


def test_embedded_previews_are_not_frames(tmp_path):
    image, preview = Image.new("RGB", (8, 8), "white"), Image.new("RGB", (4, 4))
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview.copy()])
    image.save(tmp_path / "b.tif", save_all=True, append_images=[preview], tiffinfo={254: 1})
    assert torch.equal(feint.load_images(tmp_path, create_model()), torch.ones(2, 1, 8, 8))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation, suffix, tmp_path):
    image = Image.fromarray((LEVELS // 16).astype(np.uint8))
    image.save(path := tmp_path / f"a{suffix}", exif=create_exif(orientation))
    assert open_image(path).tobytes() == ImageOps.exif_transpose(Image.open(path)).tobytes()


def create_metadata_options(case):
    # Orientation 6, and XResolution as ASCII where a rational is expected.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "x" * 2_000_000, zip=True)
    return {
        "tag_type.jpg": {"exif": b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)},
        "invalid_exif.png": {"exif": b"Exif\0\0not a TIFF header"},
        "truncated_exif.webp": {"exif": b"II*\0\x08"},
        "profile.jpg": {"icc_profile": bytes(1_200_000)},
        "profile.png": {"icc_profile": bytes(1_200_000)},
        "text.png": {"pnginfo": text},
    }[case]


@pytest.mark.parametrize(
    "name",
    ["tag_type.jpg", "invalid_exif.png", "truncated_exif.webp", "profile.jpg", "profile.png", "text.png"],
)
def test_metadata_does_not_fail_attack_or_save(name, tmp_path, monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda result: "")
    Image.new("RGB", (16, 12), "gray").save(tmp_path / name, **create_metadata_options(name))
    chunk_limit = PngImagePlugin.MAX_TEXT_CHUNK
    result = feint.attack(create_model(3), tmp_path / name, eps=0.1, steps=1, out=tmp_path / "out")
    assert Image.open(tmp_path / "out" / result.files[0]).size == ((12, 16) if "tag" in name else (16, 12))
    assert chunk_limit == PngImagePlugin.MAX_TEXT_CHUNK
