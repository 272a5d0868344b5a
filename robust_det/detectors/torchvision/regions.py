"""R-CNN's regions: proposing and pooling them, for a whole batch at once."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers
from torchvision.ops import MultiScaleRoIAlign, box_iou, poolers, roi_align

from robust_det.core.padded import at_least_float32, take
from robust_det.detectors.boxes import Sizes, anchors_of, clip, decode, wide_enough
from robust_det.objectives.terms import overlap
from robust_det.ops.suppression import survivors


@dataclass(frozen=True)
class FirstStage:
    """The proposal network's outputs for each anchor, as (images, anchors, ...)."""

    rpn: RegionProposalNetwork
    anchors: Tensor
    objectness: Tensor
    deltas: Tensor
    per_level: list[int]
    sizes: Sizes

    @classmethod
    def run(
        cls, rpn: RegionProposalNetwork, batch: ImageList, features: dict[str, Tensor], cached: bool
    ) -> "FirstStage":
        maps = list(features.values())
        outputs = rpn.head(maps)
        anchors = anchors_of(rpn.anchor_generator, batch, maps, cached)
        per_level = [level.shape[1:].numel() for level in outputs[0]]
        objectness, deltas = map(at_least_float32, concat_box_prediction_layers(*outputs))
        objectness = objectness.view(anchors.shape[:2])
        return cls(rpn, anchors, objectness, deltas.view_as(anchors), per_level, batch.image_sizes)

    def losses(self, index: int, target: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the objectness loss and the box loss of the image at this index."""
        rpn = self.rpn
        if rpn.box_similarity is box_iou:  # the same values, from smaller temporaries
            rpn.box_similarity = lambda objects, anchors: overlap(objects[:, None], anchors)
        anchors = [self.anchors[index]]
        labels, matched_boxes = rpn.assign_targets_to_anchors(anchors, [target])
        wanted_deltas = rpn.box_coder.encode(matched_boxes, anchors)
        return rpn.compute_loss(self.objectness[index], self.deltas[index], labels, wanted_deltas)

    def stock_proposals(self) -> list[Tensor]:
        boxes = decode(self.rpn.box_coder, self.deltas.detach(), self.anchors)
        objectness = self.objectness.view(-1, 1)
        return self.rpn.filter_proposals(boxes, objectness, self.sizes, self.per_level)[0]

    def batched_proposals(self, attached: bool) -> tuple[Tensor, Tensor]:
        """Return the stock proposals as (B, N, 4), padded with empty boxes, and each image's count.

        There is no loop over the images. With `attached`, the proposals have a gradient.
        """
        rpn = self.rpn
        objectness = self.objectness.detach()
        deltas = self.deltas if attached else self.deltas.detach()
        rows = rpn._get_top_n_idx(objectness, self.per_level)
        taken_per_level = [min(count, rpn.pre_nms_top_n()) for count in self.per_level]
        levels = torch.cat(
            [
                rows.new_full((len(rows), count), level)
                for level, count in enumerate(taken_per_level)
            ],
            1,
        )
        boxes = clip(
            decode(rpn.box_coder, take(deltas, rows), take(self.anchors, rows)), self.sizes
        )
        scores = objectness.gather(1, rows).sigmoid()
        is_allowed = wide_enough(boxes, rpn.min_size) & (scores >= rpn.score_thresh)
        kept, is_real = survivors(
            boxes.detach(), scores, is_allowed, rpn.nms_thresh, rpn.post_nms_top_n(), levels
        )
        counts = is_real.sum(1)
        proposals = take(boxes, kept).masked_fill(~is_real[..., None], 0)
        return proposals.narrow(1, 0, max(int(counts.amax()), 1)), counts


def pool_regions(
    pool: MultiScaleRoIAlign, features: dict[str, Tensor], regions: Tensor, sizes: Sizes
) -> Tensor:
    """Return the same features as `pool`, for (B, N, 4) regions."""
    maps = [feature_map for name, feature_map in features.items() if name in pool.featmap_names]
    scales = pool.scales
    mapper = pool.map_levels
    if scales is None or mapper is None:
        height = max(height for height, _ in sizes)
        halvings = [round(math.log2(height / feature_map.shape[2])) for feature_map in maps]
        scales = [2.0**-count for count in halvings]
        canonical = pool.canonical_scale, pool.canonical_level
        mapper = poolers.LevelMapper(halvings[0], halvings[-1], *canonical)
    image = torch.arange(len(regions), dtype=regions.dtype, device=regions.device)
    rois = torch.cat([image.view(-1, 1, 1).expand_as(regions[..., :1]), regions], 2).flatten(0, 1)
    if len(maps) == 1:
        return roi_align(maps[0], rois, pool.output_size, scales[0], pool.sampling_ratio)
    levels, order = mapper([rois[:, 1:]]).sort(stable=True)
    counts = (levels == torch.arange(len(maps), device=levels.device)[:, None]).sum(1).tolist()
    pooled = maps[0].new_zeros(len(rois), maps[0].shape[1], *pool.output_size)
    for feature_map, scale, rows in zip(
        maps, scales, order[: sum(counts)].split(counts), strict=True
    ):
        bins = roi_align(feature_map, rois[rows], pool.output_size, scale, pool.sampling_ratio)
        pooled.index_copy_(0, rows, bins.to(pooled.dtype))
    return pooled
