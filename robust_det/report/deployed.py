"""The tables of what ships: the operating point, and the corruptions."""

from collections.abc import Iterator

from robust_det.core.corruptions import SEVERITIES
from robust_det.core.specs import format_eps
from robust_det.report.answer import percent
from robust_det.report.cells import Cells
from robust_det.report.entries import (
    Stored,
    budgeted,
    clean_entry,
    corruption_rows,
    faults,
    marked,
    strongest,
    title,
    worst_attacks,
)
from robust_det.report.prose import full_title

_MAIN = {
    "precision": "precision",
    "recall": "recall",
    "false_alarms": "false alarms",
    "success_rate": "success",
}
_RATES = {name: name for name in ("vanished", "mislocalised", "mislabelled", "fabricated")}
_PER_IMAGE = ("false_alarms", "fabricated")
_MOST_CORRUPTIONS = 5  # of more, the short table has only the worst


def operating_cells(results: Stored, in_full: bool = False) -> Cells | None:
    """None for a results.json of format 1, which has no operating point."""
    if not results["clean_details"]["operating_point"]:
        return None
    corrupted = corruption_rows(results)
    if len(corrupted) > _MOST_CORRUPTIONS and not in_full:
        corrupted = [each for each in corrupted if each is strongest(corrupted)]
    named = [("clean", clean_entry(results))]
    named += [(title(each), each) for each in (*budgeted(results), *corrupted)]
    columns = _MAIN | _RATES if in_full else _MAIN
    rows = [
        [
            marked(name, entry),
            format_eps(entry["eps"], entry["norm"]),
            *(_with_interval(entry["operating_point"], column) for column in columns),
        ]
        for name, entry in named
    ]
    return Cells([f"at score {results['threshold']:g}", "eps", *columns.values()], rows)


def class_operating_cells(results: Stored, most: int = 300) -> Iterator[tuple[str, Cells]]:
    """For the clean pass, the worst attack at each eps, the other attacks and the worst corruption."""
    others = [each for each in budgeted(results) if not each["eps"]]
    entries = [*worst_attacks(results), *others, strongest(corruption_rows(results))]
    named = [("clean", clean_entry(results))]
    named += [(full_title(each), each) for each in entries if each]
    columns = _MAIN | _RATES
    for name, entry in named:
        classes = list(entry["operating_point"]["per_class"].items())[:most]
        rows = [
            [label, str(rates["objects"]), *(_with_interval(rates, column) for column in columns)]
            for label, rates in classes
        ]
        yield marked(name, entry), Cells(["class", "objects", *columns.values()], rows)


def corruption_cells(results: Stored) -> Cells | None:
    """AP by corruption and severity."""
    by_name: dict[str, dict[int, Stored]] = {}
    for row in corruption_rows(results):
        by_name.setdefault(row["name"], {})[row.get("severity", 1)] = row
    rows = [
        [name, *(_ap(found.get(severity)) for severity in SEVERITIES)]
        for name, found in by_name.items()
    ]
    return Cells(["AP at severity", *map(str, SEVERITIES)], rows) if rows else None


def corruption_means(results: Stored) -> list[str]:
    if not (whole := results.get("corruptions")):
        return []
    if whole["mPC"] is None:
        return ["mPC and rPC need all 15 corruptions at 5 severities, so there are none."]
    return [
        f"mPC, the mean AP of COCO-C's 75 rows, is {percent(whole['mPC'])}. "
        f"rPC, which is that over the clean AP, is {percent(whole['rPC'])}%."
    ]


def _ap(entry: Stored | None) -> str:
    return percent(entry["metrics"]["AP"]) + " FAULTY" * bool(faults(entry)) if entry else ""


def _with_interval(rates: Stored, name: str) -> str:
    def shown(value: float) -> str:
        return f"{value:.2f}" if name in _PER_IMAGE else percent(value)

    if rates[name] is None:
        return "-"
    bounds = rates["intervals"].get(name)
    return shown(rates[name]) + (f" ({shown(bounds[0])}-{shown(bounds[1])})" if bounds else "")
