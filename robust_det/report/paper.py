"""A paper's table: runs by attacks, in one metric, with the best of each column in bold."""

from collections.abc import Sequence

from robust_det.core.registry import did_you_mean
from robust_det.metrics.coco import NAMES
from robust_det.report.answer import percent
from robust_det.report.cells import Cells
from robust_det.report.entries import Stored, budgeted, clean_entry, corruption_rows, faults
from robust_det.report.prose import full_title

_AT_THRESHOLD = ("precision", "recall", "false_alarms", "success_rate")
_LOWER_IS_BETTER = ("false_alarms", "success_rate")
METRICS = (*NAMES, "retained", *_AT_THRESHOLD)
Figure = tuple[float | None, bool]  # and whether it is faulty


def check_metric(metric: str) -> str:
    """In its usual spelling."""
    known = {each.lower(): each for each in METRICS}
    if (name := metric.lower().replace("-", "_")) not in known:
        hint = did_you_mean(name, known)
        raise ValueError(f"unknown metric {metric!r}.{hint} Use {', '.join(METRICS)}.")
    return known[name]


def paper_cells(
    runs: Sequence[Stored], labels: Sequence[str], metric: str, comparable: bool
) -> tuple[Cells, str]:
    """The table and its caption. A faulty figure is never the best."""
    figures = [_figures(run, metric) for run in runs]
    columns = list(dict.fromkeys(name for own in figures for name in own))
    rows, bold = [[label] for label in labels], set()
    best_of = min if metric in _LOWER_IS_BETTER else max
    for column, name in enumerate(columns, 1):
        found = [own.get(name, (None, False)) for own in figures]
        sound = [value for value, is_faulty in found if value is not None and not is_faulty]
        best = _shown(best_of(sound), metric) if comparable and sound[1:] else None
        for row, (value, is_faulty) in enumerate(found):
            rows[row].append(_shown(value, metric) + " FAULTY" * is_faulty)
            if rows[row][-1] == best:
                bold.add((row + 1, column))
    caption = "False alarms an image" if metric == "false_alarms" else f"{metric} in percent"
    if metric in _AT_THRESHOLD:
        scores = [f"{run['threshold']:g}" for run in runs]
        caption += f", at score {' and '.join(scores if len(set(scores)) > 1 else scores[:1])}"
    caption += "; the best of each column is in bold." if bold else "."
    return Cells(["run", *columns], rows, bold=frozenset(bold)), caption


def _figures(run: Stored, metric: str) -> dict[str, Figure]:
    rows, entries = corruption_rows(run), budgeted(run)
    if not rows or run["corruptions"]["mPC"] is None:
        entries, rows = entries + rows, []
    named = {"clean": clean_entry(run)}
    for entry in entries:  # two patches, say, have one title
        name = full_title(entry)
        named[f"{name} ({entry['key']})" if name in named else name] = entry
    figures = {name: (_value(each, metric), bool(faults(each))) for name, each in named.items()}
    if rows:
        values = [value for each in rows if (value := _value(each, metric)) is not None]
        mean = sum(values) / len(values) if len(values) == len(rows) else None
        name = {"AP": "mPC", "retained": "rPC"}.get(metric, "COCO-C mean")
        figures[name] = mean, bool(run["corruptions"]["faults"])
    return figures


def _value(entry: Stored, metric: str) -> float | None:
    return (entry["metrics"] | entry | (entry["operating_point"] or {})).get(metric)


def _shown(value: float | None, metric: str) -> str:
    return f"{value:.2f}" if metric == "false_alarms" and value is not None else percent(value)
