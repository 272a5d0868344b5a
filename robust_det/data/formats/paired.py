"""Reads the formats that have one label file for each image, and pairs those files with the images."""

import os
from collections import Counter
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from typing import ClassVar, NamedTuple

from robust_det.core.settings import DataOptions
from robust_det.data.entries import Box, Entry, Size
from robust_det.data.images import SUFFIXES, files_under, image_stem, portable
from robust_det.data.locate import LABEL_FOLDER, Locator, absolute
from robust_det.data.reader import (
    NO_LABELS,
    Classes,
    Named,
    Parsed,
    Reader,
    identify,
    is_marked,
    likely_files,
)
from robust_det.data.splits import is_split, split_named, split_of
from robust_det.data.text import fold, read_lines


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
        if "ImageSets" in absolute(file).parts:
            return cls._listed_folder(file) is not None
        return super().claims(file)

    @classmethod
    def found_in(cls, folder: Path, depth: int = 3) -> list[Path]:
        files = likely_files(folder, cls.suffixes[:1], depth)
        return [folder] if any(is_marked(file, cls.marks) for file in files) else []

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        """Read the label files, and give each image the split that a list or its folder names."""
        folder = path if path.is_dir() else path.parent
        files = files_under(path, cls.suffixes[:1], cls.depth)
        splits = {}
        if listed_folder := cls._listed_folder(path):
            folder = listed_folder
            splits = _read_list(path)
            files = list(
                filter(Path.is_file, (folder / (name + cls.suffixes[0]) for name in splits))
            )
        notes = Counter[str]()
        labels = {file: label for file in files if (label := cls.read_file(file, notes))}
        if not labels:
            raise ValueError(
                f"{path} is neither labels of a known format nor a list of label files in "
                "ImageSets; give the data set's folder"
            )
        names = (name for label in labels.values() for name, _ in label.objects if name)
        classes = Classes(names, listed=cls.classes)
        locator = Locator(_image_folders(absolute(folder)), request.images, folder)

        entries = []
        lists_images = True
        lists_near = cache(_lists_near)
        for lists, files_of_lists in groupby(labels, lambda file: lists_near(file.parent)):
            group = [_entry(file, labels[file], folder, classes) for file in files_of_lists]
            if path.is_dir():
                splits = _listed_splits(lists, group)
                lists_images &= bool(splits)
            entries += _as_listed(group, splits)
        _use_stated_names(identify(entries), labels, locator)
        parsed = Parsed(path, entries, classes.names, classes.ids(), notes, locator)
        parsed.lists_images = lists_images
        parsed.ordered = bool(cls.classes)
        return parsed

    @classmethod
    def _listed_folder(cls, file: Path) -> Path | None:
        """Return the folder of the label files, if this file is a list of them."""
        is_list = "ImageSets" in absolute(file).parts or cls.suffixes[0] != ".txt"
        if cls.listed_in and is_list and file.suffix.lower() == ".txt":
            folders = (home / cls.listed_in for home in absolute(file).parents[:4])
            return next(filter(Path.is_dir, folders), None)
        return None


def _lists_near(folder: Path) -> list[Path]:
    """Return the splits' lists for a folder of label files: those in ImageSets, or else in a folder above."""
    homes = absolute(folder), *absolute(folder).parents[:3]
    for patterns in (("ImageSets/Main/*.txt", "ImageSets/*.txt"), ("*.txt",)):
        for home in homes:
            files = (file for pattern in patterns for file in home.glob(pattern))
            if lists := sorted(
                file for file in files if is_split(file.stem) or file.stem == "trainval"
            ):
                return lists
    return []


def _listed_splits(lists: list[Path], entries: list[Entry]) -> dict[str, str]:
    """Return the split of each listed image. Of trainval.txt and val.txt, the second counts."""
    splits = dict(chain(*(_read_list(file).items() for file in lists)))
    if not lists or "ImageSets" in lists[0].parts:
        return splits
    # Other lists have the images' paths. They may be another data set's, or repeat the folders' splits.
    by_stem = {name.rpartition("/")[2]: split for name, split in splits.items()}
    are_of_these = any(entry.name.rpartition("/")[2] in by_stem for entry in entries)
    has_split_folders = len({entry.split for entry in entries}) > 1
    return by_stem if are_of_these and not has_split_folders else {}


def _read_list(file: Path) -> dict[str, str]:
    """Return the split of each image in a list, by its path without the suffix."""

    def name(line: str) -> str:
        # A class's list, such as cat_val.txt, and a list of video frames have a number after each.
        written = line.split()[0] if "_" in file.stem or "/" in line else line
        return (portable(written).parent / image_stem(written)).as_posix()

    split = "train" if file.stem == "trainval" else split_named(file.stem)
    return dict.fromkeys(read_lines(file, name), split)


def _as_listed(entries: list[Entry], splits: dict[str, str]) -> list[Entry]:
    """Give each entry its listed split, if there are lists. A listed image without a label file is empty."""
    unlabelled = dict(splits)
    for entry in entries if splits else ():
        parts = entry.name.split("/")
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        name = next(filter(splits.__contains__, tails), "")
        entry.split = splits.get(name, "unlisted")
        unlabelled.pop(name, None)
    # A split without any label file, such as a benchmark's test set, is not one of empty scenes.
    labelled_splits = {entry.split for entry in entries}
    for name, split in unlabelled.items():
        if split in labelled_splits:
            entries.append(Entry(name, name, split=split, note=NO_LABELS))
    return entries


def _image_folders(folder: Path) -> list[Path]:
    """Return where the images of the label files in a folder may be, the likeliest place first."""
    if (folder / "JPEGImages").is_dir():
        return [folder / "JPEGImages"]
    homes = [home for home in (folder, *folder.parents[:2]) if LABEL_FOLDER.fullmatch(home.name)]
    twins = [
        (home, home.with_name(name))
        for home in homes
        for name in (home.name.replace("label", "image"), "JPEGImages", "images")
        if name != home.name
    ]
    # KITTI's label_2 is for image_2 alone, and not for the other camera's image_3.
    twins += [(home, home.parent) for home in homes if not home.name[-1].isdigit()]
    for home, twin in twins:
        if (mirrored := twin / folder.relative_to(home)).is_dir():
            return [folder, mirrored]
        # labels/night is not for images/day. The locator itself keeps the splits apart.
        may_search = split_named(folder.name) or folder in homes
        if files_under(twin, SUFFIXES, depth=0) or (may_search and twin.is_dir()):
            return [folder, twin]
    return [folder]


def _entry(file: Path, label: LabelFile, folder: Path, classes: Classes) -> Entry:
    """Make a label file's entry, named by its path within the folder."""
    relative = file.relative_to(folder)
    # Where stems repeat, this path is the id, and stored runs have it from these folders' parent.
    if folder.name.lower() in ("annotations", "labels", "xml", "xmls"):
        relative = folder.name / relative
    name = relative.with_suffix("").as_posix()
    boxes = classes.numbered(label.objects)
    return Entry(
        name, name, label.size, boxes, split=split_of(relative.parts[:-1]), label_file=file
    )


def _use_stated_names(
    entries: list[Entry], labels: dict[Path, LabelFile], locator: Locator
) -> None:
    """Take the image's folder and suffix from inside its label file, and its name if none is in a pair.

    A label file's own name comes first, since renaming leaves the one inside stale.
    """
    in_pairs = any(locator.candidates(entry.name) for entry in entries)
    places = {(file.parent, file.suffix.lower()) for file in labels}
    labelled = {fold(file.stem) for home, kind in places for file in files_under(home, {kind}, 0)}
    for entry in entries:
        if not (entry.label_file and (stated := labels[entry.label_file].image)):
            continue
        stem = fold(image_stem(stated))
        is_same_stem = stem == fold(entry.label_file.stem)
        suffix = portable(stated).suffix.lower()
        path = absolute(entry.label_file.parent / portable(stated))
        suffixes = (image.suffix.lower() for image in locator.candidates(entry.name))
        if is_same_stem and not locator.is_named and os.path.isfile(path):  # noqa: PTH113
            entry.path = path
        elif suffix in SUFFIXES and (is_same_stem or suffix in suffixes):
            entry.name += suffix
        elif not in_pairs and stem not in labelled:
            entry.name = stated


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
