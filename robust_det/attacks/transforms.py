"""Each image's worst bounded rotation, shift and scale, or colour change."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image

from robust_det import ops
from robust_det.attacks.base import DetectorAttack
from robust_det.attacks.loop import Schedule, ascend
from robust_det.attacks.outcome import Outcome, moved_score
from robust_det.attacks.threat import LEVELS
from robust_det.core.instances import Instances
from robust_det.core.randomness import image_generator
from robust_det.detectors.pipeline import Pipeline
from robust_det.estimator import RobustDetector

_VISIBLE = 0.8  # an object with less of its box in the frame is ignored: neither a hit nor a miss
_FILL = 0.5


class TransformAttack(DetectorAttack):
    """Gradient ascent on a few bounded parameters, from the `restarts` worst of `corners` extreme settings.

    Runs beyond the corners start at random, so `corners=0, steps=0` is a random search of `restarts` draws.
    After `generate`, `parameters` holds each image's choice, and `targets` its boxes where they now are.
    """

    def __init__(
        self,
        estimator: RobustDetector,
        bounds: dict[str, float],
        corners: int,
        schedule: Schedule,
        objective: Any,
    ) -> None:
        super().__init__(estimator)
        if not isinstance(corners, int) or corners < 0:
            raise ValueError(f"corners must be a whole number, 0 or more; got {corners!r}")
        if not all(
            bound >= 0 and (bound < 1 or name == "degrees") for name, bound in bounds.items()
        ):
            raise ValueError(
                f"bounds must be 0 or more and, but for degrees, under 1; got {bounds}"
            )
        self.bounds, self.objective = bounds, objective
        self.corners, self.schedule = min(corners, 2 ** len(bounds)), schedule
        self.parameters: list[dict[str, float]] = []
        self.targets: list[dict[str, Any]] = []

    @abstractmethod
    def _transform(
        self, image: Tensor, target: Instances, values: Tensor
    ) -> tuple[Tensor, Instances]: ...

    def _attack(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[Outcome]:
        if any(mask is not None for mask in masks):
            raise ValueError("a transform acts on the whole image; drop the mask")
        spaces = [_Cube(image, target, self) for image, target in zip(images, targets, strict=True)]
        for space in spaces:
            space.starts += self._corners_worst_first(pipeline, space)
        outcomes = []
        for outcome, point in ascend(pipeline, spaces, self.schedule):
            pairs = zip(self.bounds.items(), point.tolist(), strict=True)
            outcome.parameters = {name: bound * value for (name, bound), value in pairs}
            outcome.trace, outcome.values = (
                [],
                [],
            )  # each step had other boxes, and each run its own curve
            outcome.queries += self.corners
            outcomes.append(outcome)
        return outcomes

    def _corners_worst_first(self, pipeline: Pipeline, cube: "_Cube") -> list[Tensor]:
        """The worst case tends to lie near a corner, and the gradient is too local to lead there."""
        if not self.corners:
            return []
        every = torch.cartesian_prod(*[cube.image.new_tensor([-1, 1])] * len(self.bounds))
        generator = image_generator(cube.image, pipeline.seed, "corners")
        corners = every[
            torch.randperm(len(every), generator=generator, device=every.device)[: self.corners]
        ]
        images, targets = map(list, zip(*map(cube.render, corners), strict=True))
        scores = []
        for step, target in zip(
            pipeline.step(images, targets, detections=True, gradient=False), targets, strict=True
        ):
            assert step.detections is not None
            scores.append(moved_score(step.detections, target, cube.target))
        return list(corners[torch.stack(scores).argsort(stable=True)])

    def _finish(self, outcomes: list[Outcome]) -> None:
        self.parameters = [outcome.parameters for outcome in outcomes]
        self.targets = [
            outcome.target.as_dict() for outcome in outcomes if outcome.target is not None
        ]


@dataclass
class _Cube:
    """Parameters as fractions of their bounds, each from -1 to 1."""

    image: Tensor
    target: Instances
    attack: TransformAttack
    starts: list[Tensor] = field(default_factory=list)  # used up before any random one

    def start(self, generator: torch.Generator | None) -> Tensor:
        if generator is not None and self.starts:
            return self.starts.pop(0)
        point = self.image.new_zeros(len(self.attack.bounds))
        return point if generator is None else point.uniform_(-1, 1, generator=generator)

    def advance(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        return (point + size * gradient.sign()).clamp(-1, 1)

    def render(self, point: Tensor) -> tuple[Tensor, Instances]:
        values = point * point.new_tensor(list(self.attack.bounds.values()))
        image, target = self.attack._transform(self.image, self.target, values)
        return (image.detach() * LEVELS).round().clamp(0, LEVELS) / LEVELS + (
            image - image.detach()
        ), target


class Spatial(TransformAttack):
    """Rotation within `degrees`, and shift and scale within those fractions of the image."""

    def __init__(
        self,
        estimator: RobustDetector,
        *,
        degrees: float = 10.0,
        shift: float = 0.05,
        scale: float = 0.1,
        corners: int = 8,
        steps: int = 3,
        restarts: int = 2,
        objective: Any = None,
    ) -> None:
        bounds = {"degrees": degrees, "shift_x": shift, "shift_y": shift, "scale": scale}
        # Small steps, because a detector's answer changes with every few pixels of movement.
        schedule = Schedule(
            steps, restarts, random_start=True, momentum=0.5, first_size=0.1, last_size=0.02
        )
        super().__init__(estimator, bounds, corners, schedule, objective)

    def _transform(
        self, image: Tensor, target: Instances, values: Tensor
    ) -> tuple[Tensor, Instances]:
        size = list(image.shape[1:])
        angle, shift, scale = values[0], values[1:3] * values.new_tensor(size[::-1]), 1 + values[3]
        with torch.no_grad():
            moved = target.with_boxes(
                lambda b: ops.affine_boxes(b, size, angle, shift, scale, 0.0, ellipse=True)
            )
        return ops.affine(image, angle, shift, scale, 0.0, fill=_FILL), in_frame(moved, size)


def in_frame(target: Instances, size: list[int]) -> Instances:
    """Clip the boxes, turn objects that are much cut off into ignored regions, and drop what has left."""
    clipped = target.with_boxes(lambda boxes: clip_boxes_to_image(boxes, tuple(size)))
    whole = box_area(clipped.boxes) >= _VISIBLE * box_area(target.boxes)
    ignored = torch.cat([clipped.crowd_boxes, clipped.boxes[~whole]])
    labels = torch.cat([target.crowd_labels, target.labels[~whole]])
    present = box_area(ignored) > 0
    return Instances(
        clipped.boxes[whole],
        target.labels[whole],
        crowd_boxes=ignored[present],
        crowd_labels=labels[present],
    )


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
        corners: int = 8,
        steps: int = 3,
        restarts: int = 2,
        objective: Any = None,
    ) -> None:
        bounds = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        schedule = Schedule(
            steps, restarts, random_start=True, momentum=0.5, first_size=0.8, last_size=0.2
        )
        super().__init__(
            estimator, bounds | {"hue": hue, "gamma": gamma}, corners, schedule, objective
        )

    def _transform(
        self, image: Tensor, target: Instances, values: Tensor
    ) -> tuple[Tensor, Instances]:
        brightness, contrast, saturation, hue, gamma = values
        image = ops.adjust_contrast(ops.adjust_brightness(image, 1 + brightness), 1 + contrast)
        image = ops.adjust_hue(ops.adjust_saturation(image, 1 + saturation), hue)
        return ops.adjust_gamma(image, 1 + gamma), target
