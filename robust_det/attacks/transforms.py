"""Each image's worst bounded rotation, shift and scale, or colour change."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image

from robust_det import ops
from robust_det.attacks.base import DetectorAttack
from robust_det.attacks.loop import Schedule, ascend
from robust_det.attacks.outcome import Outcome
from robust_det.attacks.threat import LEVELS
from robust_det.estimator import RobustDetector
from robust_det.pipeline import Pipeline
from robust_det.targets import Target

_VISIBLE = 0.8  # an object with less of its box in the frame is ignored: neither a hit nor a miss
_FILL = 0.5


class TransformAttack(DetectorAttack):
    """Gradient ascent on a few bounded parameters, from `restarts` random starts.

    With `steps=0` this is a random search of `restarts` draws. After `generate`, `parameters` holds each
    image's choice, and `targets` its boxes where they now are.
    """

    def __init__(
        self, estimator: RobustDetector, bounds: dict[str, float], steps: int, restarts: int, objective: Any
    ) -> None:
        super().__init__(estimator)
        if not all(bound >= 0 and (bound < 1 or name == "degrees") for name, bound in bounds.items()):
            raise ValueError(f"bounds must be 0 or more and, but for degrees, under 1; got {bounds}")
        self.bounds, self.objective = bounds, objective
        self.schedule = Schedule(steps, restarts, random_start=True, momentum=0.5, first_size=0.8, last_size=0.2)
        self.parameters: list[dict[str, float]] = []
        self.targets: list[dict[str, Any]] = []

    @abstractmethod
    def _transform(self, image: Tensor, target: Target, values: Tensor) -> tuple[Tensor, Target]: ...

    def _attack(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Target], masks: list[Any]
    ) -> list[Outcome]:
        if any(mask is not None for mask in masks):
            raise ValueError("a transform acts on the whole image; drop the mask")
        spaces = [_Cube(image, target, self) for image, target in zip(images, targets, strict=True)]
        outcomes = []
        for outcome, point in ascend(pipeline, spaces, self.schedule):
            pairs = zip(self.bounds.items(), point.tolist(), strict=True)
            outcome.parameters = {name: bound * value for (name, bound), value in pairs}
            outcome.trace, outcome.values = [], []  # each step had other boxes, and each run its own curve
            outcomes.append(outcome)
        return outcomes

    def _finish(self, outcomes: list[Outcome]) -> None:
        self.parameters = [outcome.parameters for outcome in outcomes]
        self.targets = [outcome.target.numpy() for outcome in outcomes if outcome.target is not None]


@dataclass(frozen=True)
class _Cube:
    """Parameters as fractions of their bounds, each from -1 to 1."""

    image: Tensor
    target: Target
    attack: TransformAttack

    def start(self, generator: torch.Generator | None) -> Tensor:
        point = self.image.new_zeros(len(self.attack.bounds))
        return point if generator is None else point.uniform_(-1, 1, generator=generator)

    def advance(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        return (point + size * gradient.sign()).clamp(-1, 1)

    def render(self, point: Tensor) -> tuple[Tensor, Target]:
        values = point * point.new_tensor(list(self.attack.bounds.values()))
        image, target = self.attack._transform(self.image, self.target, values)
        return (image.detach() * LEVELS).round().clamp(0, LEVELS) / LEVELS + (image - image.detach()), target


class Spatial(TransformAttack):
    """Rotation within `degrees`, and shift and scale within those fractions of the image."""

    def __init__(
        self,
        estimator: RobustDetector,
        *,
        degrees: float = 10.0,
        shift: float = 0.05,
        scale: float = 0.1,
        steps: int = 3,
        restarts: int = 3,
        objective: Any = None,
    ) -> None:
        bounds = {"degrees": degrees, "shift_x": shift, "shift_y": shift, "scale": scale}
        super().__init__(estimator, bounds, steps, restarts, objective)

    def _transform(self, image: Tensor, target: Target, values: Tensor) -> tuple[Tensor, Target]:
        size = list(image.shape[1:])
        angle, shift, scale = values[0], values[1:3] * values.new_tensor(size[::-1]), 1 + values[3]
        with torch.no_grad():
            moved = target.with_boxes(lambda b: ops.affine_boxes(b, size, angle, shift, scale, 0.0, ellipse=True))
        return ops.affine(image, angle, shift, scale, 0.0, fill=_FILL), in_frame(moved, size)


def in_frame(target: Target, size: list[int]) -> Target:
    """Clip the boxes, turn objects that are much cut off into ignored regions, and drop what has left."""
    clipped = target.with_boxes(lambda boxes: clip_boxes_to_image(boxes, tuple(size)))
    whole = box_area(clipped.boxes) >= _VISIBLE * box_area(target.boxes)
    ignored = torch.cat([clipped.crowd_boxes, clipped.boxes[~whole]])
    labels = torch.cat([target.crowd_labels, target.labels[~whole]])
    present = box_area(ignored) > 0
    return Target(clipped.boxes[whole], target.labels[whole], ignored[present], labels[present])


class Color(TransformAttack):
    """Factors of brightness, contrast, saturation and gamma within 1 ± their bounds, and a turn of the hue."""

    def __init__(
        self,
        estimator: RobustDetector,
        *,
        brightness: float = 0.3,
        contrast: float = 0.3,
        saturation: float = 0.5,
        hue: float = 0.1,
        gamma: float = 0.3,
        steps: int = 3,
        restarts: int = 3,
        objective: Any = None,
    ) -> None:
        bounds = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        super().__init__(estimator, bounds | {"hue": hue, "gamma": gamma}, steps, restarts, objective)

    def _transform(self, image: Tensor, target: Target, values: Tensor) -> tuple[Tensor, Target]:
        brightness, contrast, saturation, hue, gamma = values
        image = ops.adjust_contrast(ops.adjust_brightness(image, 1 + brightness), 1 + contrast)
        image = ops.adjust_hue(ops.adjust_saturation(image, 1 + saturation), hue)
        return ops.adjust_gamma(image, 1 + gamma), target
