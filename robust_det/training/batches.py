"""The batches of a training run. Each follows from the seed and its number, so it can be rebuilt."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_area
from torchvision.transforms import v2

from robust_det.core.instances import Instances, from_xywh
from robust_det.core.randomness import derive_seed, seeded
from robust_det.core.settings import Recipe
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch
from robust_det.detectors.detector import Detector
from robust_det.detectors.fit import shuffled
from robust_det.runs.distributed import ProcessGroup

_LEAST_VISIBLE = 0.25  # of an object's area, for it to keep its label in a crop


class TrainingBatch(NamedTuple):
    number: int
    images: list[Tensor]
    targets: list[Instances]
    attacked: list[int]  # the positions of the images that do not stay clean
    seed: int


@dataclass(frozen=True)
class Batches:
    """One worker's share of every batch. An epoch's last batch is filled up from its first."""

    dataset: Dataset
    classes: ClassMatch
    detector: Detector
    recipe: Recipe
    group: ProcessGroup

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.dataset) / (self.recipe.batch_size * self.group.size))

    def __len__(self) -> int:
        return self.per_epoch * self.recipe.epochs

    def rows(self, number: int) -> list[int]:
        """Return the indices of a batch's images, over all workers."""
        epoch, position = divmod(number, self.per_epoch)
        size = self.recipe.batch_size * self.group.size
        order = shuffled(len(self.dataset), self.detector.seed, epoch)
        return order[(position * size + torch.arange(size, device="cpu")) % len(order)].tolist()

    def starting_at(self, first: int, loaders: int) -> Iterator[TrainingBatch]:
        """Yield the batches from number `first` on, while threads decode the next one's files."""
        with ThreadPoolExecutor(loaders) as pool:

            def read(number: int) -> Iterator[tuple[int, Tensor]]:
                rows = self.rows(number)[self.group.rank :: self.group.size]
                return zip(rows, pool.map(self.dataset.image, rows), strict=True)

            ahead = read(first)
            for number in range(first, len(self)):
                decoded = ahead
                ahead = read(number + 1)
                yield self._batch(number, list(decoded))

    def _batch(self, number: int, decoded: list[tuple[int, Tensor]]) -> TrainingBatch:
        detector = self.detector
        group = self.group
        images = []
        targets = []
        attacked = []
        for position, (row, image) in enumerate(decoded):
            objects = self.dataset.objects(row, self.classes).to(image.device, detector.dtype)
            sample = self.classes.relabel(self.dataset.samples[row])
            image = without_crowds(image, from_xywh(sample.boxes), sample.crowd)
            slot = position * group.size + group.rank
            with seeded(derive_seed(detector.seed, "augment", number, slot)):
                image, objects = augmented(image, objects, self.recipe.flip, self.recipe.crop)
                if torch.rand((), device="cpu") >= self.recipe.clean_share:
                    attacked.append(position)
            images.append(image.to(detector.device, detector.dtype))
            targets.append(objects.to(detector.device, detector.dtype))
        seed = derive_seed(detector.seed, "attack", number, group.rank)
        return TrainingBatch(number, images, targets, attacked, seed)


def without_crowds(image: Tensor, boxes: np.ndarray, is_crowd: np.ndarray) -> Tensor:
    """Paint over the crowds, except where an object lies. Every loss would take them for background."""
    if not is_crowd.any():
        return image
    is_painted = torch.zeros(image.shape[1:], dtype=torch.bool, device=image.device)
    for paints in (True, False):
        for left, top, right, bottom in boxes[is_crowd == paints].round().astype(int):
            is_painted[top:bottom, left:right] = paints
    return torch.where(is_painted, _mean_colour(image)[:, None, None], image)


def _mean_colour(image: Tensor) -> Tensor:
    return (image.mean((1, 2)) * 255).round() / 255


def augmented(
    image: Tensor, objects: Instances, flip: str, crop: float
) -> tuple[Tensor, Instances]:
    """Flip an image at random, and crop it at its own size from a padded copy.

    No pixel is resampled, and the model resizes it by the same factor as the whole image. So a
    perturbation of it is one that `evaluate` would allow.
    """
    height, width = image.shape[1:]
    padding = [round(crop * width), round(crop * height)]
    steps = [
        v2.RandomHorizontalFlip(0.0 if flip == "none" else 0.5),
        v2.RandomVerticalFlip(0.5 if flip == "both" else 0.0),
        v2.RandomCrop((height, width), padding, fill=_mean_colour(image).tolist()),
    ]
    boxes = tv_tensors.BoundingBoxes(objects.boxes, format="XYXY", canvas_size=(height, width))
    image, boxes = v2.Compose(steps)(image, boxes)
    boxes = boxes.as_subclass(Tensor)
    visible = box_area(boxes) > _LEAST_VISIBLE * box_area(objects.boxes)
    return image, Instances(boxes, objects.labels)[visible]
