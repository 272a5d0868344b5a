"""Batched versions, on (B, ..., 4), of the box operations that libraries apply per image."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList

from robust_det.core.padded import InstanceBatch, take
from robust_det.detectors.transform import constant
from robust_det.ops.suppression import survivors

Sizes = Sequence[Sequence[int]]
"""Each image's height and width."""


class Fitted(NamedTuple):
    """An image as a network takes it. Each pair is a height and a width."""

    pixels: Tensor  # (3, H, W)
    original: Sequence[int]  # the image's own size
    size: Sequence[int]  # its size within the pixels
    offset: Sequence[int]  # the padding above it and to its left


def restored(boxes: Tensor, fitted: Sequence[Fitted], clips: bool = True) -> Tensor:
    """Move boxes from the pixels of the network's inputs to those of the images."""
    originals = [image.original for image in fitted]
    boxes = boxes - corners([image.offset for image in fitted], boxes)
    boxes = rescale(boxes, [image.size for image in fitted], originals)
    return clip(boxes, originals) if clips else boxes


def anchors_of(generator: nn.Module, batch: ImageList, maps: list[Tensor], cached: bool) -> Tensor:
    """Return (B, N, 4) anchors. Use `cached` only for a frozen model with torchvision's own generator."""
    dtype = torch.promote_types(maps[0].dtype, torch.float32)
    if not cached:
        return torch.stack(generator(batch, [level[:, :0].to(dtype) for level in maps]))
    grids = tuple(level.shape[2:] for level in (batch.tensors, *maps))
    return _anchors(generator, grids, dtype, maps[0].device).expand(len(maps[0]), -1, -1)


@lru_cache(16)
def _anchors(
    generator: nn.Module, grids: Sizes, dtype: torch.dtype, device: torch.device
) -> Tensor:
    image, *maps = (torch.empty(1, 0, *grid, dtype=dtype, device=device) for grid in grids)
    return generator(ImageList(image, [image.shape[2:]]), maps)[0]


def decode(coder: Any, deltas: Tensor, anchors: Tensor) -> Tensor:
    """Decode box deltas against their anchors. FCOS's coder has no `decode_single`."""
    method = getattr(coder, "decode_single", coder.decode)
    return method(deltas.flatten(0, 1), anchors.flatten(0, 1)).view_as(deltas)


def clip(boxes: Tensor, sizes: Sizes) -> Tensor:
    limits = corners(sizes, boxes)
    return boxes.clamp(torch.zeros_like(limits), limits)


def rescale(boxes: Tensor, old: Sizes, new: Sizes) -> Tensor:
    return boxes * (corners(new, boxes) / corners(old, boxes))


def wide_enough(boxes: Tensor, least: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2] >= least).all(-1)


def suppressed(
    candidates: InstanceBatch, allowed: Tensor, threshold: float, count: int
) -> InstanceBatch:
    """Return the best `count` detections that survive NMS within each class."""
    kept, is_real = survivors(
        candidates.boxes, candidates.scores, allowed, threshold, count, candidates.labels
    )
    return InstanceBatch(
        take(candidates.boxes, kept).masked_fill(~is_real[..., None], 0),
        candidates.labels.gather(1, kept).masked_fill(~is_real, -1),
        candidates.scores.gather(1, kept).masked_fill(~is_real, 0),
    )


def corners(sizes: Sizes, boxes: Tensor) -> Tensor:
    """Return each image's (width, height, width, height), shaped to broadcast over its boxes."""
    sides = [float(side) for height, width in sizes for side in (width, height, width, height)]
    return constant(sides, boxes).view(-1, *[1] * (boxes.ndim - 2), 4)
