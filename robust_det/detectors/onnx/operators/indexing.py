"""Operators that make, reshape, select or move values."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.detectors.onnx.operators.table import Value, operator

_SCATTER_REDUCTIONS = {"add": "sum", "mean": "mean", "mul": "prod", "max": "amax", "min": "amin"}
_MOST_OPENED = 200_000  # a top-k of more keeps its limit, or every step would decode them all


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Shape")
def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return x.new_tensor(x.shape[start:end], dtype=torch.int64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return x.new_tensor(x.numel(), dtype=torch.int64)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, value: Tensor | None = None) -> Tensor:
    if value is None:
        return shape.new_zeros(shape.tolist(), dtype=torch.float32)
    return shape.new_full(shape.tolist(), value.item(), dtype=value.dtype)


@operator("Range", tensors=1)
def value_range(start: Tensor, limit: float, delta: float, stash_type: int = 1) -> Tensor:
    return start.new_tensor(np.arange(start.item(), np.ravel(limit)[0], np.ravel(delta)[0]))


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    positions = torch.arange(int(depth), device=indices.device)
    indices = indices.long()[..., None]
    is_hot = (indices == positions) | (indices == positions - len(positions))
    return values[is_hot.long()].movedim(-1, axis)


@operator("Reshape", tensors=1)
def reshape(x: Tensor, shape: list[int], allowzero: int = 0) -> Tensor:
    if not allowzero:  # a 0 then keeps that side
        shape = [side or x.shape[axis] for axis, side in enumerate(shape)]
    return x.reshape(shape)


@operator("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", tensors=1)
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze", tensors=1)
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted(np.ravel(axes) % (x.ndim + np.size(axes))):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@operator("Expand", tensors=1)
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(np.broadcast_shapes(x.shape, shape))


@operator("Tile", tensors=1)
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@operator("Concat")
def concatenate(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


@operator("Split", tensors=1)
def split_up(
    x: Tensor, split: list[int] | None = None, axis: int = 0, *, num_outputs: int
) -> tuple[Tensor, ...]:
    return x.split(split or math.ceil(x.shape[axis] / num_outputs), axis)


@operator("Slice", tensors=1)
def take_slice(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    slices = map(slice, starts, ends, steps or [1] * len(starts))
    for axis, part in zip(axes or range(len(starts)), slices, strict=True):
        if part.step > 0:
            x = x[(slice(None),) * (axis % x.ndim) + (part,)]
        else:  # torch cannot slice backwards
            x = take(x, np.arange(x.shape[axis])[part].copy(), axis)
    return x


@operator("Pad", tensors=1)
def pad(
    x: Tensor,
    pads: list[int],
    value: float | list[float] | None = None,
    axes: list[int] | None = None,
    mode: str = "constant",
) -> Tensor:
    """Pad each axis, or crop it by a negative amount. `pads` lists all the starts, then all the ends."""
    margins = np.zeros((x.ndim, 2), int)
    margins[axes or slice(None)] = np.reshape(pads, (2, -1)).T
    added = margins.clip(min=0)
    removed = (margins - added)[::-1].ravel().tolist()
    if mode == "constant":  # which may crop its own padding
        padded = F.pad(x, added[::-1].ravel().tolist(), value=np.ravel(value or 0).item())
        return F.pad(padded, removed) if any(removed) else padded
    x = F.pad(x, removed)
    for axis in np.flatnonzero(added.any(1)).tolist():
        x = take(x, np.pad(np.arange(x.shape[axis]), added[axis], mode), axis)  # type: ignore[call-overload]
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":  # torch's order is CRD
        x = F.channel_shuffle(x, blocksize**2)
    return F.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    stacked = F.pixel_unshuffle(x, blocksize)
    return F.channel_shuffle(stacked, x.shape[1]) if mode == "DCR" else stacked


@operator("Trilu", tensors=1)
def triangle(x: Tensor, k: int | None = None, upper: int = 1) -> Tensor:
    return x.triu(k or 0) if upper else x.tril(k or 0)


@operator("Gather")
def take(x: Tensor, indices: Tensor | np.ndarray, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (torch.as_tensor(indices, device=x.device),)]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, indices.long() % x.shape[axis])


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[*map(indices.new_tensor, batch), *indices.unbind(-1)]


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = indices.long() % x.shape[axis]
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _SCATTER_REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    positions = gather_nd(torch.arange(x.numel(), device=x.device).view(x.shape), indices)
    flat = scatter_elements(x.flatten(), positions.flatten(), updates.flatten(), 0, reduction)
    return flat.view(x.shape)


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero().T


@operator("Compress")
def compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    return take(x.flatten() if axis is None else x, condition.nonzero()[:, 0], axis or 0)


@operator("TopK", tensors=1)
def top_k(
    x: Tensor, k: int | list[int], axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """Return the best values and their indices. Of equal values the first wins, unlike in `topk`."""
    order = x.argsort(dim=axis, descending=bool(largest), stable=True)
    indices = order.narrow(axis, 0, np.ravel(k).item())
    return x.gather(axis, indices), indices


@operator("OpenTopK", tensors=1)
def all_or_top_k(x: Tensor, k: int | list[int], **attributes: int) -> tuple[Tensor, Tensor]:
    """Return all of a list. The surgery puts this in place of a top-k after the network."""
    if x.ndim > 1 or len(x) > _MOST_OPENED:
        return top_k(x, k, **attributes)
    return x, torch.arange(len(x), device=x.device)
