"""Messages and progress go to the `robust_det` logger, and by default from there to stderr."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")
USER_ERRORS = (ValueError, OSError, ImportError)  # their messages are written for the user
_PLURAL = r"\b[a-z]{2,}[a-rt-z]s\b"
_SINGULAR = {"boxes": "box", "classes": "class", "categories": "category", "queries": "query"}
_SINGULAR |= {"batches": "batch"}
# In seconds.
_BAR_DELAY = 1.0
_FIRST_LINE = 20.0
_LONGEST_SILENCE = 900.0
_BAR_TEXTS = ("title", "status")
# What torch's CPU allocator, CUDA, cuBLAS and cuDNN say. cuDNN finds no algorithm if no workspace fits.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|Unable to find a valid cuDNN algorithm|unable to find an engine to execute"
)


@contextmanager
def shown(always: bool = False) -> Iterator[None]:
    """Print our log messages to stderr in a block, unless the caller has set up logging."""
    logger = logging.getLogger("robust_det")
    if logger.hasHandlers() and not always:
        yield
        return
    level = logger.level
    handler = _CurrentStderr()
    handler.setFormatter(_PrintableFormatter())
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class Meter:
    """Shows progress: as a bar on a terminal, and elsewhere as a line at growing intervals.

    Args:
        shown: False keeps it silent.
        seconds_left: estimates the time that is left, where the pace so far would not tell.
    """

    def __init__(
        self, shown: bool = True, seconds_left: Callable[[], float | None] | None = None
    ) -> None:
        self._shown = shown
        self._seconds_left = seconds_left or self._at_this_pace
        self._began = time.monotonic()
        self._next_line = _FIRST_LINE
        self._bar: Progress | None = None

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def start(self, title: str, total: int | None, unit: str, done: int = 0) -> "Meter":
        """Begin the work, or its next phase."""
        self._title = title
        self._total = total
        self._unit = unit
        self._done = done
        self._start = time.monotonic(), done
        return self

    def advance(self, count: int = 1, remark: Callable[[], str] = str) -> None:
        """Count finished work. `remark` is only called when its text will be shown."""
        self._done += count
        elapsed = time.monotonic() - self._began
        if not self._shown or elapsed < _BAR_DELAY:
            return
        if sys.stderr.isatty():
            self._draw(self._status(remark))
        elif elapsed >= self._next_line:
            self._next_line = elapsed + min(max(2 * elapsed, 60), _LONGEST_SILENCE)
            logging.getLogger(__name__).info("%s: %s", self._title, self._status(remark))

    def _status(self, remark: Callable[[], str]) -> str:
        whole = "" if self._total is None else f" of {self._total:,}"
        left = self._seconds_left()
        time_left = "" if left is None else f"about {duration(left)} left"
        return ", ".join(filter(None, [f"{self._done:,}{whole} {self._unit}", time_left, remark()]))

    def _at_this_pace(self) -> float | None:
        since, at_start = self._start
        if self._total is None or self._done == at_start:
            return None
        return (time.monotonic() - since) * (self._total - self._done) / (self._done - at_start)

    def _draw(self, status: str) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            title, text = (TextColumn(f"{{task.fields[{n}]}}", markup=False) for n in _BAR_TEXTS)
            console = Console(stderr=True)
            self._bar = Progress(title, BarColumn(16), text, console=console, transient=True)
            self._bar.add_task("", title="", status="")
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0],
            total=self._total,
            completed=self._done,
            title=printable(self._title),
            status=printable(status),
        )


def tracked(items: Iterable[T], total: int, title: str, unit: str) -> Iterator[T]:
    """Yield the items, and show the progress through them."""
    with Meter().start(title, total, unit) as meter:
        for item in items:
            yield item
            meter.advance()


def duration(seconds: float) -> str:
    """Format an estimated time in rounded seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def counted(count: int, things: str) -> str:
    """Put the count before a plural phrase, which becomes singular for 1."""
    if count == 1:
        things = re.sub(_PLURAL, lambda noun: _SINGULAR.get(noun[0], noun[0][:-1]), things, count=1)
        things = things.replace(" their ", " its ").replace(" that are ", " that is ")
    return f"{count} {things}"


def listed(names: Iterable[object], most: int = 10) -> str:
    """Join the first few names with commas, and count the rest."""
    texts = [str(name) for name in names if name is not None]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def printable(text: str) -> str:
    """Replace control codes by spaces, so that a name from a file cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


class _CurrentStderr(logging.Handler):
    """A handler that looks up stderr for each message, since a progress bar replaces it while drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def is_out_of_memory(error: BaseException) -> bool:
    """Check for an out-of-memory error, by its text too, since most are a plain RuntimeError."""
    if type(error).__name__.endswith("MemoryError"):
        return True
    return isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None
