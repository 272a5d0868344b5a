"""Remembers the best iterate of each image in a batch, and what it took to get there."""

from bisect import bisect_right
from collections.abc import Sequence

import torch
from torch import Tensor

from robust_det.attacks.ascent.judges import Judge
from robust_det.attacks.ascent.spaces import SpaceBatch, per_image
from robust_det.attacks.batch import Outcome, gradient_health
from robust_det.core.instances import Instances
from robust_det.core.padded import InstanceBatch, stack, unstack
from robust_det.detectors.steps import StepBatch
from robust_det.objectives.terms import MATCH, overlap


class History:
    """The iterates of one batch. Nothing leaves the device before `outcomes` is called."""

    def __init__(self, spaces: SpaceBatch, points: Tensor) -> None:
        self._spaces = spaces
        self.best_points = points.clone()
        self._best_scores = points.new_full((len(points),), torch.inf)
        self._has_stopped = torch.zeros_like(self._best_scores, dtype=torch.bool)
        self._iterate_counts = torch.zeros_like(self._best_scores, dtype=torch.int64)
        # These have one entry for each judged iterate.
        self._detections: list[InstanceBatch] = []
        self._was_best: list[Tensor] = []
        self._gradient_health: list[Tensor] = []
        self._judged_by_gradient: list[int] = []  # the number of judged iterates at each gradient

    def judge(self, judge: Judge, points: Tensor, step: StepBatch, targets: InstanceBatch) -> None:
        """Score an iterate, and keep it for each image on which it is the best so far."""
        assert step.detections is not None
        by_draw = [judge(draw, targets, self._spaces.targets) for draw in step.each_draw()]
        scores = torch.stack(by_draw).mean(0)
        is_best = (scores <= self._best_scores) & ~self._has_stopped
        self.best_points = torch.where(
            per_image(is_best, points), points.detach(), self.best_points
        )
        self._best_scores = torch.where(is_best, scores, self._best_scores)
        self._iterate_counts += ~self._has_stopped
        self._detections.append(step.detections)
        self._was_best.append(is_best)

    def count_gradient(self, step: StepBatch, targets: InstanceBatch) -> None:
        self._gradient_health.append(gradient_health(step, targets))
        self._judged_by_gradient.append(len(self._detections))

    def stop_finished_images(self, step: StepBatch) -> bool:
        """Stop the images whose objects are all lost, and return whether every image has stopped.

        A stopped image stays in its batch, but keeps its result.
        """
        targets = self._spaces.targets
        # An image without objects can still gain false positives.
        is_finished = targets.valid.any(1) & self._was_best[-1]
        for draw in step.each_draw():
            detections = draw.detections
            assert detections is not None
            iou = overlap(detections.boxes[:, :, None], targets.boxes[:, None])
            has_same_label = detections.labels[:, :, None] == targets.labels[:, None]
            is_finished &= ~((iou >= MATCH) & has_same_label).any((1, 2))
        self._has_stopped |= is_finished
        return bool(self._has_stopped.all())

    def outcomes(self) -> list[tuple[Outcome, Tensor]]:
        """Return each image's best iterate, with its point."""
        iterate_counts = self._iterate_counts.tolist()
        traces = self._traces(iterate_counts)
        health = torch.stack(self._gradient_health, 1) if self._gradient_health else None
        results = []
        for row, point in enumerate(unstack(self.best_points, self._spaces.shapes)):
            space = self._spaces.spaces[row]
            image, target = space.render(point)
            moved_target = None if target is space.target else target
            outcome = Outcome(image, moved_target, traces[row])
            # An image that has stopped is not charged for the batch's later gradients.
            gradient_count = bisect_right(self._judged_by_gradient, iterate_counts[row])
            if health is not None:
                outcome.count(list(health[row, :gradient_count].unbind()))
            outcome.queries = max(iterate_counts[row] - outcome.gradients, 0)
            results.append((outcome, point))
        return results

    def _traces(self, iterate_counts: list[int]) -> list[list[Instances]]:
        """Return, for each image, the detections of the best iterate so far after each step."""
        traces: list[list[Instances]] = [[] for _ in iterate_counts]
        if not self._detections:
            return traces
        detections = _unpadded(self._detections)
        was_best = torch.stack(self._was_best, 1).tolist()
        for row, trace in enumerate(traces):
            for index in range(iterate_counts[row]):
                is_new = was_best[row][index] or not trace
                trace.append(detections[index * len(traces) + row] if is_new else trace[-1])
        return traces


def _unpadded(batches: Sequence[InstanceBatch]) -> list[Instances]:
    """Return the detections of all images, batch after batch, with a single wait for the device."""
    if batches[0].given:
        return [detections for batch in batches for detections in batch.each()]
    boxes = stack([batch.boxes for batch in batches]).flatten(0, 1)
    labels = stack([batch.labels for batch in batches], fill=-1).flatten(0, 1)
    scores = stack([batch.scores for batch in batches]).flatten(0, 1)
    return InstanceBatch(boxes, labels, scores).each()
