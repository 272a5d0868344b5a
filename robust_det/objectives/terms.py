"""The pieces that objectives are made of. B counts images, M objects and K their classes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, InstanceBatch, at_least_float32, take
from robust_det.ops.suppression import survivors

MATCH = 0.5  # the IoU from which COCO counts a hit
_PER_OBJECT = 32  # looking at few candidates keeps the backward pass sparse
_PER_FALSE = 50  # candidates that are looked at for each false detection
_STRIP = 2**15  # candidates that are compared with all objects at a time, to bound memory
_MOST_PAIRS = 2**22  # of a candidate and an object, which makes the strips shorter in a crowd


class BatchObjective:
    """An objective that is written for a whole batch, and can be called on one image too."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        raise NotImplementedError

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        return self.batch(CandidateBatch.of([candidates]), InstanceBatch.of([target]))[0]


def balanced(costs: Tensor, targets: InstanceBatch) -> Tensor:
    """Average (B, M) costs within each class, and then over classes. An image without objects gets 0."""
    weights = targets.valid / targets.siblings.sum(2).clamp(min=1).to(costs.dtype)
    return (costs * weights).sum(1) / weights.sum(1).clamp(min=0.5)


def log_hit(iou: Tensor, threshold: float) -> Tensor:
    """Return the log of a soft `iou > threshold`. Added to a logit, it discounts a candidate off the object."""
    # The second term shuts out a distant candidate, however confident it is.
    return F.logsigmoid((iou - threshold) / 0.05) - 60 * (threshold - 0.15 - iou).clamp(min=0)


def likeliest(
    candidates: CandidateBatch, targets: InstanceBatch, threshold: float = MATCH
) -> tuple[Tensor, Tensor]:
    """Return the (B, M, 32) rows of the candidates likeliest to hit each object, and their IoU with it."""
    truth, labels = targets.boxes[:, :, None], targets.labels
    best, places = [], []
    with torch.no_grad():
        strip = min(_STRIP, max(_MOST_PAIRS // labels.shape[1], _PER_OBJECT))
        for start in range(0, candidates.logits.shape[1], strip):
            boxes = candidates.boxes[:, start : start + strip]
            boxes = boxes[:, None] if boxes.ndim == 3 else take(boxes.transpose(1, 2), labels)
            logits = take(candidates.logits[:, start : start + strip].mT, labels)
            discount = overlap(boxes, truth).nan_to_num_(0).sub_(threshold).div_(0.025)
            top = (logits + discount.clamp_(max=0)).topk(min(_PER_OBJECT, logits.shape[2]))
            best.append(top.values)
            places.append(top.indices + start)
        order = torch.cat(best, 2).argsort(dim=2, descending=True, stable=True)
        rows = torch.cat(places, 2).gather(2, order[..., :_PER_OBJECT])
    return rows, overlap(candidates.boxes_of(rows, labels[..., None]), truth)


def around(
    candidates: Candidates, target: Instances, threshold: float = MATCH
) -> tuple[Tensor, Tensor]:
    """Run `likeliest` on one image."""
    rows, iou = likeliest(CandidateBatch.of([candidates]), InstanceBatch.of([target]), threshold)
    return rows[0, : len(target)], iou[0, : len(target)]


def area(boxes: Tensor) -> Tensor:
    width, height = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).unbind(-1)
    return width * height


def shared_area(a: Tensor, b: Tensor) -> Tensor:
    a_left, a_top, a_right, a_bottom = a.unbind(-1)
    b_left, b_top, b_right, b_bottom = b.unbind(-1)
    width = (a_right.minimum(b_right) - a_left.maximum(b_left)).clamp(min=0)
    return width * (a_bottom.minimum(b_bottom) - a_top.maximum(b_top)).clamp(min=0)


def overlap(a: Tensor, b: Tensor) -> Tensor:
    """Compute the IoU of boxes whose shapes broadcast. Two empty boxes have an IoU of 0."""
    shared = shared_area(a, b)
    return shared / (area(a) + area(b) - shared).clamp(min=1e-12)


def in_crowd(boxes: Tensor, labels: Tensor, targets: InstanceBatch) -> Tensor:
    """Check which (B, N) detections lie mostly inside a crowd of their class, where COCO ignores them."""
    boxes, crowds = boxes[:, :, None], targets.crowds
    covered = shared_area(boxes, crowds.boxes[:, None]) > MATCH * area(boxes)
    return (covered & (labels[..., None] == crowds.labels[:, None])).any(2)


def false_of_any_class(
    candidates: CandidateBatch, targets: InstanceBatch, count: int, limit: float
) -> tuple[Tensor, Tensor]:
    """Return the (B, count) logits of the best false positives, and a mask that is false for padding.

    A box is false when its IoU with every object is under `limit`.
    """
    with torch.no_grad():
        best = at_least_float32(candidates.logits.amax(2))
        scores, rows = best.topk(min(_PER_FALSE * count, best.shape[1]))
        labels = candidates.logits_of(rows).argmax(2)
        boxes = candidates.boxes_of(rows, labels)
        on_object = (overlap(boxes[:, :, None], targets.boxes[:, None]) >= limit).any(2)
        false = ~on_object & ~in_crowd(boxes, labels, targets) & (area(boxes) > 1)
        kept, real = survivors(boxes, scores, false, MATCH, count)
    return candidates.logits_of(rows.gather(1, kept), labels.gather(1, kept)), real


def false_of_own_classes(
    candidates: CandidateBatch, targets: InstanceBatch, count: int, limit: float
) -> tuple[Tensor, Tensor]:
    """Return the best false positives of the objects' classes as (B, K, count), sharing `count` among them.

    Only objects of its own class keep a box from being false.
    """
    classes = targets.classes[..., None]
    with torch.no_grad():
        logits = at_least_float32(take(candidates.logits.mT, targets.classes))
        scores, rows = logits.topk(min(_PER_FALSE * count, logits.shape[2]))
        boxes = candidates.boxes_of(rows, classes)
        members = (classes == targets.labels[:, None]).float()  # (B, K, M)
        near = overlap(take(boxes, members.argmax(1)), targets.boxes[:, :, None]) >= limit
        on_object = members @ near.float() > 0
        crowded = in_crowd(boxes.flatten(1, 2), classes.expand_as(rows).flatten(1), targets)
        false = ~on_object & ~crowded.view_as(rows) & (area(boxes) > 1) & (classes >= 0)
        share = count // (classes >= 0).sum(1, keepdim=True).clamp(min=1)
        kept, real = survivors(boxes, scores, false, MATCH, count, wanted=share.clamp(min=2))
    return candidates.logits_of(rows.gather(2, kept), classes), real
