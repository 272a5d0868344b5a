"""The changes that an attack may make to an image, and a batch of them as one padded tensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from robust_det.attacks.threat import PixelSpace
from robust_det.core.instances import Instances
from robust_det.core.padded import ImageBatch, InstanceBatch, stack, unstack


class Space(Protocol):
    """The changes allowed to one image. Each change is a point in this space."""

    @property
    def image(self) -> Tensor: ...

    @property
    def target(self) -> Instances: ...

    def start(self, generator: torch.Generator | None) -> Tensor:
        """Return a random point, or without a generator the point that changes nothing."""

    def render(self, point: Tensor) -> tuple[Tensor, Instances]:
        """Return the changed image, differentiable in the point, and its ground truth."""

    def advance(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Step along the gradient by `size` times the space's radius, staying inside."""


class SpaceBatch:
    """The spaces of a batch of images. Their points are stacked, and handled one by one."""

    def __init__(self, spaces: Sequence[Space], first_points: Sequence[Tensor]) -> None:
        self.spaces = spaces
        self.shapes = [point.shape for point in first_points]
        self.targets = InstanceBatch.of([space.target for space in spaces])
        self._value_counts = first_points[0].new_tensor([point.numel() for point in first_points])

    def render(self, points: Tensor) -> tuple[ImageBatch, InstanceBatch]:
        """Return the changed images, on the graph of the points, and their ground truth."""
        points.requires_grad_()  # for `gradient_at`
        images = []
        targets = []
        for space, point in zip(self.spaces, unstack(points, self.shapes), strict=True):
            image, target = space.render(point)
            images.append(image)
            targets.append(target)
        are_unmoved = all(new is old for new, old in zip(targets, self.targets.given, strict=True))
        return ImageBatch.of(images), self.targets if are_unmoved else InstanceBatch.of(targets)

    def gradient_at(self, points: Tensor, images: ImageBatch, image_gradient: Tensor) -> Tensor:
        """Turn a gradient at the rendered images into one at their points."""
        return torch.autograd.grad(images.pixels, points, image_gradient)[0]

    def advance(self, points: Tensor, direction: Tensor, size: float) -> Tensor:
        """Move each point along its direction."""
        each_point = unstack(points.detach(), self.shapes)
        each_direction = unstack(direction, self.shapes)
        rows = zip(self.spaces, each_point, each_direction, strict=True)
        return stack([space.advance(point, towards, size) for space, point, towards in rows])

    def mean_magnitude(self, gradient: Tensor) -> Tensor:
        """Return each point's mean absolute gradient, without its padding, in a shape that broadcasts."""
        means = gradient.abs().flatten(1).sum(1) / self._value_counts
        return per_image(means, gradient).clamp(min=1e-30)


class PixelSpaceBatch(SpaceBatch):
    """Pixel spaces with one budget, which are handled as one. Padding has no gradient, so it stays put."""

    def __init__(self, spaces: Sequence[PixelSpace], first_points: Sequence[Tensor]) -> None:
        super().__init__(spaces, first_points)
        mask = None
        if any(space.mask is not None for space in spaces):
            mask = stack([space.masked(torch.ones_like(space.image)) for space in spaces])
        images = stack([space.image for space in spaces])
        self._joined = replace(spaces[0], image=images, mask=mask)

    def render(self, points: Tensor) -> tuple[ImageBatch, InstanceBatch]:
        pixels = self._joined.ball.apply(points, self._joined.image)
        return ImageBatch(pixels, self.shapes), self.targets

    def gradient_at(self, points: Tensor, images: ImageBatch, image_gradient: Tensor) -> Tensor:
        return image_gradient

    def advance(self, points: Tensor, direction: Tensor, size: float) -> Tensor:
        return self._joined.advance(points, direction, size)


def batch_of(spaces: Sequence[Space]) -> SpaceBatch:
    """Return the fastest batch that suits the spaces."""
    first_points = [space.start(None) for space in spaces]
    plain = [space for space in spaces if type(space) is PixelSpace]
    if len(plain) == len(spaces) and len({space.ball for space in plain}) == 1:
        return PixelSpaceBatch(plain, first_points)
    return SpaceBatch(spaces, first_points)


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value for each image, so that it broadcasts against a batch."""
    return values.view(-1, *[1] * (like.ndim - 1))
