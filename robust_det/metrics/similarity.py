"""COCO's similarities of masks and of keypoints, which matching uses in place of the boxes' IoU."""

import numpy as np

from robust_det.core.instances import Instances
from robust_det.core.shapes import IouType, Shape
from robust_det.core.shapes.rle import mask_iou

MAX_POSES = 20  # COCO's cap on detections for keypoints


def similarities(
    detected: Instances[np.ndarray], truth: Instances[np.ndarray], iou_type: IouType
) -> np.ndarray:
    """Return the mask IoU or the OKS of each detection with each object, and then with each crowd."""
    shapes = truth.every_shape()
    if len(truth) and truth.shapes is None:
        raise ValueError("iou_type=segm needs `masks` in each target")
    if not (len(detected) and shapes):
        return np.zeros((len(detected), len(truth) + len(truth.crowd_labels)))
    if detected.shapes is None:
        raise ValueError("the model returned boxes without their masks or keypoints")
    if iou_type == "segm":
        masks = [shape.rle for shape in detected.shapes]
        if masks[0].size != shapes[0].rle.size:
            raise ValueError(f"the masks are {masks[0].size}, and the image {shapes[0].rle.size}")
        is_crowd = [index >= len(truth) for index in range(len(shapes))]
        return mask_iou(masks, [shape.rle for shape in shapes], is_crowd)
    points = np.stack([shape.points[:, :2] for shape in detected.shapes])
    boxes = np.concatenate([truth.boxes, truth.crowd_boxes])
    return np.stack([_oks(points, *pair) for pair in zip(shapes, boxes, strict=True)], 1)


def _oks(points: np.ndarray, shape: Shape, box: np.ndarray) -> np.ndarray:
    """Compute the object keypoint similarity of (N, K, 2) points with one object."""
    if shape.sigmas is None and not shape.has("keypoints"):  # of a class without a skeleton
        return np.zeros(len(points))
    scales = shape.oks_scales(box)
    if len(scales) != points.shape[1]:
        raise ValueError(f"the model has {points.shape[1]} keypoints, and the labels {len(scales)}")
    if shape.has("keypoints"):
        is_labelled = shape.points[:, 2] > 0
        offsets = points - shape.points[:, :2]
    else:  # COCO then measures how far each point lies outside a box of three times the size
        is_labelled = np.ones(len(scales), bool)
        sides = box[2:] - box[:2]
        offsets = points - points.clip(box[:2] - sides, box[2:] + sides)
    return np.exp(-np.square(offsets).sum(2) / scales)[:, is_labelled].mean(1)
