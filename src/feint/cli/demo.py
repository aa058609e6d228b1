"""`feint demo`."""

import sys
from pathlib import Path
from typing import Any

import feint
from feint.cli.model_options import resume_garbage_collection
from feint.data.sources import SAMPLES
from feint.io.directories import check_writable
from feint.terminal import print_line

EPS = 0.35
TRAINING_STEPS, HARDENING_STEPS = 300, 1500
COMPARISON_ARGUMENTS: dict[str, Any] = {"restarts": 2, "steps": 80, "per_image": 100}  # below the defaults
PHOTO_MODEL = "timm/mobilenetv2_100.ra_in1k"


def run_demo(out: Path, seed: int) -> None:
    check_writable(out)
    train, test = feint.load_data("mnist-sample"), feint.load_data("mnist-sample:test")
    resume_garbage_collection()

    _print_stdout(f"1. Training a small CNN on {len(train):,} MNIST digits.")
    model = feint.train(feint.load_model("small-cnn", seed=seed), train, steps=TRAINING_STEPS, seed=seed)
    feint.save_model(model, out / "model")
    evaluation = feint.evaluate(model, test)
    evaluation.save(out / "model")
    _print_stdout(f"   {evaluation.finding()}")

    _print_stdout("2. Optimizing a targeted universal adversarial perturbation for each class.")
    result = feint.universal(model, train, eps=EPS, target="all", seed=seed)
    result.score(model, test)
    _print_stdout(f"   {result.finding()}")
    report_path = result.save(out)

    _print_stdout("3. Adversarial training against universal perturbations.")
    hardened = feint.harden(model, train, eps=EPS, against="universal", steps=HARDENING_STEPS, seed=seed)
    feint.save_model(hardened, out / "hardened")

    _print_stdout("4. Comparing both models under new universal and per-image attacks.")
    comparison = feint.compare(model, hardened, test, eps=EPS, seed=seed, **COMPARISON_ARGUMENTS)
    _print_stdout(f"   {comparison.finding()}")
    _print_stdout(f"   See {comparison.save(out / 'hardened')}")

    _print_stdout("5. A targeted attack on a photo (cat to daisy), robust to scaling and rotation (EOT).")
    _attack_photo(out / "photo", seed)
    _print_stdout(f"Report: {report_path}")


def _attack_photo(out: Path, seed: int) -> None:
    try:
        model = feint.load_model(PHOTO_MODEL)
    except feint.InputError:
        _print_stdout(f"   Skipped: {PHOTO_MODEL} could not be downloaded. This step needs the network.")
        return
    result = feint.attack(
        model, SAMPLES / "cat.jpg", eps=5 / 255, target="daisy", survive="scale,rotate", seed=seed
    )
    result.score(model, views=100, seed=seed)
    _print_stdout(f"   {result.finding()}")
    _print_stdout(f"   See {result.save(out)}")


def _print_stdout(line: str) -> None:
    print_line(line, sys.stdout)
