"""A 95% interval for the AP of the population that the images were drawn from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robust_det.metrics.ap import average_precision, class_ap, mean_ap
from robust_det.metrics.matching import Matches

RESAMPLES = 200


class Interval(NamedTuple):
    low: float
    high: float
    bias: float
    samples: np.ndarray


def interval(matches: Sequence[Matches], seed: int) -> Interval | None:
    if sum(len(each.objects) > 0 for each in matches) < 2:
        return None
    random = np.random.default_rng(seed % 2**64)
    samples = mean_ap(class_ap(matches, resample(len(matches), random)))
    low, high = np.percentile(samples, [2.5, 97.5]).tolist()
    return Interval(low, high, float(samples.mean()) - average_precision(matches), samples)


def leans_high(interval: Interval) -> bool:
    return interval.bias >= 0.01


def resample(images: int, random: np.random.Generator, count: int = RESAMPLES) -> np.ndarray:
    """(images, count): how often each image is drawn in each bootstrap resample."""
    weights = np.empty((images, count), np.float32)
    for column in weights.T:
        column[:] = np.bincount(random.integers(images, size=images), minlength=images)
    return weights
