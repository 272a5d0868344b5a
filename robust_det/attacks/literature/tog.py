"""TOG: Chow et al., "Adversarial Objectness Gradient Attacks in Real-time Object Detection
Systems", 2020.

It departs from the paper in taking each family's own training loss for YOLO's, and in stepping by a
quarter of eps at any eps (2/255 at the paper's 8/255). The authors' fabrication descends toward an
objectness of 1 everywhere. Most families have no objectness, so ours ascends the loss against no
objects, which favours the boxes that already score high. Mislabelling aims at each box's second
likeliest class.
"""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from torchvision.ops import box_iou

from robust_det.attacks.ascent import Schedule, ascend, last_iterate
from robust_det.attacks.base import Batch, Batched, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.attacks.literature import own_detections
from robust_det.core import defaults
from robust_det.core.instances import Instances
from robust_det.core.options import Count
from robust_det.detectors.detector import Detector

_STEP = 0.25


class TOG(Batched, PixelAttack):
    """TOG: PGD from a random start on the training loss, against the model's own detections."""

    steps: Count = defaults.STEPS
    mode: Literal["untargeted", "vanishing", "fabricating", "mislabelling"] = "untargeted"

    def with_objective(self, detector: Detector) -> Detector:
        return detector.with_objective("training")

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        targets = own_detections(detector, batch.images)
        if self.mode in ("vanishing", "fabricating"):
            targets = [target[:0] for target in targets]
        elif self.mode == "mislabelling":
            pairs = zip(batch.images, targets, strict=True)
            targets = [_relabelled(detector, *pair) for pair in pairs]
        descends = self.mode in ("vanishing", "mislabelling")
        schedule = Schedule.constant(self.steps, -_STEP if descends else _STEP, random_start=True)
        spaces = self.spaces(replace(batch, targets=targets))
        return [outcome for outcome, _ in ascend(detector, spaces, schedule, last_iterate)]


@torch.no_grad()
def _relabelled(detector: Detector, image: Tensor, found: Instances) -> Instances:
    (candidates,) = detector.candidates([image])
    labels = found.labels.clone()
    for index, (box, label) in enumerate(zip(found.boxes, found.labels, strict=True)):
        row = box_iou(box[None], candidates.boxes_of(slice(None), label)).nan_to_num(0).argmax()
        logits = candidates.logits[row].clone()
        logits[label] = logits[: detector.labels.start] = -torch.inf
        labels[index] = logits.argmax() if len(detector.labels) > 1 else label
    return replace(found, labels=labels)
