"""A labelled set of images, whatever format it came in."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from robust_det.core.files import sha256
from robust_det.core.instances import Instances, from_xywh
from robust_det.data.images import read_pixels
from robust_det.data.labels import ClassMatch, LabelMap, match_classes
from robust_det.data.text import counted

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
logger = logging.getLogger(__name__)


class HasLabels(Protocol):
    @property
    def classes(self) -> list[str | None] | None: ...
    @property
    def labels(self) -> range: ...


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


@dataclass
class Dataset:
    """Indexing gives torchvision's (image, target) pairs, with labels that index `classes`.

    Args:
        category_ids: the class of each of the file's own ids. Several may name one class.
        notes: what was mended or left out, and how often.
        unused_ids: the ids that no box of the whole file has, where the format tells.
        named: False where `classes` are only the numbers of the labels.
        caveats: sentences that stand beside every figure, such as on images that were skipped.

    Examples:
        >>> image, target = load_dataset()[0]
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

    @property
    def boxes_read(self) -> int:
        return sum(sample.boxes_read for sample in self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple["Tensor", dict[str, "Tensor"]]:
        import torch

        sample = self.samples[index]
        boxes = from_xywh(sample.boxes).astype(np.float32)
        target = {"boxes": boxes, "labels": sample.categories, "iscrowd": sample.crowd}
        return self.image(index), {name: torch.tensor(value) for name, value in target.items()}

    def image(self, index: int) -> "Tensor":
        """A (3, H, W) float tensor in [0, 1]."""
        sample = self.samples[index]
        if sample.path is None:
            raise ValueError(f"{self.source} was read without its images")
        pixels = read_pixels(sample.path, sample.upright)
        if pixels.shape[:2] != (sample.height, sample.width):
            raise ValueError(f"{sample.path} has changed size since it was checked")
        return as_tensor(pixels)

    def objects(self, index: int, match: ClassMatch) -> Instances[np.ndarray]:
        """An image's objects under a model's labels, without the classes that it lacks."""
        sample = match.relabel(self.samples[index])
        boxes = from_xywh(sample.boxes)
        return Instances.from_arrays(boxes, sample.categories, None, sample.areas, sample.crowd)

    def targets(
        self, detector: HasLabels, label_map: LabelMap | None = None
    ) -> list[dict[str, np.ndarray]]:
        """Each image's `boxes` (xyxy), `labels` and `iscrowd`, under the model's labels.

        Args:
            detector: its classes are matched to the data's by name.
            label_map: renames the data's classes, or drops them with None.

        Examples:
            >>> data = load_dataset()
            >>> loss = detector.compute_loss([data.image(0)], data.targets(detector)[:1])
        """
        if not self.labelled:
            raise ValueError(f"{self.source} has no labels; use the model's own detections")
        match = match_classes(self, detector.classes, detector.labels, label_map)
        for note in match.notes:
            logger.warning(note)
        targets = [self.objects(index, match).as_dict() for index in range(len(self))]
        return [target | {"boxes": target["boxes"].astype(np.float32)} for target in targets]

    def digests(self) -> list[str]:
        """The SHA-256 of each image."""
        return [sha256(sample.path) for sample in self.samples if sample.path]

    def ids_of(self, index: int) -> list[int | str]:
        """The file's own ids for one of `classes`."""
        return [key for key, each in self.category_ids.items() if each == index]

    def training_classes(self) -> list[str]:
        """The classes that a model trained on this data has, in order."""
        # An id 0 that no box has is a tool's background or, from Roboflow, the project's name.
        placeholder = [0] if 0 in self.unused_ids else None
        return [name for n, name in enumerate(self.classes) if self.ids_of(n) != placeholder]

    def head(self, limit: int | None) -> "Dataset":
        """The first `limit` images."""
        return replace(self, samples=first(self.samples, limit))

    def summary(self) -> str:
        """The counts, and what was mended or left out."""
        boxes = f"{counted(self.boxes_read, 'boxes')} in {counted(len(self.classes), 'classes')}"
        labels = boxes if self.labelled else "no labels"
        counts = f"{self.source}: {counted(len(self), 'images')}, {labels}"
        notes = "".join(f"\n  {counted(count, note)}" for note, count in self.notes.items())
        mended = f"{counts}. Mended or left out:{notes}" if notes else counts
        return "\n".join([mended, *self.caveats])

    def __repr__(self) -> str:
        return f"<Dataset {self.summary()}>"


def as_tensor(pixels: np.ndarray) -> "Tensor":
    import torch

    return torch.from_numpy(pixels.transpose(2, 0, 1).copy()) / 255


def first(items: list[T], limit: int | None) -> list[T]:
    if limit is not None and limit < 1:
        raise ValueError(f"the limit must be 1 or more, not {limit}")
    return items[:limit]
