"""KITTI's object labels: one text file for each image, of which the 2D boxes are read."""

import re
from pathlib import Path

from robust_det.core.registry import READERS
from robust_det.data.images import files_under
from robust_det.data.paired import LabelFile, Named, pair_up
from robust_det.data.reader import Box, Parsed, Reader, Request, is_marked, likely_files
from robust_det.data.text import number, read_text, reading

_VALUES = (14, 15, 7)  # as published; with a score; without the 3D box


@READERS.register("kitti")
class Kitti(Reader):
    """KITTI: a folder such as label_2, one of its files, or a split's list in ImageSets."""

    suffixes = (".txt",)
    marks = (r"\A\s*[^\d\s]\S*([ \t]+-?[\d.]\S*){14}",)
    precedence = 6

    @classmethod
    def claims(cls, file: Path) -> bool:
        return is_marked(file, cls.marks) or _split_home(file) is not None

    @classmethod
    def found_in(cls, folder: Path) -> list[Path]:
        marked = (file for file in likely_files(folder, cls.suffixes) if is_marked(file, cls.marks))
        return sorted({file.parent for file in marked})

    @staticmethod
    def parse(path: Path, request: Request) -> Parsed:
        if home := _split_home(path):
            files = [home / f"{name}.txt" for name in dict.fromkeys(read_text(path).split())]
        elif path.is_dir():
            home, files = path.absolute(), files_under(path, {".txt"}, depth=0)
        else:
            home, files = path.absolute().parent, [path]
        labels = [LabelFile(file, "", None, _objects(file)) for file in files]
        beside = [home.with_name(each) for each in (home.name.replace("label", "image"), "images")]
        homes = [each for each in beside if each.is_dir() and each != home]
        return pair_up(path, labels, home, [*homes, home], request)


def _split_home(file: Path) -> Path | None:
    home = file.absolute().parent.parent / "training" / "label_2"
    return home if file.absolute().parent.name == "ImageSets" and home.is_dir() else None


def _objects(file: Path) -> list[Named]:
    objects: list[Named] = []
    for position, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip():
            continue
        with reading(f"{file}, line {position}"):
            name, *rest = re.split(r"\s+(?=[-+.\d])", line.strip())
            if len(rest) not in _VALUES:
                raise ValueError("expected a class and 14 numbers, with the box as the 4th to 7th")
            x1, y1, x2, y2 = (number(value, "a corner") for value in rest[3:7])
        objects.append(
            (None if name.lower() == "dontcare" else name, Box(x1, y1, x2 - x1, y2 - y1))
        )
    return objects
