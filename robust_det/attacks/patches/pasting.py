"""Pastes a patch on an image, with jitter and with simulated printing and photographing."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from robust_det import ops
from robust_det.core.instances import Instances
from robust_det.core.specs import LEVELS
from robust_det.core.traits import Placement
from robust_det.detectors.detector import Detector
from robust_det.objectives import label_of
from robust_det.ops.geometry import turn_away
from robust_det.ops.resizing import resize

_CHEST_HEIGHT = 0.1  # of the box, above its centre
# The largest changes at a strength of 1. docs/patches.md lists them.
_DEGREES = 10.0
_SHIFT = 0.1
_ZOOM = 0.1
_LIGHT = 0.1
_VIEWING_ANGLE = 45.0
_DISTANCE = 0.2
_TILT = 10.0
_CONTRAST = 0.2
_BRIGHTNESS = 0.1
_COLOUR_CAST = 0.05
_BLUR = 1.0
_NOISE = 0.05
_INK_BLACK = 0.08
_FADING = 0.25
_JPEG_LOSS = 40
_STEEPEST_VIEW = 80.0
_CAMERA_DISTANCE = 8.0  # in half-widths of the patch


class Pasted(NamedTuple):
    image: Tensor
    sides: list[int]  # of the patch on each object, in pixels; 0 where it has none
    viewing_angle: float | None  # in degrees, where a camera is simulated


def chosen_objects(target: Instances, placement: Placement, detector: Detector) -> Tensor:
    """Return a mask of the objects that belong to the placement's classes."""
    labels = patched_labels(placement, detector)
    if not labels:
        return torch.ones_like(target.labels, dtype=torch.bool)
    return torch.isin(target.labels, target.labels.new_tensor(labels))


def patched_labels(placement: Placement, detector: Detector) -> list[object]:
    return [label_of(name, detector.classes or [], detector.labels) for name in placement.classes]


def paste(
    patch: Tensor,
    image: Tensor,
    boxes: Sequence[Sequence[float]],
    placement: Placement,
    generator: torch.Generator,
) -> Pasted:
    """Paste an RGBA patch on each box, or on the placement's fixed spot. Larger copies go first."""
    height, width = image.shape[1:]
    if placement.at:
        spots = [(placement.at[0] * width, placement.at[1] * height, float(min(height, width)))]
    else:
        spots = [_spot(box, placement) for box in boxes]
    sides = [max(round(placement.scale * extent), 1) for _, _, extent in spots]
    angle = None
    if placement.physical:
        steepest = min(_VIEWING_ANGLE * placement.physical, _STEEPEST_VIEW)
        angle = steepest * _signed_uniform(patch, 1, generator)[0]
    covered = torch.zeros_like(image[:1])
    for (x, y, _), side in sorted(zip(spots, sides, strict=True), key=lambda pair: -pair[0][2]):
        sticker = _sticker(patch, side, placement, angle, generator)
        rows, columns = sticker.shape[1:]
        left = round(x - columns / 2)
        top = round(y - rows / 2)
        if -columns < left < width and -rows < top < height:
            layer = F.pad(sticker, (left, width - left - columns, top, height - top - rows))
            image = image * (1 - layer[3:]) + layer[:3]
            covered = covered.maximum(layer[3:].detach())
    if angle is not None:
        image = image + covered * _camera_error(image, placement.physical, generator)
    sides = sides * len(boxes) if placement.at else sides
    return Pasted(image.clamp(0, 1), sides, None if angle is None else float(angle))


def _spot(box: Sequence[float], placement: Placement) -> tuple[float, float, float]:
    """Return a patch's centre, and the length that its scale is a share of."""
    left, top, right, bottom = box
    x = (left + right) / 2
    y = (top + bottom) / 2
    width = right - left
    height = bottom - top
    if placement.placement == "chest":
        return x, y - _CHEST_HEIGHT * height, math.hypot(width, height)
    return x, y, math.sqrt(width * height)


def _sticker(
    patch: Tensor, side: int, placement: Placement, angle: Tensor | None, generator: torch.Generator
) -> Tensor:
    """Return one distorted copy as RGBA, with its colours already multiplied by the opacity.

    `angle` is the viewing angle of the simulated camera, or None if there is no camera.
    """
    colours = patch[:3]
    opacity = patch[3:]
    physical = placement.physical
    jitter = placement.jitter * _signed_uniform(patch, 6, generator)
    brightness, contrast, turn, *offset, growth = jitter
    rotation = _DEGREES * turn
    shift = _SHIFT * side * torch.stack(offset)
    zoom = 1 + _ZOOM * growth
    if physical:
        colours = _printed_and_lit(colours, physical, generator)
    colours = ops.adjust_brightness(colours, 1 + _LIGHT * brightness)
    colours = ops.adjust_contrast(colours, 1 + _LIGHT * contrast)
    rows, columns = (
        max(round(length * side / max(patch.shape[1:])), 1) for length in patch.shape[1:]
    )
    sticker = resize(torch.cat([colours * opacity, opacity]), rows, columns, antialias=True)
    if not (placement.jitter or physical):
        return sticker
    # Without a margin, the rotation, shift and zoom would crop the patch.
    margin = math.ceil(placement.jitter + physical) * (side // 3 + 1)
    sticker = F.pad(sticker, [margin] * 4)
    if angle is not None:
        tilt, distance, blur = physical * _signed_uniform(patch, 3, generator)
        rotation = rotation + _TILT * tilt
        zoom = zoom * (1 + _DISTANCE * distance)
        sticker = turn_away(sticker, angle, _CAMERA_DISTANCE * side / (side + 2 * margin))
        kernel_side = 2 * min(margin, 4) + 1
        sticker = ops.gaussian_blur(sticker, [kernel_side] * 2, _BLUR * blur.abs() + 0.1)
    return ops.affine(sticker, rotation, shift, zoom, 0.0)


def _printed_and_lit(colours: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """Fade the colours to what a printer can give, and then light them at random."""
    draw = strength * _signed_uniform(colours, 6, generator)
    colours = ops.adjust_saturation(colours, 1 - _FADING * (strength + draw[0]) / 2)
    colours = _INK_BLACK * strength + (1 - 2 * _INK_BLACK * strength) * colours
    colours = ops.adjust_contrast(colours, 1 + _CONTRAST * draw[1]) + _BRIGHTNESS * draw[2]
    return (colours * (1 + _COLOUR_CAST * draw[3:, None, None])).clamp(0, 1)


@torch.no_grad()
def _camera_error(image: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """Return what sensor noise and JPEG add to the image. A gradient passes straight through both."""
    noise, loss = (strength * _signed_uniform(image, 2, generator).abs()).tolist()
    noisy = image + torch.empty_like(image).normal_(0, 1, generator=generator) * _NOISE * noise
    levels = (noisy.clamp(0, 1) * LEVELS).round().byte().permute(1, 2, 0).cpu().numpy()
    file = io.BytesIO()
    Image.fromarray(levels).save(file, "JPEG", quality=round(95 - _JPEG_LOSS * loss))
    return image.new_tensor(np.array(Image.open(file))).permute(2, 0, 1) / LEVELS - image


def _signed_uniform(like: Tensor, count: int, generator: torch.Generator) -> Tensor:
    return like.new_empty(count).uniform_(-1, 1, generator=generator)
