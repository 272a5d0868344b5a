"""YOLO's text files without a data.yaml: from Darknet, CVAT, labelImg, Label Studio or Roboflow."""

import re
from dataclasses import replace
from pathlib import Path

from robust_det.core.settings import DataOptions
from robust_det.data.formats.yolo import SPLITS, parse_config, read_names, resolve_path
from robust_det.data.images import SUFFIXES, files_under
from robust_det.data.reader import Parsed, Reader, is_marked, likely_files
from robust_det.data.text import MAX_YAML_BYTES, NUMBER, JsonObject, read_text

_NAMES_FILES = ("classes.txt", "labels.txt")
_NAMES_SUFFIXES = (".names", ".labels")
_SETTING = re.compile(r"(?m)(?:^|\r)[ \t]*(\w+)[ \t]*=[ \t]*([^#\s][^#\r\n]*)")
_LIST = rf"(?i)\A\s*\S.*({'|'.join(sorted(SUFFIXES))})[ \t]*(\r|\n|\Z)"


class Darknet(Reader):
    """YOLO's text files, with obj.names or classes.txt: that file, a train.txt, or the folder."""

    suffixes = (".txt", ".data", *_NAMES_SUFFIXES)
    marks = (rf"(?m)^[ \t]*{NUMBER}([ \t]+{NUMBER}){{4,}}[ \t]*(#|\r|$)",)
    precedence = 5

    @classmethod
    def claims(cls, file: Path) -> bool:
        return _holds_names(file) or is_marked(file, [_LIST])

    @classmethod
    def found_in(cls, folder: Path, depth: int = 3) -> list[Path]:
        has_boxes = (is_marked(file, cls.marks) for file in likely_files(folder, [".txt"], 3))
        return [folder] if _names_files(folder, depth) and any(has_boxes) else []

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        """Gather what a data.yaml would state from the files that are there, and parse it as YOLO."""
        folder = path if path.is_dir() else path.parent
        if _holds_names(path) and folder.name.lower() == "labels":
            folder = folder.parent
        stated = _stated(path, folder)
        if path.is_dir() and not (stated or _splits(folder)):
            # Darknet's own layout has its lists and its .data file in the folder data.
            homes = {file.parent for file in _names_files(folder, 2)} - {folder}
            configured = [home for home in homes if _stated(home, home) or _splits(home)]
            if len(configured) == 1:
                return cls.parse(configured[0], request)
        if path.suffix.lower() == ".txt" and not _holds_names(path):
            config: JsonObject = {"val": path.name}
        else:
            config = {name: stated[name] for name in SPLITS if name in stated} or _splits(folder)
        if len(config) == 1:  # there is nothing to choose, also for training
            request = replace(request, default_split="val")
        config |= {"names": _names(path, folder, stated), "nc": stated.get("classes")}
        return parse_config(config, path, folder, request)


def _holds_names(file: Path) -> bool:
    return file.name.lower() in _NAMES_FILES or file.suffix.lower() in _NAMES_SUFFIXES


def _names_files(folder: Path, depth: int) -> list[Path]:
    return list(filter(_holds_names, files_under(folder, {".txt", *_NAMES_SUFFIXES}, depth)))


def _names(path: Path, folder: Path, stated: JsonObject) -> list[str]:
    """Read the class names from the file that is given, stated, or nearby. Several must agree."""
    if _holds_names(path):
        return read_names(path)
    if "names" in stated and (file := resolve_path(stated["names"], {}, folder)):
        return read_names(file)
    files = _names_files(folder, 3) or _names_files(folder.absolute().parent, 0)
    if not files:
        raise ValueError(f"{path} has no class names; add a classes.txt with one on each line")
    names = read_names(files[0])
    for other in files[1:]:
        if read_names(other) != names:
            raise ValueError(f"{files[0]} and {other} list different classes; give one as --data")
    return names


def _stated(path: Path, folder: Path) -> JsonObject:
    """Read the `key = value` lines of the .data file that is given, or else of the folder's."""
    files = files_under(path, [".data"], depth=0) or files_under(folder, [".data"], depth=0)
    files = [file for file in files if is_marked(file, [r"(?i)(classes|names|train|valid)\s*="])]
    if len(files) > 1:
        raise ValueError(f"{folder} has {files[0].name} and {files[1].name}; give one as --data")
    text = read_text(files[0], MAX_YAML_BYTES) if files else ""
    return {key.lower(): value.strip(" \t\"'") for key, value in _SETTING.findall(text)}


def _splits(folder: Path) -> JsonObject:
    """Find the splits by the usual names of their lists or folders."""
    for pattern in ("*.txt", "*/", "images/*/"):
        places = (place for place in folder.glob(pattern) if place.stem.lower() in SPLITS)
        if splits := {place.stem.lower(): str(place.relative_to(folder)) for place in places}:
            return splits
    return {}
