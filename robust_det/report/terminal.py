"""Formats a run for the terminal: a short summary, or with `verbose` every table and check."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from robust_det.core.messages import printable
from robust_det.report import answer, causes, tables
from robust_det.report.formats import Table, as_text, wrapped
from robust_det.runs.results import Row, Summary

VERDICTS = {True: "ok", False: "WARNING", None: "not run"}
_WIDEST_NAME = 28  # characters, beside which the other columns fit in 100
_HIGHLIGHTS = {
    r"(?m)^(Robust \w+|Clean mAP|AP under|Objects hidden|Targeted|Median|Mean AP).*?: \S+": "bold",
    r"(?m)^Warning:|\bWARNING\b": "bold yellow",
    r"\b(FAILED|FAULTY)\b": "bold red",
    r"(?m)^Gate passed|\bPASSED\b": "bold green",
}


def run_text(summary: Summary, verbose: bool = False) -> str:
    """Return what a run prints: its threat model, its tables and its headline figures."""
    shown = _short_tables(summary)
    if verbose:
        explaining = filter(None, [causes.error_table(summary), causes.size_table(summary)])
        shown = [*tables.every_table(summary), *explaining, *tables.hidden_tables(summary)]
    closing = [wrapped(line, indent=2) for line in _closing(summary, verbose)]
    parts = [wrapped(answer.threat_model(summary)), as_text(shown, []), "\n".join(closing)]
    if verbose:
        checks = (
            wrapped(f"  {VERDICTS[check.passed]:<9}{check.message}", indent=11)
            for check in summary.checks
            if check.passed is not None
        )
        legends = [tables.AP_LEGEND, tables.COST_LEGEND, tables.RATES_LEGEND, causes.LEGEND]
        if any(row.unaware for row in summary.attacks):
            legends.append(tables.UNAWARE_LEGEND)
        parts += ["\n".join(["Self-checks", *checks]), wrapped(" ".join(legends))]
    return "\n\n".join(parts)


def _short_tables(summary: Summary) -> list[Table]:
    rows = [(_short_name(summary, row), row) for _, row in tables.main_rows(summary)]
    columns = ["eps", "grade", "AP", "95% interval", "AP50", "recall", "objects lost"]
    shown = [tables.rows_table(summary, rows, columns), *tables.shape_tables(summary, False)]
    if attacked_rows := rows[1:]:
        shown.append(tables.rows_table(summary, attacked_rows, ["eps", *tables.COST_COLUMNS]))
    return [table.without_empty_columns()._replace(widest_name=_WIDEST_NAME) for table in shown]


def _short_name(summary: Summary, row: Row) -> str:
    """Return a row's name, without a patch's options, which the sentence above the table gives."""
    specs_of_that_name = {other.spec for other in summary.attacks if other.name == row.name}
    is_described = row.traits.patch and len(specs_of_that_name) == 1
    return row.label.replace(row.spec, row.name) if is_described else row.label


def _closing(summary: Summary, verbose: bool) -> Iterator[str]:
    """Yield the sentences under the tables: figures to quote, gates, causes, notes and warnings."""
    *headlines, clean = answer.headlines(summary)
    yield from map(str, headlines or [clean])
    yield from map(answer.gate, summary.gates)
    yield from answer.search_counts(summary)
    yield from causes.sentences(summary)[: None if verbose else 1]
    yield from answer.notes(summary)
    if verbose:
        yield from answer.corruption_means(summary)
        if any(row.grade == "robust" for row in summary.worst_attacks):
            yield answer.UPPER_BOUND
        return
    yield from (warnings := answer.warnings(summary))
    passed = sum(check.passed is True for check in summary.checks)
    yield f"{'The other' if warnings else 'All'} {passed} self-checks passed."


def show(text: str) -> None:
    """Print a text, with its headline figures and warnings highlighted if it goes to a terminal."""
    styled = Text(printable(text))
    for pattern, style in _HIGHLIGHTS.items():
        styled.highlight_regex(pattern, style)
    Console(soft_wrap=True, force_jupyter=False).print(styled)
