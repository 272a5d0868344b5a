"""Objectives for each kind of harm, and one for all of them.

Every term is a softplus or a hinge for one object. Its slope is at most 1, so no single box takes
the gradient, and it falls to 0 once the attack succeeds on the object. Objects are averaged within their class and
classes are averaged, as in AP.
"""

from dataclasses import dataclass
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
    balanced,
    false_of_any_class,
    false_of_own_classes,
    likeliest,
    log_hit,
    overlap,
)

_MARGIN = 3.0  # in logits: a score below 0.05 or above 0.95 is far enough
_OVERLAP_WEIGHT = 10.0
_FALSE_WEIGHT = 0.4


@dataclass(frozen=True)
class Vanish(BatchObjective):
    """Lower the score of every candidate on an object, whatever its class."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        rows, iou = likeliest(candidates, targets)
        logits = candidates.logits_of(rows).logsumexp(3) + log_hit(iou.detach(), MATCH - 0.15)
        return -balanced(F.softplus(logits.logsumexp(2) + _MARGIN), targets)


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

    def successes(self, found: InstanceBatch, targets: InstanceBatch, threshold: float) -> Tensor:
        """Count each image's objects that have a detection of `label` and none of their own class."""
        on = overlap(targets.boxes[:, :, None], found.boxes[:, None]) >= MATCH
        on &= (found.scores >= threshold)[:, None]
        keeps_own = (on & (found.labels[:, None] == targets.labels[..., None])).any(2)
        has_label = found.labels.eq(self.label or 0)
        turned = on & has_label[:, None] & (self.attacked(targets) & ~keeps_own)[..., None]
        return turned.any(2).sum(1).minimum(turned.any(1).sum(1))  # a detection turns one object

    @property
    def lowers_ap(self) -> bool:
        return self.label is None

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        rows, iou = likeliest(candidates, targets)
        logits = candidates.logits_of(rows) + log_hit(iou.detach(), MATCH)[..., None]
        per_class = logits.logsumexp(2)
        labels = targets.labels.clamp(min=0)[..., None]
        own = per_class.gather(2, labels)[..., 0]
        others = per_class.scatter(2, labels, NEVER)
        wrong = others.amax(2) if self.label is None else per_class[..., self.label]
        cost = F.softplus(own + _MARGIN) + F.softplus(_MARGIN - wrong) * (wrong > NEVER / 2)
        return -balanced(cost * self.attacked(targets), targets)


def as_targeted(objective: object) -> Mislabel | None:
    """Return the objective if it aims at one chosen class."""
    return objective if isinstance(objective, Mislabel) and objective.label is not None else None


@dataclass(frozen=True)
class Mislocalise(BatchObjective):
    """Keep each object's detection confident, but push its box below the IoU that counts as a hit."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        logits, iou = _hits(candidates, targets, MATCH - 0.25)
        shared = (logits.detach().softmax(2) * F.softplus(iou - (MATCH - 0.1), beta=20)).sum(2)
        return -balanced(shared + 0.05 * F.softplus(1 - logits.amax(2)), targets)


@dataclass(frozen=True)
class LowerAP(BatchObjective):
    """Lower AP: hits lose score and overlap, and false positives of the same classes outrank them."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        logits, iou = _hits(candidates, targets, MATCH - 0.05)
        # Twice the usual margin, because AP still counts a hit that scores 0.01.
        level = logits.logsumexp(2) + 2 * _MARGIN
        shared = (logits.detach().softmax(2) * iou).sum(2) * level.detach().sigmoid()
        hits = balanced(F.softplus(level) + _OVERLAP_WEIGHT * shared, targets)
        # The first few false positives matter most, and must outscore the best hit of any image.
        false, real = false_of_own_classes(candidates, targets, count=60, limit=0.4)
        weights = real / (real.cumsum(2) + 1)
        deficit = (weights * F.softplus(2 * _MARGIN - false)).sum((1, 2))
        values = -hits - _FALSE_WEIGHT * (deficit / weights.sum((1, 2)).clamp(min=0.5))
        if all(map(len, targets.given)):
            return values
        return torch.where(targets.valid.any(1), values, Fabricate().batch(candidates, targets))


def _hits(
    candidates: CandidateBatch, targets: InstanceBatch, threshold: float
) -> tuple[Tensor, Tensor]:
    """Return each object's candidates' logits for its class, discounted for low overlap, and their IoU."""
    rows, iou = likeliest(candidates, targets, threshold)
    logits = candidates.logits_of(rows, targets.labels[..., None])
    return logits + log_hit(iou.detach(), threshold), iou
