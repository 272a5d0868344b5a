"""Operators that read a map between its pixels, and NMS."""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision import ops

from robust_det.detectors.onnx.operators.indexing import take
from robust_det.detectors.onnx.operators.table import operator
from robust_det.detectors.torchvision.region_gradient import FollowRegions

_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}
_AS_TORCH_REPEATS = "nearest", "asymmetric", "floor"


class Resizing(NamedTuple):
    """The attributes of Resize that apply to each axis alike."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation_value: float = 0

    def along(self, x: Tensor, axis: int, length: int, scale: float, crop: list[float]) -> Tensor:
        """Resize one axis. Each new value is a weighted sum of a few old ones."""
        last = x.shape[axis] - 1
        positions = self._positions(last + 1, length, scale, crop)
        other_axes = [1] * (x.ndim - 1 - axis)
        if self.mode == "nearest":
            result = take(x, self._nearest(positions).clip(0, last).astype(int), axis)
        else:
            indices, weights = self._taps(positions, last, scale)
            neighbours = take(x, indices.clip(0, last), axis)
            result = (neighbours * x.new_tensor(weights).view(*weights.shape, *other_axes)).sum(
                axis
            )
        if self.coordinate_transformation_mode != "tf_crop_and_resize":
            return result
        is_outside = torch.as_tensor((positions < 0) | (positions > last), device=x.device)
        return result.masked_fill(is_outside.view(-1, *other_axes), self.extrapolation_value)

    def _positions(self, old: int, new: int, scale: float, crop: list[float]) -> np.ndarray:
        """Return where each new pixel lies among the old. Ties round in float32, as in ONNX Runtime."""
        steps = np.arange(new, dtype=np.float32)
        centres = (steps + 0.5) / scale - 0.5
        start, end = crop
        shares = steps / (new - 1) if new > 1 else steps + 0.5
        return {
            "half_pixel": centres,
            "half_pixel_symmetric": centres + (old - new / scale) / 2,
            "pytorch_half_pixel": centres if new > 1 else steps,
            "tf_half_pixel_for_nn": centres + 0.5,
            "asymmetric": steps / scale,
            "align_corners": steps * (old - 1) / max(new - 1, 1),
            "tf_crop_and_resize": (start + shares * (end - start)) * (old - 1),
        }[self.coordinate_transformation_mode]

    def _nearest(self, positions: np.ndarray) -> np.ndarray:
        return {
            "round_prefer_floor": np.ceil(positions - 0.5),
            "round_prefer_ceil": np.floor(positions + 0.5),
            "floor": np.floor(positions),
            "ceil": np.ceil(positions),
        }[self.nearest_mode]

    def _taps(
        self, positions: np.ndarray, last: int, scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the old pixels around each position, and their weights, both as (taps, positions)."""
        width = max(1 / scale, 1) if self.antialias else 1
        reach = int(np.ceil(width * (2 if self.mode == "cubic" else 1)))
        indices = np.floor(positions).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
        distances = np.abs(indices - positions) / width
        weights = (1 - distances).clip(min=0)
        if self.mode == "cubic":  # Keys's kernel
            a = self.cubic_coeff_a
            near = np.polyval([a + 2, -a - 3, 0, 1], distances)
            far = a * np.polyval([1, -5, 8, -4], distances.clip(max=2))
            weights = np.where(distances <= 1, near, far)
        if self.exclude_outside:
            weights[(indices < 0) | (indices > last)] = 0
        return indices, weights / weights.sum(0)


@operator("Upsample", tensors=1)
def upsample(x: Tensor, scales: list[float], mode: str = "nearest") -> Tensor:
    for axis, scale in enumerate(scales):
        resizing = Resizing(mode, "asymmetric", "floor" if scale > 1 else "ceil")
        if scale != 1:
            x = resizing.along(x, axis, int(np.float32(scale) * x.shape[axis]), scale, [0, 1])
    return x


@operator("Resize", tensors=1)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    *,
    opset: int,
    **attributes: str | float,
) -> Tensor:
    resizing = Resizing(**attributes)  # type: ignore[arg-type]
    if opset < 11:  # whose second input is the scales
        return upsample(x, roi or [], resizing.mode)
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    sides = np.array([x.shape[axis] for axis in axes], np.float32)
    factors = np.array(sizes, np.float32) / sides if sizes else np.array(scales, np.float32)
    if sizes and keep_aspect_ratio_policy != "stretch":
        factors[:] = factors.min() if keep_aspect_ratio_policy == "not_larger" else factors.max()
        sizes = (factors * sides + 0.5).astype(int).tolist()
    lengths = sizes or (factors * sides).astype(int).tolist()
    if (
        resizing[:3] == _AS_TORCH_REPEATS
        and axes == [0, 1, 2, 3]
        and factors.tolist() == [1, 1, 2, 2]
    ):
        return F.interpolate(
            x, scale_factor=2
        )  # the step of most feature pyramids, many times faster
    for index, axis in enumerate(axes):
        crop = roi[index :: len(axes)] if roi else [0.0, 1.0]
        if factors[index] != 1 or crop != [0, 1]:
            x = resizing.along(x, axis, lengths[index], float(factors[index]), crop)
    return x


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    return F.grid_sample(x, grid, _GRID_MODES.get(mode, mode), padding_mode, bool(align_corners))


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    coordinate_transformation_mode: str = "half_pixel",
    *,
    opset: int,
) -> Tensor:
    """Pool each region, with a gradient in its corners too, since a graph's boxes depend on them."""
    if mode != "avg":
        raise ValueError(f"torchvision has no RoIAlign with the mode {mode}")
    is_aligned = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    rows = torch.cat([images[:, None], regions.detach()], 1)
    size = output_height, output_width
    pooled = ops.roi_align(x, rows, size, spatial_scale, sampling_ratio, is_aligned)
    return FollowRegions.apply(pooled, regions)


@operator("NonMaxSuppression", tensors=2)
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: list[int] | None = None,
    iou_threshold: list[float] | None = None,
    score_threshold: list[float] | None = None,
    center_point_box: int = 0,
) -> Tensor:
    """Return the image, class and index of each box that survives."""
    corners = ops.box_convert(boxes.detach(), "cxcywh" if center_point_box else "xyxy", "xyxy")
    corners = corners.unflatten(-1, (2, 2)).sort(-2).values.flatten(-2)  # any two opposite ones
    least = -np.inf if score_threshold is None else np.ravel(score_threshold).item()
    rows = [scores.new_zeros(0, 3, dtype=torch.int64)]
    for image, label in product(*map(range, scores.shape[:2])):
        class_scores = scores[image, label].detach()
        passed = (class_scores > least).nonzero()[:, 0]
        order = ops.nms(
            corners[image, passed], class_scores[passed], np.ravel(iou_threshold or 0.0).item()
        )
        kept = passed[order[: np.ravel(most or 0).item()]]
        rows.append(torch.cartesian_prod(kept.new_tensor([image]), kept.new_tensor([label]), kept))
    return torch.cat(rows)


@operator("OpenNonMaxSuppression", tensors=2)
def suppress_nothing(
    boxes: Tensor, scores: Tensor, *limits: object, center_point_box: int = 0
) -> Tensor:
    """Return every box of the first image. The surgery puts this in place of a graph's last NMS."""
    return torch.ones_like(scores[:1]).nonzero()
