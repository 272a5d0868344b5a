"""R-CNN's second stage, with a backward pass that visits only the regions that have a gradient."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import MultiScaleRoIAlign, poolers

from robust_det.detectors.fast.buffers import empty, runs_tuned, transpose_into


def _rows_with_gradient(gradient: Tensor) -> Tensor:
    flat = gradient.flatten(1)
    return (flat.amax(1).ne(0) | flat.amin(1).ne(0)).nonzero()[:, 0]


class FrozenLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return (_Linear.apply if runs_tuned(x) else F.linear)(x, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = _rows_with_gradient(gradient)
        out = empty(len(gradient), ctx.weight.shape[1]).zero_()
        return out.index_copy_(0, rows, gradient[rows] @ ctx.weight), None, None


class GatheringRoIAlign(nn.Module):
    """RoIAlign as a sparse matrix applied to whole feature vectors; the stock kernel goes channel by channel."""

    def __init__(self, stock: MultiScaleRoIAlign) -> None:
        super().__init__()
        self.stock = stock

    def forward(
        self, features: dict[str, Tensor], boxes: list[Tensor], sizes: list[tuple[int, int]]
    ) -> Tensor:
        stock = self.stock
        maps = poolers._filter_input(features, stock.featmap_names)
        scales, mapper = stock.scales, stock.map_levels
        if scales is None or mapper is None:
            scales, mapper = poolers._setup_scales(
                maps, sizes, stock.canonical_scale, stock.canonical_level
            )
        if not runs_tuned(maps[0]) or len(boxes) > 1 or not len(boxes[0]):
            return poolers._multiscale_roi_align(
                maps, boxes, stock.output_size, stock.sampling_ratio, scales, mapper
            )
        (regions,) = boxes
        level = mapper(boxes).clamp(max=len(maps) - 1)
        shapes = torch.tensor([each.shape[2:] for each in maps], device="cpu")
        starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
        regions = regions * regions.new_tensor(scales)[level, None]
        (heights, widths), samples = shapes[level].T, stock.sampling_ratio
        y, y_weights = _taps(regions[:, 1], regions[:, 3], heights, stock.output_size[0], samples)
        x, x_weights = _taps(regions[:, 0], regions[:, 2], widths, stock.output_size[1], samples)
        y = y * widths[:, None, None] + starts[level, None, None]
        places = (y[:, :, None, :, None] + x[:, None, :, None, :]).flatten(3).flatten(1, 2)
        weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).reshape(
            places.shape
        )
        return _Gather.apply(places, weights, *maps).unflatten(2, stock.output_size)


def _taps(
    start: Tensor, end: Tensor, size: Tensor, bins: int, samples: int
) -> tuple[Tensor, Tensor]:
    """Along one axis, the cells that each bin reads and their weights, both (regions, bins, 2 * samples)."""
    steps = (torch.arange(bins * samples, device="cpu") + 0.5) / (bins * samples)
    at = start[:, None] + steps * (end - start).clamp(min=1)[:, None]
    last = size[:, None] - 1
    inside = (at >= -1) & (at <= last + 1)
    at = at.clamp(min=0).minimum(last)
    low, fraction = at.long(), at.frac()
    cells = torch.stack([low, (low + 1).minimum(last)], 2)
    weights = torch.stack([1 - fraction, fraction], 2) * inside[..., None] / samples
    return cells.view(len(at), bins, -1), weights.view(len(at), bins, -1)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, places: Tensor, weights: Tensor, *maps: Tensor) -> Tensor:
        ctx.save_for_backward(places, weights)
        ctx.shapes, ctx.cells = [each.shape for each in maps], [each[0, 0].numel() for each in maps]
        table = empty(sum(ctx.cells), maps[0].shape[1])
        for part, each in zip(table.split(ctx.cells), maps, strict=True):
            transpose_into(part, each[0].flatten(1))
        pooled = F.embedding_bag(
            places.flatten(0, 1), table, per_sample_weights=weights.flatten(0, 1), mode="sum"
        )
        return pooled.view(*places.shape[:2], -1).transpose(1, 2).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows = _rows_with_gradient(gradient)
        places, weights = (saved[rows] for saved in ctx.saved_tensors)
        bins = gradient[rows].transpose(1, 2).flatten(0, 1)
        # The transposed product is again a sum of bags: one for each cell, holding the bins that read it.
        cells, order = places.flatten().sort(stable=True)
        offsets = torch.searchsorted(cells, torch.arange(sum(ctx.cells), device="cpu"))
        table = F.embedding_bag(
            order // places.shape[2],
            bins,
            offsets,
            per_sample_weights=weights.flatten()[order],
            mode="sum",
        )
        maps = [empty(*shape) for shape in ctx.shapes]
        for each, part in zip(maps, table.split(ctx.cells), strict=True):
            transpose_into(each[0].flatten(1), part)
        return None, None, *maps
