"""Objectives that hide, add, mislabel or displace detections, and one that lowers AP in all these ways.

Every term is a softplus or a hinge for one object. Its slope is at most 1, so no single box takes
the gradient, and it falls to 0 once the attack succeeds on the object. Objects are averaged within their class and
classes are averaged, as in AP.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import NEVER
from robust_det.core.options import Count, Natural
from robust_det.core.padded import CandidateBatch, InstanceBatch
from robust_det.objectives.terms import (
    MATCH,
    BatchObjective,
    area,
    balanced,
    false_of_any_class,
    false_of_own_classes,
    likeliest,
    log_hit,
    overlap,
    shared_area,
)

_MARGIN = 3.0  # in logits: a score below 0.05 or above 0.95 is far enough
_NEAR = 0.1  # the IoU from which a box of an object's class keeps it from counting as hidden
_OVERLAP_WEIGHT = 10.0
_FALSE_WEIGHT = 0.4


@dataclass(frozen=True)
class Vanish(BatchObjective):
    """Lower the score of every candidate on an object, whatever its class."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        logits = self._showing_logits(candidates, targets)
        return -balanced(F.softplus(logits.logsumexp(2) + _MARGIN), targets)

    def _showing_logits(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        """Return the (B, M, N) logits of the candidates that show each object."""
        rows, iou = likeliest(candidates, targets)
        return candidates.logits_of(rows).logsumexp(3) + log_hit(iou.detach(), MATCH - 0.15)


@dataclass(frozen=True)
class Hide(Vanish):
    """As `vanish`, but leave no box of the object's class on a part of it either."""

    def _showing_logits(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        labels = targets.labels[..., None]
        rows, iou = likeliest(candidates, targets, _NEAR)
        boxes = candidates.boxes_of(rows, labels)
        is_mostly_inside = shared_area(boxes, targets.boxes[:, :, None]) > MATCH * area(boxes)
        is_on_part = (iou >= _NEAR) | is_mostly_inside
        on_parts = candidates.logits_of(rows, labels).masked_fill(~is_on_part, NEVER)
        return torch.cat([super()._showing_logits(candidates, targets), on_parts], 2)


@dataclass(frozen=True)
class Fabricate(BatchObjective):
    """Raise the `count` most promising false detections, of any class."""

    count: Count = 20
    lowers_ap: ClassVar[bool] = False

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        logits, real = false_of_any_class(candidates, targets, self.count, limit=0.3)
        return -(F.softplus(_MARGIN - logits) * real).sum(1) / real.sum(1).clamp(min=1)


@dataclass(frozen=True)
class Mislabel(BatchObjective):
    """Keep each object detected, but as another class: `label`, or else whichever is nearest.

    With `source`, only the objects of that class are attacked.
    """

    label: Natural | None = None
    source: Natural | None = None

    def __post_init__(self) -> None:
        if self.label is not None and self.label == self.source:
            raise ValueError(
                "mislabel's source and label are the same class; give two different ones"
            )

    def attacked(self, targets: InstanceBatch) -> Tensor:
        """Return a (B, M) mask of the objects that are attacked."""
        if self.source is not None:
            return targets.labels == self.source
        return targets.valid & (targets.labels != (-1 if self.label is None else self.label))

    def successes(
        self, detections: InstanceBatch, targets: InstanceBatch, threshold: float
    ) -> Tensor:
        """Count each image's objects that have a detection of `label` and none of their own class."""
        # These are tables of (images, objects, detections).
        is_on_object = overlap(targets.boxes[:, :, None], detections.boxes[:, None]) >= MATCH
        is_on_object &= (detections.scores >= threshold)[:, None]
        is_correct = is_on_object & (detections.labels[:, None] == targets.labels[..., None])
        is_lost = self.attacked(targets) & ~is_correct.any(2)
        is_success = (
            is_on_object & (detections.labels == (self.label or 0))[:, None] & is_lost[..., None]
        )
        # One detection counts for one object.
        return is_success.any(2).sum(1).minimum(is_success.any(1).sum(1))

    @property
    def lowers_ap(self) -> bool:
        return self.label is None

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        labels = targets.labels.clamp(min=0)[..., None]
        class_logits = _class_logits(candidates, *likeliest(candidates, targets))
        right = class_logits.gather(2, labels)[..., 0]
        wrong = self._wrong_logits(class_logits, labels)
        has_one_box_per_row = candidates.boxes.ndim == 3
        if has_one_box_per_row:
            # A traced model may return each class with a box of its own, and so in other rows.
            nearby_logits = _class_logits(candidates, *self._best_on_objects(candidates, targets))
            wrong = wrong.where(wrong > NEVER / 2, self._wrong_logits(nearby_logits, labels))
        has_wrong_class = wrong > NEVER / 2
        cost = F.softplus(right + _MARGIN) + F.softplus(_MARGIN - wrong) * has_wrong_class
        return -balanced(cost * self.attacked(targets), targets)

    def _wrong_logits(self, class_logits: Tensor, labels: Tensor) -> Tensor:
        if self.label is not None:
            return class_logits[..., self.label]
        return class_logits.scatter(2, labels, NEVER).amax(2)

    def _best_on_objects(
        self, candidates: CandidateBatch, targets: InstanceBatch
    ) -> tuple[Tensor, Tensor]:
        """Return the likeliest candidates on each object for the wanted class, or for any class."""
        logits = (
            candidates.logits.amax(2) if self.label is None else candidates.logits[..., self.label]
        )
        as_one_class = replace(candidates, logits=logits[..., None])
        return likeliest(as_one_class, replace(targets, labels=torch.zeros_like(targets.labels)))


def _class_logits(candidates: CandidateBatch, rows: Tensor, iou: Tensor) -> Tensor:
    """Return the (B, M, classes) logits of each object, pooled over the candidates on it."""
    return (candidates.logits_of(rows) + log_hit(iou.detach(), MATCH)[..., None]).logsumexp(2)


def as_targeted(objective: object) -> Mislabel | None:
    """Return the objective if it aims at one chosen class."""
    return objective if isinstance(objective, Mislabel) and objective.label is not None else None


@dataclass(frozen=True)
class Mislocalise(BatchObjective):
    """Keep each object's detection confident, but push its box below the IoU that counts as a hit."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        logits, iou = _hits(candidates, targets, MATCH - 0.25)
        excess_overlap = F.softplus(iou - (MATCH - 0.1), beta=20)
        expected_excess = (logits.detach().softmax(2) * excess_overlap).sum(2)
        lost_confidence = F.softplus(1 - logits.amax(2))
        return -balanced(expected_excess + 0.05 * lost_confidence, targets)


@dataclass(frozen=True)
class LowerAP(BatchObjective):
    """Lower AP: hits lose score and overlap, and false positives of the same classes outrank them."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        logits, iou = _hits(candidates, targets, MATCH - 0.05)
        # Twice the usual margin, because AP still counts a hit that scores 0.01.
        confidence = logits.logsumexp(2) + 2 * _MARGIN
        shares = logits.detach().softmax(2)  # of each candidate on its object
        chance_detected = confidence.detach().sigmoid()
        expected_iou = (shares * iou).sum(2) * chance_detected
        true_cost = balanced(F.softplus(confidence) + _OVERLAP_WEIGHT * expected_iou, targets)
        # The first few false positives matter most, and must outscore the best true one of any image.
        false_logits, is_real = false_of_own_classes(candidates, targets, count=60, limit=0.4)
        ranks = is_real.cumsum(2)
        weights = is_real / (ranks + 1)
        shortfall = (weights * F.softplus(2 * _MARGIN - false_logits)).sum((1, 2))
        false_cost = shortfall / weights.sum((1, 2)).clamp(min=0.5)
        values = -true_cost - _FALSE_WEIGHT * false_cost
        if all(len(target) > 0 for target in targets.given):
            return values
        # An image without objects can only gain false positives.
        return torch.where(targets.valid.any(1), values, Fabricate().batch(candidates, targets))


def _hits(
    candidates: CandidateBatch, targets: InstanceBatch, threshold: float
) -> tuple[Tensor, Tensor]:
    """Return each object's candidates' logits for its class, discounted for low overlap, and their IoU."""
    rows, iou = likeliest(candidates, targets, threshold)
    logits = candidates.logits_of(rows, targets.labels[..., None])
    return logits + log_hit(iou.detach(), threshold), iou
