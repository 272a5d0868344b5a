"""Memory for the CPU's kernels. Maps are (N, C, H, W), stored channels last."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_HUGE_BYTES, _PAGE_BYTES = 1 << 22, 1 << 21
_STRIP = 1 << 18  # values that stay in the cache from one pass over them to the next


def is_huge(shape: Sequence[int], dtype: torch.dtype) -> bool:
    return hasattr(mmap, "MADV_HUGEPAGE") and math.prod(shape) * dtype.itemsize >= _HUGE_BYTES


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Huge pages spare most of torch's page faults, and leave no holes in the heap when freed."""
    if not is_huge(shape, dtype):
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device="cpu", memory_format=layout).zero_()
    size = math.prod(shape) * dtype.itemsize
    memory = mmap.mmap(-1, size + -size % _PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux can be built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    values = np.frombuffer(memory, f"i{dtype.itemsize}", math.prod(shape))
    if len(shape) == 4:
        maps = values.reshape(shape[0], *shape[2:], shape[1])
        return torch.from_numpy(maps.transpose(0, 3, 1, 2)).view(dtype)
    return torch.from_numpy(values.reshape(shape)).view(dtype)


def pixels(x: Tensor) -> Tensor:
    """A map as a matrix with a row for each pixel; a view, if the map is channels last."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


def nonzero_rows(matrix: Tensor) -> Tensor:
    # Two reductions take a sixth of the time of `any`.
    return (matrix.amax(1).ne(0) | matrix.amin(1).ne(0)).nonzero()[:, 0]


class Mask:
    """Where a ReLU's output is positive, at one bit a value: all that its backward pass needs."""

    def __init__(self, x: Tensor) -> None:
        self._bits = [np.packbits(strip > 0) for strip in _strips(x)]

    def apply(self, gradient: Tensor, in_place: bool) -> Tensor:
        out = gradient if in_place else zeros(gradient.shape, gradient.dtype)
        for source, target, bits in zip(_strips(gradient), _strips(out), self._bits, strict=True):
            np.multiply(source, np.unpackbits(bits, count=len(source)), out=target)
        return out


def _strips(x: Tensor) -> list[np.ndarray]:
    """NumPy lacks bfloat16, but a float's bits keep its sign and its zero as an integer."""
    integers = pixels(x).view(-1).view(torch.int16 if x.itemsize == 2 else torch.int32).numpy()
    return [integers[start : start + _STRIP] for start in range(0, len(integers), _STRIP)]
