"""Hugging Face's `AutoModelForObjectDetection`, resized and scored as its processor does it."""

import inspect
import logging
import math
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torchvision.ops import box_convert

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import at_least_float32, stack
from robust_det.core.privacy import turn_off_telemetry
from robust_det.core.randomness import GLOBAL_STATE
from robust_det.core.settings import ModelOptions
from robust_det.defenses.straight_through import calling_code
from robust_det.detectors.adapter import by_image
from robust_det.detectors.devices import grouped
from robust_det.detectors.family import Family, Weights, takes_grey
from robust_det.detectors.heads import Relabelling, relabel_transformer
from robust_det.detectors.huggingface.processor import (
    Resampling,
    canvas_of,
    detection_count,
    listed_processor,
    processed_size,
    resampling_of,
    sides_of,
    statistics_of,
    with_sizes,
)
from robust_det.detectors.transform import constant, luma, normalize, scale_boxes
from robust_det.detectors.wrappers.observer import Observer
from robust_det.detectors.wrappers.user_code import intercepted, patched
from robust_det.ops.resizing import resize

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel
    from transformers.utils import ModelOutput


class KeepAttached(TorchFunctionMode):
    """A mode that ignores `detach` in transformers. RT-DETR and its kin use it, which hides some gradient."""

    def __torch_function__(
        self, function: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        is_detach = function is Tensor.detach and torch.is_grad_enabled()
        if is_detach and calling_code()[0].startswith("transformers."):
            return args[0]
        return function(*args, **kwargs or {})


class HuggingFaceAdapter(Family):
    library = "transformers"
    needs = "the hf extra"
    highest_learning_rate = 1e-4
    nms_iou = None
    priority = -1  # it takes any id, folder or model that no other family wants
    # One example of each architecture; any other id or folder of these works too.
    names: tuple[str, ...] = (
        "facebook/detr-resnet-50",
        "microsoft/conditional-detr-resnet-50",
        "SenseTime/deformable-detr",
        "hustvl/yolos-tiny",
        "PekingU/rtdetr_r18vd",
        "ustc-community/dfine-nano-coco",
    )

    @classmethod
    def loads(cls, name: str, weights: Weights) -> bool:
        return Path(name).is_dir() or ("/" in name and not Path(name).is_file())

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, None]:
        if weights != "DEFAULT":
            raise ValueError(f"{name} brings its own weights; drop --weights, or give .safetensors")
        return load(name), None

    @classmethod
    def is_detector(cls, module: nn.Module) -> bool:
        names = (kind.__name__ for kind in type(module).__mro__)
        return cls.adapts(module) and any(name.endswith("ForObjectDetection") for name in names)

    def __init__(self, model: "PreTrainedModel", options: ModelOptions) -> None:
        names = [model.config.id2label.get(label) for label in range(model.config.num_labels)]
        unnamed = all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names)
        classes = [None if name == "N/A" else name for name in names]
        super().__init__(model, len(names) if unnamed else classes)
        self.processor = with_sizes(options.processor or _processor_of(model), options)
        self.max_detections = self._count_detections()
        self._resampling = self._find_resampling()
        self._grey = takes_grey(model)
        if self._grey and any(len(set(values)) > 1 for values in statistics_of(self.processor)):
            raise ValueError(
                "this model takes one channel, but its processor normalises three; "
                "give the processor the one image_mean and image_std that it was trained with"
            )
        if canvas := canvas_of(self.processor):
            self.notes = (
                f"The processor pads images to {canvas['width']}x{canvas['height']}, so boxes are "
                "read as fractions of that canvas, which is how transformers trains. "
                "Weights that were trained without a canvas need a processor without pad_size.",
            )
        self._cached_sizes: dict[Hashable, tuple[int, int]] = {}

    def _count_detections(self) -> int:
        inputs = inspect.signature(self.network.forward).parameters
        if any(name.endswith("input_ids") for name in inputs):
            raise ValueError(
                f"{type(self.network).__name__} takes text, and is not OWL-ViT, OWLv2 or Grounding "
                "DINO; wrap it in a robust_det.Adapter (docs/extend.md)"
            )
        config = self.network.config
        queries = getattr(config, "num_queries", getattr(config, "num_detection_tokens", 1))
        return detection_count(self.processor, queries, config.num_labels)

    def _find_resampling(self) -> Resampling:
        return resampling_of(self.processor)

    def resize(self, image: Tensor) -> Tensor:
        return resize(image, *self._resized_size(*image.shape[1:]), *self._resampling)

    def batch_key(self, height: int, width: int) -> Hashable:
        return self._padded_size(*self.resized_size(height, width))

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        inputs = self._inputs(images)
        with KeepAttached():
            outputs = self.model(**inputs)
        candidates = []
        for image, logits, boxes in zip(images, outputs.logits, outputs.pred_boxes, strict=True):
            logits = at_least_float32(logits)
            boxes = at_least_float32(boxes)
            extent = self._extent(*image.shape[1:])
            postprocess = partial(self._postprocess, logits, boxes, extent)
            corners = scale_boxes(box_convert(boxes, "cxcywh", "xyxy"), (1, 1), extent)
            candidates.append(self._scored(corners, logits, postprocess))
        return candidates

    def _scored(
        self, boxes: Tensor, logits: Tensor, postprocess: Callable | None = None
    ) -> Candidates:
        """Build candidates from the logits. An extra column means a softmax, with "no object" last."""
        if logits.shape[1] == self.network.config.num_labels + 1:
            return Candidates.from_softmax(boxes, logits, -1, postprocess)
        return Candidates(boxes, logits, postprocess)

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        def forward(stock: Callable, *args: object, **kwargs: object) -> object:
            inputs = inspect.signature(stock).bind(*args, **kwargs)
            if "pixel_values" in inputs.arguments:
                inputs.arguments["pixel_values"] = observer.enter(inputs.arguments["pixel_values"])
            with KeepAttached():
                outputs = stock(*inputs.args, **inputs.kwargs)
            if hasattr(outputs, "pred_boxes"):
                candidates = self._scored(outputs.pred_boxes[0], outputs.logits[0])
                observer.check_finite(outputs.logits, outputs.pred_boxes)
                observer.report_table(candidates.logits.sigmoid())
            return outputs

        with intercepted(self.network, "forward", forward):
            yield

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        inputs = self._inputs(images)
        base = self.network.base_model
        # transformers wraps each detector's backbone in a class of this name. YOLOS and OWL have none.
        encoders = (part for part in base.modules() if type(part).__name__.endswith("ConvEncoder"))
        if (encoder := next(encoders, None)) is None:
            return by_image(
                _token_maps(getattr(base, "vision_model", base), inputs["pixel_values"])
            )
        outputs = encoder(**_accepted(inputs, encoder))
        return by_image(maps for maps in tree_leaves(outputs) if maps.ndim == 4)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        # One image at a time, because the library normalises by the box count of the whole batch.
        return [self._loss(*pair) for pair in zip(images, targets, strict=True)]

    def batch_losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict]:
        """Return the batch's losses from one pass, or one pass per size if the model takes no padding mask."""
        masks = "pixel_mask" in inspect.signature(self.network.forward).parameters
        losses = []
        for rows in grouped(masks or self.batch_key(*image.shape[1:]) for image in images):
            outputs = self._labelled([images[row] for row in rows], [targets[row] for row in rows])
            losses += [{"loss": outputs.loss}] * len(rows)
        return losses

    def replace_head(self, change: Relabelling) -> None:
        relabel_transformer(self.network, change)

    @property
    def resizing(self) -> dict:
        return {
            "size": sides_of(self.processor.size),
            "pad_size": canvas_of(self.processor) or None,
        }

    def resized(self, resizing: dict) -> object:
        return self.model, type(self.processor).from_dict(self.processor.to_dict() | resizing)

    def _labels(self, image: Tensor, target: Instances) -> dict[str, Tensor]:
        corners = scale_boxes(target.boxes, self._extent(*image.shape[1:]), (1, 1))
        return {"class_labels": target.labels, "boxes": box_convert(corners, "xyxy", "cxcywh")}

    def _labelled(self, images: list[Tensor], targets: list[Instances]) -> "ModelOutput":
        """Run the model with labels, so that it computes its loss."""
        labels = list(map(self._labels, images, targets))
        with patched(self.network, _loss_function=partial(_alone, self.network.loss_function)):
            return self.model(**self._inputs(images), labels=labels)

    def _loss(self, image: Tensor, target: Instances) -> dict[str, Tensor]:
        outputs = self._labelled([image], [target])
        reported = outputs.loss_dict
        terms = {name: value for name, value in reported.items() if name.startswith("loss")}
        weighted = {name: value * self._weight(name) for name, value in terms.items()}
        # Some models report their terms before weighting, some after. Ours add up to their loss.
        for option in (weighted, terms):
            total = torch.stack(list(option.values())).sum().to(outputs.loss.dtype)
            if torch.isclose(total, outputs.loss, rtol=1e-4, equal_nan=True):
                return option
        return {"loss": outputs.loss}

    def _weight(self, name: str) -> float:
        return getattr(self.network.config, f"{name.split('_')[1]}_loss_coefficient", 1)

    def _inputs(self, images: list[Tensor]) -> dict[str, Tensor]:
        pixels, masks = zip(*map(self._prepare, images), strict=True)
        return _accepted({"pixel_values": stack(pixels), "pixel_mask": stack(masks)}, self.network)

    def _prepare(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalised, padded pixels, and a mask that is 0 on the padding."""
        pixels = self.resize(luma(image) if self._grey else image)
        channels, height, width = pixels.shape
        mean, std = statistics_of(self.processor)
        pixels = normalize(pixels, mean[:channels], std[:channels])
        rows, columns = self._padded_size(height, width)
        padding = (0, columns - width, 0, rows - height)
        return F.pad(pixels, padding), F.pad(torch.ones_like(pixels[0], dtype=torch.int64), padding)

    def _extent(self, height: int, width: int) -> list[float]:
        """Return the padded canvas's size in the image's pixels. The model's boxes are fractions of it."""
        rows, columns = self.resized_size(height, width)
        padded_rows, padded_columns = self._padded_size(rows, columns)
        return [height * padded_rows / rows, width * padded_columns / columns]

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        return self._processed_size(height, width, without="do_pad")

    def _padded_size(self, height: int, width: int) -> tuple[int, int]:
        return self._processed_size(height, width, without="do_resize")

    def _processed_size(self, height: int, width: int, without: str) -> tuple[int, int]:
        key = height, width, without
        if key not in self._cached_sizes:
            skipped = {without: False}
            self._cached_sizes[key] = processed_size(self.processor, height, width, **skipped)
        return self._cached_sizes[key]

    def _postprocess(self, logits: Tensor, boxes: Tensor, extent: list[float]) -> Sequence[Tensor]:
        outputs = SimpleNamespace(logits=logits[None], pred_boxes=boxes[None])
        decode = self.processor.post_process_object_detection
        (detections,) = decode(outputs, threshold=0.0, target_sizes=constant(extent, boxes)[None])
        order = detections["scores"].argsort(descending=True, stable=True)
        return detections["boxes"][order], detections["labels"][order], detections["scores"][order]


def _accepted(inputs: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Leave out the padding mask for a module that takes none."""
    if "pixel_mask" in inspect.signature(module.forward).parameters:
        return inputs
    return {"pixel_values": inputs["pixel_values"]}


def _token_maps(tower: "PreTrainedModel", pixels: Tensor) -> list[Tensor]:
    """Return a ViT's patch tokens as maps after each quarter of its depth, since it has no stages."""
    states = tower(pixel_values=pixels, output_hidden_states=True).hidden_states
    rows, columns = (side // tower.config.patch_size for side in pixels.shape[2:])
    depths = {math.ceil((len(states) - 1) * quarter / 4) for quarter in range(1, 5)}
    patches = (states[depth][:, 1 : 1 + rows * columns] for depth in sorted(depths))
    return [tokens.mT.unflatten(2, (rows, columns)) for tokens in patches]


def _alone(loss_function: Callable, *args: object, **kwargs: object) -> object:
    """Call a loss of transformers as if there were no other workers.

    It would average its count of boxes over them, and so wait for a worker that has finished its share.
    """
    from transformers.loss import loss_for_object_detection

    with (
        GLOBAL_STATE,
        patched(torch.distributed, is_initialized=lambda: False),
        patched(loss_for_object_detection, is_accelerate_available=lambda: False),
    ):
        return loss_function(*args, **kwargs)


def load(
    name: str, kind: str = "AutoModelForObjectDetection", inputs: str = "AutoImageProcessor"
) -> tuple[nn.Module, object]:
    """Load the model and the processor from a hub id or a folder."""
    turn_off_telemetry("transformers")
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            f"{name} needs the hf extra: pip install '.[hf]' in robust_det's folder"
        ) from error
    # The library's report warns of keys that do not matter; `_check_keys` names those that do.
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(_is_no_load_report)
    bars = transformers.utils.logging
    hides_bars = bars.is_progress_bar_enabled() and not sys.stderr.isatty()  # they would fill a log
    if hides_bars:
        bars.disable_progress_bar()
    try:
        model, report = getattr(transformers, kind).from_pretrained(
            name,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # on a GPU, transformers would download and run code from the hub
        )
        processor = getattr(transformers, inputs).from_pretrained(name)
    except (OSError, ValueError, RuntimeError) as error:
        place = name if Path(name).exists() else f"https://huggingface.co/{name}"
        raise OSError(
            f"cannot load a detector from {place} ({str(error).splitlines()[0]}). "
            "Check the name and the connection, or give a folder written by save_pretrained."
        ) from error
    finally:
        logger.removeFilter(_is_no_load_report)
        if hides_bars:
            bars.enable_progress_bar()
    _check_keys(name, report)
    return model, processor


def _is_no_load_report(record: logging.LogRecord) -> bool:
    return "LOAD REPORT" not in record.getMessage()


def _check_keys(name: str, report: dict) -> None:
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    if missing := sorted([*report["missing_keys"], *misshapen]):
        raise ValueError(
            f"{name} has no weights that fit {missing[0]} and {len(missing) - 1} more, "
            "which would be random; use a checkpoint trained for detection, with its own config"
        )
    if unused := sorted(k for k in report["unexpected_keys"] if "num_batches_tracked" not in k):
        message = f"the model in {name} does not use {unused[0]} and {len(unused) - 1} more weights"
        warnings.warn(f"{message}; check that the config is the checkpoint's own", stacklevel=2)


def _processor_of(model: "PreTrainedModel") -> "BaseImageProcessor":
    import transformers

    if model.name_or_path:
        try:
            return transformers.AutoImageProcessor.from_pretrained(model.name_or_path)
        except OSError as error:
            raise ValueError(
                f"{model.name_or_path} has no image processor; pass the pair (model, processor)"
            ) from error
    return listed_processor(model.config.model_type)
