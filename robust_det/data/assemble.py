"""Checks and mends what a reader parsed, the same way for every format."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from robust_det.core.instances import from_xywh, to_xywh
from robust_det.data.dataset import Dataset, Sample, first
from robust_det.data.images import SUFFIXES, files_under, inspect_image
from robust_det.data.locate import Locator
from robust_det.data.text import counted, identity

Size = tuple[int, int]  # width, height

_EDGE_SLACK = 0.05  # pixels; exports round each number on its own
_LARGEST_FRACTION = 1.5  # a box may pass the edge
_SHOWN = 5


class Reader:
    """A format, as `load_dataset` finds it. Register a subclass with `READERS`.

    Example:
        >>> @READERS.register("mine")
        ... class Mine(Reader):
        ...     suffixes, marks = (".mine",), ()
        ...     read = staticmethod(read_mine)  # takes path, images, limit, with_images
    """

    read: ClassVar[Callable[..., Dataset]]
    suffixes: ClassVar[tuple[str, ...]]
    marks: ClassVar[tuple[str, ...]]
    """Patterns that all occur in such a file, by which it is known in a folder."""
    precedence: ClassVar[int] = 0
    """Of several formats in one folder, the lowest is read."""
    file_per_image: ClassVar[bool] = False
    has_splits: ClassVar[bool] = False


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    category: int
    crowd: bool = False
    area: float | None = None

    @property
    def is_speck(self) -> bool:
        """Whether, in pixels, it would be no more than the image's first one."""
        return max(map(abs, self[:4])) <= _LARGEST_FRACTION

    @property
    def is_fraction(self) -> bool:
        """Not 0, 0, 1, 1, which is also a usual stand-in for no box."""
        return self.is_speck and any(value % 1 for value in self[:4])


@dataclass(slots=True)
class Entry:
    """An image as its label file states it."""

    id: int | str
    name: str
    size: Size | None = None
    boxes: list[Box] = field(default_factory=list)
    path: Path | None = None
    relative: bool = False  # the boxes are fractions of the image
    upright: bool = True


class Classes:
    """Numbers class names in the order met, merging those that differ only in case or spacing."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        """`names` are numbered alphabetically, for the formats that have no list of classes."""
        self.names: list[str] = []
        self._indices: dict[str, int] = {}
        for name in sorted(set(names), key=lambda name: (name.casefold(), name)):
            self.index(name)

    def index(self, name: str) -> int:
        name = " ".join(name.split())
        index = self._indices.setdefault(name.casefold(), len(self.names))
        if index == len(self.names):
            self.names.append(name)
        return index

    def ids_from_one(self) -> dict[int | str, int]:
        return {index + 1: index for index in range(len(self.names))}


def image_ids(stems: Sequence[str], otherwise: Sequence[str]) -> Sequence[int | str]:
    """For the formats without ids: the files' stems, where those all differ."""
    ids = [identity(stem) for stem in stems]
    return ids if len(set(ids)) == len(ids) else otherwise


def note_unlisted(dataset: Dataset, note: str) -> None:
    """Count the images that lie among the data set's, but are not in it."""
    used = {sample.path for sample in dataset.samples if sample.path}
    homes = {path.parent for path in used}
    beside = {path for home in homes for path in files_under(home, SUFFIXES, depth=0)}
    dataset.notes += Counter({note: len(beside - used)})


def assemble(
    source: Path,
    entries: list[Entry],
    classes: list[str],
    category_ids: dict[int | str, int],
    notes: Counter[str],
    locator: Locator | None,
    limit: int | None = None,
) -> Dataset:
    """Without a locator the images are not looked for, which is enough for scoring detections."""
    if not entries:
        raise ValueError(f"{source} holds no images; check the path")
    chosen = first(entries, limit)
    if _are_fractions(source, entries):
        for entry in chosen:
            entry.relative = True
            notes["boxes given as fractions of the image, scaled to pixels"] += len(entry.boxes)
    if locator is not None:
        locator.locate([entry.name for entry in entries if entry.path is None])
    samples, problems = [], []
    for entry in tqdm(chosen, "checking images", unit="image", delay=3, leave=False, disable=None):
        try:
            if locator is not None:
                _check_image(entry, locator, notes)
            samples.append(_sample(entry, notes))
        except (OSError, ValueError) as error:
            problems.append(str(error))
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems[:_SHOWN])
        more = f"\n  and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
        which = f"{len(problems)} of the {len(chosen)} images" if len(chosen) > 1 else "the image"
        raise ValueError(f"{which} in {source} cannot be used:{listed}{more}")
    return Dataset(str(source), samples, classes, category_ids, +notes)


def _are_fractions(source: Path, entries: list[Entry]) -> bool:
    """Whether a format of pixels holds fractions of the image instead."""
    boxes = [(entry, box) for entry in entries if not entry.relative for box in entry.boxes]
    fractions = [(entry, box) for entry, box in boxes if box.is_fraction and all(box[2:4])]
    if not fractions:
        return False
    if pixels := sum(not box.is_speck for _, box in boxes):
        raise ValueError(
            f"{source}: {fractions[0][0].name} has a box in fractions of the image, beside "
            f"{counted(pixels, 'boxes')} in pixels; give them all in pixels"
        )
    for entry, box in fractions:
        past_edge = max(box.x + box.width, box.y + box.height) > 1.05
        if past_edge or min(box.width, box.height) < 0:
            raise ValueError(
                f"{source}: the boxes are fractions of the image, but one of {entry.name} does "
                "not fit in it, so they may be centres or corners; give them in pixels"
            )
    return True


def _check_image(entry: Entry, locator: Locator, notes: Counter[str]) -> None:
    """Fill in the entry's path and size, from a file that decodes."""
    if entry.path is None:
        entry.path = locator.path(entry.name)
        if note := locator.note(entry.name):
            notes[note] += 1
    width, height, turned = inspect_image(entry.path)
    if turned and entry.size == (height, width) != (width, height):
        entry.upright = False
        notes["images labelled without their EXIF rotation, read so"] += 1
    elif entry.size and entry.size != (width, height):
        raise ValueError(
            f"{entry.path} is {width}x{height}, but its labels are for "
            f"{entry.size[0]}x{entry.size[1]}; use the original images, or export the labels again"
        )
    else:
        entry.size = width, height
        notes["images turned upright by their EXIF tag"] += turned


def _sample(entry: Entry, notes: Counter[str]) -> Sample:
    rows = [(*box[:6], box.area or 0) for box in entry.boxes]
    table = np.array(rows, np.float64).reshape(-1, 7)
    boxes, categories, crowd, areas = table[:, :4], table[:, 4], table[:, 5], table[:, 6]
    if entry.relative and rows:
        if entry.size is None:
            raise ValueError(f"{entry.name} has boxes as fractions; state its width and height")
        boxes *= (*entry.size, *entry.size)
        areas[areas <= 1] *= entry.size[0] * entry.size[1]
    kept = _mend(boxes, areas, entry.size, notes)
    columns = boxes[kept], categories[kept].astype(np.int64), crowd[kept] != 0, areas[kept]
    size = entry.size or (0, 0)
    return Sample(entry.id, entry.name, *size, *columns, len(rows), entry.path, entry.upright)


def _mend(
    boxes: np.ndarray, areas: np.ndarray, size: Size | None, notes: Counter[str]
) -> np.ndarray:
    """Mends in place, and says which boxes are left."""
    sides = boxes[:, 2:]
    notes["boxes drawn backwards, turned round"] += int((sides < 0).any(1).sum())
    boxes[:, :2] += sides.clip(max=0)
    sides[:] = np.abs(sides)
    # A mask's area is at most its box's. A larger one is of something else, such as the image.
    wrong = areas > 1.5 * sides.prod(1) + 16
    notes["areas larger than their box, replaced by the box's"] += int(wrong.sum())
    corners = from_xywh(boxes)
    inside = corners.clip(0, (*size, *size)) if size else corners
    past = (np.abs(inside - corners) > _EDGE_SLACK).any(1)
    boxes[past] = to_xywh(inside[past])
    replaced = wrong | (areas <= 0) | (past & (areas > sides.prod(1)))
    areas[replaced] = sides[replaced].prod(1)
    empty = sides.min(1) < 1e-3
    notes["boxes past the edge, clipped"] += int((past & ~empty).sum())
    notes["boxes of zero size or outside the image, left out"] += int(empty.sum())
    return ~empty
