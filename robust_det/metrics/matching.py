"""Matches one image's detections to its ground truth, as COCO does."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from robust_det.core.instances import CONFIDENT, Instances, reach
from robust_det.core.shapes import IouType
from robust_det.metrics.pairs import ON_OBJECT, Pairs, area_of
from robust_det.metrics.similarity import MAX_POSES, similarities

THRESHOLDS = np.linspace(0.5, 0.95, 10)
IGNORED_SHIFT = len(THRESHOLDS)
MAX_DETECTIONS = 100

_EVERY_THRESHOLD = (1 << len(THRESHOLDS)) - 1
_ANY_AREA = np.array([[-np.inf, np.inf]])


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
        pairs = Pairs.with_crowds(detected, truth)
    else:
        table = similarities(detected, truth, iou_type)
        detections, objects = table.nonzero()
        pairs = Pairs(detected, truth, detections, objects, table[detections, objects])
    pairs = pairs.at_least(THRESHOLDS[0]).same_class()
    pairs = pairs[~over_cap[pairs.detections]].in_matching_order()
    thresholds_met = (1 << THRESHOLDS.searchsorted(pairs.iou, "right")) - 1
    met = thresholds_met * (1 << shifts).sum()

    choices = np.array([pairs.detections, pairs.objects, met]).T.tolist()
    assigned = _assign(choices, counted.tolist(), len(detected))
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
    return area_of(instances.boxes.T) if instances.areas is None else instances.areas


def found_objects(
    detected: Instances[np.ndarray], truth: Instances[np.ndarray], threshold: float
) -> np.ndarray:
    """Check for each object whether a detection of its class with at least that score is on it."""
    scores = object_scores(detected, truth)
    return reach(scores, threshold) & (scores > -np.inf)


def located_objects(detected: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """Check for each object whether a confident detection of any class is on it."""
    pairs = Pairs.of(detected[detected.scores >= CONFIDENT], truth)
    return pairs.at_least(ON_OBJECT).object_mask()


def object_scores(detected: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """Return the score of the detection that COCO matches to each object, or minus infinity."""
    hits = Pairs.of(detected, truth).same_class().one_to_one()
    scores = np.full(len(truth), -np.inf)
    scores[hits.objects] = detected.scores[hits.detections]
    return scores
