"""RetinaNet's focal loss without its two dozen temporaries, each as large as the logits."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.retinanet import RetinaNetClassificationHead
from torchvision.ops import sigmoid_focal_loss

from robust_det.detectors.fast.buffers import empty
from robust_det.detectors.fast.layers import Context

_NEGATIVE_WEIGHT = 0.75  # 1 - alpha; gamma is 2
_STRIP = 1 << 17


class StripwiseFocalHead(RetinaNetClassificationHead):
    def compute_loss(
        self, targets: list[dict[str, Tensor]], outputs: dict[str, Tensor], matches: list[Tensor]
    ) -> Tensor:
        if len(targets) > 1:
            return super().compute_loss(targets, outputs, matches)
        (matched,) = matches
        rows = (matched >= 0).nonzero()[:, 0]
        labels = targets[0]["labels"][matched[rows]]
        ignored = (matched == self.BETWEEN_THRESHOLDS).nonzero()[:, 0]
        total = _Focal.apply(outputs["cls_logits"].squeeze(0), rows, labels, ignored)
        return total / max(1, len(rows))


class _Focal(torch.autograd.Function):
    """Treats every logit as a negative, strip by strip, and then corrects the few that are not."""

    @staticmethod
    def forward(
        ctx: Context, logits: Tensor, rows: Tensor, labels: Tensor, ignored: Tensor
    ) -> Tensor:
        slopes = empty(logits.shape, torch.promote_types(logits.dtype, torch.float32)).copy_(logits)
        hits = slopes[rows, labels].requires_grad_()
        slopes[ignored] = slopes[rows, labels] = -torch.inf
        total = logits.new_zeros((), dtype=torch.float64)
        for strip in slopes.view(-1).split(_STRIP):
            # Below -20 the slope is under 1e-26 and would soon be denormal, which is slow.
            p = strip.clamp_(min=-20).sigmoid()
            entropy = F.softplus(strip)
            weight = p.square().mul_(_NEGATIVE_WEIGHT)
            total += (weight * entropy).sum()
            torch.mul(weight, p.addcmul(1 - p, entropy, value=2), out=strip)
        with torch.enable_grad():
            loss = sigmoid_focal_loss(hits, torch.ones_like(hits), reduction="sum")
        slopes[rows, labels] = torch.autograd.grad(loss, hits)[0]
        ctx.save_for_backward(slopes)
        return (total + loss.detach()).to(slopes.dtype)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (slopes,) = ctx.saved_tensors
        return torch.mul(slopes, gradient, out=empty(slopes.shape, slopes.dtype)), None, None, None
