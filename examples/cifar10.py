"""Train `small-resnet` on CIFAR-10, attack it with universal perturbations, and harden it."""

import argparse
from pathlib import Path

import feint

EPS = 16 / 255


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="cifar10, or a source with train and test splits")
    parser.add_argument("--out", type=Path, default=Path("cifar10-run"))
    parser.add_argument("--steps", type=int, default=800, help="for training, and again for hardening")
    options = parser.parse_args(arguments)
    train, test = (feint.load_data(options.data, split=split) for split in ("train", "test"))

    model = feint.train(feint.load_model("small-resnet"), train, steps=options.steps)
    print(feint.evaluate(model, test).finding())

    attack_options = {"eps": EPS, "target": "all", "steps": max(1, options.steps // 8)}
    result = feint.universal(model, train, **attack_options)
    result.score(model, test).save(options.out / "before")
    print(result.finding())

    hardened = feint.harden(model, train, eps=EPS, against="universal", steps=options.steps)
    feint.save_model(hardened, options.out / "hardened")
    result = feint.universal(hardened, train, **attack_options)
    result.score(hardened, test).save(options.out / "after")
    print(result.finding())


if __name__ == "__main__":
    main()
