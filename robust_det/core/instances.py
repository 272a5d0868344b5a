"""One image's boxes: its true objects, an attack's targets, or a model's detections."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
_ABSENT: Any = None
_PER_OBJECT = ("boxes", "labels", "scores", "areas", "masks")

CONFIDENT = 0.5
"""The score from which a detection stands in for a label, or counts in a rate or a picture."""


@dataclass(frozen=True)
class Instances(Generic[Array]):
    """Tensors where there are gradients, and NumPy arrays where there are figures.

    Args:
        boxes: (N, 4) as x1, y1, x2, y2 in pixels. Crowds are not among them.
        labels: (N,) integers.
        scores: (N,) for detections, else None.
        areas: (N,) where a label file states them; else None, and the boxes' own count.
        masks: (N, H, W), or None.
        crowd_boxes: (K, 4) regions where a detection is neither right nor wrong.
        crowd_labels: (K,) their classes.

    Examples:
        >>> found = Instances.from_arrays([[0, 0, 8, 8], [4, 4, 9, 9]], [1, 2], scores=[0.9, 0.2])
        >>> len(found[found.scores > 0.5])
        1
    """

    boxes: Array
    labels: Array
    scores: Array = _ABSENT
    areas: Array = _ABSENT
    masks: Array = _ABSENT
    crowd_boxes: Array = _ABSENT
    crowd_labels: Array = _ABSENT

    def __post_init__(self) -> None:
        if self.crowd_boxes is None:
            object.__setattr__(self, "crowd_boxes", self.boxes[:0])
            object.__setattr__(self, "crowd_labels", self.labels[:0])

    @staticmethod
    def from_arrays(
        boxes: ArrayLike,
        labels: ArrayLike,
        scores: ArrayLike | None = None,
        areas: ArrayLike | None = None,
        crowd: ArrayLike | None = None,
    ) -> "Instances[np.ndarray]":
        """From columns of equal length. The rows where `crowd` is true become crowds."""
        columns = {
            "boxes": np.array(boxes, np.float64).reshape(-1, 4),
            "labels": np.array(labels, np.int64),
            "scores": _ABSENT if scores is None else np.array(scores, np.float64),
            "areas": _ABSENT if areas is None else np.array(areas, np.float64),
        }
        every = Instances(**columns)
        if crowd is None:
            return every
        is_crowd = np.array(crowd, bool)
        crowds = every[is_crowd]
        return replace(every[~is_crowd], crowd_boxes=crowds.boxes, crowd_labels=crowds.labels)

    @staticmethod
    def from_dict(given: Mapping[str, ArrayLike]) -> "Instances[np.ndarray]":
        """The reverse of `as_dict`."""
        arrays = {name: to_numpy(value) for name, value in given.items()}
        columns = arrays["boxes"], arrays["labels"], arrays.get("scores")
        return Instances.from_arrays(*columns, crowd=arrays.get("iscrowd"))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Array | slice) -> "Instances[Array]":
        """These objects, and all the crowds."""
        present = self._present()
        chosen = {name: present[name][rows] for name in _PER_OBJECT if name in present}
        return replace(self, **chosen)

    def with_boxes(self, move: Callable[[Array], Array]) -> "Instances[Array]":
        """With every box moved, the crowds' too. Stated areas no longer hold."""
        moved = {"boxes": move(self.boxes), "crowd_boxes": move(self.crowd_boxes)}
        return replace(self, areas=_ABSENT, **moved)

    def numpy(self) -> "Instances[np.ndarray]":
        return Instances(**{name: to_numpy(value) for name, value in self._present().items()})

    def to(self, device: "torch.device", dtype: "torch.dtype") -> "Instances[Tensor]":
        """As tensors, with the floating-point ones in `dtype`."""
        import torch

        tensors = {}
        for name, value in self._present().items():
            tensor = torch.as_tensor(value, device=device)
            tensors[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
        return Instances(**tensors)

    def as_dict(self) -> dict[str, np.ndarray]:
        """As ART has them: detections with `scores`, and objects with `iscrowd`."""
        arrays = self.numpy()
        if arrays.scores is not None:
            return {"boxes": arrays.boxes, "labels": arrays.labels, "scores": arrays.scores}
        labels = np.concatenate([arrays.labels, arrays.crowd_labels])
        return {
            "boxes": np.concatenate([arrays.boxes, arrays.crowd_boxes]),
            "labels": labels,
            "iscrowd": np.arange(len(labels)) >= len(self),
        }

    def _present(self) -> Mapping[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def to_numpy(value: Any) -> np.ndarray:
    """From a tensor on any device, or anything that NumPy reads."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16
            value = value.float()
    return np.asarray(value)


def from_xywh(boxes: ArrayLike) -> np.ndarray:
    """Corners, from the x, y, width, height that COCO's files hold."""
    array = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.concatenate([array[:, :2], array[:, :2] + array[:, 2:]], axis=1)


def to_xywh(boxes: ArrayLike) -> np.ndarray:
    array = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.concatenate([array[:, :2], array[:, 2:] - array[:, :2]], axis=1)
