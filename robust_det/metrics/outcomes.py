"""What an attack did to each object and detection of one image, as every table and picture counts it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from robust_det.core.instances import Instances, reach
from robust_det.metrics.matching import (
    NEAR_OBJECT,
    ON_OBJECT,
    one_to_one,
    overlaps,
    same_class,
)

OUTCOMES = ("kept", "mislabelled", "mislocalised", "vanished")
"""What may become of an object that is found on the clean image."""

Outcomes = dict[str, np.ndarray]
"""The labels of the objects that met each of `OUTCOMES`, and of the "fabricated" detections."""

_UNDECIDED = "fabricated"


def confident(detections: Instances[np.ndarray], threshold: float) -> Instances[np.ndarray]:
    """Return the detections that count at a threshold."""
    return detections[reach(detections.scores, threshold)]


class Baseline(NamedTuple):
    """The model's result on the clean image, so that only a change is attributed to an attack."""

    is_found: np.ndarray  # for each object
    others: Instances[np.ndarray]  # the detections that are no hits

    @classmethod
    def of(cls, detections: Instances[np.ndarray], truth: Instances[np.ndarray]) -> "Baseline":
        """Build a baseline from the confident detections on the clean image."""
        iou = (overlaps(detections, truth) * same_class(detections, truth))[:, : len(truth)]
        hits, objects = one_to_one(iou, detections.scores, ON_OBJECT)
        is_hit = np.isin(np.arange(len(detections)), hits)
        return cls(np.isin(np.arange(len(truth)), objects), detections[~is_hit])

    def with_every_object(self, truth: Instances[np.ndarray]) -> "Baseline":
        """Return a baseline by which all of these objects count, found or not."""
        return Baseline(np.ones(len(truth), bool), self.others)


class Changes(NamedTuple):
    """What became of each object, and what each detection is.

    An object has one of `OUTCOMES`, or else is "not found when clean". The one detection that
    accounts for a kept, mislabelled or mislocalised object has the same word. Any other is:

    - "newly found": a hit on an object that was not found on the clean image;
    - "false when clean": a false positive that the clean image has too;
    - "fabricated": a new false positive that is on no object;
    - "other false positive": a new one on or near an object, such as a duplicate;
    - "unlabelled class": a new one of a class that the data does not label, which may be right;
    - "ignored": one in a crowd, or one of such a class that the clean image has too.
    """

    objects: np.ndarray
    detections: np.ndarray

    @property
    def lost(self) -> int:
        return int(np.isin(self.objects, OUTCOMES[1:]).sum())

    def counts(self) -> Counter[str]:
        """Count the detections of each kind, and the objects that vanished."""
        return Counter([*self.detections, *self.objects[self.objects == "vanished"]])

    def labels(self, detections: Instances[np.ndarray], truth: Instances[np.ndarray]) -> Outcomes:
        by_outcome = {name: truth.labels[self.objects == name] for name in OUTCOMES}
        return by_outcome | {"fabricated": detections.labels[self.detections == "fabricated"]}


def find_changes(
    before: Baseline,
    detections: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    labels: Collection[int] | None = None,
) -> Changes:
    """Compare the confident detections on an attacked image with the clean image's.

    Args:
        labels: the classes that the data labels; by default, every class.
    """
    iou = overlaps(detections, truth)
    same = same_class(detections, truth)
    in_crowd = ((iou >= ON_OBJECT) & same)[:, len(truth) :].any(1)
    iou = iou[:, : len(truth)]
    same = same[:, : len(truth)]
    objects = np.full(len(truth), "vanished", object)
    kinds = np.full(len(detections), _UNDECIDED, object)

    def assign(outcome: str, eligible: np.ndarray, least: float, otherwise: str) -> None:
        """Let each free detection account for one object at most."""
        # Stored by column, as the other tables are; NumPy is many times slower on mixed orders.
        free = ((objects == "vanished")[:, None] & (kinds == _UNDECIDED)).T
        rows, columns = one_to_one(iou * (eligible & free), detections.scores, least)
        objects[columns] = outcome
        kinds[rows] = np.where(before.is_found[columns], outcome, otherwise)

    def decide(kind: str, chosen: np.ndarray | np.bool_) -> None:
        kinds[chosen & (kinds == _UNDECIDED)] = kind

    other = "other false positive"
    assign("kept", same, ON_OBJECT, "newly found")
    decide("ignored", in_crowd)
    decide(other, ((iou >= ON_OBJECT) & same).any(1))
    assign("mislabelled", ~same, ON_OBJECT, other)
    decide(other, (iou >= ON_OBJECT).any(1))
    near_vanished = ((iou >= NEAR_OBJECT) & same & (objects == "vanished")).any(1)
    assign("mislocalised", same, NEAR_OBJECT, other)
    decide(other, near_vanished)

    is_false = (kinds == _UNDECIDED) | (kinds == other)
    alike = (
        overlaps(detections, before.others)
        * same_class(detections, before.others)
        * is_false[:, None]
    )
    kinds[one_to_one(alike, detections.scores, ON_OBJECT)[0]] = "false when clean"
    if labels is not None:
        unlabelled = is_false & ~np.isin(detections.labels, list(labels))
        is_old = kinds[unlabelled] == "false when clean"
        kinds[unlabelled] = np.where(is_old, "ignored", "unlabelled class")
    objects[~before.is_found] = "not found when clean"
    return Changes(objects, kinds)


def changes_at(
    threshold: float,
    before: Instances[np.ndarray],
    after: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    moved: Instances[np.ndarray] | None = None,
    labels: Collection[int] | None = None,
) -> Changes:
    """Compare the detections that reach a threshold. If the attack `moved` the objects, all objects count."""
    baseline = Baseline.of(confident(before, threshold), truth)
    if moved is not None:
        baseline = baseline.with_every_object(moved)
        truth = moved
    return find_changes(baseline, confident(after, threshold), truth, labels)


def turned_objects(
    found_before: np.ndarray,
    after: Instances[np.ndarray],
    truth: Instances[np.ndarray],
    label: int,
    source: int | None,
) -> Outcomes:
    """Return the labels of the objects that a targeted attack "aimed" at, and of those it "turned".

    An object is turned if one of the detections that count has `label`, and none its own class.
    """
    aimed = found_before & (truth.labels != label if source is None else truth.labels == source)
    iou = overlaps(after, truth)[:, : len(truth)]
    keeps_its_class = ((iou >= ON_OBJECT) & same_class(after, truth)[:, : len(truth)]).any(0)
    eligible = (after.labels == label)[:, None] & aimed & ~keeps_its_class
    _, turned = one_to_one(iou * eligible, after.scores, ON_OBJECT)
    return {"aimed": truth.labels[aimed], "turned": truth.labels[turned]}


def hidden_objects(detections: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """Check for each object whether none of these detections is left on it.

    A box that has only moved, split or changed its class still shows the object. One that is a hit
    on another object does not.
    """
    iou = overlaps(detections, truth)[:, : len(truth)]
    same = same_class(detections, truth)[:, : len(truth)]
    hits, objects = one_to_one(iou * same, detections.scores, ON_OBJECT)
    as_crowds = replace(truth[:0], crowd_boxes=truth.boxes, crowd_labels=truth.labels)
    mostly_inside = overlaps(detections, as_crowds) >= ON_OBJECT
    shows = (iou >= ON_OBJECT) | (same & ((iou >= NEAR_OBJECT) | mostly_inside))
    shows[hits] = False
    shows[hits, objects] = True
    return ~shows.any(0)
