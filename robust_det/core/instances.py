"""One image's boxes: its ground truth, an attack's targets, or a model's detections."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from robust_det.core.shapes import SHAPE_NAMES, IouType, Shape, read_shapes, write_shapes

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
_ABSENT: Any = None
_PER_OBJECT = ("boxes", "labels", "scores", "areas", "masks", "keypoints")
_SHAPES = ("shapes", "crowd_shapes")  # always NumPy arrays

_FAR = 1e5  # in pixels, beyond any box
CONFIDENT = 0.5
"""The score from which a detection stands in for a label, or counts in a rate or a picture."""


@dataclass(frozen=True)
class Instances(Generic[Array]):
    """One image's boxes, held as tensors for attacks and as NumPy arrays for metrics.

    Args:
        boxes: (N, 4) as x1, y1, x2, y2 in pixels. Crowds are not among them.
        labels: (N,) integers.
        scores: (N,) for detections, else None.
        areas: (N,) where a label file states them; else None, and the boxes' areas are used.
        masks: (N, H, W) as a model returns them, or None.
        crowd_boxes: (K, 4) regions where a detection is neither right nor wrong.
        crowd_labels: (K,) their classes.
        keypoints: (N, points, 3) as a model returns them, or None.
        shapes, crowd_shapes: a `Shape` for each box: the compact form of masks and keypoints, which
            is scored and attacked.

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
    keypoints: Array = _ABSENT
    shapes: Any = None
    crowd_shapes: Any = None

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
        shapes: np.ndarray | None = None,
    ) -> "Instances[np.ndarray]":
        """Build instances from columns of equal length. Rows where `crowd` is true become crowds."""
        columns = {
            "boxes": np.array(boxes, np.float64).reshape(-1, 4),
            "labels": np.array(labels, np.int64),
            "scores": _ABSENT if scores is None else np.array(scores, np.float64),
            "areas": _ABSENT if areas is None else np.array(areas, np.float64),
            "shapes": _ABSENT if shapes is None else shapes,
        }
        every = Instances(**columns)
        if crowd is None:
            return every
        is_crowd = np.array(crowd, bool)
        crowds = every[is_crowd]
        return replace(
            every[~is_crowd],
            crowd_boxes=crowds.boxes,
            crowd_labels=crowds.labels,
            crowd_shapes=crowds.shapes,
        )

    @staticmethod
    def from_dict(
        given: Mapping[str, ArrayLike], with_shapes: bool = False
    ) -> "Instances[np.ndarray]":
        """Build instances from a dict such as `as_dict` returns."""
        arrays = {name: to_numpy(value) for name, value in given.items()}
        columns = arrays["boxes"], arrays["labels"], arrays.get("scores")
        shapes = read_shapes(arrays, len(arrays["labels"])) if with_shapes else None
        return Instances.from_arrays(*columns, crowd=arrays.get("iscrowd"), shapes=shapes)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Array | slice) -> "Instances[Array]":
        """Select these rows. All the crowds are kept."""
        present = self._present()
        chosen = {name: present[name][rows] for name in _PER_OBJECT if name in present}
        if self.shapes is not None:
            chosen["shapes"] = self.shapes[rows if isinstance(rows, slice) else to_numpy(rows)]
        return replace(self, **chosen)

    @property
    def iou_types(self) -> list[IouType]:
        """The IoU types, other than boxes, for which some object has a shape."""
        shapes = () if self.shapes is None else self.shapes
        return [kind for kind in SHAPE_NAMES if any(shape.has(kind) for shape in shapes)]

    def counts_for(self, iou_type: IouType) -> np.ndarray:
        """Return a mask of the objects that count. For keypoints, COCO ignores those that have none."""
        if iou_type != "keypoints" or not len(self):
            return np.ones(len(self), bool)
        if self.shapes is None:
            raise ValueError("iou_type=keypoints needs `keypoints` in each target")
        return np.array([shape.has(iou_type) for shape in self.shapes], bool)

    def every_shape(self) -> list[Shape]:
        """Return the shapes of the objects, and then those of the crowds."""
        columns = (getattr(self, name) for name in _SHAPES)
        return [shape for column in columns if column is not None for shape in column]

    def compact(self) -> "Instances[Array]":
        """Return a copy that holds `shapes` in place of a model's `masks` and `keypoints`."""
        if self.shapes is not None:
            return self
        columns = {name: to_numpy(value) for name, value in self._present().items()}
        shapes = read_shapes(columns, len(self))
        return replace(self, masks=_ABSENT, keypoints=_ABSENT, shapes=shapes)

    def with_boxes(self, move: Callable[[Array], Array]) -> "Instances[Array]":
        """Return a copy with every box moved, crowds included. Stated areas are dropped as stale."""
        moved = {"boxes": move(self.boxes), "crowd_boxes": move(self.crowd_boxes)}
        return replace(self, areas=_ABSENT, **moved)

    def numpy(self) -> "Instances[np.ndarray]":
        return Instances(**{name: to_numpy(value) for name, value in self._present().items()})

    def to(self, device: "torch.device", dtype: "torch.dtype") -> "Instances[Tensor]":
        """Convert the fields to tensors on `device`, with the floating-point ones in `dtype`."""
        import torch

        tensors = dict(self._present())
        for name, value in self._present().items():
            if name in _SHAPES:
                continue
            tensor = torch.as_tensor(value, device=device)
            tensors[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
        return Instances(**tensors)

    def as_dict(self) -> dict[str, np.ndarray]:
        """Return a dict in ART's format: detections have `scores`, and ground truth has `iscrowd`."""
        arrays = self.numpy()
        if arrays.scores is not None:
            columns = ("boxes", "labels", "scores", "masks", "keypoints")
            given = {name: getattr(arrays, name) for name in columns if name in self._present()}
            return given | write_shapes(self.every_shape())
        labels = np.concatenate([arrays.labels, arrays.crowd_labels])
        return {
            "boxes": np.concatenate([arrays.boxes, arrays.crowd_boxes]),
            "labels": labels,
            "iscrowd": np.arange(len(labels)) >= len(self),
            **write_shapes(self.every_shape()),
        }

    def _present(self) -> Mapping[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def to_numpy(value: Any) -> np.ndarray:
    """Convert a tensor on any device, or anything that NumPy reads, to an array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16
            value = value.float()
    return np.asarray(value)


def from_xywh(boxes: ArrayLike) -> np.ndarray:
    """Convert COCO's x, y, width, height to x1, y1, x2, y2."""
    array = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.concatenate([array[:, :2], array[:, :2] + array[:, 2:]], axis=1)


def to_xywh(boxes: ArrayLike) -> np.ndarray:
    array = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.concatenate([array[:, :2], array[:, 2:] - array[:, :2]], axis=1)


def ignoring_unverified(
    objects: Instances[np.ndarray], verified: Collection[int] | None, labels: Collection[Any]
) -> Instances[np.ndarray]:
    """Cover the image with a crowd of each of the `labels` that was not verified in it.

    A detection of such a class can still hit a labelled object, but is never a false positive.
    That is the rule of LVIS and of Open Images.
    """
    if verified is None:
        return objects
    unverified = np.array(sorted(set(labels) - set(verified)), np.int64)
    everywhere = np.tile([-_FAR, -_FAR, _FAR, _FAR], (len(unverified), 1))
    boxes = np.concatenate([objects.crowd_boxes, everywhere])
    return replace(
        objects, crowd_boxes=boxes, crowd_labels=np.concatenate([objects.crowd_labels, unverified])
    )


def least_confident(scores: Any) -> float:
    """Return the lowest score at which an image's detections are used as its ground truth.

    A model may score everything low. With no targets at all, an attack would then raise its scores.
    """
    return min(CONFIDENT, float(scores.max()) / 2) if len(scores) else CONFIDENT


def reach(scores: Any, threshold: float) -> Any:
    """Check which scores are at least the threshold, in float32, where 0.7 and 0.9 round down."""
    return np.float32(scores) >= np.float32(threshold)
