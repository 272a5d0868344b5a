"""The protocol between a detector and everything else."""

from collections.abc import Hashable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, ImageBatch

Capability = Literal["detect", "candidates", "losses", "features"]

_ONLY_ASK = (
    "Without gradients, use --attack square, auto, spatial:steps=0 or color:steps=0; or "
    "--attack transfer with --source-model. For gradients, write candidates() in an Adapter."
)
MENDS: dict[Capability, str] = {
    "detect": "Write candidates() or detect() in its adapter.",
    "candidates": _ONLY_ASK,
    "losses": _ONLY_ASK,
    "features": "Use a model of a built-in family, or write features() in its adapter.",
}


class Adapter:
    """Subclass this and write `candidates`; the rest has defaults.

    Reach the network through `self.model` alone: attacks run on a copy of the adapter whose
    `model` is a frozen copy on the right device.

    Args:
        model: the network.
        classes: a name for each label (None for an unused one), or the number of labels.

    Examples:
        >>> class Mine(Adapter):
        ...     def candidates(self, images):
        ...         boxes, logits = self.model(torch.stack(images))
        ...         return [Candidates(*pair) for pair in zip(boxes, logits)]
    """

    first_label = 0
    """Labels below this one are background."""
    loss_names: tuple[str, ...] | None = None
    """The keys that `losses` returns, where they are known beforehand."""
    max_detections: int | None = None
    """The most detections that the model reports for an image, where that is known."""
    nms_iou: float | None = 0.5
    """The IoU above which its NMS suppresses a box, or None for a model without NMS."""
    through_proposals = False
    """Set on an attack's copy: a two-stage model's gradient also follows its proposals."""
    notes: Sequence[str] = ()
    """Sentences on how the model is scored, which stand beside every figure."""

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

    def candidate_batch(self, images: ImageBatch) -> CandidateBatch:
        """`candidates` as padded tensors. Writing it directly saves the work for each image."""
        return CandidateBatch.of(self.candidates(images.each()))

    def detect(self, images: list[Tensor]) -> list[Instances]:
        """The model's own detections. Write this alone for a model that has no gradients."""
        found = self.candidates(images)
        # A threshold would drop NaN scores, and the model would seem to have found nothing.
        if torch.stack(
            [each.logits.isnan().any() | each.boxes.isnan().any() for each in found]
        ).any():
            raise ValueError("the model's scores or boxes hold NaN; check its weights")
        return [each.detections() for each in found]

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        """Each image's maps at the stages of the backbone, as (C, H, W). `transfer` needs them."""
        raise NotImplementedError(f"{type(self).__name__} does not define features(self, images)")

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        """Each image's named training losses. The default stands in for a model that brings none."""
        return [_plain_losses(*pair) for pair in zip(self.candidates(images), targets, strict=True)]

    def asked_for(self, names: Sequence[str]) -> "Adapter":
        """The adapter to score on data with these classes. An open vocabulary takes them up."""
        return self

    def resize(self, image: Tensor) -> Tensor:
        """The model's own resize. Call it from `candidates` to support the resized threat model."""
        return image

    def batch_key(self, height: int, width: int) -> Hashable:
        """Images may share a batch when their keys are equal, which must mean equal padding."""
        return height, width


def capabilities_of(adapter: Adapter) -> frozenset[Capability]:
    """The methods that it has written, and those that follow from `candidates`."""
    own = {name for name in MENDS if getattr(type(adapter), name) is not getattr(Adapter, name)}
    return frozenset(own | {"detect", "losses"} if "candidates" in own else own)


def _plain_losses(candidates: Candidates, target: Instances) -> dict[str, Tensor]:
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
