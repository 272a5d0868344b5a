"""Hugging Face's `AutoModelForObjectDetection`, resized and scored as its own processor does it."""

import copy
import inspect
import re
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torchvision.ops import box_convert

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.torchvision_base import at_least_float32
from robust_det.detectors.transform import normalize, resize, scale_boxes

_RESAMPLING = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}


class _KeepAttached(TorchFunctionMode):
    """RT-DETR and its kin detach their queries and boxes to steady training, which hides part of the gradient."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.detach and torch.is_grad_enabled():
            return args[0]
        return function(*args, **kwargs or {})


class HuggingFaceAdapter(Adapter):
    model: Any

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        min_size: int | None = None,
        max_size: int | None = None,
    ) -> None:
        names = [model.config.id2label.get(label) for label in range(model.config.num_labels)]
        unnamed = all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names)
        super().__init__(
            model, len(names) if unnamed else [None if n == "N/A" else n for n in names]
        )
        self.processor = _with_sizes(processor or _processor_of(model), min_size, max_size)
        if self.processor.resample not in _RESAMPLING:
            raise ValueError(
                f"the processor's resample={self.processor.resample} has no gradient; use 2 or 3"
            )
        self._sizes: dict[tuple[int, int], tuple[int, int]] = {}

    def resize(self, image: Tensor) -> Tensor:
        size = self._resized_size(image.shape[1], image.shape[2])
        return resize(image, *size, _RESAMPLING[self.processor.resample], antialias=True)

    def batch_key(self, height: int, width: int) -> Hashable:
        return tuple(self.resize(torch.empty(1, height, width, device="meta")).shape)

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        inputs = self._inputs(images)
        with _KeepAttached():
            outputs = self.model(**inputs)
        found = []
        for image, logits, boxes in zip(images, outputs.logits, outputs.pred_boxes, strict=True):
            logits, boxes = at_least_float32(logits), at_least_float32(boxes)
            postprocess = partial(self._postprocess, logits, boxes, image.shape[1:])
            corners = scale_boxes(box_convert(boxes, "cxcywh", "xyxy"), (1, 1), image.shape[1:])
            if logits.shape[1] > len(self.labels):
                found.append(Candidates.from_softmax(corners, logits, -1, postprocess))
            else:
                found.append(Candidates(corners, logits, postprocess))
        return found

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        # One image at a time, because the library normalises by the box count of the whole batch.
        return [self._loss(*pair) for pair in zip(images, targets, strict=True)]

    def _loss(self, image: Tensor, target: Instances) -> dict[str, Tensor]:
        boxes = box_convert(scale_boxes(target.boxes, image.shape[1:], (1, 1)), "xyxy", "cxcywh")
        outputs = self.model(
            **self._inputs([image]), labels=[{"class_labels": target.labels, "boxes": boxes}]
        )
        terms = {
            name: value for name, value in outputs.loss_dict.items() if name.startswith("loss")
        }
        weighted = {name: value * self._weight(name) for name, value in terms.items()}
        # Some models report their terms before weighting, some after. Ours must add up to their loss.
        for option in (weighted, terms):
            total = torch.stack(list(option.values())).sum().to(outputs.loss.dtype)
            if torch.isclose(total, outputs.loss, rtol=1e-4, equal_nan=True):
                return option
        return {"loss": outputs.loss}

    def _weight(self, name: str) -> float:
        return getattr(self.model.config, f"{name.split('_')[1]}_loss_coefficient", 1)

    def _inputs(self, images: list[Tensor]) -> dict[str, Tensor]:
        processor = self.processor
        gain = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        pixels = torch.stack([self.resize(image) for image in images]) * gain
        if processor.do_normalize:
            pixels = normalize(pixels, list(processor.image_mean), list(processor.image_std))
        inputs = {
            "pixel_values": pixels,
            "pixel_mask": torch.ones_like(pixels[:, 0], dtype=torch.int64),
        }
        if processor.do_pad and (padded := getattr(processor, "pad_size", None)):
            padding = (0, padded["width"] - pixels.shape[3], 0, padded["height"] - pixels.shape[2])
            inputs = {name: F.pad(value, padding) for name, value in inputs.items()}
        if "pixel_mask" not in inspect.signature(self.model.forward).parameters:
            del inputs["pixel_mask"]
        return inputs

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        """Processors round in ways of their own, so ask this one."""
        if (height, width) not in self._sizes:
            blank = Image.fromarray(np.zeros((height, width, 3), np.uint8))
            with torch.device("cpu"):
                pixels = self.processor(
                    images=blank, do_pad=False, do_normalize=False, do_rescale=False
                )
            self._sizes[height, width] = tuple(pixels["pixel_values"][0].shape[-2:])
        return self._sizes[height, width]

    def _postprocess(
        self, logits: Tensor, boxes: Tensor, size: tuple[int, ...]
    ) -> tuple[Tensor, ...]:
        outputs = SimpleNamespace(logits=logits[None], pred_boxes=boxes[None])
        sizes = torch.tensor([size], device=boxes.device)
        (found,) = self.processor.post_process_object_detection(
            outputs, threshold=0.0, target_sizes=sizes
        )
        order = found["scores"].argsort(descending=True, stable=True)
        return found["boxes"][order], found["labels"][order], found["scores"][order]


def load(name: str) -> tuple[Any, Any]:
    """The model and the processor of a hub id or a folder."""
    try:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection
    except ImportError as error:
        raise ImportError(
            f"{name} needs the hf extra: pip install '.[hf]' in robust_det's folder"
        ) from error
    try:
        model, report = AutoModelForObjectDetection.from_pretrained(name, output_loading_info=True)
        processor = AutoImageProcessor.from_pretrained(name)
    except (OSError, ValueError) as error:
        place = name if Path(name).exists() else f"https://huggingface.co/{name}"
        raise OSError(
            f"cannot load a detector from {place} ({str(error).splitlines()[0]}). "
            "Check the name and the connection, or give a folder written by save_pretrained."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name} has no weights for {missing[0]} and {len(missing) - 1} more, which would be random; "
            "use a checkpoint trained for detection"
        )
    return model, processor


def _processor_of(model: Any) -> Any:
    import transformers

    if model.name_or_path:
        try:
            return transformers.AutoImageProcessor.from_pretrained(model.name_or_path)
        except OSError as error:
            raise ValueError(
                f"{model.name_or_path} has no image processor; pass the pair (model, processor)"
            ) from error
    family = type(model).__name__.removesuffix("ForObjectDetection")
    family = {"DFine": "RTDetr", "RTDetrV2": "RTDetr"}.get(family, family)
    if not hasattr(transformers, f"{family}ImageProcessor"):
        raise ValueError(
            f"cannot tell the image processor of {family}; pass the pair (model, processor)"
        )
    return getattr(transformers, f"{family}ImageProcessor")()


def _with_sizes(processor: Any, min_size: int | None, max_size: int | None) -> Any:
    processor = copy.deepcopy(processor)
    if not (min_size or max_size):
        return processor
    size = {key: value for key, value in dict(processor.size).items() if value}
    if "shortest_edge" in size:
        size["shortest_edge"] = min_size or size["shortest_edge"]
        size["longest_edge"] = max_size or size.get("longest_edge", 1333)
    else:
        size = dict.fromkeys(size, min_size or max_size)
    return type(processor).from_dict(processor.to_dict() | {"size": size, "pad_size": None})
