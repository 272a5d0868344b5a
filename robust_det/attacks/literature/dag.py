"""DAG: Xie et al., "Adversarial Examples for Semantic Segmentation and Object Detection", 2017.

It departs from the paper in projecting onto eps, where the paper has no budget, and in taking the
model's usual candidates for its denser proposals. The paper takes up to 150 steps of 0.5/255; with
few steps, ours grow to 2.5 eps / steps. Where a model has one class, the wrong one is "no object".
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from robust_det.attacks.ascent import Schedule, ascend, last_iterate
from robust_det.attacks.base import Batch, Batched, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.attacks.threat import PixelSpace
from robust_det.core import defaults
from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.options import Count
from robust_det.core.randomness import derive_seed
from robust_det.core.specs import LEVELS
from robust_det.detectors.detector import Detector

_STEP = 0.5 / LEVELS
_LEAST_IOU = _LEAST_SCORE = 0.1


class DAG(Batched, PixelAttack):
    """DAG: raises a random wrong class over the true one, on every candidate that is still right."""

    steps: Count = defaults.STEPS

    def with_objective(self, detector: Detector) -> Detector:
        names = detector.classes
        used = [label for label in detector.labels if names is None or names[label]]
        generator = torch.Generator().manual_seed(derive_seed(detector.seed, "dag"))
        order = torch.randperm(len(used), generator=generator, device="cpu").tolist()
        wrong = [-1] * detector.labels.stop
        for this, following in zip(order, order[1:] + order[:1], strict=True):
            wrong[used[this]] = used[following] if len(used) > 1 else -1
        return replace(detector, objective=WrongClass(tuple(wrong)))

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        schedule = Schedule.constant(self.steps, max(_STEP / self.ball.radius, 2.5 / self.steps))
        spaces = self.spaces(batch, _ScaledByPeak)
        return [outcome for outcome, _ in ascend(detector, spaces, schedule, last_iterate)]


@dataclass(frozen=True)
class WrongClass:
    wrong: tuple[int, ...]  # for each label; -1 is "no object"

    def __call__(self, candidates: Candidates, target: Instances) -> Tensor:
        logits = candidates.logits
        if not len(target):
            return logits[:1].sum() * 0
        with torch.no_grad():
            labels = logits.argmax(1)
            rows = torch.arange(len(labels), device=labels.device)
            confident = logits[rows, labels].sigmoid() > _LEAST_SCORE
            rows = rows[confident]
            labels = labels[confident]
            iou = box_iou(candidates.boxes_of(rows, labels), target.boxes)
            right = ((iou > _LEAST_IOU) & (labels[:, None] == target.labels)).any(1)
            rows = rows[right]
            labels = labels[right]
        chosen = F.pad(logits[rows], (0, 1))  # "no object" has the logit 0
        wrong = labels.new_tensor(self.wrong)[labels]
        each = torch.arange(len(rows), device=rows.device)
        return (chosen[each, wrong] - chosen[each, labels]).sum()


class _ScaledByPeak(PixelSpace):
    def advance(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        gradient = self.masked(gradient)
        step = gradient / self.ball.size(gradient).clamp(min=1e-30) * self.ball.radius
        return self.ball.project(point + size * step, self.image)
