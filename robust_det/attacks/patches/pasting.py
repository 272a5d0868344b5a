"""Pastes a patch on an image, with jitter and with simulated printing and photographing."""

import io
import math
from collections.abc import Iterator, Sequence
from itertools import chain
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
from robust_det.ops.color import blur_batch
from robust_det.ops.geometry import move_each, turn_away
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
_LEAST_BLUR = 0.1
_MOST_BLUR_RADIUS = 4  # in pixels
_DRAW_COUNTS = [6, 6, 3]  # of each copy: for the jitter, the printing and light, and the camera
_MOST_BATCH_VALUES = 2**22  # so that many copies of a large picture do not fill the memory


class Scene(NamedTuple):
    """An image, and what is pasted on it. The patches of one call must have one size."""

    patch: Tensor  # RGBA
    image: Tensor
    boxes: Sequence[Sequence[float]]
    generator: torch.Generator  # of the distortions


class Pasted(NamedTuple):
    image: Tensor
    sides: list[int]  # of the patch on each object, in pixels; 0 where it has none
    viewing_angle: float | None  # in degrees, where a camera is simulated


class _Spot(NamedTuple):
    x: float
    y: float
    extent: float  # the length that the placement's scale is a share of
    side: int  # of the patch, in pixels


class _Copy(NamedTuple):
    """One copy of the patch on an image."""

    patch: Tensor
    spot: _Spot
    viewing_angle: Tensor | None
    draws: Tensor  # from -1 to 1, in the order of `_DRAW_COUNTS`


class _Distortions(NamedTuple):
    """The random changes of several copies, with one row for each."""

    brightness: Tensor  # a factor, as are contrast and zoom
    contrast: Tensor
    degrees: Tensor
    shift: Tensor  # (x, y) in pixels
    zoom: Tensor
    blur: Tensor  # the standard deviation in pixels
    printing: Tensor  # the draws of `_printed_and_lit`

    @classmethod
    def of(cls, copies: list[_Copy], placement: Placement) -> "_Distortions":
        draws = torch.stack([copy.draws for copy in copies])
        draws = F.pad(draws, (0, sum(_DRAW_COUNTS) - draws.shape[1]))  # without a camera
        jitter, printing, camera = draws.split(_DRAW_COUNTS, dim=1)
        brightness, contrast, turn, across, down, growth = (placement.jitter * jitter).unbind(1)
        tilt, distance, blur = (placement.physical * camera).unbind(1)
        sides = draws.new_tensor([copy.spot.side for copy in copies])
        return cls(
            brightness=1 + _LIGHT * brightness,
            contrast=1 + _LIGHT * contrast,
            degrees=_DEGREES * turn + _TILT * tilt,
            shift=_SHIFT * sides[:, None] * torch.stack([across, down], 1),
            zoom=(1 + _ZOOM * growth) * (1 + _DISTANCE * distance),
            blur=_BLUR * blur.abs() + _LEAST_BLUR,
            printing=placement.physical * printing,
        )


def chosen_objects(target: Instances, placement: Placement, detector: Detector) -> Tensor:
    """Return a mask of the objects that belong to the placement's classes."""
    labels = patched_labels(placement, detector)
    if not labels:
        return torch.ones_like(target.labels, dtype=torch.bool)
    return torch.isin(target.labels, target.labels.new_tensor(labels))


def patched_labels(placement: Placement, detector: Detector) -> list[object]:
    return [label_of(name, detector.classes or [], detector.labels) for name in placement.classes]


def paste(scenes: Sequence[Scene], placement: Placement) -> list[Pasted]:
    """Paste each scene's patch on its boxes, or on the placement's fixed spot. Larger copies go first.

    The copies of all scenes are distorted together, so that a GPU gets few, large operations.
    """
    angles = [_viewing_angle(scene, placement) for scene in scenes]
    copies_by_scene = [
        _copies(scene, placement, angle) for scene, angle in zip(scenes, angles, strict=True)
    ]
    stickers = _stickers(list(chain.from_iterable(copies_by_scene)), placement)
    results = []
    for scene, angle, copies in zip(scenes, angles, copies_by_scene, strict=True):
        image = scene.image.clone()
        covered = torch.zeros_like(image[:1])
        for copy in copies:
            _cover(image, covered, next(stickers), copy.spot)
        if placement.physical:
            image = image + covered * _camera_error(image, placement.physical, scene.generator)
        sides = [_spot(box, image, placement).side for box in scene.boxes]
        results.append(Pasted(image.clamp(0, 1), sides, None if angle is None else float(angle)))
    return results


def _viewing_angle(scene: Scene, placement: Placement) -> Tensor | None:
    """Draw the simulated camera's angle in degrees, or return None if there is no camera."""
    if not placement.physical:
        return None
    steepest = min(_VIEWING_ANGLE * placement.physical, _STEEPEST_VIEW)
    return steepest * _signed_uniform(scene.patch, 1, scene.generator)[0]


def _copies(scene: Scene, placement: Placement, viewing_angle: Tensor | None) -> list[_Copy]:
    """List a scene's copies of the patch from the largest down, and draw their distortions."""
    boxes = [None] if placement.at else scene.boxes
    spots = [_spot(box, scene.image, placement) for box in boxes]
    draw_counts = _DRAW_COUNTS if placement.physical else _DRAW_COUNTS[:1]
    copies = []
    for spot in sorted(spots, key=lambda spot: -spot.extent):
        draws = [_signed_uniform(scene.patch, count, scene.generator) for count in draw_counts]
        copies.append(_Copy(scene.patch, spot, viewing_angle, torch.cat(draws)))
    return copies


def _spot(box: Sequence[float] | None, image: Tensor, placement: Placement) -> _Spot:
    """Return where the patch of a box goes. A fixed spot needs no box."""
    if placement.at:
        image_height, image_width = image.shape[1:]
        x = placement.at[0] * image_width
        y = placement.at[1] * image_height
        extent = float(min(image_height, image_width))
    else:
        assert box is not None
        left, top, right, bottom = box
        width = right - left
        height = bottom - top
        x = (left + right) / 2
        y = (top + bottom) / 2
        extent = math.sqrt(width * height)
        if placement.placement == "chest":
            y -= _CHEST_HEIGHT * height
            extent = math.hypot(width, height)
    return _Spot(x, y, extent, side=max(round(placement.scale * extent), 1))


def _cover(image: Tensor, covered: Tensor, sticker: Tensor, spot: _Spot) -> None:
    """Lay a sticker on the image, and note its opacity in `covered`. Both are changed in place."""
    height, width = image.shape[1:]
    rows, columns = sticker.shape[1:]
    left = round(spot.x - columns / 2)
    top = round(spot.y - rows / 2)
    if not (-columns < left < width and -rows < top < height):
        return
    in_image = np.s_[:, max(top, 0) : top + rows, max(left, 0) : left + columns]
    in_sticker = np.s_[:, max(-top, 0) : height - top, max(-left, 0) : width - left]
    colours, opacity = sticker[in_sticker].split([3, 1])
    # The backward pass needs the pixels as they were before they are overwritten.
    image[in_image] = image[in_image].clone() * (1 - opacity) + colours
    covered[in_image] = covered[in_image].maximum(opacity.detach())


def _stickers(copies: list[_Copy], placement: Placement) -> Iterator[Tensor]:
    """Yield each distorted copy as RGBA, with its colours already multiplied by the opacity."""
    if not copies:
        return
    batch_size = max(_MOST_BATCH_VALUES // copies[0].patch.numel(), 1)
    for start in range(0, len(copies), batch_size):
        batch = copies[start : start + batch_size]
        distortions = _Distortions.of(batch, placement)
        patches = _lit(torch.stack([copy.patch for copy in batch]), distortions, placement.physical)
        stickers = [
            _scaled(patch, copy.spot.side) for patch, copy in zip(patches, batch, strict=True)
        ]
        if placement.jitter or placement.physical:
            stickers = _moved(stickers, batch, distortions, placement)
        yield from stickers


def _lit(patches: Tensor, distortions: _Distortions, physical: float) -> Tensor:
    """Distort the colours of (N, 4, H, W) patches, and multiply them by the opacity."""
    colours, opacity = patches.split([3, 1], dim=1)
    if physical:
        colours = _printed_and_lit(colours, physical, distortions.printing)
    colours = ops.adjust_brightness(colours, distortions.brightness)
    colours = ops.adjust_contrast(colours, distortions.contrast)
    return torch.cat([colours * opacity, opacity], 1)


def _printed_and_lit(colours: Tensor, strength: float, draws: Tensor) -> Tensor:
    """Fade the colours to what a printer can give, and then light them at random."""
    fading, contrast, brightness, cast = draws[..., None, None].split([1, 1, 1, 3], dim=1)
    colours = ops.adjust_saturation(colours, 1 - _FADING * (strength + fading) / 2)
    colours = _INK_BLACK * strength + (1 - 2 * _INK_BLACK * strength) * colours
    colours = ops.adjust_contrast(colours, 1 + _CONTRAST * contrast) + _BRIGHTNESS * brightness
    return (colours * (1 + _COLOUR_CAST * cast)).clamp(0, 1)


def _scaled(patch: Tensor, side: int) -> Tensor:
    """Resize a patch so that its longer side has this many pixels."""
    shape = patch.shape[1:]
    rows, columns = (max(round(length * side / max(shape)), 1) for length in shape)
    return resize(patch, rows, columns, antialias=True)


def _moved(
    stickers: list[Tensor], copies: list[_Copy], distortions: _Distortions, placement: Placement
) -> list[Tensor]:
    """Show each sticker as the camera sees it, if there is one, and then rotate, zoom and shift it."""
    canvases = []
    for sticker, copy, blur in zip(stickers, copies, distortions.blur, strict=True):
        side = copy.spot.side
        # Without a margin, the rotation, shift and zoom would crop the patch.
        margin = math.ceil(placement.jitter + placement.physical) * (side // 3 + 1)
        canvas = F.pad(sticker, [margin] * 4)
        if copy.viewing_angle is not None:
            distance = _CAMERA_DISTANCE * side / (side + 2 * margin)
            canvas = turn_away(canvas, copy.viewing_angle, distance)
            kernel_side = 2 * min(margin, _MOST_BLUR_RADIUS) + 1
            canvas = blur_batch(canvas[None], kernel_side, kernel_side, blur.expand(1, 2))[0]
        canvases.append(canvas)
    return move_each(canvases, distortions.degrees, distortions.shift, distortions.zoom)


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
