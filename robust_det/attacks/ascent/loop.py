"""Projected gradient ascent with momentum, on any space of changes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robust_det.attacks.ascent.history import History
from robust_det.attacks.ascent.judges import Judge, by_detections
from robust_det.attacks.ascent.spaces import Space, batch_of
from robust_det.attacks.batch import Outcome
from robust_det.core.padded import ImageBatch, InstanceBatch, stack
from robust_det.core.randomness import image_generator
from robust_det.detectors.detector import Detector
from robust_det.detectors.steps import StepBatch
from robust_det.objectives import Objective

_FEWEST_STEPS = 5  # before an early stop, since more false positives still lower AP

StepFunction = Callable[[ImageBatch, InstanceBatch, int], StepBatch]
"""Evaluates the objective at a run's step with this index. The one after the last needs no gradient."""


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
        decay = (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.last_size + (self.first_size - self.last_size) * decay

    def starts(self, space: Space, seed: int) -> list[Tensor]:
        """Return the first point of each run."""
        generator = image_generator(space.image, seed, "start")
        is_random = [self.random_start or run > 0 for run in range(self.restarts)]
        return [space.start(generator if random else None) for random in is_random]


def ascend(
    detector: Detector,
    spaces: Sequence[Space],
    schedule: Schedule,
    judge: Judge | None = by_detections,
    objective_at: Callable[[float], Objective] | None = None,
) -> list[tuple[Outcome, Tensor]]:
    """Maximise a detector's objective on each image, and return its best iterate with its point.

    `objective_at` gives an objective that changes as a run's progress goes from 0 to 1.
    """
    detector = detector.pin()

    def take_step(images: ImageBatch, targets: InstanceBatch, index: int) -> StepBatch:
        progress = min(index / max(schedule.steps - 1, 1), 1)
        current = replace(detector, objective=objective_at(progress)) if objective_at else detector
        return current.step_batch(
            images, targets, detections=judge is not None, gradient=index < schedule.steps
        )

    def run_batch(spaces: list[Space], starts: list[list[Tensor]]) -> list[tuple[Outcome, Tensor]]:
        return maximise(take_step, spaces, starts, schedule, judge)

    # Drawn first, because a batch that runs out of memory starts again.
    starts = [schedule.starts(space, detector.seed) for space in spaces]
    keys = [detector.batch_key(*space.image.shape[1:]) for space in spaces]
    return detector.batching.map(run_batch, keys, spaces, starts)


def maximise(
    take_step: StepFunction,
    spaces: Sequence[Space],
    starts: Sequence[Sequence[Tensor]],
    schedule: Schedule,
    judge: Judge | None,
) -> list[tuple[Outcome, Tensor]]:
    """Run gradient ascent on one batch, from each image's starts. Without a judge, keep the last iterate."""
    batch = batch_of(spaces)
    runs = [stack(points) for points in zip(*starts, strict=True)]
    history = History(batch, runs[0])
    for points in runs:
        velocity = torch.zeros_like(points)
        for index in range(schedule.steps):
            images, targets = batch.render(points)
            step = take_step(images, targets, index)
            if judge is not None:
                history.judge(judge, points, step, targets)
            history.count_gradient(step, targets)
            if (
                schedule.early_stop
                and index >= _FEWEST_STEPS
                and history.stop_finished_images(step)
            ):
                return history.outcomes()

            gradient = batch.gradient_at(points, images, step.gradient.nan_to_num(0, 0, 0))
            velocity.mul_(schedule.momentum).addcdiv_(gradient, batch.mean_magnitude(gradient))
            points = batch.advance(points, velocity, schedule.size(index))

        if judge is None:
            history.best_points = points
            break
        images, targets = batch.render(points)
        step = take_step(images, targets, schedule.steps)
        history.judge(judge, points, step, targets)
        if (
            schedule.early_stop
            and schedule.steps >= _FEWEST_STEPS
            and history.stop_finished_images(step)
        ):
            break
    return history.outcomes()
