"""Computes the AP of Pascal VOC 2007: 11 recall levels at an IoU of 0.5, with VOC's own matching."""

import numpy as np

from robust_det.core.instances import Instances
from robust_det.metrics.pairs import ON_OBJECT, Pairs

NAME = "VOC07_AP50"
_RECALL_TENTHS = np.arange(11)


class Voc07:
    """An accumulator for VOC2007's AP50. Crowds are VOC's difficult objects.

    Unlike in COCO's metric, a detection is judged only by the object that it overlaps most. It is
    false if that one is taken, and ignored if that one is difficult. Detections have no cap.
    """

    def __init__(self) -> None:
        self._labels: list[np.ndarray] = []
        self._scores: list[np.ndarray] = []
        self._hits: list[np.ndarray] = []
        self._objects: list[np.ndarray] = []

    def add(self, detections: Instances[np.ndarray], truth: Instances[np.ndarray]) -> None:
        """Add the next image's detections and ground truth."""
        detections = detections[np.argsort(-detections.scores, kind="stable")]
        # A difficult object is matched by IoU like any other, where a crowd would be by its cover.
        columns = truth.as_dict()
        annotated = Instances.from_arrays(columns["boxes"], columns["labels"])
        iou, nearest = Pairs.of(detections, annotated).same_class().nearest()
        on_object = np.flatnonzero(iou >= ON_OBJECT)
        nearest = nearest[on_object]

        is_hit = np.zeros(len(detections), bool)
        _, first_on_object = np.unique(nearest, return_index=True)
        is_hit[on_object[first_on_object]] = True
        counts = np.ones(len(detections), bool)
        counts[on_object[nearest >= len(truth)]] = False

        self._labels.append(detections.labels[counts])
        self._scores.append(detections.scores[counts])
        self._hits.append(is_hit[counts])
        self._objects.append(truth.labels)

    def ap(self) -> float | None:
        """Return the mean over the classes that have objects, or None if there are none."""
        if not any(map(len, self._objects)):
            return None
        ranking = np.argsort(-np.concatenate(self._scores), kind="stable")
        labels = np.concatenate(self._labels)[ranking]
        is_hit = np.concatenate(self._hits)[ranking]
        classes, counts = np.unique(np.concatenate(self._objects), return_counts=True)
        per_class = [
            _eleven_point_ap(is_hit[labels == label], objects)
            for label, objects in zip(classes, counts, strict=True)
        ]
        return float(np.mean(per_class))


def _eleven_point_ap(is_hit: np.ndarray, objects: int) -> float:
    """Average the best precision at each recall of 0, 0.1, ... 1, for detections in order of score."""
    hits = is_hit.cumsum()
    precision = hits / np.arange(1, len(hits) + 1)
    best = [precision[10 * hits >= tenths * objects].max(initial=0) for tenths in _RECALL_TENTHS]
    return float(np.mean(best))
