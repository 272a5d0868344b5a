"""AFOG: Yahn et al., "Adversarial Attention Perturbations for Large Object Detection
Transformers", 2025.

It departs from the authors' code in taking each family's own training loss, and in spending the
whole eps: theirs scales eps by the normalised image's maximum, so that its 8/255 is about 4.8/255.
"""

from dataclasses import replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from robust_det.attacks.ascent import Schedule, ascend, last_iterate
from robust_det.attacks.base import Batch, Batched, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.attacks.literature import own_detections
from robust_det.attacks.threat import PixelSpace
from robust_det.core import defaults
from robust_det.core.options import Count
from robust_det.detectors.detector import Detector

_STEP = 0.25
_ATTENTION_STEP = 0.01


class AFOG(Batched, PixelAttack):
    """AFOG: PGD with a learnt attention map, against the model's own detections."""

    steps: Count = defaults.STEPS
    mode: Literal["untargeted", "vanishing"] = "untargeted"
    revision: ClassVar[int] = 2

    def with_objective(self, detector: Detector) -> Detector:
        return detector.with_objective("training")

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        targets = own_detections(detector, batch.images)
        size = _STEP
        if self.mode == "vanishing":
            targets = [target[:0] for target in targets]
            size = -_STEP
        spaces = self.spaces(replace(batch, targets=targets), _Attended)
        schedule = Schedule.constant(self.steps, size, random_start=True)
        return [outcome for outcome, _ in ascend(detector, spaces, schedule, last_iterate)]


class _Attended(PixelSpace):
    """A pixel space that keeps the attention map from one step to the next."""

    def start(self, generator: torch.Generator | None) -> Tensor:
        self.attention = torch.ones_like(self.image)
        return super().start(generator)

    def advance(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        gradient = self.masked(gradient if size > 0 else -gradient)
        pull = gradient * point
        step = abs(size) * self.ball.direction(gradient * self.attention)
        point = self.ball.project(point + step, self.image)
        standardised = (pull - pull.mean()) / pull.std().clamp(min=1e-30)
        self.attention = self.attention + _ATTENTION_STEP * standardised
        return self.ball.project(self.attention * point, self.image)
