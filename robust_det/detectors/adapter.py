"""The protocol between a detector and everything else."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou

from robust_det.core.candidates import Candidates
from robust_det.core.targets import Target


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
        iou = torch.cat(
            [box_iou(b[None], candidates.boxes_of(everyone, c).detach()) for b, c in pairs]
        )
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
