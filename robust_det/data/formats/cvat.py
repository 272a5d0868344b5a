"""CVAT's own XML, for images or for video: one file for the whole set."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from robust_det.core.registry import READERS
from robust_det.core.settings import DataOptions
from robust_det.data.formats.paired import Named, join_parts, numbered
from robust_det.data.images import portable
from robust_det.data.locate import Locator
from robust_det.data.reader import (
    NO_AREA,
    Box,
    Classes,
    Entry,
    Parsed,
    Reader,
    image_ids,
    stated_size,
)
from robust_det.data.text import child_text, flag, number, read_xml, reading

MAX_FRAMES = 1_000_000
_OUTLINES = ("polygon", "mask")
_AREAS = ("box", "ellipse", *_OUTLINES)
_AS_IMAGES = "export it as CVAT for images"


class Cvat(Reader):
    """CVAT's annotations.xml, for images or for video."""

    suffixes = (".xml",)
    marks = (r"(?i)<(\w+:)?annotations[\s/>]",)
    precedence = 3

    @classmethod
    def claims(cls, file: Path) -> bool:
        return super().claims(file) and not READERS["voc"].claims(file)

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        root, classes, notes = read_xml(path), Classes(), Counter[str]()
        for label in root.findall("meta/*/labels/label"):
            is_object = child_text(label, "type") in ("", "any", "rectangle", *_AREAS)
            if is_object and child_text(label, "name") and not child_text(label, "parent"):
                classes.index(child_text(label, "name"))
        listed = len(classes.names)
        with reading(path):
            read = _frames if root.find("image") is None else _images
            entries = read(root, classes, notes)
        names = [entry.name for entry in entries]
        stems = [portable(name).stem for name in names]
        for entry, key in zip(entries, image_ids(stems, names), strict=True):
            entry.id = key
        locator, ids = Locator.around(path, request.images), classes.ids()
        parsed = Parsed(path, entries, classes.names, ids, notes, locator)
        parsed.ordered = listed == len(classes.names)
        parsed.unlisted = "images that the XML file does not list, left out"
        return parsed


def _images(root: Element, classes: Classes, notes: Counter[str]) -> list[Entry]:
    images, entries = root.findall("image"), []
    subsets = sorted({image.get("subset", "") for image in images})
    for position, image in enumerate(images, 1):
        with reading(f"image {position}"):
            if not (name := image.get("name", "").strip()):
                raise ValueError("it has no name")
            if len(subsets) > 1:  # a project keeps each in a folder of its own
                name = f"{image.get('subset', '.')}/{name}"
            sides = (number(image.get(side) or 0, side) for side in ("width", "height"))
            objects = _objects(((shape, shape) for shape in image), notes)
            entries.append(Entry(name, name, stated_size(*sides), numbered(objects, classes)))
            entries[-1].split = image.get("subset", "")
    return entries


def _frames(root: Element, classes: Classes, notes: Counter[str]) -> list[Entry]:
    if root.find("track") is None:
        raise ValueError(f"it has neither an <image> nor a <track>; {_AS_IMAGES}")
    frames = _frame_numbers(root)
    shapes: dict[float, list[tuple[Element, Element]]] = {frame: [] for frame in frames}
    for track in root.findall("track"):
        with reading(f"track {track.get('id')}"):
            numbers = [number(shape.get("frame"), "a frame") for shape in track]
            seen = [not flag(shape.get("outside"), "outside") for shape in track]
            for (frame, is_seen), (following, _) in pairwise(zip(numbers, seen, strict=True)):
                if is_seen and following - frame > frames.step:
                    raise ValueError(f"it skips the frames after {frame:g}; {_AS_IMAGES}")
            for shape, frame, is_seen in zip(track, numbers, seen, strict=True):
                if is_seen and frame not in shapes:
                    raise ValueError(f"its frame {frame:g} is none of the task's; {_AS_IMAGES}")
                if is_seen:
                    shapes[frame].append((shape, track))
    sides = (child_text(root, f"meta//original_size/{side}") for side in ("width", "height"))
    size, entries = stated_size(*(number(side or 0, "the frames' size") for side in sides)), []
    for frame in frames:
        with reading(f"frame {frame}"):
            boxes = numbered(_objects(shapes[frame], notes), classes)
        entries.append(Entry(frame, f"frame_{frame:06d}", size, boxes))
    return entries


def _frame_numbers(root: Element) -> range:
    """Return the task's frame numbers, which are the only record of frames without objects."""
    about = next((each for each in root.findall("meta/*") if each.tag in ("task", "job")), None)
    if about is None or not child_text(about, "size"):
        raise ValueError(f"it has tracks, but not the <size> of one task or job; {_AS_IMAGES}")
    texts = child_text(about, "start_frame") or 0, child_text(about, "size")
    start, count = (int(number(text, "<start_frame> or <size>")) for text in texts)
    step = child_text(about, "frame_filter").rpartition("=")[2] or 1
    stride = max(int(number(step, "the step in <frame_filter>")), 1)
    if count > MAX_FRAMES:
        raise ValueError(f"it has {count} frames, over the limit of {MAX_FRAMES}; split the task")
    return range(start, start + count * stride, stride)


def _objects(shapes: Iterable[tuple[Element, Element]], notes: Counter[str]) -> list[Named]:
    """Convert shapes to boxes. Each comes with the element that has its label: itself, or its track."""
    parts: list[tuple[object, Named]] = []
    for shape, owner in shapes:
        if shape.tag not in _AREAS:
            notes[NO_AREA] += 1
            continue
        if not (name := owner.get("label", "").strip()):
            raise ValueError(f"a <{shape.tag}> has no label")
        marks = {each.get("name", "").lower(): each.text for each in shape.findall("attribute")}
        crowd = any(flag(marks.get(key), key) for key in ("is_crowd", "iscrowd", "difficult"))
        is_upright = shape.tag == "box" and not number(shape.get("rotation") or 0, "rotation")
        notes["boxes taken from their outline"] += not is_upright
        group = owner.get("group_id", "0") if shape.tag in _OUTLINES else "0"
        parts.append((None if group == "0" else group, (name, _box(shape)._replace(crowd=crowd))))
    return join_parts(parts, notes)


def _box(shape: Element) -> Box:
    def values(*names: str) -> list[float]:
        return [number(shape.get(name), f"{name} of a <{shape.tag}>") for name in names]

    if shape.tag == "mask":
        left, top, width, height = values("left", "top", "width", "height")
        return Box(left, top, width, height)
    if shape.tag == "polygon":
        points = [each.partition(",") for each in shape.get("points", "").strip("; ").split(";")]
        xs, ys = ([number(each[n], "a value in points") for each in points] for n in (0, 2))
        return Box.around(xs, ys)
    angle = math.radians(number(shape.get("rotation") or 0, "rotation"))
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    if shape.tag == "ellipse":
        x, y, a, b = values("cx", "cy", "rx", "ry")
        across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    else:
        x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
        if not angle:
            return Box(x1, y1, x2 - x1, y2 - y1)
        x, y, a, b = (x1 + x2) / 2, (y1 + y2) / 2, abs(x2 - x1) / 2, abs(y2 - y1) / 2
        across, down = a * cos + b * sin, a * sin + b * cos
    return Box(x - across, y - down, 2 * across, 2 * down)
