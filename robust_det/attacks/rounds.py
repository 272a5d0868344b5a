"""What each round of an attack does, and when an attack that runs until it converges may stop.

A round is decided by the attacker's view of the earlier rounds alone. So it comes out the same in
every worker, and after any interruption.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from robust_det.core.defaults import NOTICEABLE_AP
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import THRESHOLDS, Matches
from robust_det.metrics.prices import Prices
from robust_det.metrics.selection import View, choose

History = Sequence[Mapping[int, View]]
"""For each finished round, the attacker's view of every image that it attacked without an error."""
Choice = Mapping[int, int]
"""For each image, the round whose result stands."""

TELLING_STEPS = 20  # a shorter round that gains nothing does not show that a longer one would not
_NEGLIGIBLE_AP = 0.002


@dataclass(frozen=True)
class Round:
    """One pass of an attack over a set of images.

    Args:
        index: counted from 0.
        lessons: what `run` gets as `batch.lessons`.
        images: the images to attack, or None for all.
        choices: only in the closing round of an attack that runs until it converges, which attacks
            nothing. It has the choice that stood after 0, 1, ... steps. The last is the result.
        converged: in that round, whether AP had stopped falling.
    """

    index: int = 0
    lessons: object = None
    images: frozenset[int] | None = None
    choices: Sequence[Choice] = ()
    converged: bool | None = None

    def attacks(self, image: int) -> bool:
        return not self.choices and (self.images is None or image in self.images)


def matches_of(views: Mapping[int, View]) -> list[Matches]:
    return [draw for view in views.values() for draw in view.draws]


def converging_round(history: History, steps_by_round: Sequence[int]) -> Round:
    """Return the next round of an attack that goes on until the set's AP stops falling.

    Round 0 has scored the clean images, and round 1 has attacked them all. After the last of
    `steps_by_round` comes the closing round.
    """
    choices = _choices(history)
    best = _views(history, choices[-1])
    prices = Prices.of(matches_of(best))
    index = len(history)
    if index == 2:
        return Round(index, prices)

    before = _views(history, choices[-2])
    ap = average_precision(matches_of(best))
    gain = average_precision(matches_of(before)) - ap
    has_levelled_off = gain < NOTICEABLE_AP and steps_by_round[index - 1] >= TELLING_STEPS
    is_over = has_levelled_off or ap < _NEGLIGIBLE_AP
    images = frozenset() if is_over else _can_still_lose(best, before, prices)
    if index < len(steps_by_round):
        return Round(index, prices, images)

    choices_by_step = [choices[0]]
    for views, steps, choice in zip(history, steps_by_round, choices, strict=True):
        if views and steps:
            choices_by_step += [choices_by_step[-1]] * (steps - 1) + [choice]
    return Round(index, choices=choices_by_step, converged=not images)


def _choices(history: History) -> list[Choice]:
    """Return the choice that left the lowest AP after each round. That AP never rises."""
    images = list(history[1])
    choices: list[Choice] = [dict.fromkeys(images, 0), dict.fromkeys(images, 1)]
    for index, views in enumerate(history[2:], 2):
        choice = choices[-1]
        if views:
            rivals = [{**choice, **dict.fromkeys(views, index)}, choice]
            winners = choose([list(_views(history, rival).values()) for rival in rivals])
            choice = {
                image: rivals[winner][image] for image, winner in zip(images, winners, strict=True)
            }
        choices.append(choice)
    return choices


def _views(history: History, choice: Choice) -> dict[int, View]:
    return {image: history[index][image] for image, index in choice.items()}


def _can_still_lose(
    best: Mapping[int, View], before: Mapping[int, View], prices: Prices
) -> frozenset[int]:
    """Return the images with true positives that count, or whose false positives are still rising."""
    of_hits = replace(prices, costs=np.zeros_like(prices.costs))
    of_false = replace(prices, gains=np.zeros_like(prices.gains))
    rise_of_false = _ap_contributions(before, of_false) - _ap_contributions(best, of_false)
    at_stake = _ap_contributions(best, of_hits) + rise_of_false.clip(min=0)
    # Together, the images that are left out have a negligible AP at stake.
    is_open = at_stake > _NEGLIGIBLE_AP / len(best)
    if is_open.any():  # an empty scene may need many steps for its first false positive
        is_open |= [len(view.matches.objects) == 0 for view in best.values()]
    return frozenset(image for image, wanted in zip(best, is_open, strict=True) if wanted)


def _ap_contributions(views: Mapping[int, View], prices: Prices) -> np.ndarray:
    """Estimate what each image adds to the set's AP, over all the draws of a random model."""
    by_draw = zip(*(view.draws for view in views.values()), strict=True)
    classes = np.unique(np.concatenate([view.matches.objects for view in views.values()]))
    return np.sum([prices.worth(draw) for draw in by_draw], 0) / (len(THRESHOLDS) * len(classes))
