"""Pascal VOC: one XML file for each image."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from defusedxml import DefusedXmlException, ElementTree

from robust_det.data.assemble import Box, Classes, Entry, assemble
from robust_det.data.dataset import Dataset, first
from robust_det.data.images import SUFFIXES, Locator, files_under
from robust_det.data.text import MAX_NESTING, flag, identity, number, read_text, reading

_MAX_XML_BYTES = 64 << 20


def read_voc(
    path: str | Path,
    images: str | Path | None = None,
    limit: int | None = None,
    *,
    with_images: bool = True,
) -> Dataset:
    """Read a folder of XML files, one XML file, or a split's list such as ImageSets/Main/val.txt."""
    path, notes = Path(path), Counter[str]()
    files, root = _annotation_files(path)
    homes = [home for home in (root / "JPEGImages", root) if home.is_dir()]
    locator = Locator([Path(images)], only_inside=True) if images else Locator(homes)
    parsed = [(file, *_parse(file)) for file in files]
    classes = Classes()
    for name in sorted(
        {name for *_, objects in parsed for name, _ in objects}, key=lambda n: (n.casefold(), n)
    ):
        classes.index(name)
    unique = len({identity(file.stem) for file in files}) == len(files)
    entries = []
    for file, name, size, objects in first(parsed, limit):
        boxes = [box._replace(category=classes.index(label)) for label, box in objects]
        # Files get renamed in pairs and <filename> goes stale, so the XML's own name comes first.
        own = file.absolute().relative_to(root).with_suffix("").as_posix()
        found = _first_found(locator, [own + Path(name).suffix, name]) if with_images else None
        key = identity(file.stem) if unique else own
        entries.append(Entry(key, found.name if found else name or file.stem, size, boxes, found))
    if with_images and limit is None and path.is_dir():
        used = {entry.path for entry in entries}
        beside = {
            each
            for home in {e.path.parent for e in entries if e.path}
            for each in files_under(home, SUFFIXES, 0)
        }
        notes["images without an XML file, left out"] = len(beside - used)
    ids: dict[int | str, int] = {index + 1: index for index in range(len(classes.names))}
    return assemble(path, entries, classes.names, ids, notes, locator if with_images else None)


def _first_found(locator: Locator, names: list[str]) -> Path | None:
    return next((found for name in names if name and (found := locator.find(name)[0])), None)


def _annotation_files(path: Path) -> tuple[list[Path], Path]:
    if path.suffix.lower() == ".txt" and path.is_file():
        root = next((up for up in path.absolute().parents if (up / "Annotations").is_dir()), None)
        if root is None:
            raise ValueError(
                f"{path} is not inside a VOC folder; for YOLO labels, give the data.yaml"
            )
        names = [line.split()[0] for line in read_text(path).splitlines() if line.strip()]
        return [root / "Annotations" / f"{name}.xml" for name in dict.fromkeys(names)], root
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    files = files_under(path, {".xml"}) if path.is_dir() else [path]
    return files, folder.parent if folder.name.lower() in (
        "annotations",
        "labels",
        "xml",
        "xmls",
    ) else folder


def _parse(file: Path) -> tuple[str, tuple[int, int] | None, list[tuple[str, Box]]]:
    text = read_text(file, _MAX_XML_BYTES)
    with reading(file):
        root = _tree(text)
        if root.tag != "annotation":
            raise ValueError(
                f"its root is <{root.tag}>, not VOC's <annotation>; export it as Pascal VOC"
            )
        width, height = (
            round(number(_text(root, f"size/{s}") or 0, f"<{s}>")) for s in ("width", "height")
        )
        objects = []
        for position, element in enumerate(root.findall("object"), 1):
            with reading(f"object {position}"):
                objects.append(_object(element))
    return _text(root, "filename"), (width, height) if min(width, height) > 0 else None, objects


def _tree(text: str) -> Any:
    try:
        # The text is decoded already, and its declaration may name another encoding.
        root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*\?>", "", text))
    except DefusedXmlException:
        raise ValueError(
            "it declares XML entities, which are not read; write their text out"
        ) from None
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


def _text(element: Any, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _object(element: Any) -> tuple[str, Box]:
    if not _text(element, "name"):
        raise ValueError("it has no <name>")
    x1, y1, x2, y2 = (
        number(_text(element, f"bndbox/{t}"), f"<{t}>") for t in ("xmin", "ymin", "xmax", "ymax")
    )
    # VOC counts pixels from 1 and includes both ends. Tools that count from 0 still start at the edge.
    x, y = (low - 1 if low >= 1 else min(low, 0) for low in (min(x1, x2), min(y1, y2)))
    difficult = flag(_text(element, "difficult"), "<difficult>")
    return _text(element, "name"), Box(x, y, max(x1, x2) - x, max(y1, y2) - y, 0, difficult)
