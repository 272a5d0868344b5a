"""A labelled set of images, whatever format it came in."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from robust_det.core.files import sha256
from robust_det.core.instances import Instances, from_xywh, ignoring_unverified
from robust_det.core.shapes import IouType, Shape, as_column
from robust_det.data.annotations import Annotations
from robust_det.data.images import read_pixels
from robust_det.data.labels import ClassMatch, LabelMap, match_classes
from robust_det.data.selection import chosen_rows, sample_caveats
from robust_det.data.shapes import for_scoring, with_sigmas

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)


class HasLabels(Protocol):
    @property
    def classes(self) -> list[str | None] | None: ...
    @property
    def labels(self) -> range: ...


@dataclass
class Dataset(Annotations):
    """A data set that yields torchvision's (image, target) pairs, with labels that index `classes`.

    Examples:
        >>> image, target = load_dataset()[0]
    """

    def __getitem__(self, index: int) -> tuple["Tensor", dict[str, "Tensor"]]:
        import torch

        sample = self.samples[index].clipped()
        boxes = from_xywh(sample.boxes).astype(np.float32)
        target = {"boxes": boxes, "labels": sample.categories, "iscrowd": sample.crowd}
        return self.image(index), {name: torch.tensor(value) for name, value in target.items()}

    def image(self, index: int) -> "Tensor":
        """Return an image as a (3, H, W) float tensor in [0, 1]."""
        sample = self.samples[index]
        if sample.path is None:
            raise ValueError(f"{self.source} was read without its images")
        pixels = read_pixels(sample.path, sample.upright)
        if pixels.shape[:2] != (sample.height, sample.width):
            raise ValueError(f"{sample.path} has changed size since it was checked")
        return as_tensor(pixels)

    def objects(
        self, index: int, match: ClassMatch, iou_types: Collection[IouType] = ()
    ) -> Instances[np.ndarray]:
        """Return an image's ground truth under a model's labels, without the classes that it lacks."""
        sample = match.relabel(self.samples[index])
        boxes = from_xywh(sample.boxes)
        objects = Instances.from_arrays(boxes, sample.categories, None, sample.areas, sample.crowd)
        objects = ignoring_unverified(objects, sample.verified, set(match.labels) - {None})
        if not iou_types:
            return objects
        stated = as_column(sample.every_shape())
        unverified = [Shape()] * (len(objects.crowd_labels) - sample.crowd.sum())
        in_order = [*stated[~sample.crowd], *stated[sample.crowd], *unverified]
        pairs = zip(in_order, [*objects.boxes, *objects.crowd_boxes], strict=True)
        size = sample.width, sample.height
        shapes = as_column(for_scoring(shape, box, size, iou_types) for shape, box in pairs)
        return replace(objects, shapes=shapes[: len(objects)], crowd_shapes=shapes[len(objects) :])

    def with_sigmas(self, sigmas: Sequence[float]) -> "Dataset":
        """Return the data with these OKS sigmas for every object's keypoints."""
        samples = [
            replace(
                sample,
                shapes=as_column(with_sigmas(shape, sigmas) for shape in sample.every_shape()),
            )
            for sample in self.samples
        ]
        return replace(self, samples=samples)

    def targets(
        self, detector: HasLabels, label_map: LabelMap | None = None, iou_type: IouType = "bbox"
    ) -> list[dict[str, np.ndarray]]:
        """Return each image's `boxes` (xyxy), `labels` and `iscrowd`, under the model's labels.

        Args:
            detector: its classes are matched to the data's by name.
            label_map: renames the data's classes, or drops them with None.
            iou_type: "segm" adds `masks`, and "keypoints" adds `keypoints`, `area` and `sigmas`.

        Examples:
            >>> data = load_dataset("labels.json")
            >>> loss = detector.compute_loss([data.image(0)], data.targets(detector)[:1])
        """
        if not self.labelled:
            raise ValueError(f"{self.source} has no labels; use the model's own detections")
        match = match_classes(self, detector.classes, detector.labels, label_map)
        for note in match.notes:
            logger.warning(note)
        iou_types = [] if iou_type == "bbox" else [iou_type]
        if iou_types and not self.has(iou_type):
            raise ValueError(f"{self.source} lacks the labels for iou_type={iou_type}")
        targets = [self.objects(index, match, iou_types).as_dict() for index in range(len(self))]
        return [target | {"boxes": target["boxes"].astype(np.float32)} for target in targets]

    def has(self, iou_type: IouType) -> bool:
        """Check whether the labels can be scored: every object has a mask, or some have keypoints."""
        present = [
            shape.has(iou_type)
            for sample in self.samples
            for shape, is_crowd in zip(sample.every_shape(), sample.crowd, strict=True)
            if not is_crowd
        ]
        return any(present) and (iou_type == "keypoints" or all(present))

    def digests(self) -> list[str]:
        """Return the SHA-256 of each image."""
        return [sha256(sample.path) for sample in self.samples if sample.path]

    def clipped(self) -> "Dataset":
        """Return the data with its boxes cut off at the images' edges, as training needs them."""
        return replace(self, samples=[sample.clipped() for sample in self.samples])

    def without_labels(self) -> "Dataset":
        """Return the images alone, on which a model is scored against its own detections."""
        samples = [
            replace(sample.with_rows(slice(0)), boxes_read=0, copies=0, verified=None)
            for sample in self.samples
        ]
        bare = replace(self, samples=samples, classes=[], category_ids={}, notes=Counter())
        return replace(bare, labelled=False, named=True, unscorable=None)

    def head(self, limit: int | None) -> "Dataset":
        """Return a data set of the first `limit` images."""
        return self.subset(chosen_rows(len(self), limit))

    def sampled(self, sample: int | None, seed: int = 0) -> "Dataset":
        """Return a data set of `sample` images, chosen at random by the seed."""
        chosen = self.subset(chosen_rows(len(self), None, sample, seed))
        return replace(chosen, caveats=self.caveats + sample_caveats(len(self), sample, seed))

    def subset(self, indices: Sequence[int]) -> "Dataset":
        """Return a data set of the images at these indices, with all that is known of them."""
        samples = [self.samples[index] for index in indices]
        if not samples or len(set(map(id, samples))) < len(samples):
            raise ValueError(f"a subset of {self.source} needs one or more images, each only once")
        return replace(self, samples=samples)

    def __repr__(self) -> str:
        return f"<Dataset {self.summary()}>"


def as_tensor(pixels: np.ndarray) -> "Tensor":
    import torch

    return torch.from_numpy(pixels.transpose(2, 0, 1).copy()) / 255
