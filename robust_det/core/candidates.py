"""A detector's raw output before thresholding and NMS, which is the input of every objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from robust_det.core.instances import Instances

NEVER = -1e4
"""The logit of a column that the model never reports. It is finite, to keep sums and gradients finite."""


@dataclass
class Candidates:
    """One image's boxes and class logits before thresholding and NMS, attached to the graph.

    Args:
        boxes: (N, 4), or (N, C, 4) with a box for each class; xyxy in the pixels of the image.
        logits: (N, C). Column c belongs to label c, and its sigmoid is the model's score.
        postprocess: returns the model's own (boxes, labels, scores). Without it, they are the 100
            best pairs that score over 0.05 and survive NMS at IoU 0.5 within each class.

    Examples:
        >>> found = Candidates(torch.tensor([[0.0, 0, 8, 8]]), torch.tensor([[-5.0, 2.0]]))
        >>> found.detections().labels
        tensor([1])
    """

    boxes: Tensor
    logits: Tensor
    postprocess: Callable[[], Sequence[Tensor]] | None = None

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
