"""Turns an image's detections, and what an attack took, into the record that is stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from torch import Tensor

from robust_det.attacks.batch import Outcome
from robust_det.attacks.threat import Budget
from robust_det.core.instances import Instances, to_xywh
from robust_det.core.shapes import IouType, Shape
from robust_det.evaluation.worker.prepared import (
    Prepared,
    as_stored,
    rescaled,
)
from robust_det.metrics.distortion import psnr, ssim
from robust_det.metrics.matching import match
from robust_det.objectives.image_score import image_score
from robust_det.runs.schema import AttackersView, Record, Scored
from robust_det.runs.truth import Objects


@dataclass(frozen=True)
class Recorder:
    """Matches detections as the run scores them. Without labels, a record also holds its ground truth."""

    is_labelled: bool
    iou_types: Sequence[IouType]
    max_detections: int

    def record(
        self, key: str, prepared: Prepared, detections: Instances, moved: Instances | None = None
    ) -> Record:
        """Match the detections to the image's objects, or to `moved` if the attack has moved those."""
        stored = as_stored(detections, prepared.image, prepared.stored_size)
        truth = prepared.scored.truth
        if not (np.isfinite(stored.boxes).all() and np.isfinite(stored.scores).all()):
            raise ValueError("the model's detections hold NaN or infinity")
        objects = None if self.is_labelled else Objects.of(truth)
        if moved is not None:
            in_stored_pixels = rescaled(moved, prepared.image.shape[1:], prepared.stored_size)
            objects = Objects.of(in_stored_pixels.numpy())
            truth = objects.instances()
        target = prepared.scored.target if moved is None else moved
        return Record(
            *self._matched(stored, truth),
            attack=key,
            image=prepared.index,
            boxes=to_xywh(stored.boxes).round(3).tolist(),
            score=float(image_score(detections, target)),
            shapes=[Shape(shape.segmentation, shape.keypoints) for shape in stored.every_shape()],
            shape_matches={kind: self._matched(stored, truth, kind)[2] for kind in self.iou_types},
            truth=objects,
            moved=moved is not None,
        )

    def add_views(
        self,
        draws: list[Record],
        attackers_draws: Sequence[Instances],
        prepared: Prepared,
        iou_types: Sequence[IouType],
    ) -> None:
        """Add what the attacker saw to each draw's record: nothing, one draw for all, or one for each."""
        for draw, detections in zip(draws, cycle(attackers_draws), strict=False):
            draw.view = self._view(detections, prepared)
            draw.shape_views = {kind: self._view(detections, prepared, kind) for kind in iou_types}

    def _view(
        self, detections: Instances, prepared: Prepared, iou_type: IouType = "bbox"
    ) -> AttackersView:
        stored = as_stored(detections, prepared.image, prepared.stored_size)
        known = prepared.attacked
        score = float(image_score(detections, known.target))
        objects = known.truth.labels[known.truth.counts_for(iou_type)]
        return AttackersView(*self._matched(stored, known.truth, iou_type), objects.tolist(), score)

    def steps(self, trace: list[Instances], prepared: Prepared) -> list[Scored | None]:
        """Score the detections before each step; None repeats the entry before it.

        The detections after the last step are the record's own.
        """
        steps: list[Scored | None] = []
        for detections, before in zip(trace[:-1], [None, *trace], strict=False):
            if detections is before:
                steps.append(None)
                continue
            stored = as_stored(detections, prepared.image, prepared.stored_size)
            finite = stored[np.isfinite(stored.scores)]
            steps.append(Scored(*self._matched(finite, prepared.scored.truth)))
        return steps

    def _matched(
        self, detections: Instances, truth: Instances, iou_type: IouType = "bbox"
    ) -> tuple[list[int], list[float], list[int]]:
        """Return the fields of `Scored`: the labels, the scores and how COCO matches them."""
        bits = match(detections, truth, self.max_detections, iou_type)
        return detections.labels.tolist(), detections.scores.tolist(), bits.tolist()


def add_effort(
    record: Record, outcome: Outcome, attacked: Tensor, clean: Tensor, budget: Budget | None
) -> None:
    """Add what the attack took to its record, with the size of the change as it is measured here."""
    change = attacked.double() - clean.double()
    record.linf = float(change.abs().amax())
    record.l2 = float(change.norm())
    record.psnr = psnr(record.l2, change.numel())
    record.ssim = ssim(clean, attacked) if record.l2 else 1.0
    record.over_budget = bool(outcome.image.amin() < -1e-4 or outcome.image.amax() > 1 + 1e-4)
    if budget is not None:
        limit = max(budget.eps, budget.radius) * (1 + 1e-3) + 1e-6
        record.over_budget |= bool(budget.size(outcome.image - clean) > limit)
    record.values = [value if math.isfinite(value) else None for value in outcome.values]
    for name in ("gradients", "nan_gradients", "zero_gradients", "queries", "parameters"):
        setattr(record, name, getattr(outcome, name))
