"""A 3x3 convolution in a quarter of the multiplications: Lavin and Gray's F(4x4, 3x3).

Each 6x6 tile of the input becomes 36 components, each component goes through a 1x1 convolution of
its own, and the results make 4x4 pixels. Both transforms are sparse sums of whole pixels.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from robust_det.detectors.fast.buffers import empty, pixels

_STEP = 4
_SIDE = 6
_COMPONENTS = 36
_GEOMETRY = [0, 0], [1, 1], [1, 1], _COMPONENTS  # padding, stride, dilation and groups
_STRIP = 1 << 20  # values of the components that are held at a time
_LEAST_WORK = 12_000_000  # pixels times input channels times output channels
_LEAST_CHANNELS = 64


def _evaluation(terms: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at five points and at infinity."""
    return np.vstack([np.vander([1, -1, 2, -2, 0], terms, increasing=True), np.eye(terms)[-1]])


_FROM_TILE = np.linalg.inv(_evaluation(_SIDE)).T.round(12)
_TO_TILE = _evaluation(_STEP).T
_FROM_TAPS = torch.from_numpy(np.kron(_evaluation(3), _evaluation(3))).float()


def pays(x: Tensor, weight: Tensor) -> bool:
    """Check whether Winograd is faster. Its weights are four times as large, so small maps lose."""
    area = x.shape[2] * x.shape[3]
    (few, many) = sorted(weight.shape[:2])
    large = few >= _LEAST_CHANNELS and 2 * area >= many and area * few * many >= _LEAST_WORK
    return large and x.dtype == torch.float32  # bfloat16 is too coarse for the transforms


@torch.autocast("cpu", enabled=False)
def transformed(weight: Tensor, x: Tensor) -> Tensor:
    """Return the weights of the components' 1x1 convolutions, in oneDNN's layout for maps like `x`."""
    outputs, inputs = weight.shape[:2]
    components = empty((_COMPONENTS, outputs * inputs), weight.dtype)
    torch.mm(_FROM_TAPS, weight.reshape(-1, 9).T, out=components)
    down, across = _tiles_in_strip(x, outputs)
    shape = [1, _COMPONENTS * inputs, down * across, 1]
    return torch.ops.mkldnn._reorder_convolution_weight(
        components.view(-1, inputs, 1, 1), *_GEOMETRY, shape
    )


def _tiles_in_strip(x: Tensor, outputs: int) -> tuple[int, int]:
    _, inputs, height, width = x.shape
    down = -(-height // _STEP)
    across = -(-width // _STEP)
    strips = -(-down * across * _COMPONENTS * max(inputs, outputs) // _STRIP)
    return -(-down // strips), across


@torch.autocast("cpu", enabled=False)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
    """Convolve with `transformed` weights, and stride and padding 1.

    Strips of rows go one by one, so the batch does not affect a result.
    """
    count, inputs, height, width = x.shape
    outputs = weight.shape[:-3].numel() // _COMPONENTS
    down, _ = _tiles_in_strip(x, outputs)
    if bias is not None:  # the first component reaches each pixel of its tile once
        bias = F.pad(bias, (0, (_COMPONENTS - 1) * outputs))
    out = empty((count, outputs, height, width), x.dtype) if add_to is None else add_to
    write = Tensor.copy_ if add_to is None else Tensor.add_
    rows = down * _STEP
    for source, target in zip(x.split(1), out.split(1), strict=True):
        for top in range(0, height, rows):
            strip = source[:, :, max(top - 1, 0) : top + rows + 1]
            parts = _to_components(down, top > 0, *strip.shape[2:])(pixels(strip))
            parts = parts.view(1, -1, 1, _COMPONENTS * inputs).permute(0, 3, 1, 2)
            parts = torch.ops.mkldnn._convolution_pointwise(
                parts, weight, bias, *_GEOMETRY, "none", [], None
            )
            place = pixels(target[:, :, top : top + rows])
            write(place, _to_pixels(down, width)(pixels(parts).view(-1, outputs))[: len(place)])
    return out


@lru_cache(64)
def _to_components(down: int, has_row_above: bool, height: int, width: int) -> Callable:
    across = -(-width // _STEP)
    vertical = _tiled(_FROM_TILE, down)[:, 1 - has_row_above :][:, :height]
    horizontal = _tiled(_FROM_TILE, across)[:, 1 : 1 + width]  # the padding has no column
    return _product(_by_tile(vertical, horizontal))


@lru_cache(32)
def _to_pixels(down: int, width: int) -> Callable:
    across = -(-width // _STEP)
    return _product(_by_tile(_tiled(_TO_TILE.T, down), _tiled(_TO_TILE.T, across)[:, :width]).T)


def _tiled(transform: np.ndarray, tiles: int) -> np.ndarray:
    """Repeat a transform for each tile along one axis, as a (components, pixels) matrix."""
    gaps = ((_STEP * tile, _STEP * (tiles - 1 - tile)) for tile in range(tiles))
    return np.vstack([np.pad(transform, ((0, 0), gap)) for gap in gaps])


def _by_tile(vertical: np.ndarray, horizontal: np.ndarray) -> sparse.csr_array:
    """Combine the transforms of both axes, with each tile's components together."""
    both = sparse.kron(sparse.csr_array(vertical), sparse.csr_array(horizontal), "coo").tocsr()
    rows = np.arange(both.shape[0]).reshape(len(vertical) // _SIDE, _SIDE, -1, _SIDE)
    return both[rows.swapaxes(1, 2).ravel()]


def _product(matrix: sparse.sparray) -> Callable:
    """Return a function that multiplies rows of pixels by `matrix`, several times faster than a sparse tensor."""
    matrix = matrix.tocsr().astype(np.float32)
    rows, starts, shares = map(torch.from_numpy, (matrix.indices, matrix.indptr[:-1], matrix.data))
    return partial(F.embedding_bag, rows, offsets=starts, per_sample_weights=shares, mode="sum")
