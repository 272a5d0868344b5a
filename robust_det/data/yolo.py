"""YOLO: a data.yaml, and one text file of boxes or polygons for each image."""

from collections import Counter
from pathlib import Path
from typing import Any

from robust_det.core.registry import READERS
from robust_det.data.assemble import Box, Classes, Entry, Reader, assemble, image_ids
from robust_det.data.dataset import Dataset, first
from robust_det.data.images import SUFFIXES, files_under, portable
from robust_det.data.locate import Locator
from robust_det.data.text import identity, number, read_text, read_yaml, reading

Config = dict[str, Any]

_SPLITS = ("val", "valid", "validation", "test", "train")


def read_yolo(
    path: str | Path,
    images: str | Path | None = None,
    limit: int | None = None,
    *,
    split: str | None = None,
) -> Dataset:
    """Read a YOLO data set.

    Args:
        path: its data.yaml.
        images: a folder with other images of the same names, such as a run's.
        limit: how many images to take.
        split: such as "val" or "val,test". By default, those held out from training.

    Example:
        >>> data = read_yolo("data.yaml", split="test")
    """
    path, notes = Path(path), Counter[str]()
    config = read_yaml(path)
    with reading(path):
        if not isinstance(config, dict) or not config.get("names"):
            raise ValueError("it has no 'names'; a YOLO data.yaml lists its classes there")
        classes = Classes()
        ids = {key: classes.index(name) for key, name in _names(config, path).items()}
        files = _split_files(config, path, split, notes)
    if not any(map(_label_file, files)):
        mend = "they belong in a labels/ folder beside images/"
        raise ValueError(f"{path}: no image has a label file; {mend}")
    tails = ["/".join(file.parts[-3:]) for file in files]
    keys = image_ids([file.stem for file in files], tails)
    entries = []
    for file, key, tail in zip(files, keys, tails, strict=True):
        name = tail if key == tail else file.name
        entries.append(Entry(key, name, path=None if images else file, relative=True))
    for entry, file in zip(first(entries, limit), files, strict=False):
        label = _label_file(file)
        entry.boxes = _boxes(label, ids, "kpt_shape" in config, notes) if label else []
        notes["images without a label file, read as empty"] += label is None
    locator = Locator([path.parent], images)
    return assemble(path, entries, classes.names, ids, notes, locator, limit)


@READERS.register("yolo")
class Yolo(Reader):
    """A YOLO data.yaml, with boxes or polygons."""

    read = staticmethod(read_yolo)
    suffixes = (".yaml", ".yml")
    marks = ("names",)
    has_splits = True


def _names(config: Config, path: Path) -> dict[int | str, str]:
    names = config["names"]
    if isinstance(names, str):  # the name of a file with a class on each line
        file = _resolve(names, config, path)
        names = [line for line in read_text(file).splitlines() if line.strip()] if file else [None]
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    for key, name in pairs:
        if not (isinstance(name, str) and name.strip() and isinstance(identity(key), int)):
            raise ValueError("'names' must be a list of class names, or map numbers to names")
    if config.get("nc") and identity(config["nc"]) != len(pairs):
        raise ValueError(f"'nc' is {config['nc']} but 'names' lists {len(pairs)}; make them agree")
    return dict(sorted((identity(key), name) for key, name in pairs))


def _split_files(config: Config, path: Path, split: str | None, notes: Counter[str]) -> list[Path]:
    listed = [name for name in _SPLITS if config.get(name) not in (None, "", "null", "~", [])]
    chosen = split.split(",") if split else [name for name in listed if name != "train"] or listed
    if not chosen or not set(chosen) <= set(listed):
        has = ", ".join(listed) or "none"
        raise ValueError(f"it has no split {split or 'val'!r}; it lists {has}")
    files: list[Path] = []
    for name in chosen:
        places = config[name] if isinstance(config[name], list) else [config[name]]
        found = [_resolve(each, config, path) if isinstance(each, str) else None for each in places]
        if not any(found) and not split and files:
            notes[f"split ({name}) that is not on disk, left out"] += 1
            continue
        if not all(found):
            mend = "mend that path, or choose with --split"
            raise ValueError(f"cannot find the images of its split {name!r}; {mend}")
        for place in filter(None, found):
            files += _images_in(place, config, path, notes)
    if len(chosen) > 1 and not split:
        notes[f"splits ({', '.join(chosen)}) read together; --split chooses"] = len(chosen)
    return list(dict.fromkeys(files))


def _images_in(place: Path, config: Config, path: Path, notes: Counter[str]) -> list[Path]:
    if place.is_dir():
        files = files_under(place, SUFFIXES)
        labels = set(filter(None, map(_label_file, files)))
        homes = {label.parent for label in labels} - {file.parent for file in files}
        present = {label for home in homes for label in files_under(home, {".txt"}, depth=0)}
        orphans = [label for label in present - labels if label.name != "classes.txt"]
        notes["label files without an image, left out"] += len(orphans)
        return files
    files = []
    folders: dict[object, Path] = {}  # where each written folder is
    for line in filter(str.strip, read_text(place).splitlines()):
        file = _resolve(line, config, place) or _resolve(line, config, path)
        if file is None:
            raise ValueError(f"{place} lists {line}, which is not there; mend the path")
        if (home := folders.setdefault(portable(line).parent, file.parent)) != file.parent:
            problem = f"{place} lists the images of one folder, but {file} is not in {home}"
            raise ValueError(f"{problem}; restore the missing images")
        files.append(file)
    return files


def _resolve(written: str, config: Config, path: Path) -> Path | None:
    """Exports hold another machine's paths, so try ever shorter tails from the file's folder."""
    root = config.get("path") if isinstance(config.get("path"), str) else ""
    here, whole = path.absolute().parent, portable(root or "") / portable(written)
    tails = [here.joinpath(*whole.parts[start:]) for start in range(len(whole.parts))] or [here]
    # Roboflow writes ../valid/images for ./valid/images, so what is inside the folder comes first.
    tails.sort(key=lambda tail: ".." in tail.parts)
    shortest = min(2, len([part for part in portable(written).parts if part != ".."]))
    for tail in tails:
        is_telling = here not in tail.parents or len(tail.parts) - len(here.parts) >= shortest
        if is_telling and tail.exists():
            return tail
    return None


def _label_file(image: Path) -> Path | None:
    beside = image.with_suffix(".txt")
    options = [beside]
    homes = [folder for folder in image.parents if folder.name.lower() in ("images", "jpegimages")]
    if homes:
        inner = beside.relative_to(homes[0])
        options[:0] = [homes[0].with_name(name) / inner for name in ("labels", "Labels")]
    return next((option for option in options if option.is_file()), None)


def _boxes(
    file: Path, ids: dict[int | str, int], keypoints: bool, notes: Counter[str]
) -> list[Box]:
    boxes = []
    for line_number, line in enumerate(read_text(file).splitlines(), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        with reading(f"{file}, line {line_number}"):
            label, *values = (number(field, "a value") for field in fields)
            if label not in ids:
                raise ValueError(f"class {fields[0]} is not in the data.yaml's names; add it there")
            # A fifth value is a confidence.
            if len(values) in (4, 5) or (keypoints and len(values) > 4):
                values = values[:4]
                box = values[0] - values[2] / 2, values[1] - values[3] / 2, values[2], values[3]
            elif len(values) >= 6 and len(values) % 2 == 0:
                xs, ys = values[::2], values[1::2]
                box = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
                notes["boxes taken from their polygon"] += 1
            else:
                raise ValueError("expected `class x y width height`, or a class and a polygon")
            if max(values) > 2:
                raise ValueError("the values look like pixels; YOLO's are fractions, from 0 to 1")
            boxes.append(Box(*box, ids[int(label)]))
    return boxes
