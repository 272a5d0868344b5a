"""Gives RoIAlign's output a gradient in the corners of its regions, which the operator lacks."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from robust_det.core.padded import nonzero_rows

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
        # Most regions have no gradient. A GPU would have to wait to learn which.
        rows = nonzero_rows(gradient.flatten(1)) if gradient.is_cpu else slice(None)
        pooled, pooled_gradient = pooled[rows], gradient[rows]
        widths, heights = (regions[rows, 2:] - regions[rows, :2]).clamp(min=_LEAST_SIDE).unbind(1)
        # Summing over the channels first needs no temporary as large as the features.
        dtype = widths.dtype
        products = pooled.flatten(2).mT.to(dtype) @ pooled_gradient.flatten(2).to(dtype)
        products = products.view(len(pooled), *pooled.shape[2:], *pooled.shape[2:])
        left, right = _edge_gradients(torch.einsum("nyayb->nab", products), widths)
        top, bottom = _edge_gradients(torch.einsum("naxbx->nab", products), heights)
        region_gradient = torch.zeros_like(regions)
        region_gradient[rows] = torch.stack([left, top, right, bottom], 1)
        return gradient, region_gradient


def _edge_gradients(products: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients in each region's first and last edge along one axis.

    `products[n, a, b]` is the features of the bins at position a times the gradient of those at b.
    """
    bins = products.shape[1]
    slopes = torch.gradient(products, dim=1)[0] if bins > 1 else torch.zeros_like(products)
    per_bin = slopes.diagonal(dim1=1, dim2=2) * bins / widths[:, None]
    # A bin follows each edge in proportion to how near it lies.
    position = (torch.arange(bins, device=widths.device) + 0.5) / bins
    return (per_bin * (1 - position)).sum(1), (per_bin * position).sum(1)
