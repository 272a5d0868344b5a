"""Threat models on pixels: an L-inf or L2 budget, optionally masked or on the 8-bit grid."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.specs import LEVELS, whole_levels

_IMAGE = (-3, -2, -1)  # the dimensions of one image, which may be in a batch


@dataclass(frozen=True)
class Budget:
    """The perturbations allowed, for pixels in [0, 1]. With `quantize`, only whole 8-bit levels are."""

    eps: float
    norm: str = "inf"
    quantize: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.eps < math.inf:
            raise ValueError(f"eps must be above 0, not {self.eps}")
        if self.norm == "inf" and self.eps >= 1:
            raise ValueError(
                f"eps covers the whole pixel range ({self.eps:g} times). It is in the units of "
                f"clip_values, so for pixels in [0, 1] write {self.eps:g} / 255."
            )
        if self.quantize and self.eps * LEVELS < 1 - 1e-3:
            raise ValueError(
                f"eps {self.eps:.3g} is under one 8-bit level, so a stored image could not change. "
                "Use 1/255 or more, or --threat resized (in Python, quantize=False)."
            )

    @property
    def radius(self) -> float:
        """The part of eps that the 8-bit grid can use."""
        whole = self.quantize and self.norm == "inf"
        return whole_levels(self.eps) / LEVELS if whole else self.eps

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().amax() if self.norm == "inf" else delta.norm()

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the steepest step of size `radius`."""
        if self.norm == "inf":
            return gradient.sign().mul_(self.radius)
        gradient = gradient / gradient.abs().amax(_IMAGE, keepdim=True).clamp(min=1e-30)
        return gradient * (self.radius / _length(gradient).clamp(min=1e-30))

    def project(self, delta: Tensor, image: Tensor) -> Tensor:
        if self.norm == "inf":
            delta = delta.clamp(-self.radius, self.radius)
        else:
            delta = delta * (self.radius / _length(delta).clamp(min=self.radius))
        return delta.clamp(-image, 1 - image)

    def apply(self, delta: Tensor, image: Tensor) -> Tensor:
        """Return the attacked image, given a projected `delta`."""
        # In place, since allocating an image takes longer than any of these operations.
        if self.quantize and self.norm == "inf":
            return (delta * LEVELS).round_().div_(LEVELS).add_(image).clamp_(0, 1)
        delta = _round_l2(delta, self.radius) if self.quantize else delta
        return (image + delta).clamp_(0, 1)

    def enforce(self, attacked: Tensor, image: Tensor) -> Tensor:
        """Return the allowed image nearest to the one that an attack returned."""
        return self.apply(self.project((attacked - image).nan_to_num(0), image), image)


def _length(delta: Tensor) -> Tensor:
    return torch.linalg.vector_norm(delta, dim=_IMAGE, keepdim=True)


def _round_l2(delta: Tensor, radius: float) -> Tensor:
    """Round down, then round up the pixels nearest to their next level, for as long as the norm allows.

    Plain rounding would overshoot the budget, or erase a perturbation that is spread thinly.
    """
    levels = delta.abs().flatten(-3) * LEVELS
    floor = (levels + 1e-3).floor()
    order = (levels - floor).argsort(dim=-1, descending=True, stable=True)
    # The half keeps a perturbation that is on the grid already from losing a level to rounding error.
    energy = levels.double().square().sum(-1, keepdim=True) + 0.5
    spent = floor.double().square().sum(-1, keepdim=True)
    budget = energy.clamp(max=(radius * LEVELS) ** 2) - spent
    affordable = (2 * floor.gather(-1, order).double() + 1).cumsum(-1) <= budget
    rounded = floor.scatter_add(-1, order, affordable.to(floor.dtype))
    return rounded.view_as(delta) * delta.sign() / LEVELS


@dataclass
class PixelSpace:
    """The perturbations allowed on one image, as the ascent loop sees them."""

    image: Tensor
    target: Instances
    ball: Budget
    mask: Tensor | None = None

    def start(self, generator: torch.Generator | None) -> Tensor:
        if generator is None:
            return torch.zeros_like(self.image)
        if self.ball.norm == "inf":
            noise = torch.empty_like(self.image).uniform_(-1, 1, generator=generator)
            return self.ball.project(self.masked(noise * self.ball.radius), self.image)
        return self.random_extreme(generator) / 2

    def random_extreme(self, generator: torch.Generator) -> Tensor:
        """Return noise that spends the whole budget."""
        noise = torch.empty_like(self.image).normal_(generator=generator)
        return self.advance(torch.zeros_like(noise), noise, 1.0)

    def advance(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        moved = self.ball.direction(self.masked(gradient)).mul_(size).add_(point)
        if self.ball.norm == "inf":
            return moved.clamp_(*self._bounds)
        return self.ball.project(moved, self.image)

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        """The least and the most that each pixel may change in the L-infinity norm."""
        radius = self.ball.radius
        return (-self.image).clamp_(min=-radius), (1 - self.image).clamp_(max=radius)

    def render(self, point: Tensor) -> tuple[Tensor, Instances]:
        """Return the rounded image and its target. The gradient passes straight through the rounding."""
        return self.ball.apply(point.detach(), self.image) + (point - point.detach()), self.target

    def masked(self, tensor: Tensor) -> Tensor:
        return tensor if self.mask is None else tensor * self.mask


def object_mask(image: Tensor, target: Instances) -> Tensor:
    """Return a (1, H, W) mask of the pixels whose centres lie inside an object's box."""
    y, x = (torch.arange(size, device=image.device) + 0.5 for size in image.shape[1:])
    left, top, right, bottom = target.boxes.T[..., None]
    rows = ((y >= top) & (y <= bottom)).float()
    columns = ((x >= left) & (x <= right)).float()
    return (rows.T @ columns > 0)[None]
