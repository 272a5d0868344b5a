"""What a black box's answers have shown about each object of an image."""

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.instances import Instances
from robust_det.objectives.terms import overlap

_GRID = 64  # the objects' regions are kept on a grid of so many cells a side
_BACKGROUND_WEIGHT = 0.2
_MEMORY = 0.7  # the share of an object's weight that lasts from one answer to the next


class ObjectMemory:
    """Remembers how well the target finds each object, and which change has harmed it most.

    Attributes:
        centres, half_sides: of the objects' boxes, where the image runs from -1 to 1.
        weights: how well the recent answers found each object.
        mosaic: a change that has, around each object, the one under which it was found least.
    """

    def __init__(self, image: Tensor, target: Instances) -> None:
        if not len(target):  # the whole image stands in for an object that no class matches
            height, width = image.shape[1:]
            boxes = image.new_tensor([[0, 0, width, height]])
            target = Instances(boxes, target.labels.new_full((1,), -1))
        self._target = target
        self._class_sizes = (target.labels[:, None] == target.labels).sum(1)
        self._quality = image.new_ones(len(target))
        self._lowest_quality = self._quality.clone()
        self.weights = 1 / self._class_sizes
        self.mosaic = torch.zeros_like(image)

        size = image.new_tensor([image.shape[2], image.shape[1]])
        self.centres = (target.boxes[:, :2] + target.boxes[:, 2:]) / size - 1
        self.half_sides = (target.boxes[:, 2:] - target.boxes[:, :2]) / size
        cells = torch.linspace(-1 + 1 / _GRID, 1 - 1 / _GRID, _GRID, device=image.device)
        # A detector also reads the pixels around an object, so its region is larger than its box.
        is_near = (cells - self.centres[..., None]).abs() < 1.2 * self.half_sides[..., None] + 0.06
        self._regions = is_near[:, 1, :, None] & is_near[:, 0, None, :]
        # Where regions overlap, a cell belongs to the smallest object.
        claims = self._regions / self.half_sides.prod(1).clamp(min=1e-9)[:, None, None]
        self._owners = claims.argmax(0)

    @property
    def are_lost(self) -> bool:
        """Whether the last answer had none of the objects."""
        return not self._quality.any()

    def weight_map(self) -> Tensor:
        """Return a (1, 1, H, W) map that is 1 around the object with the highest weight."""
        weights = self.weights / self.weights.max().clamp(min=1e-12)
        highest = (self._regions * weights[:, None, None]).amax(0)
        return (_BACKGROUND_WEIGHT + (1 - _BACKGROUND_WEIGHT) * highest)[None, None]

    def learn(
        self, change: Tensor, detections: Instances, is_best: Tensor, is_mosaic: bool
    ) -> None:
        """Update the weights and the mosaic, from the target's answer to a change."""
        self._quality = self._quality_in(detections)
        # Each class counts alike in AP, so the objects of one class share their weight.
        self.weights = torch.lerp(self._quality / self._class_sizes, self.weights, _MEMORY)
        if is_mosaic:  # its pieces may do less harm side by side than they did apart
            self._lowest_quality = self._quality
            return
        has_fallen = self._quality <= self._lowest_quality
        self._lowest_quality = self._quality.minimum(self._lowest_quality)
        takes_cell = torch.where(self._regions.any(0), has_fallen[self._owners], is_best)
        takes_pixel = F.interpolate(takes_cell[None, None].float(), change.shape[1:])[0].bool()
        self.mosaic = torch.where(takes_pixel, change, self.mosaic)

    def _quality_in(self, detections: Instances) -> Tensor:
        """Rate how well each object is detected, from 0 to 1. Without scores, the overlap still tells."""
        target = self._target
        iou = overlap(target.boxes[:, None], detections.boxes[None].to(target.boxes))
        iou = iou * (target.labels[:, None] == detections.labels)
        # The root keeps faint detections in view, since they count in AP too.
        quality = ((iou - 0.4) / 0.55).clamp(0, 1) * detections.scores.sqrt()
        return F.pad(quality, (0, 1)).amax(1).to(self.weights)
