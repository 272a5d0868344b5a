"""The pieces that objectives are made of. B counts images, M objects, K their classes and N boxes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, InstanceBatch, at_least_float32, take
from robust_det.ops.suppression import survivors

MATCH = 0.5  # the IoU from which COCO counts a true positive
_CANDIDATES_PER_OBJECT = 32  # looking at few keeps the backward pass sparse
_CANDIDATES_PER_FALSE = 50  # that are looked at for each false positive that is wanted
_CHUNK = 2**15  # candidates that are compared with the objects at a time, to limit the memory
# In a crowded image, each box is compared only with those in its own region.
_CROWDED_PAIRS = 2**22
_BOXES_PER_REGION = 128

Index = tuple[Tensor, Tensor] | slice


class BatchObjective:
    """An objective that is written for a whole batch, and can be called on one image too."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        raise NotImplementedError

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        return self.batch(CandidateBatch.of([candidates]), InstanceBatch.of([target]))[0]


def iou_thresholds(like: Tensor) -> Tensor:
    """Return COCO's ten thresholds."""
    return torch.linspace(MATCH, 0.95, 10, device=like.device, dtype=like.dtype)


def balanced(costs: Tensor, targets: InstanceBatch) -> Tensor:
    """Average (B, M) costs within each class, and then over classes. An image without objects gets 0."""
    weights = targets.valid / targets.class_sizes.to(costs.dtype)
    return (costs * weights).sum(1) / weights.sum(1).clamp(min=0.5)


def log_hit(iou: Tensor, threshold: float) -> Tensor:
    """Return the log of a soft `iou > threshold`. Added to a logit, it discounts a candidate off the object."""
    # The second term shuts out a distant candidate, however confident it is.
    return F.logsigmoid((iou - threshold) / 0.05) - 60 * (threshold - 0.15 - iou).clamp(min=0)


def likeliest(
    candidates: CandidateBatch, targets: InstanceBatch, threshold: float = MATCH
) -> tuple[Tensor, Tensor]:
    """Return the (B, M, 32) rows of the candidates likeliest to match each object, and their IoU with it."""
    boxes = candidates.boxes.detach()
    logits = candidates.logits.detach()
    labels = targets.labels
    if _is_crowded(targets.boxes, boxes):
        # Of the candidates that do not touch an object, only the best of its class can be chosen.
        count = min(_CANDIDATES_PER_OBJECT, logits.shape[1])
        best_anywhere = logits[:, :, labels.unique()].topk(count, dim=1).indices
        rows = labels.new_zeros(*labels.shape, count)
        for objects, near in _regions(targets.boxes, boxes, always=best_anywhere):
            in_region = targets.boxes[objects], labels[objects]
            best_near = _likeliest_rows(boxes[:, near], logits[:, near], *in_region, threshold)
            rows[objects] = near[best_near]
    else:
        rows = _likeliest_rows(boxes, logits, targets.boxes, labels, threshold)
    return rows, overlap(candidates.boxes_of(rows, labels[..., None]), targets.boxes[:, :, None])


@torch.no_grad()
def _likeliest_rows(
    boxes: Tensor, logits: Tensor, object_boxes: Tensor, labels: Tensor, threshold: float
) -> Tensor:
    has_box_for_each_class = boxes.ndim == 4
    best_rows = labels.new_zeros(*labels.shape, 0)
    best_fits = object_boxes.new_zeros(best_rows.shape)
    for start in range(0, logits.shape[1], _CHUNK):
        chunk = boxes[:, start : start + _CHUNK]
        chunk = take(chunk.transpose(1, 2), labels) if has_box_for_each_class else chunk[:, None]
        class_logits = take(logits[:, start : start + _CHUNK].mT, labels)
        iou = overlap(chunk, object_boxes[:, :, None]).nan_to_num_(0)
        # A logit is discounted by 1 for each 0.025 that the IoU falls short.
        discounts = iou.sub_(threshold).div_(0.025).clamp_(max=0)
        top = (class_logits + discounts).topk(min(_CANDIDATES_PER_OBJECT, class_logits.shape[2]))
        # This chunk's best are merged with the best of the earlier chunks.
        fits = torch.cat([best_fits, top.values], 2)
        rows = torch.cat([best_rows, top.indices + start], 2)
        order = fits.argsort(dim=2, descending=True, stable=True)[..., :_CANDIDATES_PER_OBJECT]
        best_fits = fits.gather(2, order)
        best_rows = rows.gather(2, order)
    return best_rows


def around(
    candidates: Candidates, target: Instances, threshold: float = MATCH
) -> tuple[Tensor, Tensor]:
    """Run `likeliest` on one image."""
    rows, iou = likeliest(CandidateBatch.of([candidates]), InstanceBatch.of([target]), threshold)
    return rows[0, : len(target)], iou[0, : len(target)]


def nearest_objects(boxes: Tensor, labels: Tensor, targets: InstanceBatch) -> tuple[Tensor, Tensor]:
    """Return each (B, N) box's highest IoU with an object of its class, and that object's index."""
    _, objects = best_overlaps(boxes, labels, targets.boxes, targets.labels)
    has_same_class = (targets.labels.gather(1, objects) == labels) & (labels >= 0)
    return overlap(boxes, take(targets.boxes, objects)) * has_same_class, objects


@torch.no_grad()
def best_overlaps(
    boxes: Tensor,
    labels: Tensor,
    other_boxes: Tensor,
    other_labels: Tensor,
    above: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each (B, N) box's highest IoU with another of its label, and the first index that has it.

    With `above`, an IoU counts as 1 if it is higher than that, and otherwise as 0.
    """

    def compare(rows: Index, others: Tensor | slice) -> tuple[Tensor, Tensor]:
        iou = overlap(boxes[rows][:, :, None], other_boxes[:, None, others])
        if above is not None:
            iou = (iou > above).to(iou.dtype)
        has_same_label = labels[rows][:, :, None] == other_labels[:, None, others]
        return (iou * has_same_label).max(2)

    if not _is_crowded(boxes, other_boxes):
        return compare(slice(None), slice(None))
    best_ious = torch.zeros_like(labels, dtype=torch.result_type(boxes, other_boxes))
    best_indices = torch.zeros_like(labels)
    for rows, near in _regions(boxes, other_boxes, always=labels.new_zeros(1)):
        best_ious[rows], best_near = compare(rows, near)
        best_indices[rows] = near[best_near]
    return best_ious, best_indices


def _is_crowded(boxes: Tensor, other_boxes: Tensor) -> bool:
    count = boxes.shape[1]
    return count > _BOXES_PER_REGION and count * other_boxes.shape[1] > _CROWDED_PAIRS


def _regions(boxes: Tensor, other_boxes: Tensor, always: Tensor) -> Iterator[tuple[Index, Tensor]]:
    """Divide (B, N, 4) boxes into regions, and find the other boxes that reach into each.

    Yields an index into the boxes, and the positions of those other boxes, in ascending order.
    The positions in `always` are included for every region.
    """
    boxes = boxes.nan_to_num(0)
    images = torch.arange(len(boxes), device=boxes.device)[:, None]
    by_class = other_boxes.reshape(*other_boxes.shape[:2], -1, 4).nan_to_num(0)
    other_left, other_top, _, _ = by_class.amin(2).movedim(2, 0).contiguous()
    _, _, other_right, other_bottom = by_class.amax(2).movedim(2, 0).contiguous()
    regions_per_strip = math.ceil(math.sqrt(boxes.shape[1] / _BOXES_PER_REGION))
    from_top = boxes[..., 1].argsort()
    for strip in from_top.split(regions_per_strip * _BOXES_PER_REGION, 1):
        from_left = strip.gather(1, boxes[images, strip, 0].argsort())
        for rows in from_left.split(_BOXES_PER_REGION, 1):
            left, top, _, _ = boxes[images, rows].amin(1, keepdim=True).unbind(2)
            _, _, right, bottom = boxes[images, rows].amax(1, keepdim=True).unbind(2)
            meets_across = (other_right > left) & (other_left < right)
            meets_down = (other_bottom > top) & (other_top < bottom)
            is_near = (meets_across & meets_down).any(0)
            is_near[always] = True
            yield (images, rows), is_near.nonzero()[:, 0]


def area(boxes: Tensor) -> Tensor:
    width, height = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).unbind(-1)
    return width * height


def shared_area(a: Tensor, b: Tensor) -> Tensor:
    a_left, a_top, a_right, a_bottom = a.unbind(-1)
    b_left, b_top, b_right, b_bottom = b.unbind(-1)
    width = (a_right.minimum(b_right) - a_left.maximum(b_left)).clamp(min=0)
    height = (a_bottom.minimum(b_bottom) - a_top.maximum(b_top)).clamp(min=0)
    return width * height


def overlap(a: Tensor, b: Tensor) -> Tensor:
    """Compute the IoU of boxes whose shapes broadcast. Two empty boxes have an IoU of 0."""
    shared = shared_area(a, b)
    return shared / (area(a) + area(b) - shared).clamp(min=1e-12)


def in_crowd(boxes: Tensor, labels: Tensor, targets: InstanceBatch) -> Tensor:
    """Check which (B, N) detections lie mostly inside a crowd of their class, where COCO ignores them."""
    crowds = targets.crowds
    boxes = boxes[:, :, None]
    is_covered = shared_area(boxes, crowds.boxes[:, None]) > MATCH * area(boxes)
    return (is_covered & (labels[..., None] == crowds.labels[:, None])).any(2)


def false_of_any_class(
    candidates: CandidateBatch, targets: InstanceBatch, count: int, limit: float
) -> tuple[Tensor, Tensor]:
    """Return the (B, count) logits of the best false positives, and a mask that is false for padding.

    A box is false when its IoU with every object is under `limit`.
    """
    with torch.no_grad():
        best_logits = at_least_float32(candidates.logits.amax(2))
        scores, rows = best_logits.topk(min(_CANDIDATES_PER_FALSE * count, best_logits.shape[1]))
        labels = candidates.logits_of(rows).argmax(2)
        boxes = candidates.boxes_of(rows, labels)
        is_on_object = (overlap(boxes[:, :, None], targets.boxes[:, None]) >= limit).any(2)
        is_false = ~is_on_object & ~in_crowd(boxes, labels, targets) & (area(boxes) > 1)
        kept, is_real = survivors(boxes, scores, is_false, MATCH, count)
    return candidates.logits_of(rows.gather(1, kept), labels.gather(1, kept)), is_real


def false_of_own_classes(
    candidates: CandidateBatch, targets: InstanceBatch, count: int, limit: float
) -> tuple[Tensor, Tensor]:
    """Return the best false positives of the objects' classes as (B, K, count), sharing `count` among them.

    Only objects of its own class keep a box from being false.
    """
    classes = targets.classes[..., None]
    with torch.no_grad():
        logits = at_least_float32(take(candidates.logits.mT, targets.classes))
        scores, rows = logits.topk(min(_CANDIDATES_PER_FALSE * count, logits.shape[2]))
        boxes = candidates.boxes_of(rows, classes)
        # Each object is compared only with the boxes of its own class.
        is_of_class = (classes == targets.labels[:, None]).float()  # (B, K, M)
        class_of_object = is_of_class.argmax(1)  # (B, M), as an index into K
        boxes_by_object = take(boxes, class_of_object)
        is_near = overlap(boxes_by_object, targets.boxes[:, :, None]) >= limit
        near_object_counts = is_of_class @ is_near.float()  # (B, K, N)
        is_on_object = near_object_counts > 0
        is_in_crowd = in_crowd(boxes.flatten(1, 2), classes.expand_as(rows).flatten(1), targets)
        is_real_class = classes >= 0
        is_false = ~is_on_object & ~is_in_crowd.view_as(rows) & (area(boxes) > 1) & is_real_class
        per_class = count // is_real_class.sum(1, keepdim=True).clamp(min=1)
        kept, is_real = survivors(
            boxes, scores, is_false, MATCH, count, wanted=per_class.clamp(min=2)
        )
    return candidates.logits_of(rows.gather(2, kept), classes), is_real
