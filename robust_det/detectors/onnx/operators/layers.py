"""Convolutions, pooling, linear layers and normalisation."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

from robust_det.detectors.onnx.operators.indexing import pad
from robust_det.detectors.onnx.operators.table import operator

_MAX_POOLS = F.max_pool1d, F.max_pool2d, F.max_pool3d


class WindowAttributes(TypedDict, total=False):
    kernel_shape: Sequence[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    auto_pad: str
    ceil_mode: int


class Window(NamedTuple):
    """How a kernel slides over a map. Each field has a value for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    overhang: list[int]  # how far the last window reaches past the padding, in ceil mode

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        return _pad_maps(_pad_maps(x, self.before, self.after, value), 0, self.overhang, value)


def window_over(
    x: Tensor,
    kernel_shape: Sequence[int],
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """Resolve the attributes that convolutions and pooling share."""
    rank = len(kernel_shape)
    window = Window(list(kernel_shape), strides or [1] * rank, dilations or [1] * rank, [], [], [])
    for axis, side in enumerate(x.shape[2:]):
        stride = window.strides[axis]
        span = (kernel_shape[axis] - 1) * window.dilations[axis] + 1
        before, after = pads[axis::rank] if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            before, after = _halves(max(span - 1 - (side - 1) % stride, 0), auto_pad)
        room = before + side + after - span
        overhang = -room % stride
        starts_inside = room + overhang < before + side
        window.before.append(before)
        window.after.append(after)
        window.overhang.append(overhang if ceil_mode and starts_inside else 0)
    return window


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _pad_maps(x: Tensor, before: list[int] | int, after: list[int], value: float = 0) -> Tensor:
    pads = np.ravel(np.broadcast_arrays(before, after))
    return pad(x, pads.tolist(), value, list(range(2, x.ndim))) if pads.any() else x


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    rank = x.ndim - 2
    pads = attributes.get("pads", [0] * 2 * rank)
    if pads[:rank] != pads[rank:] or "SAME" in attributes.get("auto_pad", ""):  # torch pads evenly
        x = window_over(x, **attributes | {"kernel_shape": weight.shape[2:]}).padded(x)
        pads = [0] * 2 * rank
    strides = attributes.get("strides", [1])
    dilations = attributes.get("dilations", [1])
    return torch.convolution(x, weight, bias, strides, pads[:rank], dilations, False, [0], group)


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    output_padding: list[int] | int = 0,
    output_shape: list[int] | None = None,
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    window = window_over(x, **attributes | {"kernel_shape": weight.shape[2:]})
    whole = torch.convolution(
        x, weight, None, window.strides, [0], window.dilations, True, [0], group
    )
    auto_pad = attributes.get("auto_pad", "NOTSET")
    cuts = np.array([window.before, window.after])
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or np.multiply(x.shape[2:], window.strides)
        excess = np.add(whole.shape[2:], output_padding) - wanted[2 - x.ndim :]
        cuts = np.transpose([_halves(total, auto_pad) for total in excess])
    result = _pad_maps(whole, -cuts[0], output_padding - cuts[1])
    return result if bias is None else result + bias.view(-1, *[1] * (x.ndim - 2))


@operator("DeformConv")
def convolve_deformed(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    """Apply a deformable convolution. torchvision reads both numbers of groups from the shapes."""
    window = window_over(x, **attributes | {"kernel_shape": weight.shape[2:]})
    return deform_conv2d(
        window.padded(x), offset, weight, bias, window.strides, 0, window.dilations, mask
    )


@operator("MaxPool")
def max_pool(x: Tensor, storage_order: int = 0, **attributes: Unpack[WindowAttributes]) -> Tensor:
    """Return the maxima. `storage_order` concerns only their indices, which are refused."""
    window = window_over(x, **attributes)
    padded = window.padded(x.to(torch.promote_types(x.dtype, torch.float32)), -math.inf)
    return _MAX_POOLS[x.ndim - 3](padded, window.kernel, window.strides, 0, window.dilations)


@operator("AveragePool")
def average_pool(
    x: Tensor, count_include_pad: int = 0, **attributes: Unpack[WindowAttributes]
) -> Tensor:
    window = window_over(x, **attributes)
    counted = _pad_maps(torch.ones_like(x[:1, :1]), window.before, window.after, count_include_pad)
    counts = _window_sums(_pad_maps(counted, 0, window.overhang), window)
    return _window_sums(window.padded(x), window) / counts


def _window_sums(x: Tensor, window: Window) -> Tensor:
    ones = x.new_ones(x.shape[1], 1, *window.kernel)
    return convolve(x, ones, group=len(ones), strides=window.strides, dilations=window.dilations)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


@operator("Gemm")
def linear(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.mT if transA else a) @ (b.mT if transB else b))
    return product if c is None else product + beta * c


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """Normalise by the stored statistics. Training mode has two more outputs, and so is refused."""
    # Not torch's batch norm, whose backward pass on the CPU misreads some gradients of one image.
    gain = scale * (variance + epsilon).rsqrt()
    shape = -1, *[1] * (x.ndim - 2)
    return torch.addcmul((bias - mean * gain).view(shape), x, gain.view(shape))


@operator("InstanceNormalization")
@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    epsilon: float = 1e-5,
    num_groups: int | None = None,
    stash_type: int = 1,
) -> Tensor:
    return torch.group_norm(x.contiguous(), num_groups or x.shape[1], scale, bias, epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = x.shape[axis:]
    bias = None if bias is None else bias.expand(shape)
    return torch.native_layer_norm(x, shape, scale.expand(shape), bias, epsilon)


@operator("LpNormalization")
def unit_length(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis)
