"""A per-image score that ranks two attack results on the same image."""

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.padded import InstanceBatch
from robust_det.objectives.terms import MATCH, balanced, in_crowd, iou_thresholds, nearest_objects

_FALSE_POSITIVE_WEIGHT = 0.05
_USUAL_MOST_DETECTIONS = 100


def moved_scores(
    detections: InstanceBatch, moved: InstanceBatch, original: InstanceBatch
) -> Tensor:
    """Score images whose objects moved. Those that left the frame count as found, so that gains nothing."""
    original_counts = original.valid.sum(1)
    share_in_frame = torch.where(original_counts > 0, moved.valid.sum(1) / original_counts, 1)
    return share_in_frame * image_scores(detections, moved) + (1 - share_in_frame)


def image_score(detections: Instances, target: Instances) -> Tensor:
    return image_scores(InstanceBatch.of([detections]), InstanceBatch.of([target]))[0]


def image_scores(detections: InstanceBatch, targets: InstanceBatch) -> Tensor:
    """Score how well the model does on each image, for an attack to minimise.

    It is the image's own AP with each true positive weighted by its score, since a faint one ranks low
    among other images' detections. Confident false positives outrank those, so they take off a little.
    """
    boxes = detections.boxes.to(targets.boxes.dtype)
    labels = detections.labels
    scores = detections.scores
    iou, objects = nearest_objects(boxes, labels, targets)
    is_on_object = iou >= MATCH
    is_counted = is_on_object | ~in_crowd(boxes, labels, targets)

    # Each object's best score at each threshold, as (images, thresholds, objects).
    scores_on_objects = scores[:, None] * (iou[:, None] >= iou_thresholds(scores)[:, None])
    best_scores = scores.new_zeros(*scores_on_objects.shape[:2], targets.labels.shape[1])
    best_scores.scatter_reduce_(
        2, objects[:, None].expand_as(scores_on_objects), scores_on_objects, "amax"
    )
    object_labels = targets.labels[:, None].expand_as(best_scores)
    counted_labels = labels.masked_fill(~is_counted, -1)[:, None].expand_as(scores_on_objects)
    every_score = scores[:, None].expand_as(scores_on_objects)
    # The precision at each object's best score, among the detections of its class.
    true_so_far = _count_at_least(best_scores, object_labels, best_scores, object_labels)
    all_so_far = _count_at_least(best_scores, object_labels, every_score, counted_labels)
    precision = true_so_far / all_so_far.maximum(true_so_far).clamp(min=1)

    has_objects_class = (labels[..., None] == targets.classes[:, None]).any(2)
    image_is_empty = ~targets.valid.any(1, keepdim=True)
    is_false = is_counted & ~is_on_object & (has_objects_class | image_is_empty)
    penalty = _FALSE_POSITIVE_WEIGHT * (scores.square() * is_false).sum(1) / _USUAL_MOST_DETECTIONS
    return balanced((best_scores * precision).mean(1), targets) - penalty


def _count_at_least(
    scores: Tensor, labels: Tensor, other_scores: Tensor, other_labels: Tensor
) -> Tensor:
    """Count, for each score, the others that have its label and are at least as high."""
    # Scores are at most 1, so these keys order by label and then by score.
    keys = (2 * other_labels + other_scores.double()).sort().values
    first = torch.searchsorted(keys, 2 * labels + scores.double())
    # A label's keys end at 2 * label + 1, and the next label's start at 2 * label + 2.
    end_of_label = torch.searchsorted(keys, 2 * labels.double() + 1.5)
    return end_of_label - first
