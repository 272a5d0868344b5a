"""YOLO: a data.yaml, and one text file of boxes or polygons for each image."""

from collections import Counter
from pathlib import Path
from typing import Any

from robust_det.data.assemble import Box, Classes, Entry, assemble
from robust_det.data.dataset import Dataset, first
from robust_det.data.images import SUFFIXES, Locator, files_under, portable
from robust_det.data.text import identity, number, read_text, read_yaml, reading

_SPLITS = ("val", "valid", "validation", "test", "train")


def read_yolo(
    path: str | Path,
    images: str | Path | None = None,
    limit: int | None = None,
    *,
    split: str | None = None,
) -> Dataset:
    """Read the splits named in `split`, such as "val" or "val,test". By default, those held out from training."""
    path, notes = Path(path), Counter[str]()
    config = read_yaml(path)
    with reading(path):
        if not isinstance(config, dict) or not config.get("names"):
            raise ValueError("it has no 'names'; a YOLO data.yaml lists its classes there")
        classes = Classes()
        ids = {key: classes.index(name) for key, name in _names(config, path).items()}
        files = _split_files(config, path, split, notes)
    locator = Locator([Path(images) if images else path.parent], only_inside=True)
    unique = len({identity(file.stem) for file in files}) == len(files)
    entries, labelled = [], 0
    for file in first(files, limit):
        name = file.name if unique else "/".join(file.parts[-3:])
        label = _label_file(file)
        labelled += label is not None
        boxes = _boxes(label, ids, "kpt_shape" in config, notes) if label else []
        key = identity(file.stem) if unique else name
        entries.append(Entry(key, name, None, boxes, None if images else file, relative=True))
    if not labelled and not any(map(_label_file, files)):
        raise ValueError(
            f"{path}: no image has a label file; they belong in a labels/ folder beside images/"
        )
    notes["images without a label file, read as empty"] = len(entries) - labelled
    return assemble(path, entries, classes.names, ids, notes, locator)


def _names(config: dict[str, Any], path: Path) -> dict[int | str, str]:
    names = config["names"]
    if isinstance(names, str):  # the name of a file with a class on each line
        file = _resolve(names, config, path)
        names = [line for line in read_text(file).splitlines() if line.strip()] if file else [None]
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if not all(
        isinstance(name, str) and name.strip() and isinstance(identity(key), int)
        for key, name in pairs
    ):
        raise ValueError(
            "'names' must be a list of class names, or a mapping from numbers to names"
        )
    if config.get("nc") and identity(config["nc"]) != len(pairs):
        raise ValueError(f"'nc' is {config['nc']} but 'names' lists {len(pairs)}; make them agree")
    return dict(sorted((identity(key), name) for key, name in pairs))


def _split_files(
    config: dict[str, Any], path: Path, split: str | None, notes: Counter[str]
) -> list[Path]:
    listed = [name for name in _SPLITS if config.get(name) not in (None, "", "null", "~", [])]
    chosen = split.split(",") if split else [name for name in listed if name != "train"] or listed
    if not chosen or not set(chosen) <= set(listed):
        raise ValueError(
            f"it has no split {split or 'val'!r}; it lists {', '.join(listed) or 'none'}"
        )
    files: list[Path] = []
    for name in chosen:
        places = config[name] if isinstance(config[name], list) else [config[name]]
        found = [
            _resolve(place, config, path) if isinstance(place, str) else None for place in places
        ]
        if not any(found) and not split and files:
            notes[f"split ({name}) that is not on disk, left out"] += 1
            continue
        if not all(found):
            raise ValueError(
                f"cannot find the images of its split {name!r}; mend that path, or choose with --split"
            )
        files += [file for place in found if place for file in _images_in(place, config, path)]
    if len(chosen) > 1 and not split:
        notes[f"splits ({', '.join(chosen)}) read together; --split chooses"] = len(chosen)
    return list(dict.fromkeys(files))


def _images_in(place: Path, config: dict[str, Any], path: Path) -> list[Path]:
    if place.is_dir():
        return files_under(place, SUFFIXES)
    lines = [line for line in read_text(place).splitlines() if line.strip()]
    files = [_resolve(line, config, place) or _resolve(line, config, path) for line in lines]
    if None in files:
        raise ValueError(
            f"{place} lists {lines[files.index(None)]}, which is not there; mend the path"
        )
    return [file for file in files if file]


def _resolve(written: str, config: dict[str, Any], path: Path) -> Path | None:
    """Exports hold paths of another machine, so try ever shorter tails of them from the file's folder."""
    root = config.get("path") if isinstance(config.get("path"), str) else ""
    here, whole = path.absolute().parent, portable(root or "") / portable(written)
    tails = [here.joinpath(*whole.parts[start:]) for start in range(len(whole.parts))] or [here]
    # Roboflow writes ../valid/images for what is ./valid/images, so what lies inside the folder comes first.
    tails.sort(key=lambda tail: ".." in tail.parts)
    shortest = min(2, len([part for part in portable(written).parts if part != ".."]))
    return next(
        (
            t
            for t in tails
            if t.exists() and (here not in t.parents or len(t.parts) - len(here.parts) >= shortest)
        ),
        None,
    )


def _label_file(image: Path) -> Path | None:
    parts = list(image.with_suffix(".txt").parts)
    options = [Path(*parts)]
    if folders := [
        i for i, part in enumerate(parts[:-1]) if part.lower() in ("images", "jpegimages")
    ]:
        options[:0] = [
            Path(*parts[: folders[-1]], name, *parts[folders[-1] + 1 :])
            for name in ("labels", "Labels")
        ]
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
            if len(values) in (4, 5) or (
                keypoints and len(values) > 4
            ):  # a fifth value is a confidence
                values = values[:4]
                box = values[0] - values[2] / 2, values[1] - values[3] / 2, values[2], values[3]
            elif len(values) >= 6 and len(values) % 2 == 0:
                xs, ys = values[::2], values[1::2]
                box = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
                notes["boxes taken from their polygon"] += 1
            else:
                raise ValueError("expected `class x y width height`, or a class and a polygon")
            if max(values) > 2:
                raise ValueError(
                    "the values look like pixels; YOLO's are fractions of the image, from 0 to 1"
                )
            boxes.append(Box(*box, ids[int(label)]))
    return boxes
