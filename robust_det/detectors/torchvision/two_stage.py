"""torchvision's Faster, Mask and Keypoint R-CNN."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign

from robust_det.core.candidates import NEVER, Candidates, softmax_odds
from robust_det.core.instances import Instances
from robust_det.core.padded import (
    CandidateBatch,
    ImageBatch,
    InstanceBatch,
    at_least_float32,
    stack,
)
from robust_det.core.randomness import kept_torch_state
from robust_det.core.shapes import SHAPE_NAMES
from robust_det.detectors.boxes import (
    Sizes,
    clip,
    decode,
    rescale,
    suppressed,
    wide_enough,
)
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.torchvision.base import (
    TorchvisionAdapter,
    named,
    resized_targets,
)
from robust_det.detectors.torchvision.region_gradient import FollowRegions
from robust_det.detectors.torchvision.regions import (
    FirstStage,
    pool_regions,
)
from robust_det.detectors.torchvision.shapes import ShapeHeads
from robust_det.detectors.transform import scale_boxes
from robust_det.detectors.wrappers.observer import Observer
from robust_det.detectors.wrappers.user_code import intercepted, patched

_LEAST_SIDE = 1e-2  # of a detection, in torchvision
# For how many candidates an objective runs the heads, which cost much for each.
_MOST_MASKS = 32
_MOST_POSES = 12


class _Sample(NamedTuple):
    """The regions of one image that the second stage is trained on, with their targets as torchvision lists them."""

    regions: Tensor
    labels: list[Tensor]
    deltas: list[Tensor]
    objects: Tensor


class TwoStageAdapter(TorchvisionAdapter):
    architecture = GeneralizedRCNN
    names = named("*rcnn*")
    first_label = 1
    loss_names = ("loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg")

    @property
    def labels(self) -> range:
        predictor = self.model.roi_heads.box_predictor
        if not hasattr(predictor, "cls_score") and self.classes is None:
            raise ValueError(
                "cannot read the class count from this box predictor; pass classes=[...]"
            )
        count = predictor.cls_score.out_features if self.classes is None else len(self.classes)
        return range(1, count)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        batch = self._inputs(images)
        features = self._features(batch)
        first = FirstStage.run(self._rpn(training=True), batch, features, cached=False)
        losses, samples = self._losses(first, features, resized_targets(targets, images, batch))
        for index, (sample, target) in enumerate(zip(samples, targets, strict=True)):
            sizes = batch.image_sizes[index], images[index].shape[1:]
            heads = ShapeHeads(self.model.roi_heads, features, index, *sizes)
            for kind in target.iou_types:
                if kind in (self.iou_types or ()):
                    is_object = sample.labels[0] > 0
                    matched = sample.regions[is_object], sample.objects[is_object]
                    losses[index][f"loss_{SHAPE_NAMES[kind]}"] = heads.loss(kind, *matched, target)
        return losses

    def _losses(
        self, first: FirstStage, features: dict[str, Tensor], targets: list[dict[str, Tensor]]
    ) -> tuple[list[dict[str, Tensor]], list[_Sample]]:
        """Return torchvision's four losses for each image, with the second stage run on all at once."""
        heads = copy.copy(self.model.roi_heads)
        heads.check_targets = lambda targets: None  # it would ask Mask R-CNN's targets for masks
        rpn_losses = []
        samples = []
        for index, proposals in enumerate(first.stock_proposals()):
            # Every image samples from the same state, so the rest of the batch does not matter.
            with kept_torch_state(proposals.device):
                rpn_losses.append(first.losses(index, targets[index]))
                (regions,), (objects,), labels, deltas = heads.select_training_samples(
                    [proposals], [targets[index]]
                )
            samples.append(_Sample(regions, labels, deltas, objects))

        counts = [len(sample.regions) for sample in samples]
        logits, deltas = self._classify(
            first.sizes, features, [sample.regions for sample in samples]
        )
        outputs = zip(logits.split(counts), deltas.split(counts), strict=True)
        losses = []
        for output, sample, rpn_loss in zip(outputs, samples, rpn_losses, strict=True):
            box_loss = fastrcnn_loss(*output, sample.labels, sample.deltas)
            losses.append(dict(zip(self.loss_names, (*box_loss, *rpn_loss), strict=True)))
        return losses, samples

    def replace_head(self, change: Relabelling) -> None:
        heads = self.model.roi_heads
        if not hasattr(heads.box_predictor, "cls_score"):
            raise NotImplementedError
        change.apply([heads.box_predictor.cls_score])
        change.apply([heads.box_predictor.bbox_pred], each=4)
        masks = getattr(heads.mask_predictor, "mask_fcn_logits", None)
        if masks is not None and masks.out_channels == change.old_count:
            change.apply([masks])

    def _rebuilt(self) -> list[nn.Module]:
        rpn = self.model.rpn
        return [rpn, getattr(rpn, "anchor_generator", rpn), self.model.roi_heads]

    @contextmanager
    def _observed_heads(self, observer: Observer) -> Iterator[None]:
        heads = self.model.roi_heads

        def postprocess(stock: Callable, logits: Tensor, deltas: Tensor, *rest: object) -> object:
            observer.check_finite(logits, deltas)
            boxes, scores, labels = stock(logits, deltas, *rest)
            observer.report(torch.cat(scores), torch.cat(labels))
            return boxes, scores, labels

        # The pooling layer caches the scales of the first image that it sees. Patching them with
        # their present values puts those back when the block ends.
        pool = vars(heads.box_roi_pool)
        scales = {name: pool[name] for name in ("scales", "map_levels") if name in pool}
        with (
            patched(heads.box_roi_pool, **scales),
            intercepted(heads, "postprocess_detections", postprocess),
        ):
            yield

    def _candidates(self, images: ImageBatch, breaks_ties_alike: bool) -> CandidateBatch:
        batch = self._batched_inputs(images)
        originals = [shape[1:] for shape in images.shapes]
        features = self._features(batch)
        sizes = batch.image_sizes
        first = FirstStage.run(self._rpn(training=False), batch, features, cached=True)
        if breaks_ties_alike:
            per_image = first.stock_proposals()
            proposals = stack(per_image)
            counts = torch.tensor([*map(len, per_image)], device=proposals.device)
        else:
            proposals, counts = first.batched_proposals(self.through_proposals)
        class_logits, deltas = self._classify(sizes, features, proposals)
        class_logits = class_logits.unflatten(0, proposals.shape[:2])
        deltas = deltas.unflatten(0, proposals.shape[:2])

        is_padding = torch.arange(proposals.shape[1], device=counts.device) >= counts[:, None]
        logits = softmax_odds(class_logits, background=0).masked_fill(is_padding[..., None], NEVER)
        decoded = decode(self.model.roi_heads.box_coder, deltas, proposals)
        resized_boxes = clip(decoded.unflatten(2, (-1, 4)), sizes)
        boxes = rescale(resized_boxes, sizes, originals)

        def each() -> list[Candidates]:
            results = []
            for row, count in enumerate(counts.tolist()):
                outputs = class_logits[row, :count], deltas[row, :count], proposals[row, :count]
                postprocess = partial(self._postprocess, *outputs, sizes[row], originals[row])
                candidates = Candidates(boxes[row, :count], logits[row, :count], postprocess)
                heads = ShapeHeads(self.model.roi_heads, features, row, sizes[row], originals[row])
                if "segm" in (self.iou_types or ()):
                    candidates.masks = partial(heads.masks, resized_boxes[row])
                    candidates.most_shapes = _MOST_MASKS
                if "keypoints" in (self.iou_types or ()):
                    candidates.keypoints = partial(heads.keypoints, resized_boxes[row])
                    candidates.most_shapes = _MOST_POSES
                results.append(candidates)
            return results

        return CandidateBatch(
            boxes, logits, each, partial(self._detections, boxes, logits, resized_boxes)
        )

    def _rpn(self, training: bool) -> RegionProposalNetwork:
        rpn = copy.copy(self.model.rpn)
        rpn.training = training  # picks the number of proposals; the layers keep their mode
        return rpn

    def _classify(
        self, sizes: Sizes, features: dict[str, Tensor], regions: Tensor | list[Tensor]
    ) -> list[Tensor]:
        """Return the class logits and box deltas of all images' regions."""
        heads = self.model.roi_heads
        pool = copy.copy(heads.box_roi_pool)  # it would keep the first image's scales
        has_hooks = pool._forward_hooks or pool._forward_pre_hooks
        if not isinstance(regions, Tensor):  # the training loss's samples, in a list
            pooled = pool(features, regions, sizes)
        elif type(pool) is MultiScaleRoIAlign and not has_hooks:  # padded proposals
            pooled = pool_regions(pool, features, regions.detach(), sizes)
        else:
            pooled = pool(features, list(regions.detach()), sizes)
        if isinstance(regions, Tensor) and regions.requires_grad:
            pooled = FollowRegions.apply(pooled, regions.flatten(0, 1))
        return [at_least_float32(output) for output in heads.box_predictor(heads.box_head(pooled))]

    def _detections(self, boxes: Tensor, logits: Tensor, resized: Tensor) -> InstanceBatch:
        """Return the same detections as `_postprocess`, for the whole batch at once."""
        heads = self.model.roi_heads
        labels = torch.arange(logits.shape[2], device=logits.device).expand_as(logits)
        pairs = InstanceBatch(boxes.flatten(1, 2), labels.flatten(1), logits.sigmoid().flatten(1))
        is_wide = wide_enough(resized, _LEAST_SIDE).flatten(1)
        allowed = (pairs.scores > max(heads.score_thresh, 0)) & is_wide
        return suppressed(pairs, allowed, heads.nms_thresh, heads.detections_per_img)

    def _postprocess(
        self,
        logits: Tensor,
        deltas: Tensor,
        regions: Tensor,
        size: Sequence[int],
        original: Sequence[int],
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.model.roi_heads
        (boxes,), (scores,), (labels,) = heads.postprocess_detections(
            logits, deltas, [regions], [size]
        )
        return scale_boxes(boxes, size, original), labels, scores
