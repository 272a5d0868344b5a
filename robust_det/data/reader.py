"""What a label format is: how its files are known, and what it parses them into."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from robust_det.data.images import files_under
from robust_det.data.locate import Locator, fold
from robust_det.data.text import identity, read_text

Size = tuple[int, int]  # width, height

EVERY_CLASS = -1
"""The category of a region in which no detection is right or wrong."""
_LARGEST_FRACTION = 1.5  # a box may pass the edge
_SAMPLED = 25


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    category: int = 0
    crowd: bool = False
    area: float | None = None

    @classmethod
    def around(cls, xs: Sequence[float], ys: Sequence[float]) -> "Box":
        return cls(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))

    def joined(self, other: "Box") -> "Box":
        xs = self.x, self.x + self.width, other.x, other.x + other.width
        ys = self.y, self.y + self.height, other.y, other.y + other.height
        return Box(*Box.around(xs, ys)[:4], self.category, self.crowd or other.crowd)

    @property
    def is_speck(self) -> bool:
        """Whether, in pixels, it would be no more than the image's first one."""
        return max(map(abs, self[:4])) <= _LARGEST_FRACTION

    @property
    def is_fraction(self) -> bool:
        """Not 0, 0, 1, 1, which is also a usual stand-in for no box."""
        return self.is_speck and any(value % 1 for value in self[:4])


@dataclass(slots=True)
class Entry:
    """An image as its label file states it."""

    id: int | str
    name: str
    size: Size | None = None
    boxes: list[Box] = field(default_factory=list)
    path: Path | None = None
    relative: bool = False  # the boxes are fractions of the image
    upright: bool = True


@dataclass(frozen=True)
class Request:
    """The options of `load_dataset`."""

    images: str | Path | None = None
    limit: int | None = None
    split: str | None = None
    with_images: bool = True
    skip_unreadable: bool = False


@dataclass
class Parsed:
    """What the label files state, before any image is opened or any box mended."""

    source: Path
    entries: list[Entry]
    classes: list[str]
    category_ids: dict[int | str, int]
    notes: Counter[str]
    locator: Locator | None
    unused_ids: frozenset[int | str] = frozenset()
    unlisted: str = ""  # the note for images that lie among these, but have no labels
    caveats: tuple[str, ...] = ()
    paired: bool = False  # an image is known by its label file's name, and not by a path


class Reader:
    """A format, as `load_dataset` finds it. Register a subclass with `READERS`.

    Examples:
        >>> @READERS.register("mine")
        ... class Mine(Reader):
        ...     suffixes, marks = (".mine",), ("^boxes",)
        ...     parse = staticmethod(parse_mine)  # from a path and a Request to a Parsed
    """

    suffixes: ClassVar[tuple[str, ...]]
    marks: ClassVar[tuple[str, ...]]
    """Patterns that all occur in such a file."""
    precedence: ClassVar[int] = 10
    """Of several formats that agree, the lowest is read."""
    file_per_image: ClassVar[bool] = False
    """Such files have the first of `suffixes`; the others are for lists of them."""
    has_splits: ClassVar[bool] = False

    @staticmethod
    def parse(path: Path, request: Request) -> Parsed:
        raise NotImplementedError

    @classmethod
    def claims(cls, file: Path) -> bool:
        """Whether `--data FILE` is of this format, where others have its suffix too."""
        return is_marked(file, cls.marks)

    @classmethod
    def found_in(cls, folder: Path) -> list[Path]:
        """What to give to `parse`, for each data set of this format in the folder."""
        if cls.file_per_image:
            files = likely_files(folder, cls.suffixes[:1])
            return [folder] if any(is_marked(file, cls.marks) for file in files) else []
        return list(filter(cls.claims, likely_files(folder, cls.suffixes)))


def is_marked(file: Path, marks: Iterable[str]) -> bool:
    with suppress(OSError, ValueError):  # what is no text is named if no format is found
        text = read_text(file)
        return all(re.search(mark, text) for mark in marks)
    return False


def likely_files(folder: Path, suffixes: Iterable[str]) -> Iterator[Path]:
    """Of a crowded folder only the largest, which include any file for the whole set."""
    homes = defaultdict(list)
    for file in filter(Path.is_file, files_under(folder, set(suffixes), depth=3)):
        homes[file.parent].append(file)
    for files in homes.values():
        yield from sorted(sorted(files, key=lambda file: -file.stat().st_size)[:_SAMPLED])


class Classes:
    """Numbers class names in the order met, merging those that differ only in case or spacing."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        """`names` are numbered alphabetically, for the formats that have no list of classes."""
        self.names: list[str] = []
        self._indices: dict[str, int] = {}
        for name in sorted(set(names), key=lambda name: (name.casefold(), name)):
            self.index(name)

    def index(self, name: str) -> int:
        name = " ".join(name.split())
        index = self._indices.setdefault(fold(name), len(self.names))
        if index == len(self.names):
            self.names.append(name)
        return index

    def ids_from_one(self) -> dict[int | str, int]:
        return {index + 1: index for index in range(len(self.names))}


def image_ids(stems: Sequence[str], otherwise: Sequence[str]) -> Sequence[int | str]:
    """For the formats without ids: the files' stems, where those all differ."""
    ids = [identity(stem) for stem in stems]
    return ids if len(set(ids)) == len(ids) else otherwise


def stated_size(width: float, height: float) -> Size | None:
    """Tools write 0 where they do not know it."""
    size = round(width), round(height)
    return size if min(size) > 0 else None
