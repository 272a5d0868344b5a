"""CVAT's own XML, for images or for video: one file for the whole set."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element

from robust_det.core.registry import READERS
from robust_det.core.settings import DataOptions
from robust_det.data.entries import Box, Entry
from robust_det.data.formats.paired import join_parts
from robust_det.data.locate import Locator
from robust_det.data.reader import NO_AREA, Classes, Named, Parsed, Reader, identify, stated_size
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
        root = read_xml(path)
        classes = Classes()
        notes = Counter[str]()
        for label in root.findall("meta/*/labels/label"):
            is_object = child_text(label, "type") in ("", "any", "rectangle", *_AREAS)
            if is_object and child_text(label, "name") and not child_text(label, "parent"):
                classes.index(child_text(label, "name"))
        listed = len(classes.names)
        with reading(path):
            read = _frames if root.find("image") is None else _images
            entries = read(root, classes, notes)
        locator = Locator.around(path, request.images)
        parsed = Parsed(path, identify(entries), classes.names, classes.ids(), notes, locator)
        parsed.ordered = listed == len(classes.names)
        return parsed


def _images(root: Element, classes: Classes, notes: Counter[str]) -> list[Entry]:
    """Read an export for images, which has an <image> with the shapes of each."""
    images = root.findall("image")
    subsets = {image.get("subset", "") for image in images}
    entries = []
    for position, image in enumerate(images, 1):
        with reading(f"image {position}"):
            if not (name := image.get("name", "").strip()):
                raise ValueError("it has no name")
            if len(subsets) > 1:  # a project keeps each in a folder of its own
                name = f"{image.get('subset', '.')}/{name}"
            size = stated_size(image.get("width"), image.get("height"))
            boxes = classes.numbered(_objects(((shape, shape) for shape in image), notes))
            entries.append(Entry(name, name, size, boxes, split=image.get("subset", "")))
    return entries


def _frames(root: Element, classes: Classes, notes: Counter[str]) -> list[Entry]:
    """Read an export for video, which has a <track> for each object, into an entry for each frame."""
    if root.find("track") is None:
        raise ValueError(f"it has neither an <image> nor a <track>; {_AS_IMAGES}")
    frames = _frame_numbers(root)
    shapes: dict[float, list[tuple[Element, Element]]] = {frame: [] for frame in frames}
    for track in root.findall("track"):
        with reading(f"track {track.get('id')}"):
            # A skeleton's points are tracks within its track, and a track may have attributes.
            drawn = [shape for shape in track if shape.tag not in ("track", "attribute")]
            numbers = [number(shape.get("frame"), "a frame") for shape in drawn]
            for shape, frame, following in zip(
                drawn, numbers, numbers[1:] + numbers[-1:], strict=True
            ):
                if flag(shape.get("outside"), "outside"):
                    continue
                if shape.tag in _AREAS and following - frame > frames.step:
                    raise ValueError(f"it skips the frames after {frame:g}; {_AS_IMAGES}")
                if frame not in shapes:
                    raise ValueError(f"its frame {frame:g} is none of the task's; {_AS_IMAGES}")
                shapes[frame].append((shape, track))
    sides = (child_text(root, f"meta//original_size/{side}") for side in ("width", "height"))
    size = stated_size(*sides)
    entries = []
    for frame in frames:
        with reading(f"frame {frame}"):
            boxes = classes.numbered(_objects(shapes[frame], notes))
        entries.append(Entry(frame, f"frame_{frame:06d}", size, boxes))
    return entries


def _frame_numbers(root: Element) -> range:
    """Return the task's frame numbers, which are the only record of frames without objects."""
    about = next((child for child in root.findall("meta/*") if child.tag in ("task", "job")), None)
    if about is None or not child_text(about, "size"):
        raise ValueError(f"it has tracks, but not the <size> of one task or job; {_AS_IMAGES}")
    start = int(number(child_text(about, "start_frame") or 0, "<start_frame>"))
    count = int(number(child_text(about, "size"), "<size>"))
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
        marks = {mark.get("name", "").lower(): mark.text for mark in shape.findall("attribute")}
        crowd = any(flag(marks.get(key), key) for key in ("is_crowd", "iscrowd", "difficult"))
        is_upright = shape.tag == "box" and not number(shape.get("rotation") or 0, "rotation")
        notes["boxes taken from their outline"] += not is_upright
        group = owner.get("group_id", "0") if shape.tag in _OUTLINES else "0"
        parts.append((None if group == "0" else group, (name, _box(shape)._replace(crowd=crowd))))
    return join_parts(parts, notes)


def _box(shape: Element) -> Box:
    """Return the upright box around a mask, a polygon, or a rotated box or ellipse."""

    def values(*names: str) -> list[float]:
        return [number(shape.get(name), f"{name} of a <{shape.tag}>") for name in names]

    if shape.tag == "mask":
        left, top, width, height = values("left", "top", "width", "height")
        return Box(left, top, width, height)
    if shape.tag == "polygon":
        fields = shape.get("points", "").strip("; ").replace(";", ",").split(",")
        return Box.around([number(field, "a value in points") for field in fields])
    angle = math.radians(number(shape.get("rotation") or 0, "rotation"))
    cos = abs(math.cos(angle))
    sin = abs(math.sin(angle))
    if shape.tag == "ellipse":
        x, y, a, b = values("cx", "cy", "rx", "ry")
        width = 2 * math.hypot(a * cos, b * sin)
        height = 2 * math.hypot(a * sin, b * cos)
    else:
        x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
        if not angle:
            return Box(x1, y1, x2 - x1, y2 - y1)
        x = (x1 + x2) / 2
        y = (y1 + y2) / 2
        width = abs(x2 - x1) * cos + abs(y2 - y1) * sin
        height = abs(x2 - x1) * sin + abs(y2 - y1) * cos
    return Box.centred(x, y, width, height)
