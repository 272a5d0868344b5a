"""Batches as padded tensors, so that the number of operations does not grow with their contents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import NEVER, Candidates
from robust_det.core.instances import Instances

Shape = tuple[int, ...]


def stack(tensors: Sequence[Tensor], fill: float = 0) -> Tensor:
    """Stack tensors, padding each dimension at its end. None is left empty, so every reduction has a value."""
    shape = [max(1, *sizes) for sizes in zip(*(item.shape for item in tensors), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        gaps = [full - size for full, size in zip(shape, tensor.shape, strict=True)]
        sides = [side for gap in reversed(gaps) for side in (0, gap)]
        return F.pad(tensor, sides, value=fill) if any(gaps) else tensor

    return padded(tensors[0])[None] if len(tensors) == 1 else torch.stack([*map(padded, tensors)])


def unbind(batch: Tensor) -> Sequence[Tensor]:
    """Split a batch into rows. Unlike `torch.unbind`, it does not copy the gradient of a batch of one."""
    return batch.unbind() if len(batch) > 1 else [batch.squeeze(0)]


def unstack(batch: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Undo `stack`. A shape may leave out the last dimensions."""
    pairs = zip(unbind(batch), shapes, strict=True)
    return [row[tuple(map(slice, shape))].contiguous() for row, shape in pairs]


def nonzero_rows(matrix: Tensor) -> Tensor:
    # Two reductions take a sixth of the time of `any`.
    return (matrix.amax(1).ne(0) | matrix.amin(1).ne(0)).nonzero()[:, 0]


def top_pairs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the rows and labels of each image's highest (B, N, C) logits, best first.

    They lie in as many rows at most, so only the rows with the highest maxima are searched.
    """
    _, row_count, class_count = logits.shape
    best_rows = logits.amax(2).topk(min(count, row_count), sorted=False).indices
    table = take(logits, best_rows).flatten(1)
    pairs = table.topk(min(count, table.shape[1])).indices
    return best_rows.gather(1, pairs // class_count), pairs % class_count


def take(batch: Tensor, *indices: Tensor) -> Tensor:
    """Return `batch[i][indices[0][i], indices[1][i], ...]` for each i."""
    images = torch.arange(len(batch), device=batch.device)
    return batch[(images.view(-1, *[1] * (indices[0].ndim - 1)), *indices)]


def at_least_float32(tensor: Tensor) -> Tensor:
    """Promote to float32, since boxes and losses need it even where autocast ran the network."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class ImageBatch:
    pixels: Tensor  # (B, 3, H, W)
    shapes: Sequence[Shape]

    @classmethod
    def of(cls, images: Sequence[Tensor]) -> "ImageBatch":
        return cls(stack(images), [image.shape for image in images])

    def each(self) -> list[Tensor]:
        return unstack(self.pixels, self.shapes)

    def first(self) -> Tensor:
        """Return a view of the first image, without its padding."""
        _, height, width = self.shapes[0]
        return self.pixels[0, :, :height, :width]


@dataclass(frozen=True, eq=False)
class InstanceBatch:
    """`Instances` with a leading dimension. Padding has the label -1, and zeros otherwise."""

    boxes: Tensor
    labels: Tensor
    scores: Tensor
    given: Sequence[Instances] = ()  # what it was made of, for code that works on one image
    nearest: tuple[Tensor, Tensor] | None = None  # of detections: best mask IoU or OKS, and object

    @classmethod
    def of(cls, given: Sequence[Instances]) -> "InstanceBatch":
        boxes = stack([item.boxes for item in given])
        labels = stack([item.labels for item in given], -1)
        if any(item.scores is None for item in given):
            return cls(boxes, labels, boxes.new_zeros(labels.shape), given)
        return cls(boxes, labels, stack([item.scores for item in given]), given)

    @cached_property
    def valid(self) -> Tensor:
        return self.labels >= 0

    @cached_property
    def crowds(self) -> "InstanceBatch":
        return self.of(
            [Instances(target.crowd_boxes, target.crowd_labels) for target in self.given]
        )

    @cached_property
    def classes(self) -> Tensor:
        """Each image's distinct labels as (B, K), in ascending order and padded with -1."""
        return stack([target.labels.unique() for target in self.given], -1)

    @cached_property
    def class_sizes(self) -> Tensor:
        """For each of the (B, M) objects, the number of objects of its class in its image."""
        in_order = self.labels.sort().values
        first = torch.searchsorted(in_order, self.labels)
        return torch.searchsorted(in_order, self.labels, right=True) - first

    def each(self) -> list[Instances]:
        if self.given:
            return list(self.given)
        counts = self.valid.sum(1).tolist()
        columns = (
            part[self.valid].split(counts) for part in (self.boxes, self.labels, self.scores)
        )
        no_crowds = {"crowd_boxes": self.boxes[0, :0], "crowd_labels": self.labels[0, :0]}
        return [Instances(*row, **no_crowds) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class CandidateBatch:
    """`Candidates` with a leading dimension. Padding has an empty box and the logit `NEVER`."""

    boxes: Tensor
    logits: Tensor  # perhaps in half precision: rank by these, and compute with `logits_of`
    each: Callable[[], list[Candidates]]
    postprocess: Callable[[], InstanceBatch] | None = None  # without it, each image's own runs

    @classmethod
    def of(cls, given: list[Candidates]) -> "CandidateBatch":
        logits = stack([item.logits for item in given], NEVER)
        return cls(stack([item.boxes for item in given]), logits, lambda: given)

    def boxes_of(self, rows: Tensor, labels: Tensor) -> Tensor:
        return take(self.boxes, rows) if self.boxes.ndim == 3 else take(self.boxes, rows, labels)

    def logits_of(self, *rows_and_labels: Tensor) -> Tensor:
        return at_least_float32(take(self.logits, *rows_and_labels))

    @torch.no_grad()
    def detections(self) -> InstanceBatch:
        if self.postprocess is not None:
            return self.postprocess()
        return InstanceBatch.of([candidates.detections() for candidates in self.each()])
