"""Memory for the tuned layers: large buffers, ReLU masks and transposed copies."""

import numpy as np
import torch
from torch import Tensor

_HUGE_BYTES = 1 << 22
_STRIP = 1 << 18  # values that stay in the cache from one pass over them to the next


def runs_tuned(x: Tensor) -> bool:
    """The kernels here are for float32 on the CPU. Everything else goes to torch's own."""
    return (
        x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    )


def empty(*shape: int) -> Tensor:
    """A float32 buffer. NumPy asks Linux for huge pages, which spares most of torch's page faults."""
    count = int(np.prod(shape))
    if count * 4 < _HUGE_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    memory = np.empty(count + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # BLAS rounds differently from one alignment to the next
    return torch.from_numpy(memory[start : start + count].reshape(shape))


class Mask:
    """Where a ReLU's output is positive, at a bit for each value: all that its backward pass needs."""

    def __init__(self, x: Tensor) -> None:
        self.shape = x.shape
        self._strips = [np.packbits(strip.numpy() > 0) for strip in x.view(-1).split(_STRIP)]

    def apply(self, gradient: Tensor, in_place: bool = False) -> Tensor:
        out = gradient if in_place else empty(*self.shape)
        strips = gradient.reshape(-1).split(_STRIP), out.view(-1).split(_STRIP), self._strips
        for source, target, bits in zip(*strips, strict=True):
            np.multiply(source.numpy(), np.unpackbits(bits, count=len(source)), out=target.numpy())
        return out

    def unpacked(self) -> Tensor:
        return torch.from_numpy(
            np.unpackbits(np.concatenate(self._strips), count=self.shape.numel())
        ).view(self.shape)


def transpose_into(out: Tensor, matrix: Tensor) -> None:
    """In strips that fit the cache, which is several times faster than one strided copy."""
    axis = int(matrix.shape[1] > matrix.shape[0])
    for target, source in zip(out.split(512, 1 - axis), matrix.split(512, axis), strict=True):
        target.copy_(source.T)
