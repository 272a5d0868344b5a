"""What an attack did to each object and detection of one image, as every table and picture counts it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from robust_det.core.instances import Instances, reach
from robust_det.metrics.pairs import NEAR_OBJECT, ON_OBJECT, Pairs, in_crowd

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
        hits = Pairs.of(detections, truth).same_class().one_to_one()
        return cls(hits.object_mask(), detections[~hits.detection_mask()])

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
    pairs = Pairs.of(detections, truth)
    same_class = pairs.same_class()
    objects = np.full(len(truth), "vanished", object)
    kinds = np.full(len(detections), _UNDECIDED, object)

    def assign(outcome: str, eligible: Pairs, least_iou: float, otherwise: str) -> None:
        """Let each free detection account for one object at most."""
        is_free = (objects[eligible.objects] == "vanished") & (
            kinds[eligible.detections] == _UNDECIDED
        )
        matches = eligible[is_free].one_to_one(least_iou)
        objects[matches.objects] = outcome
        kinds[matches.detections] = np.where(before.is_found[matches.objects], outcome, otherwise)

    def decide(kind: str, chosen: np.ndarray | np.bool_) -> None:
        kinds[chosen & (kinds == _UNDECIDED)] = kind

    other = "other false positive"
    assign("kept", same_class, ON_OBJECT, "newly found")
    decide("ignored", in_crowd(detections, truth))
    decide(other, same_class.at_least(ON_OBJECT).detection_mask())
    assign("mislabelled", pairs.other_class(), ON_OBJECT, other)
    decide(other, pairs.at_least(ON_OBJECT).detection_mask())
    near_vanished = same_class[objects[same_class.objects] == "vanished"].at_least(NEAR_OBJECT)
    assign("mislocalised", same_class, NEAR_OBJECT, other)
    decide(other, near_vanished.detection_mask())

    is_false = (kinds == _UNDECIDED) | (kinds == other)
    alike = Pairs.of(detections, before.others).same_class()
    kinds[alike[is_false[alike.detections]].one_to_one().detections] = "false when clean"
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
    pairs = Pairs.of(after, truth).at_least(ON_OBJECT)
    may_turn = aimed & ~pairs.same_class().object_mask()
    is_eligible = (after.labels[pairs.detections] == label) & may_turn[pairs.objects]
    turned = pairs[is_eligible].one_to_one().objects
    return {"aimed": truth.labels[aimed], "turned": truth.labels[turned]}


def hidden_objects(detections: Instances[np.ndarray], truth: Instances[np.ndarray]) -> np.ndarray:
    """Check for each object whether none of these detections is left on it.

    A box that has only moved, split or changed its class still shows the object. One that is a hit
    on another object does not.
    """
    pairs = Pairs.of(detections, truth)
    hits = pairs.same_class().one_to_one()
    as_crowds = replace(truth[:0], crowd_boxes=truth.boxes, crowd_labels=truth.labels)
    mostly_inside = Pairs.with_crowds(detections, as_crowds).same_class().at_least(ON_OBJECT)
    is_hit = hits.detection_mask()
    is_shown = hits.object_mask()
    for near in pairs.at_least(ON_OBJECT), pairs.same_class().at_least(NEAR_OBJECT), mostly_inside:
        is_shown[near.objects[~is_hit[near.detections]]] = True
    return ~is_shown
