"""A plan's TOML, and the line on which each value stands."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from robust_det.data.text import read_text

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value."""
_MOST_BYTES = 64 << 10


class PlanSource:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_file() and path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"{path} is over {_MOST_BYTES >> 10} KiB, which no plan is; split it")
        self.text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
        try:
            self.document: dict[str, Any] = msgspec.toml.decode(self.text)
        except (msgspec.DecodeError, RecursionError) as error:
            hint = "Text needs straight quotes, and single ones if it has a backslash."
            raise ValueError(f"{path} is not valid TOML: {error}. {hint}") from None

    def error(self, place: Place, problem: object) -> ValueError:
        line = f", line {self.line(place)}" if place else ""
        return ValueError(f"{self.path}{line}: {problem}")

    @contextmanager
    def at(self, *place: str | int) -> Iterator[None]:
        try:
            yield
        except ValueError as problem:
            raise self.error(place, problem) from None

    def line(self, place: Place) -> int:
        """The parser keeps no positions, so this finds the shortest start of the file that has it."""
        lines = self.text.split("\n")
        for count in range(1, len(lines)):
            start = "\n".join(lines[:count])
            for closing in ("", "\n]", "\n]]"):  # of a list that goes on
                with suppress(msgspec.DecodeError, LookupError, TypeError):
                    found = msgspec.toml.decode(start + closing)
                    for step in place:
                        found = found[step]
                    return count
        return len(lines)
