"""Watches any attack through the detector that it asks: to count its steps, keep them, and stop."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import ImageBatch, InstanceBatch
from robust_det.core.specs import LEVELS
from robust_det.core.traits import Traits
from robust_det.data.dataset import as_tensor
from robust_det.detectors.detector import Detector
from robust_det.detectors.steps import StepBatch

_MOST_FRAMES, _MOST_PIXELS = 40, 30_000_000  # of one attack; past either, every second is kept


class Stopped(Exception):
    """The user has stopped the attack."""


@dataclass
class Frame:
    """An image that the attack showed to the model."""

    step: int
    image: Image.Image
    moved: Instances[np.ndarray] | None = None  # the objects, if the attack moves them
    heat: np.ndarray | None = None  # the gradient's size at each pixel, as a share of the largest
    found: Instances[np.ndarray] | None = None  # once it has been looked at


@dataclass
class Recorder:
    """A step is a gradient or, for an attack that takes none, a query."""

    traits: Traits
    stop: threading.Event
    on_step: Callable[[int], None]
    steps: int = 0
    frames: list[Frame] = field(default_factory=list)
    _every: int = 1

    def watch(self, detector: Detector) -> Detector:
        given = {each.name: getattr(detector, each.name) for each in fields(detector)}
        # Attacks vary a detector with `dataclasses.replace`, which keeps its class.
        return type("Watched", (_Watched,), {"recorder": self})(**given)

    def check(self) -> None:
        if self.stop.is_set():
            raise Stopped

    def note(
        self, image: Tensor, target: Instances | None = None, gradient: Tensor | None = None
    ) -> None:
        if self.steps % self._every == 0:
            moved = target.numpy() if target is not None and self.traits.moves_boxes else None
            heat = None if gradient is None else _heat(gradient)
            self.frames.append(Frame(self.steps + 1, as_picture(image), moved, heat))
        if len(self.frames) > max(min(_MOST_FRAMES, _MOST_PIXELS // image[0].numel()), 2):
            self.frames, self._every = self.frames[::2], self._every * 2
        self.steps += 1
        self.on_step(self.steps)


class _Watched(Detector):
    recorder: ClassVar[Recorder]

    def step_batch(
        self, images: ImageBatch, targets: InstanceBatch, detections: bool, gradient: bool
    ) -> StepBatch:
        self.recorder.check()
        step = super().step_batch(images, targets, detections, gradient)
        if gradient:
            self.recorder.note(images.each()[0], targets.each()[0], step.gradient[0])
        return step

    def detect(
        self, images: list[Tensor], draw: object = "attack", fast: bool = False
    ) -> list[Instances]:
        self.recorder.check()
        if not self.recorder.traits.gradients:
            self.recorder.note(images[0])
        return super().detect(images, draw, fast)

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return super().candidates(self._tapped(images))

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        return super().features(self._tapped(images))

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        return super().losses(self._tapped(images), targets)

    def _tapped(self, images: list[Tensor]) -> list[Tensor]:
        """For an attack with a backward pass of its own."""
        self.recorder.check()
        if not (images and images[0].requires_grad and torch.is_grad_enabled()):
            return images
        first = images[0].view_as(images[0])
        first.register_hook(partial(self.recorder.note, first.detach().clone(), None))
        return [first, *images[1:]]


def as_picture(image: Tensor) -> Image.Image:
    levels = (image.detach().clamp(0, 1) * LEVELS).round().to(torch.uint8)
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())


def as_input(picture: Image.Image, detector: Detector) -> Tensor:
    return as_tensor(np.asarray(picture)).to(detector.device, detector.dtype)


def detect(picture: Image.Image, detector: Detector) -> Instances[np.ndarray]:
    """The deployed model's answer, which is also `predict`'s on the saved file."""
    (found,) = detector.detect([as_input(picture, detector)], "score")
    return found.to(torch.device("cpu"), torch.float64).numpy()


def _heat(gradient: Tensor) -> np.ndarray:
    size = gradient.nan_to_num(0, 0, 0).abs().sum(0)
    return (size / size.max().clamp(min=1e-30)).half().cpu().numpy()
