"""RetinaNet's class head and focal loss without their two dozen temporaries, each as large as the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.retinanet import RetinaNetClassificationHead
from torchvision.ops import sigmoid_focal_loss

from robust_det.detectors.fast.buffers import empty, runs_tuned, transpose_into

_NEGATIVE_WEIGHT = 0.75  # 1 - alpha; gamma is 2
_STRIP = 1 << 17


class StripwiseFocalHead(RetinaNetClassificationHead):
    def forward(self, x: list[Tensor]) -> Tensor:
        if not runs_tuned(x[0]):
            return super().forward(x)
        return _ByPixel.apply(*(self.cls_logits(self.conv(level)) for level in x)).view(
            len(x[0]), -1, self.num_classes
        )

    def compute_loss(
        self, targets: list[Any], outputs: dict[str, Tensor], matches: list[Tensor]
    ) -> Tensor:
        if not runs_tuned(outputs["cls_logits"]) or len(targets) > 1:
            return super().compute_loss(targets, outputs, matches)
        (matched,) = matches
        rows = (matched >= 0).nonzero()[:, 0]
        ignored = (matched == self.BETWEEN_THRESHOLDS).nonzero()[:, 0]
        total = _Focal.apply(
            outputs["cls_logits"].squeeze(0), rows, targets[0]["labels"][matched[rows]], ignored
        )
        return total / max(1, len(rows))


class _ByPixel(torch.autograd.Function):
    """Maps of (N, channels, H, W) as one (N, pixels, channels), in one copy."""

    @staticmethod
    def forward(ctx: Any, *maps: Tensor) -> Tensor:
        ctx.shapes, ctx.pixels = (
            [each.shape for each in maps],
            [each[0, 0].numel() for each in maps],
        )
        out = empty(len(maps[0]), sum(ctx.pixels), maps[0].shape[1])
        for index, image in enumerate(out):
            for part, each in zip(image.split(ctx.pixels), maps, strict=True):
                transpose_into(part, each[index].flatten(1))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        maps = [empty(*shape) for shape in ctx.shapes]
        for index, image in enumerate(gradient):
            for part, each in zip(image.split(ctx.pixels), maps, strict=True):
                transpose_into(each[index].flatten(1), part)
        return tuple(maps)


class _Focal(torch.autograd.Function):
    """Treats every logit as a negative, strip by strip, and then mends the few that are not."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, labels: Tensor, ignored: Tensor) -> Tensor:
        slopes = empty(*logits.shape).copy_(logits)
        slopes[ignored] = slopes[rows, labels] = -torch.inf
        total = logits.new_zeros((), dtype=torch.float64)
        for strip in slopes.view(-1).split(_STRIP):
            # Below -20 the slope is under 1e-26 and would soon be denormal, which is slow.
            p = strip.clamp_(min=-20).sigmoid()
            entropy, weight = F.softplus(strip), p.square().mul_(_NEGATIVE_WEIGHT)
            total += (weight * entropy).sum()
            torch.mul(weight, p.addcmul(1 - p, entropy, value=2), out=strip)
        with torch.enable_grad():
            hits = logits.detach()[rows, labels].requires_grad_()
            loss = sigmoid_focal_loss(hits, torch.ones_like(hits), reduction="sum")
            slopes[rows, labels] = torch.autograd.grad(loss, hits)[0]
        ctx.save_for_backward(slopes)
        return (total + loss.detach()).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (slopes,) = ctx.saved_tensors
        return torch.mul(slopes, gradient, out=empty(*slopes.shape)), None, None, None
