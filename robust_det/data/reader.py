"""The interface of a label format: how its files are recognised, and what they are parsed into."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from robust_det.core.settings import DataOptions
from robust_det.data.images import files_under
from robust_det.data.locate import Locator
from robust_det.data.text import identity, read_text

Size = tuple[int, int]  # width, height

EVERY_CLASS = -1
"""The category of a region in which no detection is right or wrong."""
_LARGEST_FRACTION = 1.5  # a box may pass the edge
_SAMPLED = 25
NO_AREA = "annotations without an area, such as points and lines, left out"
FEDERATED = (
    "Only some classes are verified in each image. As in the metrics of LVIS and Open Images, a "
    "detection of another class there is not a false positive."
)
_SPLIT = re.compile(r"(?i)(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?![a-z])")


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
        """Whether the box, read as pixels, would cover no more than the image's first pixel."""
        return max(map(abs, self[:4])) <= _LARGEST_FRACTION

    @property
    def is_fraction(self) -> bool:
        """Whether the box looks like fractions. 0, 0, 1, 1 does not, since it often stands for no box."""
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
    split: str = ""
    verified: list[int] | None = None  # the classes whose objects are all labelled, if not all are
    note: str = ""  # counted in the summary, if the image is kept


@dataclass
class Parsed:
    """What the label files state, before any image is opened or any box is fixed."""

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
    ordered: bool = True  # the classes are in an order that the labels state
    unscorable: str | None = None
    may_be_corners: bool = False  # x, y, width, height is only the usual layout of its boxes
    is_split: bool = False  # the split has been chosen already


class Reader:
    """A format, as `load_dataset` finds it. Register a subclass with `READERS`.

    Examples:
        >>> @READERS.register("mine")
        ... class Mine(Reader):
        ...     suffixes, marks = (".mine",), ("^boxes",)
        ...     parse = staticmethod(parse_mine)  # from a path and a DataOptions to a Parsed
    """

    suffixes: ClassVar[tuple[str, ...]]
    marks: ClassVar[tuple[str, ...]]
    """Patterns that all occur in such a file."""
    precedence: ClassVar[int] = 10
    """Of several formats that agree, the one with the lowest value is read."""
    file_per_image: ClassVar[bool] = False
    """Such files have the first of `suffixes`; the others are for lists of them."""
    has_splits: ClassVar[bool] = False
    """Whether `parse` chooses the split itself. Other formats give each entry its split."""

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        raise NotImplementedError

    @classmethod
    def claims(cls, file: Path) -> bool:
        """Check whether `--data FILE` is of this format, when other formats share its suffix."""
        return is_marked(file, cls.marks)

    @classmethod
    def found_in(cls, folder: Path) -> list[Path]:
        """Return the path to give to `parse`, for each data set of this format in the folder."""
        if cls.file_per_image:
            files = likely_files(folder, cls.suffixes[:1])
            return [folder] if any(is_marked(file, cls.marks) for file in files) else []
        return list(filter(cls.claims, likely_files(folder, cls.suffixes)))


def is_marked(file: Path, marks: Iterable[str]) -> bool:
    with suppress(OSError, ValueError):  # a file that is not text is reported if no format is found
        text = read_text(file)
        return all(re.search(mark, text) for mark in marks)
    return False


def likely_files(folder: Path, suffixes: Iterable[str]) -> Iterator[Path]:
    """Yield each folder's largest files with these suffixes, which include any file for the whole set."""
    homes = defaultdict(list)
    for file in filter(Path.is_file, files_under(folder, set(suffixes), depth=3)):
        homes[file.parent].append(file)
    for files in homes.values():
        yield from sorted(sorted(files, key=lambda file: -file.stat().st_size)[:_SAMPLED])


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

    def ids(self) -> dict[int | str, int]:
        """Return the class of each category id. Ids count from 1, unless the names are numbers already."""
        own = {identity(name): index for index, name in enumerate(self.names)}
        if len(own) == len(self.names) and all(isinstance(key, int) for key in own):
            return own
        return {index + 1: index for index in range(len(self.names))}


def image_ids(stems: Sequence[str], otherwise: Sequence[str]) -> Sequence[int | str]:
    """Make ids for a format that has none: the files' stems if they all differ, else `otherwise`."""
    ids = [identity(stem) for stem in stems]
    return ids if len(set(ids)) == len(ids) else otherwise


def stated_size(width: float, height: float) -> Size | None:
    """Return the rounded size, or None for the 0 that tools write when they do not know it."""
    size = round(width), round(height)
    return size if min(size) > 0 else None


def split_named(name: str) -> str:
    """Return the split that a name such as `valid` or `instances_val2017` stands for, or ""."""
    found = {word.lower()[:3] for word in _SPLIT.findall(name)}
    return {"tra": "train", "val": "val", "tes": "test"}[found.pop()] if len(found) == 1 else ""


def split_of_folders(folders: Iterable[str]) -> str:
    """Return the split that the outermost of these folders is named for, or ""."""
    plain = (name for name in folders if _SPLIT.fullmatch(name.rstrip("0123456789_-")))
    return split_named(next(plain, ""))


def listed_splits(root: Path) -> dict[str, str]:
    """Return the split of each image's stem, from the lists that VOC and KITTI keep in ImageSets."""
    splits: dict[str, str] = {}
    for home in (root, *root.parents[:2]):
        for file in sorted([*home.glob("ImageSets/Main/*.txt"), *home.glob("ImageSets/*.txt")]):
            if split := split_of_folders([file.stem]):
                lines = filter(None, map(str.split, read_text(file).splitlines()))
                splits |= {fields[0]: split for fields in lines}
        if splits:
            break
    return splits


def choose_splits(
    available: Collection[str], request: DataOptions, notes: Counter[str]
) -> list[str]:
    """Return those of the `available` splits that are asked for, or else the default one."""
    canonical = {name: split_named(name) or name.lower() for name in available}
    if request.split:
        wanted = [split_named(name) or name.strip() for name in request.split.lower().split(",")]
    elif request.default_split == "val":
        wanted = [name for name in ("val", "test") if name in canonical.values()][:1]
        wanted = wanted or (list(canonical.values()) if len(canonical) == 1 else ["val"])
    else:
        wanted = [request.default_split]
    if missing := [name for name in wanted if name not in canonical.values()]:
        has = ", ".join(available) or "none"
        raise ValueError(f"it has no split {missing[0]!r}; it has {has}. Choose with --split")
    chosen = [name for split in wanted for name in available if canonical[name] == split]
    if not request.split and (others := [name for name in available if name not in chosen]):
        notes[f"splits ({', '.join(others)}) left out; --split chooses"] = len(others)
    return chosen


def one_split(parsed: Parsed, request: DataOptions) -> Parsed:
    """Keep only the images of the chosen split, if the labels have several."""
    splits = dict.fromkeys(entry.split for entry in parsed.entries)
    if len(splits) < 2 or "" in splits:
        if request.split and not (parsed.is_split or all(splits)):
            raise ValueError(
                "it has no splits; drop --split, or give the split's own file as --data"
            )
        if parsed.is_split or not request.split:
            return parsed
    chosen = choose_splits(splits, request, parsed.notes)
    entries = [entry for entry in parsed.entries if entry.split in chosen]
    return replace(parsed, entries=entries, unlisted="")
