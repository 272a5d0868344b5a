"""An attack as MAITE's `object_detection.Augmentation`, a protocol that needs no import."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from robust_det.attacks.base import Attack
from robust_det.core.instances import to_numpy
from robust_det.core.targets import corner_boxes

Image = np.ndarray | Tensor


class MaiteTarget(Protocol):
    @property
    def boxes(self) -> ArrayLike: ...
    @property
    def labels(self) -> ArrayLike: ...


MaiteBatch = tuple[Sequence[Image], Sequence[MaiteTarget], Sequence[object]]


@dataclass(frozen=True)
class _Target:
    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


class MaiteAugmentation:
    """Attacks each batch of a MAITE task. The batch's labels must be the estimator's.

    Images are (3, H, W) in the estimator's `clip_values`, and come back in their own type.
    After an attack that moves objects, the targets have their new boxes.

    Args:
        attack: one of `robust_det.attacks`, built on an estimator.
        name: its `metadata["id"]`; by default the attack's class.

    Examples:
        >>> augmentation = MaiteAugmentation(APGD(detector, eps=4 / 255))
        >>> images, targets, metadata = augmentation((images, targets, metadata))
    """

    def __init__(self, attack: Attack, name: str | None = None) -> None:
        if not isinstance(attack, Attack) or attack.estimator is None:
            raise ValueError("give an attack that is built on a detector, such as APGD(detector)")
        self.attack = attack
        self.metadata = {"id": name or f"robust_det.{type(attack).__name__}"}

    def __call__(self, batch: MaiteBatch) -> MaiteBatch:
        images, targets, metadata = batch
        attacked = self.attack.generate(list(images), list(map(self._objects, targets)))
        if self.attack.traits.moves_boxes:
            targets = list(map(_moved, self.attack.targets))  # type: ignore[attr-defined]
        return list(map(self._like, attacked, images)), targets, metadata

    def _objects(self, target: MaiteTarget) -> dict[str, np.ndarray]:
        """Convert a MAITE target, dropping its scores, which data sets fill arbitrarily."""
        boxes = corner_boxes(target.boxes)
        labels = to_numpy(target.labels).reshape(-1)
        if self.attack.traits.features:  # it reads no labels, so the source needs none of them
            labels = np.full(len(boxes), self.attack.estimator.labels.start)
        has_area = (boxes[:, 2:] != boxes[:, :2]).all(1)
        return {"boxes": boxes[has_area], "labels": labels[has_area]}

    def _like(self, attacked: Image, image: Image) -> Image:
        """Restore an image's integer dtype, from which a model may infer the pixel range."""
        if to_numpy(image).dtype.kind not in "iu":
            return attacked
        if isinstance(attacked, np.ndarray):
            return attacked.round().astype(to_numpy(image).dtype)
        return attacked.round().to(torch.as_tensor(image).dtype)


def _moved(target: dict[str, np.ndarray]) -> _Target:
    """Convert a moved target. MAITE has no crowd regions, so a cut-off object stays an object."""
    return _Target(target["boxes"], target["labels"], np.ones(len(target["labels"]), np.float32))
