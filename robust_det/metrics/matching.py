"""One image's detections against its objects: COCO's matches, and what became of each object."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from robust_det.core.instances import CONFIDENT, Instances

THRESHOLDS = np.linspace(0.5, 0.95, 10)
IGNORED_SHIFT = len(THRESHOLDS)
MAX_DETECTIONS = 100
FATES = ("kept", "mislabelled", "mislocalised", "vanished")

_NAMES = np.array([*FATES, "ignored", "fabricated"], object)
_KEPT, _MISLABELLED, _MISLOCALISED, _VANISHED, _IGNORED, _FABRICATED = range(len(_NAMES))
_EVERY_THRESHOLD = (1 << len(THRESHOLDS)) - 1
_ANY_AREA = np.array([[-np.inf, np.inf]])
_ON_OBJECT = 0.5  # IoU
_NEAR_OBJECT = 0.1

Changes = dict[str, np.ndarray]
"""The labels of the objects that met each of `FATES`, and of the "fabricated" detections."""


class Matches(NamedTuple):
    """All that AP needs of one image.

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
    """Which image each value is from, once the images' `parts` are concatenated."""
    return np.repeat(np.arange(len(parts)), [len(part) for part in parts])


def match(
    found: Instances[np.ndarray], truth: Instances[np.ndarray], max_detections: int = MAX_DETECTIONS
) -> np.ndarray:
    """For each detection, bit t if it is a hit at `THRESHOLDS[t]`.

    Bit `t + IGNORED_SHIFT` says that it does not count there: it lies in a crowd, or it is not
    among the best `max_detections` of its class.
    """
    over_cap = class_ranks(found) >= max_detections
    return match_by_area(found, truth, over_cap, _ANY_AREA)[0]


def matched(
    found: Instances[np.ndarray], truth: Instances[np.ndarray], max_detections: int = MAX_DETECTIONS
) -> Matches:
    """`match`, with what AP needs beside it."""
    return Matches(found.labels, found.scores, match(found, truth, max_detections), truth.labels)


def match_by_area(
    found: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    over_cap: np.ndarray,
    area_ranges: np.ndarray,
) -> np.ndarray:
    """(ranges, N): the bits of `match`, where only the objects within each range of area count.

    The greedy matchings of all ranges (up to 6) and thresholds run at once, each in its own bit.
    """
    shifts = len(THRESHOLDS) * np.arange(len(area_ranges))
    counted = (_EVERY_THRESHOLD << shifts) @ within(truth, area_ranges)

    detections, objects = _pairs_of_one_class(found, truth)
    iou = _overlap(found, truth, detections, objects)
    eligible = (iou >= THRESHOLDS[0]) & ~over_cap[detections]
    detections, objects, iou = detections[eligible], objects[eligible], iou[eligible]
    thresholds_met = (1 << THRESHOLDS.searchsorted(iou, "right")) - 1
    met = thresholds_met * (1 << shifts).sum()

    # As in pycocotools, equal scores go in the order given, and an equal IoU to the later object.
    order = np.lexsort((-objects, -iou, detections, -found.scores[detections]))
    pairs = np.array([detections, objects, met]).T[order].tolist()
    assigned = _assign(pairs, counted.tolist(), len(found))
    hits, ignored = assigned[:, None] >> shifts[:, None] & _EVERY_THRESHOLD

    left_out = over_cap | ~within(found, area_ranges)
    ignored |= left_out * _EVERY_THRESHOLD & ~hits
    return (hits | ignored << IGNORED_SHIFT).astype(np.int32)


def _assign(pairs: Sequence[Sequence[int]], counted: list[int], detections: int) -> np.ndarray:
    """(2, N): the bits in which each detection takes an object that counts, and one that does not.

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


def class_ranks(found: Instances[np.ndarray]) -> np.ndarray:
    """Each detection's place by score among those of its class, from 0."""
    order = np.lexsort((-found.scores, found.labels))
    labels = found.labels[order]
    ranks = np.empty(len(found), np.int32)
    ranks[order] = np.arange(len(found)) - labels.searchsorted(labels)
    return ranks


def within(instances: Instances[np.ndarray], area_ranges: np.ndarray) -> np.ndarray:
    """(ranges, N). Both ends of a range belong to it, and a NaN area is outside none."""
    areas = areas_of(instances)
    return ~((areas < area_ranges[:, :1]) | (areas > area_ranges[:, 1:]))


def areas_of(instances: Instances[np.ndarray]) -> np.ndarray:
    return _area(instances.boxes.T) if instances.areas is None else instances.areas


def fates(
    found: Instances[np.ndarray], truth: Instances[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """What became of each object (one of `FATES`), and what each detection is.

    A detection is "kept" on an object of its class, "ignored" in a crowd of its class,
    "mislabelled" on an object of another class, "mislocalised" near an object of its class that
    would else have vanished, and otherwise "fabricated".
    """
    objects, detections = _fate_indices(found, truth)
    return _NAMES[objects], _NAMES[detections]


def count_fates(
    before: Instances[np.ndarray],
    after: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    threshold: float = CONFIDENT,
    labels: Collection[int] | None = None,
) -> Counter[str]:
    """What an attack did to one image, as every table and picture counts it.

    Each of `FATES` counts the objects that were kept `before`, by what they are `after`.
    "fabricated" counts detections, so it is no part of the number of objects.

    Args:
        before: the detections on the clean image.
        after: those on the attacked image.
        truth: the image's objects.
        threshold: the score from which a detection counts.
        labels: the classes that the data labels. A detection of another class may be of a real
            thing, so it is not counted as fabricated. By default every class counts.
    """
    found_before = found_objects(before, truth, threshold)
    changed = changes(found_before, after[after.scores >= threshold], truth)
    counts = Counter({fate: len(changed[fate]) for fate in FATES if len(changed[fate])})
    fabricated = changed["fabricated"].tolist()
    counts["fabricated"] = sum(labels is None or label in labels for label in fabricated)
    return counts


def changes(
    found_before: np.ndarray, after: Instances[np.ndarray], truth: Instances[np.ndarray]
) -> Changes:
    """What `count_fates` counts, by class, from `found_objects` and the detections that count."""
    objects, detections = _fate_indices(after, truth)
    by_fate = {fate: truth.labels[found_before & (objects == n)] for n, fate in enumerate(FATES)}
    return by_fate | {"fabricated": after.labels[detections == _FABRICATED]}


def found_objects(
    found: Instances[np.ndarray], truth: Instances[np.ndarray], threshold: float
) -> np.ndarray:
    """For each object, whether a detection of its class with at least that score is on it."""
    scores = object_scores(found, truth)
    return (scores >= threshold) & (scores > -np.inf)


def object_scores(found: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """For each object, the best score of a detection of its class on it, or minus infinity."""
    on_object = (_overlaps(found, truth) >= _ON_OBJECT) & _same_class(found, truth)
    scores = np.where(on_object, found.scores[:, None], -np.inf)
    return scores.max(0, initial=-np.inf)[: len(truth)]


def _fate_indices(
    found: Instances[np.ndarray], truth: Instances[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """`fates`, as indices into `_NAMES`."""
    iou = _overlaps(found, truth)
    same = _same_class(found, truth)
    on = iou >= _ON_OBJECT
    in_crowd = (on & same)[:, len(truth) :].any(1)
    iou, same, on = (pairs[:, : len(truth)] for pairs in (iou, same, on))

    objects = np.full(len(truth), _VANISHED)
    detections = np.full(len(found), _FABRICATED)
    kept = on & same
    detections[in_crowd] = _IGNORED
    detections[kept.any(1)] = _KEPT
    objects[kept.any(0)] = _KEPT

    mislabelled = on & (detections == _FABRICATED)[:, None]
    detections[mislabelled.any(1)] = _MISLABELLED
    objects[mislabelled.any(0) & (objects == _VANISHED)] = _MISLABELLED

    undecided = (detections == _FABRICATED)[:, None] & (objects == _VANISHED)
    mislocalised = (iou >= _NEAR_OBJECT) & same & undecided
    detections[mislocalised.any(1)] = _MISLOCALISED
    objects[mislocalised.any(0)] = _MISLOCALISED
    return objects, detections


def _same_class(found: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    return (found.labels == np.concatenate([truth.labels, truth.crowd_labels])[:, None]).T


def _pairs_of_one_class(
    found: Instances[np.ndarray], truth: Instances[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The places where `_same_class` holds, without its table of all by all."""
    labels = np.concatenate([truth.labels, truth.crowd_labels])
    order = labels.argsort()
    first, end = (labels[order].searchsorted(found.labels, side) for side in ("left", "right"))
    detections = np.arange(len(found)).repeat(end - first)
    shifts = end - (end - first).cumsum()
    return detections, order[np.arange(len(detections)) + shifts[detections]]


def _overlaps(found: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """(N, objects + crowds), stored by column, since NumPy is slow along a short axis."""
    objects = np.arange(len(truth) + len(truth.crowd_labels))
    return _overlap(found, truth, np.arange(len(found))[None], objects[:, None]).T


def _overlap(
    found: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    detections: np.ndarray,
    objects: np.ndarray,
) -> np.ndarray:
    """Of each pair: IoU, or for a crowd the share of the detection that lies inside it."""
    own = found.boxes.T.take(detections, 1).astype(np.float64)
    other = np.concatenate([truth.boxes, truth.crowd_boxes], dtype=np.float64).T.take(objects, 1)
    sides = np.maximum(np.minimum(own[2:], other[2:]) - np.maximum(own[:2], other[:2]), 0)
    shared, own_area = sides[0] * sides[1], _area(own)
    union = np.where(objects < len(truth), own_area + _area(other) - shared, own_area)
    return np.divide(shared, union, out=np.zeros(shared.shape), where=shared > 0)


def _area(corners: np.ndarray) -> np.ndarray:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])
