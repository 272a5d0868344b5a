"""The measure by which one result is worse than another for a single image."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

from robust_det.core.instances import Instances
from robust_det.objectives.terms import in_crowd

_FALSE_ALARM_WEIGHT = 0.05


def moved_score(found: Instances, moved: Instances, original: Instances) -> Tensor:
    """`image_score`, with objects that left the frame counted as found, so that hiding labels gains nothing."""
    kept = len(moved) / len(original) if len(original) else 1.0
    return kept * image_score(found, moved) + (1 - kept)


def image_score(found: Instances, target: Instances) -> Tensor:
    """How well the model does on one image, for an attack to minimise.

    It is the image's own AP with each hit weighted by its score, since a faint hit ranks low among other
    images' detections. Confident false detections outrank other images' hits, so they take off a little.
    """
    boxes, labels, scores = found.boxes, found.labels, found.scores
    same_class = labels == target.labels[:, None]
    iou = box_iou(target.boxes, boxes.to(target.boxes.dtype)) * same_class
    counted = ~in_crowd(boxes, labels, target) | (iou >= 0.5).any(0)
    false = counted & ~(iou >= 0.5).any(0) & (same_class.any(0) if len(target) else True)
    alarms = _FALSE_ALARM_WEIGHT * (scores.square() * false).sum() / 100
    if not len(target) or not len(scores):
        return -alarms
    thresholds = torch.linspace(0.5, 0.95, 10, device=scores.device)[:, None, None]
    nearest = (iou == iou.amax(0)) & (iou >= thresholds)  # a detection finds one object at most
    best = (nearest * scores).amax(2)  # (thresholds, objects)
    siblings = target.labels == target.labels[:, None]
    rank = ((scores >= best[..., None]) & same_class & counted).sum(2)
    hits = ((best[:, None, :] >= best[..., None]) & siblings).sum(2)
    credit = (best * hits / rank.maximum(hits)).mean(0)
    weights = 1 / siblings.sum(1)
    return (credit * weights).sum() / weights.sum() - alarms
