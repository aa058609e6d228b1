"""Atomically written checkpoints, from which the same call resumes after an interruption."""

import os
import shutil
import time
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from feint.errors import InputError, wrap_input_errors
from feint.io.directories import PathLike, check_writable
from feint.io.lazy_array import Pixels
from feint.io.tensor_files import read_tensors, write_tensors

FORMAT = 1
MIN_INTERVAL_SECONDS = 10.0
MIN_INTERVAL_RATIO = 20  # the interval is at least this multiple of the last write's duration

State = dict[str, Tensor]


class Checkpoint:
    """A step loop replaces one `file`; a sharded job adds one file per shard to `directory`.

    `run_hash` cannot cover the model's code, so `probe_logits` are stored too, and must match within
    `tolerance` on resuming.
    """

    def __init__(self, parent: PathLike, run_hash: str, probe_logits: Tensor, tolerance: float) -> None:
        self.directory = get_checkpoint_directory(parent, run_hash)
        self.file = get_checkpoint_file(parent, run_hash)
        self._probe_logits, self._tolerance = probe_logits, tolerance
        self._due_time = time.monotonic() + MIN_INTERVAL_SECONDS

    def check_directory(self) -> None:
        check_writable(self.directory.parent)
        others = (
            path for path in self.directory.parent.glob("checkpoint-*") if path.stem != self.directory.name
        )
        if other := next(others, None):
            warnings.warn(
                f"{other} is from a run with another model, data or settings. It is ignored.", stacklevel=2
            )

    def read_state(self, file: Path | None = None, excluded_prefixes: Collection[str] = ()) -> State | None:
        if not (file := file or self.file).exists():
            return None
        state = read_tensors(file, excluded_prefixes)
        if state["format"] > FORMAT:
            raise InputError(f"{file} is from a newer feint. Upgrade feint, or delete it to restart.")
        stored, current = state.get("answers", self._probe_logits), self._probe_logits
        if stored.shape != current.shape or not torch.allclose(stored, current, 0, self._tolerance):
            raise InputError(
                "The model has the same weights as when the run began, but returns different outputs. "
                f"To restart, delete {file if file == self.file else self.directory}."
            )
        return state

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_time

    def write_state(self, state: Mapping[str, Pixels], file: Path | None = None) -> None:
        start_time, file = time.monotonic(), file or self.file
        partial = file.with_suffix(".partial")
        with wrap_input_errors(f"Cannot write {file}", "Free some space; the same command then resumes."):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(partial, {**state, "format": torch.tensor(FORMAT), "answers": self._probe_logits})
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(file)
        now = time.monotonic()
        self._due_time = now + max(MIN_INTERVAL_SECONDS, MIN_INTERVAL_RATIO * (now - start_time))


def get_checkpoint_directory(parent: PathLike, run_hash: str) -> Path:
    return Path(parent).expanduser().absolute() / f"checkpoint-{run_hash}"


def get_checkpoint_file(parent: PathLike, run_hash: str) -> Path:
    return get_checkpoint_directory(parent, run_hash).with_suffix(".safetensors")


def has_checkpoints(parent: PathLike) -> bool:
    return any(Path(parent).expanduser().glob("checkpoint-*"))


def remove_checkpoint(directory: Path) -> None:
    for suffix in (".safetensors", ".partial"):
        directory.with_suffix(suffix).unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)


def prefix_keys(**parts: Mapping[str, Tensor]) -> State:
    return {f"{name}/{key}": tensor for name, part in parts.items() for key, tensor in part.items()}


def select_prefix(state: State, name: str) -> State:
    return {key.removeprefix(f"{name}/"): value for key, value in state.items() if key.startswith(f"{name}/")}
