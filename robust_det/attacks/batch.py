"""What an attack is handed, and the log of the gradients that it takes with it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robust_det.attacks.outcome import Outcome
from robust_det.attacks.threat import object_mask
from robust_det.core.instances import Instances
from robust_det.detectors.detector import Transform


@dataclass(frozen=True)
class Batch:
    """The images that one call of `Attack.run` works on. Each list has an entry for each.

    Args:
        images: (3, H, W) tensors in [0, 1], on the device.
        targets: their objects, under the model's labels.
        masks: the pixels that may change, or None for all.
        lessons: what `Attack.review` made of the earlier rounds; None in the first.
        round: counted from 0.

    Examples:
        >>> gradients = detector.gradients(batch.images, batch.targets)
    """

    images: list[Tensor]
    targets: list[Instances]
    masks: list[Tensor | None]
    lessons: list
    round: int = 0

    @classmethod
    def of(cls, images: list[Tensor], targets: list[Instances], mask: object = None) -> "Batch":
        """`mask` is None, "objects", or a list."""
        masks: list[Tensor | None] = mask if isinstance(mask, list) else [None] * len(images)
        if isinstance(mask, str):
            if mask != "objects":
                raise ValueError(f"unknown mask {mask!r}; use 'objects' or arrays")
            masks = list(map(object_mask, images, targets))
        return cls(images, targets, masks, [None] * len(images))

    def select(self, rows: Sequence[int]) -> "Batch":
        def chosen(column: list) -> list:
            return [column[row] for row in rows]

        images, targets, masks = chosen(self.images), chosen(self.targets), chosen(self.masks)
        return Batch(images, targets, masks, chosen(self.lessons), self.round)

    def copy(self) -> "Batch":
        """For an attack to change as it likes."""
        images = [image.clone() for image in self.images]
        targets = [copy.deepcopy(target) for target in self.targets]
        masks = [None if mask is None else mask.clone() for mask in self.masks]
        return replace(self, images=images, targets=targets, masks=masks)


@dataclass
class GradientLog:
    """The gradients that one call of `Attack.run` takes."""

    steps: list[list[tuple[Tensor, Instances | None]]] = field(default_factory=list)
    """For each call of `Detector.step`, each image's gradient health and detections."""
    backward_passes: list[Tensor] = field(default_factory=list)
    """The health of every gradient that reaches the model's input, whoever asks for it."""

    def tap(self, preprocessing: Transform | None, image: Tensor) -> Tensor:
        if image.requires_grad:
            image = image.view_as(image)
            image.register_hook(self._note)
        return image if preprocessing is None else preprocessing(image)

    def fill(self, outcome: Outcome, index: int | None) -> None:
        """With what concerns the image at `index`, or without one with everything."""
        mine = [each for call in self.steps for each in (call if index is None else [call[index]])]
        outcome.count([health for health, _ in mine] or self.backward_passes)
        if seen := [found for _, found in mine if found is not None]:
            outcome.trace = [*seen, seen[-1]]  # the evaluator scores the last one itself

    def _note(self, gradient: Tensor) -> None:
        # The attack's own loss is unknown, and so whether a zero gradient is a fault.
        value, zero = gradient.new_tensor([torch.nan, 0])
        self.backward_passes.append(torch.stack([value, ~gradient.isfinite().all(), zero]))
