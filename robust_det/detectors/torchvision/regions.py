"""R-CNN's regions: proposing and pooling them, for a whole batch at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers
from torchvision.ops import MultiScaleRoIAlign, poolers, roi_align

from robust_det.core.padded import at_least_float32, stack, take
from robust_det.defenses.resemblance import with_gradient_of
from robust_det.detectors.torchvision.boxes import Sizes, anchors_of, clip, decode, wide_enough
from robust_det.detectors.wrappers.user_code import intercepted, patched
from robust_det.ops.suppression import survivors

_LEAST_SIDE = 4  # pixels; the bins of a smaller region all read one cell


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
        return cls.of(rpn, anchors, outputs, batch.image_sizes)

    @classmethod
    def of(
        cls, rpn: RegionProposalNetwork, anchors: Tensor, head: Sequence[list[Tensor]], sizes: Sizes
    ) -> "FirstStage":
        """Read what the head gave for each level."""
        per_level = [level.shape[1:].numel() for level in head[0]]
        objectness, deltas = map(at_least_float32, concat_box_prediction_layers(*head))
        outputs = objectness.view(anchors.shape[:2]), deltas.view_as(anchors)
        return cls(rpn, anchors, *outputs, per_level, sizes)

    def of_image(self, index: int) -> "FirstStage":
        rows = slice(index, index + 1)
        tensors = self.anchors[rows], self.objectness[rows], self.deltas[rows]
        return FirstStage(self.rpn, *tensors, self.per_level, self.sizes[rows])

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


class WatchedStages:
    """Records the inputs of both stages during a real call, and can give the proposals a gradient."""

    def __init__(self, through_proposals: bool) -> None:
        self.through_proposals = through_proposals
        self.first: FirstStage | None = None
        self.features: dict[str, Tensor] = {}
        self._outputs: dict[str, Any] = {}

    @contextmanager
    def watching(self, rpn: nn.Module, pool: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(intercepted(pool, "forward", self._pool))
            if isinstance(pool, MultiScaleRoIAlign):  # it would keep the first image's scales
                stack.enter_context(patched(pool, scales=pool.scales, map_levels=pool.map_levels))
            if isinstance(rpn, RegionProposalNetwork):
                for name in ("head", "anchor_generator"):
                    keep = partial(self._keep, name)
                    stack.enter_context(intercepted(getattr(rpn, name), "forward", keep))
                stack.enter_context(
                    intercepted(rpn, "filter_proposals", partial(self._filter, rpn))
                )
            yield

    def _keep(self, name: str, forward: Callable, *args: object, **kwargs: object) -> object:
        self._outputs[name] = forward(*args, **kwargs)
        return self._outputs[name]

    def _filter(
        self,
        rpn: nn.Module,
        stock: Callable,
        boxes: Tensor,
        scores: Tensor,
        sizes: Sizes,
        counts: list[int],
    ) -> object:
        anchors = torch.stack(self._outputs["anchor_generator"])
        self.first = first = FirstStage.of(rpn, anchors, self._outputs["head"], sizes)
        if self.through_proposals and first.deltas.requires_grad:
            boxes = with_gradient_of(boxes, decode(first.rpn.box_coder, first.deltas, anchors))
        return stock(boxes, scores, sizes, counts)

    def _pool(
        self, forward: Callable, features: dict[str, Tensor], regions: list[Tensor], sizes: Sizes
    ) -> Tensor:
        self.features = features
        pooled = forward(features, [each.detach() for each in regions], sizes)
        if any(each.requires_grad for each in regions) and pooled.ndim == 4:
            return FollowRegions.apply(pooled, torch.cat(regions))
        return pooled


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


class FollowRegions(torch.autograd.Function):
    """Gives pooled features a gradient in their regions' corners, which RoIAlign lacks.

    Moving a corner slides each bin over the map, and the neighbouring bins show what it would meet.
    """

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, regions: Tensor) -> Tensor:
        ctx.save_for_backward(pooled, regions)
        return pooled.view_as(pooled)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        pooled, regions = ctx.saved_tensors
        sides = (regions[:, 2:] - regions[:, :2]).clamp(min=_LEAST_SIDE)
        near, far = [], []
        for side, axis, other in zip(sides.unbind(1), (3, 2), (2, 3), strict=True):
            bins = pooled.shape[axis]
            slope = torch.gradient(pooled, dim=axis)[0] if bins > 1 else torch.zeros_like(pooled)
            pull = (slope * gradient).sum((1, other), dtype=side.dtype) * bins / side[:, None]
            place = (torch.arange(bins, device=side.device) + 0.5) / bins
            near.append((pull * (1 - place)).sum(1))
            far.append((pull * place).sum(1))
        return gradient, torch.stack(near + far, 1)
