"""The one gradient-ascent loop. Images, gradients and scores stay on the device until it ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from robust_det.attacks.outcome import Outcome, gradient_health
from robust_det.core.instances import Instances
from robust_det.core.randomness import image_generator
from robust_det.detectors.detector import Detector, Step
from robust_det.objectives import Objective
from robust_det.objectives.image_score import moved_score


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


Judge = Callable[[Step, Instances, Space], Tensor]
"""Scores an iterate, given where its objects are. The lowest is kept, and of equals the latest."""


def by_detections(step: Step, target: Instances, space: Space) -> Tensor:
    assert step.detections is not None
    return moved_score(step.detections, target, space.target)


def by_objective(step: Step, target: Instances, space: Space) -> Tensor:
    return -step.value


def last_iterate(step: Step, target: Instances, space: Space) -> Tensor:
    return torch.zeros_like(step.value)


@dataclass(frozen=True)
class Schedule:
    steps: int
    restarts: int = 1  # runs in all; every run after the first starts at random
    random_start: bool = False
    momentum: float = 0.75
    first_size: float = 1.0
    last_size: float = 0.3

    @classmethod
    def constant(cls, steps: int, size: float, random_start: bool = False) -> "Schedule":
        """Plain PGD's."""
        return cls(steps, 1, random_start, momentum=0, first_size=size, last_size=size)

    def size(self, step: int) -> float:
        """Falls on a cosine: large steps to explore, small ones to settle."""
        fall = (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.last_size + (self.first_size - self.last_size) * fall


class _Search:
    """One image's way up."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.generator = image_generator(space.image, seed, "start")
        self.point = self.best = self.velocity = space.start(None)
        self.best_score = torch.full((), torch.inf, device=space.image.device)
        self.seen: list[Instances] = []
        self.improved: list[Tensor] = []
        self.health: list[Tensor] = []

    def restart(self, random: bool) -> None:
        self.point = self.space.start(self.generator if random else None)
        self.velocity = torch.zeros_like(self.point)

    def render(self) -> tuple[Tensor, Instances]:
        self.point = self.point.detach().requires_grad_()
        return self.space.render(self.point)

    def judge(self, step: Step, score: Tensor) -> None:
        better = score <= self.best_score
        self.best = torch.where(better, self.point.detach(), self.best)
        self.best_score = torch.where(better, score, self.best_score)
        assert step.detections is not None
        self.seen.append(step.detections)
        self.improved.append(better)

    def advance(self, image: Tensor, step: Step, momentum: float, size: float) -> None:
        (gradient,) = torch.autograd.grad(image, self.point, step.gradient.nan_to_num(0, 0, 0))
        self.velocity = momentum * self.velocity + gradient / gradient.abs().mean().clamp(min=1e-30)
        self.point = self.space.advance(self.point.detach(), self.velocity, size)

    def outcome(self) -> Outcome:
        image, target = self.space.render(self.best)
        outcome = Outcome(image, None if target is self.space.target else target)
        for found, improved in zip(self.seen, torch.stack(self.improved).tolist(), strict=True):
            outcome.trace.append(found if improved or not outcome.trace else outcome.trace[-1])
        outcome.count(self.health)
        outcome.queries = len(self.seen) - len(self.health)
        return outcome


def ascend(
    detector: Detector,
    spaces: Sequence[Space],
    schedule: Schedule,
    judge: Judge = by_detections,
    objective_at: Callable[[float], Objective] | None = None,
) -> list[tuple[Outcome, Tensor]]:
    """Each image's best iterate, and its point.

    `objective_at` gives an objective that changes as a run goes from 0 to 1.
    """
    searches = [_Search(space, detector.seed) for space in spaces]
    for run in range(schedule.restarts if searches else 0):
        for search in searches:
            search.restart(schedule.random_start or run > 0)
        for index in range(schedule.steps + 1):
            if objective_at is not None:
                progress = min(index / max(schedule.steps - 1, 1), 1)
                detector = replace(detector, objective=objective_at(progress))
            images, targets = map(list, zip(*(search.render() for search in searches), strict=True))
            climbs = index < schedule.steps
            steps = detector.step(images, targets, detections=True, gradient=climbs)
            for search, image, target, step in zip(searches, images, targets, steps, strict=True):
                search.judge(step, judge(step, target, search.space))
                if climbs:
                    search.health.append(gradient_health(step, target))
                    search.advance(image, step, schedule.momentum, schedule.size(index))
    return [(search.outcome(), search.best) for search in searches]
