"""KITTI, VisDrone and DOTA: one text file for each image, with a line for each object."""

import re
from collections import Counter
from pathlib import Path

from robust_det.data.entries import Box
from robust_det.data.formats.paired import LabelFile, PairedReader
from robust_det.data.reader import Named, is_label_text, is_marked, likely_files
from robust_det.data.text import NUMBER, number, read_lines


class LineReader(PairedReader):
    """A reader for such text files. Each folder of them is a data set."""

    suffixes = (".txt",)
    precedence = 6
    depth = 0
    folder_name: str | None = None  # by which its files are known even if every line is bad

    @classmethod
    def parse_line(cls, line: str) -> Named | None:
        """Return the object on a line, or None for a line of the header."""
        raise NotImplementedError

    @classmethod
    def read_file(cls, file: Path, notes: Counter[str]) -> LabelFile | None:
        if is_label_text(file) or is_marked(file, cls.marks):
            return LabelFile(read_lines(file, cls.parse_line))
        return None

    @classmethod
    def found_in(cls, folder: Path, depth: int = 3) -> list[Path]:
        folders = set()
        for file in likely_files(folder, cls.suffixes, depth):
            if file.parent.name == cls.folder_name or is_marked(file, cls.marks):
                folders.add(file.parent)
        return sorted(folders)


class Kitti(LineReader):
    """KITTI's object labels, of which the 2D boxes are read."""

    marks = (rf"(?m)^[ \t]*(?!{NUMBER}\s)\S+([ \t]+{NUMBER}){{14,15}}[ \t]*(\r|$)",)
    folder_name = "label_2"
    listed_in = "training/label_2"

    @classmethod
    def parse_line(cls, line: str) -> Named:
        name, *fields = re.split(r"\s+(?=[-+.\d])", line)
        if len(fields) not in (14, 15, 7):  # as published; with a score; without the 3D box
            raise ValueError("expected a class and 14 numbers, with the box as the 4th to 7th")
        truncation, _, _, x1, y1, x2, y2 = (number(field, "a value") for field in fields[:7])
        if truncation > 2:
            raise ValueError(f"its truncation is {fields[0]}; write a class name without spaces")
        return None if name.lower() == "dontcare" else name, Box(x1, y1, x2 - x1, y2 - y1)


class VisDrone(LineReader):
    """VisDrone's labels for images. Its ignored regions and "others" count for no class."""

    marks = (rf"(?m)^[ \t]*({NUMBER}, ?){{4}}[01](\.0*(e\+0+)?)?(, ?{NUMBER}){{3}},?[ \t]*(\r|$)",)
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

    marks = (rf"(?m)^[ \t]*({NUMBER}[ \t]+){{8}}(?!{NUMBER}(\s|$)|#)\S",)
    folder_name = "labelTxt"

    @classmethod
    def parse_line(cls, line: str) -> Named | None:
        if re.match(r"[A-Za-z ]+:", line):
            return None
        fields = line.split()
        if len(fields) not in (9, 10):
            raise ValueError("expected the x and y of four corners, a class, and its difficulty")
        values = [number(field, "a corner") for field in fields[:8]]
        name, difficulty = [*fields[8:], "0"][:2]
        if not re.fullmatch(NUMBER, difficulty) or float(difficulty) not in (0, 1, 2):
            raise ValueError(
                f"its difficulty is {difficulty!r}; use 0, 1 or 2, and write a class name without spaces"
            )
        return name, Box.around(values, crowd=float(difficulty) > 0)
