"""Decides when an image counts as broken, and counts the images that survive each eps."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from scipy.special import bdtr

from robust_det.core.specs import LEVELS, whole_levels

Ending = Literal[
    "broken", "never_broke", "wrong_when_clean", "without_objects", "unconfirmed", "failed"
]
""""unconfirmed" is an image that the search broke, and that was not broken when it was scored."""


class ImageEps(Struct):
    image: str
    ending: Ending
    eps: float | None = None  # the largest change of a pixel in the image that broke it


class Survival(Struct, kw_only=True):
    """The smallest eps that breaks each image. The median and the curve cover "broken" and "never_broke"."""

    success: str  # in words
    threshold: float
    share: float
    max_eps: float
    median: float | None  # None where it is over max_eps, or no image counts
    median_interval: list[float | None] | None  # at 95%; None for a bound over max_eps
    survival: list[float]  # the share that is not yet broken at 0, 1, ... levels of 255
    broken: int = 0
    never_broke: int = 0
    wrong_when_clean: int = 0
    without_objects: int = 0
    unconfirmed: int = 0
    failed: int = 0
    images: list[ImageEps]


def must_lose(objects: int, share: float) -> int:
    """Return how many of the objects found on the clean image must be lost for it to count as broken."""
    return max(math.ceil(share * objects - 1e-9), 1)


def is_broken(before: np.ndarray, after: np.ndarray, share: float) -> bool:
    """Check whether an image is broken, given which objects are found before and after the attack."""
    return int((before & ~after).sum()) >= must_lose(int(before.sum()), share)


def survival(images: Sequence[ImageEps], threshold: float, share: float, most: float) -> Survival:
    """Summarise each image's smallest eps. A broken image counts as broken at every larger budget too."""
    at_stake = [image for image in images if image.ending in ("broken", "never_broke")]
    budgets = np.sort([math.inf if image.eps is None else image.eps for image in at_stake])
    steps = range(whole_levels(most) + 1) if at_stake else ()

    def at(rank: int) -> float | None:
        return float(budgets[rank]) if at_stake and budgets[rank] < math.inf else None

    # The median lies between two order statistics as often as a fair coin says.
    outside = int((bdtr(np.arange(len(budgets)), len(budgets), 0.5) <= 0.025).sum())
    amount = {0.0: "at least one", 1.0: "all"}.get(share, f"at least {100 * share:.3g}%")
    return Survival(
        success=(
            f"the model loses {amount} of the objects that it finds on the clean image, "
            f"with their class, a score of {threshold:g} and an IoU of 0.5"
        ),
        threshold=threshold,
        share=share,
        max_eps=most,
        median=at((len(budgets) - 1) // 2),
        median_interval=[at(outside - 1), at(-outside)] if outside else None,
        survival=[float((budgets > (step + 0.5) / LEVELS).mean()) for step in steps],
        images=list(images),
        **Counter[str](image.ending for image in images),
    )
