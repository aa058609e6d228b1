"""The lifecycle that `universal` and `patch` share."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from feint.attacks.ensemble import create_ensemble
from feint.attacks.universal.objective import UniversalObjective, UniversalProblem
from feint.attacks.universal.presets import UniversalAttack
from feint.class_names import UNTARGETED, resolve_targets
from feint.errors import InputError
from feint.io.checkpoints import State, prefix_keys, select_prefix
from feint.io.directories import PathLike
from feint.jobs.lifecycle import Job
from feint.jobs.runner import StepStatus
from feint.limits import MAX_ARRAY_BYTES, check_bytes

MIN_TIMED_PIXELS = 10**8  # over all gradients; timing a pass for the estimate would slow a shorter job


def resolve_universal_targets(job: Job, target: Any, shape: torch.Size) -> Tensor:
    """Return the target of each perturbation of `shape`."""
    if not len(job.data):
        raise InputError("Universal perturbations and patches are optimized on images; data has none.")
    is_all = isinstance(target, str) and target.casefold() == "all"
    targets = torch.arange(len(job.classes)) if is_all else resolve_targets(target, job.classes)
    if not len(targets):
        raise InputError('target is an empty list; pass a class, "all", or None for an untargeted attack.')
    byte_count = 4 * len(targets) * shape.numel()
    check_bytes(f"{len(targets):,} perturbations", byte_count, MAX_ARRAY_BYTES, "Pass fewer targets.")
    return targets


def run_universal_attack(
    job: Job,
    attack: UniversalAttack,
    problem: UniversalProblem,
    settings: Mapping[str, Any],
    directory: PathLike | None,
    fingerprints: Iterable[Tensor | bytes],
) -> dict[str, Any]:
    """Run or resume `attack`, and return the fields of its result. `fingerprints` extend the run hash."""
    initial: Iterable[Tensor] = [] if isinstance(problem.init, str) else problem.init
    run = job.open_run(settings, directory, chain([problem.targets], initial, fingerprints))
    ensemble = create_ensemble(job.evaluators, job.data.get_sample())
    ensemble.prepare_gradients(attack.precision, 0.0 if attack.is_transfer else attack.smoothing)
    objective = UniversalObjective(attack, problem, ensemble, run.distributed)
    loop = objective.create_loop()
    if checkpoint := job.resume_state():
        objective.load_state(select_prefix(checkpoint, "task"))
        loop.load_state(select_prefix(checkpoint, "search"), job.evaluator.device)

    def get_state() -> State:
        return prefix_keys(task=objective.get_state(), search=loop.get_state())

    def iterate_steps() -> Iterator[StepStatus]:
        while len(loop.state):
            previous_count = loop.finished_count
            loop.run_step()
            completed = loop.finished_count + objective.estimate_progress(loop.state)
            yield StepStatus(completed, forces_checkpoint=loop.finished_count > previous_count)

    remaining_count, expected_seconds = loop.count - loop.finished_count, 0.0
    gradient_count = remaining_count * attack.schedule.expected_image_count / run.distributed.world_size
    if gradient_count * job.data.pixels.shape[1:].numel() > MIN_TIMED_PIXELS:
        expected_seconds = gradient_count * sum(evaluator.time_gradient() for evaluator in job.evaluators)
    job.run_steps(iterate_steps(), get_state, attack.application.description, loop.count, expected_seconds)
    return {
        "delta": objective.best_delta,
        "targets": [None if target == UNTARGETED else target for target in problem.targets.tolist()],
        "history": loop.get_history(),
        "used_fingerprints": job.data[objective.is_image_used].compute_fingerprints(),
        "settings": {**settings, **job.evaluator.get_metadata()},
        **job.get_result_fields(),
    }
