"""The objects and classes of a data set, apart from its pixels."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from robust_det.core.instances import from_xywh, to_xywh
from robust_det.core.messages import counted
from robust_det.core.shapes import Shape
from robust_det.data.splits import LEFT_OUT
from robust_det.data.text import fold

_EDGE_SLACK = 0.05  # pixels; exports round each number on its own


@dataclass(slots=True)
class Sample:
    """One image and its objects, with the numbers that the label file states.

    Args:
        boxes: (N, 4) as COCO's x, y, width, height.
        categories: (N,) indices into the data set's `classes`.
        crowd: (N,) true for crowds and VOC's `difficult`, which are neither a hit nor a miss.
        boxes_read: their number in the file, with those that were left out.
        upright: False where the labels were drawn without the EXIF rotation.
        copies: how many of the last rows repeat an ignored region, as a crowd of each class.
        verified: the classes whose objects are all labelled, if not all are (LVIS, Open Images).
        shapes: (N,) each object's mask and keypoints, or None if no object has any.

    Examples:
        >>> load_dataset().samples[1].name
        'coffee.jpg'
    """

    id: int | str
    name: str
    width: int
    height: int
    boxes: np.ndarray
    categories: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray
    boxes_read: int
    path: Path | None = None
    upright: bool = True
    copies: int = 0
    verified: list[int] | None = None
    shapes: np.ndarray | None = None

    def with_rows(self, rows: np.ndarray | slice) -> "Sample":
        """Return the sample with only these of its objects."""
        columns = (
            "boxes",
            "categories",
            "crowd",
            "areas",
            *(() if self.shapes is None else ["shapes"]),
        )
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})

    def every_shape(self) -> list[Shape]:
        """Return a shape for each object, which is empty where the labels have only its box."""
        return [Shape()] * len(self.boxes) if self.shapes is None else list(self.shapes)

    def clipped(self) -> "Sample":
        """Return the sample with its boxes cut off at the image's edge."""
        boxes, past = clipped_boxes(self.boxes, (self.width, self.height) if self.width else None)
        areas = np.where(past, np.minimum(self.areas, boxes[:, 2:].prod(1)), self.areas)
        return replace(self, boxes=boxes, areas=areas)


def clipped_boxes(boxes: np.ndarray, size: tuple[int, int] | None) -> tuple[np.ndarray, np.ndarray]:
    """Clip xywh boxes to an image of this width and height. Also return a mask of those that changed."""
    corners = from_xywh(boxes)
    inside = corners.clip(0, (*size, *size)) if size else corners
    past = (np.abs(inside - corners) > _EDGE_SLACK).any(1)
    return np.where(past[:, None], to_xywh(inside), boxes), past


@dataclass
class Annotations:
    """What the label files of a data set state.

    Args:
        category_ids: the class of each of the file's own ids. Several may name one class.
        notes: what was fixed or left out, and how often.
        unused_ids: the ids that no box of the whole file has, where the format tells.
        named: False where `classes` are only the numbers of the labels.
        caveats: sentences that stand beside every figure, such as on images that were skipped.
        ordered: False where the labels have no list of classes, so that `classes` is alphabetical.
        unscorable: why these labels cannot give a correct AP, though a model can be trained on them.
    """

    source: str
    samples: list[Sample]
    classes: list[str]
    category_ids: dict[int | str, int]
    notes: Counter[str] = field(default_factory=Counter)
    labelled: bool = True
    unused_ids: frozenset[int | str] = frozenset()
    named: bool = True
    caveats: tuple[str, ...] = ()
    ordered: bool = True
    unscorable: str | None = None

    @property
    def boxes_read(self) -> int:
        return sum(sample.boxes_read for sample in self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    def ids_of(self, index: int) -> list[int | str]:
        """Return the label file's own ids for one of `classes`."""
        return [key for key, position in self.category_ids.items() if position == index]

    def training_classes(self) -> list[str]:
        """Return the classes of a model that is trained on this data, in order."""
        # An id 0 that no box has is a tool's background or, from Roboflow, the project's name.
        placeholder = [0] if 0 in self.unused_ids else None
        names = [
            name for index, name in enumerate(self.classes) if self.ids_of(index) != placeholder
        ]
        return names if self.ordered else without_respellings(names)

    def has_other_split(self, split: str) -> bool:
        """Check whether the data has a split, such as "val", that was left out by default."""
        return LEFT_OUT.format(split) in self.notes

    def check_scorable(self) -> None:
        if self.unscorable:
            raise ValueError(f"{self.source}: {self.unscorable}")

    def summary(self) -> str:
        """Describe the numbers of images, boxes and classes, and what was fixed or left out."""
        boxes = f"{counted(self.boxes_read, 'boxes')} in {counted(len(self.classes), 'classes')}"
        labels = boxes if self.labelled else "no labels"
        counts = f"{self.source}: {counted(len(self), 'images')}, {labels}"
        notes = "".join(f"\n  {counted(count, note)}" for note, count in self.notes.items())
        text = f"{counts}. Fixed or left out:{notes}" if notes else counts
        return "\n".join([text, *self.caveats])


def without_respellings(names: list[str]) -> list[str]:
    """Drop each name that differs from an earlier one only in case, as typed labels often do."""
    distinct: dict[str, str] = {}
    for name in names:
        distinct.setdefault(name if is_symbol(name) else fold(name), name)
    return list(distinct.values())


def is_symbol(name: str) -> bool:
    return len(name) <= 2
