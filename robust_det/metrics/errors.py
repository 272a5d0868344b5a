"""TIDE's six error types (Bolya et al. 2020), and the AP50 that each of them costs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robust_det.core.instances import Instances
from robust_det.metrics.pairs import NEAR_OBJECT, ON_OBJECT, Pairs, in_crowd

ERROR_TYPES = ("class", "location", "both", "duplicate", "background", "missed")
CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND, MISSED, HIT = range(len(ERROR_TYPES) + 1)
_RECALLS = np.linspace(0, 1, 101)


class Errors(NamedTuple):
    """The errors of one image, or of several images concatenated."""

    labels: np.ndarray
    scores: np.ndarray
    types: np.ndarray  # each detection's index in `ERROR_TYPES`, or `HIT`
    in_crowd: np.ndarray  # such a detection is no false positive, though a fix may make it a hit
    fixed_labels: np.ndarray  # the class that it hits once its error is fixed, or -1
    objects: np.ndarray  # their labels
    is_missed: np.ndarray  # neither hit nor explained by a class or location error


def find_errors(detections: Instances[np.ndarray], truth: Instances[np.ndarray]) -> Errors:
    """Give each false positive the first type that fits, and find the missed objects."""
    pairs = Pairs.of(detections, truth)
    hits = pairs.same_class().one_to_one()
    same_class_iou, same_class_object = pairs.same_class().nearest()
    other_class_iou, other_class_object = pairs.other_class().nearest()
    conditions = {
        LOCATION: (same_class_iou >= NEAR_OBJECT) & (same_class_iou < ON_OBJECT),
        CLASS: other_class_iou >= ON_OBJECT,
        DUPLICATE: same_class_iou >= ON_OBJECT,
        BACKGROUND: np.maximum(same_class_iou, other_class_iou) <= NEAR_OBJECT,
    }
    types = np.select(list(conditions.values()), list(conditions), BOTH).astype(np.int8)
    types[hits.detections] = HIT
    is_ignored = in_crowd(detections, truth) & (types != HIT)

    # Of the class and location errors on a free object, a fix makes the most confident one a hit.
    is_missed = ~hits.object_mask()
    nearest = np.where(types == LOCATION, same_class_object, other_class_object)
    fixable = np.flatnonzero(types <= LOCATION)
    fixable = fixable[is_missed[nearest[fixable]]]
    fixable = fixable[np.argsort(-detections.scores[fixable], kind="stable")]
    explained, first = np.unique(nearest[fixable], return_index=True)
    fixed_labels = np.full(len(detections), -1, np.int32)
    fixed_labels[fixable[first]] = truth.labels[explained]
    is_missed[explained] = False
    labels = detections.labels.astype(np.int32)
    return Errors(
        labels, detections.scores, types, is_ignored, fixed_labels, truth.labels, is_missed
    )


def error_costs(images: Sequence[Errors]) -> dict[str, float] | None:
    """Return the AP50 that fixing only one type of error would gain, for each type.

    As in COCO, AP50 is the mean over the classes that have objects. Without any, there is no cost.
    """
    errors = Errors(*map(np.concatenate, zip(*images, strict=True)))
    if not len(errors.objects):
        return None
    order = np.argsort(-errors.scores, kind="stable")
    labels, _, types, is_ignored, fixed_labels = (column[order] for column in errors[:5])
    classes = np.unique(errors.objects)

    def ap50(fixed: int | None) -> float:
        becomes_hit = (types == fixed) & (fixed_labels >= 0)
        counts = (~is_ignored & (types != fixed)) | becomes_hit
        ranked = np.where(becomes_hit, fixed_labels, labels)[counts]
        is_hit = (becomes_hit | (types == HIT))[counts]
        objects = errors.objects[~errors.is_missed] if fixed == MISSED else errors.objects
        by_class = [(is_hit[ranked == label], (objects == label).sum()) for label in classes]
        # A class of which nothing is left, neither an object nor a detection, has no error left.
        aps = [_ap(hits, count) for hits, count in by_class if count or len(hits)]
        return float(np.mean(aps)) if aps else 1.0

    as_it_is = ap50(None)
    return {name: max(ap50(index) - as_it_is, 0.0) for index, name in enumerate(ERROR_TYPES)}


def _ap(is_hit: np.ndarray, objects: int) -> float:
    """Return COCO's AP of one class, from its detections in order of score."""
    ranks = np.flatnonzero(is_hit) + 1
    hits = np.arange(1, len(ranks) + 1)
    envelope = np.maximum.accumulate(np.append(hits / ranks, 0)[::-1])[::-1]
    return float(envelope[np.searchsorted(hits / max(objects, 1), _RECALLS)].mean())
