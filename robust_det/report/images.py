"""One image and its boxes, in whatever form a caller has them, and the image as an exact PNG."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from robust_det.core.files import replacing
from robust_det.core.instances import Instances, to_numpy
from robust_det.core.specs import LEVELS, counted
from robust_det.data.images import read_pixels, rgb_pixels

Picture = ArrayLike | Image.Image | str | os.PathLike[str]
Boxes = Mapping[str, ArrayLike] | Instances | Sequence[Mapping[str, ArrayLike] | Instances]
_OFF_GRID = 0.01  # of a level; float32 is far more exact


def save_image(image: Picture, path: str | os.PathLike[str]) -> Path:
    """Write an attacked image as a PNG, on which `predict` gives the same answer.

    It warns where the pixels lie between 8-bit levels, as those of ART's own attacks may.

    Args:
        image: (3, H, W) or (H, W, 3), from 0 to 1 or to 255; or `generate`'s answer for one image.
        path: ends in .png.

    Examples:
        >>> save_image(APGD(detector, eps="8/255").generate("cat.jpg"), "attacked.png")
    """
    path = Path(path).expanduser()
    if path.suffix.lower() != ".png":
        raise ValueError(f"only a PNG keeps every pixel; end {path.name} in .png")
    levels = unit_pixels(image) * LEVELS
    if not (levels.min() > -0.5 and levels.max() < LEVELS + 0.5):
        raise ValueError("the pixels must run from 0 to 1, or from 0 to 255; undo any normalising")
    rounded = np.rint(levels)
    if np.abs(levels - rounded).max() > _OFF_GRID:
        message = "these pixels lie between 8-bit levels and were rounded; score the saved file"
        warnings.warn(message, stacklevel=2)
    with replacing(path) as scratch:
        Image.fromarray(rounded.astype(np.uint8)).save(scratch, "PNG")
    return path


def unit_pixels(image: Picture) -> np.ndarray:
    """(H, W, 3) floats, with 1 for white."""
    array = channels_last(image)
    is_in_levels = array.dtype == np.uint8 or array.max() > 2
    return array.astype(np.float32) / (LEVELS if is_in_levels else 1)


def channels_last(image: Picture) -> np.ndarray:
    if isinstance(image, list | tuple) and len(image) == 1:
        return channels_last(image[0])
    if isinstance(image, Image.Image):
        return rgb_pixels(image, upright=True)
    if isinstance(image, str | os.PathLike):
        return read_pixels(Path(image).expanduser())
    array = to_numpy(image)
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim != 3 or 3 not in (array.shape[0], array.shape[2]):
        raise ValueError(f"expected one image as (3, H, W) or (H, W, 3), not {array.shape}")
    return array if array.shape[2] == 3 else array.transpose(1, 2, 0)


def read_boxes(given: Boxes) -> Instances[np.ndarray]:
    """One image's target or detections, alone or as a list of one."""
    if isinstance(given, Instances):
        return given.numpy()
    if isinstance(given, Mapping):
        return Instances.from_dict(given)
    if len(given) != 1:
        raise ValueError(f"these are the boxes of {counted(len(given), 'image')}; pick one, as [0]")
    return read_boxes(given[0])
