"""What a detector does at the one score threshold that ships, overall and for each class."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit

from robust_det.metrics.matching import FATES, IGNORED_SHIFT, Changes, Matches, image_indices

_COLUMNS = ("objects", "hits", "false", *FATES, "fabricated")
_TAIL = 0.025
_CURVE_POINTS = 50
Bounds = list[float]


class Rates(Struct, kw_only=True):
    """A figure is None where nothing was there to count. A hit has an IoU of 0.5 or more."""

    objects: int
    detections: int
    precision: float | None
    recall: float | None
    false_alarms: float  # an image
    success_rate: float | None = None  # the share of the objects found clean that are lost
    mislabelled: float | None = None  # these three add up to the success rate
    mislocalised: float | None = None
    vanished: float | None = None
    fabricated: float | None = None  # an image; the false alarms that are near no object
    intervals: dict[str, Bounds]  # at 95%, for each figure that two or more images bear on


class Curve(Struct):
    """Precision and recall of all classes together, as the threshold falls."""

    thresholds: list[float]
    precision: list[float]
    recall: list[float]


class OperatingPoint(Rates, kw_only=True):
    threshold: float
    per_class: dict[str, Rates]
    curve: Curve


class Counts:
    """Each image's objects, hits, false alarms and losses, by class.

    Args:
        matches: one for each image.
        changes: what an attack did to each image, or None if it moved the objects.
        threshold: the score from which a detection counts.
        names: of the classes that the data labels. A detection of another may be of a real
            thing, so it is left out, as are those in crowds.
    """

    def __init__(
        self,
        matches: Sequence[Matches],
        changes: Sequence[Changes] | None,
        threshold: float,
        names: Mapping[int, str],
    ) -> None:
        self.threshold, self.names = threshold, names
        self.has_fates = changes is not None
        judged, self._scores, self._is_hit = _judged(matches, names)
        counts = self._scores >= threshold
        seen = {
            "objects": _label_and_image([each.objects for each in matches]),
            "hits": judged[:, counts & self._is_hit],
            "false": judged[:, counts & ~self._is_hit],
        }
        for column in changes[0] if changes else ():
            seen[column] = _label_and_image([each[column] for each in changes or ()])
        (labels, images), rows = _tabulated(seen, names, len(matches))
        self._by_class = {label: rows[labels == label] for label in np.unique(labels).tolist()}
        self._by_image = np.zeros((len(matches), len(_COLUMNS)), np.int64)
        np.add.at(self._by_image, images, rows)

    def of_images(self, column: str) -> np.ndarray:
        """Each image's "objects", "hits" or "false" alarms."""
        return self._by_image[:, _COLUMNS.index(column)]

    def operating_point(self, attacked: bool = True) -> OperatingPoint:
        per_class = {
            self.names[label]: self._rates(rows, attacked) for label, rows in self._by_class.items()
        }
        overall = asdict(self._rates(self._by_image, attacked))
        return OperatingPoint(
            **overall, threshold=self.threshold, per_class=per_class, curve=self._curve()
        )

    def fates(self) -> dict[str, int | float | None] | None:
        """What became of the objects that the clean model finds, and false detections an image."""
        if not self.has_fates:
            return None
        totals = {fate: int(self.of_images(fate).sum()) for fate in FATES}
        objects = sum(totals.values())
        return {
            "objects": objects,
            **{fate: totals[fate] / objects if objects else None for fate in FATES},
            "fabricated_per_image": float(self.of_images("fabricated").mean()),
        }

    def _rates(self, rows: np.ndarray, attacked: bool) -> Rates:
        """Images that count nothing may be missing from `rows`."""
        of = dict(zip(_COLUMNS, rows.T, strict=True))
        detections, found_clean = of["hits"] + of["false"], sum(of[fate] for fate in FATES)
        shares = {"precision": (of["hits"], detections), "recall": (of["hits"], of["objects"])}
        means = {"false_alarms": of["false"]}
        if self.has_fates:
            means["fabricated"] = of["fabricated"]
        if self.has_fates and attacked:
            shares["success_rate"] = found_clean - of["kept"], found_clean
            shares |= {fate: (of[fate], found_clean) for fate in FATES if fate != "kept"}
        estimates = {name: share(*pair) for name, pair in shares.items()}
        estimates |= {name: mean(counts, len(self._by_image)) for name, counts in means.items()}
        return Rates(
            objects=int(of["objects"].sum()),
            detections=int(detections.sum()),
            intervals={name: bounds for name, (_, bounds) in estimates.items() if bounds},
            **{name: value for name, (value, _) in estimates.items()},  # type: ignore[arg-type]
        )

    def _curve(self) -> Curve:
        scores = self._scores
        objects, of_hits = self.of_images("objects").sum(), np.sort(scores[self._is_hit])
        if not len(of_hits):
            return Curve([], [], [])
        spaced = of_hits[np.linspace(0, len(of_hits) - 1, _CURVE_POINTS).round().astype(int)]
        thresholds = np.unique(spaced)[::-1]
        hits = len(of_hits) - of_hits.searchsorted(thresholds)
        detections = len(scores) - np.sort(scores).searchsorted(thresholds)
        figures = ((hits / whole).round(4).tolist() for whole in (detections, objects))
        return Curve(thresholds.tolist(), *figures)


def share(parts: np.ndarray, wholes: np.ndarray) -> tuple[float | None, Bounds | None]:
    """Sum over sum, with Korn and Graubard's interval, since an image's objects fare alike."""
    total, images = int(wholes.sum()), int(np.count_nonzero(wholes))
    value = float(parts.sum() / total) if total else None
    if value is None or images < 2:
        return value, None
    variance = np.square(parts - value * wholes).sum() / total**2 * images / (images - 1)
    # Without any spread there is no telling how alike they fare, so take the middle.
    size = value * (1 - value) / variance if variance > 1e-12 else np.sqrt(total * images)
    size = min(size, total) / _small_sample_factor(images)
    yes, no = value * size, (1 - value) * size
    low = betaincinv(yes, no + 1, _TAIL) if yes else 0
    high = betaincinv(yes + 1, no, 1 - _TAIL) if no else 1
    return value, [float(low), float(high)]


def mean(counts: np.ndarray, images: int) -> tuple[float, Bounds | None]:
    """A count an image, with Poisson's interval, widened by how much the counts bunch up."""
    total = int(counts.sum())
    value = total / images
    if images < 2:
        return value, None
    variance = (np.square(counts).sum() - total * value) / (images - 1)
    bunch = max(variance / value if total else 1, 1) * _small_sample_factor(images)
    low = gammaincinv(total / bunch, _TAIL) if total else 0
    high = gammaincinv(total / bunch + 1, 1 - _TAIL)
    return value, [float(bunch * each / images) for each in (low, high)]


def _small_sample_factor(images: int) -> float:
    return float(stdtrit(images - 1, 1 - _TAIL) / ndtri(1 - _TAIL)) ** 2


def _judged(matches: Sequence[Matches], classes: Collection[int]) -> tuple[np.ndarray, ...]:
    """The detections that are right or wrong: label and image, score, and whether it is right."""
    labels, scores, bits, _ = zip(*matches, strict=True)
    found, all_bits = _label_and_image(labels), np.concatenate(bits)
    counts = (all_bits >> IGNORED_SHIFT & 1 == 0) & np.isin(found[0], list(classes))
    return found[:, counts], np.concatenate(scores)[counts], all_bits[counts] & 1 == 1


def _label_and_image(labels: Sequence[np.ndarray]) -> np.ndarray:
    """(2, N), from each image's labels."""
    return np.stack([np.concatenate(labels), image_indices(labels)]).astype(np.int64)


def _tabulated(
    seen: Mapping[str, np.ndarray], classes: Collection[int], images: int
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Each label and image that has something to count, and its row of `_COLUMNS`."""
    keys = {
        column: (labels * images + image)[np.isin(labels, list(classes))]
        for column, (labels, image) in seen.items()
    }
    present, row_of = np.unique(np.concatenate(list(keys.values())), return_inverse=True)
    column_of = np.repeat([*map(_COLUMNS.index, keys)], [*map(len, keys.values())])
    rows = np.zeros((len(present), len(_COLUMNS)), np.int64)
    np.add.at(rows, (row_of, column_of), 1)
    return np.divmod(present, images), rows
