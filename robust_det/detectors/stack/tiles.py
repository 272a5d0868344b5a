"""Runs a detector on overlapping tiles and on the whole image, and merges the results, as SAHI does."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, clip_boxes_to_image

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.randomness import derive_seed, seeded
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.stack.base import WrappingAdapter

Window = tuple[int, int, int, int]  # left, top, right, bottom
_MERGE_IOU = 0.5  # SAHI's NMS, which it uses for the low thresholds that AP needs
_KEPT_PER_TILE = 400  # candidates; the others score too low to matter
_LEAST_VISIBLE = 0.25  # of an object's area, for it to be among a tile's targets
_MOST_TILES = 10_000


@dataclass(frozen=True)
class Tiling:
    width: int
    height: int
    overlap: float

    def windows(self, height: int, width: int) -> list[Window]:
        """Return the tiles of an image, and then the whole of it if there are several."""

        def spans(side: int, size: int) -> list[tuple[int, int]]:
            last = max(side - size, 0)  # the last tile is moved back to end at the edge
            starts = [*range(0, last, size - int(self.overlap * size)), last]
            return [(start, min(start + size, side)) for start in starts]

        rows, columns = spans(height, self.height), spans(width, self.width)
        if len(rows) * len(columns) > _MOST_TILES:
            raise ValueError(
                f"the image would have over {_MOST_TILES:,} tiles; give a larger --tile"
            )
        tiles = [
            (left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)
        ]
        return [*tiles, (0, 0, width, height)] if tiles[1:] else tiles


class Tiled(WrappingAdapter):
    """Runs a detector tile by tile. To save memory, the backward pass recomputes one tile at a time."""

    def __init__(self, inner: Adapter, tiling: Tiling) -> None:
        super().__init__(inner)
        self.tiling = tiling

    def batch_key(self, height: int, width: int) -> Hashable:
        return object()

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        return [self.inner.features([image])[0] for image in images]

    def detect(self, images: list[Tensor]) -> list[Instances]:
        found = []
        for image in images:
            windows = self.tiling.windows(*image.shape[1:])
            parts = [self.inner.detect([_cropped(image, each)])[0] for each in windows]
            found.append(Instances(*_merged(parts, windows)))
        return found

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return list(map(self._candidates, images))

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        return list(map(self._losses, images, targets))

    def _candidates(self, image: Tensor) -> Candidates:
        windows, found = self.tiling.windows(*image.shape[1:]), dict[Window, Instances]()

        def of_tile(tile: Tensor, window: Window) -> Sequence[Tensor]:
            (own,) = self.inner.candidates([tile])
            if window not in found:
                found[window] = own.detections()
            best = own.logits.detach().amax(1).topk(min(_KEPT_PER_TILE, len(own.logits))).indices
            return own.boxes[best] + _corner(window, tile), own.logits[best]

        boxes, logits = self._by_tile(of_tile, image, windows)
        return Candidates(boxes, logits, partial(_merged, list(found.values()), list(found)))

    def _losses(self, image: Tensor, target: Instances) -> dict[str, Tensor]:
        names: list[str] = []

        def of_tile(tile: Tensor, window: Window) -> Sequence[Tensor]:
            boxes = clip_boxes_to_image(target.boxes - _corner(window, tile), tile.shape[1:])
            visible = box_area(boxes) > _LEAST_VISIBLE * box_area(target.boxes)
            (terms,) = self.inner.losses([tile], [Instances(boxes, target.labels)[visible]])
            names[:] = terms
            return [value.reshape(1) for value in terms.values()]

        values = self._by_tile(of_tile, image, self.tiling.windows(*image.shape[1:]))
        return {name: each.mean() for name, each in zip(names, values, strict=True)}

    def _by_tile(
        self,
        work: Callable[[Tensor, Window], Sequence[Tensor]],
        image: Tensor,
        windows: list[Window],
    ) -> Sequence[Tensor]:
        """Concatenate the results of `work` on each tile, seeded so that both passes compute the same."""
        seed = int(torch.randint(2**31, (), device="cpu"))
        wants_gradient = image.requires_grad and torch.is_grad_enabled()

        def run(tile: Tensor, window: Window) -> Sequence[Tensor]:
            with (
                torch.set_grad_enabled(wants_gradient),
                seeded(derive_seed(seed, window), tile.device),
            ):
                return work(tile.clone(), window)

        return _TileByTile.apply(image, run, windows)


class _TileByTile(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, image: Tensor, run: Callable, windows: list[Window]
    ) -> tuple[Tensor, ...]:
        tiles = (_cropped(image, window).detach().requires_grad_() for window in windows)
        parts = [
            [each.detach() for each in run(*pair)] for pair in zip(tiles, windows, strict=True)
        ]
        ctx.run, ctx.windows, ctx.counts = run, windows, [len(each[0]) for each in parts]
        ctx.save_for_backward(image)
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (image,) = ctx.saved_tensors
        total = torch.zeros_like(image)
        by_tile = (each.split(ctx.counts) for each in gradients)
        for window, *own in zip(ctx.windows, *by_tile, strict=True):
            if any(each.any() for each in own):
                tile = _cropped(image, window).detach().requires_grad_()
                with torch.enable_grad():
                    pairs = zip(ctx.run(tile, window), own, strict=True)
                    terms = [(output * weights).sum() for output, weights in pairs]
                    value = torch.stack(terms).sum()
                (gradient,) = torch.autograd.grad(value, tile, materialize_grads=True)
                _cropped(total, window).add_(gradient)
        return total, None, None


def _cropped(image: Tensor, window: Window) -> Tensor:
    left, top, right, bottom = window
    return image[:, top:bottom, left:right]


def _corner(window: Window, like: Tensor) -> Tensor:
    return like.new_tensor(window[:2] * 2)


def _merged(parts: Sequence[Instances], windows: Sequence[Window]) -> tuple[Tensor, ...]:
    """Join the tiles' detections in the image's pixels, best first, without their duplicates."""
    pairs = zip(parts, windows, strict=True)
    boxes = torch.cat([each.boxes + _corner(window, each.boxes) for each, window in pairs])
    labels = torch.cat([each.labels for each in parts])
    scores = torch.cat([each.scores for each in parts])
    kept = batched_nms(boxes, scores, labels, _MERGE_IOU) if parts[1:] else slice(None)
    return boxes[kept], labels[kept], scores[kept]
