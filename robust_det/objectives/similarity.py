"""Differentiable mask IoU and OKS between candidates and objects, and the losses built on them."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances, to_numpy
from robust_det.core.padded import CandidateBatch, InstanceBatch, stack
from robust_det.core.shapes import SHAPE_NAMES, IouType
from robust_det.core.shapes.rle import Rle
from robust_det.objectives.terms import nearest_objects

_NEAR = 0.1  # a candidate whose box has less IoU with every object matches none by its shape


def nearest_by_type(
    iou_type: IouType,
    candidates: CandidateBatch,
    rows: Tensor,
    labels: Tensor,
    targets: InstanceBatch,
    is_exact: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return each (B, N) candidate's highest similarity with an object of its class, and that object.

    The rows come best first. Shapes are computed for the first `most_shapes` that lie near an
    object, and the boxes' IoU stands in for the rest. With `is_exact`, masks are thresholded.
    """
    ious, objects = nearest_objects(candidates.boxes_of(rows, labels), labels, targets)
    if iou_type == "bbox":
        return ious, objects
    results = []
    for index, (image, target) in enumerate(zip(candidates.each(), targets.given, strict=True)):
        iou = ious[index]
        nearest = objects[index]
        near = (iou > _NEAR).nonzero()[: image.most_shapes, 0]
        if len(near):
            shapes = image.shapes_of(iou_type, rows[index, near], labels[index, near])
            if iou_type == "segm":
                table = _mask_iou((shapes > 0.5).to(shapes) if is_exact else shapes, target)
            else:
                table = _oks(shapes, target)
            best = (table * (labels[index, near, None] == target.labels)).max(1)
            iou = iou.index_put((near,), best.values.to(iou))
            nearest = nearest.index_put((near,), best.indices)
        results.append((iou, nearest))
    return torch.stack([iou for iou, _ in results]), torch.stack([row for _, row in results])


def with_nearest(
    iou_type: IouType, detections: InstanceBatch, candidates: CandidateBatch, targets: InstanceBatch
) -> InstanceBatch:
    """Add each detection's nearest object, by the shape of the candidate that it came from."""
    pairs = zip(candidates.each(), detections.each(), strict=True)
    detections = InstanceBatch.of(detections.each())
    rows = stack([image.rows_of(reported) for image, reported in pairs])
    nearest = nearest_by_type(iou_type, candidates, rows, detections.labels, targets, is_exact=True)
    return replace(detections, nearest=nearest)


def scored_target(iou_type: IouType, target: Instances) -> Instances:
    """Return the objects that count for an IoU type. Those without keypoints join the crowds."""
    if iou_type == "bbox" or not len(target):
        return target
    if target.shapes is None:
        raise ValueError(f"iou_type={iou_type} needs `{SHAPE_NAMES[iou_type]}s` in each target")
    counts = torch.as_tensor(target.counts_for(iou_type), device=target.labels.device)
    return replace(
        target[counts],
        crowd_boxes=torch.cat([target.crowd_boxes, target.boxes[~counts]]),
        crowd_labels=torch.cat([target.crowd_labels, target.labels[~counts]]),
        crowd_shapes=None,
    )


def shape_losses(
    candidates: Candidates, target: Instances, rows: Tensor, objects: Tensor
) -> dict[str, Tensor]:
    """Return the mean of 1 - mask IoU and of 1 - OKS, for candidates that are assigned to objects."""
    losses = {}
    for iou_type in target.iou_types:
        if iou_type not in candidates.iou_types:
            continue
        counts = torch.as_tensor(target.counts_for(iou_type), device=objects.device)
        chosen = counts[objects].nonzero()[: candidates.most_shapes, 0]
        shapes = candidates.shapes_of(iou_type, rows[chosen], target.labels[objects[chosen]])
        table = _mask_iou(shapes, target) if iou_type == "segm" else _oks(shapes, target)
        errors = 1 - table.gather(1, objects[chosen, None])
        losses[f"loss_{SHAPE_NAMES[iou_type]}"] = errors.sum() / max(len(chosen), 1)
    return losses


def _mask_iou(masks: Tensor, target: Instances) -> Tensor:
    """Return the (N, M) soft IoU of (N, H, W) probabilities with the objects' masks at that size."""
    labelled = [_averaged_down(shape.rle, masks.shape[1:]) for shape in target.shapes]
    objects = torch.stack(labelled).to(masks).flatten(1)
    masks = masks.flatten(1)
    shared = masks @ objects.T
    return shared / (masks.sum(1, keepdim=True) + objects.sum(1) - shared).clamp(min=1e-6)


@lru_cache(512)  # every step of an attack needs the same ones
def _averaged_down(mask: Rle, size: tuple[int, int]) -> Tensor:
    with torch.inference_mode(False):
        return F.adaptive_avg_pool2d(torch.from_numpy(mask.decode())[None].float(), size)[0]


def _oks(points: Tensor, target: Instances) -> Tensor:
    """Return the (N, M) OKS of (N, K, 2) points with the objects, over their labelled keypoints."""
    count = points.shape[1]
    wanted = np.zeros((len(target), count, 3))
    scales = np.ones((len(target), count))
    for index, (shape, box) in enumerate(zip(target.shapes, to_numpy(target.boxes), strict=True)):
        if not shape.has("keypoints"):
            continue
        if len(shape.points) != count:
            raise ValueError(f"the model has {count} keypoints, and the labels {len(shape.points)}")
        wanted[index] = shape.points
        scales[index] = shape.oks_scales(box)
    is_labelled = points.new_tensor(wanted[..., 2] > 0)
    distances = (points[:, None, :, :2] - points.new_tensor(wanted[..., :2])).square().sum(3)
    closeness = (-distances / points.new_tensor(scales)).exp()
    return (closeness * is_labelled).sum(2) / is_labelled.sum(1).clamp(min=1)
