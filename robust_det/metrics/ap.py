"""Computes COCO's AP from matches, for many weightings of the images at once."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from robust_det.metrics.matching import IGNORED_SHIFT, THRESHOLDS, Matches, image_indices

_RECALLS = np.linspace(0, 1, 101)
_ALWAYS_IGNORED = ((1 << len(THRESHOLDS)) - 1) << IGNORED_SHIFT

Precision = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
"""Precision at each hit, from the hits and the detections down to it, and a threshold's index."""


def _precision(true: np.ndarray, counted: np.ndarray, _threshold: int) -> np.ndarray:
    return true / np.maximum(counted, 1)


def average_precision(matches: Sequence[Matches]) -> float:
    """Compute COCO's AP@[.5:.95] for images in `id_order`, or 0.0 if they hold no object."""
    return float(mean_ap(class_ap(matches)).sum())


def class_ap(
    matches: Sequence[Matches], weights: np.ndarray | None = None, precision: Precision = _precision
) -> dict[int, np.ndarray]:
    """Compute each class's AP as (thresholds, resamples), with NaN where a resample has none of its objects.

    Args:
        matches: one for each image, in `id_order`.
        weights: (images, resamples), how often each image is drawn in each resample. Without
            them there is one resample, and the figures are pycocotools'.
        precision: another estimate of precision than COCO's.
    """
    if not matches:
        return {}
    if weights is None:
        weights = np.ones((len(matches), 1))
    labels, scores, bits, objects = map(np.concatenate, zip(*matches, strict=True))
    images = image_indices([image.labels for image in matches])
    object_images = image_indices([image.objects for image in matches])
    matters = bits != _ALWAYS_IGNORED
    labels, scores, bits, images = (column[matters] for column in (labels, scores, bits, images))

    per_class = {}
    for label in np.unique(objects).tolist():
        rows = np.flatnonzero(labels == label)
        ranked = rows[np.argsort(-scores[rows], kind="stable")]
        counts = weights[object_images[objects == label]].sum(0, dtype=np.int64)
        ap = _one_class(images[ranked], bits[ranked], weights, np.maximum(counts, 1), precision)
        per_class[label] = np.where(counts > 0, ap, np.nan)
    return per_class


def mean_ap(per_class: dict[int, np.ndarray]) -> np.ndarray:
    """Return the mean AP of each resample, leaving out those that drew no object at all."""
    if not per_class:
        return np.zeros(0)
    table = np.stack([ap.mean(0) for ap in per_class.values()])
    has_objects = ~np.isnan(table).all(0)
    return np.nanmean(table[:, has_objects], axis=0)


def _one_class(
    images: np.ndarray,
    bits: np.ndarray,
    weights: np.ndarray,
    objects: np.ndarray,
    precision: Precision,
) -> np.ndarray:
    """Compute one class's AP as (thresholds, resamples), from its detections in order of score."""
    ap = np.zeros((len(THRESHOLDS), len(objects)))
    ever_hit = np.flatnonzero(bits % (1 << IGNORED_SHIFT))
    if not len(ever_hit):
        return ap

    # Precision is needed at the hits alone, and most detections are false at every threshold.
    notable = np.flatnonzero(bits[: ever_hit[-1] + 1])
    ranks = _running_totals(images, weights, notable)
    copies = weights[images[notable]]
    bits = bits[notable]
    recall_steps, starts = _recall_steps(objects)

    for threshold in range(len(THRESHOLDS)):
        hits = np.flatnonzero(bits >> threshold & 1)
        if not len(hits):
            continue
        counted = ranks[hits]
        ignored = np.flatnonzero(bits >> (threshold + IGNORED_SHIFT) & 1)
        if len(ignored):
            skipped = copies[ignored].cumsum(0)
            first = hits.searchsorted(ignored[0])
            counted[first:] -= skipped[ignored.searchsorted(hits[first:]) - 1]

        true = copies[hits].cumsum(0)
        curve = precision(true, counted, threshold)
        envelope = np.maximum.accumulate(curve[::-1], axis=0)[::-1]
        reached = recall_steps.take(true.astype(np.intp) + starts)
        reached[1:] -= reached[:-1]
        ap[threshold] = np.einsum("hr,hr->r", envelope, reached)
    return ap / len(_RECALLS)


def _running_totals(images: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Compute `weights[images].cumsum(0)[rows]` without building the (detections, resamples) array."""
    bounds = np.concatenate([[0], rows + 1])
    ones = np.ones(bounds[-1], weights.dtype)
    runs = sparse.csr_array((ones, images[: bounds[-1]], bounds), (len(rows), len(weights)))
    return (runs @ weights).cumsum(0)


def _recall_steps(objects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tabulate how many of the 101 recall levels each hit count reaches, and each resample's row offset."""
    totals, rows = np.unique(objects, return_inverse=True)
    recalls = np.arange(totals[-1] + 1) / totals[:, None]
    steps = _RECALLS.searchsorted(recalls, "right").astype(np.float32)
    return steps.ravel(), rows * steps.shape[1]
