"""A frozen convolution and its transpose on the CPU, outside autograd, on channels-last maps."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from robust_det.core.padded import nonzero_rows
from robust_det.detectors.fast import winograd
from robust_det.detectors.fast.buffers import empty, is_huge, pixels, zeros

_SPARSE_BELOW = 0.2  # the share of pixels with a gradient under which visiting only those pays
_GROUP = 512  # such pixels that are visited at a time, so that their products stay in the cache
_PYRAMID_LEVELS = 6
_SMALL_MAP = 600  # pixels
_FEW_WEIGHTS = 256 * 256 * 9


class Geometry(NamedTuple):
    """In the order of `conv2d`'s arguments."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


# The forms that have a path of their own: the window, and its geometry.
_POINTWISE = (1, 1), Geometry((1, 1), (0, 0), (1, 1), 1)
_HALVING = (1, 1), Geometry((2, 2), (0, 0), (1, 1), 1)
_SAME_3X3 = (3, 3), Geometry((1, 1), (1, 1), (1, 1), 1)


@dataclass
class Kernel:
    """One frozen convolution. If `in_head`, pyramid levels may share it, and its gradient is often sparse."""

    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    relu: bool = False
    in_head: bool = False
    silu: bool = False  # left to the caller, whose backward pass needs the values before it
    _packed: dict[tuple[int, ...], Tensor] = field(default_factory=dict)
    _kept: "Kernel | None" = None

    def convolve(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Apply the convolution. With `add_to`, the result is added to it in place, before the ReLU."""
        if self._uses_winograd(x):
            out = winograd.convolve(x, self._pack(x), self.bias, add_to)
            return out.relu_() if self.relu else out
        stride, padding, dilation, groups = self.geometry
        shape = self._output_shape(x)
        if add_to is None and is_huge(shape, x.dtype):
            add_to = zeros(shape, x.dtype)  # cheaper than the page faults of a new tensor
        layer = self._pack(x), self.bias, padding, stride, dilation, groups
        activation = "relu" if self.relu else None
        if add_to is None:
            out = torch.ops.mkldnn._convolution_pointwise(x, *layer, activation or "none", [], None)
            # One channel has both layouts at once, and oneDNN then returns channels first.
            return out.contiguous(memory_format=torch.channels_last)
        accumulate = torch.ops.mkldnn._convolution_pointwise_.binary
        return accumulate(add_to, x, *layer, "add", None, activation, [], None)

    def transpose(self, gradient: Tensor, shape: torch.Size, add_to: Tensor | None) -> Tensor:
        """Return the gradient at an input of `shape`, given the gradient before the ReLU."""
        if self._form in (_POINTWISE, _SAME_3X3) or self._is_depthwise:
            return self._flipped(gradient).convolve(gradient, add_to)
        if self._form == _HALVING:
            out = zeros(shape, gradient.dtype) if add_to is None else add_to
            out[:, :, ::2, ::2].add_(self._flipped(gradient).convolve(gradient))
            return out
        # Only the input's shape and layout are read. `conv2d_input` would first fill a whole map.
        stride, padding, dilation, groups = self.geometry
        layer = self.weight, None, stride, padding, dilation, False, [0], groups
        only_input = True, False, False
        unread_input = empty(shape, gradient.dtype)
        out, _, _ = torch.ops.aten.convolution_backward(gradient, unread_input, *layer, only_input)
        out = out if add_to is None else add_to.add_(out)
        return out.contiguous(memory_format=torch.channels_last)

    def few_touched(self, gradient: Tensor) -> Tensor | None:
        """Return the pixels that have a gradient, if they are so few that `transpose_at` is faster."""
        if not (self.in_head and self._form in (_POINTWISE, _SAME_3X3)):
            return None
        touched = nonzero_rows(pixels(gradient))
        return touched if len(touched) < _SPARSE_BELOW * gradient[:, 0].numel() else None

    @cached_property
    def _form(self) -> tuple[torch.Size, Geometry]:
        return self.weight.shape[2:], self.geometry

    @cached_property
    def _is_depthwise(self) -> bool:
        """Whether each channel is filtered alone, into a map of the same size."""
        channels, inputs, height, width = self.weight.shape
        same_size = Geometry((1, 1), (height // 2, width // 2), (1, 1), channels)
        return inputs == 1 and height % 2 == width % 2 == 1 and self.geometry == same_size

    def _uses_winograd(self, x: Tensor) -> bool:
        return self._form == _SAME_3X3 and winograd.pays(x, self.weight)

    def _keeps_copies(self, x: Tensor) -> bool:
        """Check whether prepared weights are worth their memory. On a large map they save little time."""
        is_small = x.shape[2] * x.shape[3] <= _SMALL_MAP or self.weight.numel() <= _FEW_WEIGHTS
        return is_small or self.in_head or x.dtype != torch.float32

    def _flipped(self, gradient: Tensor) -> "Kernel":
        """Return the layer whose forward pass is this one's backward pass, ignoring the stride."""
        if self._kept is not None:
            return self._kept
        weight = self.weight if self._is_depthwise else self.weight.transpose(0, 1)
        if weight.shape[2:] != (1, 1):
            weight = weight.contiguous().flip(2, 3)
        flipped = Kernel(weight, None, self.geometry._replace(stride=(1, 1)), in_head=self.in_head)
        if self._keeps_copies(gradient):
            self._kept = flipped
        return flipped

    def _output_shape(self, x: Tensor) -> list[int]:
        axes = zip(x.shape[2:], self.weight.shape[2:], *self.geometry[:3], strict=True)
        sides = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]
        return [len(x), len(self.weight), *sides]

    def _pack(self, x: Tensor) -> Tensor:
        """Return the weights in oneDNN's layout for this shape and thread count. Any other is much slower."""
        if not self._keeps_copies(x):
            return self._reordered(x) if self._uses_winograd(x) else self.weight
        key = (*x.shape, torch.get_num_threads())
        if key not in self._packed:
            if len(self._packed) >= (_PYRAMID_LEVELS if self.in_head else 1):
                self._packed.clear()
            packed = self._reordered(x)
            # Most levels of a pyramid get the same layout, and so can share one copy.
            alike = (kept for kept in self._packed.values() if _have_one_layout(kept, packed))
            self._packed[key] = next(alike, packed)
        return self._packed[key]

    def _reordered(self, x: Tensor) -> Tensor:
        if self._uses_winograd(x):
            return winograd.transformed(self.weight, x)
        stride, padding, dilation, groups = self.geometry
        return torch.ops.mkldnn._reorder_convolution_weight(
            self.weight, padding, stride, dilation, groups, x.shape
        )

    @torch.autocast("cpu", enabled=False)
    def transpose_at(self, touched: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
        """Run `transpose` for a gradient that has `values` at the `touched` pixels, and zeros elsewhere."""
        out = zeros(shape, values.dtype)
        if not len(touched):
            return out
        (channels, height, width) = shape[1:]
        reach = self.geometry.padding[0]
        offsets = torch.arange(-reach, reach + 1, device=touched.device)
        down, right = torch.cartesian_prod(offsets, offsets).T
        # In float32, since oneDNN would compile a bfloat16 product for each number of pixels.
        taps = self.weight.permute(0, 2, 3, 1).flatten(1).float()
        for group, own in zip(touched.split(_GROUP), values.split(_GROUP), strict=True):
            y = (group // width % height)[:, None] + down
            x = (group % width)[:, None] + right
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            places = group[:, None] + down * width + right
            shares = (own.float() @ taps).view(len(group), -1, channels)
            pixels(out).index_add_(0, places[inside], shares[inside].to(out.dtype))
        return out


def _have_one_layout(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*map(torch.ops.mkldnn._get_mkldnn_serialized_md, (first, second)))
