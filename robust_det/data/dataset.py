"""A labelled set of images, whatever format it came in."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from robust_det.data.images import read_pixels


@dataclass(slots=True)
class Sample:
    """One image and its objects. `boxes` is (N, 4) as COCO's x, y, width, height."""

    id: int | str
    name: str
    width: int
    height: int
    boxes: np.ndarray
    categories: np.ndarray  # indices into the data set's `classes`
    crowd: np.ndarray  # crowds and VOC's `difficult`: neither a hit nor a miss
    areas: np.ndarray
    boxes_read: int  # those left out included
    path: Path | None = None
    upright: bool = True  # False where the labels were drawn without the EXIF rotation


@dataclass
class Dataset:
    """Indexing gives torchvision's (image, target) pairs, with labels that index `classes`."""

    source: str
    samples: list[Sample]
    classes: list[str]
    category_ids: dict[
        int | str, int
    ]  # the file's own id for each class; several may name one class
    notes: Counter[str] = field(
        default_factory=Counter
    )  # what was mended or left out, and how often
    labelled: bool = True

    @property
    def boxes_read(self) -> int:
        return sum(sample.boxes_read for sample in self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        import torch

        sample = self.samples[index]
        target = {
            "boxes": to_corners(sample.boxes).astype(np.float32),
            "labels": sample.categories,
            "iscrowd": sample.crowd,
        }
        return self.image(index), {name: torch.tensor(value) for name, value in target.items()}

    def image(self, index: int) -> Any:
        """A (3, H, W) float tensor in [0, 1]."""
        import torch

        sample = self.samples[index]
        if sample.path is None:
            raise ValueError(f"{self.source} was read without its images")
        pixels = read_pixels(sample.path, sample.upright)
        if pixels.shape[:2] != (sample.height, sample.width):
            raise ValueError(f"{sample.path} has changed size since it was checked")
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy()) / 255

    def head(self, limit: int | None) -> "Dataset":
        """The first `limit` images."""
        return replace(self, samples=first(self.samples, limit))

    def summary(self) -> str:
        kind = (
            f"{self.boxes_read} boxes in {len(self.classes)} classes"
            if self.labelled
            else "no labels"
        )
        notes = "".join(f"\n  {count} {note}" for note, count in self.notes.items())
        return f"{self.source}: {len(self)} images, {kind}" + (
            notes and f". Mended or left out:{notes}"
        )

    def __repr__(self) -> str:
        return f"<Dataset {self.summary()}>"


def first(items: list, limit: int | None) -> list:
    if limit is not None and limit < 1:
        raise ValueError(f"the limit must be 1 or more, not {limit}")
    return items[:limit]


def to_corners(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def from_corners(boxes: Any) -> np.ndarray:
    boxes = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
