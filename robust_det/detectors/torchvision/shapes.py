"""The mask and keypoint heads of torchvision's R-CNNs, run on chosen boxes of one image."""

import copy
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torchvision.models.detection.roi_heads import keypointrcnn_loss, maskrcnn_loss

from robust_det.core.instances import Instances
from robust_det.core.padded import at_least_float32
from robust_det.core.shapes import SHAPE_NAMES, IouType, write_shapes
from robust_det.detectors.torchvision.region_gradient import FollowRegions
from robust_det.detectors.transform import scale_boxes

_MASK_SIDE = 160  # the longer side of the image, in the soft masks that attacks see


def _autocast_state() -> dict[str, torch.dtype]:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


@dataclass(frozen=True)
class ShapeHeads:
    """The heads with one image's feature maps. Boxes are in the pixels of the resized image.

    An objective calls them after the forward pass has ended, so they keep its autocast.
    """

    heads: nn.Module
    features: dict[str, Tensor]
    image_index: int
    size: tuple[int, int]
    original_size: tuple[int, ...]
    autocast: dict[str, torch.dtype] = field(default_factory=_autocast_state)

    def masks(self, boxes: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        """Paste the masks of these (N, C, 4) candidates into a small copy of the image."""
        boxes = boxes[rows, labels]
        logits = self._logits("segm", boxes)[torch.arange(len(rows), device=rows.device), labels]
        scale = min(_MASK_SIDE / max(self.original_size), 1)
        height, width = (max(round(side * scale), 1) for side in self.original_size)
        boxes = scale_boxes(boxes, self.size, (height, width))
        down = _bilinear_weights(boxes[:, 1], boxes[:, 3], height, logits.shape[1])
        across = _bilinear_weights(boxes[:, 0], boxes[:, 2], width, logits.shape[2])
        return down @ logits.sigmoid() @ across.mT

    def keypoints(self, boxes: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        """Return the mean position under each heat map, since its peak has no gradient."""
        boxes = boxes[rows, labels]
        logits = self._logits("keypoints", boxes)
        heat = logits.flatten(2).softmax(2).view_as(logits)
        centres = (torch.arange(logits.shape[3]).to(heat) + 0.5) / logits.shape[3]
        fractions = torch.stack([heat.sum(2) @ centres, heat.sum(3) @ centres], 2)
        boxes = scale_boxes(boxes, self.size, self.original_size)[:, None]
        return boxes[..., :2] + fractions * (boxes[..., 2:] - boxes[..., :2])

    def loss(self, iou_type: IouType, boxes: Tensor, objects: Tensor, target: Instances) -> Tensor:
        """Return torchvision's training loss of a head, for boxes that are matched to these objects."""
        logits = self._logits(iou_type, boxes)
        boxes = scale_boxes(boxes, self.size, self.original_size)
        columns = write_shapes(target.shapes)
        labelled = torch.as_tensor(columns[f"{SHAPE_NAMES[iou_type]}s"], device=boxes.device)
        if iou_type == "segm":
            return maskrcnn_loss(logits, [boxes], [labelled], [target.labels], [objects])
        return keypointrcnn_loss(logits.contiguous(), [boxes], [labelled], [objects])

    def _logits(self, iou_type: IouType, boxes: Tensor) -> Tensor:
        name = SHAPE_NAMES[iou_type]
        pool = copy.copy(
            getattr(self.heads, f"{name}_roi_pool")
        )  # it would keep this image's scales
        image = slice(self.image_index, self.image_index + 1)
        features = {level: maps[image] for level, maps in self.features.items()}
        device = boxes.device.type
        with torch.autocast(device, self.autocast.get(device), enabled=device in self.autocast):
            pooled = pool(features, [boxes.detach()], [self.size])
            if boxes.requires_grad:
                pooled = FollowRegions.apply(pooled, boxes)
            hidden = getattr(self.heads, f"{name}_head")(pooled)
            return at_least_float32(getattr(self.heads, f"{name}_predictor")(hidden))


def _bilinear_weights(starts: Tensor, ends: Tensor, pixels: int, bins: int) -> Tensor:
    """Return the (N, pixels, bins) weights that stretch a mask's bins from each start to its end."""
    centres = torch.arange(pixels).to(starts) + 0.5
    positions = (centres - starts[:, None]) / (ends - starts).clamp(min=1e-2)[:, None] * bins - 0.5
    return (1 - (positions[..., None] - torch.arange(bins).to(starts)).abs()).clamp(min=0)
