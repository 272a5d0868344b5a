"""Pascal VOC: one XML file for each image. LabelMe's older XML differs only in its outlines."""

from pathlib import Path
from xml.etree.ElementTree import Element

from robust_det.core.settings import DataOptions
from robust_det.data.formats.paired import LabelFile, Named, pair_up, root_of
from robust_det.data.images import files_under
from robust_det.data.reader import Box, Parsed, Reader, stated_size
from robust_det.data.text import child_text, flag, number, read_text, read_xml, reading

_SIDES = (("size/width", "imagesize/ncols"), ("size/height", "imagesize/nrows"))


class Voc(Reader):
    """Pascal VOC: a folder of XML files, one of them, or a split's list."""

    suffixes = (".xml", ".txt")
    marks = (r"(?i)<(\w+:)?annotation[\s/>]",)
    precedence = 2
    file_per_image = True

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        files, root = _annotation_files(path)
        trees = ((file, read_xml(file)) for file in files)
        # A folder may hold CVAT's file for the whole set as well.
        ours = (pair for pair in trees if pair[1].tag != "annotations" or not path.is_dir())
        labels = [_label_file(*pair) for pair in ours]
        home = root / "JPEGImages" if (root / "JPEGImages").is_dir() else root
        parsed = pair_up(path, labels, root, [home], request)
        parsed.unlisted = parsed.unlisted.replace("a label file", "an XML file")
        return parsed


def _annotation_files(path: Path) -> tuple[list[Path], Path]:
    if path.suffix.lower() == ".txt" and path.is_file():
        root = next((up for up in path.absolute().parents if (up / "Annotations").is_dir()), None)
        if root is None:
            raise ValueError(
                f"{path} is neither labels of a known format nor a list inside a VOC folder; give the data set's folder"
            )
        names = [line.split()[0] for line in read_text(path).splitlines() if line.strip()]
        return [root / "Annotations" / f"{name}.xml" for name in dict.fromkeys(names)], root
    return files_under(path, {".xml"}) if path.is_dir() else [path], root_of(path)


def _label_file(file: Path, root: Element) -> LabelFile:
    with reading(file):
        if root.tag != "annotation":
            problem = f"its root is <{root.tag}>, not VOC's <annotation>"
            raise ValueError(f"{problem}; export it as Pascal VOC")
        sides = (
            number(child_text(root, tag) or child_text(root, older) or 0, f"<{tag[5:]}>")
            for tag, older in _SIDES
        )
        size, objects = stated_size(*sides), []
        for position, element in enumerate(root.findall("object"), 1):
            with reading(f"object {position}"):
                if not flag(child_text(element, "deleted"), "<deleted>"):
                    objects.append(_object(element))
    return LabelFile(file, child_text(root, "filename"), size, objects)


def _object(element: Element) -> Named:
    if not (name := child_text(element, "name")):
        raise ValueError("it has no <name>")
    difficult = flag(child_text(element, "difficult"), "<difficult>")
    points = element.findall("polygon/pt")
    if points and element.find("bndbox") is None:
        xs, ys = ([number(child_text(each, tag), f"<{tag}>") for each in points] for tag in "xy")
        return name, Box.around(xs, ys)._replace(crowd=difficult)
    box = "bndbox" if element.find("segm/box") is None else "segm/box"
    tags = ("xmin", "ymin", "xmax", "ymax")
    x1, y1, x2, y2 = (number(child_text(element, f"{box}/{tag}"), f"<{tag}>") for tag in tags)
    as_written = Box(x1, y1, x2 - x1, y2 - y1, 0, difficult)
    if as_written.is_fraction or box != "bndbox":
        return name, as_written
    # VOC counts from 1 and includes both ends. Tools that count from 0 still start at the edge.
    x, y = (low - 1 if low >= 1 else min(low, 0) for low in (min(x1, x2), min(y1, y2)))
    return name, Box(x, y, max(x1, x2) - x, max(y1, y2) - y, 0, difficult)
