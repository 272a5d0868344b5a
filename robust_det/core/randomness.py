"""Random streams that depend on a seed and an image, and leave the global state alone."""

import hashlib
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")
Result = TypeVar("Result")
# The calls that must agree. With 8, a step that runs half the time is missed once in 128. Code that is
# seen to draw random numbers gets 64, so that one that runs a tenth of the time is missed once in 800.
_PROBES = 8
_PROBES_IF_IT_DRAWS = 64

GLOBAL_STATE = threading.RLock()
"""Held while the global generators are seeded, so that threads do not draw from each other's."""
_RESTORERS: list[Callable[[], None]] = []
"""One stack for all threads, so that whichever leaves last puts back the caller's own state."""


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


def image_seed(image: Tensor, *parts: object) -> int:
    """Derive a seed from the 8-bit pixels. The sum is an integer, so every device and thread count agrees."""
    levels = (image.detach() * 255).round().long()
    return derive_seed(tuple(image.shape), int((levels * levels).sum()), *parts)


def image_generator(image: Tensor, *parts: object) -> torch.Generator:
    return torch.Generator(image.device).manual_seed(image_seed(image, *parts))


@contextmanager
def kept_torch_state(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed the global generators for code that takes no generator, then put them back."""
    with GLOBAL_STATE, seeded_unlocked(seed, torch.device(device)):
        yield


@contextmanager
def seeded_unlocked(seed: int, device: torch.device) -> Iterator[None]:
    """Seed like `seeded`, but release the lock, since a user's code may start threads that need it."""
    with GLOBAL_STATE:
        _RESTORERS.append(saved_state(device))
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in _generators(device):
            generator.manual_seed(seed)
    try:
        yield
    finally:
        with GLOBAL_STATE:
            _RESTORERS.pop()()


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index or 0]]


def saved_state(device: torch.device) -> Callable[[], None]:
    """Return a function that puts the global generators back into their present state."""
    generators = _generators(device)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_states = [generator.get_state() for generator in generators]

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)

    return restore


def varies(call: Callable[[], T], same: Callable[[T, T], bool], device: torch.device) -> bool:
    """Check whether a function's result changes from call to call, under other seeds."""

    def run(function: Callable[[], Result], seed: int) -> tuple[Result, object]:
        with seeded(seed, device):
            result = function()
            generators = (
                generator.get_state().numpy().tobytes() for generator in _generators(device)
            )
            return result, (random.random(), np.random.random(), *generators)

    first, state = run(call, 0)
    count = _PROBES if state == run(lambda: None, 0)[1] else _PROBES_IF_IT_DRAWS
    return any(not same(first, run(call, seed)[0]) for seed in range(1, count))
