"""Pascal VOC: one XML file for each image."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from robust_det.core.registry import READERS
from robust_det.data.assemble import (
    Box,
    Classes,
    Entry,
    Reader,
    Size,
    assemble,
    image_ids,
    note_unlisted,
)
from robust_det.data.dataset import Dataset
from robust_det.data.images import SUFFIXES, files_under, portable
from robust_det.data.locate import LABEL_FOLDERS, MOVED, Locator, fold
from robust_det.data.text import MAX_NESTING, check_file, flag, number, read_text, reading

_MAX_XML_BYTES = 64 << 20
_DECLARED = re.compile(rb"\A\s*<\?xml[^>]*encoding=[\"']([\w-]+)")


class _Xml(NamedTuple):
    file: Path
    filename: str
    size: Size | None
    objects: list[tuple[str, Box]]


def read_voc(
    path: str | Path,
    images: str | Path | None = None,
    limit: int | None = None,
    *,
    with_images: bool = True,
) -> Dataset:
    """Read Pascal VOC.

    Args:
        path: a folder of XML files, one of them, or a split such as ImageSets/Main/val.txt.
        images: the folder of the images, if they are not around the labels.
        limit: how many images to take.
        with_images: False reads only the labels.

    Example:
        >>> data = read_voc("VOC2007/ImageSets/Main/test.txt")
    """
    path = Path(path)
    files, root = _annotation_files(path)
    xmls = [_parse(file) for file in files]
    classes = Classes(name for xml in xmls for name, _ in xml.objects)
    own = [file.absolute().relative_to(root).with_suffix("").as_posix() for file in files]
    ids = image_ids([file.stem for file in files], own)
    names, locator = [xml.filename or xml.file.stem for xml in xmls], None
    if with_images:
        locator = Locator([root / "JPEGImages" if (root / "JPEGImages").is_dir() else root], images)
        names = _image_names(xmls, own, locator)
    entries = []
    for xml, key, name in zip(xmls, ids, names, strict=True):
        boxes = [box._replace(category=classes.index(label)) for label, box in xml.objects]
        entries.append(Entry(key, name, xml.size, boxes))
    numbering = classes.ids_from_one()
    dataset = assemble(path, entries, classes.names, numbering, Counter(), locator, limit)
    del dataset.notes[MOVED]  # VOC writes no paths
    for sample in dataset.samples:
        sample.name = sample.path.name if sample.path else sample.name
    if limit is None and path.is_dir():
        note_unlisted(dataset, "images without an XML file, left out")
    return dataset


@READERS.register("voc")
class Voc(Reader):
    """Pascal VOC: a folder of XML files, one of them, or a split's list."""

    read = staticmethod(read_voc)
    suffixes = (".xml", ".txt")
    marks = (r"(?i)<(\w+:)?annotation[\s/>]",)
    precedence = 1
    file_per_image = True


def _image_names(xmls: list[_Xml], own: list[str], locator: Locator) -> list[str]:
    """Files get renamed in pairs and <filename> goes stale, so the XML's own name comes first."""
    in_pairs = any(locator.candidates(name) for name in own)
    folders = {xml.file.parent for xml in xmls}
    labelled = {fold(file.stem) for each in folders for file in files_under(each, {".xml"}, 0)}
    names = []
    for xml, name in zip(xmls, own, strict=True):
        stated = portable(xml.filename)
        has_suffix = stated.suffix.lower() in SUFFIXES
        stem = stated.stem if has_suffix else stated.name
        is_own = fold(stem) == fold(xml.file.stem)
        if has_suffix and (is_own or locator.candidates(name + stated.suffix)):
            name += stated.suffix
        elif stem and not in_pairs and fold(stem) not in labelled:
            name = xml.filename
        names.append(name)
    return names


def _annotation_files(path: Path) -> tuple[list[Path], Path]:
    if path.suffix.lower() == ".txt" and path.is_file():
        root = next((up for up in path.absolute().parents if (up / "Annotations").is_dir()), None)
        if root is None:
            raise ValueError(f"{path} is not inside a VOC folder; for YOLO, give the data.yaml")
        names = [line.split()[0] for line in read_text(path).splitlines() if line.strip()]
        return [root / "Annotations" / f"{name}.xml" for name in dict.fromkeys(names)], root
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    files = files_under(path, {".xml"}) if path.is_dir() else [path]
    return files, folder.parent if folder.name.lower() in LABEL_FOLDERS else folder


def _parse(file: Path) -> _Xml:
    check_file(file, _MAX_XML_BYTES)
    declared = [name.decode() for name in _DECLARED.findall(file.read_bytes())]
    text = read_text(file, _MAX_XML_BYTES, declared)
    with reading(file):
        root = _tree(text)
        if root.tag != "annotation":
            problem = f"its root is <{root.tag}>, not VOC's <annotation>"
            raise ValueError(f"{problem}; export it as Pascal VOC")
        sides = {side: _text(root, f"size/{side}") or 0 for side in ("width", "height")}
        width, height = (round(number(value, f"<{side}>")) for side, value in sides.items())
        objects = []
        for position, element in enumerate(root.findall("object"), 1):
            with reading(f"object {position}"):
                objects.append(_object(element))
    size = (width, height) if min(width, height) > 0 else None
    return _Xml(file, _text(root, "filename"), size, objects)


def _tree(text: str) -> Element:
    try:
        # The text is decoded already, and its declaration may name another encoding.
        root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*\?>", "", text))
    except DefusedXmlException:
        raise ValueError("it declares XML entities, which are not read; write them out") from None
    except ElementTree.ParseError as error:
        raise ValueError(f"not valid XML ({error}); mend it there") from None
    level = [root]
    for _ in range(MAX_NESTING):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        level = [child for element in level for child in element]
    if level:
        raise RecursionError
    return root


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _object(element: Element) -> tuple[str, Box]:
    if not (name := _text(element, "name")):
        raise ValueError("it has no <name>")
    tags = ("xmin", "ymin", "xmax", "ymax")
    x1, y1, x2, y2 = (number(_text(element, f"bndbox/{tag}"), f"<{tag}>") for tag in tags)
    difficult = flag(_text(element, "difficult"), "<difficult>")
    as_written = Box(x1, y1, x2 - x1, y2 - y1, 0, difficult)
    if as_written.is_fraction:
        return name, as_written
    # VOC counts from 1 and includes both ends. Tools that count from 0 still start at the edge.
    x, y = (low - 1 if low >= 1 else min(low, 0) for low in (min(x1, x2), min(y1, y2)))
    return name, Box(x, y, max(x1, x2) - x, max(y1, y2) - y, 0, difficult)
