"""Resumable work in one or several processes: shards or steps, and the final save."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from feint.data.dataset import Data
from feint.distributed import DistributedContext, get_distributed_context
from feint.io.checkpoints import Checkpoint, State, remove_checkpoint
from feint.io.directories import PathLike, write_directory_atomically
from feint.jobs.context import Run
from feint.jobs.sharding import MergedShards, ShardExecutor, ShardOutput
from feint.progress import ProgressCallback, track_progress
from feint.results import FileWriter, Result
from feint.rng import seed_shard

ResultT = TypeVar("ResultT", bound=Result)


class StepStatus(NamedTuple):
    """What a step loop yields after each step."""

    completed: float  # in the unit of `total` in `run_steps`
    forces_checkpoint: bool = False


@dataclass(kw_only=True)
class JobRunner:
    """The part of a job that needs no `Evaluator`.

    Attributes:
        data: The validated images and labels.
        device: Where the model runs.
        run: The checkpoint and the processes, which `join_run` sets.
    """

    data: Data
    device: torch.device
    seed: int
    progress: bool
    start_time: float
    run: Run = field(default_factory=lambda: Run(DistributedContext()))
    _shard_executor: ShardExecutor | None = None
    _next_shard: tuple[Tensor, Future[Data]] | None = None

    @property
    def seconds(self) -> float:
        """The elapsed time, including the time that a resumed run spent before its checkpoint."""
        return time.perf_counter() - self.start_time

    def join_run(
        self, compute_hash: Callable[[], str], directory: PathLike | None, probe: Tensor, tolerance: float
    ) -> Run:
        """Join the other processes, open the checkpoint in `directory`, and set and return `run`.

        `compute_hash` is called only if the hash is needed. `Checkpoint` describes `probe` and `tolerance`.
        """
        distributed, name, checkpoint = get_distributed_context(), "", None
        if directory is not None or distributed.world_size > 1:
            name = compute_hash()
            distributed.check_same_run(name)
        if directory is not None:
            checkpoint = Checkpoint(directory, name, probe, tolerance)
            distributed.run_and_broadcast(checkpoint.check_directory)
        self.run = Run(distributed, name, checkpoint)
        return self.run

    def load_shard(self, indices: Tensor) -> Data:
        """Return a shard's images in memory. For an accelerator, the next shard is then read in a thread."""
        prefetched, self._next_shard = self._next_shard, None
        if prefetched and torch.equal(prefetched[0], indices):
            shard = prefetched[1].result()
        else:
            shard = self.data[indices].load_into_memory()
        upcoming = self._shard_executor.next_indices if self._shard_executor else None
        if upcoming is not None and self.device.type != "cpu":
            reader = ThreadPoolExecutor(1)
            self._next_shard = upcoming, reader.submit(self.data[upcoming].load_into_memory)
            reader.shutdown(wait=False)
        return shard

    def map_shards(
        self,
        process_shard: Callable[[Tensor, torch.Generator, ProgressCallback], ShardOutput],
        shard_size: int,
        description: str,
        *,
        indices: Tensor | None = None,
        stage: int = 0,
    ) -> MergedShards:
        """Process the images in checkpointed shards, which the processes divide among them.

        Args:
            process_shard: Takes the shard's image indices, its generator, and a callback for the completed
                fraction. The global generators are seeded per shard too.
            shard_size: The maximum number of images in a shard.
            description: The label of the progress bar.
            indices: For a later `stage`, the images to process again.
            stage: A later stage replaces an image's earlier output, unless its column "kept" is false.

        Returns:
            The outputs of all stages up to `stage`, in image order, on every process.
        """
        if self._shard_executor is None:
            self._shard_executor = ShardExecutor(self.run)
            self.start_time -= self._shard_executor.resumed_seconds

        def process_seeded_shard(indices: Tensor, report_progress: ProgressCallback) -> ShardOutput:
            generator = seed_shard(self.seed, indices, self.device)
            return process_shard(indices, generator, report_progress)

        indices = torch.arange(len(self.data)) if indices is None else indices
        return self._shard_executor.map_shards(
            indices, shard_size, process_seeded_shard, description, self.progress, stage
        )

    def resume_state(self) -> State | None:
        """Return the state that `run_steps` last checkpointed, on every process, or None. Call it once."""
        checkpoint = self.run.checkpoint
        state = self.run.distributed.run_and_broadcast(checkpoint.read_state) if checkpoint else None
        if state:
            self.start_time -= float(state.get("seconds", 0))
        return state

    def run_steps(
        self,
        steps: Iterable[StepStatus],
        get_state: Callable[[], State | None],
        description: str,
        total: float,
        expected_seconds: float = 0.0,
        *,
        gathers_state: bool = False,
    ) -> None:
        """Run a step loop, with a progress bar and periodic checkpoints. Restore `resume_state()` first.

        Args:
            steps: A generator that takes one step per item.
            get_state: Returns the state to checkpoint, or None to skip it. Only the main process calls it.
            description: The label of the progress bar.
            total: The last value of `StepStatus.completed`.
            expected_seconds: The estimated duration, for the warning about a long run.
            gathers_state: `get_state` is a collective call, so every process makes it.
        """
        checkpoint, distributed = self.run.checkpoint, self.run.distributed
        with track_progress(description, total, self.progress, expected_seconds) as report_progress:
            for status in steps:
                if checkpoint and (gathers_state or distributed.is_main_process):
                    is_due = (
                        distributed.run_and_broadcast(checkpoint.is_due)
                        if gathers_state
                        else checkpoint.is_due()
                    )
                    state = get_state() if is_due or status.forces_checkpoint else None
                    if state and distributed.is_main_process:
                        checkpoint.write_state(state | {"seconds": torch.tensor(self.seconds)})
                report_progress(status.completed)

    def finalize_result(self, result: ResultT, out: PathLike | None) -> ResultT:
        """Save `result` to `out`, if given. Any save is by the main process.

        It deletes the checkpoint, unless a shard is incomplete.
        """
        distributed, checkpoint = self.run.distributed, self.run.checkpoint
        is_complete = self._shard_executor is None or self._shard_executor.is_complete
        checkpoint_directory = checkpoint.directory if checkpoint and is_complete else None
        result.set_writer(partial(_write_run_output, distributed.is_main_process, checkpoint_directory))
        return save_in_all_processes(result, out)


def save_in_all_processes(result: ResultT, out: PathLike | None) -> ResultT:
    """Save a finalized result to `out`, if given, and let every process read its images from there."""
    if out is not None:
        distributed = get_distributed_context()
        vars(result).update(
            distributed.run_and_broadcast(lambda: result.open_saved_images(result.save(out).parent))
        )
    return result


def _write_run_output(
    is_main_process: bool, checkpoint_directory: Path | None, directory: Path, write_files: FileWriter
) -> bool:
    if not is_main_process:
        return False
    # Stage inside the checkpoint, so that removing it also removes the files of a killed save.
    is_inside = checkpoint_directory is not None and checkpoint_directory.parent == directory.absolute()
    with write_directory_atomically(directory, checkpoint_directory if is_inside else None) as staging:
        write_files(staging)
    if checkpoint_directory:
        remove_checkpoint(checkpoint_directory)
    return True
