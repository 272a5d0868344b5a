"""Frozen convolutions and residual blocks, with batch norm, the residual and ReLU fused in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from robust_det.detectors.fast import buffers
from robust_det.detectors.fast.buffers import Mask, SiLUSlope, empty, pixels
from robust_det.detectors.fast.kernels import Geometry, Kernel

Context = Any  # autograd's, which carries whatever a function puts on it


class FrozenConv(nn.Module):
    """A convolution fused with its batch norm and activation. It runs on oneDNN if it can, and else on torch."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        conv: nn.Conv2d,
        norm: Any,
        relu: bool,
        dtype: torch.dtype | None,
        in_head: bool = False,
        silu: bool = False,
    ) -> None:
        super().__init__()
        weight = conv.weight.detach()
        bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias.detach()
        if norm is not None:
            scale = norm.weight * (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
            weight = weight * scale[:, None, None, None]
            bias = (bias - norm.running_mean) * scale + norm.bias
        on_onednn = weight.is_cpu and weight.dtype == torch.float32 and buffers.has_onednn()
        # A stride needs a transposed convolution, whose output takes the layout of the weights.
        last = weight.is_cuda or (on_onednn and conv.stride != (1, 1))
        layout = torch.channels_last if last else torch.contiguous_format
        self.register_buffer("weight", weight.to(dtype).contiguous(memory_format=layout))
        self.register_buffer("bias", bias.to(dtype))
        self.in_channels = conv.in_channels
        self.out_channels = conv.out_channels
        self.relu = relu
        padding = tuple(map(int, conv.padding))
        self.geometry = Geometry(conv.stride, padding, conv.dilation, conv.groups)
        self.kernel = Kernel(self.weight, self.bias, self.geometry, relu, in_head, silu)
        self._on_onednn = on_onednn

    def fuses(self, x: Tensor) -> bool:
        return self._on_onednn and x.ndim == 4 and x.numel() > 0

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.fuses(x) and residual is None:
            return _fused(x, [_Path([self.kernel])])
        with torch.autocast(x.device.type, enabled=False):
            out = F.conv2d(x.to(self.weight.dtype), self.weight, self.bias, *self.geometry)
        out = out if residual is None else out.add_(residual)
        if self.kernel.silu:
            return F.silu(out)
        return out.relu_() if self.relu else out


class FrozenBlock(nn.Module):
    """A residual block. The last convolution adds the residual before its ReLU."""

    def __init__(self, convs: list[FrozenConv], shortcut: FrozenConv | None) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.shortcut = shortcut
        self.fuses = convs[0].fuses
        around = None if shortcut is None else shortcut.kernel
        self.path = _Path([conv.kernel for conv in convs], True, around)

    def forward(self, x: Tensor) -> Tensor:
        if self.fuses(x):
            return _fused(x, [self.path])
        residual = x if self.shortcut is None else self.shortcut(x)
        *inner, last = self.convs
        for conv in inner:
            x = conv(x)
        return last(x, residual)


class FrozenStage(nn.Sequential):
    """Blocks in a row as one autograd node, which lets both passes work in place."""

    def forward(self, x: Tensor) -> Tensor:
        blocks = [block for block in self if isinstance(block, FrozenBlock) and block.fuses(x)]
        return _fused(x, [block.path for block in blocks]) if blocks else super().forward(x)


class _Path(NamedTuple):
    """Convolutions in a row, with or without a residual around them."""

    kernels: list[Kernel]
    residual: bool = False
    shortcut: Kernel | None = None


def _fused(x: Tensor, paths: Sequence[_Path]) -> Tensor:
    x = x.to(paths[0].kernels[0].weight.dtype)
    with (
        torch._C.DisableTorchFunction()
    ):  # a tracer would slow down each of the kernels' operations
        return _Fused.apply(x, paths, x.requires_grad and torch.is_grad_enabled())


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, paths: Sequence[_Path], keep_masks: bool) -> Tensor:
        x = x.detach().contiguous(memory_format=torch.channels_last)
        ctx.paths = paths
        ctx.trail = []
        for index, path in enumerate(paths):
            residual = x if path.residual else None
            if path.shortcut is not None:
                residual = path.shortcut.convolve(x)
            elif path.residual and index == 0:
                residual = empty(x.shape, x.dtype).copy_(x)  # the caller's must stay as it is
            for kernel in path.kernels:
                shape = x.shape
                x = kernel.convolve(x, residual if kernel is path.kernels[-1] else None)
                slope: Mask | SiLUSlope | None = Mask(x) if kernel.relu and keep_masks else None
                if kernel.silu:
                    slope = SiLUSlope(x) if keep_masks else None
                    x = torch.ops.aten.silu.out(x, out=empty(x.shape, x.dtype))
                ctx.trail.append((shape, slope))
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, incoming: Tensor) -> tuple[Tensor, None, None]:
        gradient = incoming = incoming.detach()
        # A slice of a concatenation has gaps, which the SiLU's backward pass closes as it writes.
        if not (ctx.paths[-1].kernels[-1].silu and incoming.stride(1) == 1):
            gradient = incoming = incoming.contiguous(memory_format=torch.channels_last)
        trail = reversed(ctx.trail)
        for path in reversed(ctx.paths):
            around = None
            for kernel, (shape, mask) in zip(reversed(path.kernels), trail, strict=False):
                if (touched := kernel.few_touched(gradient)) is not None:  # never in a block
                    values = pixels(gradient)[touched]
                    if mask is not None:
                        mask.apply(values, values, touched)
                    gradient = kernel.transpose_at(touched, values, shape)
                    continue
                if mask is not None:
                    unmasked = pixels(gradient)
                    if gradient is incoming:  # autograd may hand it to another node as well
                        gradient = empty(gradient.shape, gradient.dtype)
                    mask.apply(unmasked, pixels(gradient))
                if path.residual and around is None:
                    around = gradient
                joins = kernel is path.kernels[0] and path.shortcut is None
                gradient = kernel.transpose(gradient, shape, around if joins else None)
            if path.shortcut is not None:
                gradient = path.shortcut.transpose(around, shape, gradient)
        return gradient, None, None
