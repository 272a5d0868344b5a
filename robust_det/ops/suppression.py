"""Non-maximum suppression: of many lists of boxes at once, and of rotated boxes."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

# The boxes that are looked at first, for each survivor that is wanted. The CPU's time grows with
# their square, while a GPU's is in the wait for each further look.
_DEPTH = 50
_DEPTH_ON_CPU = 4
_REACH = 2.0**17  # in pixels: further than any box lies from the origin
_MOST_PER_CALL = 16_384  # boxes, whose pairs take 32 MiB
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
    """Run NMS on each list. Return the best survivors as (..., count) indices, and a mask without the padding.

    Args:
        boxes: (..., N, 4).
        scores: (..., N).
        allowed: (..., N), the boxes that take part.
        threshold: the IoU above which the better box suppresses the other.
        count: the most survivors of a list.
        kinds: (..., N) from 0, where only boxes of one kind suppress each other.
        wanted: (..., 1), where some lists need fewer than `count`.
    """
    length = scores.shape[-1]
    device = scores.device
    scores = scores.masked_fill(~allowed, -torch.inf)
    order = scores.argsort(dim=-1, descending=True, stable=True)
    available = (scores != -torch.inf).sum(-1, keepdim=True)
    wanted = torch.full_like(available, count) if wanted is None else wanted
    kinds = torch.zeros_like(order) if kinds is None else kinds
    boxes = boxes.reshape(-1, 4)
    kinds = kinds.flatten()
    kind_count = kinds.amax() + 1
    # Only better boxes can suppress a box, so the rest matter only if too few survive.
    depth = (_DEPTH_ON_CPU if device.type in _NEVER_WAITS else _DEPTH) * wanted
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
        depth = torch.where(short, 4 * depth, depth)
    asked = torch.arange(1, count + 1, device=device).repeat(*scores.shape[:-1], 1)
    places = torch.searchsorted(ranks, asked)
    return order.gather(-1, places.clamp(max=length - 1)), (places < length) & (asked <= wanted)


def _suppress(boxes: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Run NMS within each group, whose boxes must be sorted best first."""
    # Groups are moved apart, and in float32 that would round a box by its place in the batch.
    boxes = boxes.double().nan_to_num(0).clamp(-_REACH, _REACH) + _REACH
    scores = torch.arange(len(boxes), 0, -1, dtype=boxes.dtype, device=boxes.device)
    if boxes.device.type in _NEVER_WAITS:
        return batched_nms(boxes, scores, groups, threshold)
    boxes = boxes + groups[:, None].double() * (2 * _REACH)
    if len(boxes) <= _MOST_PER_CALL:
        return nms(boxes, scores, threshold)
    # CUDA's kernel takes n * n / 8 bytes, so whole groups are shared out among several calls.
    _, group_of, sizes = groups.unique(return_inverse=True, return_counts=True)
    call_of = ((sizes.cumsum(0) - sizes) // _MOST_PER_CALL)[group_of]
    calls = ((call_of == call).nonzero()[:, 0] for call in call_of.unique().tolist())
    return torch.cat([rows[nms(boxes[rows], scores[rows], threshold)] for rows in calls])


def upright_boxes(centred: Tensor, angles: Tensor) -> Tensor:
    """Return the (N, 4) corners around rotated boxes, given as cx, cy, w, h and (N,) radians."""
    cos = angles.cos().abs()
    sin = angles.sin().abs()
    width = centred[:, 2]
    height = centred[:, 3]
    half = torch.stack([width * cos + height * sin, width * sin + height * cos], 1) / 2
    return torch.cat([centred[:, :2] - half, centred[:, :2] + half], 1)


def rotated_survivors(centred: Tensor, angles: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Return a mask of the rotated boxes, sorted best first, that no better box of their class overlaps.

    The overlap is ProbIoU (Llerena et al. 2021), which treats each box as a Gaussian.
    """
    along, across = (centred[:, 2:].square() / 12).unbind(1)
    cos = angles.cos()
    sin = angles.sin()
    covariance = (
        along * cos**2 + across * sin**2,
        along * sin**2 + across * cos**2,
        (along - across) * cos * sin,
    )
    xx, yy, xy = (entry[:, None] + entry for entry in covariance)
    dx, dy = (centred[:, None, :2] - centred[:, :2]).unbind(2)
    determinant = xx * yy - xy**2
    sizes = (along * across).sqrt()
    distance = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / (4 * determinant + 1e-7)
    distance += (determinant / (4 * sizes[:, None] * sizes + 1e-7) + 1e-7).log() / 2
    overlap = 1 - (1 - (-distance.clamp(min=0)).exp()).sqrt()
    return ~((overlap >= threshold) & (labels[:, None] == labels)).triu(1).any(0)
