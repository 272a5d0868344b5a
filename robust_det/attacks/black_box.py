"""Attacks that use no gradient, and so show when a gradient attack is being misled."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from robust_det.attacks.base import PixelAttack
from robust_det.attacks.outcome import Outcome, image_score
from robust_det.attacks.threat import PixelSpace
from robust_det.core.instances import Instances
from robust_det.core.randomness import image_generator, image_seed
from robust_det.detectors.pipeline import Pipeline
from robust_det.estimator import RobustDetector


class Noise(PixelAttack):
    """The baseline: random noise that spends the whole budget."""

    def _attack(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[Outcome]:
        return [
            Outcome(
                space.render(
                    space.random_extreme(image_generator(space.image, pipeline.seed, "noise"))
                )[0]
            )
            for space in self._spaces(images, targets, masks)
        ]


class Square(PixelAttack):
    """Random search on detections alone, with `queries` predictions for each image.

    After Andriushchenko et al.'s Square Attack: from vertical stripes, repaint one square at a time and
    keep it if the model does worse. The squares fall on the objects and shrink as the budget runs out.
    """

    attack_params = [*PixelAttack.attack_params, "queries"]  # noqa: RUF012

    def __init__(
        self,
        estimator: RobustDetector,
        eps: float | None = None,
        *,
        norm: Any = "inf",
        queries: int = 100,
        quantize: bool = True,
    ) -> None:
        super().__init__(estimator, eps, norm=norm, quantize=quantize)
        if queries < 2:
            raise ValueError(f"queries must be 2 or more, not {queries}")
        self.queries = queries

    def _attack(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[Outcome]:
        searches = [_Search(space, pipeline.seed) for space in self._spaces(images, targets, masks)]
        for query in range(self.queries):
            trials = [
                search.propose(query / self.queries) if query else search.best
                for search in searches
            ]
            answers = pipeline.detect(trials, draw=query, tuned=True)
            for search, trial, found in zip(searches, trials, answers, strict=True):
                search.judge(trial, image_score(found, search.space.target))
        return [Outcome(search.best, queries=self.queries) for search in searches]


class _Search:
    """Only the signs change. Each pixel's magnitude is fixed, so every trial spends the same budget."""

    def __init__(self, space: PixelSpace, seed: int) -> None:
        self.space, self.random = space, random.Random(image_seed(space.image, seed, "square"))
        generator = image_generator(space.image, seed, "square")
        noise = torch.empty_like(space.image).normal_(generator=generator)
        self.magnitude = space.ball.direction(
            noise if space.mask is None else noise * space.mask
        ).abs()
        self.signs = self.trial_signs = noise[:, :1].sign().expand_as(noise)
        self.best, self.best_score = space.image, noise.new_full((), torch.inf)
        self.boxes = space.target.boxes.tolist() or [[0, 0, noise.shape[2], noise.shape[1]]]
        self.started = False

    def propose(self, progress: float) -> Tensor:
        self.trial_signs = self.signs.clone()
        if self.started:
            left, top, right, bottom = self.random.choice(self.boxes)
            half = max(math.sqrt((right - left) * (bottom - top)) / 2 ** (2 + 2 * progress), 1)
            x, y = self.random.uniform(left, right), self.random.uniform(top, bottom)
            rows, columns = (
                slice(max(round(at - half), 0), max(round(at + half), 0)) for at in (y, x)
            )
            for channel in self.trial_signs:
                channel[rows, columns] = self.random.choice((-1, 1))
        self.started = True
        return self.space.render(
            self.space.ball.project(self.trial_signs * self.magnitude, self.space.image)
        )[0]

    def judge(self, trial: Tensor, score: Tensor) -> None:
        better = score <= self.best_score
        self.best = torch.where(better, trial, self.best)
        self.signs = torch.where(better, self.trial_signs, self.signs)
        self.best_score = torch.where(better, score, self.best_score)
