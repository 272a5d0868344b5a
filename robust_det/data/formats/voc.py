"""Pascal VOC: one XML file for each image. LabelMe's older XML differs only in its outlines."""

from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element

from robust_det.data.entries import Box
from robust_det.data.formats.paired import LabelFile, PairedReader
from robust_det.data.reader import Named, stated_size
from robust_det.data.text import child_text, flag, number, read_xml, reading


class Voc(PairedReader):
    """Pascal VOC: a folder of XML files, one of them, or a split's list."""

    suffixes = (".xml", ".txt")
    marks = (r"(?i)<(\w+:)?annotation[\s/>]",)
    precedence = 2
    listed_in = "Annotations"

    @classmethod
    def read_file(cls, file: Path, notes: Counter[str]) -> LabelFile | None:
        root = read_xml(file)
        if root.tag == "annotations":  # a folder may hold CVAT's file for the whole set as well
            return None
        with reading(file):
            if root.tag != "annotation":
                raise ValueError(
                    f"its root is <{root.tag}>, not VOC's <annotation>; export it as Pascal VOC"
                )
            width = child_text(root, "size/width") or child_text(root, "imagesize/ncols")
            height = child_text(root, "size/height") or child_text(root, "imagesize/nrows")
            objects = []
            for position, element in enumerate(root.findall("object"), 1):
                with reading(f"object {position}"):
                    if not flag(child_text(element, "deleted"), "<deleted>"):
                        objects.append(_object(element))
            return LabelFile(objects, child_text(root, "filename"), stated_size(width, height))


def _object(element: Element) -> Named:
    """Return an <object>'s class and box. A difficult one becomes a crowd."""
    if not (name := child_text(element, "name")):
        raise ValueError("it has no <name>")
    difficult = flag(child_text(element, "difficult"), "<difficult>")
    points = element.findall("polygon/pt")
    if points and element.find("bndbox") is None:
        values = [number(child_text(point, tag), f"<{tag}>") for point in points for tag in "xy"]
        return name, Box.around(values, difficult)
    box = "bndbox" if element.find("segm/box") is None else "segm/box"
    tags = ("xmin", "ymin", "xmax", "ymax")
    x1, y1, x2, y2 = (number(child_text(element, f"{box}/{tag}"), f"<{tag}>") for tag in tags)
    as_written = Box(x1, y1, x2 - x1, y2 - y1, 0, difficult)
    if as_written.is_fraction or box != "bndbox":
        return name, as_written
    # VOC counts from 1 and includes both ends. Tools that count from 0 still start at the edge.
    x, y = (low - 1 if low >= 1 else min(low, 0) for low in (min(x1, x2), min(y1, y2)))
    return name, Box(x, y, max(x1, x2) - x, max(y1, y2) - y, 0, difficult)
