"""What an attack is given, what it returns, and the log of the gradients that it takes."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robust_det.attacks.threat import object_mask
from robust_det.core.instances import Instances
from robust_det.core.padded import InstanceBatch
from robust_det.detectors.steps import Step, StepBatch, StepWatcher

_SPENT = 1e-6  # an objective this near 0 has nothing left to gain


@dataclass
class Outcome:
    image: Tensor
    target: Instances | None = None  # where the objects now are, if the attack moves them
    trace: list[Instances] = field(default_factory=list)  # detections after 0, 1, ... steps
    values: list[float] = field(default_factory=list)  # the objective at each gradient
    gradients: int = 0
    nan_gradients: int = 0
    zero_gradients: int = 0
    queries: int = 0  # forward passes beyond those of the gradients
    parameters: dict[str, float] = field(default_factory=dict)
    patch_sides: list[int] = field(default_factory=list)  # for each object, in pixels

    def count(self, health: list[Tensor]) -> None:
        """Add the results of `gradient_health` at each step to the counts."""
        self.gradients += len(health)
        if health:
            values, nan, zero = torch.stack(health).T.tolist()
            self.values += values
            self.nan_gradients += int(sum(nan))
            self.zero_gradients += int(sum(zero))

    def add_effort(self, other: "Outcome") -> None:
        for name in ("gradients", "nan_gradients", "zero_gradients", "queries"):
            setattr(self, name, getattr(self, name) + getattr(other, name))


def gradient_health(step: Step | StepBatch, target: Instances | InstanceBatch) -> Tensor:
    """Return the objective, whether the gradient is NaN, and whether it is zero with room to gain."""
    has_objects = target.valid.any(1) if isinstance(target, InstanceBatch) else len(target) > 0
    steepest = step.gradient.amax((-3, -2, -1)).maximum(-step.gradient.amin((-3, -2, -1)))
    zero = (steepest == 0) & (step.value.abs() > _SPENT) & has_objects
    return torch.stack([step.value, ~steepest.isfinite(), zero], -1)


@dataclass(frozen=True)
class Batch:
    """The images that one call of `Attack.run` works on. Each list has one entry per image.

    Args:
        images: (3, H, W) tensors in [0, 1], on the device.
        targets: their ground truth, under the model's labels.
        masks: the pixels that may change, or None for all.
        lessons: what `Attack.review` returned for the earlier rounds; None in the first.
        round: counted from 0.
    """

    images: list[Tensor]
    targets: list[Instances]
    masks: list[Tensor | None]
    lessons: list
    round: int = 0

    @classmethod
    def of(cls, images: list[Tensor], targets: list[Instances], mask: object = None) -> "Batch":
        """Build a first-round batch. `mask` is None, "objects", or a list with one mask per image."""
        masks: list[Tensor | None] = mask if isinstance(mask, list) else [None] * len(images)
        if isinstance(mask, str):
            if mask != "objects":
                raise ValueError(f"unknown mask {mask!r}; use 'objects' or arrays")
            masks = list(map(object_mask, images, targets))
        return cls(images, targets, masks, [None] * len(images))

    def select(self, rows: Sequence[int]) -> "Batch":
        def chosen(column: list) -> list:
            return [column[row] for row in rows]

        images = chosen(self.images)
        targets = chosen(self.targets)
        masks = chosen(self.masks)
        return Batch(images, targets, masks, chosen(self.lessons), self.round)

    def copy(self) -> "Batch":
        """Return a copy that an attack may modify."""
        images = [image.clone() for image in self.images]
        targets = [copy.deepcopy(target) for target in self.targets]
        masks = [None if mask is None else mask.clone() for mask in self.masks]
        return replace(self, images=images, targets=targets, masks=masks)


@dataclass
class GradientLog(StepWatcher):
    """Counts the gradients that one call of `Attack.run` takes, and applies `masks` to them."""

    masks: Sequence[Tensor | None] = ()
    wants_detections: bool = False
    steps: list[list[tuple[Tensor, Instances | None]]] = field(default_factory=list)
    """For each call of `Detector.step`, each image's gradient health and detections."""
    backward_passes: list[Tensor] = field(default_factory=list)
    """The health of each gradient that the attack's own backward passes gave."""

    def on_step(self, images: list[Tensor], targets: list[Instances], steps: list[Step]) -> None:
        health = map(gradient_health, steps, targets)
        self.steps.append(list(zip(health, (step.detections for step in steps), strict=True)))
        for step, mask in zip(steps, self.masks, strict=False):
            if mask is not None and mask.shape[1:] == step.gradient.shape[1:]:
                step.gradient.mul_(mask)

    def on_backward(self, image: Tensor, gradient: Tensor) -> None:
        # The attack's own loss is unknown, so a zero gradient cannot be called a fault.
        value, zero = gradient.new_tensor([torch.nan, 0])
        self.backward_passes.append(torch.stack([value, ~gradient.isfinite().all(), zero]))

    def fill(self, outcome: Outcome, index: int | None) -> None:
        """Add the counts of the image at `index` to its outcome, or without an index all of them."""
        steps = [step for call in self.steps for step in (call if index is None else [call[index]])]
        fallback = self.backward_passes if index is None else []
        outcome.count([health for health, _ in steps] or fallback)
        if seen := [detections for _, detections in steps if detections is not None]:
            outcome.trace = [*seen, seen[-1]]  # the evaluator scores the last one itself
