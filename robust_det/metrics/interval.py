"""A 95% interval for the AP of the population that the images were drawn from.

AP on a sample is biased upward, and with few objects per class the bootstrap sees only part of that. So
the spread comes from the bootstrap, and most of the bias from leaving each hit out of its own
precision. docs/results.md has the reasons, and docs/measurements.md the measured coverage.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, harmonic_mean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from robust_det.metrics.ap import class_ap, mean_ap
from robust_det.metrics.matching import Matches

RESAMPLES = 200
NOTABLE_BIAS = 0.01  # from a point of AP on, the bias is stated beside the figure

# These three were chosen on the simulators of scripts/interval_coverage.py.
_BOOTSTRAP_SHARE = 0.5  # of the bootstrap's bias; it stands in for that of COCO's envelope
_LEAST_BIAS = 0.5  # what the true bias may be, as multiples of the estimate
MOST_BIAS = 1.25
_SEED = 0  # the same for every run, or the resamples would not pair up

Groups = np.ndarray | None
"""The number of each image's video or block of frames, or None where the images are independent."""


class Interval(NamedTuple):
    """A 95% interval for AP, with all values as fractions.

    Args:
        low: at least 0, and at most the sample's AP.
        high: at most 1, and at least the sample's AP.
        bias: about how far the sample's AP lies above the population's.
        samples: the AP of each bootstrap resample that drew an object. The resamples depend on the
            seed and the number of images alone, so two attacks' samples can be compared in pairs.
    """

    low: float
    high: float
    bias: float
    samples: np.ndarray


class Spread(NamedTuple):
    """What the data's size says about how far the resamples can be trusted."""

    groups: int  # the images, videos or blocks of frames that hold objects
    widening: float  # of the resamples' standard deviation
    size: float  # in independent objects


def interval(matches: Sequence[Matches], seed: int, groups: Groups = None) -> Interval | None:
    """Compute a 95% interval for AP, or None unless two or more groups hold objects.

    Args:
        matches: one for each image, in `id_order`.
        seed: the seed of the resamples.
        groups: the images that are resampled together.
    """
    spread = spread_of(matches, groups)
    if spread is None:
        return None
    per_class = class_ap(matches)
    ap = mean_ap(per_class).item()
    samples = mean_ap(class_ap(matches, resample(len(matches), seed, groups=groups)))

    own_hits = ap - _held_out_ap(matches, per_class)
    envelope = _BOOTSTRAP_SHARE * (float(samples.mean()) - ap)
    bias = min(max(own_hits, 0.0) + max(envelope, 0.0), ap)

    margin = float(stdtrit(spread.groups - 1, 0.975) * samples.std(ddof=1) * spread.widening)
    # No resample shows what the sample lacks, so at AP 0 or 1 the spread is nil. The rule of three
    # gives the room that is needed there, toward the middle.
    unseen = 3 / spread.size * (1 - 2 * ap)
    if margin < 1e-9:  # each class is at 0 or 1 in every resample, and needs that room on its own
        shares = np.array([aps.mean() for aps in per_class.values()])
        margin = 3 / spread.size * min(shares.mean(), 1 - shares.mean())
    low = ap - MOST_BIAS * bias - math.hypot(margin, min(unseen, 0))
    high = ap - _LEAST_BIAS * bias + math.hypot(margin, max(unseen, 0))
    return Interval(max(low, 0.0), min(max(high, ap), 1.0), bias, samples)


def spread_of(matches: Sequence[Matches], groups: Groups = None) -> Spread | None:
    """Measure how much independent evidence there is, or return None if it is too little."""
    groups = np.arange(len(matches)) if groups is None else groups
    # A video shows the same objects again and again, so it counts as its fullest frame.
    most_objects: dict[int, Counter[int]] = defaultdict(Counter)
    for group, image in zip(groups.tolist(), matches, strict=True):
        if len(image.objects):
            most_objects[group] |= Counter(image.objects.tolist())
    if len(most_objects) < 2:
        return None
    objects_of_class = Counter[int]()
    groups_of_class = Counter[int]()
    for objects in most_objects.values():
        objects_of_class.update(objects)
        groups_of_class.update(objects.keys())
    # A class seen in one group has much the same AP in every resample, so its spread is missing.
    widening = 1 + fmean(count == 1 for count in groups_of_class.values())
    # An image's objects are neither independent nor fully correlated, so take the geometric mean.
    sizes = [math.sqrt(count * groups_of_class[label]) for label, count in objects_of_class.items()]
    # AP is a mean over the classes, so the rare ones limit what is known of it.
    return Spread(len(most_objects), widening, len(sizes) * harmonic_mean(sizes))


def resample(images: int, seed: int, count: int = RESAMPLES, groups: Groups = None) -> np.ndarray:
    """Draw bootstrap resamples, as an (images, count) array of how often each image is in each."""
    if groups is not None:
        return resample(groups.max() + 1, seed, count)[groups]
    random = np.random.default_rng(seed % 2**32)
    weights = np.empty((images, count), np.float32)
    for column in weights.T:
        column[:] = np.bincount(random.integers(images, size=images), minlength=images)
    return weights


def _held_out_ap(matches: Sequence[Matches], per_class: dict[int, np.ndarray]) -> float:
    """Compute AP with the precision at each hit taken from the detections above it."""
    # Nothing is above a class's first detection. The root of AP at that threshold stands in: it is
    # the precision of a detector whose precision and recall are equal.
    first = np.sqrt(np.mean(list(per_class.values()), axis=(0, 2)))

    def precision(true: np.ndarray, counted: np.ndarray, threshold: int) -> np.ndarray:
        above = counted - 1
        return np.where(above > 0, (true - 1) / np.maximum(above, 1), first[threshold])

    return mean_ap(class_ap(matches, precision=precision)).item()


# Hard images are hard for both of two results, so resampling the images once for both leaves far less
# noise in their difference than two separate intervals suggest.
class Estimate(NamedTuple):
    """One of two figures to compare, with all that a paired interval needs."""

    value: float
    samples: np.ndarray  # the figure in each resample; empty if too few images hold objects
    bias: float = 0.0
    spread: Spread | None = None


class Difference(NamedTuple):
    """The second figure minus the first. The bounds are None unless two or more images hold objects."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def exceeds_noise(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def estimate_ap(matches: Sequence[Matches], ap: float, groups: Groups = None) -> Estimate:
    """Resample AP for a paired comparison. Both results must list their `matches` in the same order."""
    if (bounds := interval(matches, _SEED, groups)) is None:
        return Estimate(ap, np.zeros(0))
    return Estimate(ap, bounds.samples, bounds.bias, spread_of(matches, groups))


def estimate_share(parts: np.ndarray, wholes: np.ndarray, groups: Groups = None) -> Estimate:
    """Resample a ratio of two sums, such as recall, from each image's counts."""
    if groups is not None:
        parts = np.bincount(groups, parts)
        wholes = np.bincount(groups, wholes)
    total = int(wholes.sum())
    images = int(np.count_nonzero(wholes))
    value = float(parts.sum() / max(total, 1))
    if images < 2:
        return Estimate(value, np.zeros(0))
    above, below = np.stack([parts, wholes]) @ resample(len(parts), _SEED)
    samples = above[below > 0] / below[below > 0]
    return Estimate(value, samples, spread=Spread(images, 1.0, math.sqrt(total * images)))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Average several figures on the same images, as mPC does."""
    values, samples, biases, spreads = zip(*estimates, strict=True)
    return Estimate(float(np.mean(values)), np.mean(samples, 0), float(np.mean(biases)), spreads[0])


def difference(first: Estimate, second: Estimate) -> Difference:
    """Subtract the first figure from the second, with a 95% interval from their paired resamples."""
    change = second.value - first.value
    spread = first.spread
    # An attack that moves objects out of the frame may leave a resample without any.
    if spread is None or len(first.samples) != len(second.samples):
        return Difference(change)
    deviation = (second.samples - first.samples).std(ddof=1) * spread.widening
    margin = float(stdtrit(spread.groups - 1, 0.975) * deviation)
    # If the few objects seen all changed alike, the resamples agree, but others may not change.
    unseen = 3 / spread.size * change
    # The two biases are rough, so their difference widens the interval and never moves it.
    shifts = 0, MOST_BIAS * (second.bias - first.bias)
    low = change - max(shifts) - math.hypot(margin, max(unseen, 0))
    high = change - min(shifts) + math.hypot(margin, min(unseen, 0))
    return Difference(change, max(low, -1.0), min(high, 1.0))
