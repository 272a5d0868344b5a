"""The class loss and the box loss alone, the same for every family: the papers' A_cls and A_reg."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances

_POSITIVE = 0.5  # IoU
_BACKGROUND = 100  # the hardest negatives that count


@dataclass(frozen=True)
class ClassLoss:
    """Cross-entropy alone, on the objects and on the hardest background."""

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        classification, _ = object_losses(candidates, target)
        return classification.sum() + _background_loss(candidates, target)


@dataclass(frozen=True)
class BoxLoss:
    """L1 alone, between each object's box and those of its candidates."""

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        return object_losses(candidates, target)[1].sum()


def object_losses(candidates: Candidates, target: Instances) -> tuple[Tensor, Tensor]:
    """Return each object's cross-entropy and L1 loss, averaged over the candidates assigned to it."""
    overlap, objects = _assigned(candidates, target)
    rows = overlap.nonzero()[:, 0]
    objects = objects[rows]
    labels = target.labels[objects]
    boxes = target.boxes[objects]
    sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    classification = F.softplus(-candidates.logits[rows, labels])
    regression = ((candidates.boxes_of(rows, labels) - boxes).abs() / sizes).sum(1)
    members = objects == torch.arange(len(target), device=objects.device)[:, None]
    shares = (members / members.sum(1, keepdim=True).clamp(min=1)).to(boxes.dtype)
    return shares @ classification, shares @ regression


@torch.no_grad()
def _assigned(candidates: Candidates, target: Instances) -> tuple[Tensor, Tensor]:
    """Return each candidate's IoU with its object, or 0, and that object. Every object gets a candidate."""
    overlap = candidates.logits.new_zeros(len(candidates.logits))
    objects = torch.zeros_like(overlap, dtype=torch.int64)
    for index, (box, label) in enumerate(zip(target.boxes, target.labels, strict=True)):
        iou = box_iou(box[None], candidates.boxes_of(slice(None), label))[0].nan_to_num(0)
        least_iou = iou.amax().clamp(max=_POSITIVE)  # lowered if no candidate reaches it
        better = (iou >= least_iou) & (iou > overlap)
        overlap = torch.where(better, iou, overlap)
        objects = torch.where(better, index, objects)
    return overlap, objects


def _background_loss(candidates: Candidates, target: Instances) -> Tensor:
    is_object = _assigned(candidates, target)[0] > 0
    logits = candidates.logits.amax(1).masked_fill(is_object, -torch.inf)
    hardest = logits.topk(min(_BACKGROUND, len(logits))).values
    return F.softplus(hardest).mean() * max(len(target), 1)
