"""The table of a run, in each format. A name from the user's data stays text in all of them."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from robust_det.core.specs import format_eps
from robust_det.metrics.matching import FATES
from robust_det.report import prose
from robust_det.report.entries import Stored, faults, named_entries

_LOSSES = FATES[:0:-1]
_HEADER = ["attack", "eps", "AP", "95% interval", "AP50", "AP75", "retained", *_LOSSES]
_HEADER += ["fabricated", "gradients"]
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


class Cells(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    names: int = 1  # the columns of text, before those of numbers

    @property
    def alignment(self) -> list[str]:
        return ["left"] * self.names + ["right"] * (len(self.header) - self.names)

    @property
    def rows_with_header(self) -> list[list[str]]:
        return [self.header, *self.rows]

    def formatted(self, style: str, escape: Callable[[str], str]) -> str:
        header, *rows = ([escape(cell) for cell in row] for row in self.rows_with_header)
        return tabulate(rows, header, style, colalign=self.alignment, disable_numparse=True)


def cells(results: Stored) -> Cells:
    """For people, in percent. A row that does not show robustness says so."""
    rows = []
    for name, entry in named_entries(results):
        rates, metrics = entry["rates"] or {}, entry["metrics"]
        shares = entry["retained"], *map(rates.get, _LOSSES)
        rows.append(
            [
                f"{name} (FAULTY: {', '.join(faults(entry))})" if faults(entry) else name,
                format_eps(entry["eps"], entry["norm"]),
                _percent(metrics["AP"]),
                " to ".join(map(_percent, entry["interval"] or [None])),
                _percent(metrics["AP50"]),
                _percent(metrics["AP75"]),
                *(_percent(share, "{:.0f}%") for share in shares),
                f"{rates['fabricated_per_image']:.1f}" if rates else "-",
                f"{entry.get('gradients', 0) / results['images']:.3g}",
            ]
        )
    return Cells(_HEADER, rows)


def class_cells(results: Stored, most: int = 300) -> Cells:
    columns = [results["clean_details"], *results["attacks"]]
    rows = [
        [name, *(_percent(column["per_class"].get(name)) for column in columns)]
        for name in list(results["clean_details"]["per_class"])[:most]
    ]
    return Cells(["class", "clean", *map(prose.full_title, results["attacks"])], rows)


def records(results: Stored) -> list[dict[str, object]]:
    """For programs: every figure, as a fraction."""
    shared = [*results.get("notes", ()), *prose.warnings(results)]
    rows = []
    for name, entry in named_entries(results):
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
                "failed_images": len(entry["failed"]),
                "bad_gradients": entry.get("nan_gradients", 0) + entry.get("zero_gradients", 0),
                "gradients": entry.get("gradients", 0),
                "faults": "; ".join(faults(entry)),
                "notes": "; ".join([*entry.get("notes", ()), *shared]),
                "threat_model": prose.threat_model(results),
                **{f"AP[{label}]": ap for label, ap in entry["per_class"].items()},
            }
        )
    return rows


def as_text(table: Cells, notes: Sequence[str]) -> str:
    return "\n\n".join([table.formatted("plain", _one_line), *map(prose.wrapped, notes)])


def as_markdown(table: Cells, notes: Sequence[str]) -> str:
    return "\n\n".join([table.formatted("pipe", _markdown), *map(_markdown, notes)]) + "\n"


def as_latex(table: Cells, notes: Sequence[str]) -> str:
    """The notes are set below it, since a comment would never reach the paper's readers."""
    below = [rf"\par{{\footnotesize {_latex(note)}}}" for note in notes]
    return "\n".join([table.formatted("latex_raw", _latex), *below]) + "\n"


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


def _percent(value: float | None, form: str = "{:.1f}") -> str:
    return "-" if value is None else form.format(100 * value)
