"""The difference between two results on the same images, with a 95% interval.

Hard images are hard for both, so resampling the images once for both leaves far less noise than two
separate intervals suggest.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from robust_det.metrics.interval import MOST_BIAS, Spread, interval, resample, spread_of
from robust_det.metrics.matching import Matches

_SEED = 0  # the same for every run, or the resamples would not pair up


class Estimate(NamedTuple):
    """One side's figure, and all that a paired interval needs of it."""

    value: float
    samples: np.ndarray  # the figure in each resample; empty if too few images hold objects
    bias: float = 0.0
    spread: Spread | None = None


class Difference(NamedTuple):
    """The second less the first. The bounds are None unless two or more images hold objects."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def exceeds_noise(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def estimate_ap(matches: Sequence[Matches], ap: float) -> Estimate:
    """`matches` are in an order of the images that both sides share."""
    if (bounds := interval(matches, _SEED)) is None:
        return Estimate(ap, np.zeros(0))
    return Estimate(ap, bounds.samples, bounds.bias, spread_of(matches))


def estimate_share(parts: np.ndarray, wholes: np.ndarray) -> Estimate:
    """Of a sum over a sum, such as recall, from each image's counts."""
    total, images = int(wholes.sum()), int(np.count_nonzero(wholes))
    value = float(parts.sum() / max(total, 1))
    if images < 2:
        return Estimate(value, np.zeros(0))
    above, below = np.stack([parts, wholes]) @ resample(len(parts), _SEED)
    samples = above[below > 0] / below[below > 0]
    return Estimate(value, samples, spread=Spread(images, 1.0, math.sqrt(total * images)))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Of several figures on the same images, such as mPC's."""
    values, samples, biases, spreads = zip(*estimates, strict=True)
    return Estimate(float(np.mean(values)), np.mean(samples, 0), float(np.mean(biases)), spreads[0])


def difference(first: Estimate, second: Estimate) -> Difference:
    change, spread = second.value - first.value, first.spread
    # An attack that moves objects out of the frame may leave a resample without any.
    if spread is None or len(first.samples) != len(second.samples):
        return Difference(change)
    deviation = (second.samples - first.samples).std(ddof=1) * spread.widening
    margin = float(stdtrit(spread.images - 1, 0.975) * deviation)
    # If the few objects seen all changed alike, the resamples agree, but others may not change.
    unseen = 3 / spread.size * change
    # The two biases are rough, so their difference widens the interval and never moves it.
    shifts = 0, MOST_BIAS * (second.bias - first.bias)
    low = change - max(shifts) - math.hypot(margin, max(unseen, 0))
    high = change - min(shifts) + math.hypot(margin, min(unseen, 0))
    return Difference(change, max(low, -1.0), min(high, 1.0))
