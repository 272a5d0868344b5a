"""Runs a detector on overlapping tiles and on the whole image, and merges the results, as SAHI does."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, clip_boxes_to_image

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.randomness import derive_seed, seeded
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.fast.layers import Context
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

        rows = spans(height, self.height)
        columns = spans(width, self.width)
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
        results = []
        for image in images:
            windows = self.tiling.windows(*image.shape[1:])
            parts = [self.inner.detect([_cropped(image, window)])[0] for window in windows]
            results.append(Instances(*_merged(parts, windows)))
        return results

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return list(map(self._candidates, images))

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        return list(map(self._losses, images, targets))

    def _candidates(self, image: Tensor) -> Candidates:
        windows = self.tiling.windows(*image.shape[1:])
        detections: dict[Window, Instances] = {}

        def of_tile(tile: Tensor, window: Window) -> Sequence[Tensor]:
            (candidates,) = self.inner.candidates([tile])
            if window not in detections:  # the backward pass comes here again
                detections[window] = candidates.detections()
            best_logits = candidates.logits.detach().amax(1)
            kept = best_logits.topk(min(_KEPT_PER_TILE, len(best_logits))).indices
            return candidates.boxes[kept] + _corner(window, tile), candidates.logits[kept]

        boxes, logits = self._by_tile(of_tile, image, windows)
        return Candidates(boxes, logits, partial(_merged, list(detections.values()), windows))

    def _losses(self, image: Tensor, target: Instances) -> dict[str, Tensor]:
        names: list[str] = []  # filled by `of_tile`, which can return only tensors

        def of_tile(tile: Tensor, window: Window) -> Sequence[Tensor]:
            boxes = clip_boxes_to_image(target.boxes - _corner(window, tile), tile.shape[1:])
            visible = box_area(boxes) > _LEAST_VISIBLE * box_area(target.boxes)
            (terms,) = self.inner.losses([tile], [Instances(boxes, target.labels)[visible]])
            names[:] = terms.keys()
            return [value.reshape(1) for value in terms.values()]

        values = self._by_tile(of_tile, image, self.tiling.windows(*image.shape[1:]))
        return {name: by_tile.mean() for name, by_tile in zip(names, values, strict=True)}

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
    """Concatenates the outputs of `run` on each tile. The backward pass runs each tile again, to save memory."""

    @staticmethod
    def forward(
        ctx: Context, image: Tensor, run: Callable, windows: list[Window]
    ) -> tuple[Tensor, ...]:
        outputs_by_tile = []
        for window in windows:
            tile = _cropped(image, window).detach().requires_grad_()
            outputs_by_tile.append([output.detach() for output in run(tile, window)])
        ctx.run = run
        ctx.windows = windows
        ctx.row_counts = [len(outputs[0]) for outputs in outputs_by_tile]
        ctx.save_for_backward(image)
        return tuple(map(torch.cat, zip(*outputs_by_tile, strict=True)))

    @staticmethod
    def backward(ctx: Context, *output_gradients: Tensor) -> tuple[Tensor, None, None]:
        (image,) = ctx.saved_tensors
        image_gradient = torch.zeros_like(image)
        split_by_tile = [gradient.split(ctx.row_counts) for gradient in output_gradients]
        for window, *tile_gradients in zip(ctx.windows, *split_by_tile, strict=True):
            if not any(gradient.any() for gradient in tile_gradients):
                continue
            tile = _cropped(image, window).detach().requires_grad_()
            with torch.enable_grad():
                pairs = zip(ctx.run(tile, window), tile_gradients, strict=True)
                total = torch.stack([(output * gradient).sum() for output, gradient in pairs]).sum()
            _cropped(image_gradient, window).add_(
                torch.autograd.grad(total, tile, materialize_grads=True)[0]
            )
        return image_gradient, None, None


def _cropped(image: Tensor, window: Window) -> Tensor:
    left, top, right, bottom = window
    return image[:, top:bottom, left:right]


def _corner(window: Window, like: Tensor) -> Tensor:
    """Return the offset that moves an xyxy box from the tile into the image."""
    left, top, _, _ = window
    return like.new_tensor([left, top, left, top])


def _merged(parts: Sequence[Instances], windows: Sequence[Window]) -> tuple[Tensor, ...]:
    """Join the tiles' detections in the image's pixels, best first, without their duplicates."""
    pairs = zip(parts, windows, strict=True)
    boxes = torch.cat([part.boxes + _corner(window, part.boxes) for part, window in pairs])
    labels = torch.cat([part.labels for part in parts])
    scores = torch.cat([part.scores for part in parts])
    kept = batched_nms(boxes, scores, labels, _MERGE_IOU) if parts[1:] else slice(None)
    return boxes[kept], labels[kept], scores[kept]
