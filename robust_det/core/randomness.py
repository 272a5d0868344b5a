"""Random streams that depend on a seed and an image, and leave the global state alone."""

import hashlib
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

GLOBAL_STATE = threading.RLock()
"""Held while the global generators are seeded, so that threads do not draw from each other's."""
_RESTORERS: list[Callable[[], None]] = []
"""One stack for all threads, so that whichever leaves last puts back the caller's own state."""


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


def image_seed(image: Tensor, *parts: object) -> int:
    """A seed from the 8-bit pixels. The sum is an integer, so every device and thread count agrees."""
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
    """For a user's code, which may start threads that need the lock."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index or 0])
    with GLOBAL_STATE:
        _RESTORERS.append(_restorer(generators))
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in generators:
            generator.manual_seed(seed)
    try:
        yield
    finally:
        with GLOBAL_STATE:
            _RESTORERS.pop()()


def _restorer(generators: list[torch.Generator]) -> Callable[[], None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_states = [generator.get_state() for generator in generators]

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)

    return restore
