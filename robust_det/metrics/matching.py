"""Matches one image's detections to its ground truth, as COCO does."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from robust_det.core.instances import CONFIDENT, Instances, reach
from robust_det.core.shapes import IouType
from robust_det.metrics.similarity import MAX_POSES, similarities

THRESHOLDS = np.linspace(0.5, 0.95, 10)
IGNORED_SHIFT = len(THRESHOLDS)
MAX_DETECTIONS = 100

_EVERY_THRESHOLD = (1 << len(THRESHOLDS)) - 1
_ANY_AREA = np.array([[-np.inf, np.inf]])
ON_OBJECT = 0.5  # IoU
NEAR_OBJECT = 0.1


class Matches(NamedTuple):
    """One image's matched detections, with all that AP needs.

    Args:
        labels: (N,) the detections' classes.
        scores: (N,) their scores.
        bits: (N,) as `match` gives them.
        objects: (M,) the classes of the image's objects, crowds left out.
    """

    labels: np.ndarray
    scores: np.ndarray
    bits: np.ndarray
    objects: np.ndarray


def image_indices(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return the index of the image that each value is from, once `parts` are concatenated."""
    return np.repeat(np.arange(len(parts)), [len(part) for part in parts])


def match(
    detected: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    max_detections: int = MAX_DETECTIONS,
    iou_type: IouType = "bbox",
) -> np.ndarray:
    """Return a bit mask for each detection, in which bit t is set if it is a hit at `THRESHOLDS[t]`.

    Bit `t + IGNORED_SHIFT` says that it does not count there: it lies in a crowd, or it is not
    among the best `max_detections` of its class.
    """
    if iou_type == "keypoints" and max_detections == MAX_DETECTIONS:
        max_detections = MAX_POSES
    over_cap = class_ranks(detected) >= max_detections
    return match_by_area(detected, truth, over_cap, _ANY_AREA, iou_type)[0]


def matched(
    detected: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    max_detections: int = MAX_DETECTIONS,
    iou_type: IouType = "bbox",
) -> Matches:
    """Run `match`, and return its bits with the labels and scores that AP needs."""
    bits = match(detected, truth, max_detections, iou_type)
    return Matches(detected.labels, detected.scores, bits, truth.labels[truth.counts_for(iou_type)])


def match_by_area(
    detected: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    over_cap: np.ndarray,
    area_ranges: np.ndarray,
    iou_type: IouType = "bbox",
) -> np.ndarray:
    """Return the bits of `match` as (ranges, N), counting only the objects within each range of area.

    The greedy matchings of all ranges (up to 6) and thresholds run at once, each in its own bit.
    """
    shifts = len(THRESHOLDS) * np.arange(len(area_ranges))
    counted = (_EVERY_THRESHOLD << shifts) @ (
        within(truth, area_ranges) & truth.counts_for(iou_type)
    )

    if iou_type == "bbox":
        detections, objects = _nearby_pairs(detected, truth)
        iou = _overlap(detected, truth, detections, objects)
    else:
        table = similarities(detected, truth, iou_type)
        detections, objects = table.nonzero()
        iou = table[detections, objects]
    labels = np.concatenate([truth.labels, truth.crowd_labels])
    has_same_class = detected.labels[detections] == labels[objects]
    eligible = (iou >= THRESHOLDS[0]) & has_same_class & ~over_cap[detections]
    detections = detections[eligible]
    objects = objects[eligible]
    iou = iou[eligible]
    thresholds_met = (1 << THRESHOLDS.searchsorted(iou, "right")) - 1
    met = thresholds_met * (1 << shifts).sum()

    # As in pycocotools, equal scores go in the order given, and an equal IoU to the later object.
    order = np.lexsort((-objects, -iou, detections, -detected.scores[detections]))
    pairs = np.array([detections, objects, met]).T[order].tolist()
    assigned = _assign(pairs, counted.tolist(), len(detected))
    hits, ignored = assigned[:, None] >> shifts[:, None] & _EVERY_THRESHOLD

    left_out = over_cap | ~within(detected, area_ranges)
    ignored |= left_out * _EVERY_THRESHOLD & ~hits
    return (hits | ignored << IGNORED_SHIFT).astype(np.int32)


def _assign(pairs: Sequence[Sequence[int]], counted: list[int], detections: int) -> np.ndarray:
    """Match greedily. Return as (2, N) the bits in which each detection takes a counted or an ignored object.

    Args:
        pairs: a detection, an object and the bits in which they overlap enough, best first.
        counted: the bits in which each object counts. Crowds are numbered after these objects.
    """
    assigned = np.zeros((2, detections), np.int64)
    taken = [0] * len(counted)
    for detection, group in groupby(pairs, itemgetter(0)):
        choices = list(group)
        hit = ignored = 0
        for _, index, met in choices:
            if index < len(counted):
                won = met & counted[index] & ~(taken[index] | hit)
                taken[index] |= won
                hit |= won
        for _, index, met in choices:
            won = met & ~(hit | ignored)
            if index < len(counted):  # a crowd is never used up
                won &= ~taken[index]
                taken[index] |= won
            ignored |= won
        assigned[0, detection] = hit
        assigned[1, detection] = ignored
    return assigned


def class_ranks(detected: Instances[np.ndarray]) -> np.ndarray:
    """Return each detection's rank by score within its class, from 0."""
    order = np.lexsort((-detected.scores, detected.labels))
    labels = detected.labels[order]
    ranks = np.empty(len(detected), np.int32)
    ranks[order] = np.arange(len(detected)) - labels.searchsorted(labels)
    return ranks


def within(instances: Instances[np.ndarray], area_ranges: np.ndarray) -> np.ndarray:
    """Return a (ranges, N) mask of the areas in each range, ends included. A NaN area is in every range."""
    areas = areas_of(instances)
    return ~((areas < area_ranges[:, :1]) | (areas > area_ranges[:, 1:]))


def areas_of(instances: Instances[np.ndarray]) -> np.ndarray:
    return _area(instances.boxes.T) if instances.areas is None else instances.areas


def found_objects(
    detected: Instances[np.ndarray], truth: Instances[np.ndarray], threshold: float
) -> np.ndarray:
    """Check for each object whether a detection of its class with at least that score is on it."""
    scores = object_scores(detected, truth)
    return reach(scores, threshold) & (scores > -np.inf)


def located_objects(detected: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """Check for each object whether a confident detection of any class is on it."""
    iou = overlaps(detected[detected.scores >= CONFIDENT], truth)[:, : len(truth)]
    return iou.max(0, initial=0) >= ON_OBJECT


def object_scores(detected: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """Return the score of the detection that COCO matches to each object, or minus infinity."""
    iou = (overlaps(detected, truth) * same_class(detected, truth))[:, : len(truth)]
    detections, objects = one_to_one(iou, detected.scores, ON_OBJECT)
    scores = np.full(len(truth), -np.inf)
    scores[objects] = detected.scores[detections]
    return scores


def one_to_one(iou: np.ndarray, scores: np.ndarray, least: float) -> tuple[list[int], list[int]]:
    """Pair detections with objects as COCO does: each in turn takes the nearest one that is free."""
    rows, columns = np.nonzero(iou >= least)
    order = np.lexsort((-columns, -iou[rows, columns], rows, -scores[rows]))
    pairs: dict[int, int] = {}
    taken = set()
    for detection, index in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if detection not in pairs and index not in taken:
            pairs[detection] = index
            taken.add(index)
    return list(pairs), list(pairs.values())


def same_class(detected: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    return (detected.labels == np.concatenate([truth.labels, truth.crowd_labels])[:, None]).T


def _nearby_pairs(
    detected: Instances[np.ndarray], truth: Instances[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs that may overlap, judged by their left edges. A crowded image has few."""
    lefts, _, rights, _ = np.concatenate([truth.boxes, truth.crowd_boxes], dtype=np.float64).T
    order = lefts.argsort()
    widest = np.fmax.reduce(rights - lefts, initial=0)
    first = lefts[order].searchsorted(detected.boxes[:, 0] - widest)
    end = np.maximum(lefts[order].searchsorted(detected.boxes[:, 2]), first)
    detections = np.arange(len(detected)).repeat(end - first)
    shifts = end - (end - first).cumsum()
    return detections, order[np.arange(len(detections)) + shifts[detections]]


def overlaps(detected: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """Return the (N, objects + crowds) overlaps, stored by column since NumPy is slow along a short axis."""
    table = np.zeros((len(detected), len(truth) + len(truth.crowd_labels)), order="F")
    pairs = _nearby_pairs(detected, truth)
    table[pairs] = _overlap(detected, truth, *pairs)
    return table


def _overlap(
    detected: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    detections: np.ndarray,
    objects: np.ndarray,
) -> np.ndarray:
    """Compute each pair's IoU, or for a crowd the share of the detection that lies inside it."""
    boxes = detected.boxes.T.take(detections, 1).astype(np.float64)
    object_boxes = np.concatenate([truth.boxes, truth.crowd_boxes], dtype=np.float64).T.take(
        objects, 1
    )
    sides = np.maximum(
        np.minimum(boxes[2:], object_boxes[2:]) - np.maximum(boxes[:2], object_boxes[:2]), 0
    )
    shared = sides[0] * sides[1]
    area = _area(boxes)
    union = np.where(objects < len(truth), area + _area(object_boxes) - shared, area)
    return np.divide(shared, union, out=np.zeros(shared.shape), where=shared > 0)


def _area(corners: np.ndarray) -> np.ndarray:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])
