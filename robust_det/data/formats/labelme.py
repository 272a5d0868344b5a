"""LabelMe: one JSON file of shapes for each image."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from robust_det.core.settings import DataOptions
from robust_det.data.formats.paired import LabelFile, Named, join_parts, pair_up, root_of
from robust_det.data.images import SUFFIXES, files_under, portable
from robust_det.data.reader import NO_AREA, Box, Parsed, Reader, stated_size
from robust_det.data.text import flag, number, read_json, reading

_OUTLINES = ("polygon", "mask")
_OTHER_AREAS = ("rectangle", "circle", "rotation", "oriented_rectangle", "quadrilateral")
_NO_AREA = ("point", "points", "line", "linestrip", "cuboid")


class LabelMe(Reader):
    """LabelMe: a folder of JSON files, or one of them."""

    suffixes = (".json",)
    marks = (r'"shapes"\s*:',)
    precedence = 4
    file_per_image = True

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        root, notes, labels = root_of(path), Counter[str](), []
        stems = {image.stem for image in files_under(root, SUFFIXES)} if path.is_dir() else ()
        for file in files_under(path, {".json"}) if path.is_dir() else [path]:
            document = read_json(file)
            if isinstance(document, dict) and "shapes" in document:
                with reading(file):
                    labels.append(_label_file(file, document, notes))
            elif file == path or file.stem in stems:
                raise ValueError(f"{file} has no 'shapes'; save it again from LabelMe")
        stated = {each.file.absolute().parent / portable(each.filename).parent for each in labels}
        elsewhere = sorted({home.resolve() for home in stated if _is_folder(home)})
        parsed = pair_up(path, labels, root, [root, *elsewhere], request)
        parsed.notes += notes
        return parsed


def _is_folder(path: Path) -> bool:
    return len(str(path)) < 255 and path.is_dir()  # a longer name would raise


def _label_file(file: Path, document: dict[str, Any], notes: Counter[str]) -> LabelFile:
    shapes = document["shapes"] or []
    shapes = [shapes] if isinstance(shapes, dict) else shapes  # PowerShell unwraps a list of one
    if not isinstance(shapes, list) or not all(isinstance(each, dict) for each in shapes):
        raise ValueError("'shapes' must be a list of objects")
    parts = []
    for position, shape in enumerate(shapes):
        with reading(f"shapes[{position}]"):
            kind = str(shape.get("shape_type") or "polygon").strip().lower()
            if kind in _NO_AREA:
                notes[NO_AREA] += 1
                continue
            notes["boxes taken from their outline"] += kind != "rectangle"
            group = shape.get("group_id") if kind in _OUTLINES else None
            parts.append((group, _object(shape, kind)))
    sides = (number(document.get(key) or 0, key) for key in ("imageWidth", "imageHeight"))
    image = str(document.get("imagePath") or "")
    return LabelFile(file, image, stated_size(*sides), join_parts(parts, notes))


def _object(shape: dict[str, Any], kind: str) -> Named:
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
    xs, ys = ([number(point[axis], "a value in points") for point in points] for axis in (0, 1))
    if kind == "circle":  # its centre, and a point on it
        radius = math.hypot(xs[1] - xs[0], ys[1] - ys[0])
        xs, ys = ([centre - radius, centre + radius] for centre in (xs[0], ys[0]))
    elif kind == "mask":  # its first and last pixel
        xs, ys = ([min(values), max(values) + 1] for values in (xs, ys))
    box = Box.around(xs, ys)._replace(crowd=flag(shape.get("difficult"), "difficult"))
    return None if name == "__ignore__" else name, box
