"""An object's shape: its mask and its keypoints. An IoU type says which of them a figure scores."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal

import numpy as np
from msgspec import Struct

from robust_det.core.shapes.rle import Polygons, Rle

IouType = Literal["bbox", "segm", "keypoints"]
SHAPE_NAMES: dict[IouType, str] = {"segm": "mask", "keypoints": "keypoint"}
"""The IoU types other than boxes, with the word for each in figures and losses."""

COCO_SIGMAS: tuple[float, ...] = (
    *(0.026, 0.025, 0.025, 0.035, 0.035, 0.079, 0.079, 0.072, 0.072),
    *(0.062, 0.062, 0.107, 0.107, 0.087, 0.087, 0.089, 0.089),
)
_AREA_PER_BOX = 0.53  # of a person; Ultralytics and xtcocotools use it where no area is stated


class Shape(Struct, frozen=True, omit_defaults=True):
    """One object's mask and keypoints, under the names that COCO's files give them.

    Args:
        segmentation: polygons only in labels as they are read.
        keypoints: x, y and the visibility or score of each point in turn. 0 means not labelled.
        area: scales OKS, if the labels state it.
        sigmas: OKS's tolerance for each keypoint, if it is known.
    """

    segmentation: Rle | Polygons | None = None
    keypoints: list[float] | None = None
    area: float | None = None
    sigmas: tuple[float, ...] | None = None

    @property
    def rle(self) -> Rle:
        if not isinstance(self.segmentation, Rle):
            raise ValueError("an object has no mask; give one for each box")
        return self.segmentation

    @property
    def points(self) -> np.ndarray:
        """The keypoints as (K, 3)."""
        return np.reshape(self.keypoints or [], (-1, 3))

    def has(self, iou_type: IouType) -> bool:
        """Check whether it has a mask, or a labelled keypoint."""
        if iou_type == "segm":
            return self.segmentation is not None
        return bool((self.points[:, 2] > 0).any())

    def oks_scales(self, box: np.ndarray) -> np.ndarray:
        """Return the squared distance at which each keypoint's similarity falls to 1/e."""
        if self.sigmas is None:
            raise ValueError("keypoints other than COCO's 17 need `sigmas`, one for each")
        area = self.area or _AREA_PER_BOX * np.prod(box[2:] - box[:2])
        return 2 * (2 * np.array(self.sigmas)) ** 2 * (area + np.spacing(1))


def as_column(shapes: Iterable[Shape]) -> np.ndarray:
    """Return the shapes as an (N,) array, whose rows can be selected like those of the boxes."""
    return np.fromiter(shapes, object)


def read_shapes(columns: Mapping[str, np.ndarray], count: int) -> np.ndarray | None:
    """Read torchvision's `masks` and `keypoints` of `count` objects, with any `area` and `sigmas`."""
    fields: list[dict] = [{} for _ in range(count)]
    if (masks := columns.get("masks")) is not None and count:
        masks = masks[:, 0] if masks.ndim == 4 else masks
        if masks.ndim != 3 or len(masks) != count:
            raise ValueError(f"masks have shape {masks.shape}; expected ({count}, H, W)")
        for field, mask in zip(fields, masks, strict=True):
            field["segmentation"] = Rle.of(mask)
    if (points := columns.get("keypoints")) is not None and count:
        if points.ndim != 3 or len(points) != count or points.shape[2] not in (2, 3):
            raise ValueError(f"keypoints have shape {points.shape}; expected ({count}, K, 3)")
        if not np.isfinite(points).all():
            raise ValueError("a keypoint is NaN or infinite; give it the visibility 0")
        points = np.dstack([points, np.ones(points.shape[:2])])[..., :3].round(3)
        sigmas = COCO_SIGMAS if points.shape[1] == len(COCO_SIGMAS) else None
        if "sigmas" in columns:
            sigmas = checked_sigmas(columns["sigmas"].tolist(), points.shape[1])
        areas = columns.get("area", np.zeros(count)).tolist()
        for field, row, area in zip(fields, points, areas, strict=True):
            field.update(keypoints=row.ravel().tolist(), area=area or None, sigmas=sigmas)
    return as_column(Shape(**field) for field in fields) if any(fields) else None


def write_shapes(shapes: Collection[Shape]) -> dict[str, np.ndarray]:
    """Return the columns that `read_shapes` reads. An object without keypoints gets zeros."""
    columns = {}
    if len(shapes) and all(shape.segmentation for shape in shapes):
        columns["masks"] = np.stack([shape.rle.decode() for shape in shapes])
    if first := next((shape for shape in shapes if shape.keypoints), None):
        points = [shape.points if shape.keypoints else 0 * first.points for shape in shapes]
        columns["keypoints"] = np.stack(points).astype(np.float32)
        if first.sigmas:
            columns["sigmas"] = np.array(first.sigmas)
            columns["area"] = np.array([shape.area or 0 for shape in shapes])
    return columns


def checked_sigmas(sigmas: Collection[float], count: int) -> tuple[float, ...]:
    if len(sigmas) != count or not all(0 < sigma < np.inf for sigma in sigmas):
        raise ValueError(f"the labels have {count} keypoints; give a positive sigma for each")
    return tuple(sigmas)
