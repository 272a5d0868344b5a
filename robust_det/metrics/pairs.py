"""The pairs of a detection and an object that overlap. A table of all pairs would not fit a crowded image."""

from dataclasses import dataclass

import numpy as np

from robust_det.core.instances import Instances

ON_OBJECT = 0.5  # IoU
NEAR_OBJECT = 0.1


@dataclass(frozen=True)
class Pairs:
    """Some of the overlapping pairs in one image.

    Args:
        detected, truth: the image's detections and ground truth.
        detections, objects: each pair's indices in those. Crowds are numbered after the objects.
        iou: each pair's IoU, or for a crowd the share of the detection that lies inside it.
    """

    detected: Instances[np.ndarray]
    truth: Instances[np.ndarray]
    detections: np.ndarray
    objects: np.ndarray
    iou: np.ndarray

    @classmethod
    def of(cls, detected: Instances[np.ndarray], truth: Instances[np.ndarray]) -> "Pairs":
        """Return the pairs with the image's objects, leaving out its crowds."""
        pairs = cls.with_crowds(detected, truth)
        return pairs[~pairs.is_crowd]

    @classmethod
    def with_crowds(cls, detected: Instances[np.ndarray], truth: Instances[np.ndarray]) -> "Pairs":
        boxes = detected.boxes.astype(np.float64)
        object_boxes = np.concatenate([truth.boxes, truth.crowd_boxes], dtype=np.float64)
        detections, objects = _nearby(boxes, object_boxes)
        first = boxes.T.take(detections, 1)
        second = object_boxes.T.take(objects, 1)
        sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
        shared = sides.clip(min=0).prod(0)
        area = area_of(first)
        union = np.where(objects < len(truth), area + area_of(second) - shared, area)
        overlap = shared > 0
        iou = shared[overlap] / union[overlap]
        return cls(detected, truth, detections[overlap], objects[overlap], iou)

    def __getitem__(self, chosen: np.ndarray) -> "Pairs":
        columns = self.detections, self.objects, self.iou
        return Pairs(self.detected, self.truth, *(column[chosen] for column in columns))

    @property
    def is_crowd(self) -> np.ndarray:
        return self.objects >= len(self.truth)

    @property
    def has_same_class(self) -> np.ndarray:
        labels = np.concatenate([self.truth.labels, self.truth.crowd_labels])
        return self.detected.labels[self.detections] == labels[self.objects]

    def same_class(self) -> "Pairs":
        return self[self.has_same_class]

    def other_class(self) -> "Pairs":
        return self[~self.has_same_class]

    def at_least(self, iou: float) -> "Pairs":
        return self[self.iou >= iou]

    def detection_mask(self) -> np.ndarray:
        """Check for each detection of the image whether it is in one of these pairs."""
        return np.bincount(self.detections, minlength=len(self.detected)) > 0

    def object_mask(self) -> np.ndarray:
        """Check for each object of the image whether it is in one of these pairs."""
        return np.bincount(self.objects, minlength=len(self.truth))[: len(self.truth)] > 0

    def in_matching_order(self) -> "Pairs":
        """Sort as pycocotools matches: equal scores in the order given, and an equal IoU to the later object."""
        scores = self.detected.scores[self.detections]
        return self[np.lexsort((-self.objects, -self.iou, self.detections, -scores))]

    def one_to_one(self, least_iou: float = ON_OBJECT) -> "Pairs":
        """Match as COCO does: each detection in turn takes the nearest object that is free."""
        pairs = self.at_least(least_iou).in_matching_order()
        row_by_detection: dict[int, int] = {}
        taken = set()
        indices = zip(pairs.detections.tolist(), pairs.objects.tolist(), strict=True)
        for row, (detection, object_index) in enumerate(indices):
            if detection not in row_by_detection and object_index not in taken:
                row_by_detection[detection] = row
                taken.add(object_index)
        return pairs[np.fromiter(row_by_detection.values(), int)]

    def nearest(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each detection's highest IoU, and the first object with it. Both are 0 without a pair."""
        pairs = self[np.lexsort((self.objects, -self.iou))]
        detections, first_rows = np.unique(pairs.detections, return_index=True)
        iou = np.zeros(len(self.detected))
        objects = np.zeros(len(self.detected), int)
        iou[detections] = pairs.iou[first_rows]
        objects[detections] = pairs.objects[first_rows]
        return iou, objects


def in_crowd(detected: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """Check for each detection whether most of it lies in a crowd of its class."""
    return Pairs.with_crowds(detected, truth[:0]).same_class().at_least(ON_OBJECT).detection_mask()


def area_of(corners: np.ndarray) -> np.ndarray:
    """Return the areas of (4, N) corners."""
    return (corners[2] - corners[0]) * (corners[3] - corners[1])


def _nearby(boxes: np.ndarray, object_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs that may overlap, judged by their left edges. A crowded image has few."""
    lefts, _, rights, _ = object_boxes.T
    order = lefts.argsort()
    widest = np.fmax.reduce(rights - lefts, initial=0)
    first = lefts[order].searchsorted(boxes[:, 0] - widest)
    end = np.maximum(lefts[order].searchsorted(boxes[:, 2]), first)
    detections = np.arange(len(boxes)).repeat(end - first)
    shifts = end - (end - first).cumsum()
    return detections, order[np.arange(len(detections)) + shifts[detections]]
