"""An image's worth, or contribution to the whole set's AP: exact, and in a differentiable form."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robust_det.core.candidates import NEVER
from robust_det.core.padded import CandidateBatch, InstanceBatch, take
from robust_det.objectives.terms import MATCH, BatchObjective, in_crowd, likeliest, overlap
from robust_det.ops.suppression import survivors

_BEST = 300  # pairs of a candidate and a class that are looked at, wherever they lie
_PER_OBJECT = 12  # and beside those, on each object
_THRESHOLDS = 10


@dataclass(frozen=True)
class PriceTable:
    """A set's prices on the device. The last class stands for all that have no objects."""

    prices: Tensor  # (classes, logits, gain and cost, thresholds)
    first_logit: float
    step: float

    @classmethod
    def of(
        cls, gains: np.ndarray, costs: np.ndarray, logits: np.ndarray, like: Tensor
    ) -> "PriceTable":
        prices = like.new_tensor(np.stack([gains, costs])).permute(1, 3, 0, 2)
        return cls(prices, float(logits[0]), float(logits[1] - logits[0]))

    def at(self, labels: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
        """Look up the (B, N, thresholds) gains and costs, differentiably in the logits."""
        classes, bins = self.prices.shape[:2]
        labels = labels.clamp(max=classes - 1)
        place = ((logits - self.first_logit) / self.step).clamp(0, bins - 1.001)
        low = place.detach().nan_to_num(0).long()
        below, above = self.prices[labels, low], self.prices[labels, low + 1]
        return (below + (above - below) * (place - low)[..., None, None]).unbind(2)

    def matters(self, classes: int) -> Tensor:
        """Return a mask of the classes that have objects in the data set."""
        labels = torch.arange(classes, device=self.prices.device)
        return self.prices[labels.clamp(max=len(self.prices) - 1), -1, 0, 0] > 0


def exact_worth(found: InstanceBatch, targets: InstanceBatch, table: PriceTable) -> Tensor:
    """Compute each image's worth from its detections. Each can hit only the object that it overlaps most."""
    order = found.scores.argsort(dim=1, descending=True, stable=True)
    boxes, labels, scores = (
        take(each, order) for each in (found.boxes, found.labels, found.scores)
    )
    margins, rivals = _nearest_objects(boxes, labels, targets)
    hits = (margins >= 0).to(scores.dtype)
    first = hits * (rivals.tril(-1).to(hits.dtype) @ hits == 0)
    gains, costs = table.at(labels, scores.logit(1e-7))
    costs = costs * ~in_crowd(boxes, labels, targets)[..., None]
    return ((first * gains - (1 - first) * costs).sum(2) * (labels >= 0)).sum(1)


@dataclass(frozen=True)
class LowerWorth(BatchObjective):
    """An objective that lowers the differentiable form of each image's worth.

    Candidates are grouped as NMS would group them, and each group reports one member, by a softmax
    of their logits. That keeps its gradient, since promoting a badly placed neighbour is a strong move.
    """

    table: PriceTable
    nms_iou: float | None  # without NMS, a candidate's classes are a group
    temperature: float  # of the softmax
    width: float  # of the sigmoid that stands in for an IoU threshold

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        rows, labels, real = self._pairs(candidates, targets)
        boxes, logits = candidates.boxes_of(rows, labels), candidates.logits_of(rows, labels)
        leaders = self._leaders(boxes.detach(), logits.detach(), rows, labels, real)
        behind = logits - logits.detach().gather(1, leaders)  # at most 0, except for padding
        weights = (behind * real / self.temperature).exp() * real
        mates = (leaders[:, :, None] == leaders[:, None]).to(weights.dtype)
        reported = weights[..., None] / (mates @ weights[..., None]).clamp(min=1e-6)

        margins, rivals = _nearest_objects(boxes, labels, targets)
        hits = reported * (margins / self.width).sigmoid()
        higher = rivals & (leaders[:, None] < leaders[:, :, None])
        first = hits * (1 - higher.to(hits.dtype) @ hits).clamp(min=0)
        gains, costs = self.table.at(labels, logits)
        costs = costs * ~in_crowd(boxes.detach(), labels, targets)[..., None]
        return ((reported - first) * costs - first * gains).sum((1, 2))

    @torch.no_grad()
    def _pairs(self, candidates: CandidateBatch, targets: InstanceBatch) -> tuple[Tensor, ...]:
        """Return the rows and labels to consider, best first, and a mask that drops padding and repeats."""
        classes = candidates.logits.shape[2]
        logits = candidates.logits.masked_fill(~self.table.matters(classes), NEVER).flatten(1)
        best = logits.topk(min(_BEST, logits.shape[1])).indices
        rows, _ = likeliest(candidates, targets, MATCH - 0.05)
        near = rows[..., :_PER_OBJECT] * classes + targets.labels[..., None]
        near = near.where(targets.valid[..., None], best[:, :1, None])
        pairs = torch.cat([best, near.flatten(1)], 1).sort().values
        repeats = pairs.diff(prepend=pairs[:, :1] - 1) == 0
        distinct = logits.gather(1, pairs).masked_fill(repeats, NEVER)
        ranked = distinct.sort(descending=True, stable=True)
        pairs = pairs.gather(1, ranked.indices)
        return pairs // classes, pairs % classes, ranked.values > NEVER / 2

    def _leaders(
        self, boxes: Tensor, logits: Tensor, rows: Tensor, labels: Tensor, real: Tensor
    ) -> Tensor:
        """Return the position of the best member of each pair's group."""
        if self.nms_iou is None:
            return (rows[:, :, None] == rows[:, None]).byte().argmax(2)
        count = labels.shape[1]
        kept, found = survivors(boxes, logits, real, self.nms_iou, count, labels)
        survives = torch.zeros_like(labels).scatter_add(1, kept, found.long()) > 0
        near = overlap(boxes[:, :, None], boxes[:, None]) > self.nms_iou
        suppresses = near & (labels[:, :, None] == labels[:, None]) & survives[:, None]
        itself = torch.eye(count, dtype=torch.bool, device=labels.device)
        return (suppresses | itself).byte().argmax(2)


def _nearest_objects(
    boxes: Tensor, labels: Tensor, targets: InstanceBatch
) -> tuple[Tensor, Tensor]:
    """Return each box's IoU with its nearest object minus each threshold, and which boxes share an object."""
    same_class = (labels[..., None] == targets.labels[:, None]) & targets.valid[:, None]
    iou, objects = (overlap(boxes[:, :, None], targets.boxes[:, None]) * same_class).max(2)
    thresholds = torch.linspace(MATCH, 0.95, _THRESHOLDS, device=boxes.device, dtype=iou.dtype)
    rivals = (objects[:, :, None] == objects[:, None]) & (labels[:, :, None] == labels[:, None])
    return iou[..., None] - thresholds, rivals
