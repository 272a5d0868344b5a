"""The protocol between a detector and everything else."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_iou

from robust_det.targets import Detections, Target

NEVER = -1e4
"""The logit of a column that the model never reports. Finite, so that sums and gradients stay so."""


@dataclass
class Candidates:
    """One image's boxes and class logits before thresholding and NMS, attached to the graph.

    `boxes` is (N, 4), or (N, C, 4) with a box for each class, as xyxy in the pixels of the image given.
    `logits` is (N, C): column c belongs to label c, and its sigmoid is the model's score.
    `postprocess` returns the model's own (boxes, labels, scores). Without it, they are the 100 best
    pairs that score over 0.05 and survive NMS at IoU 0.5 within each class.
    """

    boxes: Tensor
    logits: Tensor
    postprocess: Callable[[], Sequence[Tensor]] | None = None

    @classmethod
    def from_softmax(
        cls, boxes: Tensor, logits: Tensor, background: int, postprocess: Callable[[], Sequence[Tensor]] | None = None
    ) -> "Candidates":
        """For a model whose scores are a softmax over the classes and a background column."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        best = F.one_hot(logits.argmax(1), logits.shape[1]).bool()
        # log(1 - p) loses all precision for the best class, which therefore sums the others directly.
        others = logits.masked_fill(best, -torch.inf).logsumexp(1, keepdim=True)
        log_p = logits.log_softmax(1).masked_fill(best, -1)
        odds = torch.where(best, logits - others, log_p - torch.log1p(-log_p.exp()))
        if background in (-1, logits.shape[1] - 1):
            return cls(boxes, odds[:, :-1], postprocess)
        return cls(boxes, odds.index_fill(1, torch.tensor([background], device=odds.device), NEVER), postprocess)

    def boxes_of(self, rows: Tensor | slice, labels: Tensor | int) -> Tensor:
        return self.boxes[rows] if self.boxes.ndim == 2 else self.boxes[rows, labels]

    @torch.no_grad()
    def detections(self) -> Detections:
        if self.postprocess is not None:
            return Detections(*(part.detach() for part in self.postprocess()))
        scores = self.logits.sigmoid()
        rows, labels = torch.nonzero(scores > 0.05, as_tuple=True)
        boxes, scores = self.boxes_of(rows, labels), scores[rows, labels]
        keep = batched_nms(boxes, scores, labels, 0.5)[:100]
        return Detections(boxes[keep], labels[keep], scores[keep])


class Adapter:
    """Subclass this and write `candidates`; the rest has defaults.

    Reach the network through `self.model` alone: attacks run on a copy of the adapter whose `model` is
    a frozen twin on the right device. `classes` holds a name for each label (None for an unused one),
    or is the number of labels.
    """

    first_label = 0
    """Labels below this one are background."""
    loss_names: tuple[str, ...] | None = None
    """The keys that `losses` returns, where they are known beforehand."""

    def __init__(self, model: nn.Module, classes: Sequence[str | None] | int) -> None:
        self.model = model
        self.classes = None if isinstance(classes, int) else list(classes)
        self._count = classes if isinstance(classes, int) else len(classes)

    @property
    def labels(self) -> range:
        return range(self.first_label, self._count)

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        """Run the inference path on (3, H, W) RGB images in [0, 1] that share one `batch_key`."""
        raise NotImplementedError(f"{type(self).__name__} must define candidates(self, images)")

    def losses(self, images: list[Tensor], targets: list[Target]) -> list[dict[str, Tensor]]:
        """Each image's named training losses. The default stands in for a model that brings none."""
        return [_plain_losses(*pair) for pair in zip(self.candidates(images), targets, strict=True)]

    def resize(self, image: Tensor) -> Tensor:
        """The model's own resize. Call it from `candidates` to support the resized threat model."""
        return image

    def batch_key(self, height: int, width: int) -> Hashable:
        """Images may share a batch when their keys are equal, which must mean equal padding."""
        return height, width


def _plain_losses(candidates: Candidates, target: Target) -> dict[str, Tensor]:
    """Cross-entropy and L1, with each candidate assigned to the object that it overlaps most."""
    wanted = torch.zeros_like(candidates.logits)
    regression = candidates.boxes.sum() * 0
    if len(target):
        everyone = slice(None)
        pairs = zip(target.boxes, target.labels, strict=True)
        iou = torch.cat([box_iou(b[None], candidates.boxes_of(everyone, c).detach()) for b, c in pairs])
        enough = iou.amax(1, keepdim=True).clamp(min=1e-6, max=0.5)
        overlap, objects = (iou * (iou >= enough)).max(0)
        rows = overlap.nonzero()[:, 0]
        labels, boxes = target.labels[objects[rows]], target.boxes[objects[rows]]
        wanted[rows, labels] = 1
        sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        regression = ((candidates.boxes_of(rows, labels) - boxes).abs() / sizes).sum()
    count = wanted.sum().clamp(min=1)
    classification = F.binary_cross_entropy_with_logits(candidates.logits, wanted, reduction="sum")
    return {"classification": classification / count, "bbox_regression": regression / count}
