"""Converts between the caller's images, in any container, layout and units, and (3, H, W) tensors in [0, 1]."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robust_det.core.instances import Instances, least_confident
from robust_det.core.messages import counted
from robust_det.data.dataset import as_tensor
from robust_det.data.images import read_pixels, rgb_pixels

Images = Any
"""An array or tensor of images, or a list or object array of images of mixed sizes.

Paths and PIL images may be in a list or alone. What comes back for them is a list of arrays.
"""
_Stored = str | os.PathLike | Image.Image


@dataclass(frozen=True)
class Pixels:
    channels_first: bool
    low: float
    high: float
    device: torch.device
    dtype: torch.dtype
    channels: Collection[int] = (3,)
    # How far pixels may lie below and above the range, as multiples of it. Noise strays a little
    # and RobustDPatch brightens without clipping, but normalised pixels and other units go further.
    slack: tuple[float, float] = (0.5, 9.0)

    @property
    def span(self) -> float:
        return self.high - self.low

    def read(self, x: Images) -> list[Tensor]:
        """Return copies of the images as (C, H, W) in [0, 1]. Those of a tensor stay attached to its graph."""
        x = [x] if isinstance(x, _Stored) else x
        has_mixed_sizes = getattr(x, "dtype", None) == np.dtype("O")
        is_batch = getattr(x, "ndim", 4) == 4 or has_mixed_sizes
        if not hasattr(x, "__len__") or not is_batch:
            raise ValueError(
                f"x must be a batch ({self._layout('N, ')}) or a list of images, "
                f"not {getattr(x, 'shape', type(x).__name__)}; wrap a single image as [image]"
            )
        return [self._read_image(image, index) for index, image in enumerate(x)]

    def read_masks(self, mask: Images, images: list[Tensor]) -> list[Tensor]:
        """Read one mask per image, or one for all. Each is (H, W), or is laid out like an image."""
        masks = [mask] * len(images) if self._is_one_mask(mask, images) else list(mask)
        if len(masks) != len(images):
            raise ValueError(
                f"{counted(len(images), 'images')} but {counted(len(masks), 'masks')}; "
                "give one for each, or one for all"
            )
        results = []
        for index, (allowed, image) in enumerate(zip(masks, images, strict=True)):
            allowed = _as_tensor(allowed).to(self.device) != 0
            if allowed.ndim == 2:
                allowed = allowed[None]
            elif not self.channels_first:
                allowed = allowed.movedim(-1, 0)
            if allowed.shape[1:] != image.shape[1:] or len(allowed) not in (1, len(image)):
                raise ValueError(
                    f"image {index}: its mask must be {tuple(image.shape[1:])} or shaped like it"
                )
            results.append(allowed)
        return results

    def write_images(self, images: list[Tensor], like: Images) -> Images:
        return self._write([image * self.span + self.low for image in images], like)

    def write_gradients(self, gradients: list[Tensor], like: Images) -> Images:
        return self._write([gradient / self.span for gradient in gradients], like)

    def read_gradient(self, gradient: object, image: Tensor) -> Tensor:
        """Undo `write_gradients` for one image."""
        channel_axis = 0 if self.channels_first else 2
        return _as_tensor(gradient).movedim(channel_axis, 0).to(image) * self.span

    def _is_one_mask(self, mask: Images, images: list[Tensor]) -> bool:
        """Check whether this is one mask for all images. A 3-D array may also be an (H, W) mask per image."""
        dimensions = getattr(mask, "ndim", 0)
        if dimensions != 3:
            return dimensions == 2
        channel_count, *size = images[0].shape
        if list(mask.shape[1:]) != size:  # so its channels come last
            return True
        may_be_channels = self.channels_first and len(mask) in (1, channel_count)
        return may_be_channels and len(mask) != len(images)

    def _layout(self, batch: str = "") -> str:
        channels = " or ".join(map(str, sorted(self.channels)))
        return f"{batch}{channels}, H, W" if self.channels_first else f"{batch}H, W, {channels}"

    def _read_image(self, image: object, index: int) -> Tensor:
        if isinstance(image, _Stored):
            return as_tensor(_decoded(image)).to(self.device, self.dtype)
        tensor = _as_tensor(image)
        channel_axis = 0 if self.channels_first else 2
        if (
            tensor.ndim != 3
            or tensor.shape[channel_axis] not in self.channels
            or not tensor.numel()
        ):
            raise ValueError(
                f"image {index}: shape {tuple(tensor.shape)} is not ({self._layout()}); "
                f"give images with the model's channels, and check channels_first={self.channels_first}"
            )
        tensor = tensor.movedim(channel_axis, 0).to(self.device, self.dtype)
        unit = ((tensor - self.low) / self.span).contiguous()
        lowest, highest = torch.stack(unit.detach().aminmax()).tolist()
        if not np.isfinite([lowest, highest]).all():
            raise ValueError(f"image {index}: its pixels hold NaN or infinity")
        slack_below, slack_above = self.slack
        if lowest < -slack_below or highest > 1 + slack_above:
            extremes = [self.low + level * self.span for level in (lowest, highest)]
            raise ValueError(
                f"image {index}: its pixels run from {extremes[0]:.4g} to {extremes[1]:.4g}, outside "
                f"clip_values ({self.low:g}, {self.high:g}). For 8-bit pixels pass "
                "clip_values=(0, 255), and do not normalise them: the model does that itself."
            )
        expects_8_bits = self.span > 100
        peaks_within_one = 0 < highest * self.span <= 1
        if expects_8_bits and peaks_within_one and tensor.frac().any():
            raise ValueError(
                f"image {index}: its pixels are fractions of 1, but clip_values is "
                f"({self.low:g}, {self.high:g}); pass clip_values=(0, 1), or scale the images"
            )
        return unit

    def _write(self, tensors: list[Tensor], like: Images) -> Images:
        like = [like] if isinstance(like, _Stored) else like
        laid_out = (
            tensor.detach().movedim(0, 0 if self.channels_first else 2) for tensor in tensors
        )
        images = [_like(*pair) for pair in zip(laid_out, like, strict=True)]
        if isinstance(like, Tensor):
            return torch.stack(images) if images else torch.zeros_like(like)
        if not isinstance(like, np.ndarray):
            return tuple(images) if isinstance(like, tuple) else images
        if like.dtype != object or like.ndim == 4:
            return np.stack(images) if images else np.zeros_like(like)
        mixed = np.empty(len(images), dtype=object)
        for index, image in enumerate(images):
            mixed[index] = image
        return mixed


def is_art_data(data: Any) -> bool:
    """Check for ART's `(x, y)`, which a list of two (image, target) pairs must not be taken for."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    y = data[1]
    return isinstance(y, list | tuple | np.ndarray) and len(y) > 0 and isinstance(y[0], Mapping)


@dataclass(frozen=True)
class ArtPairs:
    """ART's `(x, y)` as (image, target) pairs, with each image in [0, 1]."""

    pixels: Pixels
    x: Images
    y: Sequence[Mapping[str, Any]]

    def __post_init__(self) -> None:
        if len(self.x) != len(self.y):
            counts = f"{counted(len(self.x), 'images')} but {counted(len(self.y), 'targets')}"
            raise ValueError(f"{counts}; give one target for each image")

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[Tensor, Mapping[str, Any]]:
        reader = replace(self.pixels, device=torch.device("cpu"), slack=(1e-3, 1e-3))
        target = self.y[index]
        if target.get("scores") is not None:  # predictions that stand in for labels
            detections = Instances.from_dict(target)
            detections = detections[detections.scores >= least_confident(detections.scores)]
            target = {"boxes": detections.boxes, "labels": detections.labels}
        return reader.read(self.x[index : index + 1])[0].detach().clamp(0, 1), target


def _decoded(image: str | os.PathLike | Image.Image) -> np.ndarray:
    """Decode a path or a PIL image as `evaluate` does."""
    if isinstance(image, Image.Image):
        return rgb_pixels(image, upright=True)
    return read_pixels(Path(image).expanduser())


def _as_tensor(image: object) -> Tensor:
    if isinstance(image, Tensor):
        plain = image.as_subclass(Tensor)
        return plain.clone() if plain.is_inference() else plain
    array = np.asarray(image)
    # The copy also fixes negative strides, foreign byte order and read-only memory.
    dtype = np.float64 if array.dtype == np.float64 else np.float32
    return torch.from_numpy(np.array(array, dtype))


def _like(tensor: Tensor, original: object) -> Images:
    """Convert a tensor to the original's container and dtype. Integers become float32, to hold the values."""
    if isinstance(original, Tensor):
        kind = original.dtype if original.is_floating_point() else torch.float32
        return tensor.to(original.device, kind)
    dtype = np.dtype(np.float32) if isinstance(original, _Stored) else np.asarray(original).dtype
    exact = tensor.cpu().to(torch.promote_types(tensor.dtype, torch.float32)).numpy()
    return np.ascontiguousarray(exact, dtype=dtype if dtype.kind == "f" else np.float32)
