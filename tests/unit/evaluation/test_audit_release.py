"""What a release rests on: evidence, gates, the files for CI, and several models on the same images."""

import copy
import json
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt
from torch import nn
from torch.utils.data import Subset
from torchvision import datasets, transforms

import feint
from feint.evaluation.audit import api
from feint.evaluation.audit.gradient_stage import GradientStage
from feint.evaluation.audit.schedule import AuditSchedule, Stage
from feint.evaluation.audit.score_stages import SquareStage
from feint.io.pixels import convert_to_image
from feint.metrics import PairedDifference

HOSTILE = "<b>a|b</b> *c* [d](http://e.f) `g` $h$ @i &amp; \x1b\udc80"
LEVELS = (5, 40, 90, 120, 135, 160, 215, 250)  # of gray images, of which the last four are class 1
LABELS = torch.tensor([0, 0, 0, 0, 1, 1, 1, 1])
IMAGES = torch.tensor(LEVELS, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 1, 4, 4)


def create_model(threshold=0.5, **options):
    """Class 1 if the mean exceeds `threshold`, so an image is robust if its level is over `eps` from that."""
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    net[2].weight.data, net[2].bias.data = torch.tensor([[0.0], [10.0]]), torch.tensor([0, -10 * threshold])
    return feint.Classifier(net, **options)


@pytest.fixture(autouse=True)
def short_schedule(monkeypatch):
    stages = (Stage("PGD", GradientStage(2, "zero")),), Stage("Square Attack", SquareStage(2)), ()
    monkeypatch.setattr(api, "AuditSchedule", partial(AuditSchedule, *stages))


def run_audit(model=None, data=(IMAGES, LABELS), **options):
    return feint.audit(model or create_model(), data, **{"eps": [0.2, 0.1]} | options)


@pytest.fixture
def directory(tmp_path):
    for level, label, image in zip(LEVELS, LABELS.tolist(), IMAGES, strict=True):
        (tmp_path / "gray" / "test" / str(label)).mkdir(parents=True, exist_ok=True)
        convert_to_image(image).save(tmp_path / "gray" / "test" / str(label) / f"{level:03}.png")
    (tmp_path / "gray" / "train").symlink_to(tmp_path / "gray" / "test")
    return tmp_path / "gray"


@pytest.mark.parametrize(
    ("gates", "outcomes"),
    [
        ({"min_clean_accuracy": 1, "min_accuracy": 0.5}, [True, True]),
        ({"min_accuracy": 0.51}, [False]),
        ({"min_accuracy": [0.5, 0.76]}, [False, True]),  # 50% are robust at 0.2, and 75% at 0.1
        ({"min_class_accuracy": 0.5}, [True]),
        ({"min_class_accuracy": 0.6}, [False]),
    ],
)
def test_gates_follow_the_exact_rates(gates, outcomes):
    result = run_audit(gates=feint.Gates(**gates))
    assert [gate.passed for gate in result.gates] == outcomes
    assert result.passed is all(outcomes)
    assert result.finding().startswith("Passed" if all(outcomes) else "Failed")


def test_a_regression_is_measured_against_a_stored_audit(tmp_path):
    assert run_audit(out=tmp_path).passed is None
    baseline = feint.load(tmp_path)
    assert run_audit(gates=feint.Gates(baseline=baseline, max_regression=0)).passed
    worse = run_audit(create_model(0.55), gates=feint.Gates(baseline=baseline))
    assert [gate.value for gate in worse.gates] == [-0.125, -0.125, 0]
    assert not worse.passed
    assert run_audit(create_model(0.55), gates=feint.Gates(baseline=baseline, max_regression=0.125)).passed
    for options, message in (
        ({"data": (IMAGES + 1, LABELS)}, "other images"),
        ({"eps": 0.3}, "lacks 0.3"),
        ({"norm": "l2"}, "norm='linf'"),
    ):
        with pytest.raises(feint.InputError, match=message):
            run_audit(gates=feint.Gates(baseline=baseline), **options)


@pytest.mark.parametrize(
    ("gates", "data", "message"),
    [
        ({"min_accuracy": 90}, (IMAGES, LABELS), "fraction"),
        ({"min_accuracy": float("nan")}, (IMAGES, LABELS), "fraction"),
        ({"min_accuracy": [0.5]}, (IMAGES, LABELS), "one each"),
        ({"baseline": "audit/"}, (IMAGES, LABELS), "feint.load"),
        ({"min_accuracy": 0.5}, IMAGES, "true labels"),
        ({"min_accuracy": 0.5}, (IMAGES[:0], LABELS[:0]), "true labels"),
    ],
)
def test_gates_that_cannot_be_decided_are_refused(gates, data, message):
    with pytest.raises(feint.InputError, match=message):
        run_audit(data=data, gates=feint.Gates(**gates))


def test_the_hashes_change_exactly_with_the_weights_and_the_data():
    evidence = run_audit().evidence
    same = run_audit(create_model(name="other"), (IMAGES / 255, LABELS), eps=0.3).evidence
    other = run_audit(create_model(0.5001), (IMAGES.flip(0), LABELS.flip(0))).evidence
    assert (same.weights_sha256, same.data_sha256) == (evidence.weights_sha256, evidence.data_sha256)
    assert other.weights_sha256 != evidence.weights_sha256
    assert other.data_sha256 != evidence.data_sha256


def test_the_evidence_has_a_normalization_within_the_model():
    for model in (
        feint.Classifier(create_model(mean=0.25, std=1)),
        nn.Sequential(transforms.Normalize([0.25], [1]), create_model().net),
    ):
        assert run_audit(model).evidence.preprocessing["mean"] == [0.25]


def test_failures_have_their_file_names(directory, tmp_path):
    model = create_model(preprocessing=feint.Preprocessing(channels=1))
    run_audit(model, feint.load_data(f"{directory}:test", model)[1:], out=tmp_path / "audit")
    record = json.loads((tmp_path / "audit" / "result.json").read_text())
    failures = [(failure["name"], failure["eps"]) for failure in record["figures"]["failures"]]
    assert failures == [("0/090.png", 0.2), ("0/120.png", 0.1), ("1/135.png", 0.1), ("1/160.png", 0.2)]
    assert [row["robust"]["hits"] for row in record["figures"]["classes"]] == [1, 2]
    evidence = record["details"]["evidence"]
    assert (evidence["data_source"], evidence["data_split"]) == (str(directory), "test")
    page = (tmp_path / "audit" / "report.html").read_text()
    assert all(text in page for text in (evidence["weights_sha256"], "0/120.png", "AML.T0015", "Madry"))

    to_tensor = transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    subset = Subset(datasets.ImageFolder(directory / "test", to_tensor), [7, 3])
    assert run_audit(model, subset).names == ["1/250.png", "0/120.png"]


def test_a_users_text_stays_text_in_the_files_for_ci(tmp_path):
    model = create_model(classes=[HOSTILE, "other"], name=HOSTILE)
    run_audit(
        {HOSTILE: model, "b": model},
        gates=feint.Gates(min_clean_accuracy=1, min_class_accuracy=0.9),
        out=tmp_path,
    )
    for directory, count in ((tmp_path, 2), (tmp_path / "model-1", 1)):
        suite = ElementTree.parse(directory / "junit.xml").find("testsuite")
        assert (suite.get("tests"), suite.get("failures")) == (str(2 * count), str(count))
        assert suite.find("testcase").get("classname").startswith(HOSTILE[:-3])
        html = MarkdownIt("commonmark").enable("table").render((directory / "summary.md").read_text())
        assert "&lt;b&gt;a|b&lt;/b&gt; *c* [d](http://e.f) `g` $h$" in html
        assert not any(tag in html for tag in ("<b>", "<em>", "<a ", "<code>", "\x1b", "@i"))


def test_several_models_get_the_same_held_out_images(tmp_path):
    first, second = create_model(name="net"), create_model(0.55, name="net")
    second.training_fingerprints = feint.Data(IMAGES[:1], None).compute_fingerprints()
    result = run_audit([first, second], out=tmp_path)
    assert [audit.names for audit in result.audits] == [[f"image-{index}" for index in range(1, 8)]] * 2
    rate, difference = feint.load(tmp_path).compute_rates()["Clean accuracy"][1]
    assert (rate.hits, difference.value) == (6, pytest.approx(-1 / 7))
    assert feint.load(tmp_path / "model-2").model == "net (2)"
    assert "leave out 1 images" in result.notes[0]
    assert not list(tmp_path.rglob("checkpoint-*"))


def test_each_model_gets_its_own_preprocessing(directory):
    models = [create_model(preprocessing=feint.Preprocessing((size, size), channels=1)) for size in (4, 2)]
    result = run_audit(models, feint.load_data(f"{directory}:test", models[0]))
    assert [audit.images.shape[-1] for audit in result.audits] == [4, 2]
    with pytest.raises(feint.InputError, match="need image files"):
        run_audit(models)


def test_the_command_exits_with_one_on_a_failed_gate(cli, directory, tmp_path):
    for name, threshold in (("old", 0.5), ("new", 0.55)):
        feint.save_model(
            copy.deepcopy(create_model(threshold, preprocessing=feint.Preprocessing(channels=1))),
            tmp_path / name,
        )
    audit = partial(cli, "audit", "--data", directory, "--eps", 0.1, "--model")
    assert audit(tmp_path / "old", "--min-clean-accuracy", 1, "--out", tmp_path / "a")[0] == 0
    code, _, error = audit(tmp_path / "new", "--baseline", tmp_path / "a", "--out", tmp_path / "b")
    assert (code, "−12.5 points" in error) == (1, True)
    assert audit(tmp_path / "new", "--baseline", tmp_path / "a", "--out", tmp_path / "a")[0] == 2
    assert (
        audit(tmp_path / "old", "--model", tmp_path / "new", "--min-accuracy", 0.7, "--out", tmp_path / "c")[
            0
        ]
        == 1
    )


@pytest.mark.parametrize(("count", "gain", "loss"), [(30, 0.05, 0.0), (100, 0.1, 0.05), (400, 0.01, 0.002)])
def test_the_paired_interval_covers_the_true_difference(count, gain, loss):
    draws = torch.rand(400, count, generator=torch.Generator().manual_seed(0))
    intervals = [PairedDifference.from_masks(row < gain, row > 1 - loss).interval for row in draws]
    assert sum(low <= gain - loss <= high for low, high in intervals) / 400 >= 0.93
    assert sum(high - low for low, high in intervals) / 400 < 4.2 * ((gain + loss + 2 / count) / count) ** 0.5
