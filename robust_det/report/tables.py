"""The table of a run, in each format. A name from the user's data stays text in all of them."""

import csv
import html
import io
import re
from collections.abc import Mapping
from typing import Any

from robust_det.core.specs import format_eps
from robust_det.evaluation.checks import Entry, title
from robust_det.evaluation.matching import FATES

Cells = list[list[str]]
_HEADER = [
    "attack",
    "eps",
    "AP",
    "95% interval",
    "AP50",
    "AP75",
    "retained",
    *FATES[:0:-1],
    "fabricated",
]
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_LATEX |= {char: f"\\{char}" for char in "&%$#_{}"}


def entries(results: Mapping[str, Any]) -> list[tuple[str, Entry]]:
    """The clean pass, each attack and each member of the suite, with the names that tables give them."""
    clean = {"metrics": results["clean"], "eps": None, "norm": None, "retained": None} | results[
        "clean_details"
    ]
    rows = [("clean", clean)]
    for entry in results["attacks"]:
        suite = f" (suite {entry['suite_version']})" if "members" in entry else ""
        rows.append((title(entry) + suite, entry))
        rows += [(f"auto/{title(member)}", member) for member in entry.get("members", ())]
    return rows


def cells(results: Mapping[str, Any]) -> Cells:
    """For people: a header and rows of percentages. A row that does not show robustness says so."""
    table = [_HEADER]
    for name, entry in entries(results):
        rates, interval = entry["rates"] or {}, entry["interval"]
        unsound = entry["failed"] or entry.get("nan_gradients") or entry.get("zero_gradients")
        table.append(
            [
                name + " (FAULTY, see checks)" * bool(unsound),
                format_eps(entry["eps"], entry["norm"]),
                _percent(entry["metrics"]["AP"]),
                " to ".join(map(_percent, interval)) if interval else "-",
                *(_percent(entry["metrics"][figure]) for figure in ("AP50", "AP75")),
                *(
                    _percent(share, "{:.0f}%")
                    for share in (entry["retained"], *map(rates.get, FATES[:0:-1]))
                ),
                f"{rates['fabricated_per_image']:.1f}" if rates else "-",
            ]
        )
    return table


def records(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For programs: every figure, as a fraction."""
    return [
        {
            "attack": name,
            "norm": entry["norm"],
            "eps": entry["eps"],
            **entry["metrics"],
            **dict(zip(("AP_low", "AP_high"), entry["interval"] or (None, None), strict=True)),
            "retained": entry["retained"],
            **{rate: (entry["rates"] or {}).get(rate) for rate in (*FATES, "fabricated_per_image")},
            "failed_images": len(entry["failed"]),
            "bad_gradients": entry.get("nan_gradients", 0) + entry.get("zero_gradients", 0),
            **{f"AP[{label}]": ap for label, ap in entry["per_class"].items()},
        }
        for name, entry in entries(results)
    ]


def as_text(table: Cells) -> str:
    widths, left = (
        [max(map(len, column)) for column in zip(*table, strict=True)],
        _name_columns(table),
    )
    return "\n".join(
        "  ".join(
            cell.ljust(w) if n < left else cell.rjust(w)
            for n, (cell, w) in enumerate(zip(row, widths, strict=True))
        )
        for row in table
    )


def as_markdown(table: Cells) -> str:
    rule = [":--" if n < _name_columns(table) else "--:" for n in range(len(table[0]))]
    header, *rows = ([markdown_text(cell) for cell in row] for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", _one_line(text))


def as_latex(table: Cells) -> str:
    left = _name_columns(table)
    header, *rows = (" & ".join(latex_text(cell) for cell in row) + r" \\" for row in table)
    begin = rf"\begin{{tabular}}{{{'l' * left}{'r' * (len(table[0]) - left)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in _one_line(text))


def as_html(table: Cells) -> str:
    def row(tag: str, items: list[str]) -> str:
        sides = ("left" if n < _name_columns(table) else "right" for n in range(len(items)))
        pairs = zip(sides, map(html.escape, items), strict=True)
        return (
            "<tr>"
            + "".join(f'<{tag} style="text-align:{side}">{item}</{tag}>' for side, item in pairs)
            + "</tr>"
        )

    body = "".join(row("td", items) for items in table[1:])
    return f'<div class="scroll"><table><thead>{row("th", table[0])}</thead><tbody>{body}</tbody></table></div>'


def as_csv(rows: list[dict[str, Any]]) -> str:
    def inert(value: Any) -> Any:  # a spreadsheet would run these as formulas
        return (
            f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
        )

    buffer = io.StringIO()
    writer = csv.DictWriter(
        buffer, list({name: None for row in rows for name in row}), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return buffer.getvalue()


def _name_columns(table: Cells) -> int:
    return table[0].index("eps") if "eps" in table[0] else 1


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _percent(value: float | None, form: str = "{:.1f}") -> str:
    return "-" if value is None else form.format(100 * value)
