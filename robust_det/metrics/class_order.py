"""Finds out whether a model's labels fit the objects clearly better in another order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from robust_det.core.instances import Instances
from robust_det.metrics.ap import average_precision
from robust_det.metrics.interval import difference, estimate_ap
from robust_det.metrics.matching import Matches, matched
from robust_det.metrics.pairs import Pairs

_FEWEST_OBJECTS = 2  # a good model may still call a single object by a wrong name
_LEAST_GAIN = 0.02  # of AP; an untrained head gains less by chance
# A gain of this size is clear even on too few images for an interval.
_LARGE_FACTOR = 1.5
_LARGE_GAIN = 0.05

Images = Sequence[Instances[np.ndarray]]


class Reordering(NamedTuple):
    """Another order of a model's labels, and the AP without and with it."""

    moves: dict[int, int]  # from a label of the detections to the label of the objects under them
    assumed_ap: float
    ap: float


def better_order(detections: Images, truths: Images) -> Reordering | None:
    """Return the order of the labels that fits the objects best, if it is clearly the better one."""
    moves = _best_moves(detections, truths)
    if not moves:
        return None
    assumed = _matches(detections, truths, {})
    reordered = _matches(detections, truths, moves)
    assumed_ap = average_precision(assumed)
    ap = average_precision(reordered)
    change = difference(estimate_ap(assumed, assumed_ap), estimate_ap(reordered, ap))
    is_large = ap > _LARGE_FACTOR * assumed_ap + _LARGE_GAIN
    is_certain = change.exceeds_noise and change.value > _LEAST_GAIN
    return Reordering(moves, assumed_ap, ap) if is_large or is_certain else None


def _best_moves(detections: Images, truths: Images) -> dict[int, int]:
    """Return the permutation under which most objects get their own label, less its fixed points."""
    labels = np.unique(np.concatenate([image.labels for image in (*detections, *truths)]))
    confusion = np.zeros((len(labels), len(labels)))
    for detected, truth in zip(detections, truths, strict=True):
        hits = Pairs.of(detected, truth).one_to_one()
        rows = labels.searchsorted(detected.labels[hits.detections])
        columns = labels.searchsorted(truth.labels[hits.objects])
        np.add.at(confusion, (rows, columns), 1)
    # The small bonus keeps a label in its place where nothing speaks for another.
    bonus = np.eye(len(labels)) / (len(labels) + 1)
    rows, columns = linear_sum_assignment(confusion + bonus, maximize=True)
    if confusion[rows, columns].sum() - confusion.trace() < _FEWEST_OBJECTS:
        return {}
    pairs = zip(labels[rows].tolist(), labels[columns].tolist(), strict=True)
    return {old: new for old, new in pairs if old != new}


def _matches(detections: Images, truths: Images, moves: Mapping[int, int]) -> list[Matches]:
    matches = []
    for detected, truth in zip(detections, truths, strict=True):
        labels = [moves.get(label, label) for label in detected.labels.tolist()]
        matches.append(matched(replace(detected, labels=np.array(labels, np.int64)), truth))
    return matches
