"""A per-image score that ranks two attack results on the same image."""

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.padded import InstanceBatch
from robust_det.objectives.terms import balanced, in_crowd, overlap

_FALSE_POSITIVE_WEIGHT = 0.05


def moved_scores(found: InstanceBatch, moved: InstanceBatch, original: InstanceBatch) -> Tensor:
    """Score images whose objects moved. Those that left the frame count as found, so that gains nothing."""
    before = original.valid.sum(1)
    kept = torch.where(before > 0, moved.valid.sum(1) / before, 1)
    return kept * image_scores(found, moved) + (1 - kept)


def image_score(found: Instances, target: Instances) -> Tensor:
    return image_scores(InstanceBatch.of([found]), InstanceBatch.of([target]))[0]


def image_scores(found: InstanceBatch, targets: InstanceBatch) -> Tensor:
    """Score how well the model does on each image, for an attack to minimise.

    It is the image's own AP with each hit weighted by its score, since a faint hit ranks low among other
    images' detections. Confident false positives outrank other images' hits, so they take off a little.
    """
    boxes, labels, scores = found.boxes.to(targets.boxes.dtype), found.labels, found.scores
    same_class = (labels[:, None] == targets.labels[..., None]) & targets.valid[..., None]
    iou = overlap(targets.boxes[:, :, None], boxes[:, None]) * same_class
    hit = (iou >= 0.5).any(1)
    counted = ~in_crowd(boxes, labels, targets) | hit
    matters = same_class.any(1) | ~targets.valid.any(1, keepdim=True)
    penalty = _FALSE_POSITIVE_WEIGHT * (scores.square() * (counted & ~hit & matters)).sum(1) / 100
    thresholds = torch.linspace(0.5, 0.95, 10, device=scores.device).view(-1, 1, 1, 1)
    # A detection finds one object at most.
    nearest = (iou == iou.amax(1, keepdim=True)) & (iou >= thresholds)
    best = (nearest * scores[:, None]).amax(3)  # (thresholds, images, objects)
    rank = ((scores[:, None] >= best[..., None]) & same_class & counted[:, None]).sum(3)
    hits = ((best[:, :, None] >= best[..., None]) & targets.siblings).sum(3)
    credit = (best * hits / rank.maximum(hits).clamp(min=1)).mean(0)
    return balanced(credit, targets) - penalty
