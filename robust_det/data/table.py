"""The CSV of TensorFlow's tutorials and of Roboflow, with a row for each box."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from robust_det.core.registry import READERS
from robust_det.data.assemble import Box, Classes, Entry, Reader, assemble, image_ids, note_unlisted
from robust_det.data.dataset import Dataset
from robust_det.data.images import portable
from robust_det.data.locate import Locator
from robust_det.data.text import number, read_text, reading

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_NEEDED = ("filename", "class", *_CORNERS)
_HEADER_WITHIN = 20  # lines; a spreadsheet may have a title above it

Row = dict[str, str]


def read_csv(
    path: str | Path,
    images: str | Path | None = None,
    limit: int | None = None,
    *,
    with_images: bool = True,
) -> Dataset:
    """Read the columns `filename,width,height,class,xmin,ymin,xmax,ymax`, in any order.

    Args:
        path: the file. `width` and `height` may be left out.
        images: the folder of the images, if they are not around the file.
        limit: how many images to take.
        with_images: False reads only the labels.

    Example:
        >>> data = read_csv("test/_annotations.csv")
    """
    path, notes = Path(path), Counter[str]()
    text = read_text(path)
    by_name: dict[str, Entry] = {}
    with reading(path):
        rows = list(_rows(text))
        classes = Classes(row["class"] for _, row in rows if row["class"])
        for line, row in rows:
            with reading(f"line {line}"):
                _add(row, by_name, classes)
    names = list(by_name)
    for name, key in zip(names, image_ids([portable(n).stem for n in names], names), strict=True):
        by_name[name].id = key
    locator = Locator.around(path, images) if with_images else None
    entries, ids = list(by_name.values()), classes.ids_from_one()
    dataset = assemble(path, entries, classes.names, ids, notes, locator, limit)
    if limit is None:
        note_unlisted(dataset, "images without a row, left out")
    return dataset


@READERS.register("csv")
class Csv(Reader):
    """A table of filename, width, height, class, xmin, ymin, xmax and ymax."""

    read = staticmethod(read_csv)
    suffixes = (".csv", ".tsv")
    marks = (r"(?i)file.?name", r"(?i)x.?min")
    precedence = 2  # it is usually made from VOC files, which also tell the empty images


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
        raise ValueError(f"not valid CSV at line {lines.line_num} ({error}); mend it") from None


def _header(text: str) -> tuple[int, str, list[str]]:
    """Its line, its delimiter and its columns."""
    for position, line in enumerate(re.split(r"\r\n?|\n", text[:20_000])[:_HEADER_WITHIN], 1):
        for delimiter in ",;\t|":
            header = _columns(line.split(delimiter))
            if all(header.count(column) == 1 for column in _NEEDED):
                return position, delimiter, header
    raise ValueError(f"it needs a header with each of the columns {', '.join(_NEEDED)} once")


def _columns(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]


def _add(row: Row, by_name: dict[str, Entry], classes: Classes) -> None:
    if not (name := row["filename"]):
        raise ValueError("it has no filename; give one on every row")
    entry = by_name.setdefault(name, Entry(name, name))
    width, height = (round(_number(row.get(side) or "0", side)) for side in ("width", "height"))
    if min(width, height) > 0:
        if entry.size not in (None, (width, height)):
            raise ValueError(f"{name} had another width and height above; they are the image's")
        entry.size = width, height
    if not any(row[column] for column in ("class", *_CORNERS)):
        return  # an image without objects
    if not row["class"]:
        raise ValueError("its box has no class; name one")
    x1, y1, x2, y2 = (_number(row[corner], corner) for corner in _CORNERS)
    entry.boxes.append(Box(x1, y1, x2 - x1, y2 - y1, classes.index(row["class"])))


def _number(cell: str, column: str) -> float:
    """A decimal comma is read, except in 1,234, which could be either."""
    is_ambiguous = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell)
    return number(cell if is_ambiguous else cell.replace(",", "."), column)
