"""The feature pyramid and the region proposal head, without temporaries as large as the finest map."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork

from robust_det.detectors.fast import kernels
from robust_det.detectors.fast.buffers import Mask, empty, runs_tuned
from robust_det.detectors.fast.conv import FrozenConv


class InPlacePyramid(FeaturePyramidNetwork):
    """For lateral blocks that are convolutions alone, whose output nothing else holds."""

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        names, maps = list(x), list(x.values())
        if not runs_tuned(maps[0]) or len(maps) != len(self.inner_blocks):
            return super().forward(x)
        merged, outputs = None, []
        for level, lateral, smooth in reversed(
            list(zip(maps, self.inner_blocks, self.layer_blocks, strict=True))
        ):
            merged = lateral(level) if merged is None else _merge(lateral(level), merged)
            outputs.append(smooth(merged))
        outputs.reverse()
        if self.extra_blocks is not None:
            outputs, names = self.extra_blocks(outputs, maps, names)
        return OrderedDict(zip(names, outputs, strict=True))


def _merge(fine: Tensor, coarse: Tensor) -> Tensor:
    if fine.shape[2:] == (2 * coarse.shape[2], 2 * coarse.shape[3]):
        return _AddDoubled.apply(fine, coarse)
    return fine + F.interpolate(coarse, fine.shape[2:])


class _AddDoubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fine: Tensor, coarse: Tensor) -> Tensor:
        ctx.mark_dirty(fine)
        for column in (0, 1):
            fine.unflatten(2, (-1, 2))[..., column::2].add_(coarse[:, :, :, None])
        return fine

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, F.avg_pool2d(gradient, 2, divisor_override=1)


class SparseProposalHead(nn.Module):
    """Only the few hundred sampled anchors have a gradient, so the backward pass visits only their pixels."""

    def __init__(self, hidden: FrozenConv, objectness: FrozenConv, deltas: FrozenConv) -> None:
        super().__init__()
        self.hidden, self.objectness, self.deltas = hidden, objectness, deltas

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        pairs = [
            _Propose.apply(x, self) if runs_tuned(x) else self.outputs(self.hidden(x)) for x in maps
        ]
        return [objectness for objectness, _ in pairs], [deltas for _, deltas in pairs]

    def outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.objectness(hidden), self.deltas(hidden)


class _Propose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, head: SparseProposalHead) -> tuple[Tensor, Tensor]:
        hidden = head.hidden.convolve(x.detach())
        ctx.head, ctx.shape, ctx.mask = (
            head,
            x.shape,
            Mask(hidden) if ctx.needs_input_grad[0] else None,
        )
        return head.outputs(hidden)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        head, out = ctx.head, empty(*ctx.shape).zero_()
        weight = torch.cat([head.objectness.weight, head.deltas.weight]).flatten(1)
        for gradient, mask, result in zip(
            torch.cat(gradients, 1), ctx.mask.unpacked(), out, strict=True
        ):
            rows, columns = kernels.touched_pixels(gradient)
            values = weight.T @ gradient[:, rows, columns] * mask[:, rows, columns]
            kernels.add_transposed_at(result, values, rows, columns, head.hidden.weight)
        return out, None
