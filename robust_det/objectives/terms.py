"""The pieces that objectives are made of."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_area, box_iou

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances

MATCH = 0.5  # the IoU from which COCO counts a hit
_PER_OBJECT = 32  # looking at few candidates keeps the backward pass sparse


def nothing(candidates: Candidates) -> Tensor:
    return candidates.logits[:1].sum() * 0


def balanced(costs: Tensor, target: Instances) -> Tensor:
    weights = 1 / (target.labels[:, None] == target.labels).sum(1).to(costs.dtype)
    return (costs * weights).sum() / weights.sum()


def log_hit(iou: Tensor, threshold: float) -> Tensor:
    """The log of a soft `iou > threshold`. Added to a logit, it discounts a candidate that is off the object."""
    # The second term shuts out a distant candidate, however confident it is.
    return F.logsigmoid((iou - threshold) / 0.05) - 60 * (threshold - 0.15 - iou).clamp(min=0)


def around(
    candidates: Candidates, target: Instances, threshold: float = MATCH
) -> tuple[Tensor, Tensor]:
    """For each object, the rows of the candidates likeliest to hit it, and their differentiable IoU with it."""
    count = min(_PER_OBJECT, len(candidates.logits))
    rows = target.labels.new_empty(len(target), count)
    with torch.no_grad():
        for label in target.labels.unique():
            mine = target.labels == label
            iou = box_iou(target.boxes[mine], candidates.boxes_of(slice(None), label)).nan_to_num(0)
            likely = candidates.logits[:, label] + ((iou - threshold) / 0.025).clamp(max=0)
            rows[mine] = likely.topk(count).indices
    boxes, truth = candidates.boxes_of(rows, target.labels[:, None]), target.boxes[:, None]
    shared = shared_area(boxes, truth)
    return rows, shared / (shared_area(boxes, boxes) + shared_area(truth, truth) - shared)


def shared_area(a: Tensor, b: Tensor) -> Tensor:
    sides = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(
        min=0
    )
    return sides[..., 0] * sides[..., 1]


def in_crowd(boxes: Tensor, labels: Tensor, target: Instances) -> Tensor:
    """Which detections lie mostly inside a crowd of their class, where COCO ignores them."""
    covered = shared_area(boxes[:, None], target.crowd_boxes) > MATCH * box_area(boxes)[:, None]
    return (covered & (labels[:, None] == target.crowd_labels)).any(1)


def false_detections(
    candidates: Candidates, target: Instances, classes: Tensor | None, count: int, limit: float
) -> tuple[Tensor, Tensor]:
    """The logits of the best `count` false detections, shared among `classes`, and their ranks within each.

    A box is false when its IoU with every object is under `limit`.
    """
    with torch.no_grad():
        if classes is None:
            best, labels = candidates.logits.max(1)
            rows = best.topk(min(50 * count, len(best))).indices
            labels = labels[rows]
        else:
            rows = (
                candidates.logits[:, classes]
                .topk(min(50 * count, len(candidates.logits)), dim=0)
                .indices
            )
            rows, labels = rows.flatten(), classes.expand_as(rows).flatten()
        boxes = candidates.boxes_of(rows, labels)
        on_object = box_iou(boxes, target.boxes) >= limit
        if classes is not None:
            on_object &= labels[:, None] == target.labels
        false = ~on_object.any(1) & ~in_crowd(boxes, labels, target) & (box_area(boxes) > 1)
        rows, labels, boxes = rows[false], labels[false], boxes[false]
        groups = torch.zeros_like(labels) if classes is None else labels
        kept = batched_nms(boxes, candidates.logits[rows, labels].to(boxes.dtype), groups, MATCH)
        rank = (
            F.one_hot(groups[kept], candidates.logits.shape[1])
            .cumsum(0)
            .gather(1, groups[kept, None])[:, 0]
        )
        wanted = rank <= max(count // (1 if classes is None else len(classes)), 2)
    return candidates.logits[rows[kept[wanted]], labels[kept[wanted]]], rank[wanted]
