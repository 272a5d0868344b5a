"""The interface of a label format: how its files are recognised, and what they are parsed into."""

import heapq
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from robust_det.core.settings import DataOptions
from robust_det.data.entries import Box, Entry, Size
from robust_det.data.images import files_under, image_stem
from robust_det.data.locate import Locator, absolute
from robust_det.data.text import identity, number, read_text

Named = tuple[str | None, Box]
"""A box with the name of its class, or with None for a region that every class ignores."""

EVERY_CLASS = -1
"""The category of a region in which no detection is right or wrong."""
_SAMPLED = 25
_NOT_LABELS = re.compile(
    r"(?i)(predefined_)?classes|labels|names|notes|readme.*|licen[cs]e|source"
    r"|train(ing|val)?|val(id|idation)?|test(ing)?"
)
NO_LABELS = "images without labels, read as empty"
NO_AREA = "annotations without an area, such as points and lines, left out"
FEDERATED = (
    "Only some classes are verified in each image. As in the metrics of LVIS and Open Images, a "
    "detection of another class there is not a false positive."
)


class NoLabelsError(ValueError):
    """Files that look like a format's, but that label none of the images."""


@dataclass
class Parsed:
    """What the label files state, before any image is opened or any box is fixed."""

    source: Path
    entries: list[Entry]
    classes: list[str]
    category_ids: dict[int | str, int]
    notes: Counter[str]
    locator: Locator
    unused_ids: frozenset[int | str] = frozenset()
    caveats: tuple[str, ...] = ()
    lists_images: bool = True  # it names every image of the set, also those without objects
    ordered: bool = True  # the classes are in an order that the labels state
    unscorable: str | None = None
    may_be_corners: bool = False  # its boxes are four bare numbers, meant as x, y, width, height


class Reader:
    """A format, as `load_dataset` finds it. Register a subclass with `READERS`."""

    suffixes: ClassVar[tuple[str, ...]]
    marks: ClassVar[tuple[str, ...]]
    """Patterns that all occur in such a file."""
    precedence: ClassVar[int] = 10
    """Of several formats that agree, the one with the lowest value is read."""

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        raise NotImplementedError

    @classmethod
    def claims(cls, file: Path) -> bool:
        """Check whether `--data FILE` is of this format, when other formats share its suffix."""
        return is_marked(file, cls.marks)

    @classmethod
    def found_in(cls, folder: Path, depth: int = 3) -> list[Path]:
        """Return the path to give to `parse`, for each data set of this format in the folder."""
        return list(filter(cls.claims, likely_files(folder, cls.suffixes, depth)))


def is_marked(file: Path, marks: Iterable[str]) -> bool:
    with suppress(OSError, ValueError):  # a file that is not text is reported if no format is found
        text = read_text(file)
        return all(re.search(mark, text) for mark in marks)
    return False


def is_label_text(file: Path) -> bool:
    """Check whether a text file among the label files is one, and not a list or a note."""
    return not _NOT_LABELS.fullmatch(file.stem)


def likely_files(folder: Path, suffixes: Collection[str], depth: int) -> Iterator[Path]:
    """Yield each folder's largest files with these suffixes, which include any file for the whole set."""
    homes = defaultdict(list)
    for file in filter(Path.is_file, files_under(folder, suffixes, depth)):
        homes[file.parent].append(file)
    for files in homes.values():
        yield from sorted(heapq.nlargest(_SAMPLED, files, key=os.path.getsize))


class Classes:
    """Numbers class names in the order met, merging those that differ only in their spacing."""

    def __init__(self, names: Iterable[str] = (), listed: Iterable[str] = ()) -> None:
        """Number the `listed` classes in their order, and then other `names` alphabetically."""
        self.names: list[str] = []
        self._indices: dict[str, int] = {}
        for name in (*listed, *sorted(set(names), key=lambda name: (name.casefold(), name))):
            self.index(name)

    def index(self, name: str) -> int:
        name = " ".join(name.split())
        index = self._indices.setdefault(unicodedata.normalize("NFC", name), len(self.names))
        if index == len(self.names):
            self.names.append(name)
        return index

    def numbered(self, objects: list[Named]) -> list[Box]:
        """Return the boxes with the index of each one's class as its category."""
        return [
            box._replace(category=EVERY_CLASS if name is None else self.index(name))
            for name, box in objects
        ]

    def ids(self) -> dict[int | str, int]:
        """Return the class of each category id. Ids count from 1, unless the names are numbers already."""
        numbers = {identity(name): index for index, name in enumerate(self.names)}
        if len(numbers) == len(self.names) and all(isinstance(key, int) for key in numbers):
            return numbers
        return {index + 1: index for index in range(len(self.names))}


def identify(entries: list[Entry]) -> list[Entry]:
    """Make ids for a format that has none: the images' stems, if they all differ."""
    ids = [identity(image_stem(entry.name)) for entry in entries]
    if len(set(ids)) == len(ids):
        for entry, key in zip(entries, ids, strict=True):
            entry.id = key
    return entries


def stated_size(width: object, height: object) -> Size | None:
    """Return the rounded size, or None for the 0 that tools write when they do not know it."""
    size = round(number(width or 0, "width")), round(number(height or 0, "height"))
    return size if min(size) > 0 else None


def images_given(labels: Path, request: DataOptions) -> Path | None:
    """Return the image or folder that `--data` names, if these labels were found outside it."""
    given = absolute(request.data or labels)
    return None if absolute(labels).is_relative_to(given) else given
