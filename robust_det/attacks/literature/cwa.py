"""CWA: Chen et al., "Class-Aware Robust Adversarial Training for Object Detection", 2021.

It departs from the paper in taking cross-entropy and L1 on the candidates for SSD's own losses, so
that it serves every family, and in leaving each task's loss unclipped.
"""

from dataclasses import replace

from torch import Tensor

from robust_det.attacks.ascent import Schedule, ascend, last_iterate
from robust_det.attacks.base import Batch, Batched, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.core import defaults
from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.options import Count
from robust_det.detectors.detector import Detector
from robust_det.objectives.losses import object_losses


class CWA(Batched, PixelAttack):
    """CWA: PGD on the class and box losses, averaged within each class and then over classes."""

    steps: Count = defaults.STEPS

    def with_objective(self, detector: Detector) -> Detector:
        return replace(detector, objective=class_wise_loss)

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        schedule = Schedule.constant(self.steps, 2.5 / self.steps)
        return [each for each, _ in ascend(detector, self.spaces(batch), schedule, last_iterate)]


def class_wise_loss(candidates: Candidates, target: Instances) -> Tensor:
    classification, regression = object_losses(candidates, target)
    weights = 1 / (target.labels[:, None] == target.labels).sum(1)
    return ((classification + regression) * weights).sum() / weights.sum().clamp(min=1)
