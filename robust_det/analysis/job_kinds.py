"""The figures of the jobs that are not attacks at one budget: corruptions and min-eps."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np
from msgspec.structs import asdict

from robust_det.core.corruptions import COCO_C, NAMES
from robust_det.core.instances import Instances
from robust_det.core.specs import LEVELS
from robust_det.metrics.ap import class_ap
from robust_det.metrics.interval import Groups
from robust_det.metrics.matching import found_objects, matched
from robust_det.metrics.operating import share
from robust_det.metrics.outcomes import confident, hidden_objects
from robust_det.metrics.survival import ImageEps, Survival, is_broken, survival
from robust_det.runs.results import Corruptions, HiddenShare, Means, PatchFigures, Row
from robust_det.runs.schema import Record

_PATCH_SIZES = (0, 0.025, 0.05, 0.1, 0.2, 1)  # as shares of the image's longer side
_VIEWING_ANGLES = (0, 15, 30, 45, 60, 90)


def summarise_corruptions(rows: Sequence[Row], clean: Row) -> Corruptions:
    """Summarise the corruption rows. As in papers, mPC and rPC need the whole benchmark."""
    places = {name: place for place, name in enumerate(NAMES)}
    rows = sorted(rows, key=lambda row: (places.get(row.name, len(NAMES)), row.severity or 0))
    standard = [row for row in rows if (row.name, row.severity) in COCO_C]
    if clean.metrics["AP"] is None or len(standard) < len(COCO_C):
        return Corruptions(mPC=None, rPC=None, rows=rows)
    per_class = {
        name: _means([row.per_class[name] for row in standard], clean_ap)
        for name, clean_ap in clean.per_class.items()
    }
    # The rows rise and fall together with the images, so their mean is no surer than they are.
    bounds = zip(*(row.interval or () for row in standard), strict=True)
    return Corruptions(
        **asdict(_means([row.ap for row in standard], clean.ap)),
        interval=list(map(fmean, bounds)) or None,
        per_class=per_class,
        rows=rows,
    )


def _means(aps: Sequence[float], clean: float) -> Means:
    return Means(mPC=fmean(aps), rPC=fmean(aps) / clean if clean else None)


def summarise_search(images: Iterable[tuple[str, Record, Record, Instances]]) -> Survival | None:
    """Summarise min-eps from each image's name, records and ground truth. None if all failed."""
    endings = []
    search: dict[str, float] = {}
    for name, clean, attacked, truth in images:
        search = attacked.parameters or search
        endings.append(_ending(name, clean, attacked, truth))
    if not search:
        return None
    return survival(endings, search["threshold"], search["share"], search["max_eps"])


def summarise_patch(
    images: Iterable[tuple[Record, Record, Instances, int]], threshold: float, groups: Groups
) -> PatchFigures:
    """Compute the papers' figures from each image's records, ground truth and longer side."""
    matches = []
    patched_labels: set[int] = set()
    rows = []
    for number, (clean, attacked, truth, longer_side) in enumerate(images):
        detections = confident(attacked.detections(), threshold)
        matches.append(matched(detections, truth))
        sides = np.array(attacked.patch_sides or [0] * len(truth))
        patched_labels.update(truth.labels[sides > 0].tolist())
        counted = (sides > 0) & found_objects(clean.detections(), truth, threshold)
        angle = abs(attacked.parameters.get("viewing_angle", np.nan))
        is_gone = hidden_objects(detections, truth)[counted]
        for side, is_hidden in zip(sides[counted], is_gone, strict=True):
            rows.append((number, is_hidden, side / longer_side, angle))
    image_of, hidden, sizes, angles = np.reshape(rows, (-1, 4)).T

    def hidden_share(values: np.ndarray, low: float, high: float) -> HiddenShare:
        inside = (low <= values) & (values < high)
        owners = image_of[inside].astype(int)
        if groups is not None:
            owners = groups[owners]
        estimate = share(np.bincount(owners, hidden[inside]), np.bincount(owners))
        return HiddenShare(low, high, len(owners), *estimate)

    def by_range(values: np.ndarray, edges: Sequence[float]) -> list[HiddenShare]:
        ranges = (hidden_share(values, *pair) for pair in pairwise(edges))
        return [part for part in ranges if part.objects]

    aps = [ap[0, 0] for label, ap in class_ap(matches).items() if label in patched_labels]
    whole = hidden_share(sizes, 0, np.inf)
    return PatchFigures(
        AP50=float(np.mean(aps)) if aps else None,
        objects=whole.objects,
        hidden=whole.hidden,
        interval=whole.interval,
        by_size=by_range(sizes.clip(max=0.999), _PATCH_SIZES),
        by_angle=by_range(angles, _VIEWING_ANGLES),
    )


def _ending(name: str, clean: Record, attacked: Record, truth: Instances) -> ImageEps:
    if clean.error or attacked.error:
        return ImageEps(name, "failed")
    if not len(truth):
        return ImageEps(name, "without_objects")
    search = attacked.parameters
    before, after = (
        found_objects(record.detections(), truth, search["threshold"])
        for record in (clean, attacked)
    )
    if not before.any():
        return ImageEps(name, "wrong_when_clean")
    levels = round((attacked.linf or 0) * LEVELS)
    if not levels:  # an attack that changed nothing does not show that the image holds
        return ImageEps(name, "failed")
    if is_broken(before, after, search["share"]):
        return ImageEps(name, "broken", levels / LEVELS)
    return ImageEps(name, "unconfirmed" if "eps" in search else "never_broke")
