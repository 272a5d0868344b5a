"""YOLO: a data.yaml, and one text file of boxes or polygons for each image."""

import heapq
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from robust_det.core.settings import DataOptions
from robust_det.core.shapes import Shape
from robust_det.data.entries import Box, Entry
from robust_det.data.images import SUFFIXES, files_under, portable
from robust_det.data.locate import IMAGE_FOLDER, Locator, absolute
from robust_det.data.reader import (
    NO_LABELS,
    Classes,
    NoLabelsError,
    Parsed,
    Reader,
    identify,
    images_given,
    is_label_text,
    is_marked,
)
from robust_det.data.shapes import read_coco_shape, stated_sigmas
from robust_det.data.splits import choose_splits, kept_splits, split_of
from robust_det.data.text import (
    JsonObject,
    identity,
    number,
    read_lines,
    read_text,
    read_yaml,
    reading,
)

_FILES_TRIED = 200  # enough to tell keypoints from polygons
SPLITS = ("val", "valid", "validation", "test", "train")


class Yolo(Reader):
    """A YOLO data.yaml, with boxes or polygons."""

    suffixes = (".yaml", ".yml")
    marks = ("names",)
    precedence = 1

    @classmethod
    def parse(cls, path: Path, request: DataOptions) -> Parsed:
        config = read_yaml(path)
        if not isinstance(config, dict) or not config.get("names"):
            raise NoLabelsError(
                f"{path}: it has no 'names'; a YOLO data.yaml lists its classes there"
            )
        lowered = {key.lower(): value for key, value in config.items()}  # CVAT writes Train
        return parse_config(lowered | config, path, path.parent, request)


def parse_config(config: JsonObject, source: Path, folder: Path, request: DataOptions) -> Parsed:
    """Parse the data set that `config` describes, as a data.yaml in `folder` would."""
    notes = Counter[str]()
    classes = Classes()
    with reading(source):
        ids = {key: classes.index(name) for key, name in _names(config, folder).items()}
        splits = _images(config, absolute(folder), images_given(source, request), request, notes)
    labels = {file: label for file in splits if (label := _label_file(file))}
    if not labels:
        raise NoLabelsError(
            f"{source}: no image has a label file; they belong beside the images, or in a labels/ "
            "folder beside images/"
        )
    largest = heapq.nlargest(_FILES_TRIED, labels.values(), key=os.path.getsize)
    rows = [row[1:] for label in largest for row in read_lines(label, _numbers)]
    with reading(source):
        has_keypoints = "kpt_shape" in config or _are_keypoints(rows)
    skeletons = _skeletons(config, ids, classes.names) if has_keypoints else None

    entries = identify([_entry(file, split, request) for file, split in splits.items()])
    for entry, file in zip(entries, splits, strict=True):
        if "/" in str(entry.id):  # the names repeat between folders
            entry.name = str(entry.id).removesuffix(".txt")
        if file in labels:
            entry.boxes = read_lines(labels[file], partial(_box, ids, skeletons, notes))
        else:
            entry.note = NO_LABELS
    parsed = Parsed(source, entries, classes.names, ids, notes, Locator([folder], request.images))
    parsed.lists_images = not all(entry.label_file for entry in entries)
    return parsed


def read_names(file: Path) -> list[str]:
    """Read a file with a class name on each line."""
    names = [line.strip() for line in read_text(file).strip().splitlines()]
    if not names:
        raise ValueError(f"{file} is empty; write a class on each line")
    if not all(names):
        raise ValueError(
            f"{file}, line {names.index('') + 1}: an empty line, which may or may not count as a "
            "class; remove it, or write a name there"
        )
    return names


def _names(config: JsonObject, folder: Path) -> dict[int | str, str]:
    """Return the name of each class number, from a list, a mapping or the path of a text file."""
    names = config["names"]
    if isinstance(names, str):
        file = resolve_path(names, config, folder)
        names = read_names(file) if file else [None]
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    by_number = {identity(key): name for key, name in pairs}
    for key, name in by_number.items():
        if not (isinstance(name, str) and name.strip() and isinstance(key, int)):
            raise ValueError("'names' must be a list of class names, or map numbers to names")
    if len(by_number) < len(pairs):
        raise ValueError("'names' gives one number to two classes; renumber one")
    if config.get("nc") and identity(config["nc"]) != len(pairs):
        raise ValueError(
            f"it states {config['nc']} classes, but names {len(pairs)}; make them agree"
        )
    return dict(sorted(by_number.items()))


def _images(
    config: JsonObject, folder: Path, given: Path | None, request: DataOptions, notes: Counter[str]
) -> dict[Path, str]:
    """Return the images to read, with the split of each. A label file stands for one that is not there."""
    names = [name for name in SPLITS if config.get(name) not in (None, "", "null", "~", [])]
    if names and not given:
        # One list is often given as both train and val, and then there is no other split.
        repeats = [name for name in names[:-1] if config[name] == config.get("train")]
        if repeats and not request.split:
            idle = repeats if request.default_split == "train" else ["train"]
            names = [name for name in names if name not in idle]
        chosen = choose_splits(names, request, notes)
        return {file: name for name in chosen for file in _of_split(name, config, folder)}

    place = given or folder
    files = _in_folder(place) if place.is_dir() else [place]
    splits = {file: split_of(file.parts[len(place.parts) : -1]) for file in files}
    for name in reversed(names):
        with suppress(ValueError):  # a split that was not copied
            splits |= {file: name for file in _of_split(name, config, folder) if file in splits}
    kept = kept_splits(splits.values(), request, notes)
    return {file: split for file, split in splits.items() if split in kept}


def _of_split(name: str, config: JsonObject, folder: Path) -> Iterator[Path]:
    for written in config[name] if isinstance(config[name], list) else [config[name]]:
        # Cut to its last part, night/images could be the folder of another split.
        fewest = 1 if str(written).endswith(".txt") else 2
        place = resolve_path(written, config, folder, fewest) if isinstance(written, str) else None
        if place is None:
            raise ValueError(
                f"cannot find the images of its split {name!r}; fix that path, or choose with --split"
            )
        yield from _in_list(place, config, folder) if place.is_file() else _in_folder(place)


def _in_folder(place: Path) -> list[Path]:
    """List a folder's images, and the label files for it that have no image."""
    images = files_under(place, SUFFIXES)
    labels = set(filter(None, map(_label_file, images)))
    homes = {label.parent for label in labels}
    texts = {text for home in homes for text in files_under(home, {".txt"}, depth=0)}
    for home in _label_places(place):
        if home != place or not images:
            texts.update(files_under(home, {".txt"}))
    orphans = [
        text
        for text in texts - labels
        if is_label_text(text) and is_marked(text, [r"\A\s*(\d|\Z)"])
    ]
    return images + sorted(orphans)


def _in_list(file: Path, config: JsonObject, folder: Path) -> Iterator[Path]:
    @cache
    def home(written: str) -> Path:
        near = resolve_path(written, config, file.parent) or resolve_path(written, config, folder)
        return near or file.parent / written

    for image in read_lines(file, portable):
        yield home(str(image.parent)) / image.name


def resolve_path(written: str, config: JsonObject, folder: Path, fewest: int = 1) -> Path | None:
    """Find a path that may have been written on another machine, by trying ever shorter tails of it."""
    root = config["path"] if isinstance(config.get("path"), str) else ""
    parts = [part for part in portable(written).parts if part != ".."]
    whole = (portable(root) / portable(written)).parts
    tails = [whole[start:] for start in range(len(whole) - min(fewest, len(parts)) + 1)]
    # Roboflow writes ../valid/images for ./valid/images, so what is inside the folder comes first.
    for tail in sorted(tails, key=lambda tail: ".." in tail):
        place = absolute(folder.joinpath(*tail))
        keeps_its_split = split_of(parts[-2:]) in ("", split_of(tail[-2:]))
        # Path.exists raises on a name too long.
        if keeps_its_split and any(map(os.path.exists, _label_places(place))):
            return place
    return None


def _label_places(path: Path) -> list[Path]:
    """Return where the labels for a path may be: in labels/ in place of the last images/, or there."""
    for home in (path, *path.parents):
        if IMAGE_FOLDER.fullmatch(home.name):
            inner = path.relative_to(home)
            return [home.with_name("labels") / inner, home.with_name("Labels") / inner, path]
    return [path]


def _label_file(image: Path) -> Path | None:
    return next(filter(os.path.isfile, _label_places(image.with_suffix(".txt"))), None)


def _entry(file: Path, split: str, request: DataOptions) -> Entry:
    """Make the entry of an image file, or of a label file whose image is missing."""
    name = file.name.removesuffix(".txt")
    entry = Entry("/".join(file.parts[-3:]), name, relative=True, split=split)
    entry.label_file = file if file.suffix == ".txt" else None
    if request.images:  # it is looked for there
        return entry
    if entry.label_file or not os.path.isfile(file):  # noqa: PTH113
        entry.problem = f"{entry.title} is missing; restore it, or name its folder with --images"
    else:
        entry.path = file
    return entry


def _numbers(line: str) -> list[float] | None:
    return [number(field, "a value") for field in line.partition("#")[0].split()] or None


def _are_keypoints(rows: list[list[float]]) -> bool:
    """Tell a box followed by keypoints from a polygon, where no `kpt_shape` says which it is."""
    rows = [row for row in rows if len(row) > 5]
    if rows and all(len(row) % 3 == 1 and set(row[6::3]) <= {0, 1, 2} for row in rows):
        return True  # every third value is a visibility
    if len(set(map(len, rows))) == 1 and sum(map(_is_box_and_points, rows)) > len(rows) / 3:
        raise ValueError(
            "its lines look like boxes with keypoints, and not like polygons; "
            f"write `kpt_shape: [{len(rows[0]) // 2 - 2}, 2]` in a data.yaml, or export boxes only"
        )
    return False


def _is_box_and_points(row: list[float]) -> bool:
    """Check that a row's points lie in its box, unlike the width and height read as a point."""
    x1, y1, x2, y2 = Box.centred(*row[:4]).corners
    points = zip(row[2::2], row[3::2], strict=False)
    inside = [(x1 <= x <= x2 and y1 <= y <= y2) or x == y == 0 for x, y in points]
    return len(inside) > 2 and not inside[0] and all(inside[1:])


class _Skeleton(NamedTuple):
    has_visibility: bool
    sigmas: tuple[float, ...] | None

    def read(self, values: list[float]) -> Shape:
        """Read the keypoints that follow a box. Without visibilities, a negative point is unlabelled."""
        if not self.has_visibility:
            points = zip(values[::2], values[1::2], strict=False)
            values = [value for x, y in points for value in (x, y, 2 * (min(x, y) >= 0))]
        return read_coco_shape({"keypoints": values}, self.sigmas)


def _skeletons(
    config: JsonObject, ids: dict[int | str, int], classes: list[str]
) -> dict[int | str, _Skeleton]:
    """Return the form of each class's keypoints."""
    shape = config.get("kpt_shape")
    has_visibility = not (isinstance(shape, list) and shape and identity(shape[-1]) == 2)
    names = config.get("kpt_names")
    names = (
        {identity(key): value for key, value in names.items()} if isinstance(names, dict) else {}
    )
    sigmas = config.get("kpt_oks_sigmas")
    return {
        key: _Skeleton(has_visibility, stated_sigmas(sigmas, names.get(key), classes[index]))
        for key, index in ids.items()
    }


def _box(
    ids: dict[int | str, int],
    skeletons: dict[int | str, _Skeleton] | None,
    notes: Counter[str],
    line: str,
) -> Box | None:
    """Parse a line of a label file: a box, a box with keypoints, or a polygon. A comment gives None."""
    if (numbers := _numbers(line)) is None:
        return None
    label, *values = numbers
    if label not in ids:
        raise ValueError(f"class {label:g} is not in the list of names; add it there")
    if len(values) in (4, 5) or (skeletons and len(values) > 4):  # a fifth is a confidence
        shape = skeletons[int(label)].read(values[4:]) if skeletons else Shape()
        values = values[:4]
        box = Box.centred(*values)._replace(shape=shape)
    elif len(values) >= 6 and len(values) % 2 == 0:
        box = Box.around(values)._replace(shape=Shape([values]))
        notes["boxes taken from their polygon"] += 1
    else:
        raise ValueError("expected `class x y width height`, or a class and a polygon")
    if max(values) > 2:
        raise ValueError("the values look like pixels; YOLO's are fractions, from 0 to 1")
    return box._replace(category=ids[int(label)])
