"""Sharded execution: memory holds one shard, an interruption loses one, and processes divide them."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_type_hints

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.io.checkpoints import select_prefix
from feint.io.lazy_array import LazyArray, Pixels, VersionedFile
from feint.io.records import deserialize_record, get_stored_key, serialize_record
from feint.io.tensor_files import open_lazy_array, read_bytes
from feint.jobs.context import Run
from feint.progress import ProgressCallback, track_progress

Record = TypeVar("Record")

MAX_SHARD_PIXELS = 1 << 22


@dataclass(frozen=True)
class ShardOutput:
    """What a job computed for one shard. The stored keys of the records' fields are checkpoint keys.

    Attributes:
        columns: A dataclass with one entry per image in each field. A field annotated `Pixels` stays on disk
            if there is a checkpoint; the others are tensors, or None. Unequal widths are padded with NaN.
        metadata: A dataclass of JSON values about the whole shard, or None.
        files: One item per image, or none. With a checkpoint they are bytes, and merge as readers of them.
        is_complete: False if the work stopped early. It is then not stored, so a resumed run repeats it.
    """

    columns: Any
    metadata: Any = None
    files: list[Any] = field(default_factory=list)
    is_complete: bool = True


@dataclass(frozen=True)
class MergedShards:
    """The outputs of all shards, in image order."""

    _columns: dict[str, Pixels]
    _metadata: list[dict[str, Any]]
    files: list[Any]

    def get_columns(self, record_type: type[Record]) -> Record:
        record: Record = deserialize_record(record_type, {key: key for key in self._columns}, self._columns)
        return record

    def get_metadata(self, record_type: type[Record]) -> list[Record]:
        return [deserialize_record(record_type, metadata, {}) for metadata in self._metadata]


class _Shard(NamedTuple):
    """A serialized `ShardOutput`, by stored key."""

    indices: Tensor
    columns: dict[str, Tensor]
    images: dict[str, Pixels]
    files: list[Any]
    metadata: dict[str, Any]
    is_complete: bool = True


class ShardExecutor:
    """Runs, checkpoints and merges the shards of one run. `JobRunner.map_shards` describes the arguments.

    Attributes:
        next_indices: The images of this process's next shard, if they are known.
    """

    def __init__(self, run: Run) -> None:
        self.distributed, self.checkpoint = run.distributed, run.checkpoint
        self._shards: dict[tuple[int, int], _Shard] = {}  # by stage and first index; on the main process
        self.resumed_seconds = self.distributed.run_and_broadcast(self._resume_shards)
        self.next_indices: Tensor | None = None

    @property
    def is_complete(self) -> bool:
        return all(shard.is_complete for shard in self._shards.values())

    def map_shards(
        self,
        indices: Tensor,
        shard_size: int,
        process_shard: Callable[[Tensor, ProgressCallback], ShardOutput],
        description: str,
        progress: bool,
        stage: int,
    ) -> MergedShards:
        """Assign `indices` round-robin, so that a class-sorted dataset gives similar shards."""
        distributed, world_size = self.distributed, self.distributed.world_size
        shard_count = world_size * math.ceil(len(indices) / (shard_size * world_size))
        finished = distributed.run_and_broadcast(
            lambda: [shard.indices for key, shard in self._shards.items() if key[0] == stage]
        )
        is_pending = ~torch.isin(indices, torch.cat([indices[:0], *finished]))
        assigned = (
            indices[first::shard_count][is_pending[first::shard_count]] for first in range(shard_count)
        )
        # An empty dataset gets one empty shard, which gives the outputs their shapes.
        tasks = list(filter(len, assigned)) if len(indices) or finished else [indices]

        def run_task(task: int) -> _Shard:
            start_time = time.perf_counter()
            self.next_indices = tasks[task + 1] if world_size == 1 and task + 1 < len(tasks) else None
            output = process_shard(tasks[task], lambda fraction: report_progress(task + fraction))
            return _serialize_shard(tasks[task], output, (time.perf_counter() - start_time) / world_size)

        with track_progress(description, len(tasks), progress) as report_progress:
            distributed.dispatch_tasks(len(tasks), run_task, partial(self._store_shard, stage))
        return distributed.run_and_broadcast(partial(self._merge_shards, stage))

    def _store_shard(self, stage: int, shard: _Shard) -> None:
        first_index = int(shard.indices[:1].sum())
        if self.checkpoint and shard.is_complete:
            file = self.checkpoint.directory / f"{stage}-{first_index}.safetensors"
            metadata = shard.metadata | {"images": list(shard.images), "files": list(map(len, shard.files))}
            encoded = _as_tensor(json.dumps(metadata).encode())
            state: dict[str, Pixels] = {"rows": shard.indices, "facts": encoded}
            state |= {f"columns/{key}": values for key, values in shard.columns.items()}
            state |= {f"images/{key}": values for key, values in shard.images.items()}
            state |= {"files": _as_tensor(b"".join(shard.files))} if shard.files else {}
            self.checkpoint.write_state(state, file)
            shard = self._read_shard(file)
        self._shards[stage, first_index] = shard

    def _resume_shards(self) -> float:
        for file in self.checkpoint.directory.glob("[0-9]*-[0-9]*.safetensors") if self.checkpoint else ():
            stage, first_index = map(int, file.stem.split("-"))
            self._shards[stage, first_index] = self._read_shard(file)
        return float(sum(shard.metadata["seconds"] for shard in self._shards.values()))

    def _read_shard(self, file: Path) -> _Shard:
        state = self.checkpoint and self.checkpoint.read_state(file, ("images/", "files"))
        assert state
        metadata, source = json.loads(state["facts"].numpy().tobytes()), VersionedFile(file)
        images: dict[str, Pixels] = {
            key: open_lazy_array(file, f"images/{key}") for key in metadata["images"]
        }
        spans = pairwise(accumulate(metadata["files"], initial=0))
        files = [partial(read_bytes, source, "files", *span) for span in spans]
        return _Shard(state["rows"], select_prefix(state, "columns"), images, files, metadata)

    def _merge_shards(self, last_stage: int) -> MergedShards:
        shards = [self._shards[key] for key in sorted(self._shards) if key[0] <= last_stage]
        image_count = sum(len(shard.indices) for (stage, _), shard in self._shards.items() if stage == 0)
        # Per image: its shard, its row in that shard, and its row in the concatenation of all shards.
        shard_indices, rows, order = torch.empty(3, image_count, dtype=torch.long)
        offset = 0
        for shard_index, shard in enumerate(shards):
            kept = shard.columns.get("kept", torch.ones_like(shard.indices)).nonzero()[:, 0]
            indices = shard.indices[kept]
            shard_indices[indices], rows[indices], order[indices] = shard_index, kept, offset + kept
            offset += len(shard.indices)
        first, locations = shards[0], list(zip(shard_indices.tolist(), rows.tolist(), strict=True))
        columns: dict[str, Pixels] = {
            key: _concatenate_padded([shard.columns[key] for shard in shards])[order] for key in first.columns
        }
        for key, images in first.images.items():
            read_rows = partial(_gather_rows, [shard.images[key] for shard in shards], locations)
            merged = LazyArray(read_rows, torch.arange(image_count), images.shape[1:], images.dtype)
            columns[key] = merged if self.checkpoint else images if len(shards) == 1 else merged[:]
        files = [shards[index].files[row] for index, row in locations] if first.files else []
        return MergedShards(columns, [shard.metadata for shard in shards], files)


def _serialize_shard(indices: Tensor, output: ShardOutput, seconds: float) -> _Shard:
    metadata = (serialize_record(output.metadata, {}) or {}) | {"seconds": seconds}
    shard = _Shard(indices, {}, {}, output.files, metadata, output.is_complete)
    annotations = get_type_hints(type(output.columns))
    for column in fields(output.columns):
        if (values := getattr(output.columns, column.name)) is not None:
            group = shard.images if annotations[column.name] == Pixels else shard.columns
            group[get_stored_key(column)] = values
    return shard


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _concatenate_padded(parts: list[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:  # curves differ in length
        width = max(part.shape[1] for part in parts)
        parts = [F.pad(part, (0, width - part.shape[1]), value=torch.nan) for part in parts]
    return torch.cat(parts)


def _gather_rows(parts: list[Pixels], locations: list[tuple[int, int]], indices: list[int]) -> Tensor:
    """Read images by index, with one read per shard."""
    requests = defaultdict(list)
    for position, index in enumerate(indices):
        shard_index, row = locations[index]
        requests[shard_index].append((position, row))
    images = torch.empty(len(indices), *parts[0].shape[1:], dtype=parts[0].dtype)
    for shard_index, pairs in requests.items():
        positions, rows = torch.tensor(pairs).T
        images[positions] = parts[shard_index][rows]
    return images
