"""Streamed data and results equal those that are held in memory."""

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import feint
from feint import results
from feint.attacks.per_image import api as per_image
from feint.data import caching
from feint.evaluation.audit import job as audit_job
from feint.io import lazy_array, tensor_files
from feint.io.lazy_array import LazyArray


@pytest.fixture
def small_memory_limits(monkeypatch):
    monkeypatch.setattr(caching, "CACHE_BYTES", 1000)
    monkeypatch.setattr(results, "MAX_LOADED_BYTES", 0)
    monkeypatch.setattr(lazy_array, "BLOCK_VALUES", 2000)
    monkeypatch.setattr(per_image, "MAX_SHARD_PIXELS", 1)
    monkeypatch.setattr(audit_job, "MAX_SHARD_IMAGES", 1)
    monkeypatch.setattr("feint.execution.batching.MAX_CPU_BATCH_SIZE", 5)


@pytest.fixture
def skip_reports(monkeypatch):
    """Plots take most of a save's time."""
    monkeypatch.setattr(results.page, "render", lambda _: "")


@pytest.fixture
def digit_directory(test_digits, tmp_path):
    for index in range(12):
        (directory := tmp_path / "digits" / str(int(test_digits.labels[index]))).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(test_digits.pixels[index, 0].numpy()).save(directory / f"{index}.png")
    return tmp_path / "digits"


def test_a_large_directory_is_streamed_and_gives_the_same_results(digit_directory, tiny_net, request):
    in_memory = feint.load_data(digit_directory, tiny_net)
    request.getfixturevalue("small_memory_limits")
    streamed_data = feint.load_data(digit_directory, tiny_net)
    assert isinstance(streamed_data.pixels, LazyArray)
    assert in_memory.pixels.dtype == torch.uint8
    assert torch.equal(streamed_data.images, in_memory.images)
    assert torch.equal(streamed_data[3][0], in_memory[3][0])
    assert torch.equal(
        streamed_data[2:9][torch.tensor([4, 0])].compute_fingerprints(),
        in_memory.compute_fingerprints()[[6, 2]],
    )
    for run in (
        lambda data: feint.universal(tiny_net, data, eps=0.3, steps=3).delta,
        lambda data: feint.audit(tiny_net, data, eps=0.2).images,
        lambda data: feint.query(tiny_net, data, eps=0.3, budget=9).images,
        lambda data: next(feint.train(tiny_net, data, steps=2).parameters()),
    ):
        assert torch.equal(run(streamed_data), run(in_memory))


def test_a_damaged_or_replaced_file_is_named(digit_directory, tiny_net, small_memory_limits):
    data, last = feint.load_data(digit_directory, tiny_net), sorted(digit_directory.rglob("*.png"))[-1]
    last.write_bytes(last.read_bytes()[:60])
    with pytest.raises(feint.InputError, match=f"{last.name} has been replaced"):
        feint.evaluate(tiny_net, data)
    with pytest.raises(feint.InputError, match=f"Cannot read .*{last.name}"):
        feint.load_data(digit_directory, tiny_net)


def test_a_large_loader_keeps_every_value(test_digits, tiny_net, small_memory_limits):
    images = torch.cat([test_digits.images[:6], torch.rand(3, 1, 28, 28)])
    result = feint.audit(tiny_net, DataLoader(TensorDataset(images), batch_size=2), eps=1e-6)
    assert torch.equal(result.images[~result.broken], images[~result.broken])
    assert result.broken.sum() < 2


def test_an_attack_streams_to_its_output_directory(
    cat, photo_model, small_memory_limits, skip_reports, tmp_path
):
    photos = [cat.rotate(angle).resize((100 + angle, 80)) for angle in range(0, 70, 10)]
    in_memory, result = (feint.attack(photo_model, photos, eps=0.1, out=out) for out in (None, tmp_path))
    assert isinstance(result.pixels, LazyArray)
    assert not list(tmp_path.glob("checkpoint*"))
    for actual in (result, feint.load(tmp_path)):
        assert all(map(torch.equal, actual.images, in_memory.images))
        assert torch.equal(actual.inputs, in_memory.inputs)
    files = [tmp_path / file for file in result.files]
    assert torch.equal(feint.load_images(files, photo_model), in_memory.inputs)
    assert [Image.open(file).size for file in files] == [photo.size for photo in photos]

    result.score(photo_model).save(tmp_path)
    assert torch.equal(result.image(4), in_memory.image(4))
    assert feint.load(tmp_path).scores
    feint.attack(photo_model, photos, eps=0.05, out=tmp_path)
    with pytest.raises(feint.InputError, match="replaced"):
        result.image(4)


def test_an_audit_streams_to_its_output_directory(
    tiny_net, test_digits, small_memory_limits, skip_reports, tmp_path
):
    data = test_digits[:11]
    result = feint.audit(tiny_net, data, eps=[0.002, 0.2], out=tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "images.safetensors")["images"]
    assert torch.equal(stored, result.images)
    assert torch.equal(stored[7], feint.load(tmp_path).image(7))
    assert (stored - data.images).abs().max() <= 0.2 + 1e-6
    assert torch.equal(tiny_net(stored).argmax(1) != data.labels, result.broken)
    assert result.broken.any()


def test_an_empty_dataset_streams(tiny_net, test_digits, tmp_path):
    assert len(feint.audit(tiny_net, test_digits[:0], eps=0.1, out=tmp_path / "a").images) == 0
    assert len(feint.attack(tiny_net, test_digits[:0], eps=0.1, out=tmp_path / "b").images) == 0


@given(st.integers(0, 7), st.integers(1, 5), st.sampled_from([torch.uint8, torch.float32]))
def test_safetensors_reads_what_was_written_in_blocks(tmp_path_factory, count, side, dtype):
    images, path = (200 * torch.rand(count, 1, side, 3)).to(dtype), tmp_path_factory.mktemp("t") / "file"
    lazy = LazyArray(lambda rows: images[rows], torch.arange(count), images.shape[1:], dtype)
    tensor_files.write_tensors(path, {"images": lazy, "rows": torch.arange(3)})
    stored = safetensors.torch.load_file(path)
    assert torch.equal(stored["images"], images)
    assert stored["rows"].tolist() == [0, 1, 2]
    assert torch.equal(tensor_files.open_lazy_array(path, "images")[:], images)
