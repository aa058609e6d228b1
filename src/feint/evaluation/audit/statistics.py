"""The cost and the successes of each audit stage."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

from torch import Tensor

from feint.evaluation.audit.search_record import SearchRecord

# Maps the names in shards of version 0.1 to the current ones.
RENAMED_STAGES = {
    "Any class": "PGD",
    "Past thresholds": "PGD with BPDA",
    "Ranked targets": "MultiTargeted PGD",
    "Diverse restarts": "PGD with ODI",
    "Square": "Square Attack",
    "Earlier finds": "Known perturbations",
    "Last check": "Final verification",
}


@dataclass
class StageStatistics:
    """One row of `AuditResult.work`. The field names are stored keys."""

    stage: str
    images: int = 0  # one that the stage attacked again, or at another `eps`, counts again
    broken: int = 0
    forward_passes: int = 0  # in images
    backward_passes: int = 0
    seconds: float = 0.0


def sum_statistics(rows: Iterable[StageStatistics]) -> list[StageStatistics]:
    """Return one row per stage name."""
    totals: dict[str, StageStatistics] = {}
    for row in rows:
        name = RENAMED_STAGES.get(row.stage, row.stage)
        total = totals.setdefault(name, StageStatistics(name))
        for field in fields(row)[1:]:
            setattr(total, field.name, getattr(total, field.name) + getattr(row, field.name))
    return list(totals.values())


@contextmanager
def measure_stage(
    log: list[StageStatistics], name: str, record: SearchRecord, indices: Tensor
) -> Iterator[None]:
    """Append to `log` what the block costs, and how many of the images `indices` it breaks."""
    evaluator, start_time = record.evaluator, time.perf_counter()
    forward, backward = evaluator.forward_passes, evaluator.backward_passes
    yield
    passes = evaluator.forward_passes - forward, evaluator.backward_passes - backward
    broken_count = int(record.broken[indices].sum())
    log.append(StageStatistics(name, len(indices), broken_count, *passes, time.perf_counter() - start_time))
