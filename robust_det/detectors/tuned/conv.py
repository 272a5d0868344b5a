"""A frozen convolution with its batch norm, residual and ReLU folded in."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

_SPARSE_BELOW = 0.2  # the share of pixels with a gradient under which visiting only those is faster
_HUGE_BYTES = 1 << 22


@cache
def has_winograd() -> bool:
    """Whether this build of torch has NNPACK, and NNPACK supports this processor."""
    return hasattr(torch, "_nnpack_spatial_convolution") and torch.backends.nnpack.is_available()


def runs_tuned(x: Tensor) -> bool:
    """The kernels here are for float32 on the CPU. Everything else goes to torch's own."""
    return x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def empty(*shape: int) -> Tensor:
    """A float32 buffer. NumPy asks Linux for huge pages, which spares most of torch's page faults."""
    count = int(np.prod(shape))
    if count * 4 < _HUGE_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    memory = np.empty(count + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # BLAS rounds differently from one alignment to the next
    return torch.from_numpy(memory[start : start + count].reshape(shape))


def positive(x: Tensor) -> Tensor:
    """A ReLU's mask: all that its backward pass needs, at a quarter of the memory."""
    return torch.from_numpy(x.numpy() > 0)


def masked(gradient: Tensor, mask: Tensor, out: Tensor | None = None) -> Tensor:
    out = empty(*gradient.shape) if out is None else out
    np.multiply(gradient.numpy(), mask.numpy(), out=out.numpy())  # torch would first convert the mask
    return out


class FrozenConv(nn.Module):
    """`sparse` marks a layer near the output, where often few pixels have a gradient."""

    weight: Tensor
    bias: Tensor

    def __init__(self, conv: Any, norm: Any = None, relu: bool = False, sparse: bool = False) -> None:
        super().__init__()
        weight = conv.weight.detach()
        bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias.detach()
        if norm is not None:
            scale = norm.weight * (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
            weight, bias = weight * scale[:, None, None, None], (bias - norm.running_mean) * scale + norm.bias
        self.register_buffer("weight", weight.contiguous())
        self.register_buffer("bias", bias)
        self.geometry: Any = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.relu, self.sparse = relu, sparse
        self.pointwise = conv.kernel_size == (1, 1) and conv.padding == (0, 0) and conv.groups == 1
        self.same_3x3 = conv.kernel_size == (3, 3) and self.geometry == ((1, 1), (1, 1), (1, 1), 1)
        self._flipped: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if runs_tuned(x):
            return _Convolve.apply(x, self)
        out = F.conv2d(x, self.weight, self.bias, *self.geometry)
        return out.relu_() if self.relu else out

    def convolve(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The forward pass outside autograd. Only a pointwise layer takes a residual."""
        if self.pointwise:
            rows, columns = self.geometry[0]
            x = x[:, :, ::rows, ::columns]
            out = empty(len(x), len(self.weight), *x.shape[2:])
            bias = self.bias[:, None, None]
            out.copy_(bias) if residual is None else torch.add(residual, bias, out=out)
            for image, result in zip(x, out, strict=True):
                result.flatten(1).addmm_(self.weight.flatten(1), image.flatten(1))
        elif self._use_winograd(x):
            out = _winograd(x, self.weight, self.bias)
        else:
            out = F.conv2d(x, self.weight, self.bias, *self.geometry).contiguous()
        return out.relu_() if self.relu else out

    def transpose(self, gradient: Tensor, shape: torch.Size, add_to: Tensor | None = None) -> Tensor:
        """The gradient at an input of `shape`. Only a pointwise layer takes `add_to`, and writes into it."""
        if self.pointwise and self.geometry[0] == (1, 1):
            out = empty(*shape) if add_to is None else add_to
            for image, result in zip(gradient, out, strict=True):
                result.flatten(1).addmm_(self.weight.flatten(1).T, image.flatten(1), beta=add_to is not None)
            return out
        if self.pointwise:
            rows, columns = self.geometry[0]
            out = empty(*shape).zero_() if add_to is None else add_to
            picked = out[:, :, ::rows, ::columns]
            picked += (self.weight.flatten(1).T @ gradient.flatten(2)).view(picked.shape)
            return out
        if self.sparse and self.same_3x3 and len(gradient) == 1:
            touched = (gradient[0].amax(0).ne(0) | gradient[0].amin(0).ne(0)).nonzero()
            if len(touched) < _SPARSE_BELOW * shape[2] * shape[3]:
                return self._transpose_at(gradient[0], *touched.T)
        if self._use_winograd(gradient):
            if self._flipped is None:
                self._flipped = self.weight.flip(2, 3).transpose(0, 1).contiguous()
            return _winograd(gradient, self._flipped, None)
        return conv2d_input(shape, self.weight, gradient, *self.geometry).contiguous()

    def _transpose_at(self, gradient: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        channels, (height, width) = self.weight.shape[1], gradient.shape[1:]
        spread = (self.weight.flatten(1).T @ gradient[:, rows, columns]).view(channels, 9, len(rows))
        taps = torch.arange(9, device="cpu")[:, None]
        y, x = rows + taps // 3 - 1, columns + taps % 3 - 1
        spread *= (y >= 0) & (y < height) & (x >= 0) & (x < width)
        places = (y.clamp(0, height - 1) * width + x.clamp(0, width - 1)).flatten()
        out = empty(channels, height * width).zero_()
        return out.scatter_add_(1, places.expand(channels, -1), spread.flatten(1)).view(1, -1, height, width)

    def _use_winograd(self, x: Tensor) -> bool:
        # NNPACK transforms the weights on every call, which a small map does not pay back.
        return self.same_3x3 and x.shape[2] * x.shape[3] >= 400 and x.shape[1] >= 16 and has_winograd()


def _winograd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # One image at a time: for a batch NNPACK picks another algorithm, which rounds differently.
    parts = [torch._nnpack_spatial_convolution(image.contiguous(), weight, bias, [1, 1]) for image in x.split(1)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: FrozenConv) -> Tensor:
        out = conv.convolve(x.detach())
        ctx.conv, ctx.shape = conv, x.shape
        ctx.save_for_backward(positive(out) if conv.relu and ctx.needs_input_grad[0] else None)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (mask,) = ctx.saved_tensors
        gradient = gradient.detach()
        return ctx.conv.transpose(gradient if mask is None else masked(gradient, mask), ctx.shape), None
