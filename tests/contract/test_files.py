"""Every command, on unusual image files, damaged inputs and unwritable or full disks."""

import json
import os
import re
import resource
import shutil
import subprocess

import pytest
import torch
from PIL import Image

import feint
from feint.evaluation.accuracy.result import AccuracyResult
from feint.reporting import page

MARKUP_NAME = "<img src=x id=injected> $\\frac$\x1b[2J"
CLASSES = ["tabby", "daisy", MARKUP_NAME, "toaster"]
COMMANDS = {
    "classify": "classify {data}",
    "attack": "attack {data} --eps 8/255 --steps 2 --target 2 --survive rotate",
    "query": "attack {data} --eps 8/255 --sees scores --budget 6",
    "apply": "apply {noise} {data}",
    "universal": "universal --data {data} --eps 8/255 --steps 2 --target all",
    "patch": "patch --data {data} --size 8 --steps 2 --target 2",
    "audit": "audit --data {data} --eps 0.2,0.4",
    "certify": "certify --data {data} --eps 1/255",
    "train": "train --data {data} --steps 2",
    "harden": "harden --data {data} --test {test} --eps 0.4 --against universal --steps 2",
}
every_command = pytest.mark.parametrize("command", COMMANDS)


def save_with_exif_rotation(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


# Each gives the same pixels as a plain PNG.
UNUSUAL_FILES = {
    "a.PNG": save_with_exif_rotation,
    "a.webp": lambda image, path: image.save(path, lossless=True),
    "b Ünï 猫.png": lambda image, path: image.convert("RGBA").save(path),
    "c.tif": lambda image, path: image.convert("CMYK").save(path),
    f"d{MARKUP_NAME}.bmp": Image.Image.save,
}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, photo_model, cat):
    """The same images twice: `clean` by class index, and `messy` by name. Two classes have no directory."""
    workspace = tmp_path_factory.mktemp("files")
    for label in (1, 3):
        directories = (
            workspace / "clean" / str(label),
            workspace / "messy" / CLASSES[label],
            workspace / "test" / str(label),
        )
        for directory in directories:
            directory.mkdir(parents=True)
        for index, (name, save) in enumerate(UNUSUAL_FILES.items()):
            image = cat.rotate(20 * index + 100 * label)
            image.save(directories[0] / f"{index}.png")
            save(image, directories[1] / name)
            image.rotate(5).save(directories[2] / f"{index}.png")
        for sidecar in (".DS_Store", "Thumbs.db", "._a.PNG"):
            (directories[1] / sidecar).write_text("x")
    model = feint.Classifier(
        photo_model.net, mean=0.45, std=0.25, classes=CLASSES, preprocessing=photo_model.preprocessing
    )
    feint.save_model(model, workspace / "model")
    weights = {f"module._orig_mod.{name}": value for name, value in model.net.state_dict().items()}
    torch.save({"epoch": 1, "state_dict": weights}, workspace / "checkpoint.pt")
    feint.universal(model, [cat], eps=8 / 255, steps=2, out=workspace / "noise")
    return workspace


@pytest.fixture
def run_command(cli, workspace, monkeypatch):
    """Run a command with minimal scoring and comparison, and without its HTML report by default."""
    compare, render = feint.compare, page.render
    monkeypatch.setattr(
        feint, "compare", lambda *args, **options: compare(*args, **options, restarts=1, steps=1, per_image=1)
    )
    monkeypatch.setitem(feint.AttackResult.score.__kwdefaults__, "views", 2)

    def run_command(command, data, out, *options, with_page=False):
        monkeypatch.setattr(page, "render", render if with_page else lambda _: "")
        paths = {"data": workspace / data, "noise": workspace / "noise", "test": workspace / "test"}
        arguments = [argument.format(**paths) for argument in COMMANDS[command].split()]
        return cli(*arguments, "--model", workspace / "model", "--out", out, *options)

    return run_command


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def read_outputs(directory):
    """The tensors and images, whatever their names. The chart of `classify` shows the file names."""
    files = {file: content for file, content in read_files(directory).items() if file.name != "top.png"}
    return sorted(content for file, content in files.items() if file.suffix in (".safetensors", ".png"))


@every_command
def test_messy_files_and_wrapped_weights_give_the_clean_result(command, run_command, workspace, tmp_path):
    inputs = read_files(workspace / "messy")
    clean = run_command(command, "clean", tmp_path / "clean")
    code, stdout, _ = run_command(
        command, "messy", tmp_path / "messy", "--weights", workspace / "checkpoint.pt"
    )
    assert code == clean[0] != 2
    assert "\x1b" not in stdout
    assert read_files(workspace / "messy") == inputs
    assert read_outputs(tmp_path / "messy") == read_outputs(tmp_path / "clean") != []


@every_command
def test_truncated_file_is_named_before_any_work(command, run_command, workspace, tmp_path, monkeypatch):
    data = shutil.copytree(workspace / "clean", tmp_path / "data")
    (data / "3/cut.png").write_bytes((data / "3/0.png").read_bytes()[:500])
    monkeypatch.setattr(torch.nn.Conv2d, "forward", lambda *_: pytest.fail("the model ran"))
    code, _, error = run_command(command, data, tmp_path / "out")
    assert code == 2
    assert "cut.png" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [name for name, line in COMMANDS.items() if "--data" in line])
def test_unknown_class_directory_is_refused(command, run_command, workspace, tmp_path):
    data = shutil.copytree(workspace / "messy", tmp_path / "data")
    (data / "daisy").rename(data / "dasy")
    code, _, error = run_command(command, data, tmp_path / "out")
    assert code == 2
    assert "dasy" in error
    assert "daisy" in error


@every_command
def test_unwritable_directory_is_refused_before_any_work(command, run_command, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(torch.nn.Conv2d, "forward", lambda *_: pytest.fail("the model ran"))
    code, _, error = run_command(command, "clean", tmp_path / "file/out")
    assert code == 2
    assert "Cannot write" in error


@every_command
def test_full_disk_and_second_run_preserve_earlier_results(command, run_command, tmp_path):
    run_command(command, "clean", tmp_path)
    earlier, limits = read_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        code, _, error = run_command(command, "clean", tmp_path, "--seed", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 2
    assert re.search(f"Cannot write( to)? {re.escape(str(tmp_path))}", error)
    assert earlier.items() <= read_files(tmp_path).items()
    assert run_command(command, "clean", tmp_path, "--seed", 1)[0] != 2
    assert read_files(tmp_path / "earlier/1") == earlier
    assert not list(tmp_path.glob("checkpoint-*"))


def test_results_that_do_not_fit_the_disk_are_saved_elsewhere(cli, workspace, tmp_path, monkeypatch):
    write = AccuracyResult.write_files

    def write_or_fail(self, directory):
        if directory.is_relative_to(tmp_path / "full"):
            raise OSError(28, "No space left on device")
        write(self, directory)

    (tmp_path / "full").mkdir()
    monkeypatch.setattr(AccuracyResult, "write_files", write_or_fail)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, _, error = cli(
        "evaluate", "--model", workspace / "model", "--data", workspace / "clean", "--out", tmp_path / "full"
    )
    assert code == 2
    assert len(feint.load(re.search(r"results are in (.*)\.$", error)[1]).predictions) == 10


MEASUREMENT_SCRIPT = """<script>onload = () => document.body.textContent = JSON.stringify(
[...document.body.children].map(frame => {
  const page = frame.contentDocument, root = page.documentElement;
  return {
    name: frame.name, overflow: root.scrollWidth - root.clientWidth,
    injected: !!page.getElementById('injected'), text: page.body.innerText.includes('id=injected'),
    imageWidths: [...page.images].map(image => image.naturalWidth),
  };
}))</script>"""


@pytest.mark.skipif(not shutil.which("chromium") and not os.getenv("CI"), reason="needs Chromium")
def test_reports_fit_narrow_and_wide_viewports_and_escape_names(run_command, tmp_path):
    frames = ""
    for command in COMMANDS:
        run_command(command, "messy", tmp_path / command, with_page=True)
        frames += "".join(
            f'<iframe name="{command}" width={width} src="{command}/report.html"></iframe>'
            for width in (360, 1280)
        )
    (tmp_path / "all.html").write_text(MEASUREMENT_SCRIPT + frames)
    options = [
        "--headless",
        "--allow-file-access-from-files",
        "--disable-background-networking",
        "--dump-dom",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    process = subprocess.run(
        ["chromium", *options, tmp_path / "all.html"], capture_output=True, text=True, timeout=120
    )
    pages = json.loads(re.search(r">(\[\{.*\}\])<", process.stdout)[1])
    assert len(pages) == 2 * len(COMMANDS)
    for measured in pages:
        assert measured["overflow"] <= 0, measured
        assert not measured["injected"], measured
        assert all(measured["imageWidths"]), measured
    pages_with_name = {measured["name"] for measured in pages if measured["text"] and measured["imageWidths"]}
    assert {"attack", "universal"} <= pages_with_name
