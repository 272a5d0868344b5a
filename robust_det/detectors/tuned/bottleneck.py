"""A frozen ResNet bottleneck as one autograd node, which lets its backward pass work in place."""

from typing import Any

import torch
from torch import Tensor, nn

from robust_det.detectors.tuned.conv import FrozenConv, masked, positive, runs_tuned


class FrozenBottleneck(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.reduce = FrozenConv(block.conv1, block.bn1, relu=True)
        self.spatial = FrozenConv(block.conv2, block.bn2, relu=True)
        self.expand = FrozenConv(block.conv3, block.bn3)
        self.shortcut = None if block.downsample is None else FrozenConv(*block.downsample)

    def forward(self, x: Tensor) -> Tensor:
        if runs_tuned(x):
            return _Bottleneck.apply(x, self)
        residual = x if self.shortcut is None else self.shortcut(x)
        return self.expand(self.spatial(self.reduce(x))).add_(residual).relu_()


class _Bottleneck(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: FrozenBottleneck) -> Tensor:
        x = x.detach()
        reduced = block.reduce.convolve(x)
        mixed = block.spatial.convolve(reduced)
        out = block.expand.convolve(mixed, x if block.shortcut is None else block.shortcut.convolve(x)).relu_()
        if ctx.needs_input_grad[0]:
            ctx.block, ctx.shape = block, x.shape
            ctx.save_for_backward(positive(reduced), positive(mixed), positive(out))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        block, (reduced, mixed, out) = ctx.block, ctx.saved_tensors
        gradient = masked(gradient.detach(), out)
        inner = block.expand.transpose(gradient, mixed.shape)
        inner = block.spatial.transpose(masked(inner, mixed, out=inner), reduced.shape)
        masked(inner, reduced, out=inner)
        if block.shortcut is None:
            return block.reduce.transpose(inner, ctx.shape, add_to=gradient), None
        return block.shortcut.transpose(gradient, ctx.shape, block.reduce.transpose(inner, ctx.shape)), None
