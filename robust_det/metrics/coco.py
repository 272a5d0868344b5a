"""COCO's 12 figures, equal to pycocotools', from one image at a time."""

from collections.abc import Sequence

import numpy as np

from robust_det.core.instances import Instances
from robust_det.metrics.ap import class_ap
from robust_det.metrics.matching import (
    IGNORED_SHIFT,
    MAX_DETECTIONS,
    THRESHOLDS,
    Matches,
    areas_of,
    class_ranks,
    image_indices,
    match_by_area,
    within,
)

NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")

_SIZES = ("", "s", "m", "l")  # as the names end
_AREA_RANGES = np.array([[0, 1e5], [0, 32], [32, 96], [96, 1e5]]) ** 2
_AT_50, _AT_75 = 0, 5  # in THRESHOLDS
_MOST_PAIRS = 100_000  # of a detection and an object, in the images that are matched at once
_BITS_SET = np.array([bits.bit_count() for bits in range(1 << len(THRESHOLDS))])


def id_order(ids: Sequence[int | str]) -> list[int]:
    """The positions of the images by id, which is how pycocotools ranks equal scores."""
    return sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))


class CocoMetrics:
    """Gathers images in `id_order`. It keeps their matches, and the boxes of the last few.

    Args:
        max_detections: how many detections of a class count in an image. It takes the place of
            COCO's 100 in every figure, "AR100" included.

    Examples:
        >>> truth = Instances.from_arrays([[0, 0, 8, 8]], [1])
        >>> metrics = CocoMetrics()
        >>> metrics.add(Instances.from_arrays([[0, 0, 8, 8]], [1], scores=[0.9]), truth)
        >>> metrics.figures()["AP"]
        1.0
    """

    def __init__(self, max_detections: int = MAX_DETECTIONS) -> None:
        if max_detections < 1:
            raise ValueError(f"--max-detections must be 1 or more, not {max_detections}")
        self.max_detections = max_detections
        self._matches: dict[str, list[Matches]] = {size: [] for size in _SIZES}
        self._ranks: list[np.ndarray] = []
        self._waiting: list[tuple[Instances[np.ndarray], Instances[np.ndarray]]] = []
        self._pairs = 0

    def add(self, found: Instances[np.ndarray], truth: Instances[np.ndarray]) -> None:
        """The next image's detections and objects."""
        self._waiting.append((found, truth))
        self._pairs += len(found) * (1 + len(truth) + len(truth.crowd_labels))
        if self._pairs > _MOST_PAIRS:
            self._match_waiting()

    def figures(self) -> dict[str, float | None]:
        """As fractions, under `NAMES`. A figure is None where there is no object of its size."""
        if self._waiting:
            self._match_waiting()
        figures: dict[str, float | None] = dict.fromkeys(NAMES)
        for size, matches in self._matches.items():
            per_class = class_ap(matches)
            if not per_class:
                continue
            by_threshold = np.mean(list(per_class.values()), axis=(0, 2))
            figures[f"AP{size}"] = float(by_threshold.mean())
            if size:
                figures[f"AR{size}"] = self._recall(matches, self.max_detections)
            else:
                figures["AP50"] = float(by_threshold[_AT_50])
                figures["AP75"] = float(by_threshold[_AT_75])
                figures["AR1"] = self._recall(matches, 1)
                figures["AR10"] = self._recall(matches, 10)
                figures["AR100"] = self._recall(matches, self.max_detections)
        return figures

    def _match_waiting(self) -> None:
        """All at once, since on one image NumPy's calls cost more than their work."""
        found, truth = map(_as_one_image, zip(*self._waiting, strict=True))
        ranks = class_ranks(found)
        bits = match_by_area(found, truth, ranks >= self.max_detections, _AREA_RANGES)
        labels, objects = (each.labels // len(self._waiting) for each in (found, truth))
        for size, own, counted in zip(_SIZES, bits, within(truth, _AREA_RANGES), strict=True):
            self._matches[size].append(Matches(labels, found.scores, own, objects[counted]))
        self._ranks.append(ranks)
        self._waiting, self._pairs = [], 0

    def _recall(self, matches: list[Matches], cap: int) -> float:
        """The mean over classes and thresholds, from each image's best `cap` of each class."""
        labels, _, bits, objects = map(np.concatenate, zip(*matches, strict=True))
        hit_bits = bits % (1 << IGNORED_SHIFT)
        rows = np.flatnonzero((hit_bits > 0) & (np.concatenate(self._ranks) < cap))
        labels, hits = labels[rows], _BITS_SET[hit_bits[rows]]
        classes, counts = np.unique(objects, return_counts=True)
        recalls = np.bincount(classes.searchsorted(labels), hits, len(classes)) / counts
        return float(recalls.mean()) / len(THRESHOLDS)


def _as_one_image(images: Sequence[Instances[np.ndarray]]) -> Instances[np.ndarray]:
    """Nothing matches across images, since each has its own classes: `label * images + index`."""

    def joined(column: str) -> np.ndarray:
        return np.concatenate([getattr(image, column) for image in images])

    def apart(column: str) -> np.ndarray:
        indices = image_indices([getattr(image, column) for image in images])
        return joined(column).astype(np.int64) * len(images) + indices

    scored = {} if any(image.scores is None for image in images) else {"scores": joined("scores")}
    return Instances(
        joined("boxes"),
        apart("labels"),
        areas=np.concatenate([areas_of(image) for image in images]),
        crowd_boxes=joined("crowd_boxes"),
        crowd_labels=apart("crowd_labels"),
        **scored,
    )
