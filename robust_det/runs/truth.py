"""A data set as a run stores it. Runs are resumed by its hash, so its form is fixed."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from robust_det.core.files import unreserved
from robust_det.core.instances import Instances, from_xywh, ignoring_unverified, to_xywh
from robust_det.core.shapes import IouType, Shape
from robust_det.data.annotations import Annotations, Sample
from robust_det.data.images import portable
from robust_det.data.labels import ClassMatch
from robust_det.metrics.interval import Groups
from robust_det.metrics.videos import frame_groups

Box = tuple[float, float, float, float]  # x, y, width, height
# It becomes a path, so it may not hold a separator or start with a dot.
PngName = Annotated[str, Meta(pattern=r"^[^./\\:][^/\\:]*\.png\Z")]


class Objects(Struct):
    """An image's ground truth, where a record has its own."""

    boxes: list[Box]
    labels: list[int]
    crowd: list[bool]
    areas: list[float]

    def __post_init__(self) -> None:
        check_lengths(self, "boxes", "labels", "crowd", "areas")

    @classmethod
    def of(cls, objects: Instances[np.ndarray]) -> "Objects":
        arrays = objects.as_dict()
        boxes = to_xywh(arrays["boxes"]).round(3)
        columns = boxes, arrays["labels"], arrays["iscrowd"], boxes[:, 2] * boxes[:, 3]
        return cls(*(column.tolist() for column in columns))

    def instances(self) -> Instances[np.ndarray]:
        corners = from_xywh(self.boxes)
        return Instances.from_arrays(corners, self.labels, areas=self.areas, crowd=self.crowd)


class StoredImage(Struct, omit_defaults=True):
    id: int | str
    name: str
    png: PngName
    width: int
    height: int
    boxes: list[Box]
    labels: list[int]
    crowd: list[bool]
    areas: list[float]
    verified: list[int] | None = None

    def __post_init__(self) -> None:
        check_lengths(self, "boxes", "labels", "crowd", "areas")

    @property
    def objects(self) -> Objects:
        return Objects(self.boxes, self.labels, self.crowd, self.areas)


class Category(Struct):
    label: int  # the model's
    id: int | str  # the label file's
    name: str


class Truth(Struct, omit_defaults=True):
    """The contents of truth.json."""

    model_classes: list[str | None]
    categories: list[Category]
    images: Annotated[list[StoredImage], Meta(min_length=1)]
    shapes: list[list[Shape]] = []  # of each image's objects, if any has a mask or keypoints

    @classmethod
    def of(cls, dataset: Annotations, match: ClassMatch) -> "Truth":
        """Describe a data set with its objects under a model's labels."""
        pngs = png_names(sample.name for sample in dataset.samples)
        categories = [
            Category(label, key, match.names[label] or str(label))
            for label, key in _ids_by_label(dataset, match).items()
        ]
        samples = list(map(match.relabel, dataset.samples))
        truth = cls(match.names, categories, list(map(_stored, samples, pngs)))
        if any(sample.shapes is not None for sample in samples):
            truth.shapes = [sample.every_shape() for sample in samples]
        return truth

    def counted_labels(self, index: int, iou_type: IouType) -> np.ndarray:
        """Return the labels of an image's objects that count for masks or keypoints."""
        image = self.images[index]
        rows = zip(image.labels, image.crowd, self.shapes[index], strict=True)
        labels = [label for label, is_crowd, shape in rows if shape.has(iou_type) and not is_crowd]
        return np.array(labels, np.int64)

    def objects(self, index: int) -> Instances[np.ndarray]:
        image = self.images[index]
        labels = [category.label for category in self.categories]
        return ignoring_unverified(image.objects.instances(), image.verified, labels)

    def frame_groups(self, order: Sequence[int], truths: Sequence[Instances[np.ndarray]]) -> Groups:
        """Group the frames of videos among the images at these indices, which have these objects."""
        images = [self.images[index] for index in order]
        # Where file names repeat between folders, the id holds the path.
        names = [str(image.id) if "/" in str(image.id) else image.name for image in images]
        return frame_groups(names, [(image.width, image.height) for image in images], truths)


def check_lengths(stored: Struct, *names: str) -> None:
    if len({len(getattr(stored, name)) for name in names}) > 1:
        raise ValueError(f"{', '.join(names)} differ in length")


def _ids_by_label(dataset: Annotations, match: ClassMatch) -> dict[int, int | str]:
    """Return each label's category id for exports: of several, the first that annotations use."""
    if not dataset.labelled:
        return {label: label for label in range(len(match.names))}
    ids: dict[int, list[int | str]] = {}
    for key, index in dataset.category_ids.items():
        if (label := match.labels[index]) is not None:
            ids.setdefault(label, []).append(key)
    unused = dataset.unused_ids
    return {label: min(keys, key=lambda key: key in unused) for label, keys in ids.items()}


def _stored(sample: Sample, png: str) -> StoredImage:
    columns = sample.boxes, sample.categories, sample.crowd, sample.areas
    boxes, labels, crowd, areas = (column.tolist() for column in columns)
    size = sample.width, sample.height
    return StoredImage(
        sample.id, sample.name, png, *size, boxes, labels, crowd, areas, sample.verified
    )


def png_names(names: Iterable[str]) -> list[str]:
    """Return PNG names that cannot leave their folder and are unique, even ignoring case."""
    taken: set[str] = set()
    result = []
    for index, name in enumerate(names):
        stem = re.sub(r'[\x00-\x1f<>:"|?*]', "_", portable(name).stem).lstrip(".")
        stem = stem.encode(errors="replace")[:180].decode(errors="ignore") or "image"
        stem = unreserved(stem)
        while stem.casefold() in taken:
            stem += f"-{index}"
        taken.add(stem.casefold())
        result.append(f"{stem}.png")
    return result
