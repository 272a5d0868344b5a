"""Which member of a suite each image's result is taken from."""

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


Members = Sequence[Sequence[View]]


def choose(members: Members, version: int, whole_set: bool = True) -> list[int]:
    """For each image, a member's position. One that failed on an image is its last choice.

    Version 1 takes the lowest image score, and version 2 the lowest worth at the set's prices.
    """
    mixtures = [_lowest(members, [[view.score for view in views] for views in members])]
    for _ in range(_REPRICINGS if version > 1 else 0):  # each choice moves the prices
        prices = Prices.of(_matches(members, mixtures[-1]))
        worth = [prices.worth([view.matches for view in views]) for views in members]
        mixtures.append(_lowest(members, worth))
    if not whole_set:
        return list(mixtures[-1])

    @cache
    def ap(chosen: tuple[int, ...]) -> float:
        return average_precision(_matches(members, chosen))

    # AP is no sum over images, so one member alone may still do better.
    sound = [n for n, views in enumerate(members) if not any(view.failed for view in views)]
    mixture = min(mixtures, key=ap)
    alone = min(((n,) * len(mixture) for n in sound), key=ap, default=mixture)
    return list(alone if ap(mixture) > ap(alone) - 1e-6 else mixture)


def _lowest(members: Members, measures: ArrayLike) -> tuple[int, ...]:
    """`measures` are (members, images). Of equals, the first member is taken."""
    failed = [[view.failed for view in views] for views in members]
    return tuple(np.lexsort(np.array([measures, failed]), axis=0)[0].tolist())


def _matches(members: Members, chosen: Sequence[int]) -> list[Matches]:
    return [members[n][image].matches for image, n in enumerate(chosen)]
