"""A frozen convolution with its batch norm and ReLU folded in."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

from robust_det.detectors.fast import kernels
from robust_det.detectors.fast.buffers import Mask, empty, runs_tuned

_SPARSE_BELOW = 0.2  # the share of pixels with a gradient under which visiting only those is faster
_WINOGRAD_PIXELS = (
    1000  # NNPACK transforms the weights on every call, which a smaller map does not pay back
)


class FrozenConv(nn.Module):
    """`sparse` marks a layer near the output, where often few pixels have a gradient."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self, conv: Any, norm: Any = None, relu: bool = False, sparse: bool = False
    ) -> None:
        super().__init__()
        weight = conv.weight.detach()
        bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias.detach()
        if norm is not None:
            scale = norm.weight * (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
            weight, bias = (
                weight * scale[:, None, None, None],
                (bias - norm.running_mean) * scale + norm.bias,
            )
        self.register_buffer("weight", weight.contiguous())
        self.register_buffer("bias", bias)
        self.geometry: Any = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.relu, self.sparse = relu, sparse
        self.pointwise = conv.kernel_size == (1, 1) and conv.padding == (0, 0) and conv.groups == 1
        self.same_3x3 = conv.kernel_size == (3, 3) and self.geometry == ((1, 1), (1, 1), (1, 1), 1)
        self.strided = conv.stride != (1, 1) and conv.dilation == (1, 1) and conv.groups == 1
        self._flipped: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if runs_tuned(x):
            return _Convolve.apply(x, self)
        out = F.conv2d(x, self.weight, self.bias, *self.geometry)
        return out.relu_() if self.relu else out

    def convolve(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """The forward pass outside autograd. Only a pointwise layer takes `add_to`, and writes into it."""
        if self.pointwise:
            rows, columns = self.geometry[0]
            x, bias = x[:, :, ::rows, ::columns], self.bias[:, None, None]
            out = (
                empty(len(x), len(bias), *x.shape[2:]).copy_(bias)
                if add_to is None
                else add_to.add_(bias)
            )
            for image, result in zip(x, out, strict=True):
                kernels.add_product(result, self.weight.flatten(1), image)
        elif self._use_winograd(x):
            out = kernels.winograd(x, self.weight, self.bias)
        else:
            out = F.conv2d(x, self.weight, self.bias, *self.geometry).contiguous()
        return out.relu_() if self.relu else out

    def transpose(
        self, gradient: Tensor, shape: torch.Size, add_to: Tensor | None = None
    ) -> Tensor:
        """The gradient at an input of `shape`. Only a pointwise layer takes `add_to`, and writes into it."""
        if self.pointwise and self.geometry[0] == (1, 1):
            out = empty(*shape) if add_to is None else add_to
            for image, result in zip(gradient, out, strict=True):
                kernels.add_product(
                    result, self.weight.flatten(1).T, image, overwrite=add_to is None
                )
            return out
        if self.strided or self.pointwise:
            out = empty(*shape).zero_() if add_to is None else add_to
            for image, result in zip(gradient, out, strict=True):
                kernels.add_transposed(result, image, self.weight, *self.geometry[:2])
            return out
        if self.sparse and self.same_3x3 and len(gradient) == 1:
            rows, columns = kernels.touched_pixels(gradient[0])
            if len(rows) < _SPARSE_BELOW * shape[2] * shape[3]:
                out = empty(*shape).zero_()
                kernels.add_transposed_at(
                    out[0], gradient[0][:, rows, columns], rows, columns, self.weight
                )
                return out
        if self._use_winograd(gradient):
            if self._flipped is None:
                self._flipped = self.weight.flip(2, 3).transpose(0, 1).contiguous()
            return kernels.winograd(gradient, self._flipped, None)
        return conv2d_input(shape, self.weight, gradient, *self.geometry).contiguous()

    def _use_winograd(self, x: Tensor) -> bool:
        large = x.shape[2] * x.shape[3] >= _WINOGRAD_PIXELS and x.shape[1] >= 16
        return self.same_3x3 and large and kernels.has_winograd()


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: FrozenConv) -> Tensor:
        out = conv.convolve(x.detach())
        ctx.conv, ctx.shape, ctx.mask = (
            conv,
            x.shape,
            Mask(out) if conv.relu and ctx.needs_input_grad[0] else None,
        )
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.detach()
        return ctx.conv.transpose(
            gradient if ctx.mask is None else ctx.mask.apply(gradient), ctx.shape
        ), None
