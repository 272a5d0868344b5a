"""A detector's raw output before thresholding and NMS, which is the input of every objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

from robust_det.core.instances import Instances
from robust_det.core.shapes import SHAPE_NAMES, IouType

NEVER = -1e4
"""The logit of a column that the model never reports. It is finite, to keep sums and gradients finite."""

ShapeHead = Callable[[Tensor, Tensor], Tensor]
"""Computes the masks or keypoints of the candidates in these rows, under these labels."""


@dataclass
class Candidates:
    """One image's boxes and class logits before thresholding and NMS, attached to the graph.

    Args:
        boxes: (N, 4), or (N, C, 4) with a box for each class; xyxy in the pixels of the image.
        logits: (N, C). Column c belongs to label c, and its sigmoid is the model's score.
        postprocess: returns the model's own (boxes, labels, scores). Without it, they are the 100
            best pairs that score over 0.05 and survive NMS at IoU 0.5 within each class.
        masks: (N, H, W) probabilities over the whole image, or a function that computes some.
        keypoints: (N, K, 2) or (N, K, 3) in the pixels of the image, or such a function.
        exact_shapes: returns the shapes of the detections from these rows, if `masks` are coarser.
        most_shapes: the most rows whose masks or keypoints an objective asks for.

    Examples:
        >>> found = Candidates(torch.tensor([[0.0, 0, 8, 8]]), torch.tensor([[-5.0, 2.0]]))
        >>> found.detections().labels
        tensor([1])
    """

    boxes: Tensor
    logits: Tensor
    postprocess: Callable[[], Sequence[Tensor]] | None = None
    masks: Tensor | ShapeHead | None = None
    keypoints: Tensor | ShapeHead | None = None
    exact_shapes: Callable[[Tensor, Instances], np.ndarray] | None = None
    most_shapes: int = 500

    @classmethod
    def from_softmax(
        cls,
        boxes: Tensor,
        logits: Tensor,
        background: int,
        postprocess: Callable[[], Sequence[Tensor]] | None = None,
    ) -> "Candidates":
        """Build candidates from logits whose softmax is over the classes and a background column."""
        return cls(boxes, softmax_odds(logits, background), postprocess)

    def boxes_of(self, rows: Tensor | slice, labels: Tensor | int) -> Tensor:
        return self.boxes[rows] if self.boxes.ndim == 2 else self.boxes[rows, labels]

    @property
    def iou_types(self) -> list[IouType]:
        """The IoU types, other than boxes, for which the candidates have a shape."""
        return [kind for kind, name in SHAPE_NAMES.items() if getattr(self, f"{name}s") is not None]

    def shapes_of(self, iou_type: IouType, rows: Tensor, labels: Tensor) -> Tensor:
        """Return the masks or the keypoints of some candidates."""
        name = f"{SHAPE_NAMES[iou_type]}s"
        if (source := getattr(self, name)) is None:
            raise ValueError(f"the model gives no {name} with a gradient; use iou_type=bbox")
        shapes = source[rows] if isinstance(source, Tensor) else source(rows, labels)
        return shapes[:, 0] if shapes.ndim == 4 else shapes

    @torch.no_grad()
    def rows_of(self, detections: Instances) -> Tensor:
        """Find the candidate that each detection came from: the one most like it in box and score."""
        labels = detections.labels
        boxes = self.boxes[:, None] if self.boxes.ndim == 2 else self.boxes[:, labels]
        score_errors = (self.logits[:, labels].float().sigmoid() - detections.scores).abs()
        return ((boxes - detections.boxes).abs().sum(2) + 100 * score_errors).argmin(0)

    @torch.no_grad()
    def with_shapes(self, detections: Instances) -> Instances:
        """Return the detections with the masks and keypoints of their candidates."""
        if not self.iou_types:
            return detections
        rows = self.rows_of(detections)
        if self.exact_shapes:
            return replace(detections, shapes=self.exact_shapes(rows, detections))
        for kind in self.iou_types:
            shapes = self.shapes_of(kind, rows, detections.labels).detach()
            detections = replace(detections, **{f"{SHAPE_NAMES[kind]}s": shapes})
        return detections

    def with_boxes(self, move: Callable[[Tensor], Tensor]) -> "Candidates":
        """Return a copy in which `move` has been applied to the boxes of the candidates and detections."""

        def postprocess() -> Sequence[Tensor]:
            detections = self.detections()
            return move(detections.boxes), detections.labels, detections.scores

        return Candidates(move(self.boxes), self.logits, postprocess)

    @torch.no_grad()
    def detections(self) -> Instances:
        if self.postprocess is not None:
            return Instances(*(part.detach() for part in self.postprocess()))
        scores = self.logits.sigmoid()
        rows, labels = torch.nonzero(scores > 0.05, as_tuple=True)
        boxes = self.boxes_of(rows, labels)
        scores = scores[rows, labels]
        keep = batched_nms(boxes, scores, labels, 0.5)[:100]
        return Instances(boxes[keep], labels[keep], scores[keep])


def softmax_odds(logits: Tensor, background: int) -> Tensor:
    """Return logits whose sigmoid is the softmax of these. A background in the last column is dropped."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    columns = torch.arange(logits.shape[-1], device=logits.device)
    best = logits.argmax(-1, keepdim=True) == columns
    # log(1 - p) loses all precision for the best class, which therefore sums the others directly.
    others = logits.masked_fill(best, -torch.inf).logsumexp(-1, keepdim=True)
    log_p = logits.log_softmax(-1).masked_fill(best, -1)
    odds = torch.where(best, logits - others, log_p - torch.log1p(-log_p.exp()))
    if background in (-1, len(columns) - 1):
        return odds[..., :-1]
    return odds.masked_fill(columns == background % len(columns), NEVER)
