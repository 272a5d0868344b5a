"""What an attack maximises, written once against candidates.

An objective is a callable `(candidates, target) -> scalar`. Every term here is a softplus or a hinge
for one object. Its slope is at most 1, so no single box takes the gradient, and it falls to 0 once the
object is won. Objects are averaged within their class and classes are averaged, as in AP.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_area, box_iou

from robust_det.core.candidates import NEVER, Candidates
from robust_det.core.instances import Instances
from robust_det.core.specs import is_reference, parse_options, resolve_reference

Objective = Callable[[Candidates, Instances], Tensor]

_MATCH = 0.5  # the IoU from which COCO counts a hit
_PER_OBJECT = 32  # looking at few candidates keeps the backward pass sparse
_MARGIN = 3.0  # in logits: a score is won below 0.05 or above 0.95
_OVERLAP_WEIGHT, _FALSE_WEIGHT = 10.0, 0.4  # docs/strength.md says how these were chosen


@dataclass(frozen=True)
class Vanish:
    """Lower the score of every candidate on an object, whatever its class."""

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        if not len(target):
            return _nothing(candidates)
        rows, iou = _around(candidates, target)
        logits = candidates.logits[rows].logsumexp(2) + _log_hit(iou.detach(), _MATCH - 0.15)
        return -_balanced(F.softplus(logits.logsumexp(1) + _MARGIN), target)


@dataclass(frozen=True)
class Fabricate:
    """Raise the `count` most promising false detections, of any class."""

    count: int = 20

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        logits, _ = _false_detections(candidates, target, None, self.count, limit=0.3)
        return -F.softplus(_MARGIN - logits).sum() / max(len(logits), 1)


@dataclass(frozen=True)
class Mislabel:
    """Keep each object detected, but as another class: `label`, or else whichever is nearest."""

    label: int | None = None

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        classes = candidates.logits.shape[1]
        if self.label is not None and self.label not in range(classes):
            raise ValueError(
                f"mislabel: label {self.label!r} is not one of this model's, 0 to {classes - 1}"
            )
        if not len(target):
            return _nothing(candidates)
        rows, iou = _around(candidates, target)
        logits = candidates.logits[rows] + _log_hit(iou.detach(), _MATCH)[..., None]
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
        return -_balanced(
            cost if self.label is None else cost * (target.labels != self.label), target
        )


@dataclass(frozen=True)
class Mislocalise:
    """Keep each object's detection confident, but push its box below the IoU that counts as a hit."""

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        if not len(target):
            return _nothing(candidates)
        rows, iou = _around(candidates, target, _MATCH - 0.25)
        logits = candidates.logits[rows, target.labels[:, None]] + _log_hit(
            iou.detach(), _MATCH - 0.25
        )
        overlap = (logits.detach().softmax(1) * F.softplus(iou - (_MATCH - 0.1), beta=20)).sum(1)
        return -_balanced(overlap + 0.05 * F.softplus(1 - logits.amax(1)), target)


@dataclass(frozen=True)
class LowerAP:
    """Aimed at AP itself: hits lose score and overlap, and false boxes of the same classes outrank them."""

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        if not len(target):
            return Fabricate()(candidates, target)
        rows, iou = _around(candidates, target, _MATCH - 0.05)
        logits = candidates.logits[rows, target.labels[:, None]] + _log_hit(
            iou.detach(), _MATCH - 0.05
        )
        # Twice the usual margin, because AP still counts a hit that scores 0.01.
        level = logits.logsumexp(1) + 2 * _MARGIN
        overlap = (logits.detach().softmax(1) * iou).sum(1) * level.detach().sigmoid()
        hits = _balanced(F.softplus(level) + _OVERLAP_WEIGHT * overlap, target)
        # To outrank the surest hit of any image, the first few false boxes matter most, and must be surer still.
        false, rank = _false_detections(
            candidates, target, target.labels.unique(), count=60, limit=0.4
        )
        weights = 1 / (rank + 1)
        deficit = (weights * F.softplus(2 * _MARGIN - false)).sum() / weights.sum().clamp(min=0.5)
        return -hits - _FALSE_WEIGHT * deficit


OBJECTIVES: dict[str, Callable[..., Objective]] = {
    "ap": LowerAP,
    "vanish": Vanish,
    "fabricate": Fabricate,
    "mislabel": Mislabel,
    "mislocalise": Mislocalise,
}


def read_objective(objective: Any, classes: list[str | None] | None = None) -> Objective | None:
    """From a callable or a name such as `mislabel:label=dog`. None stands for the training loss."""
    if callable(objective):
        return objective
    if objective == "training":
        return None
    name, options = str(objective).partition(":")[0].replace("mislocalize", "mislocalise"), {}
    if name not in OBJECTIVES:
        if is_reference(str(objective)):
            return resolve_reference(objective)
        names = ", ".join(["training", *OBJECTIVES])
        raise ValueError(f"unknown objective {objective!r}; use {names} or package.module:function")
    options = parse_options(objective)[1]
    if isinstance(label := options.get("label"), str):
        if label not in (classes or ()):
            raise ValueError(
                f"the model has no class named {label!r}; give one of its names, or a label number"
            )
        options["label"] = (classes or []).index(label)
    try:
        return OBJECTIVES[name](**options)
    except TypeError as error:
        raise ValueError(f"bad option for the objective {name}: {error}") from None


def _nothing(candidates: Candidates) -> Tensor:
    return candidates.logits[:1].sum() * 0


def _balanced(costs: Tensor, target: Instances) -> Tensor:
    weights = 1 / (target.labels[:, None] == target.labels).sum(1).to(costs.dtype)
    return (costs * weights).sum() / weights.sum()


def _log_hit(iou: Tensor, threshold: float) -> Tensor:
    """The log of a soft `iou > threshold`. Added to a logit, it discounts a candidate that is off the object."""
    # The second term shuts out a distant candidate, however confident it is.
    return F.logsigmoid((iou - threshold) / 0.05) - 60 * (threshold - 0.15 - iou).clamp(min=0)


def _around(
    candidates: Candidates, target: Instances, threshold: float = _MATCH
) -> tuple[Tensor, Tensor]:
    """For each object, the rows of the candidates likeliest to hit it, and their differentiable IoU with it."""
    count = min(_PER_OBJECT, len(candidates.logits))
    rows = target.labels.new_empty(len(target), count)
    with torch.no_grad():
        for label in target.labels.unique():
            mine = target.labels == label
            iou = box_iou(target.boxes[mine], candidates.boxes_of(slice(None), label)).nan_to_num(0)
            likely = candidates.logits[:, label] + ((iou - threshold) / 0.025).clamp(max=0)
            rows[mine] = likely.topk(count).indices
    boxes, truth = candidates.boxes_of(rows, target.labels[:, None]), target.boxes[:, None]
    shared = _shared_area(boxes, truth)
    return rows, shared / (_shared_area(boxes, boxes) + _shared_area(truth, truth) - shared)


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    sides = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(
        min=0
    )
    return sides[..., 0] * sides[..., 1]


def in_crowd(boxes: Tensor, labels: Tensor, target: Instances) -> Tensor:
    """Which detections lie mostly inside a crowd of their class, where COCO ignores them."""
    covered = _shared_area(boxes[:, None], target.crowd_boxes) > _MATCH * box_area(boxes)[:, None]
    return (covered & (labels[:, None] == target.crowd_labels)).any(1)


def _false_detections(
    candidates: Candidates, target: Instances, classes: Tensor | None, count: int, limit: float
) -> tuple[Tensor, Tensor]:
    """The logits of the best `count` false detections, shared among `classes`, and their ranks within each.

    A box is false when its IoU with every object is under `limit`.
    """
    with torch.no_grad():
        if classes is None:
            best, labels = candidates.logits.max(1)
            rows = best.topk(min(50 * count, len(best))).indices
            labels = labels[rows]
        else:
            rows = (
                candidates.logits[:, classes]
                .topk(min(50 * count, len(candidates.logits)), dim=0)
                .indices
            )
            rows, labels = rows.flatten(), classes.expand_as(rows).flatten()
        boxes = candidates.boxes_of(rows, labels)
        on_object = box_iou(boxes, target.boxes) >= limit
        if classes is not None:
            on_object &= labels[:, None] == target.labels
        false = ~on_object.any(1) & ~in_crowd(boxes, labels, target) & (box_area(boxes) > 1)
        rows, labels, boxes = rows[false], labels[false], boxes[false]
        groups = torch.zeros_like(labels) if classes is None else labels
        kept = batched_nms(boxes, candidates.logits[rows, labels].to(boxes.dtype), groups, _MATCH)
        rank = (
            F.one_hot(groups[kept], candidates.logits.shape[1])
            .cumsum(0)
            .gather(1, groups[kept, None])[:, 0]
        )
        wanted = rank <= max(count // (1 if classes is None else len(classes)), 2)
    return candidates.logits[rows[kept[wanted]], labels[kept[wanted]]], rank[wanted]
