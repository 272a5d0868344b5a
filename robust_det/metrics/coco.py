"""Computes COCO's 12 figures, equal to pycocotools', from one image at a time."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from robust_det.core.instances import Instances, least_confident, to_numpy
from robust_det.data.text import reading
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
_AT_50 = 0  # in THRESHOLDS
_AT_75 = 5
_MOST_PAIRS = 100_000  # of a detection and an object, in the images that are matched at once
_BITS_SET = np.array([bits.bit_count() for bits in range(1 << len(THRESHOLDS))])


def id_order(ids: Sequence[int | str]) -> list[int]:
    """Return the images' positions sorted by id, which is how pycocotools ranks equal scores."""
    return sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))


def mean_average_precision(
    predictions: Sequence[Mapping[str, ArrayLike]],
    targets: Sequence[Mapping[str, ArrayLike]],
    max_detections: int = MAX_DETECTIONS,
) -> dict[str, float | None]:
    """Compute COCO's 12 figures, as fractions. A figure is None if there is no object of its size.

    Args:
        predictions: for each image, `boxes` (xyxy), `labels` and `scores`, as `predict` returns them.
        targets: for each image, `boxes` and `labels`, and perhaps `iscrowd` and `area`. Where they
            are predictions too, the confident ones count.
        max_detections: how many detections count per class and image.

    Examples:
        >>> mean_average_precision(detector.predict(attacked), y)["AP"]
    """
    if isinstance(predictions, Mapping) or len(predictions) != len(targets):
        raise ValueError(
            "give a list of predictions and a list of targets, with one for each image"
        )
    metrics = CocoMetrics(max_detections)
    for index, (detections, truth) in enumerate(zip(predictions, targets, strict=True)):
        with reading(f"image {index}"):
            objects = _read_instances(truth, ("boxes", "labels"))
            if objects.scores is not None:
                objects = objects[objects.scores >= least_confident(objects.scores)]
            metrics.add(_read_instances(detections, ("boxes", "labels", "scores")), objects)
    return metrics.figures()


def _read_instances(given: object, needed: Sequence[str]) -> Instances[np.ndarray]:
    """Check a caller's dict of boxes, which must have the `needed` keys, and convert it."""
    if not isinstance(given, Mapping) or not given.keys() >= set(needed):
        raise ValueError(f"expected a dict with {', '.join(needed)}")
    names = "labels", "scores", "area", "iscrowd"
    columns = [
        None if given.get(name) is None else to_numpy(given[name]).reshape(-1) for name in names
    ]
    boxes = given["boxes"]
    if hasattr(boxes, "format"):  # torchvision's BoundingBoxes, which need not be corners
        from robust_det.core.targets import corner_boxes

        boxes = corner_boxes(boxes)
    boxes = to_numpy(boxes).reshape(-1, 4)
    present = [column for column in columns if column is not None]
    if any(len(column) != len(boxes) for column in present):
        raise ValueError(
            f"it has {len(boxes)} boxes; give one label, score, area or crowd flag per box"
        )
    if not all(np.isfinite(column).all() for column in (boxes, *present)):
        raise ValueError("it holds NaN or infinity")
    if "scores" not in given and (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError("a box is inverted; boxes are x1, y1, x2, y2")
    return Instances.from_arrays(boxes, *columns)  # type: ignore[arg-type]


class CocoMetrics:
    """An accumulator for images in `id_order`. It keeps their matches, and the boxes of the last few.

    Args:
        max_detections: how many detections count per class and image. It takes the place of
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

    def add(self, detections: Instances[np.ndarray], truth: Instances[np.ndarray]) -> None:
        """Add the next image's detections and ground truth."""
        self._waiting.append((detections, truth))
        self._pairs += len(detections) * (1 + len(truth) + len(truth.crowd_labels))
        if self._pairs > _MOST_PAIRS:
            self._match_waiting()

    def figures(self) -> dict[str, float | None]:
        """Return the figures in `NAMES` as fractions. A figure is None if there is no object of its size."""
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
        """Match all waiting images at once, since on one image NumPy's overhead exceeds its work."""
        detections, truth = map(_as_one_image, zip(*self._waiting, strict=True))
        ranks = class_ranks(detections)
        bits = match_by_area(detections, truth, ranks >= self.max_detections, _AREA_RANGES)
        labels = detections.labels // len(self._waiting)
        objects = truth.labels // len(self._waiting)
        for size, size_bits, counted in zip(_SIZES, bits, within(truth, _AREA_RANGES), strict=True):
            self._matches[size].append(
                Matches(labels, detections.scores, size_bits, objects[counted])
            )
        self._ranks.append(ranks)
        self._waiting = []
        self._pairs = 0

    def _recall(self, matches: list[Matches], cap: int) -> float:
        """Compute the mean recall over classes and thresholds, from the best `cap` per class and image."""
        labels, _, bits, objects = map(np.concatenate, zip(*matches, strict=True))
        hit_bits = bits % (1 << IGNORED_SHIFT)
        rows = np.flatnonzero((hit_bits > 0) & (np.concatenate(self._ranks) < cap))
        hits = _BITS_SET[hit_bits[rows]]
        classes, counts = np.unique(objects, return_counts=True)
        recalls = np.bincount(classes.searchsorted(labels[rows]), hits, len(classes)) / counts
        return float(recalls.mean()) / len(THRESHOLDS)


def _as_one_image(images: Sequence[Instances[np.ndarray]]) -> Instances[np.ndarray]:
    """Merge images into one. Labels become `label * images + index`, so nothing matches across images."""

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
