"""CSV with a row for each box, as TensorFlow's tutorials, Roboflow and Open Images write it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from robust_det.core.settings import DataOptions
from robust_det.data.images import SUFFIXES, files_under, portable
from robust_det.data.locate import Locator
from robust_det.data.reader import (
    FEDERATED,
    Box,
    Classes,
    Entry,
    Parsed,
    Reader,
    image_ids,
    stated_size,
)
from robust_det.data.text import flag, number, read_text, reading

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SPELLINGS = {  # the first that a header has is taken
    "filename": ("filename", "imageid", "imagename", "imagepath", "image"),
    "class": ("class", "classname", "labelname", "label"),
}
_NEEDED = (*_SPELLINGS, *_CORNERS)
_CLASS_ID = re.compile(r"/[mg]/\w+")  # Open Images' stand-in for a name
_DESCRIPTION = re.compile(r'(/[mg]/\w+)"?[,;\t] ?("[^"]+"|[^",;\t\r\n]+)')
_UNVERIFIED = (
    "Open Images verifies only some classes in each image, and the boxes do not say which. "
    "Put the split's annotations-human-imagelabels-boxable.csv beside them."
)
_THOUSANDS = re.compile(r"-?[1-9]\d?[.,]\d{3}")
_LOOKED_FOR = 1000  # images, of which a subset may lack most
_HEADER_WITHIN = 20  # lines; a spreadsheet may have a title above it

Row = dict[str, str]


class Csv(Reader):
    """A table of filename, class, xmin, ymin, xmax and ymax, or of Open Images' columns."""

    suffixes = (".csv", ".tsv")
    precedence = 7  # it is usually made from other files, which also tell the empty images

    @classmethod
    def claims(cls, file: Path) -> bool:
        with suppress(OSError, ValueError):
            return bool(_header(read_text(file)))
        return False

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        text, by_name = read_text(path), dict[str, Entry]()
        locator = Locator.around(path, request.images)
        with reading(path):
            rows = list(_rows(text))
            _check_decimal_marks(rows, _header(text)[1])
            has_ids = any(_CLASS_ID.fullmatch(row["class"]) for _, row in rows)
            names = _class_names(path) if has_ids else {}
            _name_classes([row for _, row in rows], names)
            classes = Classes(row["class"] for _, row in rows if row["class"])
            for line, row in rows:
                with reading(f"line {line}"):
                    _add(row, by_name, classes)
            verifications = _companions(path, "image.?labels|^classifications") if has_ids else []
            if verifications:
                _read_verified(
                    verifications, by_name, names, classes, _neighbours(by_name, locator)
                )
        paths = list(map(portable, by_name))
        stems = [each.stem if each.suffix.lower() in SUFFIXES else each.name for each in paths]
        for entry, key in zip(by_name.values(), image_ids(stems, list(by_name)), strict=True):
            entry.id = key
        entries = list(by_name.values())
        parsed = Parsed(path, entries, classes.names, classes.ids(), Counter(), locator)
        parsed.unlisted = "images without a row, left out"
        parsed.caveats = (FEDERATED,) if verifications else ()
        parsed.unscorable = _UNVERIFIED if has_ids and not verifications else None
        parsed.ordered = False
        return parsed


def _companions(path: Path, pattern: str) -> list[Path]:
    """Find Open Images' other tables, beside the boxes or in a folder next to theirs."""
    here = path.absolute().parent
    homes = here, here.parent, here / "metadata", here.parent / "metadata"
    files = (file for home in homes for file in files_under(home, {".csv"}, depth=0))
    return [file for file in files if re.search(pattern, file.name, re.IGNORECASE)]


def _class_names(path: Path) -> dict[str, str]:
    files = _companions(path, "class.?desc|^classes")
    return dict(pair for file in files for pair in _DESCRIPTION.findall(read_text(file)))


def _neighbours(names: Iterable[str], locator: Locator) -> set[str]:
    """Return the stems of the images in the folder of the first of these that is found."""
    found = next(filter(None, map(locator.candidates, islice(names, _LOOKED_FOR))), None)
    if found is None:  # `score` needs no images
        return set()
    return {file.stem for file in files_under(found.paths[0].parent, SUFFIXES, depth=0)}


def _read_verified(
    files: list[Path],
    entries: dict[str, Entry],
    names: dict[str, str],
    classes: Classes,
    present: set[str],
) -> None:
    """Read which classes people checked in each image, from Open Images' image-level labels.

    An image that is `present` but has no box is added, since a false positive on it counts.
    """
    known = {name: index for index, name in enumerate(classes.names)}
    verified = {name: {box.category for box in entry.boxes} for name, entry in entries.items()}
    for file in files:
        checked: dict[str, set[int]] = {}
        for row in csv.DictReader(io.StringIO(read_text(file), newline=None)):
            name, image = names.get(row.get("LabelName", ""), "").strip('"'), row.get("ImageID", "")
            is_ours = image in entries or image in present
            if is_ours and name in known and row.get("Source") != "machine":
                checked.setdefault(image, set()).add(known[name])
        if checked.keys().isdisjoint(entries):  # it is another split's
            continue
        for image, own in checked.items():
            entries.setdefault(image, Entry(image, image))
            verified.setdefault(image, set()).update(own)
    for name, entry in entries.items():
        entry.verified = sorted(verified[name])


def _name_classes(rows: list[Row], names: dict[str, str]) -> None:
    for row in rows:
        if _CLASS_ID.fullmatch(row["class"]) and row["class"] not in names:
            raise ValueError(
                f"its class {row['class']} has no name; "
                "put Open Images' class-descriptions-boxable.csv, with its rows of id,name, beside it"
            )
        row["class"] = names.get(row["class"], row["class"]).strip('"')


def _rows(text: str) -> Iterator[tuple[int, Row]]:
    start, delimiter, header = _header(text)
    lines = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in lines:
            cells = [cell.strip() for cell in cells]
            if lines.line_num <= start or not any(cells) or _columns(cells) == header:
                continue
            if any(cells[len(header) :]):
                problem = f"line {lines.line_num} has more cells than the header"
                raise ValueError(f"{problem}; put a cell that holds {delimiter!r} in quotes")
            row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
            yield lines.line_num, row
    except csv.Error as error:
        raise ValueError(
            f"not valid CSV at line {lines.line_num} ({error}); fix that line"
        ) from None


def _header(text: str) -> tuple[int, str, list[str]]:
    """Find the header, and return its line number, its delimiter and its columns."""
    for position, line in enumerate(re.split(r"\r\n?|\n", text[:20_000])[:_HEADER_WITHIN], 1):
        for delimiter in ",;\t|":
            header = _columns(line.split(delimiter))
            if all(header.count(column) == 1 for column in _NEEDED):
                return position, delimiter, header
    raise ValueError(f"it needs a header with each of the columns {', '.join(_NEEDED)} once")


def _columns(cells: list[str]) -> list[str]:
    columns = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
    for name, spellings in _SPELLINGS.items():
        used = next((each for each in spellings if each in columns), None)
        columns = [name if column == used else column for column in columns]
    return columns


def _add(row: Row, by_name: dict[str, Entry], classes: Classes) -> None:
    if not (name := row["filename"]):
        raise ValueError("it has no filename; give one on every row")
    entry = by_name.setdefault(name, Entry(name, name))
    entry.split = next((row[key] for key in ("split", "subset", "set") if row.get(key)), "")
    if size := stated_size(*(_number(row.get(side) or "0", side) for side in ("width", "height"))):
        if entry.size not in (None, size):
            raise ValueError(f"{name} has another size above; width and height must be the image's")
        entry.size = size
    if not any(row[column] for column in ("class", *_CORNERS)):
        return  # an image without objects
    if not row["class"]:
        raise ValueError("its box has no class; name one")
    x1, y1, x2, y2 = (_number(row[corner], corner) for corner in _CORNERS)
    # Open Images writes -1 where it does not know.
    crowd_keys = ("isgroupof", "iscrowd", "difficult")
    crowd = any(flag(row.get(key, "").replace("-1", ""), key) for key in crowd_keys)
    entry.boxes.append(Box(x1, y1, x2 - x1, y2 - y1, classes.index(row["class"]), crowd))


def _check_decimal_marks(rows: list[tuple[int, Row]], delimiter: str) -> None:
    """Refuse a cell whose point or comma may group thousands, unless other cells show that it does not."""
    keys = ("width", "height", *_CORNERS)
    cells = [(line, row.get(key, "")) for line, row in rows for key in keys]
    unsure = {cell: line for line, cell in cells if _THOUSANDS.fullmatch(cell)}
    decimal = {mark for _, cell in cells if cell not in unsure for mark in ".," if mark in cell}
    if not decimal and delimiter == ",":  # a spreadsheet with decimal commas writes semicolons
        decimal = {"."}
    for cell, line in unsure.items():
        if decimal != {cell[-4]}:
            readings = f"{cell[:-4]}{cell[-3:]} or {float(cell.replace(',', '.')):g}"
            raise ValueError(f"line {line}: {cell!r} could be {readings}; write it as one of these")


def _number(cell: str, column: str) -> float:
    return number(cell.replace(",", "."), column)
