"""An image as it is attacked, and the way from its pixels back to those of the stored image."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robust_det.core.instances import CONFIDENT, Instances, from_xywh, to_xywh
from robust_det.detectors.detector import Detector
from robust_det.detectors.transform import scale_boxes


@dataclass(frozen=True)
class Labelled:
    """An image on one model's device, and its ground truth under that model's labels."""

    image: Tensor
    truth: Instances[np.ndarray]  # in the stored image's pixels, as records are
    target: Instances[Tensor]  # in those of the image that is attacked


@dataclass(frozen=True)
class Prepared:
    """An image as the threat model sees it."""

    index: int
    image: Tensor
    stored_size: tuple[int, ...]
    scored: Labelled
    attacked: Labelled  # for the model that attacks are crafted on


def confident_detections(
    detector: Detector, image: Tensor, size: tuple[int, ...]
) -> Instances[np.ndarray]:
    """Return the detections that stand in for labels."""
    # Against its own detections, a defense that harms the model would seem to help.
    (detections,) = detector.with_setup(defenses=()).detect([image], "score")
    stored = as_stored(detections, image, size)
    has_area = (to_xywh(stored.boxes)[:, 2:] > 0.01).all(1)
    confident = stored[(stored.scores >= CONFIDENT) & has_area]
    return Instances(confident.boxes, confident.labels)


def rescaled(objects: Instances, old: tuple[int, ...], new: tuple[int, ...]) -> Instances:
    return objects.with_boxes(lambda boxes: scale_boxes(boxes, old, new))


def as_stored(detections: Instances, image: Tensor, size: tuple[int, ...]) -> Instances[np.ndarray]:
    """Rescale and round detections as records store them, so that figures match the stored numbers."""
    exact = Instances(detections.boxes, detections.labels, detections.scores).to(
        torch.device("cpu"), torch.float64
    )
    in_stored_pixels = rescaled(exact, image.shape[1:], size).numpy()
    boxes = from_xywh(to_xywh(in_stored_pixels.boxes).round(3))
    return Instances.from_arrays(
        boxes, in_stored_pixels.labels, in_stored_pixels.scores.round(9), shapes=detections.shapes
    )
