"""COCO-C's means, from a run's rows of corruptions."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from msgspec.structs import asdict

from robust_det.core.corruptions import COCO_C, NAMES
from robust_det.runs.results import Corruptions, Entry, Means


def summarise_corruptions(
    rows: Sequence[Entry], clean_ap: float | None, clean_classes: Mapping[str, float]
) -> Corruptions:
    """mPC and rPC are given for the whole benchmark alone, since papers mean that by them."""
    places = {name: place for place, name in enumerate(NAMES)}
    rows = sorted(rows, key=lambda row: (places.get(row.name, len(NAMES)), row.severity or 0))
    standard = [row for row in rows if (row.name, row.severity) in COCO_C]
    faults = list(dict.fromkeys(fault for row in rows for fault in row.faults))
    if clean_ap is None or len(standard) < len(COCO_C):
        return Corruptions(mPC=None, rPC=None, faults=faults, rows=rows)
    per_class = {
        name: _means([row.per_class[name] for row in standard], clean)
        for name, clean in clean_classes.items()
    }
    # The rows rise and fall together with the images, so their mean is no surer than they are.
    bounds = zip(*(row.interval or () for row in standard), strict=True)
    return Corruptions(
        **asdict(_means([row.ap for row in standard], clean_ap)),
        interval=list(map(fmean, bounds)) or None,
        per_class=per_class,
        faults=faults,
        rows=rows,
    )


def _means(aps: Sequence[float], clean: float) -> Means:
    return Means(mPC=fmean(aps), rPC=fmean(aps) / clean if clean else None)
