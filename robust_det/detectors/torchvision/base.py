"""What all of torchvision's detectors share: the transform and the backbone."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import detection, get_model_weights, list_models
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.options import warn_ignored
from robust_det.core.padded import CandidateBatch, ImageBatch
from robust_det.core.settings import ModelOptions
from robust_det.core.shapes import SHAPE_NAMES, as_column
from robust_det.detectors.adapter import Adapter, by_image
from robust_det.detectors.family import (
    Family,
    Losses,
    ModelInfo,
    Names,
    Resizing,
    Weights,
    takes_grey,
)
from robust_det.detectors.torchvision.weights import build, set_sizes
from robust_det.detectors.transform import (
    DetectionTransform,
    luma,
    normalize,
    round_up,
    scale_boxes,
)
from robust_det.detectors.wrappers.modules import Convention, Member, ModuleAdapter
from robust_det.detectors.wrappers.observer import Observer
from robust_det.detectors.wrappers.outputs import read_detections
from robust_det.detectors.wrappers.user_code import intercepted, patched, runs_user_code

_PLAIN_TRANSFORM = GeneralizedRCNNTransform(800, 1333, [0.0] * 3, [1.0] * 3)


def named(pattern: str) -> tuple[str, ...]:
    """Return the names of torchvision's detectors that match a pattern such as `ssd*`."""
    return tuple(list_models(detection, include=pattern))


class TorchvisionAdapter(Family):
    library = "torchvision"
    architecture: type[nn.Module]
    resizes_inside = True
    ignores_user_code = False
    """Set for a defense-unaware attack, which sees only torchvision's own forward pass."""

    @classmethod
    def listed(cls) -> list[ModelInfo]:
        return [ModelInfo(name, cls.library, _published_ap(name)) for name in cls.names]

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, Names | None]:
        return build(name, weights)

    @classmethod
    def adapts(cls, model: object) -> bool:
        return isinstance(model, cls.architecture)

    @classmethod
    def is_detector(cls, module: nn.Module) -> bool:
        return cls.adapts(module)

    def __init__(self, model: Any, options: ModelOptions) -> None:
        self.model = model
        self._min_size = options.min_size
        self._max_size = options.max_size
        roi_heads = getattr(model, "roi_heads", None)
        # A custom predictor has no `cls_score` to read the class count from, so the names give it.
        has_custom_predictor = roi_heads is not None and not hasattr(
            roi_heads.box_predictor, "cls_score"
        )
        self.classes = list(options.classes) if has_custom_predictor and options.classes else None
        self._grey = takes_grey(model.backbone) and len(self._stock_transform.image_mean) == 1
        self._check_transform()
        self.iou_types = [
            kind
            for kind, name in SHAPE_NAMES.items()
            if getattr(roi_heads, f"{name}_roi_pool", None)
        ]

    def _check_transform(self) -> None:
        stock = self._stock_transform
        backbone = self.model.backbone
        if (self._min_size or self._max_size) and stock is _PLAIN_TRANSFORM:
            raise ValueError("this model has a transform of its own; drop min_size and max_size")
        if (self._min_size or self._max_size) and stock.fixed_size:
            raise ValueError(
                f"this model's input is fixed at {stock.fixed_size}; drop min_size and max_size"
            )
        if self._min_size and self._max_size and self._min_size > self._max_size:
            warn_ignored("min_size", "it is over max_size")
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
        """The input transform. It is read from the model each time, to follow the caller's changes."""
        stock = self._stock_transform
        return DetectionTransform(
            self._min_size or stock.min_size[-1],
            self._max_size or stock.max_size,
            stock.image_mean,
            stock.image_std,
            stock.size_divisible,
            stock.fixed_size,
            self._grey,
        )

    @property
    def _stock_transform(self) -> GeneralizedRCNNTransform:
        """torchvision's transform inside the model's, or a default one if the user has replaced it."""
        modules = self.model.transform.modules()
        stock = (module for module in modules if isinstance(module, GeneralizedRCNNTransform))
        return next(stock, _PLAIN_TRANSFORM)

    @property
    def is_customised(self) -> bool:
        """Whether the user's code runs in a step of the forward pass that this adapter rebuilds."""
        return any(
            map(runs_user_code, [self.model, *self.model.transform.modules(), *self._rebuilt()])
        )

    def running(self, model: nn.Module) -> Adapter:
        adapter = cast(TorchvisionAdapter, super().running(model))
        if self.ignores_user_code or not adapter.is_customised:
            return adapter
        return adapter.as_wrapper()  # the caller has added a hook since this adapter was made

    def assumptions(self) -> str:
        """Say which settings a bare state dict was run with."""
        transform = self.transform
        size = f"a shorter side of {transform.min_size} and a longer one of at most {transform.max_size} pixels"
        if transform.fixed_width:
            size = f"an input of {transform.fixed_width}x{transform.fixed_height} pixels"
        return (
            f"A state dict holds no settings, so it was run with {size}, torchvision's anchors, "
            f"the mean {transform.mean} and std {transform.std}, and batch norm with its default "
            "eps (a fine-tune of COCO_V1 has 0). If it was trained otherwise, give your own "
            "function that builds it: --model module:factory."
        )

    def as_wrapper(self) -> ModuleAdapter:
        """Return an adapter that takes gradients from the model's own call."""
        wrapper = ModuleAdapter(self.model, [Member((), self)], Convention(grey=self._grey))
        wrapper.take_members_labels()
        wrapper.has_training_call = True
        return wrapper

    def undefended(self) -> Adapter:
        adapter = copy.copy(self)
        adapter.ignores_user_code = True
        return adapter

    def detect(self, images: list[Tensor]) -> list[Instances]:
        if self.ignores_user_code:
            return super().detect(images)
        with ExitStack() as stack:
            stack.enter_context(self.observed(Observer()))  # for its sizes and its check for NaN
            # `resize` is replaced on the instance where the images have been resized already.
            if "resize" in vars(self):
                stack.enter_context(
                    patched(self._stock_transform, resize=lambda image, target: (image, target))
                )
            if self.iou_types:
                stack.enter_context(self._without_unwanted_heads())
            if self.encodes_masks and "segm" in self.with_shapes:
                stack.enter_context(intercepted(self.model.transform, "postprocess", _unpasted))
            outputs = self.model(Convention(grey=self._grey).argument(images))
        return list(map(_read_output, outputs, images))

    def _without_unwanted_heads(self) -> AbstractContextManager[None]:
        """Skip the mask and keypoint heads that are not asked for, by hiding their pooling layers."""
        unwanted = [name for kind, name in SHAPE_NAMES.items() if kind not in self.with_shapes]
        return patched(self.model.roi_heads, **{f"{name}_roi_pool": None for name in unwanted})

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """Hook the model, so that `observer` sees its input images and its scores.

        Inside the block it also uses this adapter's sizes, and trains only the heads that are asked for.
        """

        def enter(
            forward: Callable, images: Sequence[Tensor], *args: object, **kwargs: object
        ) -> object:
            return forward([observer.enter(image) for image in images], *args, **kwargs)

        stock = self._stock_transform
        has_custom_transform = stock is _PLAIN_TRANSFORM
        transform = self.model.transform if has_custom_transform else stock
        heads = getattr(self.model, "roi_heads", None)
        with ExitStack() as stack:
            if self._min_size:
                stack.enter_context(patched(stock, min_size=(self._min_size,)))
            if self._max_size:
                stack.enter_context(patched(stock, max_size=self._max_size))
            if heads is not None and heads.training:
                stack.enter_context(self._without_unwanted_heads())
                if getattr(heads, "keypoint_roi_pool", None):
                    stack.enter_context(
                        intercepted(heads.keypoint_predictor, "forward", _contiguous)
                    )
            stack.enter_context(intercepted(transform, "forward", enter))
            stack.enter_context(self._observed_heads(observer))
            yield

    def _observed_heads(self, observer: Observer) -> AbstractContextManager[None]:
        raise NotImplementedError

    def resize(self, image: Tensor) -> Tensor:
        return self.transform.resize(image)

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        return self.transform.resized_size(height, width)

    def batch_key(self, height: int, width: int) -> Hashable:
        divisor = self._stock_transform.size_divisible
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
        return self._candidates(ImageBatch.of(images), breaks_ties_alike=True).each()

    def candidate_batch(self, images: ImageBatch) -> CandidateBatch:
        return self._candidates(images, breaks_ties_alike=False)

    def _candidates(self, images: ImageBatch, breaks_ties_alike: bool) -> CandidateBatch:
        """Return a batch's candidates. Breaking ties among proposals as torchvision does takes a loop."""
        raise NotImplementedError

    def _rebuilt(self) -> list[nn.Module]:
        """List the modules, beside the model and its transform, that this adapter does not call."""
        raise NotImplementedError

    def _inputs(self, images: list[Tensor]) -> ImageList:
        transform = self.transform
        transform.resize = self.resize  # type: ignore[method-assign]  # which may be the identity
        return ImageList(*transform(images))

    def _batched_inputs(self, images: ImageBatch) -> ImageList:
        """Do what `_inputs` does, but resize consecutive images of the same size together."""
        transform = self.transform
        pixels = luma(images.pixels) if self._grey else images.pixels
        pixels = normalize(pixels, transform.mean, transform.std)
        sizes = [self.resized_size(*shape[1:]) for shape in images.shapes]
        padded_height = round_up(max(height for height, _ in sizes), transform.size_divisible)
        padded_width = round_up(max(width for _, width in sizes), transform.size_divisible)
        shapes_by_run = [list(equal) for _, equal in groupby(images.shapes)]
        pixels_by_run = pixels.split([len(shapes) for shapes in shapes_by_run])
        resized_runs = []
        for shapes, run in zip(shapes_by_run, pixels_by_run, strict=True):
            _, height, width = shapes[0]
            new_height, new_width = self.resized_size(height, width)
            resized = F.interpolate(
                run[..., :height, :width], (new_height, new_width), mode="bilinear"
            )
            resized_runs.append(
                F.pad(resized, [0, padded_width - new_width, 0, padded_height - new_height])
            )
        return ImageList(torch.cat(resized_runs), sizes)

    def _features(self, batch: ImageList) -> dict[str, Tensor]:
        features = self.model.backbone(batch.tensors)
        return OrderedDict({"0": features}) if isinstance(features, Tensor) else features


def _contiguous(predictor: Callable, features: Tensor) -> Tensor:
    """Undo the fast layers' channels-last layout, which torchvision's keypoint loss cannot take."""
    return predictor(features).contiguous()


def _unpasted(postprocess: Callable, outputs: list[dict], *sizes: object) -> list[dict]:
    """Keep torchvision from pasting all the masks into copies of the image at once."""
    for output in outputs:
        if "masks" in output:
            output["box_masks"] = output.pop("masks")
    return postprocess(outputs, *sizes)


def _read_output(output: dict[str, Tensor], image: Tensor) -> Instances:
    """Read one image's detections. Masks that are still unpasted are pasted and encoded one by one."""
    detections = read_detections(output, image)
    if "box_masks" not in output:
        return detections
    masks = output["box_masks"][output["scores"].argsort(descending=True, stable=True)]
    shapes = []
    for row in range(len(detections)):
        one = detections[row : row + 1]
        pasted = paste_masks_in_image(masks[row : row + 1], one.boxes, image.shape[1:])
        shapes += replace(one, masks=pasted).compact().every_shape()
    return replace(detections, shapes=as_column(shapes))


def _published_ap(name: str) -> float:
    return get_model_weights(name).DEFAULT.meta["_metrics"]["COCO-val2017"]["box_map"]


def resized_targets(
    targets: list[Instances], images: list[Tensor], batch: ImageList
) -> list[dict[str, Tensor]]:
    return [
        {"boxes": scale_boxes(target.boxes, image.shape[1:], size), "labels": target.labels}
        for target, image, size in zip(targets, images, batch.image_sizes, strict=True)
    ]
