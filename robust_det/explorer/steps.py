"""Watches an attack's calls to the detector, to count and record its steps and to stop it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robust_det.attacks.base import Attack
from robust_det.core.instances import Instances
from robust_det.core.specs import LEVELS
from robust_det.core.traits import Traits
from robust_det.data.dataset import as_tensor
from robust_det.detectors.detector import Detector
from robust_det.detectors.steps import Step, StepWatcher
from robust_det.runs.schema import Job

# For one attack. Past either, half of its frames are dropped.
_MOST_FRAMES = 40
_MOST_PIXELS = 30_000_000

Progress = Callable[[str, int | None, int], None]
"""Gets the name of the attack that is running, its number of steps if known, and the steps so far."""


class Stopped(BaseException):
    """The user has stopped the attack. It is no `Exception`, which a run would store as a failure."""


@dataclass
class Frame:
    """An image that the attack showed to the model."""

    step: int
    image: Image.Image
    moved: Instances[np.ndarray] | None = None  # the objects, if the attack moves them
    heat: np.ndarray | None = None  # the gradient's size at each pixel, as a share of the largest
    detections: Instances[np.ndarray] | None = None  # filled in when the frame is first shown


@dataclass
class Recorder(StepWatcher):
    """Records an attack's steps. A step is a gradient or, for an attack that takes none, a query."""

    traits: Traits
    stop: threading.Event
    report: Callable[[int], None]  # gets the number of steps so far
    steps: int = 0
    frames: list[Frame] = field(default_factory=list)
    _every: int = 1

    def on_detect(self, images: list[Tensor]) -> None:
        if self.stop.is_set():
            raise Stopped
        if not self.traits.gradients:
            self._note(images[0])

    def on_step(self, images: list[Tensor], targets: list[Instances], steps: list[Step]) -> None:
        self._note(images[0], targets[0], steps[0].gradient)

    def on_backward(self, image: Tensor, gradient: Tensor) -> None:
        self._note(image, None, gradient)

    def _note(
        self, image: Tensor, target: Instances | None = None, gradient: Tensor | None = None
    ) -> None:
        if self.steps % self._every == 0:
            moved = target.numpy() if target is not None and self.traits.moves_boxes else None
            heat = None if gradient is None else _heat(gradient)
            self.frames.append(Frame(self.steps + 1, as_picture(image), moved, heat))
        if len(self.frames) > max(min(_MOST_FRAMES, _MOST_PIXELS // image[0].numel()), 2):
            self.frames = self.frames[::2]
            self._every = self._every * 2
        self.steps += 1
        self.report(self.steps)
        if self.stop.is_set():
            raise Stopped


@dataclass
class Recorders:
    """A recorder for each job of a run, which lasts through all of the job's rounds."""

    stop: threading.Event
    progress: Progress
    _by_key: dict[str, Recorder] = field(default_factory=dict)

    def for_job(self, job: Job, attack: Attack) -> Recorder:
        name = job.spec if job.member else ""
        if job.unaware:
            name = "without the defense"
        report = partial(self.progress, name, _steps_of(attack))
        return self._by_key.setdefault(job.key, Recorder(attack.traits, self.stop, report))

    def frames(self, key: str) -> list[Frame]:
        return self._by_key[key].frames


def _steps_of(attack: Attack) -> int | None:
    """Return the attack's number of steps, if its options determine it."""
    ignores_steps = "steps" in attack.inherits and not attack.uses("steps")
    if getattr(attack, "restarts", 1) > 1 or ignores_steps:
        return getattr(attack, "queries", None)
    return getattr(attack, "steps", None)


def as_picture(image: Tensor) -> Image.Image:
    levels = (image.detach().clamp(0, 1) * LEVELS).round().to(torch.uint8)
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())


def detect(picture: Image.Image, detector: Detector) -> Instances[np.ndarray]:
    """Return the deployed model's detections, which match `predict`'s on the saved file."""
    if not detector.setup.defenses:  # which may move the boxes, but not their masks or keypoints
        detector = detector.with_setup(iou_types=detector.adapter.iou_types or ())
    image = as_tensor(np.asarray(picture)).to(detector.device, detector.dtype)
    (detections,) = detector.detect([image], "score")
    return detections.to(torch.device("cpu"), torch.float64).numpy()


def _heat(gradient: Tensor) -> np.ndarray:
    size = gradient.nan_to_num(0, 0, 0).abs().sum(0)
    return (size / size.max().clamp(min=1e-30)).half().cpu().numpy()
