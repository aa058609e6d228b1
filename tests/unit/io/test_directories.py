import pytest
import torch

import feint
from feint.io.directories import write_directory_atomically


def test_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(RuntimeError), write_directory_atomically(tmp_path / "out") as staging:
        (staging / "partial").write_text("x")
        raise RuntimeError
    assert not list(tmp_path.iterdir())


def test_replaced_files_are_archived(tmp_path):
    for text in ("first", "second"):
        with write_directory_atomically(tmp_path) as staging:
            (staging / "file").write_text(text)
    assert [(tmp_path / name).read_text() for name in ("earlier/1/file", "file")] == ["first", "second"]


def test_archived_result_of_another_kind_still_opens(photo_model, cat, tmp_path):
    feint.save_model(photo_model, tmp_path)
    first = feint.attack(photo_model, cat, eps=0.1, steps=1)
    first.save(tmp_path, print_size="5cm")
    feint.classify(photo_model, tmp_path / first.files[0]).save(tmp_path)
    assert torch.equal(feint.load(tmp_path / "earlier/1").images, first.images)
    assert (tmp_path / first.files[0]).exists()
    assert not (tmp_path / "print.pdf").exists()
    assert feint.load_model(tmp_path).classes == photo_model.classes


def test_tilde_is_the_home_directory_for_writing_as_for_reading(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")
    model, images = feint.load_model("small-cnn"), torch.full((2, 1, 28, 28), 0.5)
    result = feint.attack(model, images, eps=0.1, steps=1, out="~/result")
    feint.save_model(model, "~/model")
    assert torch.equal(feint.load("~/result").images, result.images)
    assert torch.equal(feint.load_model("~/model")(images), model(images))
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert not list(tmp_path.rglob("checkpoint-*"))
