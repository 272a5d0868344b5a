"""Writes tables as text, Markdown, LaTeX or CSV. A name from the user's data stays text in each."""

import csv
import io
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from tabulate import tabulate

from robust_det.core.messages import printable
from robust_det.runs.sharing import without_folders

WIDTH = 100
_BOLD = {"pipe": "**{}**", "latex_raw": r"\textbf{{{}}}"}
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

    @property
    def alignment(self) -> list[str]:
        return ["left"] * self.names + ["right"] * (len(self.header) - self.names)

    @property
    def rows_with_header(self) -> list[list[str]]:
        return [self.header, *self.rows]

    def without_empty_columns(self) -> "Table":
        kept = [
            n for n in range(len(self.header)) if any(row[n] not in ("", "-") for row in self.rows)
        ]
        header, *rows = ([row[n] for n in kept] for row in self.rows_with_header)
        return self._replace(header=header, rows=rows)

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
    return "\n\n".join([*shown, *map(wrapped, notes)])


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    shown = (table.formatted("pipe", _markdown) for table in tables)
    return "\n\n".join([*shown, *map(_markdown, notes)]) + "\n"


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Write the notes below the tables, since a comment would never reach the paper's readers."""
    shown = "\n\\par\\medskip\n".join(table.formatted("latex_raw", _latex) for table in tables)
    below = [rf"\par{{\footnotesize {_latex(note)}}}" for note in notes]
    return "\n".join([shown, *below]) + "\n"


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
    return "".join(_LATEX.get(char, char) for char in _shared(text))


def _shared(text: str) -> str:
    return without_folders(_one_line(text))


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
