"""Writes tables as text, Markdown, LaTeX or CSV. A name from the user's data stays text in each."""

import csv
import io
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import msgspec
from tabulate import tabulate

from robust_det.core.messages import printable
from robust_det.runs.sharing import without_folders

WIDTH = 100
_BOLD = {"pipe": "**{}**", "latex_raw": r"\textbf{{{}}}"}
_ROWS_PER_FLOAT = 30  # with its caption and notes, a longer float would run off the page
_LATEX_OPENING = r"""\begin{table*}[tp]
% Uses booktabs and graphicx where the document loads them.
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}
\providecommand{\resizebox}[3]{#3}
\centering\small\setlength{\tabcolsep}{4pt}"""
_SHRUNK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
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


class Table(NamedTuple):
    """A table of text, before it has a format."""

    header: list[str]
    rows: list[list[str]]
    names: int = 1  # the columns of text, before those of numbers
    bold: frozenset[tuple[int, int]] = frozenset()  # row and column, with the header as row 0
    widest_name: int | None = None  # longer ones are wrapped
    caption: str = ""  # for exports; a page has its own headings and legends

    @property
    def alignment(self) -> list[str]:
        return ["left"] * self.names + ["right"] * (len(self.header) - self.names)

    @property
    def rows_with_header(self) -> list[list[str]]:
        return [self.header, *self.rows]

    def without_empty_columns(self) -> "Table":
        is_filled = [not set(column) <= {"", "-"} for column in zip(*self.rows, strict=True)]
        header, *rows = (list(compress(row, is_filled)) for row in self.rows_with_header)
        return self._replace(header=header, rows=rows, names=sum(is_filled[: self.names]))

    def formatted(self, style: str, escape: Callable[[str], str]) -> str:
        header, *rows = cells = [list(map(escape, row)) for row in self.rows_with_header]
        for row, column in self.bold:
            cells[row][column] = _BOLD.get(style, "{}").format(cells[row][column])
        for line in rows if self.widest_name else ():
            line[0] = textwrap.fill(line[0], self.widest_name or 0, break_on_hyphens=False)
        return tabulate(rows, header, style, colalign=self.alignment, disable_numparse=True)


class JsonMapping(Mapping[str, Any]):
    """A typed result, exposed as a read-only mapping of its JSON data."""

    def __init__(self, result: msgspec.Struct) -> None:
        self._stored = json.loads(json.dumps(msgspec.to_builtins(result)))

    def __getitem__(self, key: str) -> Any:
        return self._stored[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def wrapped(text: str, indent: int = 0) -> str:
    """Wrap a paragraph for the terminal. A path or a command's word is never split."""
    options = {"break_on_hyphens": False, "break_long_words": False}
    width = min(shutil.get_terminal_size().columns, WIDTH) if sys.stdout.isatty() else WIDTH
    return textwrap.fill(printable(text), width, subsequent_indent=" " * indent, **options)  # type: ignore[arg-type]


def as_text(tables: Sequence[Table], notes: Sequence[str]) -> str:
    shown = (table.formatted("plain", _one_line) for table in tables)
    return "\n\n".join([*shown, *map(wrapped, [*_captions(tables), *notes])])


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    shown = (table.formatted("pipe", _markdown) for table in tables)
    return "\n\n".join([*shown, *map(_markdown, [*_captions(tables), *notes])]) + "\n"


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Write a float as wide as the page, or several if the rows do not fit, with the notes at its foot."""
    floats: list[list[str]] = []
    free_rows = 0
    for row_count, tabular in chain.from_iterable(map(_tabulars, tables)):
        if row_count > free_rows:
            floats.append([])
            free_rows = _ROWS_PER_FLOAT
        floats[-1].append(tabular)
        free_rows -= row_count
    if notes:
        paragraph = "\n".join(map(_latex, notes))
        floats[-1].append(rf"{{\footnotesize\raggedright {paragraph}\par}}")
    captions = [" ".join(_captions(tables)), *["Continued."] * (len(floats) - 1)]
    lines = []
    for caption, parts in zip(captions, floats, strict=True):
        lines += [_LATEX_OPENING, rf"\caption{{{_latex(caption)}}}"]
        lines += [f"\\par\\medskip\n{part}" for part in parts]
        lines.append(r"\end{table*}")
    return "\n".join(lines) + "\n"


def _tabulars(table: Table) -> Iterator[tuple[int, str]]:
    """Yield a table as LaTeX, in parts that fit on a page, each with its number of lines."""
    opening, _, header, _, *rows, _, closing = table.formatted("latex_raw", _latex).splitlines()
    most_rows = _ROWS_PER_FLOAT - 2
    for start in range(0, len(rows), most_rows):
        part = rows[start : start + most_rows]
        lines = [opening, r"\toprule", header, r"\midrule", *part, r"\bottomrule", closing]
        yield len(part) + 2, _SHRUNK_TO_FIT + "{%\n" + "\n".join(lines) + "}"


def _captions(tables: Sequence[Table]) -> list[str]:
    return list(dict.fromkeys(table.caption for table in tables if table.caption))


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    def inert(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = without_folders(printable(value))
        is_formula = text.lstrip().startswith(tuple("=+-@"))  # which a spreadsheet would run
        return f"'{text}" if is_formula else text

    buffer = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(inert, columns))
    writer.writerows([inert(row.get(name)) for name in columns] for row in rows)
    return buffer.getvalue()


def _markdown(text: str) -> str:
    """Escape inline markup, and whatever would start a heading, a list or a link."""
    text = re.sub(r"([\\`*_\[\]<>|&$~#@]|:(?=//|\w+:)|(?<=www)\.)", r"\\\1", _shared(text))
    return re.sub(r"^(\d*)([-+.)])(?= .)", r"\1\\\2", text)


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(char, char) for char in _shared(text))
    return re.sub("-(?=-)", "-{}", escaped)  # or a flag's two hyphens would become a dash


def _shared(text: str) -> str:
    return without_folders(_one_line(text))


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
