"""Notices labels that no reader takes, and two formats in one folder that disagree."""

import logging
import re
import shlex
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from robust_det.core.instances import from_xywh
from robust_det.data.annotations import Sample
from robust_det.data.assemble import to_sample
from robust_det.data.dataset import Dataset
from robust_det.data.images import SUFFIXES, VIDEOS, files_under, portable
from robust_det.data.locate import LABEL_FOLDERS, fold
from robust_det.data.reader import Entry, Parsed
from robust_det.data.text import read_text

logger = logging.getLogger(__name__)

_PROSE = {".txt"}
_STRUCTURED = {".json", ".jsonl", ".ndjson", ".geojson", ".manifest", ".odgt", ".xml", ".csv"}
_STRUCTURED |= {".tsv", ".yaml", ".yml"}
_OPAQUE = {".xlsx", ".xls", ".ods", ".parquet", ".tfrecord", ".record", ".mat", ".pkl"}
_OPAQUE |= {".names", ".labels", ".pbtxt"}
_ALL = _PROSE | _STRUCTURED | _OPAQUE

_LABEL_NAME = re.compile(r"annot|label|ground.?truth|box|(?<![a-z])gts?(?![a-z])", re.I)
_BOX_WORD = re.compile(
    r"bbox|bounding|(?<![a-z])(box(es)?|[xy]_?(min|max)|x1|points|polygon|regions?|rect(angle)?"
    r"|annotations?|coordinates|objects|labels?|class(es)?)(?![a-z])",
    re.I,
)
_FOUR_NUMBERS = re.compile(r"(?<![\w.-])(-?\d[\d.]*[ \t,;\"]+){3}-?\d")
_EXPORT = "Export them in a format of docs/data.md, such as COCO JSON"
_YOLO = re.compile(r"\A\s*\d+(\s+\d?\.\d+){4}")
_NAME_THEM = "Add a data.yaml with `val:` and `names:`, or a classes.txt with a class on each line"
_SLACK = 2.0  # pixels; converters round, and VOC counts from 1


def refuse_videos(path: Path) -> None:
    """Explain how to extract frames, if the path is a video or a folder of nothing but videos."""
    files = files_under(path, SUFFIXES | VIDEOS) if path.is_dir() else [path]
    if files and all(file.suffix.lower() in VIDEOS for file in files):
        raise ValueError(
            f"{files[0]} is a video. Extract its frames into a new folder, and give that as --data: "
            f"ffmpeg -i {shlex.quote(str(files[0]))} -vf fps=1 frames/%06d.png"
        )


def refuse_unread_labels(folder: Path) -> None:
    images = files_under(folder, SUFFIXES)
    names = {name.casefold() for image in images for name in (image.stem, image.name)}
    refusals = []
    for file in files_under(folder, _ALL):
        suffix, shown = file.suffix.lower(), file.relative_to(folder)
        text = "" if suffix in _OPAQUE else read_text(file)[:100_000]
        if _YOLO.search(text):
            raise _refusal(folder, f"YOLO or Darknet labels, such as {shown}", _NAME_THEM)
        is_named_so = file.stem.casefold() in names or _LABEL_NAME.search(str(shown))
        if suffix in _STRUCTURED and not text.strip():
            raise ValueError(f"{file} is empty; export the labels again, or remove it")
        has_boxes = suffix in _OPAQUE or (suffix in _STRUCTURED and _BOX_WORD.search(text))
        if is_named_so or has_boxes or _FOUR_NUMBERS.search(text):
            refusals.append(shown)
    if refusals:
        raise _refusal(folder, f"what looks like labels, in {refusals[0]}", _EXPORT)


def _refusal(folder: Path, what: str, fix: str) -> ValueError:
    return ValueError(
        f"{folder} has {what}, that cannot be read as they are. {fix}. To score without "
        "labels, give a folder that holds only the images, or use read_folder."
    )


def warn_of_labels_nearby(path: Path) -> None:
    """Warn of labels beside an image, or a folder of only images. The user chose that path, so it is read."""
    path = path.absolute()
    nearby = [path.with_suffix(suffix) for suffix in sorted(_ALL)] if path.name else []
    nearby += [path.parent / name for name in (*LABEL_FOLDERS, "Annotations", "label_2")]
    if labels := next((each for each in nearby if each.exists()), None):
        logger.warning("%s is read without labels; if %s has them, give that data.", path, labels)


def difference(dataset: Dataset, other: Parsed, listed: list[Entry] | None) -> str | None:
    """Describe the first disagreement, if any. `listed` has all the data set's images, or None for a split."""
    theirs = defaultdict(list)
    for entry in other.entries:
        theirs[_stem(entry.name)].append(entry)
    for sample in dataset.samples:
        twins = theirs.get(_stem(sample.name), [])
        found = [_between(sample, dataset.classes, twin, other.classes) for twin in twins]
        if found and all(found):
            return found[0]
    known = set(theirs) if listed is None else {_stem(entry.name) for entry in listed}
    extra = (entry for entry in other.entries if entry.boxes and _stem(entry.name) not in known)
    return next((f"only the second labels {entry.name}" for entry in extra), None)


def _stem(name: str) -> str:
    path = portable(name)
    return fold(path.stem if path.suffix.lower() in SUFFIXES else path.name)


def _between(sample: Sample, names: list[str], entry: Entry, its_names: list[str]) -> str | None:
    size = (sample.width, sample.height) if sample.width else entry.size
    relative = entry.relative or any(box.is_fraction and all(box[2:4]) for box in entry.boxes)
    if relative and size is None:
        return None  # nothing to compare them by
    twin = to_sample(replace(entry, size=size, relative=relative), len(its_names), Counter())
    sides = ("first", sample, names), ("second", twin, its_names)
    for (which, one, classes), (_, other, other_classes) in (sides, sides[::-1]):
        corners = from_xywh(other.boxes)
        kinds = np.array([fold(other_classes[each]) for each in other.categories], dtype=str)
        # Some formats cannot mark a crowd, and drop it or keep it as an object.
        for box, category in zip(one.boxes[~one.crowd], one.categories[~one.crowd], strict=True):
            near = np.abs(corners - from_xywh(box)).max(1, initial=0) <= _SLACK
            if not (near & (kinds == fold(classes[category]))).any():
                place = f"at x {box[0]:.0f}, y {box[1]:.0f} in {sample.name}"
                return f"only the {which} has a {classes[category]} {place}"
    return None
