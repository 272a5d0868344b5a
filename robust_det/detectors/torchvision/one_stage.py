"""torchvision's RetinaNet, FCOS, SSD and SSDlite."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from robust_det.core.candidates import Candidates, softmax_odds
from robust_det.core.instances import Instances
from robust_det.core.padded import (
    CandidateBatch,
    ImageBatch,
    InstanceBatch,
    at_least_float32,
    take,
    top_pairs,
    unbind,
)
from robust_det.detectors.boxes import (
    Sizes,
    anchors_of,
    clip,
    decode,
    rescale,
    suppressed,
)
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.torchvision.base import (
    TorchvisionAdapter,
    named,
    resized_targets,
)
from robust_det.detectors.transform import scale_boxes
from robust_det.detectors.wrappers.observer import Observer
from robust_det.detectors.wrappers.user_code import intercepted


@dataclass
class _Heads:
    """The head's outputs and the anchors, each (images, anchors, ...).

    The logits are so many that they stay in the network's precision until some are picked.
    """

    outputs: dict[str, Tensor]
    anchors: Tensor
    per_level: list[int]

    def each(self) -> list["_Heads"]:
        """Split into batches of one image, as the model's own methods take them."""
        split = {name: unbind(at_least_float32(value)) for name, value in self.outputs.items()}
        return [
            _Heads({name: split[name][i][None] for name in split}, anchors, self.per_level)
            for i, anchors in enumerate(self.anchors.split(1))
        ]


class RetinaNetAdapter(TorchvisionAdapter):
    architecture = detection.RetinaNet
    names = named("retinanet*")
    may_skip_zero = True
    loss_names: tuple[str, ...] = ("classification", "bbox_regression")

    @property
    def labels(self) -> range:
        return range(self.model.head.classification_head.num_classes)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        batch = self._inputs(images)
        heads = self._heads(batch, caches_anchors=False).each()
        return list(map(self._loss, heads, resized_targets(targets, images, batch)))

    def replace_head(self, change: Relabelling) -> None:
        head = self.model.head.classification_head
        change.apply([head.cls_logits])
        head.num_classes = len(change.sources)

    def _rebuilt(self) -> list[nn.Module]:
        return [self.model.anchor_generator]

    def _observed_heads(self, observer: Observer) -> AbstractContextManager[None]:
        def postprocess(stock: Callable, outputs: dict, anchors: list, sizes: Sizes) -> list[dict]:
            observer.check_finite(*tree_leaves(outputs))
            results = stock(outputs, anchors, sizes)
            for result in results:
                observer.report(result["scores"], result["labels"])
            return results

        return intercepted(self.model, "postprocess_detections", postprocess)

    def _candidates(self, images: ImageBatch, breaks_ties_alike: bool) -> CandidateBatch:
        batch = self._batched_inputs(images)
        originals = [shape[1:] for shape in images.shapes]
        heads = self._heads(batch, caches_anchors=True)
        sizes = batch.image_sizes
        deltas = at_least_float32(heads.outputs["bbox_regression"])
        boxes = decode(self.model.box_coder, deltas, heads.anchors)
        boxes = rescale(clip(boxes, sizes), sizes, originals)
        logits = self._logits(heads.outputs)

        def each() -> list[Candidates]:
            rows = zip(heads.each(), sizes, originals, strict=True)
            postprocessors = [partial(self._postprocess, *row) for row in rows]
            return list(
                map(Candidates, unbind(boxes), unbind(at_least_float32(logits)), postprocessors)
            )

        return CandidateBatch(
            boxes, logits, each, partial(self._detections, boxes, logits, heads.per_level)
        )

    def _heads(self, batch: ImageList, caches_anchors: bool) -> _Heads:
        maps = list(self._features(batch).values())
        outputs = self.model.head(maps)
        anchors = anchors_of(self.model.anchor_generator, batch, maps, cached=caches_anchors)
        cell_counts = [level.shape[2] * level.shape[3] for level in maps]
        anchors_per_cell = anchors.shape[1] // sum(cell_counts)
        per_level = [count * anchors_per_cell for count in cell_counts]
        return _Heads(outputs, anchors, per_level)

    def _detections(self, boxes: Tensor, logits: Tensor, per_level: list[int]) -> InstanceBatch:
        """Return the same detections as `_postprocess`, for the whole batch at once."""
        model = self.model
        (rows, labels) = self._shortlist(logits, per_level)
        scores = at_least_float32(take(logits, rows, labels)).sigmoid()
        shortlisted = InstanceBatch(take(boxes, rows), labels, scores)
        allowed = (shortlisted.scores > model.score_thresh) & (labels >= self.first_label)
        return suppressed(shortlisted, allowed, model.nms_thresh, model.detections_per_img)

    def _shortlist(self, logits: Tensor, per_level: list[int]) -> tuple[Tensor, Tensor]:
        """Return the rows and labels of each level's top scores."""
        rows = []
        labels = []
        starts = accumulate(per_level, initial=0)
        for start, level in zip(starts, logits.split(per_level, 1), strict=False):
            level_rows, level_labels = top_pairs(level, self.model.topk_candidates)
            rows.append(start + level_rows)
            labels.append(level_labels)
        return torch.cat(rows, 1), torch.cat(labels, 1)

    def _postprocess(
        self, heads: _Heads, size: Sequence[int], original: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        (result,) = self.model.postprocess_detections(*self._postprocess_arguments(heads), [size])
        return scale_boxes(result["boxes"], size, original), result["labels"], result["scores"]

    def _postprocess_arguments(self, heads: _Heads) -> tuple[Mapping[str, object], list]:
        levels = {name: value.split(heads.per_level, 1) for name, value in heads.outputs.items()}
        return levels, [heads.anchors[0].split(heads.per_level)]

    def _logits(self, outputs: dict[str, Tensor]) -> Tensor:
        return outputs["cls_logits"]

    def _loss(self, heads: _Heads, target: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.model.compute_loss([target], heads.outputs, list(heads.anchors))


class FCOSAdapter(RetinaNetAdapter):
    architecture = detection.FCOS
    names = named("fcos*")
    loss_names = ("classification", "bbox_regression", "bbox_ctrness")

    def _logits(self, outputs: dict[str, Tensor]) -> Tensor:
        # The score is the geometric mean of the class's probability and the centredness.
        log_class = F.logsigmoid(at_least_float32(outputs["cls_logits"]))
        log_centredness = F.logsigmoid(at_least_float32(outputs["bbox_ctrness"]))
        log_score = ((log_class + log_centredness) / 2).clamp(max=-1e-12)  # keeps the score below 1
        return log_score - torch.log(-torch.expm1(log_score))  # log(p) - log(1 - p)

    def _loss(self, heads: _Heads, target: dict[str, Tensor]) -> dict[str, Tensor]:
        anchors = list(heads.anchors)
        return self.model.compute_loss([target], heads.outputs, anchors, heads.per_level)


class SSDAdapter(RetinaNetAdapter):
    architecture = detection.ssd.SSD
    names = named("ssd*")
    first_label = 1

    @property
    def labels(self) -> range:
        return range(1, self.model.head.classification_head.num_columns)

    def replace_head(self, change: Relabelling) -> None:
        head = self.model.head.classification_head
        change.apply(list(level.modules())[-1] for level in head.module_list)
        head.num_columns = len(change.sources)

    def _shortlist(self, logits: Tensor, per_level: list[int]) -> tuple[Tensor, Tensor]:
        """Return the rows and labels of each class's top scores."""
        rows = logits.mT.topk(min(self.model.topk_candidates, logits.shape[1])).indices
        labels = torch.arange(logits.shape[2], device=logits.device)
        return rows.flatten(1), labels[:, None].expand_as(rows).flatten(1)

    def _postprocess_arguments(self, heads: _Heads) -> tuple[Mapping[str, object], list]:
        return heads.outputs, list(heads.anchors)

    def _logits(self, outputs: dict[str, Tensor]) -> Tensor:
        return softmax_odds(at_least_float32(outputs["cls_logits"]), background=0)

    def _loss(self, heads: _Heads, target: dict[str, Tensor]) -> dict[str, Tensor]:
        (anchors,) = heads.anchors
        matched = torch.full_like(anchors[:, 0], -1, dtype=torch.int64)
        if len(target["boxes"]):
            matched = self.model.proposal_matcher(box_iou(target["boxes"], anchors))
        return self.model.compute_loss([target], heads.outputs, [anchors], [matched])
