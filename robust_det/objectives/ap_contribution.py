"""Estimates how much each image adds to the data set's AP: exactly, and in a differentiable form.

True positives add and false positives subtract. How much depends on the scores in all other images,
which a table of prices sums up. B counts images, N detections or candidates, and T IoU thresholds.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import NEVER
from robust_det.core.padded import CandidateBatch, InstanceBatch, take, top_pairs
from robust_det.core.shapes import IouType
from robust_det.objectives.similarity import nearest_by_type
from robust_det.objectives.terms import (
    MATCH,
    BatchObjective,
    best_overlaps,
    in_crowd,
    iou_thresholds,
    likeliest,
    nearest_objects,
)
from robust_det.ops.suppression import survivors

# A pair is a candidate with one class. The objective looks at the best pairs in the whole image,
# and at a few on each object.
_BEST_PAIRS = 300
_PAIRS_PER_OBJECT = 12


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
        """Look up the (B, N, T) gains of true positives and costs of false ones, differentiably in the logits."""
        class_count, bin_count = self.prices.shape[:2]
        labels = labels.clamp(max=class_count - 1)
        position = ((logits - self.first_logit) / self.step).clamp(0, bin_count - 1.001)
        lower_bin = position.detach().nan_to_num(0).long()
        below = self.prices[labels, lower_bin]
        above = self.prices[labels, lower_bin + 1]
        fraction = (position - lower_bin)[..., None, None]
        return (below + (above - below) * fraction).unbind(2)

    def classes_with_objects(self, class_count: int) -> Tensor:
        """Return a mask of the classes that have objects in the data set."""
        labels = torch.arange(class_count, device=self.prices.device)
        return self.prices[labels.clamp(max=len(self.prices) - 1), -1, 0, 0] > 0


def ap_contributions(
    detections: InstanceBatch, targets: InstanceBatch, table: PriceTable
) -> Tensor:
    """Return what each image's detections add to the AP. Each can match only the object that it overlaps most."""
    order = detections.scores.argsort(dim=1, descending=True, stable=True)
    boxes = take(detections.boxes, order)
    labels = take(detections.labels, order)
    scores = take(detections.scores, order)

    nearest = detections.nearest or nearest_objects(detections.boxes, detections.labels, targets)
    iou, objects = (take(column, order) for column in nearest)
    is_on_object = (iou[..., None] >= iou_thresholds(iou)).to(scores.dtype)
    ranks = torch.arange(order.shape[1], device=order.device).expand_as(order)
    is_true = is_on_object * (_sum_over_better(is_on_object, objects, ranks) == 0)

    gains, costs = table.at(labels, scores.logit(1e-7))
    costs = costs * ~in_crowd(boxes, labels, targets)[..., None]
    contributions = (is_true * gains - (1 - is_true) * costs).sum(2)
    return (contributions * (labels >= 0)).sum(1)


@dataclass(frozen=True)
class LowerContribution(BatchObjective):
    """An objective that lowers a differentiable form of what each image adds to the AP.

    Candidates are grouped as NMS would group them, and each group reports one member, by a softmax
    of their logits. That keeps a gradient in the choice, since promoting a badly placed neighbour
    is a strong move.
    """

    table: PriceTable
    nms_iou: float | None  # without NMS, a candidate's classes are a group
    temperature: float  # of the softmax
    width: float  # of the sigmoid that stands in for an IoU threshold
    iou_type: IouType = "bbox"

    def batch(self, candidates: CandidateBatch, targets: InstanceBatch) -> Tensor:
        rows, labels, is_real = self._best_pairs(candidates, targets)
        boxes = candidates.boxes_of(rows, labels)
        logits = candidates.logits_of(rows, labels)
        groups = self._groups(boxes.detach(), logits.detach(), rows, labels, is_real)

        # Each of these is a probability, for each pair and then for each threshold.
        is_reported = self._softmax_within(groups, logits, is_real)[..., None]
        real_labels = labels.masked_fill(~is_real, -1)
        iou, objects = nearest_by_type(self.iou_type, candidates, rows, real_labels, targets)
        margins = iou[..., None] - iou_thresholds(iou)
        is_on_object = is_reported * (margins / self.width).sigmoid() * (iou[..., None] > 0)
        object_is_free = (1 - _sum_over_better(is_on_object, objects, groups)).clamp(min=0)
        is_true = is_on_object * object_is_free
        is_false = is_reported - is_true

        gains, costs = self.table.at(labels, logits)
        costs = costs * ~in_crowd(boxes.detach(), labels, targets)[..., None]
        return (is_false * costs - is_true * gains).sum((1, 2))

    @torch.no_grad()
    def _best_pairs(
        self, candidates: CandidateBatch, targets: InstanceBatch
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows and labels to consider, best first, and a mask that drops padding and repeats."""
        class_count = candidates.logits.shape[2]
        has_objects = self.table.classes_with_objects(class_count)
        logits = candidates.logits.masked_fill(~has_objects, NEVER)
        best_rows, best_labels = top_pairs(logits, _BEST_PAIRS)
        # A pair is an index into the flattened logits.
        best_anywhere = best_rows * class_count + best_labels
        rows_on_objects, _ = likeliest(candidates, targets, MATCH - 0.05)
        on_objects = (
            rows_on_objects[..., :_PAIRS_PER_OBJECT] * class_count + targets.labels[..., None]
        )
        # A padding object repeats the best pair, and so is dropped with the other repeats.
        on_objects = on_objects.where(targets.valid[..., None], best_anywhere[:, :1, None])

        pairs = torch.cat([best_anywhere, on_objects.flatten(1)], 1).sort().values
        is_repeat = F.pad(pairs[:, 1:] == pairs[:, :-1], (1, 0))
        pair_logits = logits.flatten(1).gather(1, pairs).masked_fill(is_repeat, NEVER)
        ranked = pair_logits.sort(descending=True, stable=True)
        pairs = pairs.gather(1, ranked.indices)
        return pairs // class_count, pairs % class_count, ranked.values > NEVER / 2

    def _groups(
        self, boxes: Tensor, logits: Tensor, rows: Tensor, labels: Tensor, is_real: Tensor
    ) -> Tensor:
        """Return each pair's group, as the position of the group's best member."""
        count = labels.shape[1]
        positions = torch.arange(count, device=labels.device).expand_as(labels)
        if self.nms_iou is None:
            return _first_equal(rows)  # the pairs are in order, so a candidate's first is its best
        kept, is_kept = survivors(boxes, logits, is_real, self.nms_iou, count, labels)
        kept_count = max(int(is_kept.sum(1).amax()), 1)
        kept = kept[:, :kept_count]
        kept_labels = labels.gather(1, kept).masked_fill(~is_kept[:, :kept_count], -1)
        overlaps, first_overlapping = best_overlaps(
            boxes, labels, take(boxes, kept), kept_labels, above=self.nms_iou
        )
        survivor_positions = kept.gather(1, first_overlapping)
        # Only a better pair, which comes earlier, can have suppressed this one.
        is_suppressed = (overlaps > 0) & (survivor_positions < positions)
        return torch.where(is_suppressed, survivor_positions, positions)

    def _softmax_within(self, groups: Tensor, logits: Tensor, is_real: Tensor) -> Tensor:
        """Return the probability that each pair is the one that its group reports."""
        below_best = (logits - logits.detach().gather(1, groups)) * is_real
        weights = (below_best / self.temperature).exp() * is_real
        totals = torch.zeros_like(weights).scatter_add(1, groups, weights)
        return weights / totals.gather(1, groups).clamp(min=1e-6)


def _first_equal(values: Tensor) -> Tensor:
    """Return, for each of the (B, N) values, the first position in its row that has the same value."""
    in_order = values.sort(stable=True)
    return in_order.indices.gather(1, torch.searchsorted(in_order.values, values))


def _sum_over_better(values: Tensor, objects: Tensor, ranks: Tensor) -> Tensor:
    """For each of N detections, sum the (B, N, T) values of those on its object with a lower rank.

    A running sum over the detections, sorted by object and rank, needs no table of all pairs.
    """
    first_keys = objects * ranks.shape[1]
    keys, order = (first_keys + ranks).sort()
    running = take(values, order).cumsum(1, dtype=torch.float64)
    running = F.pad(running, (0, 0, 1, 0))
    before_detection = take(running, torch.searchsorted(keys, first_keys + ranks))
    before_object = take(running, torch.searchsorted(keys, first_keys))
    return (before_detection - before_object).to(values.dtype)
