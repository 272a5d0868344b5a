"""Chooses, for each image, which attack of a suite its result is taken from."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import Matches
from robust_det.metrics.prices import Prices

_REPRICINGS = 3


class View(NamedTuple):
    """One member's result on one image, as the attacker can see it."""

    matches: Matches
    score: float  # the image score
    failed: bool = False
    other_draws: Sequence[Matches] = ()

    @classmethod
    def mean(cls, draws: Sequence["View"]) -> "View":
        """Join the views of a random model's samples, so that a choice goes by their mean."""
        first, *others = draws
        score = sum(draw.score for draw in draws) / len(draws)
        return cls(first.matches, score, first.failed, [draw.matches for draw in others])

    @property
    def draws(self) -> list[Matches]:
        return [self.matches, *self.other_draws]


Members = Sequence[Sequence[View]]


def choose(members: Members, by_worth: bool = True, whole_set: bool = True) -> list[int]:
    """Return the index of the member to use for each image. One that failed on an image comes last.

    The result that adds least to the set's AP is taken. The stored results of `auto`'s first
    version go by the lowest image score instead, without `by_worth`.
    """
    mixtures = [_lowest(members, [[view.score for view in views] for views in members])]
    for _ in range(_REPRICINGS if by_worth else 0):  # each choice moves the prices
        prices = Prices.of(_matches(members, mixtures[-1]))
        contributions = [_ap_contributions(prices, views) for views in members]
        mixtures.append(_lowest(members, contributions))
    if not whole_set:
        return list(mixtures[-1])

    @cache
    def ap(chosen: tuple[int, ...]) -> float:
        return average_precision(_matches(members, chosen))

    # AP is no sum over images, so one member alone may still do better.
    single_members = [
        (index,) * len(views)
        for index, views in enumerate(members)
        if not any(view.failed for view in views)
    ]
    mixture = min(mixtures, key=ap)
    alone = min(single_members, key=ap, default=mixture)
    return list(alone if ap(mixture) > ap(alone) - 1e-6 else mixture)


def _lowest(members: Members, measures: ArrayLike) -> tuple[int, ...]:
    """Return the member with the lowest of the (members, images) `measures` per image. The first wins a tie."""
    failed = [[view.failed for view in views] for views in members]
    return tuple(np.lexsort(np.array([measures, failed]), axis=0)[0].tolist())


def _matches(members: Members, chosen: Sequence[int]) -> list[Matches]:
    return [draw for image, member in enumerate(chosen) for draw in members[member][image].draws]


def _ap_contributions(prices: Prices, views: Sequence[View]) -> np.ndarray:
    """Estimate what each image adds to the set's AP, as the mean over its draws."""
    counts = np.array([len(view.draws) for view in views])
    by_draw = prices.worth([draw for view in views for draw in view.draws])
    return np.add.reduceat(by_draw, counts.cumsum() - counts) / counts
