"""Pairs label files with images, for the formats that have one label file per image."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from robust_det.core.settings import DataOptions
from robust_det.data.images import SUFFIXES, files_under, portable
from robust_det.data.locate import LABEL_FOLDERS, Locator, fold
from robust_det.data.reader import (
    EVERY_CLASS,
    Box,
    Classes,
    Entry,
    Parsed,
    Size,
    image_ids,
    listed_splits,
    split_of_folders,
)

Named = tuple[str | None, Box]
"""A box with the name of its class, or with None for a region that every class ignores."""


class LabelFile(NamedTuple):
    file: Path
    filename: str  # of the image, if it states one
    size: Size | None
    objects: list[Named]


def root_of(path: Path) -> Path:
    """Return the folder that holds both the labels at `path` and their images."""
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    return folder.parent if folder.name.lower() in LABEL_FOLDERS else folder


def pair_up(
    source: Path,
    labels: list[LabelFile],
    root: Path,
    homes: list[Path],
    request: DataOptions,
    fixed: Sequence[str] = (),
) -> Parsed:
    """Pair the label files under `root` with the images in `homes`. A format may have `fixed` classes."""
    classes = Classes((name for each in labels for name, _ in each.objects if name), fixed)
    own = [each.file.absolute().relative_to(root).with_suffix("").as_posix() for each in labels]
    ids = image_ids([each.file.stem for each in labels], own)
    locator = Locator(homes, request.images)
    names = [each.filename or each.file.stem for each in labels]
    if request.with_images:
        names = _image_names(labels, own, locator)
    entries = [
        Entry(key, name, each.size, numbered(each.objects, classes))
        for each, key, name in zip(labels, ids, names, strict=True)
    ]
    parsed = Parsed(source, entries, classes.names, classes.ids(), Counter(), locator)
    listed = listed_splits(root) if source.is_dir() else {}
    for entry, label, name in zip(entries, labels, own, strict=True):
        by_folder = split_of_folders(name.split("/")[:-1])
        entry.split = listed.get(label.file.stem, "unlisted") if listed else by_folder
    parsed.paired, parsed.ordered = True, bool(fixed)
    parsed.unlisted = "images without a label file, left out" if source.is_dir() else ""
    return parsed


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
            box = box.joined(objects[key][1])
            notes["boxes joined to another of the same group"] += 1
        objects[key] = name, box
    return list(objects.values())


def _image_names(labels: list[LabelFile], own: list[str], locator: Locator) -> list[str]:
    """Name each label file's image. Its own name is preferred, since renaming leaves the one inside stale."""
    in_pairs = any(locator.candidates(name) for name in own)
    places = {(each.file.parent, each.file.suffix.lower()) for each in labels}
    labelled = {fold(file.stem) for home, kind in places for file in files_under(home, {kind}, 0)}
    names = []
    for each, name in zip(labels, own, strict=True):
        stated = portable(each.filename)
        has_suffix = stated.suffix.lower() in SUFFIXES
        stem = stated.stem if has_suffix else stated.name
        is_own = fold(stem) == fold(each.file.stem)
        if has_suffix and (is_own or locator.candidates(name + stated.suffix)):
            name += stated.suffix
        elif stem and not in_pairs and fold(stem) not in labelled:
            name = each.filename
        names.append(name)
    return names
