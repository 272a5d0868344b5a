"""Brings images and parameters to one shape, in eager mode and under TorchScript."""

from typing import Union

import torch
from torch import Tensor

Parameter = Union[Tensor, float, int, list[float], list[int]]  # noqa: UP007 - TorchScript needs Union


def as_batch(image: Tensor) -> Tensor:
    if image.dim() != 3 and image.dim() != 4:
        raise ValueError("an image must be (C, H, W) or (N, C, H, W)")
    if not image.is_floating_point():
        raise ValueError("an integer image has no gradient; convert it with image.float() / 255")
    return image[None] if image.dim() == 3 else image


def as_tensor(value: Parameter, like: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        return _stacked(value, like)
    if isinstance(value, Tensor):
        return value.to(like)
    if isinstance(value, float):
        return torch.tensor(value, dtype=like.dtype, device=like.device)
    if isinstance(value, int):
        return torch.tensor(value, dtype=like.dtype, device=like.device)
    if isinstance(value, list[int]):  # type: ignore[misc]
        return torch.tensor(value, dtype=like.dtype, device=like.device)
    return torch.tensor(value, dtype=like.dtype, device=like.device)


@torch.jit.unused
def _stacked(value: Parameter, like: Tensor) -> Tensor:
    """Convert a value to a tensor by stacking, since `torch.tensor([a, b])` would detach a and b."""
    if isinstance(value, list | tuple):
        return torch.stack(torch.broadcast_tensors(*(_stacked(item, like) for item in value)))
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)


def per_image(value: Parameter, batch: Tensor, name: str, least: float = -float("inf")) -> Tensor:
    """Broadcast one value, or one per image, to (N, 1, 1, 1)."""
    values = as_tensor(value, batch).reshape(-1, 1, 1, 1)
    if len(values) != 1 and len(values) != len(batch):
        raise ValueError(
            f"{name} has {len(values)} values for {len(batch)} images; give one, or one for each"
        )
    if least > -float("inf") and bool((values < least).any()):
        raise ValueError(f"{name} must be {least} or more")
    return values.expand(len(batch), 1, 1, 1)


def pair_per_image(value: Parameter, batch: Tensor, name: str, repeat: bool) -> Tensor:
    """Broadcast (2,), (N, 2) or (N, 1) to (N, 2). A lone value is repeated if `repeat`, else paired with 0."""
    values = as_tensor(value, batch)
    if values.dim() < 2:
        values = values.reshape(1, 2) if values.numel() == 2 else values.reshape(-1, 1)
    if values.dim() > 2 or values.shape[1] > 2 or (len(values) != 1 and len(values) != len(batch)):
        raise ValueError(
            f"{name} must be a pair (x, y), or an (N, 2) tensor with a pair for each image"
        )
    if values.shape[1] == 1:
        values = torch.cat([values, values if repeat else torch.zeros_like(values)], 1)
    return values.expand(len(batch), 2)


def blend(image: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return (factor * image + (1 - factor) * other).clamp(0, 1)
