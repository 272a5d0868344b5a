"""Checks and mends what a reader parsed, the same way for every format."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from robust_det.data.dataset import Dataset, Sample, to_corners
from robust_det.data.images import Locator, inspect_image

_EDGE_SLACK = 0.05  # pixels; exports round each number on its own
_SHOWN = 5


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    category: int
    crowd: bool = False
    area: float | None = None


@dataclass(slots=True)
class Entry:
    """An image as its label file states it."""

    id: int | str
    name: str
    size: tuple[int, int] | None = None  # width, height
    boxes: list[Box] = field(default_factory=list)
    path: Path | None = None
    relative: bool = False  # the boxes are fractions of the image
    upright: bool = True


class Classes:
    """Numbers the class names in the order met, merging those that differ only in case or spacing."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._indices: dict[str, int] = {}

    def index(self, name: str) -> int:
        name = " ".join(name.split())
        index = self._indices.setdefault(name.casefold(), len(self.names))
        if index == len(self.names):
            self.names.append(name)
        return index


def assemble(
    source: Path,
    entries: list[Entry],
    classes: list[str],
    category_ids: dict[int | str, int],
    notes: Counter[str],
    locator: Locator | None,
) -> Dataset:
    """Without a locator the images are not looked for, which is enough for scoring detections."""
    if not entries:
        raise ValueError(f"{source} holds no images; check the path")
    samples, problems = [], []
    bar = tqdm(entries, "checking images", unit="image", delay=3, leave=False, disable=None)
    for entry in bar:
        try:
            samples.append(_sample(entry, locator, notes))
        except (OSError, ValueError) as error:
            problems.append(str(error))
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems[:_SHOWN])
        more = f"\n  and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
        raise ValueError(
            f"{len(problems)} of the {len(entries)} images in {source} cannot be used:{listed}{more}"
        )
    return Dataset(str(source), samples, classes, category_ids, +notes)


def _sample(entry: Entry, locator: Locator | None, notes: Counter[str]) -> Sample:
    path, size, upright = entry.path, entry.size, entry.upright
    if locator is not None and path is None:
        path, as_written = locator.find(entry.name)
        if path is None:
            raise ValueError(
                f"{entry.name} is not under {locator.roots[0]}; name its folder with --images"
            )
        notes["images found at another path than the one written"] += not as_written
    if path is not None and (locator is not None or size is None):
        width, height, turned = inspect_image(path)
        if turned and size == (height, width) != (width, height):
            upright = False
            notes["images labelled without their EXIF rotation, read so"] += 1
        elif size not in (None, (width, height)):
            raise ValueError(
                f"{path} is {width}x{height}, but its labels are for {size and size[0]}x{size and size[1]}; "
                "use the original images, or export the labels again"
            )
        else:
            size = width, height
            notes["images turned upright by their EXIF tag"] += turned
    table = np.array([(*box[:6], box.area or 0) for box in entry.boxes], dtype=np.float64).reshape(
        -1, 7
    )
    if entry.relative and size:
        table[:, :4] *= (*size, *size)
    table = _mended(table, size, notes)
    columns = table[:, :4], table[:, 4].astype(np.int64), table[:, 5] != 0, table[:, 6]
    return Sample(
        entry.id, entry.name, *(size or (0, 0)), *columns, len(entry.boxes), path, upright
    )


def _mended(table: np.ndarray, size: tuple[int, int] | None, notes: Counter[str]) -> np.ndarray:
    flipped = (table[:, 2:4] < 0).any(1)
    notes["boxes drawn backwards, turned round"] += int(flipped.sum())
    table[:, :2] += table[:, 2:4].clip(max=0)
    table[:, 2:4] = np.abs(table[:, 2:4])
    # A mask's area is at most its box's. A larger one describes something else, such as the whole image.
    wrong = table[:, 6] > 1.5 * table[:, 2] * table[:, 3] + 16
    notes["areas larger than their box, replaced by the box's"] += int(wrong.sum())
    corners = to_corners(table[:, :4])
    inside = corners.clip(0, (*size, *size)) if size else corners
    past = (np.abs(inside - corners) > _EDGE_SLACK).any(1)
    table[past, :2], table[past, 2:4] = inside[past, :2], inside[past, 2:] - inside[past, :2]
    replaced = wrong | (table[:, 6] <= 0) | (past & (table[:, 6] > table[:, 2] * table[:, 3]))
    table[replaced, 6] = table[replaced, 2] * table[replaced, 3]
    empty = (table[:, 2:4] < 1e-3).any(1)
    notes["boxes past the edge, clipped"] += int((past & ~empty).sum())
    notes["boxes of zero size or outside the image, left out"] += int(empty.sum())
    return table[~empty]
