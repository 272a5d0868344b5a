"""AP from stored matches, for many resamples of the images at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from robust_det.evaluation.matching import IGNORED_SHIFT, THRESHOLDS, Truth

RESAMPLES = 500
_RECALLS = np.linspace(0, 1, 101)


class Matches(NamedTuple):
    """One image's detections, with the bits from `matching.match`."""

    labels: np.ndarray
    scores: np.ndarray
    bits: np.ndarray


def resample(images: int, seed: int, count: int = RESAMPLES) -> np.ndarray:
    """(images, count): how often each image is drawn in each resample."""
    draws = np.random.default_rng(seed).integers(images, size=(count, images))
    return np.stack([np.bincount(draw, minlength=images) for draw in draws], axis=1).astype(
        np.float32
    )


def class_ap(
    truths: Sequence[Truth], matches: Sequence[Matches], weights: np.ndarray | None = None
) -> dict[int, np.ndarray]:
    """Each class's AP as (thresholds, resamples), NaN where a resample has none of its objects.

    With no weights this is pycocotools' figure, for images in `id_order`.
    """
    weights = np.ones((len(truths), 1), np.float32) if weights is None else weights
    real = [truth.labels[~truth.crowd] for truth in truths]
    object_labels, object_images = np.concatenate(real), _owners(real)
    labels, scores, bits = map(np.concatenate, zip(*matches, strict=True))
    order = np.argsort(-scores, kind="stable")
    labels, bits, images = (
        labels[order],
        bits[order],
        _owners([each.labels for each in matches])[order],
    )
    result = {}
    for label in np.unique(object_labels).tolist():
        objects = weights[object_images[object_labels == label]].sum(0, dtype=np.float64)
        mine = labels == label
        result[label] = np.where(
            objects > 0, _ap(images[mine], bits[mine], weights, objects.clip(1)), np.nan
        )
    return result


def mean_ap(per_class: dict[int, np.ndarray]) -> np.ndarray:
    """(resamples,), without those that drew no object at all."""
    if not per_class:
        return np.zeros(0)
    table = np.stack([each.mean(0) for each in per_class.values()])
    return np.nanmean(table[:, ~np.isnan(table).all(0)], axis=0)


def _owners(parts: list[np.ndarray]) -> np.ndarray:
    return np.repeat(np.arange(len(parts)), [len(part) for part in parts])


def _ap(
    images: np.ndarray, bits: np.ndarray, weights: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """Precision is needed at the hits alone, so each run of plain false detections is summed in one product."""
    ap = np.zeros((len(THRESHOLDS), weights.shape[1]))
    notable = np.flatnonzero(bits)
    if not len(notable):
        return ap
    plain = np.flatnonzero(bits[: notable[-1]] == 0)
    runs = (np.ones(len(plain), np.float32), (np.searchsorted(notable, plain), images[plain]))
    own, bits = weights[images[notable]], bits[notable]
    ranks = np.cumsum(
        sparse.csr_matrix(runs, shape=(len(notable), len(weights))) @ weights + own, axis=0
    )
    for level in range(len(THRESHOLDS)):
        hit, ignored = (
            np.flatnonzero(bits >> shift & 1) for shift in (level, level + IGNORED_SHIFT)
        )
        if not len(hit):
            continue
        skipped = np.concatenate([np.zeros_like(own[:1]), own[ignored].cumsum(0)])[
            np.searchsorted(ignored, hit)
        ]
        true = np.cumsum(own[hit], axis=0).T.copy()
        precision = true / np.maximum(ranks[hit] - skipped, 1).T
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        for column, (counts, count) in enumerate(zip(true, objects, strict=True)):
            reached = np.searchsorted(counts.astype(np.float64) / count, _RECALLS)
            ap[level, column] = envelope[column, reached[reached < len(hit)]].sum(dtype=np.float64)
    return ap / len(_RECALLS)
