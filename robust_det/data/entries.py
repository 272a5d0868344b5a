"""An image and its boxes as a label file states them, before anything is checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from robust_det.core.shapes import Shape

Size = tuple[int, int]  # width, height

_LARGEST_FRACTION = 1.5  # a box may pass the edge


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    category: int = 0
    crowd: bool = False
    area: float = 0  # 0 where it is not stated
    shape: Shape = Shape()

    @classmethod
    def around(cls, points: Sequence[float], crowd: bool = False) -> "Box":
        """Return the upright box around the points x1, y1, x2, y2 and so on."""
        if len(points) < 4 or len(points) % 2:
            raise ValueError("an outline needs two or more points, each with an x and a y")
        x = min(points[::2])
        y = min(points[1::2])
        return cls(x, y, max(points[::2]) - x, max(points[1::2]) - y, crowd=crowd)

    @classmethod
    def centred(cls, x: float, y: float, width: float, height: float) -> "Box":
        return cls(x - width / 2, y - height / 2, width, height)

    @property
    def corners(self) -> list[float]:
        return [self.x, self.y, self.x + self.width, self.y + self.height]

    @property
    def is_speck(self) -> bool:
        """Whether the box, read as pixels, would cover no more than the image's first pixel."""
        return max(map(abs, self[:4])) <= _LARGEST_FRACTION

    @property
    def is_fraction(self) -> bool:
        """Whether the box looks like fractions. 0, 0, 1, 1 does not, since it often stands for no box."""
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
    split: str = ""
    verified: list[int] | None = None  # the classes whose objects are all labelled, if not all are
    note: str = ""  # counted in the summary, if the image is kept
    label_file: Path | None = None  # where the image is known only by that file's name
    problem: str = ""  # why no file can be taken for the image

    def orient(self, upright_size: Size) -> str:
        """Decide by the stated size whether to apply the image's EXIF rotation, and return a note."""
        self.upright = self.size != upright_size[::-1] or self.size == upright_size
        if self.upright:
            return "images turned upright by their EXIF tag"
        return "images labelled without their EXIF rotation, read unrotated"

    @property
    def title(self) -> str:
        return f"the image of {self.label_file}" if self.label_file else self.name
