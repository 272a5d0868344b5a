"""R-CNN's regions: proposing and pooling them, for a whole batch at once."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers
from torchvision.ops import MultiScaleRoIAlign, poolers, roi_align

from robust_det.core.padded import at_least_float32, stack, take
from robust_det.detectors.torchvision.boxes import Sizes, anchors_of, clip, decode, wide_enough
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

    def stock_proposals(self) -> list[Tensor]:
        boxes = decode(self.rpn.box_coder, self.deltas.detach(), self.anchors)
        objectness = self.objectness.view(-1, 1)
        return self.rpn.filter_proposals(boxes, objectness, self.sizes, self.per_level)[0]

    def padded_proposals(self) -> tuple[Tensor, Tensor]:
        """Return the stock proposals as (B, N, 4), padded with empty boxes, and each image's count."""
        proposals = self.stock_proposals()
        return stack(proposals), torch.tensor([*map(len, proposals)], device=self.anchors.device)

    def batched_proposals(self, attached: bool) -> tuple[Tensor, Tensor]:
        """Compute `padded_proposals` without a loop over the images. With `attached`, they have a gradient."""
        rpn, objectness = self.rpn, self.objectness.detach()
        deltas = self.deltas if attached else self.deltas.detach()
        rows = rpn._get_top_n_idx(objectness, self.per_level)
        taken = enumerate(min(count, rpn.pre_nms_top_n()) for count in self.per_level)
        levels = torch.cat([rows.new_full((len(rows), count), level) for level, count in taken], 1)
        boxes = decode(rpn.box_coder, take(deltas, rows), take(self.anchors, rows))
        boxes, scores = clip(boxes, self.sizes), objectness.gather(1, rows).sigmoid()
        allowed = wide_enough(boxes, rpn.min_size) & (scores >= rpn.score_thresh)
        limits = rpn.nms_thresh, rpn.post_nms_top_n()
        kept, real = survivors(boxes.detach(), scores, allowed, *limits, levels)
        counts = real.sum(1)
        regions = take(boxes, kept).masked_fill(~real[..., None], 0)
        return regions.narrow(1, 0, max(int(counts.amax()), 1)), counts


def pool_regions(
    pool: MultiScaleRoIAlign, features: dict[str, Tensor], regions: Tensor, sizes: Sizes
) -> Tensor:
    """Return the same features as `pool`, for (B, N, 4) regions."""
    maps = [each for name, each in features.items() if name in pool.featmap_names]
    scales, mapper = pool.scales, pool.map_levels
    if scales is None or mapper is None:
        height = max(height for height, _ in sizes)
        halvings = [round(math.log2(height / each.shape[2])) for each in maps]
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
    for each, scale, rows in zip(maps, scales, order[: sum(counts)].split(counts), strict=True):
        bins = roi_align(each, rois[rows], pool.output_size, scale, pool.sampling_ratio)
        pooled.index_copy_(0, rows, bins.to(pooled.dtype))
    return pooled
