"""torchvision's Faster, Mask and Keypoint R-CNN. Only the box branch runs."""

import copy
from functools import partial
from typing import Any

from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import clip_boxes_to_image

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.randomness import kept_torch_state
from robust_det.core.registry import FAMILIES
from robust_det.detectors.torchvision_base import (
    TorchvisionAdapter,
    at_least_float32,
    named,
    resized_targets,
)
from robust_det.detectors.transform import scale_boxes


@FAMILIES.register("rcnn")
class TwoStageAdapter(TorchvisionAdapter):
    architecture, names = GeneralizedRCNN, named("*rcnn*")
    first_label = 1
    loss_names = ("loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg")

    @property
    def labels(self) -> range:
        predictor = self.model.roi_heads.box_predictor
        if not hasattr(predictor, "cls_score") and self.classes is None:
            raise ValueError(
                "cannot read the class count from this box predictor; pass classes=[...]"
            )
        return range(
            1, predictor.cls_score.out_features if self.classes is None else len(self.classes)
        )

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        batch, features = self._features(images)
        proposals, *_ = self._propose(batch, features, training=False)
        outputs = self._classify(batch, features, proposals)
        found = []
        for image, size, regions, (logits, deltas) in zip(
            images, batch.image_sizes, proposals, outputs, strict=True
        ):
            boxes = self.model.roi_heads.box_coder.decode_single(deltas, regions)
            boxes = clip_boxes_to_image(boxes.reshape(*logits.shape, 4), size)
            postprocess = partial(self._postprocess, logits, deltas, regions, size, image.shape[1:])
            boxes = scale_boxes(boxes, size, image.shape[1:])
            found.append(Candidates.from_softmax(boxes, logits, 0, postprocess))
        return found

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        batch, features = self._features(images)
        proposals, anchors, objectness, deltas = self._propose(batch, features, training=True)
        rpn, heads = self.model.rpn, copy.copy(self.model.roi_heads)
        heads.check_targets = lambda targets: None  # it would ask Mask R-CNN's targets for masks
        rpn_losses, samples = [], []
        for i, target in enumerate(resized_targets(targets, images, batch)):
            # Every image samples from the same state, so its batch mates do not matter.
            with kept_torch_state(batch.tensors.device):
                labels, matched = rpn.assign_targets_to_anchors([anchors[i]], [target])
                wanted = rpn.box_coder.encode(matched, [anchors[i]])
                rpn_losses.append(rpn.compute_loss(objectness[i], deltas[i], labels, wanted))
                samples.append(heads.select_training_samples([proposals[i]], [target]))
        outputs = self._classify(batch, features, [regions for (regions,), *_ in samples])
        return [
            dict(
                zip(
                    self.loss_names,
                    (*fastrcnn_loss(*output, labels, wanted), *rpn_loss),
                    strict=True,
                )
            )
            for output, (_, _, labels, wanted), rpn_loss in zip(
                outputs, samples, rpn_losses, strict=True
            )
        ]

    def _propose(
        self, batch: ImageList, features: dict[str, Tensor], training: bool
    ) -> tuple[Any, ...]:
        rpn = copy.copy(self.model.rpn)
        rpn.training = training  # picks the number of proposals; the layers keep their mode
        maps, count = list(features.values()), len(batch.image_sizes)
        objectness, deltas = rpn.head(maps)
        anchors = rpn.anchor_generator(batch, [at_least_float32(level[:, :0]) for level in maps])
        per_level = [level[0].numel() for level in objectness]
        objectness, deltas = map(at_least_float32, concat_box_prediction_layers(objectness, deltas))
        boxes = rpn.box_coder.decode(deltas.detach(), anchors).view(count, -1, 4)
        proposals, _ = rpn.filter_proposals(boxes, objectness, batch.image_sizes, per_level)
        return proposals, anchors, objectness.view(count, -1), deltas.view(count, -1, 4)

    def _classify(
        self, batch: ImageList, features: dict[str, Tensor], regions: list[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        heads = self.model.roi_heads
        pool = copy.copy(
            heads.box_roi_pool
        )  # it would keep the scales of the first image that it sees
        outputs = heads.box_predictor(heads.box_head(pool(features, regions, batch.image_sizes)))
        logits, deltas = (
            at_least_float32(output).split([len(r) for r in regions]) for output in outputs
        )
        return list(zip(logits, deltas, strict=True))

    def _postprocess(
        self,
        logits: Tensor,
        deltas: Tensor,
        regions: Tensor,
        size: tuple[int, ...],
        original: tuple[int, ...],
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.model.roi_heads
        (boxes,), (scores,), (labels,) = heads.postprocess_detections(
            logits, deltas, [regions], [size]
        )
        return scale_boxes(boxes, size, original), labels, scores
