"""COCO JSON, as labelling tools really write it."""

from collections import Counter
from itertools import chain
from operator import itemgetter
from pathlib import Path

from robust_det.core.settings import DataOptions
from robust_det.data.entries import Box, Entry
from robust_det.data.images import portable
from robust_det.data.locate import Locator
from robust_det.data.reader import FEDERATED, NO_AREA, Classes, Parsed, Reader, stated_size
from robust_det.data.shapes import read_coco_shape, stated_sigmas
from robust_det.data.text import (
    JsonObject,
    flag,
    identity,
    json_objects,
    number,
    read_json,
    reading,
)

Id = int | str

_NAME_KEYS = ("file_name", "filename", "path", "coco_url")


class Coco(Reader):
    """A COCO JSON."""

    suffixes = (".json",)
    marks = ('"images"', '"annotations"', '"categories"')
    precedence = 0

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        return parse_coco(path, Locator.around(path, request.images))


def parse_coco(path: Path, locator: Locator) -> Parsed:
    """Parse a COCO file, or one of LVIS, which also says which classes each image was checked for."""
    document = read_json(path)
    notes = Counter[str]()
    with reading(path):
        if not isinstance(document, dict) or "images" not in document:
            raise ValueError(
                "not a COCO data set, which has 'images', 'annotations' and 'categories'; "
                "export it as COCO"
            )
        categories, images, annotations = (
            json_objects(document.get(key), key) for key in ("categories", "images", "annotations")
        )
        used = {identity(annotation.get("category_id")) for annotation in annotations}
        classes, category_ids = _categories(categories, used, notes)
        entries, by_id = _images(images, notes)
        _add_boxes(annotations, categories, category_ids, by_id, notes)
    unused = frozenset(category_ids) - used
    parsed = Parsed(
        path, entries, classes, category_ids, notes, locator, unused, may_be_corners=True
    )
    for image in images:
        if "neg_category_ids" in image:
            parsed.caveats = (FEDERATED,)
            for entry in by_id.get(identity(image.get("id")), ()):
                entry.verified = _verified(image, entry, category_ids)
    return parsed


def _add_boxes(
    annotations: list[JsonObject],
    categories: list[JsonObject],
    category_ids: dict[Id, int],
    entries_by_id: dict[Id, list[Entry]],
    notes: Counter[str],
) -> None:
    """Add each annotation's box, with its mask and keypoints, to the entry of its image."""
    sigmas = {
        identity(item["id"]): stated_sigmas(
            item.get("sigmas"), item.get("keypoints"), str(item["name"])
        )
        for item in categories
    }
    first_with_id: dict[Id, JsonObject] = {}
    for position, annotation in enumerate(annotations):
        first = first_with_id.setdefault(identity(annotation.get("id")), annotation)
        has_area = annotation.get("bbox") or annotation.get("segmentation")
        if first is not annotation and first == annotation and "id" in annotation:
            notes["annotations listed twice, read once"] += 1
        elif annotation.get("keypoints") and not has_area:
            notes[NO_AREA] += 1
        else:
            with reading(f"annotations[{position}]"):
                entry = _owner(annotation, entries_by_id)
                box = _box(annotation, category_ids, notes)
                shape = read_coco_shape(annotation, sigmas[identity(annotation.get("category_id"))])
                entry.boxes.append(box._replace(shape=shape))


def _verified(image: JsonObject, entry: Entry, ids: dict[Id, int]) -> list[int]:
    """Return the classes that LVIS has labelled in an image or found absent, less the partly labelled."""
    absent, incomplete = (
        {ids[key] for key in map(identity, image.get(name) or ()) if key in ids}
        for name in ("neg_category_ids", "not_exhaustive_category_ids")
    )
    return sorted(absent.union(box.category for box in entry.boxes) - incomplete)


def _categories(
    items: list[JsonObject], used: set[Id], notes: Counter[str]
) -> tuple[list[str], dict[Id, int]]:
    """Return the class names, and the class of each category id. Ids with one name share a class."""
    for position, item in enumerate(items):
        if item.get("id") is None or not str(item.get("name") or "").strip():
            raise ValueError(f"categories[{position}] needs an 'id' and a 'name'")
    pairs = [(identity(item["id"]), str(item["name"])) for item in items]
    if all(isinstance(key, int) for key, _ in pairs):
        pairs.sort(key=itemgetter(0))
    # Roboflow's category 0 is the project. Named like a class, it must not take that one's place.
    real = Classes(name for key, name in pairs if key != 0)
    count = len(real.names)
    if 0 not in used and any(key == 0 and real.index(name) < count for key, name in pairs):
        pairs.sort(key=lambda pair: pair[0] == 0)
    classes = Classes()
    ids: dict[Id, int] = {}
    for key, name in pairs:
        if ids.setdefault(key, index := classes.index(name)) != index:
            raise ValueError(
                f"category {key} is both {classes.names[ids[key]]!r} and {name!r}; renumber one"
            )
    notes["repeated categories, merged"] += len(pairs) - len(classes.names)
    return classes.names, ids


def _images(
    items: list[JsonObject], notes: Counter[str]
) -> tuple[list[Entry], dict[Id, list[Entry]]]:
    """Return an entry for each distinct image, and the entries that each image id may mean."""
    by_name: dict[str, Entry] = {}
    by_id: dict[Id, list[Entry]] = {}
    for position, item in enumerate(items):
        with reading(f"images[{position}]"):
            name = next((str(item[key]) for key in _NAME_KEYS if item.get(key)), None)
            if name is None:
                raise ValueError("it has no 'file_name'")
            size = stated_size(item.get("width"), item.get("height"))
        # Without an id, annotations can only mean the name: a position could count from 0 or 1.
        missing = item.get("id") in (None, "")
        key = identity(portable(name).stem if missing else item["id"])
        notes["images listed twice, read once"] += name in by_name
        entry = by_name.setdefault(name, Entry(key, name, size))
        for alias in {key, name} if missing else {key}:
            if not any(entry is other for other in by_id.setdefault(alias, [])[:2]):
                by_id[alias].append(entry)
    for key, entries in by_id.items():
        for entry in entries[1:]:
            entry.id = f"{key}:{entry.name}"
    return list(by_name.values()), by_id


def _owner(annotation: JsonObject, by_id: dict[Id, list[Entry]]) -> Entry:
    """Return the entry of an annotation's image, which must be the only one with that id."""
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


def _box(annotation: JsonObject, category_ids: dict[Id, int], notes: Counter[str]) -> Box:
    """Read an annotation's box, or take it from the polygon if it has none."""
    key = identity(annotation.get("category_id"))
    if key not in category_ids:
        raise ValueError(f"its category_id {key!r} is not in 'categories'; add it there")
    if annotation.get("bbox"):
        x, y, width, height = read_bbox(annotation["bbox"])
    elif isinstance(polygons := annotation.get("segmentation"), list) and polygons:
        values = chain(*(part if isinstance(part, list) else [part] for part in polygons))
        x, y, width, height = Box.around(
            [number(value, "a value in segmentation") for value in values]
        )[:4]
        notes["boxes taken from their polygon"] += 1
    else:
        raise ValueError("it has neither a 'bbox' nor a polygon; export it with boxes")
    area = number(annotation.get("area") or 0, "area")
    crowd = flag(annotation.get("iscrowd"), "iscrowd")
    return Box(x, y, width, height, category_ids[key], crowd, area)


def read_bbox(value: object) -> list[float]:
    """Read x, y, width, height from a list or from text."""
    values = value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(values, list) or len(values) != 4:
        raise ValueError(f"its bbox {str(value)[:60]} is not [x, y, width, height]")
    return [number(value, "a value in bbox") for value in values]
