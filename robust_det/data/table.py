"""CSV with a row for each box, as TensorFlow's tutorials, Roboflow and Open Images write it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from robust_det.core.registry import READERS
from robust_det.data.assemble import assemble
from robust_det.data.dataset import Dataset
from robust_det.data.images import SUFFIXES, files_under, portable
from robust_det.data.locate import Locator
from robust_det.data.reader import (
    Box,
    Classes,
    Entry,
    Parsed,
    Reader,
    Request,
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
_NOT_EXHAUSTIVE = (
    "Open Images labels only some classes in each image, and its own metric ignores the others. "
    "Here a detection of those counts as false, so AP is lower than by that metric."
)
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
        path: the file. `width` and `height` may be left out. Open Images' columns work too.
        images: the folder of the images, if they are not around the file.
        limit: how many images to take.
        with_images: False reads only the labels.

    Examples:
        >>> data = read_csv("test/_annotations.csv")
    """
    request = Request(images, limit, with_images=with_images)
    return assemble(Csv.parse(Path(path), request), request)


@READERS.register("csv")
class Csv(Reader):
    """A table of filename, class, xmin, ymin, xmax and ymax, or of Open Images' columns."""

    suffixes = (".csv", ".tsv")
    precedence = 7  # it is usually made from other files, which also tell the empty images

    @classmethod
    def claims(cls, file: Path) -> bool:
        with suppress(OSError, ValueError):
            return bool(_header(read_text(file)))
        return False

    @staticmethod
    def parse(path: Path, request: Request) -> Parsed:
        text, by_name = read_text(path), dict[str, Entry]()
        with reading(path):
            rows = list(_rows(text))
            has_ids = any(_CLASS_ID.fullmatch(row["class"]) for _, row in rows)
            if has_ids:
                _name_classes([row for _, row in rows], path)
            classes = Classes(row["class"] for _, row in rows if row["class"])
            for line, row in rows:
                with reading(f"line {line}"):
                    _add(row, by_name, classes)
        paths = list(map(portable, by_name))
        stems = [each.stem if each.suffix.lower() in SUFFIXES else each.name for each in paths]
        for entry, key in zip(by_name.values(), image_ids(stems, list(by_name)), strict=True):
            entry.id = key
        entries, locator = list(by_name.values()), Locator.around(path, request.images)
        parsed = Parsed(path, entries, classes.names, classes.ids_from_one(), Counter(), locator)
        parsed.unlisted = "images without a row, left out"
        parsed.caveats = (_NOT_EXHAUSTIVE,) if has_ids else ()
        return parsed


def _name_classes(rows: list[Row], path: Path) -> None:
    """From Open Images' table of descriptions, beside the boxes or in a folder next to theirs."""
    here, names = path.absolute().parent, dict[str, str]()
    for home in (here, here.parent, here / "metadata", here.parent / "metadata"):
        for file in files_under(home, {".csv"}, depth=0):
            if re.search(r"(?i)class.?desc|^classes", file.name):
                names |= dict(_DESCRIPTION.findall(read_text(file)))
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
    columns = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
    for name, spellings in _SPELLINGS.items():
        used = next((each for each in spellings if each in columns), None)
        columns = [name if column == used else column for column in columns]
    return columns


def _add(row: Row, by_name: dict[str, Entry], classes: Classes) -> None:
    if not (name := row["filename"]):
        raise ValueError("it has no filename; give one on every row")
    entry = by_name.setdefault(name, Entry(name, name))
    if size := stated_size(*(_number(row.get(side) or "0", side) for side in ("width", "height"))):
        if entry.size not in (None, size):
            raise ValueError(f"{name} had another width and height above; they are the image's")
        entry.size = size
    if not any(row[column] for column in ("class", *_CORNERS)):
        return  # an image without objects
    if not row["class"]:
        raise ValueError("its box has no class; name one")
    x1, y1, x2, y2 = (_number(row[corner], corner) for corner in _CORNERS)
    # Open Images writes -1 where it does not know.
    marks = {
        key: row.get(key, "").replace("-1", "") for key in ("isgroupof", "iscrowd", "difficult")
    }
    crowd = any(flag(mark, key) for key, mark in marks.items())
    entry.boxes.append(Box(x1, y1, x2 - x1, y2 - y1, classes.index(row["class"]), crowd))


def _number(cell: str, column: str) -> float:
    """A decimal comma is read, except in 1,234, which could be either."""
    is_ambiguous = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell)
    return number(cell if is_ambiguous else cell.replace(",", "."), column)
