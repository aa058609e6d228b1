"""The run hash, which identifies a run's checkpoint and shows that all processes have the same inputs."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from feint.data.dataset import Data
from feint.distributed import DistributedContext
from feint.io.checkpoints import Checkpoint
from feint.io.lazy_array import LazyArray, iterate_blocks
from feint.jobs.fingerprint import get_tensor_bytes
from feint.models.classifier import Classifier


@dataclass(frozen=True)
class Run:
    """The processes and the checkpoint of a job. `name` is the run hash, if either needs it."""

    distributed: DistributedContext
    name: str = ""
    checkpoint: Checkpoint | None = None


def compute_run_hash(
    classifiers: Sequence[tuple[Classifier, list[str]]],
    data: Data,
    settings: Mapping[str, Any],
    extra: Iterable[Tensor | bytes],
) -> str:
    """Hash the models with their classes, and the other inputs.

    The value names stored checkpoints, so it must not change between versions.
    """
    models, tensors = [], list[Tensor]()
    for classifier, classes in classifiers:
        # "Opaque" is the name of `CallableAdapter` in format 1.
        description = re.sub(r"0x[0-9a-f]+", "", repr(classifier)).replace("CallableAdapter", "Opaque")
        models.append((description, classifier.preprocessing, classes))
        tensors += [*classifier.parameters(), *classifier.buffers()]
    tensors += [torch.tensor(data.pixels.shape), torch.empty(0) if data.labels is None else data.labels]
    has_fingerprints = isinstance(data.pixels, LazyArray) and data.pixels.dtype == torch.uint8
    images = [data.compute_fingerprints()] if has_fingerprints else iterate_blocks(data.pixels)
    digest = hashlib.sha256(json.dumps([settings, models], sort_keys=True, default=str).encode())
    for part in chain(tensors, images, extra):
        digest.update(get_tensor_bytes(part) if isinstance(part, Tensor) else part)
    return digest.hexdigest()[:16]
