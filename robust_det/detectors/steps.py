"""What a forward and backward pass gives, for one image and for a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.padded import InstanceBatch, Shape, stack, unstack


class Step(NamedTuple):
    """The result of one forward and backward pass for one image."""

    value: Tensor
    gradient: Tensor
    detections: Instances | None


class StepBatch(NamedTuple):
    """`Step` with a leading dimension. The gradient is 0 in an image's padding."""

    value: Tensor
    gradient: Tensor
    detections: InstanceBatch | None
    other_draws: Sequence[InstanceBatch | None] = ()  # the detections of a random model

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "StepBatch":
        values, gradients, per_image = zip(*steps, strict=True)
        detections = None if per_image[0] is None else InstanceBatch.of(per_image)
        return cls(torch.stack(values), stack(gradients), detections)

    @classmethod
    def mean(cls, draws: Sequence["StepBatch"]) -> "StepBatch":
        if len(draws) == 1:
            return draws[0]
        values, gradients, detections, _ = zip(*draws, strict=True)
        return cls(
            torch.stack(values).mean(0),
            torch.stack(gradients).mean(0),
            detections[0],
            detections[1:],
        )

    def each_draw(self) -> list["StepBatch"]:
        """Return one copy of this result for each sample of a random model, with that sample's detections."""
        return [self, *(self._replace(detections=detections) for detections in self.other_draws)]

    def each(self, shapes: Sequence[Shape]) -> list[Step]:
        detections = [None] * len(shapes) if self.detections is None else self.detections.each()
        return list(map(Step, self.value.unbind(), unstack(self.gradient, shapes), detections))


class StepWatcher:
    """An observer of an attack's calls to a detector. Subclass it, and add it to `Detector.watchers`."""

    wants_detections = False  # with every step

    def on_detect(self, images: list[Tensor]) -> None:
        """Called before the detector detects in these images."""

    def on_step(self, images: list[Tensor], targets: list[Instances], steps: list[Step]) -> None:
        """Called after the detector has taken the objective's gradient at these images."""

    def on_backward(self, image: Tensor, gradient: Tensor) -> None:
        """Called when the attack's own backward pass reaches an image."""
