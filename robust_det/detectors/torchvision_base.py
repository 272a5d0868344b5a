"""What all of torchvision's detectors share: the transform and the backbone."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import detection, get_model_weights, list_models
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, ImageBatch
from robust_det.detectors.boxes import Sizes
from robust_det.detectors.family import (
    Family,
    Losses,
    ModelInfo,
    Names,
    Options,
    Resizing,
    Weights,
    takes_grey,
    warn_ignored,
)
from robust_det.detectors.stages import by_image
from robust_det.detectors.transform import (
    DetectionTransform,
    luma,
    normalize,
    round_up,
    scale_boxes,
)
from robust_det.detectors.weights import build, set_sizes


def named(pattern: str) -> tuple[str, ...]:
    """torchvision's detectors whose names match a pattern such as `ssd*`."""
    return tuple(list_models(detection, include=pattern))


class TorchvisionAdapter(Family):
    library = "torchvision"
    architecture: type[nn.Module]

    @classmethod
    def listed(cls) -> list[ModelInfo]:
        return [ModelInfo(name, cls.library, _published_ap(name)) for name in cls.names]

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, Names | None]:
        return build(name, weights)

    @classmethod
    def adapts(cls, model: object) -> bool:
        return isinstance(model, cls.architecture)

    def __init__(self, model: Any, options: Options) -> None:
        self.model, self._min_size, self._max_size = model, options.min_size, options.max_size
        # A box predictor of the user's own does not tell the class count; the names then do.
        predictor = getattr(getattr(model, "roi_heads", None), "box_predictor", None)
        uncounted = predictor is not None and not hasattr(predictor, "cls_score")
        self.classes = list(options.classes) if uncounted and options.classes else None
        self._grey = takes_grey(model.backbone) and len(model.transform.image_mean) == 1
        self._check_transform()

    def _check_transform(self) -> None:
        stock, backbone = self.model.transform, self.model.backbone
        if (self._min_size or self._max_size) and stock.fixed_size:
            raise ValueError(
                f"this model's input is fixed at {stock.fixed_size}; drop min_size and max_size"
            )
        if self._min_size and self._max_size and self._min_size > self._max_size:
            warn_ignored("min_size", "it is over max_size")
        for step in ("forward", "normalize", "resize", "batch_images"):
            if getattr(type(stock), step, None) is not getattr(GeneralizedRCNNTransform, step):
                raise ValueError(
                    f"this model's transform has its own {step}(), which the built-in adapter "
                    "would skip; wrap the model in a robust_det.Adapter"
                )
        # A backbone of the user's own may turn RGB into grey by itself.
        is_stock = type(backbone).__module__.startswith("torchvision")
        if is_stock and takes_grey(backbone) and not self._grey:
            raise ValueError(
                "this model takes one channel, but normalises three; "
                "build it with the one image_mean and image_std that it was trained with"
            )

    @property
    def max_detections(self) -> int:  # type: ignore[override]
        return getattr(self.model, "roi_heads", self.model).detections_per_img

    @property
    def nms_iou(self) -> float:  # type: ignore[override]
        return getattr(self.model, "roi_heads", self.model).nms_thresh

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
            self._grey,
        )

    def resize(self, image: Tensor) -> Tensor:
        return self.transform.resize(image)

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        return self.transform.resized_size(height, width)

    def batch_key(self, height: int, width: int) -> Hashable:
        divisor = self.model.transform.size_divisible
        return tuple(round_up(side, divisor) for side in self.resized_size(height, width))

    def batch_losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        return self.losses(images, targets)  # which pads to the largest, as torchvision trains

    @property
    def resizing(self) -> Resizing:
        return {"min_size": self.transform.min_size, "max_size": self.transform.max_size}

    def resized(self, resizing: Resizing) -> object:
        return set_sizes(self.model, resizing)

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        body = getattr(self.model.backbone, "body", self.model.backbone)  # without its pyramid
        stages = body(self._inputs(images).tensors)
        return by_image([stages] if isinstance(stages, Tensor) else stages.values())

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        originals = [image.shape[1:] for image in images]
        return self._candidates(self._inputs(images), originals, stock=True).each()

    def candidate_batch(self, images: ImageBatch) -> CandidateBatch:
        modules = (
            str(method.__module__) for method in (self.candidates, self.resize, *self._bypassed())
        )
        if not all(name.startswith(("torchvision.", "robust_det.")) for name in modules):
            return super().candidate_batch(images)
        originals = [shape[1:] for shape in images.shapes]
        return self._candidates(self._batched_inputs(images), originals, stock=False)

    def _candidates(self, batch: ImageList, originals: Sizes, stock: bool) -> CandidateBatch:
        """With `stock`, the model's own code makes anchors and proposals, an image at a time."""
        raise NotImplementedError

    def _bypassed(self) -> list[Callable]:
        """The model's methods that a batch does without, unless the user has replaced one."""
        raise NotImplementedError

    def _inputs(self, images: list[Tensor]) -> ImageList:
        transform = self.transform
        transform.resize = self.resize  # type: ignore[method-assign]  # which may be the identity
        return ImageList(*transform(images))

    def _batched_inputs(self, images: ImageBatch) -> ImageList:
        """As `_inputs`, with neighbours of one size resized together."""
        transform, pixels = self.transform, images.pixels
        pixels = normalize(luma(pixels) if self._grey else pixels, transform.mean, transform.std)
        sizes = [self.resized_size(*shape[1:]) for shape in images.shapes]
        full = [
            round_up(max(sides), transform.size_divisible) for sides in zip(*sizes, strict=True)
        ]
        runs = [(shape, len(list(run))) for shape, run in groupby(images.shapes)]
        parts = []
        for ((_, height, width), _), part in zip(
            runs, pixels.split([n for _, n in runs]), strict=True
        ):
            size = self.resized_size(height, width)
            part = F.interpolate(part[..., :height, :width], size, mode="bilinear")
            parts.append(F.pad(part, [0, full[1] - size[1], 0, full[0] - size[0]]))
        return ImageList(torch.cat(parts), sizes)

    def _features(self, batch: ImageList) -> dict[str, Tensor]:
        features = self.model.backbone(batch.tensors)
        return OrderedDict({"0": features}) if isinstance(features, Tensor) else features


def _published_ap(name: str) -> float:
    return get_model_weights(name).DEFAULT.meta["_metrics"]["COCO-val2017"]["box_map"]


def resized_targets(
    targets: list[Instances], images: list[Tensor], batch: ImageList
) -> list[dict[str, Tensor]]:
    return [
        {"boxes": scale_boxes(target.boxes, image.shape[1:], size), "labels": target.labels}
        for target, image, size in zip(targets, images, batch.image_sizes, strict=True)
    ]
