"""Hugging Face's image folders: a metadata.jsonl with a line for each image."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from robust_det.core.settings import DataOptions
from robust_det.data.entries import Box, Entry, Size
from robust_det.data.formats.coco import read_bbox
from robust_det.data.formats.yolo import read_names
from robust_det.data.images import portable
from robust_det.data.locate import Locator, absolute
from robust_det.data.reader import Classes, Parsed, Reader, identify, stated_size
from robust_det.data.splits import split_of
from robust_det.data.text import JsonObject, flag, identity, json_objects, number, read_lines

_CLASS_KEYS = ("category", "categories", "category_id", "label", "labels")
_CROWD_KEYS = ("iscrowd", "is_crowd")
_KEYS = ("bbox", "area", *_CROWD_KEYS, *_CLASS_KEYS)


class _Line(NamedTuple):
    name: str
    id: object  # None unless it has an `image_id`
    size: Size | None
    objects: list[tuple[int | str, Box]]  # each with its category, a number or a name


class ImageFolder(Reader):
    """A metadata.jsonl whose `objects` have a `bbox` as x, y, width, height, and a `category`."""

    suffixes = (".jsonl",)
    marks = ('"file_name"', '"bbox"')
    precedence = 8

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        """Read the lines. Numbered categories get their names from a classes.txt nearby, if any."""
        lists = (home / "classes.txt" for home in absolute(path).parents[:2])
        names = next(map(read_names, filter(Path.is_file, lists)), [])
        lines = read_lines(path, partial(_parse_line, names))
        categories = {category for line in lines for category, _ in line.objects}
        by_number = {key: names[key] for key in categories if names and isinstance(key, int)}
        name_of = {category: str(category) for category in categories} | by_number
        classes = Classes(name_of.values(), listed=names)

        entries: dict[str, Entry] = {}
        for line in lines:
            split = split_of(portable(line.name).parts[:-1])
            entry = entries.setdefault(
                line.name, Entry(line.name, line.name, line.size, split=split)
            )
            for category, box in line.objects:
                entry.boxes.append(box._replace(category=classes.index(name_of[category])))
        identify(list(entries.values()))
        stated_ids = {identity(line.id): line.name for line in lines if line.id is not None}
        if len(stated_ids) == len(set(stated_ids.values())) == len(entries):
            for key, name in stated_ids.items():
                entries[name].id = key

        ids = classes.ids()
        if by_number:  # the lines of classes.txt
            ids = {index: index for index in range(len(classes.names))}
        locator = Locator([path.parent], request.images, path)
        parsed = Parsed(path, list(entries.values()), classes.names, ids, Counter(), locator)
        parsed.ordered = bool(names)
        parsed.may_be_corners = True
        return parsed


def _parse_line(names: list[str], line: str) -> _Line:
    """Parse one image's line, whose objects are a list of dicts or a dict of lists."""
    row = json.loads(line)
    if not isinstance(row, dict) or not row.get("file_name"):
        raise ValueError("it has no 'file_name'")
    items = row.get("objects", row) or []
    if isinstance(items, dict):  # a list for each field, as `datasets` writes a Sequence
        columns = {key: items[key] for key in _KEYS if isinstance(items.get(key), list)}
        if "bbox" not in columns or len(set(map(len, columns.values()))) > 1:
            raise ValueError("its 'objects' need lists 'bbox' and 'category' of the same length")
        rows = zip(*columns.values(), strict=True)
        items = [dict(zip(columns, values, strict=True)) for values in rows]
    objects = [_object(item, names) for item in json_objects(items, "objects")]
    size = stated_size(row.get("width"), row.get("height"))
    return _Line(str(row["file_name"]), row.get("image_id"), size, objects)


def _object(item: JsonObject, names: list[str]) -> tuple[int | str, Box]:
    keys = [key for key in _CLASS_KEYS if item.get(key) is not None]
    if not keys:
        raise ValueError("one of its objects has no 'category'")
    category = identity(item[keys[0]])
    if names and isinstance(category, int) and category not in range(len(names)):
        raise ValueError(f"classes.txt has no class {category}; its first line is class 0")
    x, y, width, height = read_bbox(item.get("bbox"))
    is_crowd = any(flag(item.get(key), key) for key in _CROWD_KEYS)
    area = number(item.get("area") or 0, "area")
    return category, Box(x, y, width, height, crowd=is_crowd, area=area)
