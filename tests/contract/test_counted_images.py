"""Every rate leaves out the images that feint trained the model on, unless the caller includes them."""

import json

import pytest
import torch
from linear_problem import EPS, build_problem, write_class_directories

import feint

PROBLEM = build_problem(image_count=30)
DATA = feint.Data(PROBLEM.images, PROBLEM.labels)
TRAINING_DATA, HELD_OUT_COUNT = DATA[::3], 20
SEARCH_IMAGES = 1 - PROBLEM.images[:4]


def count_attacked(job, **defaults):
    return lambda model, data, **options: job(model, data, **defaults, **options).rate.count


def count_scored(job, **defaults):
    def count(model, data, **options):
        return job(model, SEARCH_IMAGES, steps=1, **defaults).score(model, data, **options).accuracy[0].count

    return count


def count_transferred(model, data, **options):
    noise = feint.universal(model, SEARCH_IMAGES, eps=EPS, steps=1)
    return noise.transfer_to([model], data, **options)[0].rate.count


def count_applied(model, data, **options):
    noise = feint.universal(model, SEARCH_IMAGES, eps=EPS, steps=1)
    photos = dict(zip(DATA.compute_fingerprints().tolist(), PROBLEM.build_photos(), strict=True))
    selected = [photos[fingerprint] for fingerprint in data.compute_fingerprints().tolist()]
    return feint.apply(noise, model, selected, data.labels, **options).rate.count


def count_compared(model, data, **options):
    result = feint.compare(model, PROBLEM.build_classifier(), data, eps=EPS, restarts=1, steps=1, **options)
    return result.before.clean_accuracy.count


# Each returns the number of images behind the job's rate.
COUNTERS = {
    "evaluate": lambda *given, **options: feint.evaluate(*given, **options).accuracy.count,
    "audit": lambda *given, **options: feint.audit(*given, eps=EPS, **options).robust_accuracy.count,
    "certify": lambda *given, **options: feint.certify(*given, eps=EPS, **options).certified_accuracy.count,
    "compare": count_compared,
    "attack": count_attacked(feint.attack, eps=EPS, steps=1),
    "query": count_attacked(feint.query, eps=EPS, budget=3),
    "apply": count_applied,
    "universal": count_scored(feint.universal, eps=EPS),
    "patch": count_scored(feint.patch, size=2),
    "transfer_to": count_transferred,
}


@pytest.fixture(scope="module")
def trained_model():
    """The tiny lr keeps every prediction correct, so that only the exclusion changes a count."""
    return feint.train(PROBLEM.build_classifier(), TRAINING_DATA, steps=1, lr=1e-6)


@pytest.mark.parametrize("job", COUNTERS)
def test_rate_excludes_training_images_unless_they_are_included(job, trained_model):
    assert COUNTERS[job](trained_model, DATA) == HELD_OUT_COUNT
    assert COUNTERS[job](trained_model, DATA, include_training=True) == len(DATA)


def test_scoring_again_replaces_the_exclusion_note(trained_model):
    result = feint.universal(trained_model, SEARCH_IMAGES, eps=EPS, steps=1)
    result.score(trained_model, DATA)
    assert any("leave out 10 images" in note for note in result.notes)
    result.score(trained_model, DATA, include_training=True)
    assert not any("leave out" in note for note in result.notes)


@pytest.mark.parametrize("job", COUNTERS)
def test_training_images_alone_give_no_held_out_rate(job, trained_model):
    if job == "evaluate":
        result = feint.evaluate(trained_model, TRAINING_DATA)
        assert result.training_image_count == len(TRAINING_DATA)
        assert result.finding().startswith("Training accuracy")
    elif job in ("attack", "query", "apply"):  # they still return adversarial examples
        assert COUNTERS[job](trained_model, TRAINING_DATA) == 0
    else:
        with pytest.raises(feint.InputError, match="include_training"):
            COUNTERS[job](trained_model, TRAINING_DATA)


@pytest.mark.parametrize("against", ["universal", "per-image", "certified"])
def test_hardening_adds_its_images_to_those_of_earlier_training(against, trained_model):
    hardened = feint.harden(trained_model, DATA[1::3], eps=EPS, against=against, steps=1, lr=1e-6)
    assert torch.equal(feint.evaluate(hardened, DATA).labels, DATA.labels[2::3])


@pytest.mark.parametrize("command", ["audit", "certify"])
def test_count_option_samples_every_class_of_the_held_out_images(
    command, trained_model, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("feint.reporting.page.render", lambda _: "")
    write_class_directories(PROBLEM, tmp_path / "data")
    feint.save_model(trained_model, tmp_path / "model")
    paths = [f"--{name}={tmp_path / name}" for name in ("model", "data", "out")]

    _, output, _ = cli(command, *paths, "--eps", "1/255", "--count", 10, "--json")

    assert json.loads(output)["figures"]["clean_accuracy"]["count"] == 10
    assert sorted(feint.load(tmp_path / "out").labels.bincount().tolist()) == [3, 3, 4]
