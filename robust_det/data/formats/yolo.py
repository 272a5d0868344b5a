"""YOLO: a data.yaml, and one text file of boxes or polygons for each image."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from robust_det.core.settings import DataOptions
from robust_det.data.images import SUFFIXES, files_under, portable
from robust_det.data.locate import Locator
from robust_det.data.reader import Box, Classes, Entry, Parsed, Reader, choose_splits, image_ids
from robust_det.data.text import identity, number, read_text, read_yaml, reading

Config = dict[str, Any]

SPLITS = ("val", "valid", "validation", "test", "train")
_NO_LABELS = re.compile(rf"(?i)(classes|labels|readme.*|licen[cs]e|source|{'|'.join(SPLITS)})\Z")


class Yolo(Reader):
    """A YOLO data.yaml, with boxes or polygons."""

    suffixes = (".yaml", ".yml")
    marks = ("names",)
    precedence = 1
    has_splits = True

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        config = read_yaml(path)
        if not isinstance(config, dict) or not config.get("names"):
            raise ValueError(f"{path}: it has no 'names'; a YOLO data.yaml lists its classes there")
        lowered = {key.lower(): value for key, value in config.items()}  # CVAT writes Train
        return parse_config(lowered | config, path, path.parent, request)


def parse_config(config: Config, source: Path, folder: Path, request: DataOptions) -> Parsed:
    """Parse the data set that `config` describes, as a data.yaml in `folder` would."""
    notes, classes = Counter[str](), Classes()
    with reading(source):
        ids = {key: classes.index(name) for key, name in _names(config, folder).items()}
        files = _Listing(config, folder, request, notes).files()
    if not any(map(_label_file, files)):
        fix = "they belong beside the images, or in a labels/ folder beside images/"
        if not files:
            raise ValueError(f"{source} has no images; name their folder with --images")
        raise ValueError(f"{source}: no image has a label file; {fix}")
    tails = ["/".join(file.parts[-3:]) for file in files]
    keys = image_ids([file.stem for file in files], tails)
    entries = []
    for file, key, tail in zip(files, keys, tails, strict=True):
        name = (tail if key == tail else file.name).removesuffix(".txt")
        entries.append(Entry(key, name, path=None if request.images else file, relative=True))
    labels = [_label_file(file) for file in files[: request.limit]]
    lines = [_lines(label, ids) if label else [] for label in labels]
    with reading(source):
        all_lines = [line for each in lines for line in each]
        has_keypoints = "kpt_shape" in config or _are_keypoints(all_lines)
    for entry, label, own in zip(entries, labels, lines, strict=False):
        entry.boxes = [_box(line, has_keypoints, notes) for line in own]
        entry.note = "" if label else "images without a label file, read as empty"
    parsed = Parsed(source, entries, classes.names, ids, notes, Locator([folder], request.images))
    parsed.is_split = True
    if files[0].suffix == ".txt":
        parsed.paired, parsed.unlisted = True, "images without a label file, left out"
    return parsed


def read_names(file: Path) -> list[str]:
    """Read a file with a class name on each line."""
    names = [line.strip() for line in read_text(file).strip().splitlines()]
    if not names:
        raise ValueError(f"{file} is empty; write a class on each line")
    if not all(names):
        problem = "an empty line, which may or may not count as a class"
        raise ValueError(f"{file} has {problem}; remove it, or write a name there")
    return names


def _names(config: Config, folder: Path) -> dict[int | str, str]:
    names = config["names"]
    if isinstance(names, str):
        file = _resolve(names, config, folder)
        names = read_names(file) if file else [None]
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    for key, name in pairs:
        if not (isinstance(name, str) and name.strip() and isinstance(identity(key), int)):
            raise ValueError("'names' must be a list of class names, or map numbers to names")
    if len({identity(key) for key, _ in pairs}) < len(pairs):
        raise ValueError("'names' gives one number to two classes; renumber one")
    if config.get("nc") and identity(config["nc"]) != len(pairs):
        raise ValueError(f"'nc' is {config['nc']} but 'names' lists {len(pairs)}; make them agree")
    return dict(sorted((identity(key), name) for key, name in pairs))


@dataclass
class _Listing:
    """The images of the chosen splits. With `--images`, only their label files need to be here."""

    config: Config
    folder: Path
    request: DataOptions
    notes: Counter[str]

    def files(self) -> list[Path]:
        config = self.config
        listed = [name for name in SPLITS if config.get(name) not in (None, "", "null", "~", [])]
        # Darknet's files often give one list as both train and valid.
        distinct = [
            name
            for name in listed
            if name != "train" or config[name] not in [config[n] for n in listed[:-1]]
        ]
        is_asked = self.request.split or self.request.default_split != "val"
        files: list[Path] = []
        for name in choose_splits(listed if is_asked else distinct, self.request, self.notes):
            places = config[name] if isinstance(config[name], list) else [config[name]]
            found = [self._find(each) if isinstance(each, str) else None for each in places]
            if not all(found):
                fix = "fix that path, or choose with --split"
                raise ValueError(f"cannot find the images of its split {name!r}; {fix}")
            for place in filter(None, found):
                files += self._in_folder(place) if place.is_dir() else self._in_list(place)
        return list(dict.fromkeys(files))

    def _find(self, written: str) -> Path | None:
        return _resolve(written, self.config, self.folder)

    def _in_folder(self, place: Path) -> list[Path]:
        files, apart = files_under(place, SUFFIXES), Path(_in_labels(str(place)))
        labels = set(filter(None, map(_label_file, files)))
        homes = {label.parent for label in labels} if files else {place, apart}
        texts = {each for home in homes for each in files_under(home, {".txt"}, 0 if files else 8)}
        orphans = sorted(each for each in texts - labels if not _NO_LABELS.match(each.stem))
        if not files and self.request.images:
            return orphans
        self.notes["label files without an image, left out"] += len(orphans)
        return files

    def _in_list(self, place: Path) -> list[Path]:
        files = []
        folders: dict[object, Path] = {}  # where each written folder is
        for line in filter(str.strip, read_text(place).splitlines()):
            file = _resolve(line, self.config, place.parent) or self._find(line)
            if file is None:
                files.append(self._absent(line, place))
                continue
            if (home := folders.setdefault(portable(line).parent, file.parent)) != file.parent:
                problem = f"{place} lists the images of one folder, but {file} is not in {home}"
                raise ValueError(f"{problem}; restore the missing images")
            files.append(file)
        return files

    def _absent(self, line: str, place: Path) -> Path:
        """Return the path that a missing image would have beside its labels."""
        if not (self.request.images or self.request.skip_unreadable):
            raise ValueError(
                f"{place} lists {line}, which is not there; fix the path, name the images' "
                "folder with --images, or leave it out with --skip-unreadable"
            )
        written = portable(line)
        beside = f"{written.parent}/{written.stem}.txt"
        label = self._find(beside) or self._find(_in_labels(beside))
        return label.with_name(written.name) if label else place.parent / written


def _in_labels(path: str) -> str:
    return "labels".join(path.rsplit("images", 1))


def _resolve(written: str, config: Config, folder: Path) -> Path | None:
    """Find a path that may have been written on another machine, by trying ever shorter tails of it."""
    root = config.get("path") if isinstance(config.get("path"), str) else ""
    here, whole = folder.absolute(), portable(root or "") / portable(written)
    tails = [here.joinpath(*whole.parts[start:]) for start in range(len(whole.parts))] or [here]
    # Roboflow writes ../valid/images for ./valid/images, so what is inside the folder comes first.
    tails.sort(key=lambda tail: ".." in tail.parts)
    shortest = min(2, len([part for part in portable(written).parts if part != ".."]))
    for tail in tails:
        is_telling = here not in tail.parents or len(tail.parts) - len(here.parts) >= shortest
        if is_telling and os.path.exists(tail):  # noqa: PTH110 - Path.exists raises on a long name
            return tail
    return None


def _label_file(image: Path) -> Path | None:
    beside = image.with_suffix(".txt")
    options = [beside]
    homes = [folder for folder in image.parents if folder.name.lower() in ("images", "jpegimages")]
    if homes:
        inner = beside.relative_to(homes[0])
        options[:0] = [homes[0].with_name(name) / inner for name in ("labels", "Labels")]
    return next(filter(os.path.isfile, options), None)


class _Line(NamedTuple):
    place: str
    category: int
    values: list[float]


def _lines(file: Path, ids: dict[int | str, int]) -> list[_Line]:
    lines = []
    for position, line in enumerate(read_text(file).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            with reading(place := f"{file}, line {position}"):
                label, *values = (number(field, "a value") for field in fields)
                if label not in ids:
                    raise ValueError(f"class {fields[0]} is not in the list of names; add it there")
            lines.append(_Line(place, ids[int(label)], values))
    return lines


def _are_keypoints(lines: list[_Line]) -> bool:
    """Tell a box followed by keypoints from a polygon, where no `kpt_shape` says which it is."""
    rows = [line.values for line in lines if len(line.values) > 5]
    if rows and all(len(row) % 3 == 1 and set(row[6::3]) <= {0, 1, 2} for row in rows):
        return True  # every third value is a visibility

    def is_box_and_points(row: list[float]) -> bool:
        """Check that its points lie in the box, unlike the width and height read as a point."""
        x, y, width, height = row[:4]
        points = zip(row[2::2], row[3::2], strict=False)
        inside = [
            (abs(a - x) <= width / 2 and abs(b - y) <= height / 2) or a == b == 0 for a, b in points
        ]
        return len(inside) > 2 and not inside[0] and all(inside[1:])

    if len(set(map(len, rows))) == 1 and sum(map(is_box_and_points, rows)) > len(rows) / 3:
        raise ValueError(
            "its lines look like boxes with keypoints, and not like polygons; "
            f"write `kpt_shape: [{len(rows[0]) // 2 - 2}, 2]` in a data.yaml, or export boxes only"
        )
    return False


def _box(line: _Line, has_keypoints: bool, notes: Counter[str]) -> Box:
    values = line.values
    with reading(line.place):
        if len(values) in (4, 5) or (has_keypoints and len(values) > 4):  # a fifth is a confidence
            x, y, width, height = values = values[:4]
            box = Box(x - width / 2, y - height / 2, width, height)
        elif len(values) >= 6 and len(values) % 2 == 0:
            box = Box.around(values[::2], values[1::2])
            notes["boxes taken from their polygon"] += 1
        else:
            raise ValueError("expected `class x y width height`, or a class and a polygon")
        if max(values) > 2:
            raise ValueError("the values look like pixels; YOLO's are fractions, from 0 to 1")
    return box._replace(category=line.category)
