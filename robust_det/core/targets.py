"""Validates and copies the caller's targets."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from robust_det.core.instances import Instances, least_confident, to_numpy
from robust_det.core.messages import counted
from robust_det.core.shapes import as_column, read_shapes


def read_targets(
    y: Collection[object] | None,
    count: int,
    labels: range,
    device: torch.device,
    dtype: torch.dtype,
    with_shapes: bool = False,
) -> list[Instances]:
    """Copy ART's or torchvision's target dicts for `count` images; `labels` are those the model has."""
    if y is None or isinstance(y, Mapping):
        raise ValueError("y must be a list with one {'boxes', 'labels'} dict for each image")
    if len(y) != count:
        counts = f"{counted(count, 'images')} but {counted(len(y), 'targets')}"
        raise ValueError(f"{counts}; give one target for each image")
    targets = []
    for index, entry in enumerate(y):
        try:
            targets.append(_read_target(entry, labels, with_shapes).to(device, dtype))
        except (TypeError, ValueError) as error:
            raise ValueError(f"image {index}: {error}") from None
    return targets


def corner_boxes(boxes: object) -> np.ndarray:
    """Return a float64 copy of the boxes as (N, 4) xyxy, whatever format a `BoundingBoxes` declares."""
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = _corners_of(boxes)
    array = to_numpy(boxes).astype(np.float64)
    if array.size == 0:
        return np.zeros((0, 4))
    if array.ndim != 2 or array.shape[1] != 4:
        raise ValueError(f"boxes have shape {array.shape}; expected (N, 4) as x1, y1, x2, y2")
    return array


def _corners_of(boxes: tv_tensors.BoundingBoxes) -> Tensor:
    plain = boxes.detach().as_subclass(Tensor).cpu().double()
    formats = tv_tensors.BoundingBoxFormat
    if plain.shape[-1] == 4:
        return convert_bounding_box_format(plain, boxes.format, formats.XYXY)
    # A rotated box counts as the upright box around it.
    points = convert_bounding_box_format(plain, boxes.format, formats.XYXYXYXY).reshape(-1, 4, 2)
    return torch.cat([points.amin(1), points.amax(1)], dim=1)


def _read_target(entry: object, known: range, with_shapes: bool) -> Instances:
    shapes = None
    if isinstance(entry, Instances):
        shapes = as_column(entry.every_shape()) if entry.every_shape() else None
        entry = replace(entry, shapes=None, crowd_shapes=None).as_dict()
    if not isinstance(entry, Mapping) or "boxes" not in entry or "labels" not in entry:
        raise ValueError("a target must be a dict with 'boxes' and 'labels'")
    boxes = corner_boxes(entry["boxes"])

    def column(name: str, default: float) -> np.ndarray:
        if entry.get(name) is None:
            return np.full(len(boxes), default)
        values = to_numpy(entry[name]).astype(np.float64).reshape(-1)
        if len(values) != len(boxes):
            raise ValueError(f"{len(boxes)} boxes but {len(values)} {name}; give one for each box")
        return values

    labels = column("labels", np.nan)
    crowd = column("iscrowd", 0) != 0
    scores = column("scores", 1)
    used = scores >= least_confident(scores)
    sizes = boxes[:, 2:] - boxes[:, :2]
    if entry.get("scores") is not None:
        used &= (sizes != 0).all(1)  # a model may clip its own box to nothing
    if known.start > 0:  # ART's users pad with empty boxes of the background's label
        used &= (labels != 0) | (sizes > 0).all(1)
    faults = {
        "is NaN or infinite": ~(np.abs(boxes) <= np.finfo(np.float32).max).all(1),
        "is inverted or has no area; boxes are x1, y1, x2, y2": used & (sizes <= 0).any(1),
    }
    for cause, wrong in faults.items():
        if wrong.any():
            raise ValueError(f"box {wrong.argmax()} {boxes[wrong.argmax()].tolist()} {cause}")
    unknown = used & ~np.isin(labels, range(known.stop))
    if unknown.any():
        raise ValueError(
            f"label {labels[unknown.argmax()]:g} is out of range; "
            f"this model's labels are the integers {known.start} to {known.stop - 1}"
        )
    if with_shapes and shapes is None:
        shapes = read_shapes(shape_columns(entry), len(boxes))
    shapes = shapes[used] if with_shapes and shapes is not None else None
    return Instances.from_arrays(boxes[used], labels[used], crowd=crowd[used], shapes=shapes)


def shape_columns(target: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Return those of a target's columns that `read_shapes` reads."""
    names = "masks", "keypoints", "area", "sigmas"
    return {name: to_numpy(target[name]) for name in names if target.get(name) is not None}
