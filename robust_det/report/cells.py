"""A table of text, before it has a format."""

from collections.abc import Callable
from typing import NamedTuple

from tabulate import tabulate

_BOLD = {"pipe": "**{}**", "latex_raw": r"\textbf{{{}}}"}


class Cells(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    names: int = 1  # the columns of text, before those of numbers
    bold: frozenset[tuple[int, int]] = frozenset()  # row and column, with the header as row 0

    @property
    def alignment(self) -> list[str]:
        return ["left"] * self.names + ["right"] * (len(self.header) - self.names)

    @property
    def rows_with_header(self) -> list[list[str]]:
        return [self.header, *self.rows]

    def formatted(self, style: str, escape: Callable[[str], str]) -> str:
        header, *rows = cells = [list(map(escape, row)) for row in self.rows_with_header]
        for row, column in self.bold:
            cells[row][column] = _BOLD.get(style, "{}").format(cells[row][column])
        return tabulate(rows, header, style, colalign=self.alignment, disable_numparse=True)
