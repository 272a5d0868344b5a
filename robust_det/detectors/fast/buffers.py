"""Hardware checks and memory for the fast kernels. Maps are (N, C, H, W), stored channels last."""

import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_ON_LINUX = hasattr(mmap, "MADV_HUGEPAGE") and hasattr(mmap, "MADV_FREE")
_HUGE_BYTES = 1 << 22
_PAGE_BYTES = 1 << 21
_SLAB_PAGES = 256
_STRIP = 1 << 18  # values that stay in the cache from one pass over them to the next

_slabs: dict[mmap.mmap, bytearray] = {}  # with a byte for each page: whether it is taken
_leasing = threading.Lock()


def has_native_bf16(device: torch.device | str) -> bool:
    """Check whether the device has bfloat16 instructions. Emulating them is slower than float32."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN's own test also passes on processors where it emulates.
    probe = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and has_onednn() and probe()


def has_onednn() -> bool:
    """Check whether oneDNN's fused convolutions exist. Its builds for Arm lack some of them."""
    needed = (
        *("_convolution_pointwise", "_convolution_pointwise_", "_reorder_convolution_weight"),
        *("_linear_pointwise", "_get_mkldnn_serialized_md"),
    )
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and all(hasattr(torch.ops.mkldnn, name) for name in needed)
    )


def is_huge(shape: Sequence[int], dtype: torch.dtype) -> bool:
    return _ON_LINUX and math.prod(shape) * dtype.itemsize >= _HUGE_BYTES


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a tensor. A huge one reuses pooled pages, since torch would fault in every page anew."""
    if not is_huge(shape, dtype):
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device="cpu", memory_format=layout)
    values = _lease(math.prod(shape) * dtype.itemsize).view(f"i{dtype.itemsize}")
    if len(shape) == 4:
        maps = values.reshape(shape[0], *shape[2:], shape[1])
        return torch.from_numpy(maps.transpose(0, 3, 1, 2)).view(dtype)
    return torch.from_numpy(values.reshape(shape)).view(dtype)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return empty(shape, dtype).zero_()


def _lease(size: int) -> np.ndarray:
    """Take `size` bytes from the first free pages. They return to the pool when their last view is gone."""
    free = bytes(-(-size // _PAGE_BYTES))
    with _leasing:
        slab = next((slab for slab, taken in _slabs.items() if free in taken), None)
        if slab is None:
            for idle in [slab for slab, taken in _slabs.items() if not any(taken)]:
                del _slabs[idle]
            pages = max(len(free), _SLAB_PAGES)
            slab = mmap.mmap(-1, pages * _PAGE_BYTES, flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # Linux can be built without them
                slab.madvise(mmap.MADV_HUGEPAGE)
            _slabs[slab] = bytearray(pages)
        first = _slabs[slab].find(free)
        pages_taken = memoryview(_slabs[slab])[first : first + len(free)]
        pages_taken[:] = b"\1" * len(free)
    values = np.frombuffer(slab, np.uint8, size, first * _PAGE_BYTES)
    weakref.finalize(values, _release, slab, first, pages_taken)
    return values


def _release(slab: mmap.mmap, first: int, pages_taken: memoryview) -> None:
    with suppress(OSError):  # the system may now take the pages, should it run short
        slab.madvise(mmap.MADV_FREE, first * _PAGE_BYTES, len(pages_taken) * _PAGE_BYTES)
    pages_taken[:] = bytes(len(pages_taken))


def pixels(x: Tensor) -> Tensor:
    """Reshape a map to a matrix with a row per pixel. For a channels-last map, this is a view."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


class Mask:
    """Where a ReLU's output is positive, at one bit per value. Its backward pass needs nothing else."""

    def __init__(self, x: Tensor) -> None:
        self._bits = np.concatenate([np.packbits(strip > 0, 1) for strip in _strips(pixels(x))])

    def apply(self, gradient: Tensor, out: Tensor, rows: Tensor | None = None) -> None:
        """Write the gradient to `out`, zeroed where the ReLU was off. Each row is a pixel, or one of `rows`."""
        bits = torch.from_numpy(self._bits if rows is None else self._bits[rows.numpy()])
        strips = _strips(gradient), _strips(out), bits.split(_STRIP // out.shape[1] + 1)
        for source, target, packed in zip(*strips, strict=True):
            np.multiply(source, np.unpackbits(packed.numpy(), 1, source.shape[1]), out=target)


class SiLUSlope:
    """A SiLU's input, from which its backward pass is computed. It is used as a `Mask` is."""

    def __init__(self, x: Tensor) -> None:
        self._x = pixels(x)

    def apply(self, gradient: Tensor, out: Tensor, rows: Tensor | None = None) -> None:
        x = self._x if rows is None else self._x[rows]
        torch.ops.aten.silu_backward.grad_input(gradient, x, grad_input=out)


def _strips(matrix: Tensor) -> list[np.ndarray]:
    """Split a matrix into integer strips. NumPy lacks bfloat16, but a float's bits keep its sign and zero."""
    integers = matrix.view(torch.int16 if matrix.itemsize == 2 else torch.int32)
    return [strip.numpy() for strip in integers.split(_STRIP // matrix.shape[1] + 1)]
