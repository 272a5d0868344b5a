"""Attacks that use no gradient, and so show when a gradient attack is being misled."""

import math
import random
from typing import Annotated, ClassVar

import torch
from msgspec import Meta
from torch import Tensor

from robust_det.attacks.base import Batch, Batched, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.attacks.threat import PixelSpace
from robust_det.core.instances import Instances
from robust_det.core.options import MOST
from robust_det.core.randomness import image_generator, image_seed
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector
from robust_det.objectives.image_score import image_score


class Noise(Batched, PixelAttack):
    """Random noise that spends the whole budget.

    Args:
        estimator, eps, norm, quantize: as for `PixelAttack`.

    Examples:
        >>> noisy = Noise(detector, eps=8 / 255).generate(x, y)
    """

    traits: ClassVar[Traits] = Traits(gradients=False, baseline=True)

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        outcomes = []
        for space in self.spaces(batch):
            noise = space.random_extreme(image_generator(space.image, detector.seed, "noise"))
            outcomes.append(Outcome(space.render(noise)[0]))
        return outcomes


class Square(Batched, PixelAttack):
    """Black-box random search, on detections alone.

    After Andriushchenko et al.'s Square Attack: from vertical stripes, repaint one square at a time
    and keep it if the model does worse. The squares fall on the objects and shrink as it goes.

    Args:
        estimator, eps, norm, quantize: as for `PixelAttack`.
        queries: predictions per image.

    Examples:
        >>> attacked = Square(detector, eps=8 / 255, queries=50).generate(x, y)
    """

    traits: ClassVar[Traits] = Traits(gradients=False, queries=True, baseline=True)
    queries: Annotated[int, Meta(ge=2, le=MOST)] = 100

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        return square_search(detector, self.spaces(batch), self.queries)


def square_search(detector: Detector, spaces: list[PixelSpace], queries: int) -> list[Outcome]:
    searches = [_SquareSearch(space, detector.seed) for space in spaces]
    for query in range(queries):
        trials = [
            search.propose(query / queries) if query else search.result.image for search in searches
        ]
        answers = detector.detect(trials, draw=query, fast=True)
        for search, trial, detections in zip(searches, trials, answers, strict=True):
            search.judge(trial, detections)
    return [search.result.outcome() for search in searches]


class BestAnswer:
    """The trial on which the model has done worst so far, with the answers to all of them."""

    def __init__(self, space: PixelSpace) -> None:
        self.image = space.image
        self._target = space.target
        self._score = space.image.new_full((), torch.inf)
        self._answers: list[Instances] = []
        self._was_best: list[Tensor] = []

    def add(self, trial: Tensor, detections: Instances) -> Tensor:
        """Take the model's answer to a trial, and return whether that trial is now the best."""
        score = image_score(detections, self._target)
        is_best = score <= self._score
        self.image = torch.where(is_best, trial, self.image)
        self._score = torch.where(is_best, score, self._score)
        self._answers.append(detections)
        self._was_best.append(is_best)
        return is_best

    def outcome(self) -> Outcome:
        """Return the best trial. Its trace has the best answer after 1, 2, ... queries."""
        trace: list[Instances] = []
        for answer, was_best in zip(
            self._answers, torch.stack(self._was_best).tolist(), strict=True
        ):
            trace.append(answer if was_best or not trace else trace[-1])
        return Outcome(self.image, trace=trace, queries=len(trace))


class _SquareSearch:
    """The search on one image. Only the signs change, so every trial spends the same budget."""

    def __init__(self, space: PixelSpace, seed: int) -> None:
        self.space = space
        self.random = random.Random(image_seed(space.image, seed, "square"))
        generator = image_generator(space.image, seed, "square")
        noise = torch.empty_like(space.image).normal_(generator=generator)
        self.magnitude = space.ball.direction(space.masked(noise)).abs()
        self.signs = self.trial_signs = noise[:, :1].sign().expand_as(noise)
        self.result = BestAnswer(space)
        self.boxes = space.target.boxes.tolist() or [[0, 0, noise.shape[2], noise.shape[1]]]
        self.started = False

    def propose(self, progress: float) -> Tensor:
        self.trial_signs = self.signs.clone()
        if self.started:
            left, top, right, bottom = self.random.choice(self.boxes)
            half = max(math.sqrt((right - left) * (bottom - top)) / 2 ** (2 + 2 * progress), 1)
            x = self.random.uniform(left, right)
            y = self.random.uniform(top, bottom)
            rows, columns = (
                slice(max(round(at - half), 0), max(round(at + half), 0)) for at in (y, x)
            )
            for channel in self.trial_signs:
                channel[rows, columns] = self.random.choice((-1, 1))
        self.started = True
        delta = self.space.ball.project(self.trial_signs * self.magnitude, self.space.image)
        return self.space.render(delta)[0]

    def judge(self, trial: Tensor, detections: Instances) -> None:
        self.signs = torch.where(self.result.add(trial, detections), self.trial_signs, self.signs)
