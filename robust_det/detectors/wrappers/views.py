"""What a detector sees inside the user's code, and how that code then moves its boxes.

The user's module may mirror, crop or resize an image for the detector, and may or may not undo that
on the boxes. The only evidence is in its output, so the map is fitted from the detector's own
detections to those that the module returns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.detectors.transform import constant
from robust_det.objectives.terms import overlap

_COMPARED = 24  # of a view's best detections
_FEWEST_PAIRS = 3
_SAME, _ALIKE = 0.999, 0.8  # IoU of a box that was only mapped, and of one rounded or merged too
_SYMMETRIES = list(product((False, True), repeat=3))  # transposed, mirrored in x, mirrored in y


@dataclass
class SeenImage:
    """One image as a detector inside the user's module saw it. Boxes are in its own frame."""

    size: Sequence[float]  # height and width
    detections: Instances  # best first
    candidates: Callable[[], Candidates]
    losses: Callable[[Instances], dict[str, Tensor]] | None = None


@dataclass
class Watcher:
    """Collects the views of one call. A family's `watching` reports to it.

    Args:
        enter: gets each image or batch on its way into the detector, and returns what to use.
        plant: gives detections for a frame of some size, to replace the detector's own.
    """

    enter: Callable[[Tensor], Tensor] = lambda images: images
    plant: Callable[[Sequence[float]], Instances] | None = None
    views: list[SeenImage] = field(default_factory=list)

    def shown(self, found: Instances, size: Sequence[float], *raw: Tensor) -> Instances:
        """Return the detections that the user's code gets. `raw` are the outputs behind them."""
        # A threshold would drop NaN scores, and the model would seem to have found nothing.
        if not torch.is_grad_enabled() and any(each.isnan().any() for each in raw):
            raise ValueError("the model's scores or boxes hold NaN; check its weights")
        return found if self.plant is None else self.plant(size)


class BoxMap(NamedTuple):
    """Takes the point (x, y) to `scale * (x, y) + shift`, after swapping the two if `transposed`."""

    scale: Tensor
    shift: Tensor
    transposed: bool = False

    @classmethod
    def between(
        cls, old: Tensor, new: Tensor, symmetry: Sequence[bool] = (False, False, False)
    ) -> "BoxMap":
        """Fit the scale and shift that, after the given flip or quarter turn, take one box onto another."""
        transposed, *mirrored = symmetry
        old = old[[1, 0, 3, 2]] if transposed else old
        signs = 1 - 2 * old.new_tensor(mirrored)
        scale = signs * (new[2:] - new[:2]) / (old[2:] - old[:2])
        return cls(scale, (new[:2] + new[2:] - scale * (old[:2] + old[2:])) / 2, transposed)

    @classmethod
    def fitted(cls, old: Tensor, new: Tensor) -> "BoxMap":
        """Return the map that best takes each of several boxes onto its counterpart."""
        trials = (cls.between(old[0], new[0], symmetry) for symmetry in _SYMMETRIES)
        best = min(trials, key=lambda trial: float((trial(old) - new).abs().sum()))
        return _refined(best, old, new)

    def __call__(self, boxes: Tensor) -> Tensor:
        corners = boxes.unflatten(-1, (2, 2))
        corners = (corners.flip(-1) if self.transposed else corners) * self.scale + self.shift
        return torch.where(self.scale < 0, corners.flip(-2), corners).flatten(-2)

    def inverse(self) -> "BoxMap":
        scale, shift = 1 / self.scale, -self.shift / self.scale
        if self.transposed:
            scale, shift = scale.flip(0), shift.flip(0)
        return BoxMap(scale, shift, self.transposed)


def frame(size: Sequence[float], like: Tensor) -> Tensor:
    return constant([0, 0, size[1], size[0]], like)


def in_view(target: Instances, box_map: BoxMap, view_size: Sequence[float]) -> Instances:
    """Return the objects that lie in a view, in its frame. `box_map` leads from the view to the image."""
    limits = frame(view_size, target.boxes)[2:].repeat(2)
    inverse, origin = box_map.inverse(), torch.zeros_like(limits)
    return _with_area(target.with_boxes(lambda boxes: inverse(boxes).clamp(origin, limits)))


def fit_box_map(
    view_size: Sequence[float], found: Instances, output: Instances, size: Sequence[float]
) -> BoxMap | None:
    """Fit the map from a view's detections to the image's, or return None if too few boxes show it."""
    inner, outer = _with_area(found), _with_area(output)
    if min(len(inner), len(outer)) < _FEWEST_PAIRS:
        return None
    rows, columns = (inner.scores[:, None] == outer.scores).nonzero()[:_COMPARED].T
    boxes = inner.boxes[rows if len(rows) >= _FEWEST_PAIRS else slice(_COMPARED)]
    if len(rows) >= _FEWEST_PAIRS:
        pairs = list(zip(boxes[:4], outer.boxes[columns[:4]], strict=True))
    else:  # the scores were changed too, but the best boxes are still near the top
        pairs = list(product(boxes[:3], outer.boxes[:8]))
    best, best_iou = None, boxes.new_zeros(len(boxes))
    for pair in [(frame(view_size, boxes), frame(size, boxes)), *pairs]:
        for symmetry in _SYMMETRIES:
            trial = BoxMap.between(*pair, symmetry)
            iou = overlap(trial(boxes)[:, None], outer.boxes).amax(1).nan_to_num(0)
            if (iou > _SAME).sum() >= max(_FEWEST_PAIRS, len(boxes) // 2):
                return trial
            if (iou**8).sum() > (best_iou**8).sum():
                best, best_iou = trial, iou
    if best is None or (best_iou > _ALIKE).sum() < max(_FEWEST_PAIRS, len(boxes) // 4):
        return None
    return _refined(best, boxes[best_iou > _ALIKE], outer.boxes)


def paired(mapped: Tensor, output: Instances) -> tuple[Tensor, Tensor]:
    """Return the rows of mapped boxes that are in the output, and their rows there."""
    iou, columns = overlap(mapped[:, None], output.boxes).max(1)
    rows = (iou > _ALIKE).nonzero()[:, 0]
    return rows, columns[rows]


def planted(size: Sequence[float], labels: Tensor, like: Tensor, seed: int) -> Instances:
    """Make one confident detection of each label. They do not overlap, and have no symmetry."""
    count = len(labels)
    side = int((count - 1) ** 0.5) + 1
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(count, 5, generator=generator, device="cpu").to(like)
    cells = torch.arange(count, device=like.device)
    corners = torch.stack([cells % side, cells // side], 1).repeat(1, 2)
    inside = 0.35 * draws[:, :4] + like.new_tensor([0, 0, 0.65, 0.65])
    boxes = (corners + inside) / side * frame(size, like)[2:].repeat(2)
    return Instances(boxes, labels, 0.9 + 0.09 * draws[:, 4].sort(descending=True).values)


def _with_area(found: Instances) -> Instances:
    return found[(found.boxes[:, 2:] > found.boxes[:, :2]).all(1)]


def _refined(rough: BoxMap, boxes: Tensor, outer: Tensor) -> BoxMap:
    """Correct a map by least squares over the corners of all the boxes that it explains."""
    mapped = rough(boxes)
    twins = outer[overlap(mapped[:, None], outer).argmax(1)]
    x, y = mapped.reshape(-1, 2), twins.reshape(-1, 2)
    scale = ((x - x.mean(0)) * (y - y.mean(0))).mean(0) / x.var(0, correction=0)
    shift = y.mean(0) - scale * x.mean(0)
    return BoxMap(rough.scale * scale, rough.shift * scale + shift, rough.transposed)
