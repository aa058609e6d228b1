"""Universal perturbations from several restarts, as an evaluation needs them."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from feint.attacks.universal.api import universal
from feint.attacks.universal.result import UniversalResult
from feint.data.dataset import Data
from feint.rng import create_generator
from feint.threat_models import ThreatModel

MAX_TARGET_COUNT = 10
MAX_SEARCH_IMAGES = 2000
MAX_SELECTION_IMAGES = 800
BATCH_SIZE = 16
DEFAULT_RESTARTS, DEFAULT_STEPS = 4, 200
# A hardened model may resist only the attack that it was trained on, so the restarts differ in method, step
# size (a multiple of eps) and initialization.
RESTART_SETTINGS = (
    ("auto", 1.0, "random"),
    ("adam", 0.06, "zero"),
    ("auto", 0.1, "zero"),
    ("auto", 0.3, "random"),
)
REFINEMENT_STEP_SIZE = 0.15


class _Restart(NamedTuple):
    """A search's result, and per target how many selection images it fools and leaves correct."""

    result: UniversalResult
    success_counts: Tensor
    correct_counts: Tensor


@dataclass(frozen=True)
class UniversalSearch:
    """Optimizes on a fifth of `data`, which has no training images, and scores on the rest."""

    data: Data
    class_count: int
    eps: float
    threat_model: ThreatModel
    seed: int
    progress: bool
    restarts: int = DEFAULT_RESTARTS
    steps: int = DEFAULT_STEPS

    def split_data(self) -> tuple[Data, Data]:
        """Return the images to score on and the images to optimize on."""
        data = self.data.drop_files()  # their resize would weaken the attack
        return data.split(self.seed, MAX_SEARCH_IMAGES)

    def find_strongest(
        self, model: nn.Module, transferred: Tensor | None = None, checkpoints: Path | None = None
    ) -> UniversalResult:
        """Return the best restart per target, refined and scored. The last perturbation is untargeted.

        The first restart begins at another model's `transferred` perturbations, to bypass masked gradients.
        """
        scoring_data, search_data = self.split_data()
        classes = torch.randperm(self.class_count, generator=create_generator(self.seed))[:MAX_TARGET_COUNT]

        def run_restart(index: int, method: str, step_size: float, init: str | Tensor) -> _Restart:
            result = universal(
                model,
                search_data,
                eps=self.eps,
                norm=self.threat_model,
                target=[*sorted(classes.tolist()), None],
                method=method,
                init=transferred if transferred is not None and index == 0 else init,
                lr=step_size * self.eps,
                steps=self.steps,
                batch_size=BATCH_SIZE,
                seed=create_generator(self.seed, index).initial_seed(),
                checkpoints=checkpoints and checkpoints / f"noise-{index}",
                progress=self.progress,
            )
            # Restarts are selected on the search's own images, so that the final score stays held out.
            score = replace(result, used_fingerprints=result.used_fingerprints[:0]).score(
                model, search_data[:MAX_SELECTION_IMAGES], include_training=True, progress=self.progress
            )
            counts = ([rate.hits for rate in rates] for rates in (score.success, score.accuracy))
            return _Restart(result, *map(torch.tensor, counts))

        settings = zip(range(self.restarts), itertools.cycle(RESTART_SETTINGS))
        best = _select_best([run_restart(index, *setting) for index, setting in settings])
        init = best.result.delta.clone()
        init[-1] = init[best.correct_counts.argmin()]  # a targeted perturbation often lowers accuracy most
        best = _select_best([best, run_restart(self.restarts, "auto", REFINEMENT_STEP_SIZE, init)])
        result = replace(best.result, used_fingerprints=search_data.compute_fingerprints())
        result.score(model, scoring_data, include_training=True, seed=self.seed, progress=self.progress)
        if len(classes) < self.class_count:
            count = f"{len(classes)} of the {self.class_count:,} classes"
            result.add_notes([f"Universal perturbations targeted {count}, sampled at random."])
        return result


def _select_best(restarts: list[_Restart]) -> _Restart:
    """Select per target. The later restart wins a tie."""
    rows = [(result.delta, successes, correct) for result, successes, correct in reversed(restarts)]
    delta, success_counts, correct_counts = map(torch.stack, zip(*rows, strict=True))
    best = success_counts.argmax(0), torch.arange(success_counts.shape[1])
    result = replace(restarts[-1].result, delta=delta[best])
    return _Restart(result, success_counts[best], correct_counts[best])
