"""Precision, recall and attack success at the deployed score threshold, overall and per class."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit

from robust_det.core.instances import reach
from robust_det.metrics.interval import Groups
from robust_det.metrics.matching import IGNORED_SHIFT, Matches, image_indices
from robust_det.metrics.outcomes import OUTCOMES, Outcomes

_COLUMNS = ("objects", "hits", "false", *OUTCOMES, "fabricated", "aimed", "turned")
_TAIL = 0.025
_CURVE_POINTS = 50
Bounds = list[float]


class Rate(NamedTuple):
    """How tables show one of the figures of `Rates`."""

    label: str
    per_image: bool = False  # a count per image, and not a share
    higher_is_better: bool = False


RATES = {
    "precision": Rate("precision", higher_is_better=True),
    "recall": Rate("recall", higher_is_better=True),
    "false_alarms": Rate("false positives", per_image=True),
    "success_rate": Rate("objects lost"),
    "vanished": Rate("vanished"),
    "mislocalised": Rate("mislocalised"),
    "mislabelled": Rate("mislabelled"),
    "fabricated": Rate("fabricated", per_image=True),
    "targeted_success_rate": Rate("targeted success"),
}


class Rates(Struct, kw_only=True):
    """The rates at one threshold. A hit needs an IoU of 0.5, and a rate with nothing to count is None."""

    objects: int
    detections: int
    precision: float | None
    recall: float | None
    false_alarms: float  # per image
    success_rate: float | None = None  # the share of the objects found clean that are lost
    mislabelled: float | None = None  # these three add up to the success rate
    mislocalised: float | None = None
    vanished: float | None = None
    fabricated: float | None = None  # per image: the new false positives that are on no object
    # Of a targeted attack alone: the share of its source objects that now have the target class.
    targeted_success_rate: float | UnsetType | None = UNSET
    intervals: dict[str, Bounds]  # at 95%, for each figure that two or more images bear on
    found_clean: int = 0  # the objects that the success rate is a share of

    def figure(self, name: str) -> tuple[float | None, Bounds | None]:
        value = getattr(self, name)
        return None if value is UNSET else value, self.intervals.get(name)

    def outcomes(self) -> dict[str, int | float | None] | None:
        """Return these figures in the layout of the field `rates` of results.json."""
        if self.fabricated is None:
            return None
        losses = {name: getattr(self, name) or 0.0 for name in OUTCOMES[1:]}
        shares = {"kept": 1 - (self.success_rate or 0.0), **losses}
        known = shares if self.found_clean else dict.fromkeys(shares)
        return {"objects": self.found_clean, **known, "fabricated_per_image": self.fabricated}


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
    """Each image's numbers of objects, hits, false positives and lost objects, by class.

    Args:
        matches: one for each image.
        changes: what an attack did to each image, or None if it moved the objects.
        threshold: the score from which a detection counts.
        names: the names of the labelled classes. A detection of another class may be of a real
            object, so it is left out, as are those in crowds.
        groups: the images that the intervals count as one, such as the frames of a video.
    """

    def __init__(
        self,
        matches: Sequence[Matches],
        changes: Sequence[Outcomes] | None,
        threshold: float,
        names: Mapping[int, str],
        groups: Groups = None,
    ) -> None:
        self.threshold = threshold
        self.names = names
        self.has_outcomes = changes is not None
        self.is_targeted = any("aimed" in image for image in changes or ())
        judged, self._scores, self._is_hit = _judged(matches, names)
        is_confident = reach(self._scores, threshold)
        # For each column, the label and the image of everything that it counts.
        events = {
            "objects": _label_and_image([image.objects for image in matches]),
            "hits": judged[:, is_confident & self._is_hit],
            "false": judged[:, is_confident & ~self._is_hit],
        }
        for column in changes[0] if changes else ():
            events[column] = _label_and_image([image[column] for image in changes or ()])
        (labels, images), rows = _tabulated(events, names, len(matches))
        groups = np.arange(len(matches)) if groups is None else groups
        self._groups = int(groups.max()) + 1
        self._by_image = np.zeros((len(matches), len(_COLUMNS)), np.int64)
        np.add.at(self._by_image, images, rows)
        self._by_group = _summed(self._by_image, groups)
        self._by_class = {
            label: _summed(rows[labels == label], groups[images[labels == label]])
            for label in np.unique(labels).tolist()
        }

    def of_images(self, column: str) -> np.ndarray:
        """Return each image's count of "objects", "hits" or "false" (false positives)."""
        return self._by_image[:, _COLUMNS.index(column)]

    def operating_point(self, attacked: bool = True) -> OperatingPoint:
        per_class = {
            self.names[label]: self._rates(rows, attacked) for label, rows in self._by_class.items()
        }
        overall = asdict(self._rates(self._by_group, attacked))
        return OperatingPoint(
            **overall, threshold=self.threshold, per_class=per_class, curve=self._curve()
        )

    def _rates(self, rows: np.ndarray, attacked: bool) -> Rates:
        """Compute the rates from rows of `_COLUMNS`. Groups with nothing to count may have no row."""
        counts_of = dict(zip(_COLUMNS, rows.T, strict=True))
        detections = counts_of["hits"] + counts_of["false"]
        found_clean = sum(counts_of[name] for name in OUTCOMES)
        shares = {
            "precision": (counts_of["hits"], detections),
            "recall": (counts_of["hits"], counts_of["objects"]),
        }
        means = {"false_alarms": counts_of["false"]}
        if self.has_outcomes:
            means["fabricated"] = counts_of["fabricated"]
        if self.has_outcomes and attacked:
            shares["success_rate"] = found_clean - counts_of["kept"], found_clean
            shares |= {name: (counts_of[name], found_clean) for name in OUTCOMES if name != "kept"}
        if self.is_targeted:
            shares["targeted_success_rate"] = counts_of["turned"], counts_of["aimed"]
        estimates = {name: share(*pair) for name, pair in shares.items()}
        for name, counts in means.items():
            estimates[name] = mean(counts, len(self._by_image), self._groups)
        return Rates(
            objects=int(counts_of["objects"].sum()),
            detections=int(detections.sum()),
            found_clean=int(np.sum(found_clean)),
            intervals={name: bounds for name, (_, bounds) in estimates.items() if bounds},
            **{name: value for name, (value, _) in estimates.items()},  # type: ignore[arg-type]
        )

    def _curve(self) -> Curve:
        scores = self._scores
        objects = self.of_images("objects").sum()
        hit_scores = np.sort(scores[self._is_hit])
        if not len(hit_scores):
            return Curve([], [], [])
        spaced = hit_scores[np.linspace(0, len(hit_scores) - 1, _CURVE_POINTS).round().astype(int)]
        thresholds = np.unique(spaced)[::-1]
        hits = len(hit_scores) - hit_scores.searchsorted(thresholds)
        detections = len(scores) - np.sort(scores).searchsorted(thresholds)
        figures = ((hits / whole).round(4).tolist() for whole in (detections, objects))
        return Curve(thresholds.tolist(), *figures)


def share(parts: np.ndarray, wholes: np.ndarray) -> tuple[float | None, Bounds | None]:
    """Return a ratio of sums with Korn and Graubard's interval, since an image's objects are correlated."""
    total = int(wholes.sum())
    images = int(np.count_nonzero(wholes))
    value = float(parts.sum() / total) if total else None
    if value is None or images < 2:
        return value, None
    variance = np.square(parts - value * wholes).sum() / total**2 * images / (images - 1)
    # Without any spread the correlation is unknown, so take the geometric mean of both extremes.
    size = value * (1 - value) / variance if variance > 1e-12 else np.sqrt(total * images)
    size = min(size, total) / _small_sample_factor(images)
    yes = value * size
    no = (1 - value) * size
    low = betaincinv(yes, no + 1, _TAIL) if yes else 0
    high = betaincinv(yes + 1, no, 1 - _TAIL) if no else 1
    return value, [float(low), float(high)]


def mean(counts: np.ndarray, images: int, groups: int | None = None) -> tuple[float, Bounds | None]:
    """Return the mean count per image with a Poisson interval, widened for overdispersion.

    `counts` are those of the images, or of that many `groups` of them. Zeros may be left out.
    """
    groups = groups or images
    total = int(counts.sum())
    value = total / images
    if groups < 2:
        return value, None
    per_group = total / groups
    variance = (np.square(counts).sum() - total * per_group) / (groups - 1)
    # With nothing counted, a count may still come in every frame of a group that was not seen.
    dispersion = variance / per_group if total else images / groups
    cluster_size = max(dispersion, 1) * _small_sample_factor(groups)
    low = gammaincinv(total / cluster_size, _TAIL) if total else 0
    high = gammaincinv(total / cluster_size + 1, 1 - _TAIL)
    return value, [float(cluster_size * bound / images) for bound in (low, high)]


def _summed(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Add up the rows of each group that has any."""
    present, group_of_row = np.unique(groups, return_inverse=True)
    sums = np.zeros((len(present), rows.shape[1]), np.int64)
    np.add.at(sums, group_of_row, rows)
    return sums


def _small_sample_factor(images: int) -> float:
    return float(stdtrit(images - 1, 1 - _TAIL) / ndtri(1 - _TAIL)) ** 2


def _judged(matches: Sequence[Matches], classes: Collection[int]) -> tuple[np.ndarray, ...]:
    """Return the label and image, the score and the correctness of each detection that is not ignored."""
    labels, scores, bits, _ = zip(*matches, strict=True)
    places = _label_and_image(labels)
    all_bits = np.concatenate(bits)
    counts = (all_bits >> IGNORED_SHIFT & 1 == 0) & np.isin(places[0], list(classes))
    return places[:, counts], np.concatenate(scores)[counts], all_bits[counts] & 1 == 1


def _label_and_image(labels: Sequence[np.ndarray]) -> np.ndarray:
    """Stack all images' labels and their image indices as (2, N)."""
    return np.stack([np.concatenate(labels), image_indices(labels)]).astype(np.int64)


def _tabulated(
    events: Mapping[str, np.ndarray], classes: Collection[int], images: int
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Return each label and image that has something to count, and its row of `_COLUMNS`."""
    keys = {
        column: (labels * images + image)[np.isin(labels, list(classes))]
        for column, (labels, image) in events.items()
    }
    present, row_of = np.unique(np.concatenate(list(keys.values())), return_inverse=True)
    column_of = np.repeat([*map(_COLUMNS.index, keys)], [*map(len, keys.values())])
    rows = np.zeros((len(present), len(_COLUMNS)), np.int64)
    np.add.at(rows, (row_of, column_of), 1)
    return np.divmod(present, images), rows
