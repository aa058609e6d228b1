"""Compare training against one target class at a time with universal adversarial training."""

from experiment import EPS, Experiment
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import feint


def main(arguments=None):
    experiment = Experiment(__doc__, arguments)
    classes = range(max(2, experiment.scale_count(10)))
    schedules = {
        "Class 3 twice": [3, 3],
        "Each class once": list(classes),
        "Each class twice": [target for target in classes for _ in range(2)],
    }

    def score_model(model):
        return experiment.run_universal_attack(model).score(model, experiment.test)

    initial_score, panels = score_model(experiment.model), {}
    for title, targets in schedules.items():
        model, panels[title] = experiment.model, [("–", initial_score)]
        for seed, target in enumerate(targets):
            model = experiment.train_against_target(model, target, seed)
            panels[title].append((str(target), score_model(model)))
    steps = experiment.scale_count(200) * len(schedules["Each class twice"])
    hardened = feint.harden(experiment.model, experiment.train, eps=EPS, against="universal", steps=steps)
    panels["Interleaved"] = [("–", initial_score), ("all", score_model(hardened))]

    figure = Figure((11, 3.6), layout="constrained")
    widths = [len(rounds) + 0.6 for rounds in panels.values()]
    for axes, (title, rounds) in zip(figure.subplots(1, 4, width_ratios=widths), panels.items(), strict=True):
        _, final_score = rounds[-1]
        print(
            f"{title}: clean accuracy {final_score.clean_accuracy:.1%}, success rate {final_score.rate:.1%}"
        )
        columns = [score.success for _, score in rounds]
        image = axes.imshow(list(zip(*columns, strict=True)), cmap="Reds", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(rounds)), [name for name, _ in rounds])
        axes.set(yticks=range(10))
        axes.set_title(title, fontsize=10)
    figure.colorbar(image, label="Success rate", format=PercentFormatter(1))
    figure.supxlabel("The class that each round trained against", fontsize=10)
    figure.supylabel("The attacker's target", fontsize=10)
    figure.savefig(experiment.output_directory / "sequential-immunity.png", dpi=110)


if __name__ == "__main__":
    main()
