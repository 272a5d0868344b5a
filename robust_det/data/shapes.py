"""Reads masks and keypoints from labels. One that is malformed counts as absent, as boxes need none."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from robust_det.core.shapes import COCO_SIGMAS, IouType, Shape, checked_sigmas
from robust_det.core.shapes.rle import Polygons, Rle
from robust_det.data.entries import Size
from robust_det.data.text import fold

_Coordinate = Annotated[float, Meta(gt=-1e5, lt=1e5)]
_Positive = Annotated[float, Meta(gt=0, lt=1e10)]
_Side = Annotated[int, Meta(gt=0, lt=2**16)]
_COCO_JOINTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_COCO_SKELETON = ["nose", *(side + joint for joint in _COCO_JOINTS for side in ("left", "right"))]


class _StatedRle(Struct):
    size: tuple[_Side, _Side]
    counts: Annotated[str, Meta(pattern=r"^[0-o]+\Z")] | list[int]


def read_coco_shape(annotation: Mapping[str, object], sigmas: tuple[float, ...] | None) -> Shape:
    """Read an annotation's polygons or RLE, and its keypoints."""
    shape = Shape()
    with suppress(ValueError, msgspec.ValidationError):
        if segmentation := annotation.get("segmentation"):
            shape = Shape(_segmentation(segmentation))
    with suppress(msgspec.ValidationError):
        keypoints = msgspec.convert(annotation.get("keypoints") or [], list[_Coordinate])
        if keypoints and len(keypoints) % 3 == 0:
            sigmas = sigmas if sigmas and 3 * len(sigmas) == len(keypoints) else None
            shape = replace(shape, keypoints=keypoints, sigmas=sigmas)
            shape = replace(shape, area=msgspec.convert(annotation.get("area"), _Positive))
    return shape


def _segmentation(stated: object) -> Rle | Polygons | None:
    if isinstance(stated, list):
        parts = stated if isinstance(stated[0], list) else [stated]
        polygons = msgspec.convert(parts, list[list[_Coordinate]])
        return [part for part in polygons if len(part) >= 6 and len(part) % 2 == 0] or None
    rle = msgspec.convert(stated, _StatedRle)
    if isinstance(rle.counts, str):
        return Rle(rle.size, rle.counts)
    return Rle.of_runs(rle.counts, *rle.size)


def stated_sigmas(sigmas: object, names: object, class_name: str) -> tuple[float, ...] | None:
    """Return a class's sigmas if the labels state them, or COCO's if it has COCO's skeleton."""
    if sigmas:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(sigmas, tuple[_Positive, ...], strict=False)
        return None
    if isinstance(names, list) and names:
        plain_names = ["".join(filter(str.isalpha, fold(str(name)))) for name in names]
        return COCO_SIGMAS if plain_names == _COCO_SKELETON else None
    return COCO_SIGMAS if fold(class_name) == "person" else None


def with_sigmas(shape: Shape, sigmas: Sequence[float]) -> Shape:
    if not shape.keypoints:
        return shape
    return replace(shape, sigmas=checked_sigmas(sigmas, len(shape.points)))


def in_pixels(shape: Shape, size: Size | None, is_relative: bool) -> Shape:
    """Scale a shape that is in fractions of the image, and drop a mask of another image's size."""
    if size is None:
        return shape
    segmentation = shape.segmentation
    if isinstance(segmentation, Rle) and segmentation.size != size[::-1]:
        shape = replace(shape, segmentation=None)
    if is_relative and isinstance(segmentation, list):
        polygons = [_scaled(np.reshape(part, (-1, 2)), size) for part in segmentation]
        shape = replace(shape, segmentation=polygons)
    if is_relative and shape.keypoints:
        shape = replace(shape, keypoints=_scaled(shape.points, (*size, 1)))
    return shape


def _scaled(points: np.ndarray, factors: Sequence[int]) -> list[float]:
    are_fractions = points[:, :2].max() <= 2  # a file may have only its boxes in fractions
    return (points * factors if are_fractions else points).round(3).ravel().tolist()


def for_scoring(shape: Shape, box: np.ndarray, size: Size, iou_types: Collection[IouType]) -> Shape:
    """Keep what these IoU types score, with the mask as RLE. A crowd without a mask fills its box."""
    if "keypoints" not in iou_types:
        shape = Shape(shape.segmentation)
    if "segm" not in iou_types:
        return replace(shape, segmentation=None)
    if isinstance(shape.segmentation, Rle):
        return shape
    left, top, right, bottom = box.clip(0, (*size, *size)).tolist()
    polygons = shape.segmentation or [[left, top, right, top, right, bottom, left, bottom]]
    return replace(shape, segmentation=Rle.of_polygons(polygons, size[1], size[0]))
