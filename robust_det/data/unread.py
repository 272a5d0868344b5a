"""Notices labels that no reader takes, so that their images do not pass as unlabelled."""

import logging
import re
from pathlib import Path

from robust_det.data.images import SUFFIXES, files_under
from robust_det.data.locate import LABEL_FOLDERS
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


def _refusal(folder: Path, what: str, mend: str) -> ValueError:
    return ValueError(
        f"{folder} has {what}, that cannot be read as they are. {mend}. To score without "
        "labels, give a folder that holds only the images, or use read_folder."
    )


def warn_of_labels_nearby(path: Path) -> None:
    """For one image, or a folder of nothing but images: those were chosen, so they are read."""
    path = path.absolute()
    nearby = [path.with_suffix(suffix) for suffix in sorted(_ALL)] if path.name else []
    nearby += [path.parent / name for name in (*LABEL_FOLDERS, "Annotations", "label_2")]
    if labels := next((each for each in nearby if each.exists()), None):
        logger.warning("%s is read without labels; if %s has them, give that data.", path, labels)
