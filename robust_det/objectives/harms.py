"""Objectives for each kind of harm, and one for all of them.

Every term is a softplus or a hinge for one object. Its slope is at most 1, so no single box takes
the gradient, and it falls to 0 once the object is won. Objects are averaged within their class and
classes are averaged, as in AP.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import NEVER, Candidates
from robust_det.core.instances import Instances
from robust_det.core.options import Count, Natural
from robust_det.core.registry import OBJECTIVES
from robust_det.objectives.terms import MATCH, around, balanced, false_detections, log_hit, nothing

_MARGIN = 3.0  # in logits: a score is won below 0.05 or above 0.95
_OVERLAP_WEIGHT = 10.0
_FALSE_WEIGHT = 0.4


@OBJECTIVES.register("vanish")
@dataclass(frozen=True)
class Vanish:
    """Lower the score of every candidate on an object, whatever its class."""

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        if not len(target):
            return nothing(candidates)
        rows, iou = around(candidates, target)
        logits = candidates.logits[rows].logsumexp(2) + log_hit(iou.detach(), MATCH - 0.15)
        return -balanced(F.softplus(logits.logsumexp(1) + _MARGIN), target)


@OBJECTIVES.register("fabricate")
@dataclass(frozen=True)
class Fabricate:
    """Raise the `count` most promising false detections, of any class."""

    count: Count = 20
    lowers_ap: ClassVar[bool] = False

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        logits, _ = false_detections(candidates, target, None, self.count, limit=0.3)
        return -F.softplus(_MARGIN - logits).sum() / max(len(logits), 1)


@OBJECTIVES.register("mislabel")
@dataclass(frozen=True)
class Mislabel:
    """Keep each object detected, but as another class: `label`, or else whichever is nearest."""

    label: Natural | None = None

    @property
    def lowers_ap(self) -> bool:
        return self.label is None

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        classes = candidates.logits.shape[1]
        if not len(target):
            return nothing(candidates)
        rows, iou = around(candidates, target)
        logits = candidates.logits[rows] + log_hit(iou.detach(), MATCH)[..., None]
        own = F.one_hot(target.labels, classes).bool()
        per_class = logits.logsumexp(1)
        wrong = (
            per_class.masked_fill(own, NEVER).amax(1)
            if self.label is None
            else per_class[:, self.label]
        )
        cost = F.softplus(per_class[own] + _MARGIN) + F.softplus(_MARGIN - wrong) * (
            wrong > NEVER / 2
        )
        return -balanced(
            cost if self.label is None else cost * (target.labels != self.label), target
        )


@OBJECTIVES.register("mislocalise")
@dataclass(frozen=True)
class Mislocalise:
    """Keep each object's detection confident, but push its box below the IoU that counts as a hit."""

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        if not len(target):
            return nothing(candidates)
        rows, iou = around(candidates, target, MATCH - 0.25)
        logits = candidates.logits[rows, target.labels[:, None]] + log_hit(
            iou.detach(), MATCH - 0.25
        )
        overlap = (logits.detach().softmax(1) * F.softplus(iou - (MATCH - 0.1), beta=20)).sum(1)
        return -balanced(overlap + 0.05 * F.softplus(1 - logits.amax(1)), target)


@OBJECTIVES.register("ap")
@dataclass(frozen=True)
class LowerAP:
    """Aimed at AP itself: hits lose score and overlap, and false boxes of the same classes outrank them."""

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        if not len(target):
            return Fabricate()(candidates, target)
        rows, iou = around(candidates, target, MATCH - 0.05)
        logits = candidates.logits[rows, target.labels[:, None]] + log_hit(
            iou.detach(), MATCH - 0.05
        )
        # Twice the usual margin, because AP still counts a hit that scores 0.01.
        level = logits.logsumexp(1) + 2 * _MARGIN
        overlap = (logits.detach().softmax(1) * iou).sum(1) * level.detach().sigmoid()
        hits = balanced(F.softplus(level) + _OVERLAP_WEIGHT * overlap, target)
        # To outrank the surest hit of any image, the first few false boxes matter most, and must be surer still.
        false, rank = false_detections(
            candidates, target, target.labels.unique(), count=60, limit=0.4
        )
        weights = 1 / (rank + 1)
        deficit = (weights * F.softplus(2 * _MARGIN - false)).sum() / weights.sum().clamp(min=0.5)
        return -hits - _FALSE_WEIGHT * deficit
