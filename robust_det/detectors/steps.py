"""What a forward and backward pass gives, for one image and for a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.padded import ImageBatch, InstanceBatch, Shape, stack, unstack


class Step(NamedTuple):
    """What one forward and backward pass tells about an image."""

    value: Tensor
    gradient: Tensor
    detections: Instances | None


class StepBatch(NamedTuple):
    """`Step` with a leading dimension. The gradient is 0 in an image's padding."""

    value: Tensor
    gradient: Tensor
    detections: InstanceBatch | None

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "StepBatch":
        values, gradients, found = zip(*steps, strict=True)
        detections = None if found[0] is None else InstanceBatch.of(found)
        return cls(torch.stack(values), stack(gradients), detections)

    @classmethod
    def without_gradient(cls, images: ImageBatch, found: Sequence[Instances]) -> "StepBatch":
        """Of a model that only detects, and so has no objective."""
        zeros = torch.zeros_like(images.pixels)
        return cls(zeros[:, 0, 0, 0], zeros, InstanceBatch.of(found))

    @classmethod
    def mean(cls, draws: Sequence["StepBatch"]) -> "StepBatch":
        if len(draws) == 1:
            return draws[0]
        values, gradients, found = zip(*draws, strict=True)
        return cls(torch.stack(values).mean(0), torch.stack(gradients).mean(0), found[0])

    def each(self, shapes: Sequence[Shape]) -> list[Step]:
        found = [None] * len(shapes) if self.detections is None else self.detections.each()
        return list(map(Step, self.value.unbind(), unstack(self.gradient, shapes), found))
