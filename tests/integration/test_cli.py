import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import feint
from feint.cli.main import app
from feint.reporting import page

COMMANDS = typer.main.get_command(app).commands
UNIVERSAL = {"--model": "small-cnn", "--data": "mnist-sample", "--eps": "0.3"}
TRAIN = ["train", "--model", "model", "--data", "data.npz", "--steps", 1]
COMMON_OPTIONS = {
    "--classes",
    "--mean",
    "--std",
    "--output",
    "--task",
    "--max-batch-size",
    "--include-training",
}
DATA_OPTIONS = {"--file-column", "--label-column", "--image-directory", "--label-type", "--trust-labels"}


def build_universal(**overrides):
    options = UNIVERSAL | {f"--{name}": value for name, value in overrides.items()}
    return ["universal", *(word for pair in options.items() if pair[1] is not None for word in pair)]


def get_option_names(command):
    return {name for parameter in COMMANDS[command].params for name in parameter.opts}


@pytest.fixture(autouse=True)
def skip_report_rendering(monkeypatch):
    """Plots take most of a command's time, and the report tests cover them."""
    monkeypatch.setattr(page, "render", lambda _: "")


@pytest.fixture
def photo_files(photo_model, cat, tmp_path):
    feint.save_model(photo_model, tmp_path / "model")
    cat.save(tmp_path / "cat.jpg")
    return tmp_path / "cat.jpg", "--model", tmp_path / "model"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working directory with 60 class-sorted images and a model that always predicts class 0."""
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(60, 1, 4, 4), dtype=np.uint8)
    np.savez("data.npz", images=images, labels=np.arange(60) // 20)
    np.savez("unlabeled.npz", images=images)
    torch.manual_seed(0)
    linear = nn.Linear(16, 3)
    linear.bias.data[0] = 9
    feint.save_model(nn.Sequential(nn.Flatten(), linear), "model")
    return tmp_path


def test_help_and_version_do_not_import_torch():
    script = f"""
import contextlib, sys
from feint.cli.main import main
for arguments in {[["--version"], ["--help"], *([name, "--help"] for name in COMMANDS)]}:
    with contextlib.suppress(SystemExit):
        main(arguments)
sys.exit("torch" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0
    assert process.stdout.startswith(f"feint {feint.__version__}\n")
    assert process.stdout.count("Usage: feint") == 1 + len(COMMANDS)
    assert process.stdout.isascii()


@pytest.mark.parametrize("command", COMMANDS)
def test_repeated_single_valued_option_is_refused(command):
    options = [option for option in COMMANDS[command].params if option.opts[0].startswith("--")]
    for option in (option for option in options if not option.multiple):
        name = option.opts[0]
        arguments = [name, name] if option.is_flag else [name, "1", f"{name}=2"]
        with pytest.raises(feint.InputError, match=f"^{name} was given 2 times; pass it once"):
            COMMANDS[command].make_context(command, arguments)


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"demo"}))
def test_command_has_the_shared_options(command):
    names = get_option_names(command)
    assert names >= COMMON_OPTIONS | {"--input-size" if command == "patch" else "--size"}
    assert "--data" not in names or names >= DATA_OPTIONS


def test_train_then_universal(cli, tmp_path):
    code, *_ = cli(
        "train", "--model", "small-cnn", "--data", "mnist-sample", "--steps", 40, "--out", tmp_path / "m"
    )
    assert code == 0
    assert feint.load(tmp_path / "m").accuracy > 0.7
    arguments = build_universal(
        model=tmp_path / "m", target="3,5", eps="90/255", norm="LINF", steps=10, out=tmp_path / "n"
    )
    code, out, _ = cli(*arguments, "--json")
    record = json.loads(out)
    files = {"files": ["details.safetensors", "noise.safetensors", "report.html"]}
    assert code == 0
    assert record | files == json.loads((tmp_path / "n/result.json").read_text())
    assert record["settings"]["norm"] == "linf"
    assert record["figures"]["images"] == 2000
    assert record["figures"]["success"]["rate"] > 0.5
    assert record["settings"]["gradient path"].startswith("tuned")
    assert load_file(tmp_path / "n/noise.safetensors")["delta"].shape == (2, 1, 28, 28)


def test_attack_then_classify(cli, photo_files, tmp_path):
    code, out, _ = cli(
        "attack", *photo_files, "--eps", "40/255", "--target", "Toaster", "--out", tmp_path / "a"
    )
    assert code == 0
    assert "toaster" in out
    code, out, _ = cli("classify", tmp_path / "a/cat.png", *photo_files[1:], "--out", tmp_path / "c")
    assert code == 0
    assert out.splitlines()[1].endswith("toaster")
    assert (tmp_path / "c/top.png").exists()
    assert torch.equal(feint.load(tmp_path / "c").sample_images, feint.load(tmp_path / "a").pixels)


def test_failed_attack_exits_with_one(cli, photo_files, tmp_path):
    options = ["--eps", "1/255", "--survive", "camera", "--steps", 1, "--out", tmp_path / "a"]
    assert cli("attack", *photo_files, *options)[0] == 1
    assert (tmp_path / "a/report.html").exists()


def test_jpeg_output_is_refused_with_the_reason(cli, photo_files, tmp_path):
    code, _, error = cli("attack", *photo_files, "--out", tmp_path / "x.jpg")
    assert code == 2
    assert "--survive jpeg" in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (build_universal(eps="8"), "8/255"),
        (build_universal(eps="much"), "not a number"),
        (build_universal(eps=None), "--eps"),
        (build_universal(target="12"), "no class 12"),
        (build_universal(norm="l3"), "linf, l2"),
        (build_universal(norm="l0"), "attack, audit and verify_examples only"),
        (build_universal(steps="0"), "at least 1"),
        (build_universal(data="nowhere"), "nowhere"),
        (build_universal(model="./nowhere"), "no model"),
        (build_universal(model="nowhere.py:build"), "no file"),
        (build_universal(weights=__file__), "damaged"),
        (build_universal(test="mnist-sample:train"), "used in the run itself"),
        (build_universal(classes="names.txt"), "neither a file"),
        (build_universal(classes="a,,b"), "index 1"),
        (build_universal(mean="0.5,x"), "not a number"),
        (build_universal(std="0"), "must be positive"),
        (build_universal(size="0"), "HEIGHTxWIDTH"),
        (build_universal(output="scores"), "logits, probabilities"),
        (build_universal(colour="red"), "--colour"),
        ([*build_universal(), "--model", "small-cnn", "--eps", "1"], "--eps was given 2 times"),
        (["attack", "nowhere.jpg", "--model", "small-cnn"], "no file"),
        (["attack", __file__, "--model", "small-cnn"], "as an image"),
    ],
)
def test_bad_input_gives_one_line_and_no_output(arguments, cause, cli, tmp_path):
    code, out, error = cli(*arguments, "--out", tmp_path / "out")
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert not list(tmp_path.iterdir())


def test_unwritable_output_directory_is_refused(cli, tmp_path):
    (tmp_path / "file").touch()
    code, _, error = cli(*build_universal(out=tmp_path / "file/out"))
    assert code == 2
    assert "Cannot write" in error


@pytest.mark.parametrize("classes", ["a, b,c", "names.txt", "names.json"])
def test_model_options_set_preprocessing_and_class_names(classes, cli, workspace):
    (workspace / "names.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\r\n\r\n")
    (workspace / "names.json").write_text('["a", "b", "c"]')
    Image.new("L", (30, 20), 204).save("image.png")
    options = f"--mean 0.3 --std 1/8 --size 4 --classes={classes}".split(maxsplit=6)
    _, out, _ = cli("classify", "image.png", "--model", "model", "--json", *options)
    expected = feint.load_model("model").net(torch.full((1, 1, 4, 4), (0.8 - 0.3) * 8)).softmax(1)[0]
    actual = {entry["name"]: entry["probability"] for entry in json.loads(out)["figures"]["images"][0]["top"]}
    assert actual == pytest.approx(dict(zip("abc", expected.tolist(), strict=True)), rel=1e-3)


@pytest.mark.parametrize(("output", "expected"), [("probabilities", 0.7), ("logits", 1 / (1 + np.exp(-0.7)))])
def test_output_option_settles_a_single_output(output, expected, cli, workspace):
    (workspace / "net.py").write_text(
        "def build():\n    return lambda images: images.mean((1, 2, 3))[:, None] * 0.7\n"
    )
    Image.new("L", (4, 4), 255).save("image.png")
    _, out, _ = cli("classify", "image.png", "--model", "net.py:build", "--output", output, "--json")
    top = json.loads(out)["figures"]["images"][0]["top"][0]
    assert (top["class"], top["probability"]) == (1, pytest.approx(expected, rel=1e-4))


def test_size_keeps_the_crop_fraction(cli, photo_files, tmp_path):
    cli("classify", *photo_files, "--size", 24, "--out", tmp_path / "out")
    expected = feint.Preprocessing((24, 24), (28, 28), interpolation="bicubic")(Image.open(photo_files[0]))
    assert torch.equal(feint.load(tmp_path / "out").sample_images[0], expected)


def test_table_options_select_columns_and_image_directory(cli, workspace):
    (workspace / "pictures").mkdir()
    for name in "ab":
        Image.new("L", (4, 4), ord(name)).save(f"pictures/{name}.png")
    (workspace / "table.csv").write_text("left,right,first,second\nx.png,a.png,0,2\nx.png,b.png,0,1\n")
    options = "--data table.csv --file-column right --label-column second --image-directory pictures"
    cli(*f"evaluate --model model --out out {options}".split())
    assert feint.load("out").labels.tolist() == [2, 1]


@pytest.mark.parametrize("command", ["evaluate", "audit --eps 0.01", "certify --eps 0.01"])
def test_count_is_stratified_so_a_constant_model_fails_the_threshold(command, cli, workspace):
    code, *_ = cli(
        *f"{command} --model model --data data.npz --count 12 --min-accuracy 0.5 --out out".split()
    )
    assert code == 1
    assert feint.load("out").labels.bincount().tolist() == [4, 4, 4]


@pytest.mark.parametrize("command", ["evaluate", "audit --eps 0.01", "certify --eps 0.01"])
@pytest.mark.parametrize("data", ["unlabeled.npz", "empty.npz"])
def test_threshold_refuses_unlabeled_or_zero_images(command, data, cli, workspace):
    np.savez("empty.npz", images=np.zeros((0, 1, 4, 4), np.uint8), labels=np.zeros(0, int))
    assert cli(*f"{command} --model model --data {data} --min-accuracy 0 --out out".split())[0] == 2


@pytest.mark.parametrize("command", ["evaluate", "audit --eps 0.01", "certify --eps 0.01"])
def test_training_images_count_only_on_request(command, cli, workspace):
    cli(*TRAIN, "--out", "trained")
    for options, expected_count in [
        ("", 12),
        ("--count 9", 9),
        ("--count 50", 12),
        ("--include-training", 60),
    ]:
        cli(*f"{command} --model trained --data data.npz --out out {options}".split())
        assert len(feint.load("out").labels) == expected_count


@pytest.mark.parametrize(("option", "expected_count"), [("", 60), ("--count 9", 9)])
def test_training_accuracy_passes_a_threshold_only_on_request(option, expected_count, cli, workspace):
    np.savez("other.npz", images=np.zeros((2, 1, 4, 4), np.uint8), labels=[0, 1])
    cli(*TRAIN, "--test", "other.npz", "--out", "trained")
    command = f"evaluate --model trained --data data.npz --out out {option}".split()
    code, stdout, _ = cli(*command)
    assert (code, feint.load("out").training_image_count) == (0, expected_count)
    assert "training" in stdout.splitlines()[0].lower()
    code, _, error = cli(*command, "--min-accuracy", 0)
    assert code == 2
    assert "--include-training" in error
    assert cli(*command, "--min-accuracy", 0, "--include-training")[0] == 0


@pytest.mark.parametrize(("options", "expected_count"), [("", 12), ("--include-training", 60)])
def test_compare_excludes_the_training_images_of_the_baseline_too(options, expected_count, cli, workspace):
    cli(*TRAIN, "--out", "trained")
    command = "compare --before trained --after model --data data.npz --eps 0.01 --restarts 1 --steps 1"
    assert cli(*f"{command} --per-image 3 --out out {options}".split())[0] == 0
    assert feint.load("out").after.clean_accuracy.count == expected_count


@pytest.mark.parametrize(
    ("command", "scoring_job"), [("train", "evaluate"), ("harden --eps 0.1 --against universal", "compare")]
)
@pytest.mark.parametrize(("error", "expected_code"), [(KeyboardInterrupt, 130), (MemoryError, 2)])
def test_model_survives_a_failure_in_scoring(
    command, scoring_job, error, expected_code, cli, workspace, monkeypatch
):
    def fail_scoring(*_, **__):
        raise error

    cli(*TRAIN, "--out", "out")
    earlier_weight = feint.load_model("out").net[1].weight
    monkeypatch.setattr(feint, scoring_job, fail_scoring, raising=False)
    assert cli(*f"{command} --model model --data data.npz --steps 3 --out out".split())[0] == expected_code
    assert not torch.equal(feint.load_model("out").net[1].weight, earlier_weight)
    assert not (workspace / "out/result.json").exists()  # it described the earlier model
    assert torch.equal(feint.load_model("out/earlier/1").net[1].weight, earlier_weight)
    assert feint.load("out/earlier/1").settings["steps"] == 1


def test_harden_refuses_a_test_split_that_the_model_was_trained_on_before_training(cli, workspace):
    np.savez("other.npz", images=np.zeros((2, 1, 4, 4), np.uint8), labels=[0, 1])
    cli(*TRAIN, "--test", "other.npz", "--out", "trained")
    command = "harden --model trained --data data.npz --eps 0.1 --against universal --steps 2"
    code, _, error = cli(*command.split(), "--out", "out")
    assert code == 2
    assert "--include-training" in error
    assert not (workspace / "out").exists()


def test_no_compare_reports_clean_accuracy(cli, workspace):
    command = "harden --model model --data data.npz --eps 0.1 --against universal --steps 2 --no-compare"
    assert cli(*command.split(), "--out", "out")[0] == 0
    assert feint.load("out").accuracy.count == 12
    assert not list(workspace.glob("out/checkpoint*"))
