"""Non-maximum suppression of many lists of boxes at once."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

_DEPTH = 50  # boxes that are looked at first, for each survivor that is wanted
_REACH = 2.0**17  # in pixels: further than any box lies from the origin
_NEVER_WAITS = ("cpu",)  # where a call for each list is cheaper than comparing all pairs


def survivors(
    boxes: Tensor,
    scores: Tensor,
    allowed: Tensor,
    threshold: float,
    count: int,
    kinds: Tensor | None = None,
    wanted: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each list's best survivors, as (..., count) indices, and which of these are real.

    Args:
        boxes: (..., N, 4).
        scores: (..., N).
        allowed: (..., N), the boxes that take part.
        threshold: the IoU above which the better box suppresses the other.
        count: the most survivors of a list.
        kinds: (..., N) from 0, where only boxes of one kind suppress each other.
        wanted: (..., 1), where some lists need fewer than `count`.
    """
    length, device = scores.shape[-1], scores.device
    scores = scores.masked_fill(~allowed, -torch.inf)
    order = scores.argsort(dim=-1, descending=True, stable=True)
    available = (scores != -torch.inf).sum(-1, keepdim=True)
    wanted = torch.full_like(available, count) if wanted is None else wanted
    kinds = torch.zeros_like(order) if kinds is None else kinds
    boxes, kinds, kind_count = boxes.reshape(-1, 4), kinds.flatten(), kinds.amax() + 1
    # A box's fate depends only on better ones, so the rest matter only if too few survive.
    depth = _DEPTH * wanted
    while True:
        looked_at = torch.arange(length, device=device) < depth.minimum(available)
        places = looked_at.flatten().nonzero()[:, 0]
        lists = places // length
        chosen = lists * length + order.flatten()[places]
        kept = _suppress(boxes[chosen], lists * kind_count + kinds[chosen], threshold)
        alive = torch.zeros_like(looked_at).flatten().index_fill(0, places[kept], True)
        ranks = alive.view(scores.shape).cumsum(-1)
        short = (ranks[..., -1:] < wanted) & (depth < available)
        if not short.any():
            break
        depth = torch.where(short, 8 * depth, depth)
    asked = torch.arange(1, count + 1, device=device).repeat(*scores.shape[:-1], 1)
    places = torch.searchsorted(ranks, asked)
    return order.gather(-1, places.clamp(max=length - 1)), (places < length) & (asked <= wanted)


def _suppress(boxes: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Each group's boxes come best first."""
    # Groups are moved apart, and in float32 that would round a box by its place in the batch.
    boxes = boxes.double().nan_to_num(0).clamp(-_REACH, _REACH) + _REACH
    scores = torch.arange(len(boxes), 0, -1, dtype=boxes.dtype, device=boxes.device)
    if boxes.device.type in _NEVER_WAITS:
        return batched_nms(boxes, scores, groups, threshold)
    return nms(boxes + groups[:, None].double() * (2 * _REACH), scores, threshold)
