"""The protocol between a detector and everything else."""

import copy
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robust_det.core.candidates import NEVER, Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, ImageBatch
from robust_det.core.shapes import IouType
from robust_det.objectives.similarity import shape_losses
from robust_det.objectives.terms import overlap

Capability = Literal["detect", "candidates", "losses", "features"]

_NO_GRADIENTS = (
    "Without gradients, use --attack square, guided, auto, transfer, spatial:steps=0 or "
    "color:steps=0, or craft the attack on a --source-model. For gradients, write candidates() in an Adapter."
)
_NO_CANDIDATES = (
    "Candidates are the boxes and logits before NMS: write candidates() in a robust_det.Adapter "
    "(docs/extend.md). Without them, use --attack pgd or fgsm if the model has a training loss. Any "
    "model supports --attack square, guided, auto, spatial:steps=0, color:steps=0, and any --source-model."
)
FIXES: dict[Capability, str] = {
    "detect": "A classifier can only be a --source-model, and an adapter needs candidates() or detect().",
    "candidates": _NO_CANDIDATES,
    "losses": _NO_GRADIENTS,
    "features": "Use a model of a built-in family, or write features() in its adapter.",
}


class Adapter:
    """The interface to one detector. Subclass it and write `candidates`; the rest has defaults.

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
    """The keys that `losses` returns, if they are known in advance."""
    max_detections: int | None = None
    """The maximum number of detections per image, if it is known."""
    nms_iou: float | None = 0.5
    """The IoU above which its NMS suppresses a box, or None for a model without NMS."""
    through_proposals = False
    """Set on an attack's copy: a two-stage model's gradient also follows its proposals."""
    skips_preprocessing = False
    """Set on an attack's copy: the gradient treats the user's preprocessing as the identity."""
    iou_types: Sequence[IouType] | None = None
    """Which of "segm" and "keypoints" the model predicts, or None if only a call can show that."""
    with_shapes: Sequence[IouType] = ()
    """Set on a copy: the IoU types that `detect` is asked for. It may skip the others."""
    encodes_masks = False
    """Set on a copy for a run: `detect` may give `shapes` in place of full-sized masks."""
    takes_half_precision = True
    """Whether its gradients may be taken in bfloat16 or float16."""
    withheld: frozenset[Capability] = frozenset()
    """The capabilities that the class implements but this model does not support."""

    notes: Sequence[str] = ()
    """Sentences on how the model is scored, which reports print beside the figures."""

    def __init__(self, model: nn.Module, classes: Sequence[str | None] | int) -> None:
        self.model = model
        self.classes = None if isinstance(classes, int) else list(classes)
        self._count = classes if isinstance(classes, int) else len(classes)

    @property
    def labels(self) -> range:
        return range(self.first_label, self._count)

    @property
    def channels(self) -> set[int]:
        """The numbers of channels that an image may have: RGB's, and the first convolution's."""
        conv = first_conv(self.model)
        return {3} if conv is None else {3, conv.in_channels}

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        """Run the inference path on (3, H, W) RGB images in [0, 1] that share one `batch_key`."""
        raise NotImplementedError(f"{type(self).__name__} must define candidates(self, images)")

    def candidate_batch(self, images: ImageBatch) -> CandidateBatch:
        """Return `candidates` as padded tensors. Override it to avoid a loop over the images."""
        return CandidateBatch.of(self.candidates(images.each()))

    def detect(self, images: list[Tensor]) -> list[Instances]:
        """Return the model's own detections. For a model without gradients, write only this method."""
        results = self.candidates(images)
        # A threshold would drop NaN scores, and the model would seem to have found nothing.
        if torch.stack(
            [
                candidates.logits.isnan().any() | candidates.boxes.isnan().any()
                for candidates in results
            ]
        ).any():
            raise ValueError("the model's scores or boxes hold NaN; check its weights")
        detections = [candidates.detections() for candidates in results]
        if not self.with_shapes:
            return detections
        return list(map(Candidates.with_shapes, results, detections))

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        """Return each image's (C, H, W) feature maps at the backbone's stages, for the `transfer` attack."""
        raise NotImplementedError(f"{type(self).__name__} does not define features(self, images)")

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        """Return each image's named training losses. The default is for a model without its own."""
        return [plain_losses(*pair) for pair in zip(self.candidates(images), targets, strict=True)]

    def asked_for(self, names: Sequence[str]) -> "Adapter":
        """Return the adapter to use on data with these classes. An open-vocabulary model adopts them."""
        return self

    def running(self, model: nn.Module) -> "Adapter":
        """Return a copy of the adapter that runs `model`, a copy of its own model."""
        adapter = copy.copy(self)
        adapter.model = model
        return adapter

    def undefended(self) -> "Adapter":
        """Return the adapter of the detector inside the user's code, or itself if there is none."""
        return self

    def rename(self, classes: Sequence[str | None]) -> None:
        """Set the class names after the head has been replaced."""
        self.classes = list(classes)
        if "_count" in vars(self):
            self._count = len(classes)

    def in_backbone(self, name: str) -> bool:
        """Check by its name whether a weight is the backbone's. A feature pyramid is not."""
        parts = name.split(".")
        return not {"backbone", "vit"}.isdisjoint(parts) and "fpn" not in parts

    def resize(self, image: Tensor) -> Tensor:
        """Apply the model's own resize. Call it from `candidates` to support the resized threat model."""
        return image

    def batch_key(self, height: int, width: int) -> Hashable:
        """Return a key for the image size. Images with equal keys share a batch, so they must pad alike."""
        return height, width


def first_conv(network: nn.Module) -> nn.Conv2d | None:
    return next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)


def capabilities_of(adapter: Adapter) -> frozenset[Capability]:
    """Return the methods that the adapter overrides, and those that follow from `candidates`."""
    implemented: set[Capability] = {
        name for name in FIXES if getattr(type(adapter), name) is not getattr(Adapter, name)
    }
    if "candidates" in implemented:
        implemented |= {"detect", "losses"}
    return frozenset(implemented) - adapter.withheld


def plain_losses(candidates: Candidates, target: Instances) -> dict[str, Tensor]:
    """Return cross-entropy and L1 losses, with each candidate assigned to the object it overlaps most."""
    wanted_scores = torch.zeros_like(candidates.logits)
    regression = candidates.boxes.sum() * 0
    of_shapes = {}
    if len(target):
        rows, objects = assigned(candidates, target)
        of_shapes = shape_losses(candidates, target, rows, objects)
        labels = target.labels[objects]
        boxes = target.boxes[objects]
        wanted_scores[rows, labels] = 1
        sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        regression = ((candidates.boxes_of(rows, labels) - boxes).abs() / sides).sum()
    count = wanted_scores.sum().clamp(min=1)
    classification = F.binary_cross_entropy_with_logits(
        candidates.logits, wanted_scores, reduction="sum"
    )
    return {
        "classification": classification / count,
        "bbox_regression": regression / count,
    } | of_shapes


@torch.no_grad()
def assigned(candidates: Candidates, target: Instances) -> tuple[Tensor, Tensor]:
    """Return the rows of the candidates that lie on an object, and those objects.

    An object takes the candidates with an IoU of 0.5 or more, or else the one that overlaps it most.
    """
    boxes = candidates.boxes
    if boxes.ndim == 3:  # a box for each class
        boxes = boxes.transpose(0, 1)[target.labels]
    iou = overlap(boxes, target.boxes[:, None])
    has_objects_class = candidates.logits.T[target.labels] > NEVER / 2
    iou = iou * has_objects_class
    least_iou = iou.amax(1, keepdim=True).clamp(min=1e-6, max=0.5)
    best_iou, objects = (iou * (iou >= least_iou)).max(0)
    rows = best_iou.nonzero()[:, 0]
    return rows, objects[rows]


def by_image(stages: Iterable[Tensor]) -> list[list[Tensor]]:
    """Regroup one (B, C, H, W) tensor per stage into one list of feature maps per image."""
    return [list(maps) for maps in zip(*stages, strict=True)]
