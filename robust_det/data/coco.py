"""COCO JSON, as labelling tools really write it."""

from collections import Counter
from pathlib import Path
from typing import Any

from robust_det.data.assemble import Box, Classes, Entry, assemble
from robust_det.data.dataset import Dataset, first
from robust_det.data.images import Locator, portable
from robust_det.data.text import flag, identity, number, read_json, reading


def read_coco(
    path: str | Path,
    images: str | Path | None = None,
    limit: int | None = None,
    *,
    with_images: bool = True,
) -> Dataset:
    """Read a COCO JSON. Its images are looked for in `images`, or else around the file."""
    path, notes = Path(path), Counter[str]()
    entries, classes, category_ids = parse_coco(path, notes)
    locator = Locator([Path(images)], only_inside=True) if images else Locator(_homes(path))
    return assemble(
        path, first(entries, limit), classes, category_ids, notes, locator if with_images else None
    )


def _homes(path: Path) -> list[Path]:
    """COCO's own layout keeps annotations/instances_val2017.json beside val2017/ or images/val2017/."""
    here, split = path.absolute().parent, path.stem.rpartition("_")[2]
    named = [root / middle / split for root in (here, here.parent) for middle in ("", "images")]
    beside = [here.parent] if here.name.lower().startswith(("ann", "label", "json")) else []
    return [*(home for home in named if split and home.is_dir()), here, *beside]


def parse_coco(
    path: Path, notes: Counter[str]
) -> tuple[list[Entry], list[str], dict[int | str, int]]:
    document = read_json(path)
    with reading(path):
        if not isinstance(document, dict) or "images" not in document:
            raise ValueError(
                "not a COCO data set, which has 'images', 'annotations' and 'categories'"
            )
        classes, category_ids = _categories(_objects(document, "categories"), notes)
        entries, by_id = _images(_objects(document, "images"), notes)
        annotations, seen = _objects(document, "annotations"), dict[int | str, Any]()
        for position, annotation in enumerate(annotations):
            if annotation.get("id") is not None:
                earlier = seen.setdefault(identity(annotation["id"]), annotation)
                if earlier is not annotation and earlier == annotation:
                    notes["annotations listed twice, read once"] += 1
                    continue
            try:
                _owner(annotation, by_id).boxes.append(_box(annotation, category_ids, notes))
            except ValueError as error:
                raise ValueError(f"annotations[{position}]: {error}") from None
    return entries, classes, category_ids


def _objects(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = document.get(key)
    items = [items] if isinstance(items, dict) else items  # PowerShell unwraps a list of one
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(
            f"'{key}' must be a list of objects. For images without labels, give their folder."
        )
    return items


def _categories(
    items: list[dict[str, Any]], notes: Counter[str]
) -> tuple[list[str], dict[int | str, int]]:
    for position, item in enumerate(items):
        if item.get("id") is None or not str(item.get("name") or "").strip():
            raise ValueError(f"categories[{position}] needs an 'id' and a 'name'")
    pairs = [(identity(item["id"]), str(item["name"])) for item in items]
    if all(isinstance(key, int) for key, _ in pairs):
        pairs.sort(key=lambda pair: pair[0])
    classes, ids = Classes(), dict[int | str, int]()
    for key, name in pairs:
        if ids.setdefault(key, index := classes.index(name)) != index:
            raise ValueError(
                f"category {key} is both {classes.names[ids[key]]!r} and {name!r}; renumber one"
            )
    notes["repeated categories, merged"] += len(pairs) - len(classes.names)
    return classes.names, ids


def _images(
    items: list[dict[str, Any]], notes: Counter[str]
) -> tuple[list[Entry], dict[Any, list[Entry]]]:
    by_name: dict[str, Entry] = {}
    by_id: dict[Any, list[Entry]] = {}
    for position, item in enumerate(items):
        with reading(f"images[{position}]"):
            name = next(
                (
                    item[key]
                    for key in ("file_name", "filename", "path", "coco_url")
                    if item.get(key)
                ),
                None,
            )
            if name is None:
                raise ValueError("it has no 'file_name'")
            size = tuple(round(number(item.get(side) or 0, side)) for side in ("width", "height"))
        name = str(name)
        # Without an id, annotations can only mean the file's name: a position could count from 0 or from 1.
        missing = item.get("id") in (None, "")
        key = identity(portable(name).stem if missing else item["id"])
        notes["images listed twice, read once"] += name in by_name
        entry = by_name.setdefault(
            name, Entry(key, name, (size[0], size[1]) if min(size) > 0 else None)
        )
        for alias in {key, name} if missing else {key}:
            if not any(entry is other for other in by_id.setdefault(alias, [])[:2]):
                by_id[alias].append(entry)
    for key, entries in by_id.items():
        for entry in entries[1:]:
            entry.id = f"{key}:{entry.name}"
    return list(by_name.values()), by_id


def _owner(annotation: dict[str, Any], by_id: dict[Any, list[Entry]]) -> Entry:
    key = identity(annotation.get("image_id"))
    owners = by_id.get(key, [])
    if not owners:
        raise ValueError(
            f"its image_id {key!r} is not the id of any image; add the image or remove the box"
        )
    if len(owners) > 1:
        raise ValueError(
            f"its image_id {key!r} is both {owners[0].name} and {owners[1].name}; renumber one"
        )
    return owners[0]


def _box(
    annotation: dict[str, Any], category_ids: dict[int | str, int], notes: Counter[str]
) -> Box:
    key = identity(annotation.get("category_id"))
    if key not in category_ids:
        raise ValueError(f"its category_id {key!r} is not in 'categories'; add it there")
    if annotation.get("bbox"):
        x, y, width, height = read_bbox(annotation["bbox"])
    else:
        x, y, width, height = _around_polygons(annotation.get("segmentation"))
        notes["boxes taken from their polygon"] += 1
    area = number(annotation.get("area") or 0, "area")
    return Box(
        x, y, width, height, category_ids[key], flag(annotation.get("iscrowd"), "iscrowd"), area
    )


def read_bbox(value: Any) -> list[float]:
    values = value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(values, list) or len(values) != 4:
        raise ValueError(f"its bbox {str(value)[:60]} is not [x, y, width, height]")
    return [number(each, "a value in bbox") for each in values]


def _around_polygons(polygons: Any) -> list[float]:
    if not isinstance(polygons, list) or not polygons:
        raise ValueError("it has neither a 'bbox' nor a polygon; export it with boxes")
    flat = [v for part in polygons for v in (part if isinstance(part, list) else [part])]
    if len(flat) < 4:
        raise ValueError("it has no 'bbox', and its polygon has under two points")
    xs, ys = (
        [number(value, "a value in segmentation") for value in flat[axis::2]] for axis in (0, 1)
    )
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
