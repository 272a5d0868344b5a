"""From a name, a file or a module to its adapter."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torchvision
from torch import nn
from torchvision.models import detection, get_model_weights

from robust_det.core.specs import is_reference, resolve_reference
from robust_det.detectors import huggingface, yolo
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.one_stage import FCOSAdapter, RetinaNetAdapter, SSDAdapter
from robust_det.detectors.two_stage import TwoStageAdapter
from robust_det.detectors.weights import build

_TORCHVISION = {
    detection.generalized_rcnn.GeneralizedRCNN: TwoStageAdapter,
    detection.RetinaNet: RetinaNetAdapter,
    detection.FCOS: FCOSAdapter,
    detection.ssd.SSD: SSDAdapter,
}
# One example of each architecture; any other id or folder of these works too.
_HUGGING_FACE = (
    "facebook/detr-resnet-50",
    "microsoft/conditional-detr-resnet-50",
    "SenseTime/deformable-detr",
    "hustvl/yolos-tiny",
    "PekingU/rtdetr_r18vd",
    "ustc-community/dfine-nano-coco",
)
_ULTRALYTICS = ("yolov8n.pt", "yolov10n.pt", "yolo11n.pt", "yolo26n.pt")


class ModelInfo(NamedTuple):
    name: str
    library: str
    published_ap: float | None  # COCO val2017 box AP in percent, from the weights' own metadata


def list_models() -> list[ModelInfo]:
    """The detectors that can be named. Nothing is downloaded."""
    return [
        *(
            ModelInfo(
                n,
                "torchvision",
                get_model_weights(n).DEFAULT.meta["_metrics"]["COCO-val2017"]["box_map"],
            )
            for n in torchvision.models.list_models(detection)
        ),
        *(ModelInfo(name, "transformers", None) for name in _HUGGING_FACE),
        *(ModelInfo(name, "ultralytics", None) for name in _ULTRALYTICS),
    ]


def load_adapter(
    model: Any,
    weights: str | Path | None = "DEFAULT",
    min_size: int | None = None,
    max_size: int | None = None,
    classes: Sequence[str | None] | None = None,
) -> Adapter:
    for option, size in (("min_size", min_size), ("max_size", max_size)):
        if size is not None and size < 1:
            raise ValueError(f"{option} must be a positive number of pixels, not {size}")
    stored_names = None
    if isinstance(model, str | Path):
        model, stored_names = _load(str(model), weights)
    elif weights != "DEFAULT":
        raise ValueError(
            "weights go with a model's name; load them into your module before passing it"
        )
    adapter = _adapt(model, min_size, max_size, classes)
    if names := classes or stored_names:
        adapter.classes = names_by_label(names, adapter.labels)
    return adapter


def names_by_label(names: Sequence[str | None], labels: range) -> list[str | None]:
    """Names for every label, or for every label but a background at 0."""
    if isinstance(names, str) or len(names) not in (labels.stop, labels.stop - 1):
        raise ValueError(
            f"{len(names)} class names for a model with {labels.stop} outputs; "
            f"give a list of {labels.stop}, or of {labels.stop - 1} if label 0 is the background"
        )
    return [None] * (labels.stop - len(names)) + list(names)


def _load(name: str, weights: str | Path | None) -> tuple[Any, list[str | None] | None]:
    known = torchvision.models.list_models(detection)
    if name in known:
        return build(name, weights)
    if name.startswith("yolo") and weights not in ("DEFAULT", None):
        return yolo.load(str(weights), random=False), None
    if name.endswith((".pt", ".yaml")) and weights in ("DEFAULT", None):
        return yolo.load(name, random=weights is None), None
    if Path(name).is_file():
        raise ValueError(
            f"{name} is a file; name its architecture with --model and give it with --weights"
        )
    if not (is_reference(name) or "/" in name or Path(name).is_dir()):
        close = difflib.get_close_matches(name, [info.name for info in list_models()], 1, 0.4)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise ValueError(f"unknown model {name!r}.{hint} `robust-det models` lists the names.")
    if weights != "DEFAULT":
        raise ValueError(f"{name} brings its own weights; drop --weights")
    return resolve_reference(name)() if is_reference(name) else huggingface.load(name), None


def _adapt(model: Any, min_size: int | None, max_size: int | None, classes: Any) -> Adapter:
    if isinstance(model, Adapter):
        if min_size or max_size:
            raise ValueError("an Adapter does its own resizing; drop min_size and max_size")
        return model
    model, processor = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    for family, adapter in _TORCHVISION.items():
        if isinstance(model, family):
            counted = hasattr(
                getattr(getattr(model, "roi_heads", None), "box_predictor", None), "cls_score"
            )
            return adapter(model, None if counted else classes, min_size, max_size)
    libraries = {kind.__module__.split(".")[0] for kind in type(model).__mro__}
    if "transformers" in libraries:
        return huggingface.HuggingFaceAdapter(model, processor, min_size, max_size)
    if "ultralytics" in libraries:
        return yolo.YoloAdapter(model, max_size or min_size)
    raise ValueError(
        f"{type(model).__name__} is not a torchvision, Hugging Face or Ultralytics detector; "
        "wrap it in a robust_det.Adapter (see docs/models.md)"
    )
