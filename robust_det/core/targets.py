"""Validates and copies the caller's targets. Everything past this module sees `Target` alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from robust_det.core.specs import CONFIDENT


class Detections(NamedTuple):
    boxes: Tensor  # (D, 4) xyxy
    labels: Tensor
    scores: Tensor

    def numpy(self) -> dict[str, np.ndarray]:
        return {name: value.detach().cpu().numpy() for name, value in self._asdict().items()}


@dataclass(frozen=True)
class Target:
    """One image's objects, and the regions (crowds) where a detection is neither right nor wrong."""

    boxes: Tensor  # (G, 4) xyxy
    labels: Tensor
    crowd_boxes: Tensor
    crowd_labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def with_boxes(self, move: Any) -> "Target":
        return replace(self, boxes=move(self.boxes), crowd_boxes=move(self.crowd_boxes))

    def numpy(self) -> dict[str, np.ndarray]:
        labels = torch.cat([self.labels, self.crowd_labels]).cpu().numpy()
        boxes = torch.cat([self.boxes, self.crowd_boxes]).detach().cpu().numpy()
        return {"boxes": boxes, "labels": labels, "iscrowd": np.arange(len(labels)) >= len(self)}


def read_targets(
    y: Any, count: int, labels: range, device: torch.device, dtype: torch.dtype
) -> list[Target]:
    """Copy ART's or torchvision's target dicts for `count` images; `labels` are those the model has."""
    if y is None or isinstance(y, Mapping):
        raise ValueError("y must be a list with one {'boxes', 'labels'} dict for each image")
    if len(y) != count:
        raise ValueError(f"{count} images but {len(y)} targets; give one target for each image")
    targets = []
    for index, entry in enumerate(y):
        try:
            targets.append(_read_target(entry, labels, device, dtype))
        except (TypeError, ValueError) as error:
            raise ValueError(f"image {index}: {error}") from None
    return targets


def corner_boxes(boxes: Any) -> np.ndarray:
    """A float64 copy of the boxes as (N, 4) xyxy, whatever format a `BoundingBoxes` declares."""
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = _corners_of(boxes)
    array = to_numpy(boxes).astype(np.float64)
    if array.size == 0:
        return np.zeros((0, 4))
    if array.ndim != 2 or array.shape[1] != 4:
        raise ValueError(f"boxes have shape {array.shape}; expected (N, 4) as x1, y1, x2, y2")
    return array


def _corners_of(boxes: tv_tensors.BoundingBoxes) -> Tensor:
    plain = boxes.detach().as_subclass(Tensor).double()
    formats = tv_tensors.BoundingBoxFormat
    if plain.shape[-1] == 4:
        return convert_bounding_box_format(plain, boxes.format, formats.XYXY)
    # A rotated box counts as the upright box around it.
    points = convert_bounding_box_format(plain, boxes.format, formats.XYXYXYXY).reshape(-1, 4, 2)
    return torch.cat([points.amin(1), points.amax(1)], dim=1)


def to_numpy(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return (value.double() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def _read_target(entry: Any, known: range, device: torch.device, dtype: torch.dtype) -> Target:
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

    labels, crowd = column("labels", np.nan), column("iscrowd", 0) != 0
    used = column("scores", 1) >= CONFIDENT
    sizes = boxes[:, 2:] - boxes[:, :2]
    if entry.get("scores") is not None:
        used &= (sizes != 0).all(1)  # a model may clip its own box to nothing
    faults = {
        "is NaN or infinite": ~(np.abs(boxes) <= np.finfo(np.float32).max).all(1),
        "is inverted or has no area; boxes are x1, y1, x2, y2": used & (sizes <= 0).any(1),
    }
    for cause, wrong in faults.items():
        if wrong.any():
            raise ValueError(f"box {wrong.argmax()} {boxes[wrong.argmax()].tolist()} {cause}")
    unknown = used & ~np.isin(labels, known)
    if unknown.any():
        raise ValueError(
            f"label {labels[unknown.argmax()]:g} is out of range; "
            f"this model's labels are the integers {known.start} to {known.stop - 1}"
        )
    parts = []
    for chosen in (used & ~crowd, used & crowd):
        parts.append(torch.tensor(boxes[chosen], device=device, dtype=dtype))
        parts.append(torch.tensor(labels[chosen], device=device, dtype=torch.int64))
    return Target(*parts)
