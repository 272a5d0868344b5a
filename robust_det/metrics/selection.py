"""Which member of a suite each image's result is taken from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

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
    mixtures = [_lowest(members, lambda view: view.score)]
    for _ in range(_REPRICINGS if version > 1 else 0):  # each choice moves the prices
        prices = Prices.of(_matches(members, mixtures[-1]))
        mixtures.append(_lowest(members, lambda view: prices.worth(view.matches)))  # noqa: B023
    if not whole_set:
        return mixtures[-1]

    def ap(chosen: Sequence[int]) -> float:
        return average_precision(_matches(members, chosen))

    # AP is no sum over images, so one member alone may still do better.
    sound = [n for n, views in enumerate(members) if not any(view.failed for view in views)]
    mixture = min(mixtures, key=ap)
    alone = min(([n] * len(mixture) for n in sound), key=ap, default=mixture)
    return alone if ap(mixture) > ap(alone) - 1e-6 else mixture


def _lowest(members: Members, measure: Callable[[View], float]) -> list[int]:
    ranked = (
        [(view.failed, measure(view)) for view in views] for views in zip(*members, strict=True)
    )
    return [ranks.index(min(ranks)) for ranks in ranked]


def _matches(members: Members, chosen: Sequence[int]) -> list[Matches]:
    return [members[n][image].matches for image, n in enumerate(chosen)]
