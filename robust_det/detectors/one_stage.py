"""torchvision's RetinaNet, FCOS, SSD and SSDlite."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models import detection
from torchvision.ops import box_iou, clip_boxes_to_image

from robust_det.core.candidates import Candidates
from robust_det.core.targets import Target
from robust_det.detectors.torchvision_base import (
    TorchvisionAdapter,
    at_least_float32,
    named,
    resized_targets,
)
from robust_det.detectors.transform import scale_boxes


@dataclass
class _Heads:
    """One image's head outputs, each (1, anchors, ...), as the model's own methods take them."""

    outputs: dict[str, Tensor]
    anchors: Tensor
    per_level: list[int]
    size: tuple[int, ...]
    original: tuple[int, ...]


@FAMILIES.register("retinanet")
class RetinaNetAdapter(TorchvisionAdapter):
    architecture, names = detection.RetinaNet, named("retinanet*")
    may_skip_zero = True
    loss_names: tuple[str, ...] = ("classification", "bbox_regression")

    @property
    def labels(self) -> range:
        return range(self.model.head.classification_head.num_classes)

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        found = []
        for heads in self._heads(images)[1]:
            boxes = clip_boxes_to_image(self._decode(heads), heads.size)
            boxes = scale_boxes(boxes, heads.size, heads.original)
            found.append(self._candidates(boxes, heads.outputs, partial(self._postprocess, heads)))
        return found

    def losses(self, images: list[Tensor], targets: list[Target]) -> list[dict[str, Tensor]]:
        batch, heads = self._heads(images)
        return [
            self._loss(*pair)
            for pair in zip(heads, resized_targets(targets, images, batch), strict=True)
        ]

    def _heads(self, images: list[Tensor]) -> tuple[Any, list[_Heads]]:
        batch, features = self._features(images)
        maps = list(features.values())
        outputs = {name: at_least_float32(value) for name, value in self.model.head(maps).items()}
        anchors = self.model.anchor_generator(
            batch, [at_least_float32(level[:, :0]) for level in maps]
        )
        cells = [level.shape[2] * level.shape[3] for level in maps]
        per_level = [count * (len(anchors[0]) // sum(cells)) for count in cells]
        # Splitting a batch of one would copy the largest gradient for nothing.
        split = {
            name: value.split(1) if len(images) > 1 else [value] for name, value in outputs.items()
        }
        return batch, [
            _Heads(
                {name: split[name][i] for name in split},
                anchors[i],
                per_level,
                size,
                image.shape[1:],
            )
            for i, (image, size) in enumerate(zip(images, batch.image_sizes, strict=True))
        ]

    def _postprocess(self, heads: _Heads) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.model.postprocess_detections(
            *self._postprocess_arguments(heads), [heads.size]
        )
        return (
            scale_boxes(found["boxes"], heads.size, heads.original),
            found["labels"],
            found["scores"],
        )

    def _postprocess_arguments(self, heads: _Heads) -> tuple[Any, Any]:
        levels = {name: value.split(heads.per_level, 1) for name, value in heads.outputs.items()}
        return levels, [heads.anchors.split(heads.per_level)]

    def _decode(self, heads: _Heads) -> Tensor:
        return self.model.box_coder.decode_single(
            heads.outputs["bbox_regression"].squeeze(0), heads.anchors
        )

    def _candidates(
        self, boxes: Tensor, outputs: dict[str, Tensor], postprocess: Any
    ) -> Candidates:
        return Candidates(boxes, outputs["cls_logits"].squeeze(0), postprocess)

    def _loss(self, heads: _Heads, target: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.model.compute_loss([target], heads.outputs, [heads.anchors])


@FAMILIES.register("fcos")
class FCOSAdapter(RetinaNetAdapter):
    architecture, names = detection.FCOS, named("fcos*")
    loss_names = ("classification", "bbox_regression", "bbox_ctrness")

    def _decode(self, heads: _Heads) -> Tensor:
        return self.model.box_coder.decode(
            heads.outputs["bbox_regression"].squeeze(0), heads.anchors
        )

    def _candidates(
        self, boxes: Tensor, outputs: dict[str, Tensor], postprocess: Any
    ) -> Candidates:
        # The score is the geometric mean of the class's probability and the centredness.
        log_score = (
            F.logsigmoid(outputs["cls_logits"]) + F.logsigmoid(outputs["bbox_ctrness"])
        ).squeeze(0) / 2
        log_score = log_score.clamp(max=-1e-12)
        return Candidates(boxes, log_score - torch.log(-torch.expm1(log_score)), postprocess)

    def _loss(self, heads: _Heads, target: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.model.compute_loss([target], heads.outputs, [heads.anchors], heads.per_level)


@FAMILIES.register("ssd")
class SSDAdapter(RetinaNetAdapter):
    architecture, names = detection.ssd.SSD, named("ssd*")
    first_label = 1

    @property
    def labels(self) -> range:
        return range(1, self.model.head.classification_head.num_columns)

    def _postprocess_arguments(self, heads: _Heads) -> tuple[Any, Any]:
        return heads.outputs, [heads.anchors]

    def _candidates(
        self, boxes: Tensor, outputs: dict[str, Tensor], postprocess: Any
    ) -> Candidates:
        return Candidates.from_softmax(boxes, outputs["cls_logits"].squeeze(0), 0, postprocess)

    def _loss(self, heads: _Heads, target: dict[str, Tensor]) -> dict[str, Tensor]:
        matched = torch.full_like(heads.anchors[:, 0], -1, dtype=torch.int64)
        if len(target["boxes"]):
            matched = self.model.proposal_matcher(box_iou(target["boxes"], heads.anchors))
        return self.model.compute_loss([target], heads.outputs, [heads.anchors], [matched])
