"""KITTI, VisDrone and DOTA: one text file for each image, with a line for each object."""

import re
from pathlib import Path
from typing import ClassVar

from robust_det.core.settings import DataOptions
from robust_det.data.formats.paired import LabelFile, Named, pair_up
from robust_det.data.images import files_under
from robust_det.data.reader import Box, Parsed, Reader, is_marked, likely_files
from robust_det.data.text import flag, number, read_text, reading

_NUMBER = r"[-+]?[\d.]+(e[-+]?\d+)?"


class LineReader(Reader):
    """A reader for a folder of such files, one of them, or a split's list in ImageSets."""

    suffixes = (".txt",)
    precedence = 6
    classes: ClassVar[tuple[str, ...]] = ()  # where the format fixes them

    @classmethod
    def parse_line(cls, line: str) -> Named | None:
        """Return the object on a line, or None for a line of the header."""
        raise NotImplementedError

    @classmethod
    def found_in(cls, folder: Path) -> list[Path]:
        marked = (file for file in likely_files(folder, cls.suffixes) if is_marked(file, cls.marks))
        return sorted({file.parent for file in marked})

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        if home := _split_home(path):
            files = [home / f"{name}.txt" for name in dict.fromkeys(read_text(path).split())]
        elif path.is_dir():
            home, files = path.absolute(), files_under(path, {".txt"}, depth=0)
        else:
            home, files = path.absolute().parent, [path]
        labels = [LabelFile(file, "", None, cls._objects(file)) for file in files]
        beside = [home.with_name(name) for name in (home.name.replace("label", "image"), "images")]
        beside.append(home.parent.with_name("images"))  # DOTA's archives unpack one level deeper
        homes = [each for each in beside if each.is_dir() and each != home]
        return pair_up(path, labels, home, [*homes, home], request, cls.classes)

    @classmethod
    def _objects(cls, file: Path) -> list[Named]:
        objects = []
        for position, line in enumerate(read_text(file).splitlines(), 1):
            with reading(f"{file}, line {position}"):
                objects.append(cls.parse_line(line.strip()) if line.strip() else None)
        return [each for each in objects if each]


class Kitti(LineReader):
    """KITTI's object labels, of which the 2D boxes are read."""

    marks = (rf"\A\s*[^\d\s]\S*([ \t]+{_NUMBER}){{14,15}}[ \t]*(\r|\n|\Z)",)

    @classmethod
    def claims(cls, file: Path) -> bool:
        return super().claims(file) or _split_home(file) is not None

    @classmethod
    def parse_line(cls, line: str) -> Named:
        name, *values = re.split(r"\s+(?=[-+.\d])", line)
        if len(values) not in (14, 15, 7):  # as published; with a score; without the 3D box
            raise ValueError("expected a class and 14 numbers, with the box as the 4th to 7th")
        x1, y1, x2, y2 = (number(value, "a corner") for value in values[3:7])
        return None if name.lower() == "dontcare" else name, Box(x1, y1, x2 - x1, y2 - y1)


class VisDrone(LineReader):
    """VisDrone's labels for images. Its ignored regions and "others" count for no class."""

    marks = (r"\A\s*(-?\d+, ?){4}[01], ?\d\d?(, ?[0-2]){2},?[ \t]*(\r|\n|\Z)",)
    classes = (
        *("pedestrian", "people", "bicycle", "car", "van"),
        *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
    )

    @classmethod
    def parse_line(cls, line: str) -> Named:
        values = [number(value, "a value") for value in line.rstrip(",").split(",")]
        if len(values) != 8 or values[5] not in range(len(cls.classes) + 2):
            raise ValueError("expected x,y,width,height,score,class (0 to 11),truncation,occlusion")
        x, y, width, height, is_scored, category = values[:6]
        name = dict(enumerate(cls.classes, 1)).get(int(category))
        return name, Box(x, y, width, height, crowd=not is_scored)


class Dota(LineReader):
    """DOTA's rotated boxes, each read as the upright box around its four corners."""

    marks = (rf"\A\s*((imagesource|gsd|acquisition dates):.*\s+)*({_NUMBER}[ \t]+){{8}}[A-Za-z]",)

    @classmethod
    def parse_line(cls, line: str) -> Named | None:
        if re.match(r"[A-Za-z ]+:", line):
            return None
        fields = line.split()
        if len(fields) not in (9, 10):
            raise ValueError("expected the x and y of four corners, a class, and its difficulty")
        if fields[9:] and fields[9] not in ("0", "1", "2"):
            raise ValueError(
                f"its difficulty is {fields[9]!r}; use 0, 1 or 2, and write a class name without spaces"
            )
        values = [number(value, "a corner") for value in fields[:8]]
        is_difficult = any(flag(value, "the difficulty") for value in fields[9:])
        return fields[8], Box.around(values[::2], values[1::2])._replace(crowd=is_difficult)


def _split_home(file: Path) -> Path | None:
    home = file.absolute().parent.parent / "training" / "label_2"
    return home if file.absolute().parent.name == "ImageSets" and home.is_dir() else None
