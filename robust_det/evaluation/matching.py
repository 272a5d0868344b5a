"""One image's detections against its objects: COCO's matches, and what became of each object."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask

from robust_det.data.dataset import to_corners

THRESHOLDS = np.linspace(0.5, 0.95, 10)
IGNORED_SHIFT = len(THRESHOLDS)
MAX_DETECTIONS = 100
FATES = ("kept", "mislabelled", "mislocalised", "vanished")
_BITS = 1 << np.arange(len(THRESHOLDS))


@dataclass(frozen=True)
class Truth:
    """An image's objects under the model's labels. Boxes here and below are x, y, width, height."""

    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Truth":
        boxes = np.array(stored["boxes"], np.float64).reshape(-1, 4)
        areas = np.array(stored.get("areas", boxes[:, 2] * boxes[:, 3]), np.float64)
        crowd = np.array(stored.get("crowd", np.zeros(len(boxes))), bool)
        return cls(boxes, np.array(stored["labels"], np.int64), crowd, areas)

    def to_json(self) -> dict[str, Any]:
        return {name: value.tolist() for name, value in vars(self).items()}

    def as_target(self) -> dict[str, np.ndarray]:
        return {"boxes": to_corners(self.boxes), "labels": self.labels, "iscrowd": self.crowd}


@dataclass(frozen=True)
class Found:
    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Found":
        boxes = np.array(stored["boxes"], np.float64).reshape(-1, 4)
        return cls(
            boxes, np.array(stored["labels"], np.int64), np.array(stored["scores"], np.float64)
        )

    def where(self, chosen: np.ndarray) -> "Found":
        return Found(self.boxes[chosen], self.labels[chosen], self.scores[chosen])

    def as_prediction(self) -> dict[str, np.ndarray]:
        return {"boxes": to_corners(self.boxes), "labels": self.labels, "scores": self.scores}


def _overlaps(found: Found, truth: Truth) -> np.ndarray:
    """IoU, or for a crowd the share of the detection that lies inside it."""
    if not len(found.boxes) or not len(truth.boxes):
        return np.zeros((len(found.boxes), len(truth.boxes)))
    return mask.iou(
        np.ascontiguousarray(found.boxes),
        np.ascontiguousarray(truth.boxes),
        truth.crowd.astype(np.uint8),
    )


def match(found: Found, truth: Truth) -> np.ndarray:
    """For each detection, a bit for each IoU threshold at which it is a hit, then one for each that ignores it."""
    iou = _overlaps(found, truth) * (found.labels[:, None] == truth.labels)
    in_crowd = (iou * truth.crowd).max(1, initial=0)[:, None] >= THRESHOLDS
    iou = (iou * ~truth.crowd)[:, ::-1]  # pycocotools gives a tie to the later object
    order = np.argsort(-found.scores, kind="stable")
    surplus = np.zeros(len(order), bool)
    for label in np.unique(found.labels) if len(order) > MAX_DETECTIONS else ():
        surplus[order[found.labels[order] == label][MAX_DETECTIONS:]] = True
    hits = np.zeros_like(in_crowd)
    free = np.ones((len(THRESHOLDS), iou.shape[1]), bool)
    for detection in order[((iou >= THRESHOLDS[0]).any(1) & ~surplus)[order]]:
        offered = iou[detection] * free
        hits[detection] = offered.max(1) >= THRESHOLDS
        free[hits[detection], offered.argmax(1)[hits[detection]]] = False
    return hits @ _BITS | ((in_crowd & ~hits | surplus[:, None]) @ _BITS) << IGNORED_SHIFT


def fates(found: Found, truth: Truth) -> tuple[np.ndarray, np.ndarray]:
    """What became of each object (one of FATES, or "ignored"), and what each detection is.

    A detection is "kept" on an object of its class, "mislabelled" on one of another class, "mislocalised"
    near one of its class that was not kept, "ignored" in a crowd, and otherwise "fabricated".
    """
    iou, same = _overlaps(found, truth), found.labels[:, None] == truth.labels
    objects = np.where(truth.crowd, "ignored", "vanished").astype(object)
    detections = np.full(len(found.labels), "fabricated", object)
    for fate, pairs in (
        ("kept", same & (iou >= 0.5) & ~truth.crowd),
        ("ignored", same & (iou >= 0.5) & truth.crowd),
        ("mislabelled", ~same & (iou >= 0.5) & ~truth.crowd),
        ("mislocalised", same & (iou >= 0.1)),
    ):
        pairs = pairs & (detections == "fabricated")[:, None]
        if fate == "mislocalised":
            pairs &= objects == "vanished"
        detections[pairs.any(1)] = fate
        objects[pairs.any(0) & (objects == "vanished")] = fate
    return objects, detections
