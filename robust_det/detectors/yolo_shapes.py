"""Decodes the masks and keypoints of Ultralytics' models, for one letterboxed image."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances, to_numpy
from robust_det.core.shapes import Shape, as_column
from robust_det.core.shapes.rle import Rle
from robust_det.detectors.boxes import Fitted
from robust_det.detectors.transform import constant

_MOST_PIXELS = 2**23  # of the full-sized masks that exist at one time
_MOST_SOFT_MASKS = 64
_EDGE = 0.25  # the softness of a box's edge, in cells of the prototypes


@dataclass(frozen=True)
class YoloShapes:
    """The head's outputs beside boxes and scores.

    Args:
        extras: (N, E) for each candidate: mask coefficients, or keypoints in the letterboxed image.
        prototypes: (E, H, W) masks of the letterboxed image, or None for keypoints.
        values_per_point: 2, or 3 with a score.
        image: the letterboxed image.
    """

    extras: Tensor
    prototypes: Tensor | None
    values_per_point: int
    image: Fitted

    def added_to(self, candidates: Candidates) -> Candidates:
        if self.prototypes is None:
            return replace(candidates, keypoints=lambda rows, _: self._keypoints(rows))
        return replace(
            candidates,
            masks=lambda rows, _: self._soft_masks(rows, candidates.boxes[rows]),
            exact_shapes=self._exact_masks,
            most_shapes=_MOST_SOFT_MASKS,
        )

    def _keypoints(self, rows: Tensor) -> Tensor:
        points = self.extras[rows].unflatten(1, (-1, self.values_per_point))
        corner, sides, original_sides = self._geometry()
        fractions = (points[..., :2] - corner) / sides
        return torch.cat([fractions.clamp(0, 1) * original_sides, points[..., 2:]], 2)

    def _soft_masks(self, rows: Tensor, boxes: Tensor) -> Tensor:
        """Return probabilities at the prototypes' resolution, times a soft window for each box."""
        assert self.prototypes is not None
        corner, sides, original_sides = self._geometry()
        _, padded_height, padded_width = self.image.pixels.shape
        cells = self.prototypes.shape[2] / padded_width
        height, width = (max(round(side * cells), 1) for side in self.image.size)
        xs = (torch.arange(width).to(boxes) + 0.5) / width
        ys = (torch.arange(height).to(boxes) + 0.5) / height
        fractions = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2)
        pixels = corner + fractions * sides
        grid = 2 * pixels / constant([padded_width, padded_height], pixels) - 1
        (unpadded,) = F.grid_sample(self.prototypes[None], grid[None], align_corners=False)
        logits = torch.tensordot(self.extras[rows], unpadded, 1)
        across = _window(xs, boxes[:, 0::2] / original_sides[0])
        down = _window(ys, boxes[:, 1::2] / original_sides[1])
        return logits.sigmoid() * down[:, :, None] * across[:, None]

    def _geometry(self) -> list[Tensor]:
        """Return as (x, y) the image's corner and sides in the letterboxed one, and its original sides."""
        pairs = self.image.offset, self.image.size, self.image.original
        return [constant([across, down], self.extras) for down, across in pairs]

    def _exact_masks(self, rows: Tensor, detections: Instances) -> np.ndarray:
        return as_column(map(Shape, self._encoded_masks(rows, detections.boxes)))

    def _encoded_masks(self, rows: Tensor, boxes: Tensor) -> Iterator[Rle]:
        """Yield the masks that Ultralytics gives with `retina_masks`, a few at a time."""
        from ultralytics.utils.ops import process_mask_native

        size = self.image.original
        count = max(_MOST_PIXELS // (size[0] * size[1]), 1)
        for some_rows, some_boxes in zip(rows.split(count), boxes.split(count), strict=True):
            coefficients = self.extras[some_rows].float()
            masks = process_mask_native(self.prototypes, coefficients, some_boxes, size)
            yield from map(Rle.of, to_numpy(masks))


def _window(centres: Tensor, spans: Tensor) -> Tensor:
    """Return how far each cell's centre lies inside each of the (N, 2) spans, from 0 to 1."""
    sharpness = len(centres) / _EDGE
    after_start = ((centres - spans[:, :1]) * sharpness).sigmoid()
    return after_start * ((spans[:, 1:] - centres) * sharpness).sigmoid()
