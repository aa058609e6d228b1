import os
from pathlib import Path

import pytest
from PIL import Image
from torch import nn

import feint
from feint.data.images import list_image_files


def write_images(root, *names):
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 80 + index).save(root / name)


def list_names(directory):
    return [path.relative_to(directory).as_posix() for path in list_image_files(directory)]


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda result: "")
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))


def test_every_pillow_format_is_listed_in_path_order(tmp_path):
    write_images(tmp_path, "a/z.jp2", "a-b/c.TGA", "a.pcx", "B.png", "a/b/c.pnm", "earlier/1/d.jpe")
    assert list_image_files(tmp_path) == sorted(path for path in tmp_path.rglob("*") if path.is_file())


def test_sidecars_are_not_images(tmp_path):
    write_images(tmp_path, "a.png", ".hidden/b.png", "._a.png", "__MACOSX/c.png")
    for name in ("Thumbs.db", "desktop.ini", "a.txt", "weights.h5", "result.json"):
        (tmp_path / name).write_bytes(b"\0\1")
    (tmp_path / "LICENSE").write_text("text")
    assert list_names(tmp_path) == ["a.png"]


@pytest.mark.parametrize("name", ["b.HEIC", "b.dcm", "b.CR2", "b.nii.gz", "b.npy", "b", "b.jpg_large"])
def test_unsupported_images_are_refused_by_name(name, tmp_path):
    write_images(tmp_path, "a.png")
    (tmp_path / name).write_bytes((tmp_path / "a.png").read_bytes())
    with pytest.raises(feint.InputError, match=f"{name} may be an image"):
        list_image_files(tmp_path)


def test_directory_links_are_followed_without_cycles(tmp_path):
    write_images(tmp_path, "data/0/a.png", "storage/b.png")
    (tmp_path / "data/1").symlink_to(tmp_path / "storage")
    (tmp_path / "storage/cycle").symlink_to(tmp_path / "data")
    assert list_names(tmp_path / "data") == ["0/a.png", "1/b.png"]


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("b.png", "missing.png", "which is missing"),
        ("1", "missing", "which is missing"),
        ("1", "0", "would count twice"),
        ("1", "..", "which contains it"),
        ("1", "1", "symbolic links|which is missing"),
    ],
)
def test_broken_or_ambiguous_links_are_refused(name, target, message, tmp_path):
    write_images(tmp_path, "data/0/a.png")
    (tmp_path / "data" / name).symlink_to(target)
    with pytest.raises(feint.InputError, match=message):
        list_image_files(tmp_path / "data")


def test_unreadable_directory_is_refused(tmp_path, monkeypatch):
    write_images(tmp_path, "0/a.png", "locked/b.png")
    scandir = os.scandir

    def deny_access(path):  # chmod has no effect on root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    with pytest.raises(feint.InputError, match=r"locked.*Permission denied"):
        list_image_files(tmp_path)


@pytest.mark.parametrize("output_name", [".", "adversarial", "0"])
def test_repeated_jobs_do_not_read_their_outputs(output_name, model, tmp_path):
    names = ["0/a.png", "b.jpg", "c.png"]
    write_images(tmp_path, *names)
    for images in (tmp_path, tmp_path, tmp_path / "b.jpg"):
        feint.attack(model, images, eps=0.1, steps=1, out=tmp_path / output_name)
        assert list_names(tmp_path) == names
    write_images(tmp_path / output_name, "new.png")
    assert tmp_path / output_name / "new.png" in list_image_files(tmp_path)


def test_image_that_replaces_an_archived_output_is_an_input(model, tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    for name in ("a.jpg", "b.jpg"):
        feint.attack(model, tmp_path / name, eps=0.1, steps=1, out=tmp_path)
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    assert list_names(tmp_path) == ["a.jpg", "a.png", "b.jpg"]


def test_outputs_are_read_when_named_explicitly(model, tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    output_directory = tmp_path / "adversarial"
    for name in ("a.png", "b.png"):
        feint.attack(model, tmp_path / name, eps=0.1, steps=1, out=output_directory)
    assert list_image_files(output_directory / "a.png") == [output_directory / "a.png"]
    assert list_names(output_directory) == ["a.png", "b.png"]
    feint.classify(model, output_directory).save(output_directory)
    assert list_names(output_directory) == ["a.png", "b.png"]
    for _ in range(2):
        feint.attack(model, output_directory, eps=0.1, steps=1, out=output_directory)
        assert list_names(output_directory) == ["a.png", "b.png"]


def test_outputs_of_a_killed_save_are_not_inputs(model, tmp_path, monkeypatch):
    write_images(tmp_path, "a.jpg")
    result, rename = feint.attack(model, tmp_path, eps=0.1, steps=1), Path.rename

    def interrupt_before_record(source, target):
        if source.name == "result.json":
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupt_before_record)
        patch.setattr("feint.io.directories._roll_back", lambda directory: None)  # a kill runs no cleanup
        result.save(tmp_path)
    assert (tmp_path / "a.png").exists()
    assert list_names(tmp_path) == ["a.jpg"]
