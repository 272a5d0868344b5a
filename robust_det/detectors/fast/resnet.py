"""A frozen ResNet's stem and stages, each one autograd node, which lets both passes work in place."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robust_det.detectors.fast.buffers import Mask, empty, runs_tuned
from robust_det.detectors.fast.conv import FrozenConv


class FrozenStem(nn.Module):
    """Convolution, ReLU and max pooling. The last two commute, so the ReLU runs on the smaller map."""

    def __init__(self, conv: Any, norm: Any, pool: Any) -> None:
        super().__init__()
        self.conv = FrozenConv(conv, norm)
        self.window = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode

    def forward(self, x: Tensor) -> Tensor:
        return (
            _Stem.apply(x, self)
            if runs_tuned(x)
            else F.max_pool2d(self.conv(x), *self.window).relu()
        )


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stem: FrozenStem) -> Tensor:
        x, conv = (
            x.detach().contiguous(memory_format=torch.channels_last),
            stem.conv,
        )  # the layout that pools fast
        unpooled = F.conv2d(x, conv.weight, conv.bias, *conv.geometry)
        pooled, places = F.max_pool2d_with_indices(unpooled, *stem.window)
        out = empty(*pooled.shape).copy_(pooled).relu_()
        if ctx.needs_input_grad[0]:
            ctx.conv, ctx.shapes, ctx.mask = conv, (x.shape, unpooled.shape), Mask(out)
            ctx.save_for_backward(places.to(torch.int32, memory_format=torch.contiguous_format))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (places,), (shape, unpooled_shape) = ctx.saved_tensors, ctx.shapes
        unpooled = empty(*unpooled_shape).zero_()
        unpooled.flatten(2).scatter_add_(
            2, places.flatten(2).long(), ctx.mask.apply(gradient.detach()).flatten(2)
        )
        return ctx.conv.transpose(unpooled, shape), None


class _Bottleneck(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.reduce = FrozenConv(block.conv1, block.bn1, relu=True)
        self.spatial = FrozenConv(block.conv2, block.bn2, relu=True)
        self.expand = FrozenConv(block.conv3, block.bn3)
        self.shortcut = None if block.downsample is None else FrozenConv(*block.downsample)

    def forward(self, x: Tensor) -> Tensor:
        residual = x if self.shortcut is None else self.shortcut(x)
        return self.expand(self.spatial(self.reduce(x))).add_(residual).relu_()


class FrozenStage(nn.Module):
    """Bottlenecks in a row."""

    def __init__(self, blocks: Iterable[Any]) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*map(_Bottleneck, blocks))

    def forward(self, x: Tensor) -> Tensor:
        return _Stage.apply(x, self.blocks) if runs_tuned(x) else self.blocks(x)


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: Any) -> Tensor:
        x, ctx.trail = x.detach(), []
        if blocks[0].shortcut is None:
            x = empty(*x.shape).copy_(
                x
            )  # each block adds to its input, and this one is the caller's
        for block in blocks:
            shape, reduced = x.shape, block.reduce.convolve(x)
            mixed = block.spatial.convolve(reduced)
            x = block.expand.convolve(
                mixed, x if block.shortcut is None else block.shortcut.convolve(x)
            ).relu_()
            if ctx.needs_input_grad[0]:
                ctx.trail.append((block, shape, Mask(reduced), Mask(mixed), Mask(x)))
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.detach()
        for done, (block, shape, reduced, mixed, out) in enumerate(reversed(ctx.trail)):
            gradient = out.apply(gradient, in_place=done > 0)
            inner = mixed.apply(block.expand.transpose(gradient, mixed.shape), in_place=True)
            inner = reduced.apply(block.spatial.transpose(inner, reduced.shape), in_place=True)
            if block.shortcut is None:
                gradient = block.reduce.transpose(inner, shape, add_to=gradient)
            else:
                gradient = block.shortcut.transpose(
                    gradient, shape, add_to=block.reduce.transpose(inner, shape)
                )
        return gradient, None
