"""The table of a run, in each format. A name from the user's data stays text in all of them."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from robust_det.core.specs import format_eps
from robust_det.metrics.matching import FATES
from robust_det.report import answer, deployed, prose
from robust_det.report.answer import percent
from robust_det.report.cells import Cells
from robust_det.report.entries import (
    Stored,
    budgeted,
    corruption_rows,
    faults,
    is_search,
    marked,
    named_entries,
    title,
)

_LOSSES = FATES[:0:-1]
_HEADER = ["attack", "eps", "AP", "95% interval", "AP50", "AP75", "retained", *_LOSSES]
_HEADER += ["fabricated", "gradients"]
_AT_THRESHOLD = ("precision", "recall", "false_alarms", "success_rate")
_NO_FIGURES: Stored = {"interval": None, "retained": None, "rates": None, "per_class": {}}
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{char: f"{{{char}}}" for char in "[]*"},
    **{char: f"\\{char}" for char in "&%$#_{}"},
}


def cells(results: Stored) -> Cells:
    """For people, in percent."""
    rows = []
    for name, entry in named_entries(results):
        if is_search(entry):
            continue
        rates, metrics = entry["rates"] or {}, entry["metrics"]
        shares = entry["retained"], *map(rates.get, _LOSSES)
        rows.append(
            [
                marked(name, entry),
                format_eps(entry["eps"], entry["norm"]),
                percent(metrics["AP"]),
                " to ".join(map(percent, entry["interval"] or [None])),
                percent(metrics["AP50"]),
                percent(metrics["AP75"]),
                *(percent(share, "{:.0f}%") for share in shares),
                f"{rates['fabricated_per_image']:.1f}" if rates else "-",
                f"{entry.get('gradients', 0) / results['images']:.3g}",
            ]
        )
    return Cells(_HEADER, rows)


def every_table(results: Stored) -> list[Cells]:
    others = deployed.operating_cells(results), deployed.corruption_cells(results)
    return [cells(results), *filter(None, others)]


def class_cells(results: Stored, most: int = 300) -> Cells:
    columns = [results["clean_details"], *budgeted(results)]
    rows = [
        [name, *(percent(column["per_class"].get(name)) for column in columns)]
        for name in list(results["clean_details"]["per_class"])[:most]
    ]
    return Cells(["class", "clean", *map(prose.full_title, budgeted(results))], rows)


def records(results: Stored) -> list[dict[str, object]]:
    """For programs: every figure, as a fraction."""
    shared = [*results.get("notes", ()), *prose.warnings(results), *prose.gates(results)]
    shared += answer.searches(results)
    corrupted = [(title(each), each) for each in corruption_rows(results)]
    threat_model, rows = prose.threat_model(results), []
    for name, entry in named_entries(results) + corrupted:
        point, more = entry["operating_point"] or {}, {}
        if is_search(entry):  # whose other figures are of no one budget
            point, more = {}, {"median_eps": entry.get("min_eps", {}).get("median")}
            entry = {**entry, **_NO_FIGURES, "metrics": dict.fromkeys(entry["metrics"])}
        low, high = entry["interval"] or (None, None)
        rates = entry["rates"] or {}
        rows.append(
            {
                "attack": name,
                "norm": entry["norm"],
                "eps": entry["eps"],
                **entry["metrics"],
                "AP_low": low,
                "AP_high": high,
                "retained": entry["retained"],
                **{rate: rates.get(rate) for rate in (*FATES, "fabricated_per_image")},
                "threshold": point.get("threshold"),
                **{key: value for each in _AT_THRESHOLD for key, value in _bounded(point, each)},
                **more,
                "failed_images": len(entry["failed"]),
                "bad_gradients": entry.get("nan_gradients", 0) + entry.get("zero_gradients", 0),
                "gradients": entry.get("gradients", 0),
                "faults": "; ".join(faults(entry)),
                "notes": "; ".join([*entry.get("notes", ()), *shared]),
                "threat_model": threat_model,
                **{f"AP[{label}]": ap for label, ap in entry["per_class"].items()},
            }
        )
    return rows


def as_text(tables: Sequence[Cells], notes: Sequence[str]) -> str:
    shown = (table.formatted("plain", _one_line) for table in tables)
    return "\n\n".join([*shown, *map(prose.wrapped, notes)])


def as_markdown(tables: Sequence[Cells], notes: Sequence[str]) -> str:
    shown = (table.formatted("pipe", _markdown) for table in tables)
    return "\n\n".join([*shown, *map(_markdown, notes)]) + "\n"


def as_latex(tables: Sequence[Cells], notes: Sequence[str]) -> str:
    """The notes are set below, since a comment would never reach the paper's readers."""
    shown = "\n\\par\\medskip\n".join(table.formatted("latex_raw", _latex) for table in tables)
    below = [rf"\par{{\footnotesize {_latex(note)}}}" for note in notes]
    return "\n".join([shown, *below]) + "\n"


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    def inert(value: object) -> object:  # a spreadsheet would run these as formulas
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula else value

    buffer = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(buffer, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return buffer.getvalue()


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", _one_line(text))


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in _one_line(text))


def _one_line(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _bounded(point: Stored, name: str) -> list[tuple[str, float | None]]:
    low, high = point.get("intervals", {}).get(name, (None, None))
    return [(name, point.get(name)), (f"{name}_low", low), (f"{name}_high", high)]
