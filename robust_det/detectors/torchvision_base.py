"""What all of torchvision's detectors share: the transform and the backbone."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from robust_det.core.instances import Instances
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.transform import (
    DetectionTransform,
    normalize,
    pad_and_stack,
    round_up,
    scale_boxes,
)


class TorchvisionAdapter(Adapter):
    model: Any

    def __init__(
        self,
        model: Any,
        classes: Sequence[str | None] | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
    ) -> None:
        self.model, self._min_size, self._max_size = model, min_size, max_size
        self.classes = None if classes is None else list(classes)
        stock = model.transform
        if (min_size or max_size) and stock.fixed_size:
            raise ValueError(
                f"this model's input is fixed at {stock.fixed_size}; drop min_size and max_size"
            )
        for step in ("forward", "normalize", "resize", "batch_images"):
            if getattr(type(stock), step, None) is not getattr(GeneralizedRCNNTransform, step):
                raise ValueError(
                    f"this model's transform has its own {step}(), which the built-in adapter would skip; "
                    "wrap the model in a robust_det.Adapter"
                )

    @property
    def transform(self) -> DetectionTransform:
        """Read from the model each time, so that it follows the caller's changes."""
        stock = self.model.transform
        return DetectionTransform(
            self._min_size or stock.min_size[-1],
            self._max_size or stock.max_size,
            stock.image_mean,
            stock.image_std,
            stock.size_divisible,
            stock.fixed_size,
        )

    def resize(self, image: Tensor) -> Tensor:
        return self.transform.resize(image)

    def batch_key(self, height: int, width: int) -> Hashable:
        resized = self.resize(torch.empty(1, height, width, device="meta"))
        return tuple(
            round_up(side, self.model.transform.size_divisible) for side in resized.shape[1:]
        )

    def _features(self, images: list[Tensor]) -> tuple[ImageList, dict[str, Tensor]]:
        transform = self.transform
        resized = [self.resize(normalize(image, transform.mean, transform.std)) for image in images]
        sizes = [(image.shape[1], image.shape[2]) for image in resized]
        batch = ImageList(pad_and_stack(resized, transform.size_divisible), sizes)
        features = self.model.backbone(batch.tensors)
        return batch, OrderedDict({"0": features}) if isinstance(features, Tensor) else features


def resized_targets(
    targets: list[Instances], images: list[Tensor], batch: ImageList
) -> list[dict[str, Tensor]]:
    return [
        {"boxes": scale_boxes(target.boxes, image.shape[1:], size), "labels": target.labels}
        for target, image, size in zip(targets, images, batch.image_sizes, strict=True)
    ]


def at_least_float32(tensor: Tensor) -> Tensor:
    """Boxes and losses need full precision even where autocast ran the network."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
