"""Objectives for each kind of harm, and one for all of them.

Every term is a softplus or a hinge for one object. Its slope is at most 1, so no single box takes
the gradient, and it falls to 0 once the object is won. Objects are averaged within their class and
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
from robust_det.core.registry import OBJECTIVES
from robust_det.objectives.terms import (
    MATCH,
    BatchObjective,
    balanced,
    false_of_any_class,
    false_of_own_classes,
    likeliest,
    log_hit,
)

_MARGIN = 3.0  # in logits: a score is won below 0.05 or above 0.95
_OVERLAP_WEIGHT = 10.0
_FALSE_WEIGHT = 0.4


@OBJECTIVES.register("vanish")
@dataclass(frozen=True)
class Vanish(BatchObjective):
    """Lower the score of every candidate on an object, whatever its class."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        rows, iou = likeliest(candidates, targets)
        logits = candidates.logits_of(rows).logsumexp(3) + log_hit(iou.detach(), MATCH - 0.15)
        return -balanced(F.softplus(logits.logsumexp(2) + _MARGIN), targets)


@OBJECTIVES.register("fabricate")
@dataclass(frozen=True)
class Fabricate(BatchObjective):
    """Raise the `count` most promising false detections, of any class."""

    count: Count = 20
    lowers_ap: ClassVar[bool] = False

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        logits, real = false_of_any_class(candidates, targets, self.count, limit=0.3)
        return -(F.softplus(_MARGIN - logits) * real).sum(1) / real.sum(1).clamp(min=1)


@OBJECTIVES.register("mislabel")
@dataclass(frozen=True)
class Mislabel(BatchObjective):
    """Keep each object detected, but as another class: `label`, or else whichever is nearest."""

    label: Natural | None = None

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
        if self.label is not None:
            cost = cost * (targets.labels != self.label)
        return -balanced(cost, targets)


@OBJECTIVES.register("mislocalise")
@dataclass(frozen=True)
class Mislocalise(BatchObjective):
    """Keep each object's detection confident, but push its box below the IoU that counts as a hit."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        logits, iou = _hits(candidates, targets, MATCH - 0.25)
        overlap = (logits.detach().softmax(2) * F.softplus(iou - (MATCH - 0.1), beta=20)).sum(2)
        return -balanced(overlap + 0.05 * F.softplus(1 - logits.amax(2)), targets)


@OBJECTIVES.register("ap")
@dataclass(frozen=True)
class LowerAP(BatchObjective):
    """Aimed at AP itself: hits lose score and overlap, and false boxes of the same classes outrank them."""

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        logits, iou = _hits(candidates, targets, MATCH - 0.05)
        # Twice the usual margin, because AP still counts a hit that scores 0.01.
        level = logits.logsumexp(2) + 2 * _MARGIN
        overlap = (logits.detach().softmax(2) * iou).sum(2) * level.detach().sigmoid()
        hits = balanced(F.softplus(level) + _OVERLAP_WEIGHT * overlap, targets)
        # To outrank the surest hit of any image, the first few false boxes matter most, and must be surer still.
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
    """The discounted logits of the candidates on each object, for its class, and their IoU."""
    rows, iou = likeliest(candidates, targets, threshold)
    logits = candidates.logits_of(rows, targets.labels[..., None])
    return logits + log_hit(iou.detach(), threshold), iou
