"""The shared gradient-ascent loop. Its tensors stay on the device until it ends."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from robust_det.attacks.batch import Outcome, gradient_health
from robust_det.attacks.threat import PixelSpace
from robust_det.core.instances import Instances
from robust_det.core.padded import ImageBatch, InstanceBatch, stack, unstack
from robust_det.core.randomness import image_generator
from robust_det.detectors.detector import Detector
from robust_det.detectors.steps import StepBatch
from robust_det.objectives import Objective
from robust_det.objectives.image_score import moved_scores
from robust_det.objectives.terms import MATCH, overlap

_FEWEST_STEPS = 5  # before an early stop, since more false positives still lower AP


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


Judge = Callable[[StepBatch, InstanceBatch, InstanceBatch], Tensor]
"""Scores each image's iterate, given its moved and its original ground truth.

The iterate with the lowest score is kept; in a tie, the latest.
"""


def by_detections(step: StepBatch, moved: InstanceBatch, original: InstanceBatch) -> Tensor:
    assert step.detections is not None
    return moved_scores(step.detections, moved, original)


def by_objective(step: StepBatch, moved: InstanceBatch, original: InstanceBatch) -> Tensor:
    return -step.value


def last_iterate(step: StepBatch, moved: InstanceBatch, original: InstanceBatch) -> Tensor:
    return torch.zeros_like(step.value)


@dataclass(frozen=True)
class Schedule:
    steps: int
    restarts: int = 1  # total runs; every run after the first starts at random
    random_start: bool = False
    momentum: float = 0.75
    first_size: float = 1.0
    last_size: float = 0.3
    early_stop: bool = False  # on an image once none of its objects is found

    @classmethod
    def constant(cls, steps: int, size: float, random_start: bool = False) -> "Schedule":
        """Return plain PGD's schedule: one step size and no momentum."""
        return cls(steps, 1, random_start, momentum=0, first_size=size, last_size=size)

    def size(self, step: int) -> float:
        """Return the step size, which decays on a cosine: large to explore, small to settle."""
        fall = (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.last_size + (self.first_size - self.last_size) * fall


class _Optimiser:
    """Optimiser state for a batch. Pixel perturbations are updated as one tensor, others one by one."""

    def __init__(self, spaces: Sequence[Space], points: Sequence[Tensor]) -> None:
        self.spaces, self.shapes = spaces, [point.shape for point in points]
        self.targets = InstanceBatch.of([space.target for space in spaces])
        self.joined = _joined(spaces)
        self.point = self.velocity = stack(points).detach()
        self.best = self.point.clone()
        self.counts = self._per_image(self.point.new_tensor([each.numel() for each in points]))
        self.best_score = self.point.new_full((len(spaces),), torch.inf)
        self.seen: list[InstanceBatch] = []
        self.improved: list[Tensor] = []
        self.health: list[Tensor] = []
        self.climbed: list[bool] = []  # whether a gradient was taken at each iterate
        self.stopped = torch.zeros_like(self.best_score, dtype=torch.bool)
        self.iterates = torch.zeros_like(self.best_score, dtype=torch.int64)  # used per image

    def restart(self, points: Sequence[Tensor]) -> None:
        self.point = stack(points)
        self.velocity = torch.zeros_like(self.point)

    def render(self) -> tuple[ImageBatch, InstanceBatch]:
        if self.joined is not None:  # the gradient at the image is that at the point
            pixels = self.joined.ball.apply(self.point, self.joined.image)
            return ImageBatch(pixels, self.shapes), self.targets
        self.point = self.point.detach().requires_grad_()
        pairs = zip(self.spaces, unstack(self.point, self.shapes), strict=True)
        images, targets = zip(*(space.render(point) for space, point in pairs), strict=True)
        unmoved = all(map(operator.is_, targets, self.targets.given))
        return ImageBatch.of(images), self.targets if unmoved else InstanceBatch.of(targets)

    def judge(self, step: StepBatch, score: Tensor) -> None:
        better = (score <= self.best_score) & ~self.stopped
        self.iterates += ~self.stopped
        torch.where(self._per_image(better), self.point.detach(), self.best, out=self.best)
        self.best_score = torch.where(better, score, self.best_score)
        assert step.detections is not None
        self.seen.append(step.detections)
        self.improved.append(better)

    def stop_where_lost(self, step: StepBatch) -> bool:
        """Stop the images whose objects are all lost, and return whether every image has stopped.

        A stopped image stays in its batch, but keeps its result.
        """
        targets = self.targets
        # An image without objects can still gain false positives.
        lost = targets.valid.any(1) & self.improved[-1]
        for draw in step.each_draw():
            found = draw.detections
            assert found is not None
            iou = overlap(found.boxes[:, :, None], targets.boxes[:, None])
            hits = (iou >= MATCH) & (found.labels[:, :, None] == targets.labels[:, None])
            lost &= ~hits.any((1, 2))
        self.stopped |= lost
        return bool(self.stopped.all())

    def advance(self, pixels: Tensor, step: StepBatch, momentum: float, size: float) -> None:
        gradient = step.gradient.nan_to_num(0, 0, 0)
        if self.joined is None:
            (gradient,) = torch.autograd.grad(pixels, self.point, gradient)
        mean = self._per_image(gradient.abs().flatten(1).sum(1)) / self.counts
        self.velocity.mul_(momentum).addcdiv_(gradient, mean.clamp(min=1e-30))
        if self.joined is not None:
            self.point = self.joined.advance(self.point.detach(), self.velocity, size)
        else:
            parts = (unstack(each, self.shapes) for each in (self.point.detach(), self.velocity))
            rows = zip(self.spaces, *parts, strict=True)
            self.point = stack([space.advance(*row, size) for space, *row in rows])

    def results(self) -> list[tuple[Outcome, Tensor]]:
        seen, improved = _unpadded(self.seen), torch.stack(self.improved, 1).tolist()
        health = torch.stack(self.health, 1) if self.health else None
        results, iterates = [], self.iterates.tolist()
        for i, point in enumerate(unstack(self.best, self.shapes)):
            image, target = self.spaces[i].render(point)
            outcome = Outcome(image, None if target is self.spaces[i].target else target)
            own = seen[i :: len(self.spaces)][: iterates[i]]
            for found, better in zip(own, improved[i], strict=False):
                outcome.trace.append(found if better or not outcome.trace else outcome.trace[-1])
            gradients = sum(self.climbed[: iterates[i]])
            outcome.count([] if health is None else list(health[i, :gradients].unbind()))
            outcome.queries = iterates[i] - gradients
            results.append((outcome, point))
        return results

    def last_iterates(self, images: ImageBatch) -> list[tuple[Outcome, Tensor]]:
        outcomes = list(map(Outcome, images.each()))
        for outcome, *health in zip(outcomes, *self.health, strict=True):
            outcome.count(health)
        return list(zip(outcomes, unstack(self.point.detach(), self.shapes), strict=True))

    def _per_image(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * (self.point.ndim - 1))


def _joined(spaces: Sequence[Space]) -> PixelSpace | None:
    """Merge plain pixel spaces into one, or return None. Padding has no gradient, so it stays put."""
    plain = [space for space in spaces if type(space) is PixelSpace]
    if len(plain) < len(spaces) or len({space.ball for space in plain}) > 1:
        return None
    mask = None
    if any(space.mask is not None for space in plain):
        masks = (1 if space.mask is None else space.mask for space in plain)
        mask = stack(
            [torch.ones_like(space.image) * own for space, own in zip(plain, masks, strict=True)]
        )
    return replace(plain[0], image=stack([space.image for space in plain]), mask=mask)


def _unpadded(seen: Sequence[InstanceBatch]) -> list[Instances]:
    """Return every image's detections at every step, with a single device synchronisation."""
    if seen[0].given:
        return [found for each in seen for found in each.each()]
    columns = zip(*((each.boxes, each.labels, each.scores) for each in seen), strict=True)
    boxes, labels, scores = map(stack, columns, (0, -1, 0))
    return InstanceBatch(boxes.flatten(0, 1), labels.flatten(0, 1), scores.flatten(0, 1)).each()


def _starts(space: Space, schedule: Schedule, seed: int) -> list[Tensor]:
    generator = image_generator(space.image, seed, "start")
    random = (schedule.random_start or run > 0 for run in range(schedule.restarts))
    return [space.start(generator if each else None) for each in random]


def ascend(
    detector: Detector,
    spaces: Sequence[Space],
    schedule: Schedule,
    judge: Judge | None = by_detections,
    objective_at: Callable[[float], Objective] | None = None,
) -> list[tuple[Outcome, Tensor]]:
    """Run gradient ascent, and return each image's best iterate with its point.

    Without a judge, the last iterate is returned, with no trace. `objective_at` gives an objective
    that changes as a run's progress goes from 0 to 1.
    """
    detector = detector.pin()
    # Drawn first, because a batch that runs out of memory starts again.
    starts = [_starts(space, schedule, detector.seed) for space in spaces]

    def climb(rows: list[int]) -> list[tuple[Outcome, Tensor]]:
        mine, aimed = [spaces[row] for row in rows], detector
        search = _Optimiser(mine, [space.start(None) for space in mine])
        for run in range(schedule.restarts):
            search.restart([starts[row][run] for row in rows])
            for index in range(schedule.steps + 1):
                if objective_at is not None:
                    progress = min(index / max(schedule.steps - 1, 1), 1)
                    aimed = replace(detector, objective=objective_at(progress))
                images, targets = search.render()
                climbs = index < schedule.steps
                if judge is None and not climbs:
                    return search.last_iterates(images)
                step = aimed.step_batch(images, targets, judge is not None, gradient=climbs)
                if judge is not None:
                    scores = [judge(draw, targets, search.targets) for draw in step.each_draw()]
                    score = torch.stack(scores).mean(0) if len(scores) > 1 else scores[0]
                    search.judge(step, score)
                search.climbed.append(climbs)
                if climbs:
                    search.health.append(gradient_health(step, targets))
                    search.advance(images.pixels, step, schedule.momentum, schedule.size(index))
                may_stop = schedule.early_stop and index >= _FEWEST_STEPS
                if may_stop and search.stop_where_lost(step):
                    return search.results()
        return search.results()

    keys = [detector.batch_key(*space.image.shape[1:]) for space in spaces]
    return detector.batching.run(keys, climb)
