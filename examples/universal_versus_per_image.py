"""Measure universal and per-image adversarial training under both kinds of attack."""

from experiment import EPS, Experiment

import feint


def main(arguments=None):
    experiment = Experiment(__doc__, arguments)
    standard, train, scale_count = experiment.model, experiment.train, experiment.scale_count
    models = {
        "Standard": standard,
        "Universal": feint.harden(standard, train, eps=EPS, against="universal", steps=scale_count(1500)),
        "Per-image": feint.harden(standard, train, eps=0.3, against="per-image", steps=scale_count(1000)),
    }
    subset = experiment.test[: scale_count(200)]
    for title, model in models.items():
        score = experiment.run_universal_attack(model, target=None).score(model, experiment.test)
        cells = [f"universal {min(score.accuracy):.1%}"]
        for eps in (0.1, 0.2, 0.3):
            result = feint.attack(model, subset, eps=eps, quantize=False, init="random")
            cells.append(f"per-image at {eps} at most {(~result.success).float().mean():.1%}")
        print(f"{title}: robust accuracy", ", ".join(cells))


if __name__ == "__main__":
    main()
