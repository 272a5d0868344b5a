"""Prices: how much a data set's AP gains from one more hit, and loses to one more false positive.

Take one class at one IoU threshold, with `rank` and `hits` counted down to each hit. A false positive
lowers the precision of every hit below it by `hits / (rank (rank + 1))`. A hit adds its own precision,
and raises that of every hit below it by `(rank - hits) / (rank (rank + 1))`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit, logit

from robust_det.core.instances import Instances
from robust_det.core.shapes import IouType
from robust_det.metrics.matching import IGNORED_SHIFT, THRESHOLDS, Matches, image_indices, matched

STEP = 0.125
LOGITS = np.arange(-10, 14 + STEP, STEP)
"""The scores at which prices are tabulated."""

_BLUR = 0.375  # logits
_POOLED = 10  # a class counts as if it also had so many objects of the average class
_ASSUMED = 5  # and the set as if it also had so many, with scores of every size


@dataclass(frozen=True, eq=False)
class Prices:
    """The change in a data set's AP per hit and per false positive. `from_predictions` builds it.

    Args:
        gains, costs: (classes, thresholds, logits). The last class stands for all without objects.

    Examples:
        >>> prices = Prices.from_predictions(detector.predict(attacked), y)
        >>> attacked = APDescent(detector, eps=4 / 255).generate(x, y, prices=prices)
    """

    gains: np.ndarray
    costs: np.ndarray

    @classmethod
    def from_predictions(
        cls,
        predictions: Sequence[Mapping[str, ArrayLike]],
        targets: Sequence[Mapping[str, ArrayLike]],
        iou_type: IouType = "bbox",
    ) -> "Prices":
        """Compute prices from a whole set's detections, ideally on attacked images, and its targets."""
        read = partial(Instances.from_dict, with_shapes=iou_type != "bbox")
        pairs = zip(map(read, predictions), map(read, targets), strict=True)
        return cls.of([matched(*pair, iou_type=iou_type) for pair in pairs])

    @classmethod
    def of(cls, matches: Sequence[Matches]) -> "Prices":
        """Compute the prices from a set's matches, by the formulas in this module's docstring."""
        labels = [np.zeros(0, np.int64), *(image.objects for image in matches)]
        objects = np.append(np.bincount(np.concatenate(labels)), 0)
        hits, false = _smoothed(_histograms(matches, len(objects)), objects)
        count = objects.clip(min=1)[:, None, None]

        hits_down_to = 1 + _above(hits) * (count - 1) / count  # no object is above itself
        rank = hits_down_to + _above(false)
        change = hits / (rank * (rank + 1))
        costs = _below(change * hits_down_to)
        gains = hits_down_to / rank + _below(change * (rank - hits_down_to))

        # Under the model's own threshold a hit is gone. The lowest score seen tells where that is.
        lowest = min((image.scores.min() for image in matches if len(image.scores)), default=0)
        gains *= expit((LOGITS - _logits(np.array(lowest))) / 0.1)
        weights = (objects > 0)[:, None, None] / count
        return cls(gains * weights, costs * weights)

    def blurred(self, width: float) -> "Prices":
        """Smooth the prices, so that a gradient sees what lies within `width` logits."""
        return Prices(_blurred(self.gains, width), _blurred(self.costs, width))

    def worth(self, matches: Sequence[Matches]) -> np.ndarray:
        """Return what each image adds to the set's AP, up to a factor: its gains minus its costs."""
        labels, bins, bits = _detections(matches, len(self.gains))
        contributions = -self.costs.sum(1)[labels, bins]  # most are false at every threshold
        rows = np.flatnonzero(bits)
        hit, false = _outcomes(bits[rows])
        places = labels[rows], slice(None), bins[rows]
        contributions[rows] = (hit * self.gains[places] - false * self.costs[places]).sum(1)
        return np.bincount(
            image_indices([image.bits for image in matches]), contributions, len(matches)
        )


def _detections(matches: Sequence[Matches], classes: int) -> tuple[np.ndarray, ...]:
    """Return every detection's class and score as indices into the tables, and its match bits."""
    nothing = Matches(*[np.zeros(0, np.int32)] * 4)
    labels, scores, bits, _ = map(np.concatenate, zip(nothing, *matches, strict=True))
    return labels.clip(max=classes - 1), _bins(scores), bits


def _histograms(matches: Sequence[Matches], classes: int) -> np.ndarray:
    """Count hits and false positives as (2, classes, thresholds, logits). Whole counts sum alike in any order."""
    labels, bins, bits = _detections(matches, classes)
    places = labels * len(LOGITS) + bins
    size = classes * len(LOGITS)
    counts = [
        [np.bincount(places, weights, size) for weights in kind.T] for kind in _outcomes(bits)
    ]
    return np.reshape(counts, (2, len(THRESHOLDS), classes, -1)).swapaxes(1, 2).astype(float)


def _smoothed(counts: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Blend each class with the average one, since a rare class's few detections predict little."""
    bell = np.exp(-0.5 * (LOGITS / 3) ** 2)
    assumed = np.array([0.5, 1])[:, None, None] * bell / bell.sum()
    average = (counts[:, objects > 0].sum(1) + _ASSUMED * assumed) / (objects.sum() + _ASSUMED)
    share = (objects / (objects + _POOLED))[:, None, None]
    return _blurred((counts + _POOLED * average[:, None]) * share, _BLUR)


def _outcomes(bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (detections, thresholds) masks of the hits and of the false positives."""
    masks = 1 << np.arange(len(THRESHOLDS), dtype=np.int32)
    hit, ignored = (bits[:, None] & (masks << start) != 0 for start in (0, IGNORED_SHIFT))
    return hit, ~(hit | ignored)


def _logits(scores: np.ndarray) -> np.ndarray:
    return logit(scores.clip(1e-9, 1 - 1e-9)).clip(LOGITS[0], LOGITS[-1])


def _bins(scores: np.ndarray) -> np.ndarray:
    return np.rint((_logits(scores) - LOGITS[0]) / STEP).astype(np.int64)


def _blurred(table: np.ndarray, width: float) -> np.ndarray:
    return gaussian_filter1d(table, width / STEP, mode="nearest")


def _below(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum(-1) - counts / 2


def _above(counts: np.ndarray) -> np.ndarray:
    return counts.sum(-1, keepdims=True) - _below(counts)
