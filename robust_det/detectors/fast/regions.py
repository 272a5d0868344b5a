"""R-CNN's second stage, with a backward pass that visits only the regions that have a gradient."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import MultiScaleRoIAlign, poolers

from robust_det.core.padded import nonzero_rows
from robust_det.detectors.fast import buffers
from robust_det.detectors.fast.buffers import empty, pixels, zeros
from robust_det.detectors.fast.layers import Context
from robust_det.detectors.torchvision.region_gradient import FollowRegions

_REGIONS = 64  # at a time, so that their bins stay in the cache


class FrozenLinear(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, linear: nn.Linear, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        # With gaps between its rows, oneDNN takes a thousand times as long.
        self.register_buffer("weight", linear.weight.detach().to(dtype).contiguous())
        bias = None if linear.bias is None else linear.bias.detach().to(dtype)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        linear = _SparseLinear.apply if x.is_cpu else F.linear
        with torch.autocast(x.device.type, enabled=False):
            return linear(x.to(self.weight.dtype), self.weight, self.bias)


class _SparseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _linear(x, weight, bias)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = nonzero_rows(gradient)
        out = zeros((len(gradient), ctx.weight.shape[1]), gradient.dtype)
        return out.index_copy_(0, rows, _linear(gradient[rows], ctx.weight.T, None)), None, None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer, on oneDNN if possible. torch's float32 product uses MKL, which skips AVX-512 on AMD."""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if wide and x.dtype == torch.float32 and x.numel() and buffers.has_onednn():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], None)
    return F.linear(x, weight, bias)


class GatheringRoIAlign(MultiScaleRoIAlign):
    """RoIAlign with each bin as a weighted sum of whole pixels. The stock kernel goes channel by channel."""

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        maps = poolers._filter_input(x, self.featmap_names)
        regions = torch.cat(boxes)
        if self.sampling_ratio <= 0 or not len(regions):
            return super().forward(x, boxes, image_shapes)
        scales = self.scales
        mapper = self.map_levels
        if scales is None or mapper is None:
            canonical = self.canonical_scale, self.canonical_level
            scales, mapper = poolers._setup_scales(maps, image_shapes, *canonical)
        corners = regions.detach()
        level = mapper([corners]).clamp(0, len(maps) - 1)
        image = torch.repeat_interleave(level.new_tensor([len(each) for each in boxes]))
        heights, widths = level.new_tensor([each.shape[2:] for each in maps])[level].T
        left, top, right, bottom = (corners * corners.new_tensor(scales)[level, None]).T
        y, y_weights = _taps(top, bottom, heights, self.output_size[0], self.sampling_ratio)
        x_, x_weights = _taps(left, right, widths, self.output_size[1], self.sampling_ratio)
        y = (y + (image * heights)[:, None, None]) * widths[:, None, None]
        # Both as (regions, bins, taps).
        places = (y[:, :, None, :, None] + x_[:, None, :, None]).flatten(3).flatten(1, 2)
        weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None]).reshape_as(places)
        pooled = _Gather.apply(level, places, weights, *maps).unflatten(2, self.output_size)
        return FollowRegions.apply(pooled, regions) if regions.requires_grad else pooled


def _taps(start: Tensor, end: Tensor, size: Tensor, bins: int, samples: int) -> tuple[Tensor, ...]:
    """Return the cells that each bin reads along one axis, and their weights, as (regions, bins, taps)."""
    steps = (torch.arange(bins * samples, dtype=start.dtype, device="cpu") + 0.5) / (bins * samples)
    at = start[:, None] + steps * (end - start).clamp(min=1)[:, None]
    last = size[:, None] - 1
    inside = (at >= -1) & (at <= last + 1)
    at = at.nan_to_num(0).clamp(min=0).minimum(last)
    low = at.long()
    fraction = at.frac()
    cells = torch.stack([low, (low + 1).minimum(last)], 2)
    weights = torch.stack([1 - fraction, fraction], 2) * inside[..., None] / samples
    return cells.view(len(at), bins, -1), weights.view(len(at), bins, -1)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, level: Tensor, places: Tensor, weights: Tensor, *maps: Tensor
    ) -> Tensor:
        ctx.save_for_backward(level, places, weights)
        ctx.shapes = [each.shape for each in maps]
        out = empty((len(level), maps[0].shape[1], places.shape[1]), maps[0].dtype)
        for index, each in enumerate(maps):
            table = pixels(each.detach()).contiguous()
            for rows in (level == index).nonzero()[:, 0].split(_REGIONS):
                bags = places[rows].flatten(0, 1)
                shares = weights[rows].flatten(0, 1).to(out.dtype)
                bins = F.embedding_bag(bags, table, per_sample_weights=shares, mode="sum")
                out[rows] = bins.unflatten(0, (-1, places.shape[1])).transpose(1, 2)
        return out

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        level, places, weights = ctx.saved_tensors
        touched = nonzero_rows(gradient.flatten(1))
        maps = [zeros(shape, gradient.dtype) for shape in ctx.shapes]
        for index, each in enumerate(maps):
            rows = touched[level[touched] == index]
            bins = gradient[rows].transpose(1, 2).flatten(0, 1).contiguous()
            # The transpose is again a sum of bags: for each cell, the bins that read it.
            read, order = places[rows].flatten().sort(stable=True)
            cells, counts = read.unique_consecutive(return_counts=True)
            bags = order // places.shape[2]
            offsets = counts.cumsum(0) - counts
            shares = weights[rows].flatten()[order].to(gradient.dtype)
            sums = F.embedding_bag(bags, bins, offsets, per_sample_weights=shares, mode="sum")
            pixels(each).index_copy_(0, cells, sums)
        return None, None, None, *maps
