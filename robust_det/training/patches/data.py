"""The images that a patch is trained on, with their objects, and the pictures that it starts from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image

from robust_det.attacks.patches.attacks import opaque
from robust_det.attacks.patches.pasting import Scene, paste, patched_labels
from robust_det.core.instances import Instances
from robust_det.core.randomness import derive_seed
from robust_det.core.traits import Placement
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch
from robust_det.detectors.detector import Detector
from robust_det.ops.resizing import resize

_CROPPED_SHARE = 0.5  # of the images
_MOST_ZOOM = 3.0
_CROP_MARGIN = 1.1  # the least size of a crop, in sizes of the object that it is around
_LEAST_VISIBLE = 0.4  # of an object's area, for it to get a patch in a crop


class Example(NamedTuple):
    """An image on the first model's device, before a patch is pasted on it."""

    image: Tensor
    boxes: list[list[float]]  # that get a patch
    targets: list[Instances]  # one for each model, under its labels and on its device
    seed: int  # of the patch's distortions


class PatchData:
    """A data set as several models see it. The patch is pasted on the first model's objects."""

    def __init__(
        self,
        dataset: Dataset,
        detectors: Sequence[Detector],
        classes: Sequence[ClassMatch],
        placement: Placement,
    ) -> None:
        self.dataset = dataset
        self.detectors = detectors
        self.classes = classes
        self.placement = placement
        self._labels = [patched_labels(placement, detector) for detector in detectors]
        self.usable_images = [
            index for index in range(len(dataset)) if placement.at or len(self._objects(0, index))
        ]
        if not dataset.labelled or not self.usable_images:
            raise ValueError(
                f"{dataset.source} has no labelled object to paste a patch on; give other --data"
            )

    def example(self, index: int, draw: int, augments: bool) -> Example:
        """Read one image. `draw` seeds its augmentation, and the distortions of its patches."""
        first = self.detectors[0]
        seed = derive_seed(first.seed, "patch", draw)
        image = self.dataset.image(index).to(first.device, first.dtype)
        objects = [self._objects(model, index) for model in range(len(self.detectors))]
        if augments and not self.placement.at:  # a fixed spot belongs to a fixed view
            image, objects = augmented(image, objects, np.random.default_rng(seed))
        targets = [
            target.to(detector.device, detector.dtype)
            for target, detector in zip(objects, self.detectors, strict=True)
        ]
        return Example(image, objects[0].boxes.tolist(), targets, seed)

    def pasted(self, patches: Sequence[Tensor], examples: Sequence[Example]) -> list[Tensor]:
        """Paste one RGB patch on each example."""
        scenes = []
        for patch, example in zip(patches, examples, strict=True):
            generator = torch.Generator(patch.device).manual_seed(example.seed)
            scenes.append(Scene(opaque(patch), example.image, example.boxes, generator))
        return [pasted.image for pasted in paste(scenes, self.placement)]

    def collage(self, indices: Sequence[int], size: int) -> Tensor:
        """Return a square picture of each image's largest object, side by side."""
        tiles = []
        for index in indices:
            image = self.dataset.image(index)
            boxes = self._objects(0, index).boxes
            if len(boxes):
                left, top, right, bottom = boxes[box_area(boxes).argmax()].int().tolist()
                image = image[:, top : bottom + 1, left : right + 1]
            tiles.append(resize(image, size, size, antialias=True))
        return resize(torch.cat(tiles, 2), size, size, antialias=True)

    def _objects(self, model: int, index: int) -> Instances:
        """Return the objects of an image that get a patch, under one model's labels, on the CPU."""
        objects = self.dataset.objects(index, self.classes[model])
        if labels := self._labels[model]:
            objects = objects[np.isin(objects.labels, labels)]  # type: ignore[arg-type]
        return objects.to(torch.device("cpu"), self.detectors[model].dtype)


def augmented(
    image: Tensor, objects: list[Instances], random: np.random.Generator
) -> tuple[Tensor, list[Instances]]:
    """Zoom in on an object at random, and flip at random. The image keeps its size.

    Zooming makes small objects large enough to be detected, and so gives them a useful gradient.
    """
    height, width = image.shape[1:]
    if random.random() < _CROPPED_SHARE:
        window = _window_around_object(objects[0].boxes.numpy(), width, height, random)
        left, top, right, bottom = window
        image = resize(image[:, top:bottom, left:right], height, width)
        objects = [_cropped(target, window, width, height) for target in objects]
    if random.random() < 0.5:
        image = image.flip(2)
        objects = [target.with_boxes(lambda boxes: _flipped(boxes, width)) for target in objects]
    return image, objects


def _window_around_object(
    boxes: np.ndarray, width: int, height: int, random: np.random.Generator
) -> list[int]:
    """Draw a window of the image's shape that holds one of the boxes. Larger boxes are likelier."""
    image_size = np.array([width, height])
    diagonals = np.hypot(*(boxes[:, 2:] - boxes[:, :2]).T.astype(float))
    start, end = random.choice(boxes, p=diagonals / diagonals.sum()).reshape(2, 2)
    least_share = np.clip(_CROP_MARGIN * max((end - start) / image_size), 1 / _MOST_ZOOM, 1)
    share = math.exp(random.uniform(math.log(least_share), 0))
    size = np.ceil(share * image_size)
    earliest_corner = end - size
    corner = earliest_corner + random.random(2) * (start - earliest_corner)
    corner = corner.round().clip(0, image_size - size)
    return [int(edge) for edge in (*corner, *(corner + size))]


def _cropped(objects: Instances, window: list[int], width: int, height: int) -> Instances:
    """Return the objects that show in a window, once it is enlarged to this size."""
    left, top, right, bottom = window
    corner = objects.boxes.new_tensor([left, top] * 2)
    zoom = objects.boxes.new_tensor([width / (right - left), height / (bottom - top)] * 2)
    enlarged = objects.with_boxes(lambda boxes: (boxes - corner) * zoom)
    clipped = enlarged.with_boxes(lambda boxes: clip_boxes_to_image(boxes, (height, width)))
    return clipped[box_area(clipped.boxes) > _LEAST_VISIBLE * box_area(enlarged.boxes)]


def _flipped(boxes: Tensor, width: int) -> Tensor:
    left, top, right, bottom = boxes.unbind(1)
    return torch.stack([width - right, top, width - left, bottom], 1)
