"""Finds the images that a label file names. A missing one is never replaced by another file."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath, PurePosixPath
from unicodedata import normalize
from urllib.parse import unquote

from robust_det.data.images import SUFFIXES, files_under, portable

MOVED = "images found at another path than the one written"
LABEL_FOLDERS = ("annotations", "labels", "xml", "xmls")
_GENERIC_FOLDERS = {*LABEL_FOLDERS, "images", "jpegimages"}
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


Describe = Callable[[PurePath], list[str]]


class _Namesakes:
    """Files of one name, indexed by their folders, since every clip of a set may have a 1.png."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._groups: dict[Describe, dict[tuple[str, ...], _Namesakes]] = {}

    def closest(self, written: PurePath, describe: Describe) -> "_Namesakes":
        """Return those whose description starts with the most words of the written path's."""
        if len(self.paths) == 1:
            return self
        if describe not in self._groups:
            self._groups[describe] = defaultdict(lambda: _Namesakes([]))
            for path in self.paths:
                for start in _starts(describe(path)):
                    self._groups[describe][start].paths.append(path)
        groups = self._groups[describe]
        return next(groups[start] for start in _starts(describe(written)) if start in groups)


class Locator:
    """Finds each image at its path as written, or else by the longest matching tail of that path.

    Args:
        roots: the folders to search, the likeliest first.
        images: the folder that the user named, which is then the only one.

    Examples:
        >>> locator = Locator([Path("my-data")])
        >>> locator.locate(["C:/export/a.jpg"])
        >>> locator.path("C:/export/a.jpg")
    """

    def __init__(self, roots: list[Path], images: str | Path | None = None) -> None:
        self.named = bool(images)
        self.roots = [Path(images).expanduser()] if images else roots
        inner = ("",) if images else ("", "images", "JPEGImages", "data")
        self._usual = [self.roots[0] / name for name in inner]
        self._index, self._images_in = cache(_by_stem), cache(_images_in)
        self._named = cache(self._files_named)
        self._found: dict[str, Path] = {}
        self._problems: dict[str, str] = {}
        self._as_written: set[str] = set()
        self._converted: set[str] = set()

    @classmethod
    def around(cls, labels: Path, images: str | Path | None) -> "Locator":
        """Search around a label file, as annotations/instances_val2017.json is beside [images/]val2017/."""
        here, split = labels.absolute().parent, labels.stem.rpartition("_")[2]
        named = [root / middle / split for root in (here, here.parent) for middle in ("", "images")]
        beside = [here.parent] if here.name.lower().startswith(("ann", "label", "json")) else []
        return cls([*(home for home in named if split and home.is_dir()), here, *beside], images)

    def locate(self, names: Sequence[str]) -> None:
        """Find all of a data set's images at once, since the others show where each one belongs."""
        for name in names:
            if path := self._at(portable(name)):
                self._found[name] = path
                self._as_written.add(name)
            else:
                self._choose(name, self.candidates(name), self._found)
        self._try_converted([name for name in names if name not in self._found])
        for name, path in self._found.items():
            if name not in self._as_written and self._contradicts(portable(name), path):
                self._refuse(name)
        self._refuse_strays()
        claims = Counter(self._found.get(name) for name in names)
        repeats = Counter(names)
        for name, path in self._found.items():
            if claims[path] > 1 and (name not in self._as_written or repeats[name] > 1):
                problem = f"{name} would be {path}, which other labels are for too"
                self._problems[name] = f"{problem}; restore its image or fix its name"

    def path(self, name: str) -> Path:
        if name in self._problems:
            raise ValueError(self._problems[name])
        if name not in self._found:
            raise ValueError(f"{name} is not under {self.roots[0]}; name its folder with --images")
        return self._found[name]

    def note(self, name: str) -> str | None:
        if name in self._converted:
            return f"images read as {self._found[name].suffix}, to which the set was converted"
        return None if name in self._as_written else MOVED

    def candidates(self, name: str, any_suffix: bool = False) -> _Namesakes | None:
        """Return the files of this name, in the first root that has any."""
        for root in self.roots:
            for written in (portable(name), portable(unquote(name.partition("?")[0]))):
                if files := self._named(root, fold(written.name), any_suffix):
                    return files
        return None

    def _files_named(self, root: Path, name: str, any_suffix: bool) -> _Namesakes | None:
        index, written = self._index(root), PurePosixPath(name)
        files = [
            file for file in index.get(written.stem, []) if any_suffix or fold(file.name) == name
        ]
        if any_suffix or written.suffix not in SUFFIXES:
            files = index.get(name, files)
        return _Namesakes(files) if files else None

    def _places(self, written: PurePosixPath) -> list[Path]:
        escapes = written.is_absolute() or ".." in written.parts
        return [] if escapes and self.named else [home / written for home in self._usual]

    def _at(self, written: PurePosixPath) -> Path | None:
        # Path.is_file raises on a name too long.
        return next(filter(os.path.isfile, self._places(written)), None)

    def _choose(self, name: str, files: _Namesakes | None, found: dict[str, Path]) -> None:
        if files is None:
            return
        for describe in (_telling, _folders, _exact_name):
            files = files.closest(portable(name), describe)
        if len(files.paths) > 1:
            options = " or ".join(map(str, files.paths[:2]))
            self._problems[name] = f"{name} could be {options}; name the folder with --images"
        else:
            found[name] = files.paths[0]

    def _try_converted(self, missing: list[str]) -> None:
        """Accept another file extension, but only if the whole set has it, as a run's saved PNGs do."""
        others: dict[str, Path] = {}
        for name in missing:
            if name not in self._problems:
                self._choose(name, self.candidates(name, any_suffix=True), others)
        suffixes = {path.suffix.lower() for path in (self._found | others).values()}
        # Elsewhere, files of the same stems may well be masks or previews.
        in_place = len(others) > 1 and all(map(self._is_in_place, others, others.values()))
        if len(suffixes) == 1 and (self.named or in_place):
            self._found |= others
            self._converted = set(others)
            return
        for name, path in others.items():
            self._problems[name] = (
                f"{name} is missing, and {path} is another file; restore it. "
                "If the whole set was converted, name that folder with --images"
            )

    def _is_in_place(self, name: str, path: Path) -> bool:
        written = portable(name).with_name(path.name)
        return path in (*self._places(written), *self._places(PurePosixPath(path.name)))

    def _contradicts(self, written: PurePosixPath, path: Path) -> bool:
        """Check whether the written folder shows that this file is a different image of the same name."""
        if not written.parent.parts:
            return False
        homes = [home for home in self._places(written.parent) if self._images_in(home)]
        if homes and _folders(path) not in (_folders(home / path.name) for home in homes):
            return True
        root = next(root for root in self.roots if root in path.parents)
        splits = {_split(written), _split(path.relative_to(root))} - {None}
        is_foreign = written.is_absolute() or ".." in written.parts or ":" in written.parts[0]
        agrees = _shared(_telling(path), _telling(written)) == len(_telling(written))
        return len(splits) > 1 or (bool(self._as_written) and not is_foreign and not agrees)

    def _refuse_strays(self) -> None:
        """Refuse images of one written folder that are found in several, unless those hold nothing else."""
        groups = defaultdict(list)
        for name in self._found:
            groups[portable(name).parent].append(name)
        claimed = set(self._found.values())
        for names in groups.values():
            paths = [self._found[name] for name in names]
            folders = {path.parent: path for path in paths}
            if len(folders) == 1:
                continue
            anchors = [self._found[name] for name in names if name in self._as_written]
            one_split = len(set(map(_split, folders.values()))) == 1
            nothing_else = all(claimed.issuperset(self._images_in(each)) for each in folders)
            if anchors or not one_split or not nothing_else:
                ((home, _),) = Counter(path.parent for path in anchors or paths).most_common(1)
                for name, path in zip(names, paths, strict=True):
                    if path.parent != home:
                        self._refuse(name)

    def _refuse(self, name: str) -> None:
        self._problems[name] = (
            f"{name} is missing, and {self._found[name]} is in another folder than the labels "
            "show; restore it, fix its path, or name the folder with --images"
        )


def fold(name: str) -> str:
    return normalize("NFC", name).casefold()


def _by_stem(root: Path) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for path in files_under(root, SUFFIXES):
        index[fold(path.stem)].append(path)
    return index


def _images_in(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError):  # a written path may be anything
        return files_under(folder, SUFFIXES, depth=0)
    return []


def _folders(file: PurePath) -> list[str]:
    return [fold(part) for part in reversed(file.parent.parts)]


def _telling(file: PurePath) -> list[str]:
    return [folder for folder in _folders(file) if folder not in _GENERIC_FOLDERS]


def _exact_name(file: PurePath) -> list[str]:
    return [file.name]


def _starts(words: list[str]) -> list[tuple[str, ...]]:
    """Return every prefix of the list, from the whole of it down to the empty one."""
    return [tuple(words[:count]) for count in range(len(words), -1, -1)]


def _shared(one: Iterable[str], other: Iterable[str]) -> int:
    same = [a == b for a, b in zip(one, other, strict=False)]
    return [*same, False].index(False)


def _split(file: PurePath) -> str | None:
    found = _SPLIT.search("/".join(_folders(file)[:2]))
    return found[1] if found else None
