"""Finds the images that a label file names. A missing one is never replaced by another file."""

import os
import re
from collections import Counter, defaultdict
from functools import cache
from itertools import chain
from pathlib import Path, PurePath
from urllib.parse import unquote

from robust_det.data.entries import Entry
from robust_det.data.images import SUFFIXES, files_under, image_stem, portable
from robust_det.data.splits import split_named, split_of
from robust_det.data.text import fold

LABEL_FOLDER = re.compile(r"(?i)(annot|label|json).*|anns?|xmls?|txts?|gts?|.*(label|annotation)s?")
IMAGE_FOLDER = re.compile(r"(?i)(jpeg)?images?|imgs?")
_FIX = "restore it, fix its path, or name its folder with --images"

Tail = tuple[str, ...]


class Locator:
    """Finds each image at its path as written, or else by the longest matching tail of that path.

    An image in one split's folder is never taken for the labels of another split.

    Args:
        roots: the folders to search, the likeliest first.
        images: the folder that the user named, which is then the only one.
        labels: the file or folder of the labels, whose path may name their split.
    """

    def __init__(
        self, roots: list[Path], images: str | Path | None = None, labels: Path | None = None
    ) -> None:
        self.is_named = bool(images)
        self.roots = [absolute(root) for root in ([images] if images else roots)]
        inner = ("",) if images else ("", "images", "JPEGImages", "data")
        self._usual = [self.roots[0] / name for name in inner] + self.roots[1:]
        self._index = cache(_by_tail)
        # A folder above both the labels and the images does not tell them apart, whatever its name.
        labels = absolute(labels or self.roots[0])
        common = Path(os.path.commonpath([labels, *self.roots]))
        self._labels_split = split_of(labels.relative_to(common).parts[-3:])
        self._top = self.roots[0] if images else common

    @classmethod
    def around(cls, labels: Path, images: str | Path | None) -> "Locator":
        """Search around a label file, as annotations/instances_val2017.json is beside [images/]val2017/."""
        here = absolute(labels).parent
        name = labels.stem.rpartition("_")[2]
        named = [root / middle / name for root in (here, here.parent) for middle in ("", "images")]
        beside = [here.parent] if LABEL_FOLDER.fullmatch(here.name) else []
        return cls([*filter(os.path.isdir, named), here, *beside], images, labels)

    def locate(self, entries: list[Entry]) -> None:
        """Give each entry its path or its problem. The other images show where each one belongs."""
        entries = [entry for entry in entries if not (entry.path or entry.problem)]
        for entry in entries:
            entry.path = self._as_written(entry.name)
        moved = [entry for entry in entries if not entry.path]
        if not moved:
            return
        anchors = {entry.path.parent for entry in entries if entry.path}
        written_folders = {_folder(portable(entry.name)) for entry in entries} - {""}
        for entry in moved:
            self._search(entry, written_folders)
        self._check_suffixes(entries)
        self._refuse_strays(entries, anchors)
        claims = Counter(entry.path for entry in entries)
        for entry in moved:
            if entry.path and claims[entry.path] > 1:
                _refuse(entry, "is an image that other labels are for too")

    def candidates(self, name: str) -> list[Path]:
        """Return the images with the longest tail of this path, in the first root that has any."""
        for root in self.roots:
            for written in (name, unquote(name.partition("?")[0])):  # it may be a URL
                for tail in _tails(portable(written)):
                    if tail in self._index(root):
                        return self._index(root)[tail]
        return []

    def _as_written(self, name: str) -> Path | None:
        written = portable(name)
        if self.is_named and (written.is_absolute() or ".." in written.parts):
            return None
        # Path.is_file raises on a name too long.
        return next(filter(os.path.isfile, (home / written for home in self._usual)), None)

    def _search(self, entry: Entry, written_folders: set[str]) -> None:
        """Find an image that is not at its written path, or say why no file of its name will do."""
        written = portable(entry.name)
        splits = {self._labels_split, split_of(written.parts[-3:-1]), split_named(entry.split)}
        splits.discard("")

        def is_of_another_split(file: Path) -> bool:
            return bool(splits) and self._split_of(file) not in {"", *splits}

        def misfit(file: Path) -> tuple[bool, ...]:
            return (
                is_of_another_split(file),
                self._split_of(file) not in splits,
                fold(file.suffix) != fold(written.suffix),
                file.name != written.name,
            )

        files = sorted(self.candidates(entry.name), key=misfit)
        if not files:
            entry.problem = f"{entry.title} is not under {self.roots[0]}; {_FIX}"
            return
        entry.path = best = files[0]
        root = next(root for root in self.roots if root in best.parents)
        folder = _folder(best.relative_to(root))
        # A folder may have been renamed, but not if the disk has the old name or the labels the new.
        is_known = (_folder(written), "") in self._index(root) or folder in written_folders
        if is_of_another_split(best):
            _refuse(entry, "is in another split than its labels")
        elif is_known and _folder(written) not in (folder, ""):
            _refuse(entry, "is in another folder than the labels show")
        elif files[1:] and misfit(files[1]) == misfit(best):
            _refuse(entry, f"fits it no better than {files[1]}")
        elif not entry.label_file:
            entry.note = "images found at another path than the one written"

    def _check_suffixes(self, entries: list[Entry]) -> None:
        """Accept another file extension only if the whole set has it, as a run's saved PNGs do."""
        paths = [(entry, entry.path) for entry in entries if entry.path]
        converted = [
            (entry, path)
            for entry, path in paths
            if portable(entry.name).suffix.lower() in SUFFIXES - {path.suffix.lower()}
        ]
        # Elsewhere, files of the same stems may well be masks or previews.
        are_in_place = len(converted) > 1 and all(
            path.parent in self._usual
            or self._as_written(str(portable(entry.name).with_name(path.name)))
            for entry, path in converted
        )
        has_one_suffix = len({path.suffix.lower() for _, path in paths}) == 1
        for entry, path in converted:
            if has_one_suffix and (self.is_named or are_in_place):
                entry.note = f"images read as {path.suffix}, to which the set was converted"
            else:
                _refuse(entry, "is another file, unless the whole set was converted")

    def _refuse_strays(self, entries: list[Entry], anchors: set[Path]) -> None:
        """Refuse images of one written folder that are found in several, unless those hold nothing else.

        The `anchors` are the folders in which images were found as written.
        """
        written_folders: dict[PurePath, dict[Path, list[Entry]]] = defaultdict(dict)
        for entry in entries:
            if entry.path:
                homes = written_folders[portable(entry.name).parent]
                homes.setdefault(entry.path.parent, []).append(entry)
        claimed = {entry.path for entry in entries}
        for homes in written_folders.values():
            if len(homes) == 1:
                continue
            images = [image for home in homes for image in files_under(home, SUFFIXES, depth=0)]
            is_one_split = len(set(map(self._split_of, images))) == 1
            if is_one_split and claimed.issuperset(images) and anchors.isdisjoint(homes):
                continue
            del homes[max(homes, key=lambda home: (home in anchors, len(homes[home])))]
            for entry in chain(*homes.values()):
                _refuse(entry, "is in another folder than the other images")

    def _split_of(self, image: Path) -> str:
        return split_of(image.parent.parts[len(self._top.parts) :])


def _refuse(entry: Entry, cause: str) -> None:
    entry.problem = f"{entry.title} is missing, and {entry.path} {cause}; {_FIX}"
    entry.path = None


def absolute(path: str | Path) -> Path:
    """Return the path from the root, without `..` but with its links as they are."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def _tails(image: PurePath) -> list[Tail]:
    """Return each tail of a path, longest first, without its suffix and folders such as `images`."""
    parts = [
        fold(folder)
        for folder in image.parent.parts
        if not (LABEL_FOLDER.fullmatch(folder) or IMAGE_FOLDER.fullmatch(folder))
    ]
    parts.append(fold(image_stem(image.name)))
    return [tuple(parts[start:]) for start in range(len(parts))]


def _folder(image: PurePath) -> str:
    """Return the last folder of a path that is not just called `images` or the like, or ""."""
    return ("", *_tails(image)[0])[-2]


def _by_tail(root: Path) -> dict[Tail, list[Path]]:
    """Index the images by their tails. A folder that holds any is listed too, as (name, "")."""
    index = defaultdict(list)
    for path in files_under(root, SUFFIXES):
        relative = path.relative_to(root)
        for tail in _tails(relative):
            index[tail].append(path)
        index[_folder(relative), ""] = []
    return index
