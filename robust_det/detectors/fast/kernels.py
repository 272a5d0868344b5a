"""Convolutions and their transposes on (C, H, W) maps, for the cases where torch's own are slow."""

from functools import cache
from itertools import product

import torch
from torch import Tensor

from robust_det.detectors.fast.buffers import empty

_WINOGRAD_TILE = 6
_STRIP_VALUES = 1 << 22  # also bounds the workspace that NNPACK keeps for good
_PRODUCT_PIXELS = 1024


@cache
def has_winograd() -> bool:
    """Whether this build of torch has NNPACK, and NNPACK supports this processor."""
    return hasattr(torch, "_nnpack_spatial_convolution") and torch.backends.nnpack.is_available()


def winograd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 3x3 convolution that keeps the size of a batch of maps."""
    count, channels, height, width = x.shape
    strips = -(-max(channels, len(weight)) * height * width // _STRIP_VALUES)
    if count == strips == 1:
        return torch._nnpack_spatial_convolution(x.contiguous(), weight, bias, [1, 1])
    out = empty(count, len(weight), height, width)
    rows = -(-height // strips // _WINOGRAD_TILE) * _WINOGRAD_TILE
    # One image at a time: for a batch NNPACK picks another algorithm, which rounds differently.
    for image, result in zip(x.split(1), out.split(1), strict=True):
        if strips == 1:
            result.copy_(winograd(image, weight, bias))
            continue
        for top in range(0, height, rows):
            bottom = min(top + rows, height)
            padding = 0, 0, int(top == 0), int(bottom == height)
            strip = torch.constant_pad_nd(
                image[:, :, max(top - 1, 0) : bottom + 1], padding
            ).contiguous()
            result[:, :, top:bottom] = torch._nnpack_spatial_convolution(
                strip, weight, bias, [0, 1]
            )
    return out


def add_product(out: Tensor, weight: Tensor, x: Tensor, overwrite: bool = False) -> None:
    """Add a 1x1 convolution to `out`, in strips that stay in the cache."""
    for target, source in zip(
        *(each.flatten(1).split(_PRODUCT_PIXELS, 1) for each in (out, x)), strict=True
    ):
        target.addmm_(weight, source, beta=not overwrite)


def add_transposed(
    out: Tensor, gradient: Tensor, weight: Tensor, stride: tuple[int, int], padding: tuple[int, int]
) -> None:
    """Add a strided convolution's input gradient to `out`: one matrix product gives every tap of a strip."""
    rows = max(_STRIP_VALUES // weight[0].numel() // gradient.shape[2], 1)
    for index, strip in enumerate(gradient.split(rows, 1)):
        taps = empty(weight[0].numel(), *strip.shape[1:])
        add_product(taps, weight.flatten(1).T, strip, overwrite=True)
        taps = taps.unflatten(0, weight.shape[1:])
        for row, column in product(*map(range, weight.shape[2:])):
            from_y, to_y = _overlap(
                index * rows * stride[0] + row - padding[0], stride[0], strip.shape[1], out.shape[1]
            )
            from_x, to_x = _overlap(column - padding[1], stride[1], strip.shape[2], out.shape[2])
            out[:, to_y, to_x].add_(taps[:, row, column, from_y, from_x])


def _overlap(offset: int, stride: int, count: int, size: int) -> tuple[slice, slice]:
    """Of `count` places `offset + stride * i`, the i that lie from 0 to `size`, and those places."""
    first = max(-(offset // stride), 0)
    end = max(min((size - 1 - offset) // stride + 1, count), first)
    return slice(first, end), slice(offset + stride * first, offset + stride * end, stride)


def touched_pixels(gradient: Tensor) -> tuple[Tensor, ...]:
    """The rows and columns where any channel has a gradient."""
    return (gradient.amax(0).ne(0) | gradient.amin(0).ne(0)).nonzero(as_tuple=True)


def add_transposed_at(
    out: Tensor, values: Tensor, rows: Tensor, columns: Tensor, weight: Tensor
) -> None:
    """Add a 3x3 convolution's input gradient to `out`, given the (channels, pixels) `values` at a few pixels."""
    channels, height, width = out.shape
    spread = (weight.flatten(1).T @ values).view(channels, 9, len(rows))
    taps = torch.arange(9, device="cpu")[:, None]
    y, x = rows + taps // 3 - 1, columns + taps % 3 - 1
    spread *= (y >= 0) & (y < height) & (x >= 0) & (x < width)
    places = (y.clamp(0, height - 1) * width + x.clamp(0, width - 1)).flatten()
    out.flatten(1).scatter_add_(1, places.expand(channels, -1), spread.flatten(1))
