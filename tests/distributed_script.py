"""The program that each of two processes runs for `test_distributed`. It saves its outputs per rank."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch

import feint
from feint.cli.main import main
from feint.io.checkpoints import Checkpoint
from feint.training.schedule import Schedule

skip_reports = patch("feint.reporting.page.render", lambda _: "")
compute_lr = Schedule.compute_lr


def interrupt_second_half(schedule, start, end):
    if start >= 0.5:
        raise KeyboardInterrupt
    return compute_lr(schedule, start, end)


@skip_reports
def run_jobs(directory, out):
    model, data = feint.load_model(directory / "model"), feint.load_data("mnist-sample:test")
    sample, l2 = data[:33], {"eps": 2, "norm": "l2"}
    outputs = {
        "attack": feint.attack(model, data[:7], eps=0.1, steps=20, out=out / "attack").images,
        "one image": feint.attack(model, data[:1], eps=0.3).images,
        "no image": feint.audit(model, data[:0], eps=0.1).robust,
        "audit": feint.audit(model, data[:9], eps=0.08, out=out / "audit").robust,
        "many shards": feint.audit(model, data[:260], eps=0.6).correct,
        "universal": feint.universal(model, sample, **l2, steps=4, batch_size=3, out=out / "universal").delta,
        "idle process": feint.universal(model, sample, **l2, steps=3, batch_size=1).delta,
        "early stopping": feint.universal(model, data[:200], eps=0.4, target=3).delta,
        "patch": feint.patch(model, sample, size=6, target=3, steps=4).delta,
    }
    linear = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
    for parameter in linear.parameters():
        torch.nn.init.zeros_(parameter)
    outputs["trained"] = feint.train(linear, sample, steps=5, batch_size=8)[1].weight
    for against in ("universal", "per-image", "certified"):
        options = {"eps": 0.1, "against": against, "steps": 3, "batch_size": 8, "checkpoints": out / against}
        hardened = feint.harden(model, sample, **options)
        outputs[f"harden {against}"] = torch.cat(
            [value.flatten() for value in hardened.state_dict().values()]
        )
    options = {"eps": 0.1, "against": "universal", "steps": 6, "batch_size": 12, "lr": 1e-3}
    outputs["uninterrupted"] = feint.harden(linear, sample, **options)[1].weight
    with patch.object(Checkpoint, "is_due", lambda _: True):
        with patch.object(Schedule, "compute_lr", interrupt_second_half), suppress(KeyboardInterrupt):
            feint.harden(linear, sample, checkpoints=out / "resumed", **options)
        outputs["resumed"] = feint.harden(linear, sample, checkpoints=out / "resumed", **options)[1].weight
    outputs["timed"] = feint.harden(linear, sample, time_budget=600, **options)[1].weight
    feint.save_model(hardened, out / "hardened")
    return outputs


if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    outputs = run_jobs(directory, directory / "distributed")
    model, local_data = (
        feint.load_model(directory / "model"),
        feint.load_data("mnist-sample:test")[rank : rank + 1],
    )
    try:
        feint.attack(model, local_data, eps=0.3)
    except feint.InputError as error:
        outputs["error"] = str(error)
    with feint.alone():
        outputs["alone"] = feint.attack(model, local_data, eps=0.3).labels
    torch.save(outputs, directory / f"{rank}.pt")
    options = ["--data=mnist-sample", "--eps=0.3", "--count=3", "--json"]
    with skip_reports:
        main(["audit", f"--model={directory / 'model'}", f"--out={directory / 'command'}", *options])
