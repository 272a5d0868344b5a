"""Reads the formats that have one label file for each image, and pairs those files with the images."""

import os
from collections import Counter
from pathlib import Path
from typing import ClassVar, NamedTuple

from robust_det.core.settings import DataOptions
from robust_det.data.images import SUFFIXES, files_under, image_stem, portable
from robust_det.data.locate import LABEL_FOLDER, Locator, absolute
from robust_det.data.reader import (
    EVERY_CLASS,
    NO_LABELS,
    Box,
    Classes,
    Entry,
    Parsed,
    Reader,
    Size,
    identify,
    is_marked,
    likely_files,
)
from robust_det.data.splits import is_split, split_named, split_of
from robust_det.data.text import fold, read_lines

Named = tuple[str | None, Box]
"""A box with the name of its class, or with None for a region that every class ignores."""


class LabelFile(NamedTuple):
    objects: list[Named]
    image: str = ""  # its file name, if that is stated
    size: Size | None = None


class PairedReader(Reader):
    """A reader for a folder of label files, one of them, or a split's list in ImageSets.

    The label files have the first of `suffixes`.
    """

    classes: ClassVar[tuple[str, ...]] = ()  # where the format fixes them
    depth: ClassVar[int] = 8  # how many folders down a set's label files may lie
    listed_in: ClassVar[str] = ""  # the folder of the label files, from the one that has ImageSets

    @classmethod
    def read_file(cls, file: Path, notes: Counter[str]) -> LabelFile | None:
        """Read one label file, or return None if it is some other file of the same suffix."""
        raise NotImplementedError

    @classmethod
    def claims(cls, file: Path) -> bool:
        return super().claims(file) or cls._listed_folder(file) is not None

    @classmethod
    def found_in(cls, folder: Path, depth: int = 3) -> list[Path]:
        files = likely_files(folder, cls.suffixes[:1], depth)
        return [folder] if any(is_marked(file, cls.marks) for file in files) else []

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        suffix = cls.suffixes[0]
        folder = path if path.is_dir() else path.parent
        files = files_under(path, {suffix}, cls.depth)
        splits = _listed_splits(absolute(folder)) if path.is_dir() else {}
        if listed_folder := cls._listed_folder(path):
            folder = listed_folder
            splits = dict.fromkeys(_read_list(path), split_named(path.stem))
            files = list(filter(Path.is_file, (folder / f"{stem}{suffix}" for stem in splits)))
        elif path.is_file() and path.suffix.lower() == ".txt" != suffix:
            raise ValueError(
                f"{path} is neither labels of a known format nor a list in ImageSets; "
                "give the data set's folder"
            )

        notes = Counter[str]()
        labels = {file: label for file in files if (label := cls.read_file(file, notes))}
        if not labels:
            raise ValueError(
                f"{path} labels no image; give the data set's folder or its label file"
            )
        names = (name for label in labels.values() for name, _ in label.objects if name)
        classes = Classes(names, listed=cls.classes)
        locator = Locator(_image_folders(absolute(folder), labels), request.images, folder)
        entries = _entries(labels, absolute(folder), classes)
        if splits:
            entries = _as_listed(entries, splits)
        parsed = Parsed(path, identify(entries), classes.names, classes.ids(), notes, locator)
        _use_stated_names(entries, labels, locator)
        parsed.lists_images = bool(splits) or path.is_file()
        parsed.ordered = bool(cls.classes)
        return parsed

    @classmethod
    def _listed_folder(cls, file: Path) -> Path | None:
        """Return the folder of the label files, if this file is a list of them."""
        if cls.listed_in and file.suffix.lower() == ".txt" and not is_marked(file, cls.marks):
            folders = (home / cls.listed_in for home in absolute(file).parents[:4])
            return next(filter(Path.is_dir, folders), None)
        return None


def _read_list(file: Path) -> list[str]:
    return read_lines(file, lambda line: image_stem(line.split()[0]))


def _listed_splits(folder: Path) -> dict[str, str]:
    """Return the split of each image's stem, from the lists that VOC and KITTI keep in ImageSets."""
    for home in (folder, *folder.parents[:3]):
        lists = sorted([*home.glob("ImageSets/Main/*.txt"), *home.glob("ImageSets/*.txt")])
        lists = [file for file in lists if is_split(file.stem)]
        if splits := {stem: split_named(file.stem) for file in lists for stem in _read_list(file)}:
            return splits
    return {}


def _as_listed(entries: list[Entry], splits: dict[str, str]) -> list[Entry]:
    """Give each entry its listed split. A listed image without a label file shows no objects."""
    stems = [image_stem(entry.name) for entry in entries]
    for entry, stem in zip(entries, stems, strict=True):
        entry.split = splits.get(stem, "unlisted")
    # A split without any label file, such as a benchmark's test set, is not one of empty scenes.
    labelled_splits = {entry.split for entry in entries}
    for stem in sorted(splits.keys() - stems):
        if splits[stem] in labelled_splits:
            entries.append(Entry(stem, stem, split=splits[stem], note=NO_LABELS))
    return entries


def _image_folders(folder: Path, labels: dict[Path, LabelFile]) -> list[Path]:
    """Return where the images of the label files in a folder may be, the likeliest place first."""
    if (folder / "JPEGImages").is_dir():
        return [folder / "JPEGImages"]
    beside = []
    above = []
    for home in (folder, *folder.parents[:2]):
        if LABEL_FOLDER.fullmatch(home.name):
            names = home.name.replace("label", "image"), "JPEGImages", "images"
            beside += [home.with_name(name) for name in names if name != home.name]
            # KITTI's label_2 is for image_2 alone, and not for the other camera's image_3.
            if not home.name[-1].isdigit():
                above.append(home.parent)
    twins = list(filter(Path.is_dir, beside + above))
    stated = {
        absolute(file.parent / portable(label.image).parent) for file, label in labels.items()
    }
    return [folder, *twins[:1], *sorted(filter(os.path.isdir, stated))]


def _entries(labels: dict[Path, LabelFile], folder: Path, classes: Classes) -> list[Entry]:
    """Make an entry for each label file, named by that file's path within the folder."""
    # Where stems repeat, this path is the id, and stored runs have it from these folders' parent.
    if folder.name.lower() in ("annotations", "labels", "xml", "xmls"):
        folder = folder.parent
    entries = []
    for file, label in labels.items():
        relative = absolute(file).relative_to(folder)
        name = relative.with_suffix("").as_posix()
        boxes = numbered(label.objects, classes)
        split = split_of(relative.parts[:-1])
        entries.append(Entry(name, name, label.size, boxes, split=split, label_file=file))
    return entries


def _use_stated_names(
    entries: list[Entry], labels: dict[Path, LabelFile], locator: Locator
) -> None:
    """Take the image's suffix from inside its label file, and its whole name if none is in a pair.

    A label file's own name comes first, since renaming leaves the one inside stale.
    """
    in_pairs = any(locator.candidates(entry.name) for entry in entries)
    places = {(file.parent, file.suffix.lower()) for file in labels}
    labelled = {fold(file.stem) for home, kind in places for file in files_under(home, {kind}, 0)}
    for entry, (file, label) in zip(entries, labels.items(), strict=False):
        stem = fold(image_stem(label.image))
        suffix = portable(label.image).suffix.lower()
        suffixes = (image.suffix.lower() for image in locator.candidates(entry.name))
        if suffix in SUFFIXES and (stem == fold(file.stem) or suffix in suffixes):
            entry.name += suffix
        elif stem and not in_pairs and stem not in labelled:
            entry.name = label.image


def numbered(objects: list[Named], classes: Classes) -> list[Box]:
    return [
        box._replace(category=EVERY_CLASS if name is None else classes.index(name))
        for name, box in objects
    ]


def join_parts(parts: list[tuple[object, Named]], notes: Counter[str]) -> list[Named]:
    """Merge the outlines that share a class and a group into one object. None means no group."""
    objects: dict[object, Named] = {}
    for position, (group, (name, box)) in enumerate(parts):
        key = position if group is None else (name, str(group))
        if key in objects:
            _, other = objects[key]
            box = Box.around(box.corners + other.corners, box.crowd or other.crowd)
            notes["boxes joined to another of the same group"] += 1
        objects[key] = name, box
    return list(objects.values())
