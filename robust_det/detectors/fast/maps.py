"""Max pooling and the feature pyramid, with fewer tensors as large as the finest map."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork

from robust_det.detectors.fast.buffers import zeros
from robust_det.detectors.fast.layers import Context


class LeanMaxPool(nn.MaxPool2d):
    """The stock layer keeps its input for the backward pass, which needs only the indices."""

    def forward(self, x: Tensor) -> Tensor:
        if self.return_indices or not x.is_contiguous(memory_format=torch.channels_last):
            return super().forward(x)
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return _Pool.apply(x, window)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, window: tuple) -> Tensor:
        out, places = F.max_pool2d_with_indices(x, *window)
        ctx.shape, ctx.window, ctx.places = x.shape, window, places.int()
        return out

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        out = zeros(ctx.shape, gradient.dtype)
        unpool = torch.ops.aten.max_pool2d_with_indices_backward.grad_input
        return unpool(gradient, out, *ctx.window, ctx.places.long(), grad_input=out), None


class LeanPyramid(FeaturePyramidNetwork):
    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        names, maps = list(x), list(x.values())
        merged = self.inner_blocks[-1](maps[-1])
        outputs = [self.layer_blocks[-1](merged)]
        for level in reversed(range(len(maps) - 1)):
            merged = _add_upsampled(self.inner_blocks[level](maps[level]), merged)
            outputs.insert(0, self.layer_blocks[level](merged))
        if self.extra_blocks is not None:
            outputs, names = self.extra_blocks(outputs, maps, names)
        return OrderedDict(zip(names, outputs, strict=True))


def _add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    doubled = fine.shape[2:] == (2 * coarse.shape[2], 2 * coarse.shape[3])
    if doubled and fine.is_contiguous(memory_format=torch.channels_last):
        return _AddDoubled.apply(fine, coarse)
    return fine + F.interpolate(coarse, fine.shape[2:])


class _AddDoubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, fine: Tensor, coarse: Tensor) -> Tensor:
        out = zeros(fine.shape, torch.result_type(fine, coarse))
        squares = *coarse.shape[:3], 2, coarse.shape[3], 2
        torch.add(fine.view(squares), coarse[:, :, :, None, :, None], out=out.view(squares))
        return out

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, F.avg_pool2d(gradient, 2, divisor_override=1)
