"""CSV with a row for each box, as TensorFlow's tutorials, Roboflow and Open Images write it."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from robust_det.core.settings import DataOptions
from robust_det.data.entries import Box, Entry
from robust_det.data.images import files_under
from robust_det.data.locate import Locator
from robust_det.data.reader import FEDERATED, Classes, Parsed, Reader, identify, stated_size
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
_HEADER_WITHIN = 20  # lines; a spreadsheet may have a title above it

Row = defaultdict[str, str]  # a cell that is not there is empty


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
        """Read the rows. Open Images' class names and verified classes come from its other tables."""
        text = read_text(path)
        locator = Locator.around(path, request.images)
        with reading(path):
            rows = dict(_rows(text))
            _check_decimal_marks(rows, _header(text)[1])
            is_open_images = any(_CLASS_ID.fullmatch(row["class"]) for row in rows.values())
            names = _class_names(path) if is_open_images else {}
            classes = Classes(_class_of(row, names) for row in rows.values() if row["class"])
            by_name: dict[tuple[str, str], Entry] = {}
            for line, row in rows.items():
                with reading(f"line {line}"):
                    entry = _image_of(row, by_name)
                    if any(row[column] for column in ("class", *_CORNERS)):
                        entry.boxes.append(_box(row, classes.index(_class_of(row, names))))
        entries = list(by_name.values())
        parsed = Parsed(path, entries, classes.names, classes.ids(), Counter(), locator)
        parsed.lists_images = is_open_images
        parsed.ordered = False
        if is_open_images and (files := _companions(path, "image.?labels|^classifications")):
            indices = {
                key: classes.index(name) for key, name in names.items() if name in classes.names
            }
            _read_verified(files, entries, indices, locator)
            parsed.caveats = (FEDERATED,)
        elif is_open_images:
            parsed.unscorable = _UNVERIFIED
        identify(entries)
        return parsed


def _companions(path: Path, pattern: str) -> list[Path]:
    """Find Open Images' other tables, beside the boxes or in a folder next to theirs."""
    here = path.absolute().parent
    homes = here, here.parent, here / "metadata", here.parent / "metadata"
    files = (file for home in homes for file in files_under(home, {".csv"}, depth=0))
    return [file for file in files if re.search(pattern, file.name, re.IGNORECASE)]


def _class_names(path: Path) -> dict[str, str]:
    files = _companions(path, "class.?desc|^classes")
    pairs = (pair for file in files for pair in _DESCRIPTION.findall(read_text(file)))
    return {key: name.strip('"') for key, name in pairs}


def _read_verified(
    files: list[Path], entries: list[Entry], classes: dict[str, int], locator: Locator
) -> None:
    """Read which classes people checked in each image, from Open Images' image-level labels.

    An image that is there but has no box is added, since a false positive on it counts.
    """
    verified = {entry.name: {box.category for box in entry.boxes} for entry in entries}
    for file in files:
        checked = defaultdict(set)
        for row in csv.DictReader(io.StringIO(read_text(file), newline=None)):
            if row.get("LabelName") in classes and row.get("Source") != "machine":
                checked[row.get("ImageID", "")].add(classes[row["LabelName"]])
        if checked.keys().isdisjoint(verified):  # it is another split's
            continue
        for image, indices in checked.items():
            if image in verified:
                verified[image] |= indices
            elif locator.candidates(image):
                verified[image] = indices
                entries.append(Entry(image, image))
    for entry in entries:
        entry.verified = sorted(verified[entry.name])


def _class_of(row: Row, names: dict[str, str]) -> str:
    name = names.get(row["class"], row["class"].strip('"'))
    if not name:
        raise ValueError("its box has no class; name one")
    if _CLASS_ID.fullmatch(name):
        raise ValueError(
            f"its class {name} has no name; "
            "put Open Images' class-descriptions-boxable.csv, with its rows of id,name, beside it"
        )
    return name


def _rows(text: str) -> Iterator[tuple[int, Row]]:
    """Yield each row below the header with its line number, skipping blank rows and repeated headers."""
    start, delimiter, header = _header(text)
    lines = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in lines:
            cells = [cell.strip() for cell in cells]
            if lines.line_num <= start or not any(cells) or _columns(cells) == header:
                continue
            if any(cells[len(header) :]):
                raise ValueError(
                    f"line {lines.line_num} has more cells than the header; "
                    f"put a cell that holds {delimiter!r} in quotes"
                )
            yield lines.line_num, defaultdict(str, zip(header, cells, strict=False))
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
        used = next(filter(columns.__contains__, spellings), None)
        columns = [name if column == used else column for column in columns]
    return columns


def _image_of(row: Row, by_name: dict[tuple[str, str], Entry]) -> Entry:
    """Return the entry of a row's image. Two splits may each have an image of that name."""
    if not (name := row["filename"]):
        raise ValueError("it has no filename; give one on every row")
    split = row["split"] or row["subset"] or row["set"]
    entry = by_name.setdefault(
        (split, name), Entry(f"{split}/{name}" if split else name, name, split=split)
    )
    if size := stated_size(*(row[side].replace(",", ".") for side in ("width", "height"))):
        if entry.size not in (None, size):
            raise ValueError(f"{name} has another size above; width and height must be the image's")
        entry.size = size
    return entry


def _box(row: Row, category: int) -> Box:
    x1, y1, x2, y2 = (number(row[corner].replace(",", "."), corner) for corner in _CORNERS)
    # Open Images writes -1 where it does not know.
    crowd_keys = ("isgroupof", "iscrowd", "difficult")
    crowd = any(flag(row[key].replace("-1", ""), key) for key in crowd_keys)
    return Box(x1, y1, x2 - x1, y2 - y1, category, crowd)


def _check_decimal_marks(rows: dict[int, Row], delimiter: str) -> None:
    """Refuse a cell whose point or comma may group thousands, unless other cells show that it does not."""
    keys = ("width", "height", *_CORNERS)
    cells = [(line, row[key]) for line, row in rows.items() for key in keys]
    unsure = {cell: line for line, cell in cells if _THOUSANDS.fullmatch(cell)}
    decimal = {mark for _, cell in cells if cell not in unsure for mark in ".," if mark in cell}
    if not decimal and delimiter == ",":  # a spreadsheet with decimal commas writes semicolons
        decimal = {"."}
    for cell, line in unsure.items():
        if decimal != {cell[-4]}:
            readings = f"{cell[:-4]}{cell[-3:]} or {float(cell.replace(',', '.')):g}"
            raise ValueError(f"line {line}: {cell!r} could be {readings}; write it as one of these")
