"""Random streams that depend on a seed and an image, and leave the global state alone."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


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
    device = torch.device(device)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with kept_torch_state(device):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
