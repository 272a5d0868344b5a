"""Notices labels that no reader takes, and two formats in one folder that disagree."""

import re
import shlex
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from robust_det.core.instances import from_xywh
from robust_det.data.annotations import Sample
from robust_det.data.assemble import to_sample
from robust_det.data.dataset import Dataset
from robust_det.data.entries import Entry
from robust_det.data.images import SUFFIXES, VIDEOS, files_under, image_stem
from robust_det.data.locate import absolute
from robust_det.data.reader import Parsed
from robust_det.data.splits import split_named, split_of
from robust_det.data.text import fold, read_text

_STRUCTURED = (
    ".json",
    ".jsonl",
    ".ndjson",
    ".geojson",
    ".manifest",
    ".odgt",
    ".xml",
    ".csv",
    ".tsv",
    ".yaml",
    ".yml",
)
_OPAQUE = (
    ".xlsx",
    ".xls",
    ".ods",
    ".parquet",
    ".tfrecord",
    ".record",
    ".mat",
    ".pkl",
    ".names",
    ".labels",
    ".pbtxt",
)
_ALL = (".txt", *_STRUCTURED, *_OPAQUE)

_LABEL_NAME = re.compile(r"annot|label|ground.?truth|box|(?<![a-z])gts?(?![a-z])", re.I)
_BOX_WORD = re.compile(
    r"bbox|bounding|(?<![a-z])(box(es)?|[xy]_?(min|max)|x1|points|polygon|regions?|rect(angle)?"
    r"|annotations?|coordinates|objects|labels?|class(es)?)(?![a-z])",
    re.I,
)
_FOUR_NUMBERS = re.compile(r"(?<![\w.-])(-?\d[\d.]*[ \t,;\"]+){3}-?\d")
_YOLO = re.compile(r"\A\s*\d[\d.]*(\s+\d?\.\d+){4}")
_NAME_THEM = (
    "YOLO and Darknet labels need class names. Add a data.yaml with `val:` and `names:`, or a "
    "classes.txt with a class on each line; if there is one, give that as --data"
)
_LOOK_CLOSER = (
    "To see what is wrong, give that file as --data with its --data-format; or export the labels "
    "in a format of docs/data.md"
)
_SLACK = 2.0  # pixels; converters round, and VOC counts from 1


def refuse_videos(path: Path) -> None:
    """Explain how to extract frames, if the path is a video or a folder of nothing but videos."""
    files = files_under(path, SUFFIXES | VIDEOS)
    if files and all(file.suffix.lower() in VIDEOS for file in files):
        raise ValueError(
            f"{files[0]} is a video. Extract its frames into a new folder, and give that as --data: "
            f"ffmpeg -i {shlex.quote(str(files[0]))} -vf fps=1 frames/frame_%06d.png"
        )


def refuse_unread_labels(images: Path, label_folders: list[Path]) -> None:
    """Refuse to take images for unlabelled, if files among them or in these folders look like labels."""
    names = {
        fold(name) for image in files_under(images, SUFFIXES) for name in (image.stem, image.name)
    }
    splits = ("", split_of(absolute(images).parts[-2:]))
    nearby = [
        file
        for folder in label_folders
        for file in files_under(folder, _ALL)
        if fold(file.stem) in names
        and split_of(file.relative_to(folder.parent).parent.parts) in splits
    ]
    for file in files_under(images, _ALL) + nearby:
        suffix = file.suffix.lower()
        text = "" if suffix in _OPAQUE else read_text(file)[:100_000]
        if suffix in _STRUCTURED and not text.strip():
            raise ValueError(f"{file} is empty; export the labels again, or remove it")
        is_named_so = fold(file.stem) in names or _LABEL_NAME.search(str(file.relative_to(images)))
        has_boxes = suffix in _OPAQUE or (suffix in _STRUCTURED and _BOX_WORD.search(text))
        if is_named_so or has_boxes or _FOUR_NUMBERS.search(text):
            raise ValueError(
                f"{file} looks like labels for {images}, but cannot be read; it starts with "
                f"{text[:40]!r}. {_NAME_THEM if _YOLO.search(text) else _LOOK_CLOSER}. To score "
                "without labels, move the images to a folder of their own, or use read_folder."
            )


def difference(dataset: Dataset, first: Parsed, second: Parsed) -> str | None:
    """Describe the first disagreement between the data set of the first labels and the second, if any."""
    splits = {split_named(entry.split) for entry in first.entries}
    stems = {fold(image_stem(entry.name)) for entry in first.entries}
    by_stem = defaultdict(list)
    for entry in second.entries:
        stem = fold(image_stem(entry.name))
        is_of_the_split = split_named(entry.split) in splits or "" in splits
        if is_of_the_split and entry.boxes and stem not in stems:
            return f"only the second labels {entry.name}"
        if is_of_the_split or not entry.split:
            by_stem[stem].append(entry)
    for sample in dataset.samples:
        twins = by_stem[fold(image_stem(sample.name))]
        causes = [_between(sample, first.classes, twin, second.classes) for twin in twins]
        if causes and all(causes):
            return causes[0]
    return None


def _between(
    sample: Sample, classes: list[str], entry: Entry, its_classes: list[str]
) -> str | None:
    """Describe an object that only one of two labellings of an image has, if there is one."""
    entry.size = (sample.width, sample.height) if sample.width else entry.size
    entry.relative |= any(box.is_fraction for box in entry.boxes)
    if entry.relative and not entry.size:
        return None  # there is nothing to compare them by
    twin = to_sample(entry, len(its_classes), Counter())
    return _only_in("first", sample, classes, twin, its_classes) or _only_in(
        "second", twin, its_classes, sample, classes
    )


def _only_in(
    which: str, sample: Sample, classes: list[str], other: Sample, other_classes: list[str]
) -> str | None:
    """Describe an object of the sample that the other one lacks, if there is one."""
    corners = from_xywh(other.boxes)
    names = np.array([fold(other_classes[index]) for index in other.categories], dtype=str)
    # Some formats cannot mark a crowd, and drop it or keep it as an object.
    objects = sample.with_rows(~sample.crowd)
    for box, category in zip(objects.boxes, objects.categories, strict=True):
        is_near = np.abs(corners - from_xywh(box)).max(1, initial=0) <= _SLACK
        if not (is_near & (names == fold(classes[category]))).any():
            place = f"at x {box[0]:.0f}, y {box[1]:.0f} in {sample.name}"
            return f"only the {which} has a {classes[category]} {place}"
    return None
