"""The preprocessors that an image goes through before the model, which may move its objects."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.defenses.stage import Sample, Stage

Transform = Callable[[Tensor], Tensor]

# As fractions of the image. They lie near its middle, which a crop keeps, and have no symmetry.
_MARKERS = [[0.30, 0.34, 0.52, 0.48], [0.44, 0.40, 0.70, 0.66], [0.36, 0.54, 0.46, 0.70]]


@dataclass(frozen=True)
class Chain:
    """ART's preprocessors as stages, and plain transforms that move nothing, in order."""

    steps: tuple[Stage | Transform, ...] = ()

    @property
    def has_stages(self) -> bool:
        """Whether a step may be random or move boxes."""
        return any(isinstance(step, Stage) for step in self.steps)

    def samples(self, image: Tensor, target: Instances) -> list[Sample]:
        """Return each sample that the steps make of the image, with the objects in it."""
        samples = [(image, target)]
        for step in self.steps:
            if isinstance(step, Stage):
                samples = [result for sample in samples for result in step(*sample)]
            else:
                samples = [(step(pixels), objects) for pixels, objects in samples]
        return samples

    def first_sample(self, image: Tensor) -> tuple[Tensor, "BoxMap | None"]:
        """Preprocess an image once. If that moves boxes, also return the map that takes them back.

        A preprocessor returns the moved targets, so it is given markers as targets.
        """
        if not self.has_stages:
            return reduce(lambda pixels, step: step(pixels), self.steps, image), None  # type: ignore[call-arg, arg-type, return-value]
        height, width = image.shape[1:]
        boxes = image.new_tensor(_MARKERS) * image.new_tensor([width, height, width, height])
        markers = Instances(boxes, torch.ones(len(boxes), dtype=torch.int64, device=image.device))
        sample, moved = self.samples(image, markers)[0]
        if moved is markers or len(moved) != len(markers):
            return sample, None
        return sample, BoxMap.between(moved.boxes, markers.boxes)


class BoxMap(NamedTuple):
    """Takes the point (x, y) to `scale * (x, y) + shift`, after swapping the two if `transposes`."""

    scale: Tensor
    shift: Tensor
    transposes: bool

    def __call__(self, boxes: Tensor) -> Tensor:
        corners = boxes.unflatten(-1, (2, 2))
        corners = (corners.flip(-1) if self.transposes else corners) * self.scale + self.shift
        # A mirror swaps the two corners along its axis.
        return torch.where(self.scale < 0, corners.flip(-2), corners).flatten(-2)

    @classmethod
    def between(cls, old: Tensor, new: Tensor) -> "BoxMap":
        """Return the flip or quarter turn, with a scale and shift, that takes the old boxes to the new."""
        symmetries = product((False, True), repeat=3)
        maps = [cls._fitted(old, new, *symmetry) for symmetry in symmetries]
        return min(maps, key=lambda box_map: float((box_map(old) - new).abs().sum()))

    @classmethod
    def _fitted(
        cls, old: Tensor, new: Tensor, transposes: bool, mirrors_x: bool, mirrors_y: bool
    ) -> "BoxMap":
        """Fit the scale and shift along each axis by least squares, over the corners of all boxes."""
        signs = old.new_tensor([-1 if mirrors_x else 1, -1 if mirrors_y else 1])
        turned = cls(signs, torch.zeros_like(signs), transposes)(old).reshape(-1, 2)
        wanted = new.reshape(-1, 2)
        covariance = ((turned - turned.mean(0)) * (wanted - wanted.mean(0))).mean(0)
        scale = covariance / turned.var(0, correction=0)
        return cls(signs * scale, wanted.mean(0) - scale * turned.mean(0), transposes)
