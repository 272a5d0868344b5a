"""Withholds everything but a model's detections."""

import torch

from robust_det.core.padded import ImageBatch, InstanceBatch
from robust_det.detectors.stack.base import Request, WrappingAdapter
from robust_det.detectors.steps import StepBatch


class BlackBox(WrappingAdapter):
    """Answers a step with the detections, and with zeros for the objective and its gradient."""

    @torch.no_grad()
    def step(self, images: ImageBatch, targets: InstanceBatch, request: Request) -> StepBatch:
        gradient = torch.zeros_like(images.pixels)
        values = gradient[:, 0, 0, 0]
        return StepBatch(values, gradient, InstanceBatch.of(self.detect(images.each())))
