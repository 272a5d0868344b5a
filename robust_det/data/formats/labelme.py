"""LabelMe: one JSON file of shapes for each image."""

import math
from collections import Counter
from pathlib import Path

from robust_det.data.entries import Box
from robust_det.data.formats.paired import LabelFile, PairedReader, join_parts
from robust_det.data.reader import NO_AREA, Named, stated_size
from robust_det.data.text import JsonObject, flag, json_objects, number, read_json, reading

_OUTLINES = ("polygon", "mask")
_OTHER_AREAS = ("rectangle", "circle", "rotation", "oriented_rectangle", "quadrilateral")
_NO_AREA = ("point", "points", "line", "linestrip", "cuboid")


class LabelMe(PairedReader):
    """LabelMe: a folder of JSON files, or one of them."""

    suffixes = (".json",)
    marks = (r'"shapes"\s*:',)
    precedence = 4

    @classmethod
    def read_file(cls, file: Path, notes: Counter[str]) -> LabelFile | None:
        document = read_json(file)
        if not (isinstance(document, dict) and "shapes" in document):
            return None
        parts = []
        with reading(file):
            for position, shape in enumerate(json_objects(document["shapes"] or [], "shapes")):
                kind = str(shape.get("shape_type") or "polygon").strip().lower()
                if kind in _NO_AREA:
                    notes[NO_AREA] += 1
                    continue
                notes["boxes taken from their outline"] += kind != "rectangle"
                group = shape.get("group_id") if kind in _OUTLINES else None
                with reading(f"shapes[{position}]"):
                    parts.append((group, _object(shape, kind)))
            size = stated_size(document.get("imageWidth"), document.get("imageHeight"))
        return LabelFile(join_parts(parts, notes), str(document.get("imagePath") or ""), size)


def _object(shape: JsonObject, kind: str) -> Named:
    """Return a shape's class and the upright box around it."""
    if kind not in _OUTLINES + _OTHER_AREAS:
        raise ValueError(f"its shape_type {kind!r} is unknown; draw it as a rectangle or a polygon")
    if shape.get("label") is None or not (name := str(shape["label"]).strip()):
        raise ValueError("it has no 'label'")
    points = shape.get("points")
    are_pairs = isinstance(points, list) and all(
        isinstance(point, list) and len(point) == 2 for point in points
    )
    if not points or not are_pairs or (kind == "circle" and len(points) != 2):
        raise ValueError(f"its 'points' are not the [x, y] pairs of a {kind}")
    values = [number(value, "a value in points") for point in points for value in point]
    box = Box.around(values)
    if kind == "circle":  # its centre, and a point on it
        diameter = 2 * math.hypot(box.width, box.height)
        box = Box.centred(values[0], values[1], diameter, diameter)
    elif kind == "mask":  # its first and last pixel
        box = Box(box.x, box.y, box.width + 1, box.height + 1)
    box = box._replace(crowd=flag(shape.get("difficult"), "difficult"))
    return None if name == "__ignore__" else name, box
