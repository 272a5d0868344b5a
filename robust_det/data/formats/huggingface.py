"""Hugging Face's image folders: a metadata.jsonl with a line for each image."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from robust_det.core.settings import DataOptions
from robust_det.data.formats.coco import read_bbox
from robust_det.data.formats.paired import Named, numbered
from robust_det.data.formats.yolo import read_names
from robust_det.data.images import portable
from robust_det.data.locate import Locator
from robust_det.data.reader import (
    Box,
    Classes,
    Entry,
    Parsed,
    Reader,
    Size,
    image_ids,
    split_of_folders,
    stated_size,
)
from robust_det.data.text import flag, identity, number, read_text, reading

_CLASS_KEYS = ("category", "categories", "category_id", "label", "labels")
_CROWD_KEYS = ("iscrowd", "is_crowd")
_KEYS = ("bbox", "area", *_CROWD_KEYS, *_CLASS_KEYS)


class _Image(NamedTuple):
    id: object  # None unless its line has an `image_id`
    size: Size | None
    objects: list[Named]
    numbers: set[int]  # the categories that were looked up in classes.txt


class ImageFolder(Reader):
    """A metadata.jsonl whose `objects` have a `bbox` as x, y, width, height, and a `category`."""

    suffixes = (".jsonl",)
    marks = ('"file_name"', '"bbox"')
    precedence = 8

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        homes = path.absolute().parents[:2]
        lists = [home / "classes.txt" for home in homes if (home / "classes.txt").is_file()]
        names = read_names(lists[0]) if lists else []
        images: dict[str, _Image] = {}
        for position, line in enumerate(read_text(path).split("\n"), 1):
            with reading(f"{path}, line {position}"):
                if line.strip():
                    row = json.loads(line)
                    name, objects = _name_and_objects(row)
                    sides = (number(row.get(side) or 0, side) for side in ("width", "height"))
                    image = _Image(row.get("image_id"), stated_size(*sides), [], set())
                    image = images.setdefault(name, image)
                    image.objects.extend(_object(each, names, image.numbers) for each in objects)
        used = (name for image in images.values() for name, _ in image.objects if name)
        classes = Classes(used, listed=names)
        stated = [image.id for image in images.values()]
        stems = [portable(name).stem for name in images]
        ids = image_ids(stems, list(images))
        ids = ids if None in stated else image_ids(list(map(str, stated)), list(map(str, ids)))
        entries = []
        for key, (name, image) in zip(ids, images.items(), strict=True):
            split = split_of_folders(portable(name).parts[:-1])
            boxes = numbered(image.objects, classes)
            entries.append(Entry(key, name, image.size, boxes, split=split))
        category_ids = classes.ids()
        if names and any(image.numbers for image in images.values()):  # the lines of classes.txt
            category_ids = {index: index for index in range(len(classes.names))}
        locator = Locator([path.absolute().parent], request.images)
        parsed = Parsed(path, entries, classes.names, category_ids, Counter(), locator)
        parsed.unlisted, parsed.ordered = "images without a line, left out", bool(names)
        parsed.may_be_corners = True
        return parsed


def _name_and_objects(row: Any) -> tuple[str, list[Any]]:
    if not isinstance(row, dict) or not row.get("file_name"):
        raise ValueError("it has no 'file_name'")
    objects = row.get("objects", row) or []
    if isinstance(objects, dict):  # a list for each field, as `datasets` writes a Sequence
        columns = {key: values for key, values in objects.items() if isinstance(values, list)}
        used = {key: columns[key] for key in _KEYS if key in columns}
        if "bbox" not in used or len(set(map(len, used.values()))) > 1:
            raise ValueError("its 'objects' need lists 'bbox' and 'category' of the same length")
        objects = [dict(zip(used, each, strict=True)) for each in zip(*used.values(), strict=True)]
    return str(row["file_name"]), objects


def _object(item: Any, names: list[str], numbers: set[int]) -> Named:
    keys = [key for key in _CLASS_KEYS if isinstance(item, dict) and item.get(key) is not None]
    if not keys:
        raise ValueError("one of its objects has no 'category'")
    category = identity(item[keys[0]])
    if names and isinstance(category, int):
        if category not in range(len(names)):
            raise ValueError(f"classes.txt has no class {category}; its first line is class 0")
        numbers.add(category)
        category = names[category]
    x, y, width, height = read_bbox(item.get("bbox"))
    is_crowd = any(flag(item.get(key), key) for key in _CROWD_KEYS)
    area = number(item.get("area") or 0, "area")
    return str(category), Box(x, y, width, height, crowd=is_crowd, area=area)
