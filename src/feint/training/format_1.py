"""Migration of training checkpoints from feint 0.1.0. Such a run finishes with its own defaults."""

from dataclasses import replace

import torch
from torch import nn

from feint.io.checkpoints import State, prefix_keys, select_prefix
from feint.training.config import TrainingConfig
from feint.training.hardening_plan import HardeningArguments
from feint.training.loop import TrainingLoop
from feint.training.recipes import CERTIFIED_RECIPE, Recipe

FORMAT_1_RECIPES = {
    "universal": Recipe(epochs=8, attack_steps=1),
    "per-image": Recipe(epochs=10, method="pgd"),
    "certified": CERTIFIED_RECIPE,
}
FORMAT_1_SETTINGS = ("against", "eps", "norm", "method", "steps", "attack steps", "lr", "batch_size", "seed")


def build_format_1_configs(
    arguments: HardeningArguments, model: nn.Module, image_count: int
) -> list[TrainingConfig]:
    """Return the run that feint 0.1.0 would start, unless it has no such arguments."""
    later_arguments = (
        "beta",
        "time_budget",
        "optimizer",
        "weight_decay",
        "weight_average",
        "augment",
        "validation",
    )
    if any(getattr(arguments, name) is not None for name in later_arguments):
        return []
    config = arguments.build_config(FORMAT_1_RECIPES[arguments.against], model, image_count)
    return [replace(config, settings={key: config.settings[key] for key in FORMAT_1_SETTINGS})]


def migrate_state(state: State, loop: TrainingLoop) -> State:
    """Return `state` with the current keys. A perturbation pool restarts, as its rows do every few steps."""
    if "optimizer" in state:
        return state
    (adam,) = loop.optimizer.optimizers
    for index, weight in enumerate(loop.optimizer.weights):
        # Fused Adam requires its state to have the weight's memory format.
        adam.state[weight] = {
            name: saved if name == "step" else torch.empty_like(weight).copy_(saved)
            for name, saved in select_prefix(state, f"adam{index}").items()
        }
    method, monitor = select_prefix(state, "method"), loop.monitor.get_state() if loop.monitor else {}
    if "numbers" in method:
        attack_steps, monitor["best accuracy"], monitor["best step"] = method["numbers"]
        monitor |= prefix_keys(best=select_prefix(method, "best"))
        state = state | {
            f"method{rank}/attack steps": attack_steps for rank in range(loop.distributed.world_size)
        }
    clock = torch.tensor([len(state["curve"]) / loop.schedule.steps, 0], dtype=torch.float64)
    defaults = {
        "optimizer": loop.optimizer.get_state(),
        "clock": clock,
        "fingerprints": loop.batches.fingerprints,
    }
    return defaults | prefix_keys(monitor=monitor) | state
