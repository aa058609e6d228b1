"""Seeding that preserves the caller's random state, and detection of generator use."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from feint.errors import check_counts

# Functions that read and write the state of one generator.
StateAccessors = tuple[Callable[[], Any], Callable[[Any], Any]]


@dataclass
class GeneratorWatch:
    """The states of some generators at one point in time."""

    accessors: list[StateAccessors]

    def __post_init__(self) -> None:
        self._states = [get_state() for get_state, _ in self.accessors]

    @property
    def were_used(self) -> bool:
        pairs = zip(self.accessors, self._states, strict=True)
        return not all(_are_states_equal(get_state(), state) for (get_state, _), state in pairs)

    def restore_states(self) -> None:
        for (_, set_state), state in zip(self.accessors, self._states, strict=True):
            set_state(state)


def watch_generators(modules: Sequence[nn.Module] = (), device: torch.device | None = None) -> GeneratorWatch:
    """Watch the global generators of torch, NumPy and Python, and those among the attributes of `modules`."""
    accessors: list[StateAccessors] = [
        (torch.get_rng_state, torch.set_rng_state),
        (np.random.get_state, np.random.set_state),
        (random.getstate, random.setstate),
    ]
    if device and device.type != "cpu":
        backend = torch.get_device_module(device)
        accessors.append(
            (lambda: backend.get_rng_state(device), lambda state: backend.set_rng_state(state, device))
        )
    values = list(chain.from_iterable(vars(module).values() for module in modules))
    # `isinstance` on each of a model's thousands of attributes would take as long as a forward pass.
    if types := {one for one in set(map(type, values)) if issubclass(one, _GENERATOR_TYPES)}:
        accessors += [_get_state_accessors(value) for value in values if type(value) in types]
    return GeneratorWatch(accessors)


@contextmanager
def seed_generators(
    seed: int, device: torch.device | None = None, modules: Sequence[nn.Module] = ()
) -> Iterator[None]:
    """Seed the global generators, then restore them and the generators that `modules` hold."""
    check_counts(minimum=0, seed=seed)
    watch = watch_generators(modules, device)
    try:
        reseed(seed, device)
        yield
    finally:
        watch.restore_states()


def reseed(seed: int, device: torch.device | None) -> None:
    """Seed the global generators. Call it only inside `seed_generators`."""
    torch.default_generator.manual_seed(int(seed))
    np.random.seed(int(seed) % 2**32)
    random.seed(int(seed))
    if device and device.type != "cpu":
        state = torch.Generator(device).manual_seed(int(seed)).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def seed_shard(seed: int, indices: torch.Tensor, device: torch.device) -> torch.Generator:
    """Inside `seed_generators`, seed a shard independently of the process and order in which it runs."""
    shard_seed = (int(seed) + int(indices[:1].sum())) % 2**63
    reseed(shard_seed, device)
    return create_generator(shard_seed)


def create_generator(seed: int, *stream: int) -> torch.Generator:
    """Return a CPU generator, whose samples are the same on every device. Each `stream` is independent."""
    check_counts(minimum=0, seed=seed)
    mixed = np.random.SeedSequence(int(seed), spawn_key=stream).generate_state(1)[0] if stream else seed
    return torch.Generator().manual_seed(int(mixed))


def select_generator(generator: torch.Generator, device: torch.device) -> torch.Generator:
    """Return the generator for a step's draws: on CUDA the device's global one, which a graph can replay."""
    return get_device_generator(device) or generator


def get_device_generator(device: torch.device) -> torch.Generator | None:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else None


def sample_uniform(generator: torch.Generator, *shape: int) -> torch.Tensor:
    """Sample from [0, 1) on the device of `generator`."""
    return torch.rand(shape, generator=generator, device=generator.device)


_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def _get_state_accessors(generator: Any) -> StateAccessors:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if isinstance(generator, random.SystemRandom):  # stateless: it counts as always used
        return object, lambda _: None
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _are_states_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_are_states_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, tuple) and not isinstance(first[-1], int):
        return all(map(_are_states_equal, first, second))
    if isinstance(first, torch.Tensor | np.ndarray):
        return bool((first == second).all())
    return bool(first == second)
