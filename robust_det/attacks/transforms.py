"""Attacks that find each image's worst bounded rotation, shift and scale, or colour change."""

from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image

from robust_det import ops
from robust_det.attacks.ascent import Schedule, ascend, by_detections
from robust_det.attacks.base import PASSES_PER_GRADIENT, Attack, Batch, Batched
from robust_det.attacks.batch import Outcome
from robust_det.core.instances import Instances
from robust_det.core.options import Natural, NonNegative, SmallCount
from robust_det.core.padded import InstanceBatch
from robust_det.core.randomness import image_generator
from robust_det.core.specs import LEVELS
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector
from robust_det.detectors.steps import StepBatch

Bound = Annotated[float, Meta(ge=0, lt=1)]
_VISIBLE = 0.8  # an object with less of its box in the frame is ignored: neither a hit nor a miss
_FILL = 0.5


class TransformAttack(Batched, Attack):
    """Gradient ascent on a few bounded parameters, from the worst of some extreme settings.

    Runs beyond the corners start at random, so `corners=0, steps=0` is a random search.
    """

    corners: Natural = 8
    steps: Natural = 3
    restarts: SmallCount = 2
    objective: object = None

    inherits: ClassVar[tuple[str, ...]] = ("objective",)
    schedule: ClassVar[Schedule]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parameters: list[dict[str, float]] = []
        self.targets: list[dict[str, np.ndarray]] = []

    @property
    def bounds(self) -> dict[str, float]:
        raise NotImplementedError

    def transform(
        self, image: Tensor, target: Instances, values: Tensor
    ) -> tuple[Tensor, Instances]:
        raise NotImplementedError

    def passes(self, round_index: int) -> float:
        corners = min(self.corners, 2 ** len(self.bounds))
        return corners + self.restarts * (1 + PASSES_PER_GRADIENT * self.steps)

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        if any(mask is not None for mask in batch.masks):
            raise ValueError("a transform acts on the whole image; drop the mask")
        cubes = [_Cube(*pair, self) for pair in zip(batch.images, batch.targets, strict=True)]
        for cube in cubes:
            cube.starts += self._corners_worst_first(detector, cube)
        schedule = replace(self.schedule, steps=self.steps, restarts=self.restarts)
        outcomes = []
        for outcome, point in ascend(detector, cubes, schedule):
            pairs = zip(self.bounds.items(), point.tolist(), strict=True)
            outcome.parameters = {name: bound * value for (name, bound), value in pairs}
            outcome.trace, outcome.values = [], []  # the boxes differ between steps
            outcome.queries += min(self.corners, 2 ** len(self.bounds))
            outcomes.append(outcome)
        return outcomes

    def run_alone(self, detector: Detector, batch: Batch) -> list[Outcome]:
        outcomes = super().run_alone(detector, batch)
        self.parameters = [outcome.parameters for outcome in outcomes]
        self.targets = [
            (target if outcome.target is None else outcome.target).as_dict()
            for outcome, target in zip(outcomes, batch.targets, strict=True)
        ]
        return outcomes

    def _corners_worst_first(self, detector: Detector, cube: "_Cube") -> list[Tensor]:
        """Return a sample of the corners of the parameter space, most harmful first.

        The worst case tends to lie near a corner, and the gradient is too local to lead there.
        """
        if not self.corners:
            return []
        every = torch.cartesian_prod(*[cube.image.new_tensor([-1, 1])] * len(self.bounds))
        generator = image_generator(cube.image, detector.seed, "corners")
        order = torch.randperm(len(every), generator=generator, device=every.device)
        corners = every[order[: self.corners]]
        images, targets = map(list, zip(*map(cube.render, corners), strict=True))
        steps = StepBatch.of(detector.step(images, targets, detections=True, gradient=False))
        scores = by_detections(steps, InstanceBatch.of(targets), InstanceBatch.of([cube.target]))
        return list(corners[scores.argsort(stable=True)])


@dataclass
class _Cube:
    """A transform's parameters as fractions of their bounds, each from -1 to 1."""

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
        image, target = self.attack.transform(self.image, self.target, values)
        rounded = (image.detach() * LEVELS).round().clamp(0, LEVELS) / LEVELS
        return rounded + (image - image.detach()), target


class Spatial(TransformAttack):
    """The worst rotation, shift and scale.

    After `generate`, `parameters` holds each image's choice, and `targets` its moved boxes.

    Args:
        estimator: the detector that `generate` attacks.
        degrees: the largest rotation.
        shift, scale: the largest, as fractions of the image.
        corners: extreme settings that are tried first.
        steps, restarts: gradients per run, and the number of runs.
        objective: by default the estimator's, or else "ap".

    Examples:
        >>> attack = Spatial(detector, degrees=5)
        >>> attacked, moved = attack.generate(x, y), attack.targets
    """

    degrees: NonNegative = 10.0
    shift: Bound = 0.05
    scale: Bound = 0.1

    traits: ClassVar[Traits] = Traits(
        moves_boxes=True, power="rotate, shift and scale each image within bounds"
    )
    # Small steps, because detections change with every few pixels of movement.
    schedule: ClassVar[Schedule] = Schedule(0, 1, True, 0.5, first_size=0.1, last_size=0.02)

    @property
    def bounds(self) -> dict[str, float]:
        shifts = {"shift_x": self.shift, "shift_y": self.shift}
        return {"degrees": self.degrees, **shifts, "scale": self.scale}

    def transform(
        self, image: Tensor, target: Instances, values: Tensor
    ) -> tuple[Tensor, Instances]:
        size = list(image.shape[1:])
        motion = values[0], values[1:3] * values.new_tensor(size[::-1]), 1 + values[3], 0.0
        with torch.no_grad():
            moved = target.with_boxes(lambda b: ops.affine_boxes(b, size, *motion, ellipse=True))
        return ops.affine(image, *motion, fill=_FILL), in_frame(moved, size)


def in_frame(target: Instances, size: list[int]) -> Instances:
    """Clip the boxes, turn badly cut-off objects into ignored regions, and drop those outside."""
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
    """The worst change of brightness, contrast, saturation, hue and gamma.

    After `generate`, `parameters` holds each image's choice.

    Args:
        estimator: the detector that `generate` attacks.
        brightness, contrast, saturation, gamma: each factor stays within 1 ± this.
        hue: the largest shift of hue.
        corners, steps, restarts, objective: as for `Spatial`.

    Examples:
        >>> attacked = Color(detector, hue=0).generate(x, y)
    """

    brightness: Bound = 0.3
    contrast: Bound = 0.3
    saturation: Bound = 0.5
    hue: Bound = 0.1
    gamma: Bound = 0.3

    needs_rgb: ClassVar[bool] = True
    traits: ClassVar[Traits] = Traits(power="change each image's colours within bounds")
    schedule: ClassVar[Schedule] = Schedule(0, 1, True, 0.5, first_size=0.8, last_size=0.2)

    @property
    def bounds(self) -> dict[str, float]:
        names = "brightness", "contrast", "saturation", "hue", "gamma"
        return {name: getattr(self, name) for name in names}

    def transform(
        self, image: Tensor, target: Instances, values: Tensor
    ) -> tuple[Tensor, Instances]:
        brightness, contrast, saturation, hue, gamma = values
        image = ops.adjust_contrast(ops.adjust_brightness(image, 1 + brightness), 1 + contrast)
        image = ops.adjust_hue(ops.adjust_saturation(image, 1 + saturation), hue)
        return ops.adjust_gamma(image, 1 + gamma), target
