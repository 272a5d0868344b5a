"""Gives RoIAlign's output a gradient in the corners of its regions, which the operator lacks."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

_LEAST_SIDE = 4  # pixels; the bins of a smaller region all read one cell


class FollowRegions(torch.autograd.Function):
    """Returns (N, C, H, W) pooled features unchanged, with a gradient in their (N, 4) regions.

    Moving a corner slides each bin over the feature map. The neighbouring bins show what the bin
    would meet there, so their differences stand in for the slope of the map.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, pooled: Tensor, regions: Tensor) -> Tensor:
        ctx.save_for_backward(pooled, regions)
        return pooled.view_as(pooled)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, Tensor]:
        pooled, regions = ctx.saved_tensors  # type: ignore[attr-defined]
        widths, heights = (regions[:, 2:] - regions[:, :2]).clamp(min=_LEAST_SIDE).unbind(1)
        left, right = _edge_gradients(pooled, gradient, widths)
        top, bottom = _edge_gradients(pooled.mT, gradient.mT, heights)
        return gradient, torch.stack([left, top, right, bottom], 1)


def _edge_gradients(pooled: Tensor, gradient: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients in each region's first and last edge along the last dimension."""
    bins = pooled.shape[3]
    slope = torch.gradient(pooled, dim=3)[0] if bins > 1 else torch.zeros_like(pooled)
    per_bin = (slope * gradient).sum((1, 2), dtype=widths.dtype) * bins / widths[:, None]
    # A bin follows each edge in proportion to how near it lies.
    position = (torch.arange(bins, device=widths.device) + 0.5) / bins
    return (per_bin * (1 - position)).sum(1), (per_bin * position).sum(1)
