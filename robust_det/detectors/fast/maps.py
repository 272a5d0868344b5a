"""Max pooling and the feature pyramid, with fewer tensors as large as the finest map."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from robust_det.detectors.fast.buffers import empty
from robust_det.detectors.fast.layers import Context


class LeanMaxPool(nn.MaxPool2d):
    """Max pooling that keeps only the indices for the backward pass. The stock layer keeps its input."""

    def forward(self, x: Tensor) -> Tensor:
        if self.return_indices or not x.is_contiguous(memory_format=torch.channels_last):
            return super().forward(x)
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return _Pool.apply(x, window)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, window: tuple) -> Tensor:
        shape = F.max_pool2d(x[:0], *window).shape[1:]
        out, places = (empty((len(x), *shape), dtype) for dtype in (x.dtype, torch.int64))
        torch.ops.aten.max_pool2d_with_indices.out(x, *window, out=out, indices=places)
        ctx.shape = x.shape
        ctx.window = window
        ctx.places = places.int()
        return out

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        out = empty(ctx.shape, gradient.dtype)
        places = empty(gradient.shape, torch.int64)
        unpool = torch.ops.aten.max_pool2d_with_indices_backward.grad_input
        return unpool(gradient, out, *ctx.window, places.copy_(ctx.places), grad_input=out), None


class LeanPyramid(BackboneWithFPN):
    """A feature pyramid that frees each map as soon as it can, and merges the levels in place."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        fpn = self.fpn
        names, maps = map(list, zip(*self.body(x).items(), strict=True))
        coarsest = maps[-1:]  # all that the extra blocks read
        merged = fpn.inner_blocks[-1](maps.pop())
        outputs = [fpn.layer_blocks[-1](merged)]
        for level in reversed(range(len(maps))):
            lateral = fpn.inner_blocks[level](maps.pop())
            merged = lateral.add_(F.interpolate(merged, lateral.shape[2:]))
            outputs.insert(0, fpn.layer_blocks[level](merged))
        outputs, names = fpn.extra_blocks(outputs, coarsest, names)
        return OrderedDict(zip(names, outputs, strict=True))
