"""The one gradient-ascent loop. Images, gradients and scores stay on the device until it ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from robust_det.attacks.outcome import Outcome, gradient_faults, moved_score
from robust_det.core.instances import Instances
from robust_det.core.randomness import image_generator
from robust_det.detectors.pipeline import Pipeline, Step


class Space(Protocol):
    """The changes allowed to one image, each named by a point."""

    @property
    def image(self) -> Tensor: ...

    @property
    def target(self) -> Instances: ...

    def start(self, generator: torch.Generator | None) -> Tensor:
        """A random point, or without a generator the one that changes nothing."""

    def render(self, point: Tensor) -> tuple[Tensor, Instances]:
        """The changed image, differentiable in the point, and where its objects are."""

    def advance(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Step uphill by `size` times the space's radius, staying inside."""


@dataclass(frozen=True)
class Schedule:
    steps: int
    restarts: int = 1  # runs in all; every run after the first starts at random
    random_start: bool = False
    momentum: float = 0.75
    first_size: float = 1.0
    last_size: float = 0.3

    def __post_init__(self) -> None:
        if self.steps < 0 or self.restarts < 1 or not 0 <= self.momentum <= 1:
            raise ValueError(
                "steps must be 0 or more, restarts 1 or more, and momentum from 0 to 1"
            )

    def size(self, step: int) -> float:
        """Falls on a cosine: large steps to explore, small ones to settle."""
        fall = (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.last_size + (self.first_size - self.last_size) * fall


class _Climber:
    """One image's way up."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.generator = image_generator(space.image, seed, "start")
        self.point = self.best = self.velocity = space.start(None)
        self.best_score = torch.full((), torch.inf, device=space.image.device)
        self.seen: list[Instances] = []
        self.improved: list[Tensor] = []
        self.values: list[Tensor] = []
        self.faults: list[Tensor] = []

    def restart(self, random: bool) -> None:
        self.point = self.space.start(self.generator if random else None)
        self.velocity = torch.zeros_like(self.point)

    def render(self) -> tuple[Tensor, Instances]:
        self.point = self.point.detach().requires_grad_()
        return self.space.render(self.point)

    def judge(self, found: Instances, target: Instances, value: Tensor | None) -> None:
        score = moved_score(found, target, self.space.target) if value is None else -value
        better = score <= self.best_score
        self.best = torch.where(better, self.point.detach(), self.best)
        self.best_score = torch.where(better, score, self.best_score)
        self.seen.append(found)
        self.improved.append(better)

    def advance(
        self, image: Tensor, target: Instances, step: Step, momentum: float, size: float
    ) -> None:
        self.values.append(step.value)
        self.faults.append(gradient_faults(step.gradient, target))
        (gradient,) = torch.autograd.grad(image, self.point, step.gradient.nan_to_num(0, 0, 0))
        self.velocity = momentum * self.velocity + gradient / gradient.abs().mean().clamp(min=1e-30)
        self.point = self.space.advance(self.point.detach(), self.velocity, size)

    def outcome(self) -> Outcome:
        outcome = Outcome(*self.space.render(self.best), queries=len(self.seen) - len(self.faults))
        for found, improved in zip(self.seen, torch.stack(self.improved).tolist(), strict=True):
            outcome.trace.append(found if improved or not outcome.trace else outcome.trace[-1])
        outcome.count(self.values, self.faults)
        return outcome


def ascend(
    pipeline: Pipeline, spaces: Sequence[Space], schedule: Schedule, by_objective: bool = False
) -> list[tuple[Outcome, Tensor]]:
    """Each image's best iterate and its point: best by the real detections, or else by the objective."""
    climbers = [_Climber(space, pipeline.seed) for space in spaces]
    for run in range(schedule.restarts if climbers else 0):
        for climber in climbers:
            climber.restart(schedule.random_start or run > 0)
        for index in range(schedule.steps + 1):
            images, targets = map(
                list, zip(*(climber.render() for climber in climbers), strict=True)
            )
            last = index == schedule.steps
            steps = pipeline.step(images, targets, detections=True, gradient=not last)
            for climber, image, target, step in zip(climbers, images, targets, steps, strict=True):
                assert step.detections is not None
                climber.judge(step.detections, target, step.value if by_objective else None)
                if not last:
                    climber.advance(image, target, step, schedule.momentum, schedule.size(index))
    return [(climber.outcome(), climber.best) for climber in climbers]
