"""Limits the harm to a mask or keypoint head while the features below it are retrained.

Training has labels for boxes alone. So such a head learns to give, on each attacked image, what the
model gave on the clean image before training.
"""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robust_det.core.instances import Instances
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.fit import kept_modes
from robust_det.detectors.yolo import YoloAdapter

_ANCHORS_PER_OBJECT = 10  # as in Ultralytics' assigner
_YOLO_GAIN = 75  # ten times Ultralytics' gain on masks, which its box losses outweighed
_YOLO_STRIDE = 64  # the largest of any YOLO


class Distillation:
    """The loss of a model's mask and keypoint heads against a copy of the model as it is now."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._model = adapter.model
        self._teacher = copy.deepcopy(adapter.model).requires_grad_(False).eval()

    @classmethod
    def of(cls, adapter: Adapter) -> "Distillation | None":
        """Return the distillation of a torchvision R-CNN or a YOLO, if it has such a head."""
        has_head = _rcnn_heads(adapter.model) or _is_yolo_with_head(adapter)
        return cls(adapter) if has_head else None

    def __call__(
        self, clean: Sequence[Tensor], attacked: Sequence[Tensor], targets: Sequence[Instances]
    ) -> Tensor:
        image_loss: Callable[[Tensor, Tensor, Instances], Tensor]
        image_loss = self._rcnn_loss if _rcnn_heads(self._model) else self._yolo_loss
        total = clean[0].new_zeros(())
        with kept_modes(self._model):
            self._model.eval()  # so that this pass leaves batch norm's statistics alone
            for clean_image, attacked_image, target in zip(clean, attacked, targets, strict=True):
                if len(target):
                    total = total + image_loss(clean_image, attacked_image.detach(), target)
        return total / len(clean)

    def _rcnn_loss(self, clean: Tensor, attacked: Tensor, target: Instances) -> Tensor:
        wanted = _rcnn_logits(self._teacher, clean, target.boxes)
        logits = _rcnn_logits(self._model, attacked, target.boxes)
        losses = []
        if "mask" in logits:
            own_class = torch.arange(len(target), device=clean.device), target.labels
            masks = wanted["mask"][own_class].sigmoid()
            losses.append(F.binary_cross_entropy_with_logits(logits["mask"][own_class], masks))
        if "keypoint" in logits:
            heatmaps = wanted["keypoint"].flatten(2).flatten(0, 1).softmax(1)
            losses.append(F.cross_entropy(logits["keypoint"].flatten(2).flatten(0, 1), heatmaps))
        return torch.stack(losses).sum()

    def _yolo_loss(self, clean: Tensor, attacked: Tensor, target: Instances) -> Tensor:
        wanted = self._yolo_outputs(self._teacher, clean)
        outputs = self._yolo_outputs(self._model, attacked)
        scale = self._adapter.resize(clean).shape[2] / clean.shape[2]
        boxes = target.boxes * scale
        head = self._teacher.get_submodule("model")[-1]  # type: ignore[index]
        # Each object's anchors are those inside its box that the teacher scores highest.
        is_inside = _contain(boxes, *(head.anchors * head.strides))
        scores = wanted["scores"].amax(0).sigmoid() * is_inside
        anchors = scores.topk(min(_ANCHORS_PER_OBJECT, scores.shape[1])).indices
        weights = scores.gather(1, anchors)
        if "kpts" in outputs:
            differences = F.smooth_l1_loss(
                outputs["kpts"][:, anchors], wanted["kpts"][:, anchors], reduction="none", beta=0.1
            )
            losses = differences.mean(0)
        else:
            # The prototypes have twice the resolution of the finest feature map.
            losses = _mask_losses(outputs, wanted, anchors, boxes * 2 / head.stride[0])
        return _YOLO_GAIN * (losses * weights).sum() / weights.sum().clamp(min=1)

    def _yolo_outputs(self, model: nn.Module, image: Tensor) -> dict[str, Tensor]:
        """Return the head's raw outputs for one image, which is padded at its right and bottom."""
        resized = self._adapter.resize(image)
        padding = [0, -resized.shape[2] % _YOLO_STRIDE, 0, -resized.shape[1] % _YOLO_STRIDE]
        _, raw = model(F.pad(resized, padding, value=0.5)[None])
        raw = raw.get("one2one" if model.get_submodule("model")[-1].end2end else "one2many", raw)  # type: ignore[index]
        return {name: output[0] for name, output in raw.items() if isinstance(output, Tensor)}


def head_warnings(adapter: Adapter) -> list[str]:
    """Warn of a head that is only distilled, or that is out of reach inside a module of the user's."""
    if _rcnn_heads(adapter.model) or _is_yolo_with_head(adapter):
        return [
            "Only boxes have labels, so the mask or keypoint head learns from the starting model. "
            "It can still lose accuracy; score it before you deploy these weights."
        ]
    return [
        f"Only boxes are trained through your module, so the {head} head of {name} will no longer "
        "fit its backbone. To keep it, train that detector itself."
        for name, module in adapter.model.named_modules()
        for head in _rcnn_heads(module)
    ]


def _rcnn_heads(model: nn.Module) -> list[str]:
    heads = getattr(model, "roi_heads", None)
    return [name for name in ("mask", "keypoint") if getattr(heads, f"{name}_head", None)]


def _is_yolo_with_head(adapter: Adapter) -> bool:
    if not isinstance(adapter, YoloAdapter) or adapter.network is not adapter.model:
        return False
    head = adapter.network.model[-1]
    return hasattr(head, "proto") or hasattr(head, "kpt_shape")


def _rcnn_logits(model: nn.Module, image: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    """Return the logits of each mask and keypoint head for these boxes."""
    layer = model.get_submodule
    inputs, (resized,) = layer("transform")([image], [{"boxes": boxes}])
    features = layer("backbone")(inputs.tensors)
    if isinstance(features, Tensor):
        features = {"0": features}
    logits = {}
    for name in _rcnn_heads(model):
        pooled = layer(f"roi_heads.{name}_roi_pool")(
            features, [resized["boxes"]], inputs.image_sizes
        )
        logits[name] = layer(f"roi_heads.{name}_predictor")(layer(f"roi_heads.{name}_head")(pooled))
    return logits


def _mask_losses(
    outputs: dict[str, Tensor], wanted: dict[str, Tensor], anchors: Tensor, boxes: Tensor
) -> Tensor:
    """Return the cross-entropy of each anchor's mask within its box, which is in the prototypes' pixels."""

    def mask_logits(raw: dict[str, Tensor]) -> Tensor:
        return raw["mask_coefficient"].T[anchors] @ raw["proto"].flatten(1)

    sides = (torch.arange(size, device=boxes.device) + 0.5 for size in outputs["proto"].shape[1:])
    y, x = torch.cartesian_prod(*sides).T
    is_inside = _contain(boxes, x, y)[:, None]
    masks = mask_logits(wanted).sigmoid()
    losses = F.binary_cross_entropy_with_logits(mask_logits(outputs), masks, reduction="none")
    return (losses * is_inside).sum(2) / is_inside.sum(2).clamp(min=1)


def _contain(boxes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return whether each box holds each point, as a (boxes, points) mask."""
    left, top, right, bottom = boxes.T[..., None]
    return (x >= left) & (x < right) & (y >= top) & (y < bottom)
