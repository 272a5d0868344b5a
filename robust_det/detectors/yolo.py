"""Ultralytics YOLO. The package is AGPL-licensed and optional, so it is imported on use."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert, clip_boxes_to_image

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import at_least_float32, stack
from robust_det.core.registry import FAMILIES
from robust_det.detectors.family import Family, Options, Weights, takes_grey, warn_ignored
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.stages import by_image
from robust_det.detectors.transform import constant, luma, resize, round_up, scale_boxes

# Those of Ultralytics' `predict`, but the threshold is that of its `val`: AP needs the tail.
SCORE_THRESHOLD, NMS_IOU, MAX_DETECTIONS = 0.001, 0.7, 300
_GREY = 114 / 255


@FAMILIES.register("yolo")
class YoloAdapter(Family):
    library, needs = "ultralytics", "the yolo extra (AGPL-3.0)"
    names = ("yolov8n.pt", "yolov10n.pt", "yolo11n.pt", "yolo26n.pt")
    loss_names = ("box_loss", "cls_loss", "dfl_loss")

    @classmethod
    def loads(cls, name: str, weights: Weights) -> bool:
        if weights in ("DEFAULT", None):
            return name.endswith((".pt", ".yaml"))
        return name.startswith("yolo")

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, None]:
        file = name if weights in ("DEFAULT", None) else str(weights)
        return load(file, random=weights is None), None

    def __init__(self, model: Any, options: Options) -> None:
        from ultralytics import YOLO
        from ultralytics.nn.modules import Detect

        model = model.model if isinstance(model, YOLO) else model
        head = model.model[-1]
        if not isinstance(head, Detect) or type(head).__name__ not in ("Detect", "v10Detect"):
            raise ValueError(
                f"this Ultralytics model has a {type(head).__name__} head; use a detection model"
            )
        names = [str(model.names[label]) for label in range(head.nc)]
        super().__init__(model, head.nc if all(name.isdigit() for name in names) else names)
        self._grey = takes_grey(model)
        self._strides = tuple(head.stride.tolist())
        self._stride = max(int(max(self._strides)), 32)
        if options.min_size and options.max_size and options.min_size != options.max_size:
            warn_ignored("min_size", "max_size sets a YOLO's one size")
        trained = self._arguments().get("imgsz", 640)
        trained = trained if isinstance(trained, int) else max(trained)
        self._size = round_up(options.max_size or options.min_size or trained, self._stride)

    @property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        head = self.model.model[-1]
        if getattr(head, "one2one_cv2", None) is None:
            return ()
        scored = "one-to-one head, without NMS" if head.end2end else "one-to-many head, with NMS"
        return (f"This YOLO was trained with two heads. The figures are of its {scored}.",)

    @property
    def max_detections(self) -> int:  # type: ignore[override]
        head = self.model.model[-1]
        return min(head.max_det, MAX_DETECTIONS) if head.end2end else MAX_DETECTIONS

    @property
    def nms_iou(self) -> float | None:  # type: ignore[override]
        return None if self.model.model[-1].end2end else NMS_IOU

    def resize(self, image: Tensor) -> Tensor:
        return resize(image, *self._resized_size(*image.shape[1:]))

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        ratio = self._size / max(height, width)
        return max(round(height * ratio), 1), max(round(width * ratio), 1)

    def batch_key(self, height: int, width: int) -> Hashable:
        return tuple(round_up(side, self._stride) for side in self.resized_size(height, width))

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        boxed, sizes, offsets = zip(*map(self._letterbox, images), strict=True)
        end2end = self.model.model[-1].end2end
        raw = self.model(torch.stack(boxed))[1]
        raw = _widened(raw.get("one2one" if end2end else "one2many", raw))
        found = []
        for i, decoded in enumerate(self._decode(raw)):
            original = images[i].shape[1:]
            restore = partial(_restore, offset=offsets[i], size=sizes[i], original=original)
            boxes = box_convert(decoded[:4].T, "xyxy" if end2end else "cxcywh", "xyxy")
            postprocess = partial(self._postprocess, decoded[None], restore)
            found.append(Candidates(restore(boxes), raw["scores"][i].T, postprocess))
        return found

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        maps = [torch.stack([self._letterbox(image)[0] for image in images])]
        for layer in self.model.model[: len(self.model.yaml["backbone"])]:
            own = [maps[n + (n >= 0)] for n in ([layer.f] if isinstance(layer.f, int) else layer.f)]
            maps.append(layer(own[0] if isinstance(layer.f, int) else own))
        last_of_each_size = {each.shape[2:]: each for each in maps}
        return by_image(list(last_of_each_size.values())[-4:])

    def _decode(self, raw: dict) -> Tensor:
        """As the head does, but its anchors take autocast's precision: 4 pixels at the far edge."""
        head, boxes = self.model.model[-1], raw["boxes"]
        grids = tuple(level.shape[2:] for level in raw["feats"])
        anchors, strides = _anchors(grids, self._strides, boxes.dtype, boxes.device)
        with torch.autocast(boxes.device.type, enabled=False):
            boxes = head.decode_bboxes(head.dfl(boxes), anchors[None]) * strides
        return torch.cat([boxes, raw["scores"].sigmoid()], 1)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        criterion = self._criterion()
        return [self._loss(criterion, [x], [y]) for x, y in zip(images, targets, strict=True)]

    def batch_losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict]:
        return [self._loss(self._criterion(), images, targets)]

    def replace_head(self, change: Relabelling) -> None:
        head = self.model.model[-1]
        branches = [*head.cv3, *(getattr(head, "one2one_cv3", None) or ())]
        change.apply(branch[-1] for branch in branches)
        head.no += len(change.names) - head.nc
        head.nc, self.model.names = len(change.names), dict(enumerate(change.names))

    @property
    def resizing(self) -> dict:
        return {"imgsz": self._size}

    def resized(self, resizing: dict) -> object:
        self.model.args = self._arguments() | resizing
        return self.model

    def _criterion(self) -> Callable:
        from ultralytics.cfg import get_cfg

        model = copy.copy(self.model)
        gains = {k: gain for k, gain in self._arguments().items() if k in ("box", "cls", "dfl")}
        model.args = get_cfg(overrides=gains)
        return model.init_criterion()

    def _loss(self, criterion: Callable, images: list[Tensor], targets: list[Instances]) -> dict:
        boxed, sizes, offsets = zip(*map(self._letterbox, images), strict=True)
        pixels, rows = stack(boxed, _GREY), zip(images, targets, sizes, offsets, strict=True)
        boxes = [scale_boxes(y.boxes, x.shape[1:], size) + offset for x, y, size, offset in rows]
        fractions = scale_boxes(torch.cat(boxes), pixels.shape[2:], (1, 1))
        batch = {
            "batch_idx": torch.cat(
                [each.new_full((len(each),), i) for i, each in enumerate(boxes)]
            ),
            "cls": torch.cat([target.labels for target in targets]).to(fractions.dtype),
            "bboxes": box_convert(fractions, "xyxy", "cxcywh"),
        }
        outputs = self.model(pixels)
        raw = outputs[1] if isinstance(outputs, tuple) else outputs  # training mode decodes nothing
        with torch.autocast(pixels.device.type, enabled=False):
            terms = criterion(_widened(raw), batch)[0] / len(images)
        return dict(zip(self.loss_names, terms, strict=True))

    def _arguments(self) -> dict:
        return dict(getattr(self.model, "args", None) or {})

    def _letterbox(self, image: Tensor) -> tuple[Tensor, tuple[int, ...], Tensor]:
        """Centre the resized image on grey, out to the next multiple of the stride."""
        resized = self.resize(luma(image) if self._grey else image)
        rows, columns = (-side % self._stride for side in resized.shape[1:])
        left, top = columns // 2, rows // 2
        boxed = F.pad(resized, (left, columns - left, top, rows - top), value=_GREY)
        return boxed, resized.shape[1:], constant([left, top, left, top], image)

    def _postprocess(self, decoded: Tensor, restore: Callable) -> Sequence[Tensor]:
        from ultralytics.utils.nms import non_max_suppression

        head = self.model.model[-1]
        decoded = head.postprocess(decoded.transpose(1, 2)) if head.end2end else decoded.clone()
        (found,) = non_max_suppression(
            decoded, SCORE_THRESHOLD, NMS_IOU, max_det=MAX_DETECTIONS, end2end=head.end2end
        )
        return restore(found[:, :4]), found[:, 5].long(), found[:, 4]


def _widened(raw: dict) -> dict:
    """The outputs of one head or two in full precision. Of the maps, only the sizes are read."""
    if "one2one" in raw:
        return {head: outputs and _widened(outputs) for head, outputs in raw.items()}
    widened = {name: at_least_float32(raw[name]) for name in ("boxes", "scores")}
    return widened | {"feats": [at_least_float32(level[:, :0]) for level in raw["feats"]]}


@lru_cache(64)
def _anchors(
    grids: tuple[torch.Size, ...],
    strides: tuple[float, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    from ultralytics.utils.tal import make_anchors

    with torch.inference_mode(False):  # a later call may need them in a graph
        maps = [torch.empty(1, 0, *grid, dtype=dtype, device=device) for grid in grids]
        return [each.T for each in make_anchors(maps, strides, 0.5)]


def _restore(
    boxes: Tensor, offset: Tensor, size: tuple[int, ...], original: tuple[int, ...]
) -> Tensor:
    return clip_boxes_to_image(scale_boxes(boxes - offset, size, original), original)


def load(name: str, random: bool) -> nn.Module:
    """The network in an Ultralytics `.pt` file, or with `random`, the one of a `.yaml`."""
    try:
        from ultralytics.nn import tasks
    except ImportError as error:
        raise ImportError(
            f"{name} needs the yolo extra (AGPL-3.0): pip install '.[yolo]' in robust_det's folder"
        ) from error
    if random:
        return tasks.DetectionModel(str(Path(name).with_suffix(".yaml")), verbose=False)
    if Path(name).suffix != ".pt":
        raise ValueError(
            f"{name} holds no weights; give a trained .pt file, or weights=None for random ones"
        )
    try:
        checkpoint, _ = tasks.torch_safe_load(name, safe_only=True)
        model = (checkpoint.get("ema") or checkpoint["model"]).float()
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"{name} is not an Ultralytics checkpoint ({error}). For a torchvision state dict, "
            "name the architecture with --model and give the file with --weights."
        ) from error
    model.args = checkpoint.get("train_args") or {}
    for key, weight in model.named_parameters():  # a finished checkpoint has all of them frozen
        weight.requires_grad_(".dfl." not in key)
    return model
