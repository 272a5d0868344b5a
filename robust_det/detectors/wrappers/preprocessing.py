"""Runs an image through the defenses and the preprocessing, which may move its objects."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.defenses.stage import Sample, Stage
from robust_det.detectors.transform import constant
from robust_det.detectors.wrappers.views import BoxMap, frame

Transform = Callable[[Tensor], Tensor]
Steps = Sequence[Stage | Transform]

# As fractions of the image. They lie near its middle, which a crop keeps, and have no symmetry.
_MARKERS = [0.30, 0.34, 0.52, 0.48, 0.44, 0.40, 0.70, 0.66, 0.36, 0.54, 0.46, 0.70]


def preprocessed(steps: Steps, image: Tensor, target: Instances) -> list[Sample]:
    """Return each sample that the steps make of the image, with the objects in it."""
    samples = [(image, target)]
    for step in steps:
        if isinstance(step, Stage):
            samples = [made for sample in samples for made in step(*sample)]
        else:
            samples = [(step(each), objects) for each, objects in samples]
    return samples


def first_sample(steps: Steps, image: Tensor) -> tuple[Tensor, BoxMap | None]:
    """Preprocess an image once, and also return any function that maps boxes back to the original."""
    boxes = constant(_MARKERS, image).view(3, 4) * frame(image.shape[1:], image)[2:].repeat(2)
    markers = Instances(boxes, torch.ones(3, dtype=torch.int64, device=image.device))
    (sample, moved), *_ = preprocessed(steps, image, markers)
    if moved is markers or len(moved) != len(markers):
        return sample, None
    return sample, BoxMap.fitted(moved.boxes, markers.boxes)
