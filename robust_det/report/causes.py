"""Why AP fell: the error types, the object sizes and the IoU thresholds, in words and tables."""

from collections.abc import Iterator

from robust_det.analysis.percent import percent
from robust_det.core.defaults import NOTICEABLE_AP
from robust_det.core.messages import counted
from robust_det.metrics.errors import ERROR_TYPES
from robust_det.metrics.outcomes import OUTCOMES
from robust_det.report import answer
from robust_det.report.formats import Table
from robust_det.runs.results import Row, Summary

ERRORS = {
    "class": "detections of the wrong class",
    "location": "misplaced boxes",
    "both": "misplaced boxes of the wrong class",
    "duplicate": "duplicate detections",
    "background": "false positives on the background",
    "missed": "missed objects",
}
LEGEND = (
    "Each figure is the AP50, in points, that fixing only this type of error would gain (TIDE, "
    "Bolya et al. 2020). The types hide one another, so they do not add up to the fall of AP50. "
    + " ".join(f"{name.capitalize()}: {words}." for name, words in ERRORS.items())
)
_SIZES = {"APs": "small", "APm": "medium", "APl": "large"}
_TELLING_SHARE = 0.15  # of the fall of AP50, that an error type must explain to be named
_UNEVEN = 0.15  # the difference between two shares of AP retained that is worth a sentence
_BECAME = {
    "mislabelled": "were mislabelled",
    "mislocalised": "were mislocalised",
    "vanished": "vanished",
}


def sentences(summary: Summary) -> list[str]:
    """Name the largest cause of the leading result's fall, and what it hit hardest."""
    row = answer.leading_row(summary)
    clean = summary.clean_row
    if row is None or row.faults or clean.ap - row.ap < NOTICEABLE_AP:
        return []
    under = f" under {row.title}" if len(summary.rows) > 2 else ""
    cause = _main_cause(clean, row)
    main = [f"Main cause{under}: {cause}."] if cause else []
    return [*main, *_uneven_falls(clean, row)]


def error_table(summary: Summary) -> Table | None:
    rows = [
        [*_names(row), percent(row.metrics["AP50"]), *(percent(row.errors[n]) for n in ERROR_TYPES)]
        for row in _compared(summary)
        if row.errors
    ]
    header = ["AP50 lost to", "eps", "AP50", *ERROR_TYPES]
    return Table(header, rows).without_empty_columns() if rows else None


def size_table(summary: Summary) -> Table:
    rows = [
        [*_names(row), *(percent(row.metrics[name]) for name in _SIZES)]
        for row in _compared(summary)
    ]
    return Table(["AP by object size", "eps", *_SIZES.values()], rows).without_empty_columns()


def _compared(summary: Summary) -> list[Row]:
    return [summary.clean_row, *summary.ap_attacks, *summary.corruption_rows]


def _names(row: Row) -> list[str]:
    return [row.label + answer.fault_mark(row), row.budget]


def _main_cause(clean: Row, row: Row) -> str | None:
    fall = (clean.metrics["AP50"] or 0) - (row.metrics["AP50"] or 0)
    if not (clean.errors and row.errors):
        return None
    if fall < (clean.ap - row.ap) / 2:
        return "the boxes fit less well, which lowers AP far more than AP50"
    rises = {name: row.errors[name] - clean.errors[name] for name in ERROR_TYPES}
    first, second = sorted(rises, key=rises.__getitem__, reverse=True)[:2]
    if rises[first] >= _TELLING_SHARE * fall:
        cost = f"{percent(row.errors[first])} points of AP50 ({percent(clean.errors[first])} when clean)"
        is_close = rises[second] > rises[first] / 2
        runner_up = f"; next come {ERRORS[second]}" if is_close else ""
        return f"{ERRORS[first]} cost {cost}{runner_up}"
    # Where next to nothing is right, no single fix gains much, so the objects tell more.
    share, outcome = max((row.figure(name)[0] or 0, name) for name in OUTCOMES[1:])
    fabricated = row.figure("fabricated")[0] or 0
    parts = [f"{percent(share, 0)}% of the objects found clean {_BECAME[outcome]}"] if share else []
    if fabricated >= 1:
        parts.append(f"{fabricated:.1f} false positives per image are new")
    return ", and ".join(parts) or None


def _worst_class(clean: Row, row: Row) -> Iterator[str]:
    """Name the class that loses most AP, with its objects, since a few give only a rough figure."""
    rates = clean.operating_point.per_class if clean.operating_point else {}
    names = [name for name in row.per_class if name in clean.per_class and name in rates]
    if len(names) < 2:
        return

    def loss(name: str) -> tuple[float, int]:
        return round(clean.per_class[name] - row.per_class[name], 3), rates[name].objects

    name = max(names, key=loss)
    change = f"from {percent(clean.per_class[name])} to {percent(row.per_class[name])}"
    yield f"the class {name} ({counted(rates[name].objects, 'objects')}), whose AP falls {change}"


def _uneven_falls(clean: Row, row: Row) -> Iterator[str]:
    def retained(name: str) -> float:
        return (row.metrics[name] or 0) / (clean.metrics[name] or 1)

    def change(name: str) -> str:
        return f"from {percent(clean.metrics[name])} to {percent(row.metrics[name])}"

    sizes = sorted((name for name in _SIZES if (clean.metrics[name] or 0) > 0.05), key=retained)
    parts = list(_worst_class(clean, row))
    if sizes and retained(sizes[-1]) - retained(sizes[0]) > _UNEVEN:
        parts.append(f"the AP of {_SIZES[sizes[0]]} objects falls {change(sizes[0])}")
    if clean.metrics["AP75"] and retained("AP50") - retained("AP75") > _UNEVEN:
        parts.append(f"AP75, which asks for tight boxes, falls {change('AP75')}")
    if parts:
        yield f"Hit hardest: {'; '.join(parts)}."
