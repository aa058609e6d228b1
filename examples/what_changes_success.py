"""Sweep the hyperparameters of a universal attack, and show why class 1 is the hardest target."""

import torch
from experiment import EPS, Experiment
from matplotlib.figure import Figure

import feint

SWEEPS = {"eps": (0.1, 0.2, 0.3, 0.35, 0.45), "penalty": (0, 0.02, 0.1, 0.3, 1), "steps": (1, 3, 10, 30, 100)}


def plot_sweeps(experiment):
    model, test = experiment.model, experiment.test
    figure = Figure((10, 2.9), layout="constrained")
    for axes, (option, values) in zip(figure.subplots(1, 3, sharey=True), SWEEPS.items(), strict=True):
        scores = {
            str(value): experiment.run_universal_attack(model, **{option: value}).score(model, test)
            for value in values[: max(2, experiment.scale_count(len(values)))]
        }
        print(f"{option}:", ", ".join(f"{value} → {score.rate:.0%}" for value, score in scores.items()))
        axes.plot(list(scores), [score.rate for score in scores.values()], "o-", label="Mean of all targets")
        axes.plot([score.success[1] for score in scores.values()], "o-", label="Target 1")
        axes.set(xlabel=option, ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter("{x:.0%}")
    figure.axes[0].set_ylabel("Success rate")
    figure.axes[0].legend(frameon=False)
    figure.savefig(experiment.output_directory / "what-changes-success.png", dpi=110)


def print_per_image_cost(experiment):
    result = feint.attack(experiment.model, experiment.test[: experiment.scale_count(200)], eps=EPS, target=3)
    gradient_count = (result.history.steps - 1)[~result.already].float().mean()
    print(f"Per-image attack, target 3: {result.rate:.0%} after {gradient_count:.1f} gradients each")


def print_success_by_ink(experiment):
    """A perturbation can add strokes anywhere, but can only fade existing ones."""
    model, test = experiment.model, experiment.test
    result, pixel_sums = experiment.run_universal_attack(model), test.images.sum((1, 2, 3))
    for target in range(10):
        is_other_class = test.labels != target
        images = test.images[is_other_class][pixel_sums[is_other_class].argsort()]
        with torch.no_grad():
            success = (model(result.apply(images, row=target)).argmax(1) == target).float()
        least_ink, _, most_ink = map(torch.mean, success.tensor_split(3))
        print(
            f"Target {target} has a mean pixel sum of {pixel_sums[~is_other_class].mean():.0f}: "
            f"success rate {success.mean():.0%}, {least_ink:.0%} on the third of digits with the least ink, "
            f"and {most_ink:.0%} on the third with the most"
        )


def main(arguments=None):
    experiment = Experiment(__doc__, arguments)
    plot_sweeps(experiment)
    print_per_image_cost(experiment)
    print_success_by_ink(experiment)


if __name__ == "__main__":
    main()
