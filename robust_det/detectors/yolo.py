"""Ultralytics YOLO. The package is AGPL-licensed and optional, so it is imported on use."""

import copy
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.options import warn_ignored
from robust_det.core.padded import (
    CandidateBatch,
    ImageBatch,
    InstanceBatch,
    at_least_float32,
    stack,
    unbind,
)
from robust_det.core.privacy import turn_off_telemetry
from robust_det.core.settings import ModelOptions
from robust_det.core.shapes import IouType
from robust_det.detectors.adapter import assigned, by_image
from robust_det.detectors.boxes import Fitted, corners, restored, suppressed
from robust_det.detectors.family import Family, Weights, takes_grey
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.transform import luma, round_up, scale_boxes
from robust_det.detectors.wrappers.observer import Observer
from robust_det.detectors.wrappers.user_code import intercepted, patched, runs_user_code
from robust_det.detectors.yolo_shapes import YoloShapes
from robust_det.objectives.similarity import shape_losses
from robust_det.ops.resizing import resize
from robust_det.ops.suppression import upright_boxes

if TYPE_CHECKING:
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

# The settings of Ultralytics' `predict`, with the threshold of its `val`, as AP needs low scores.
SCORE_THRESHOLD = 0.001
NMS_IOU = 0.7
MAX_DETECTIONS = 300
_GREY = 114 / 255
_LEAST_SCORE = 1e-7
_LOSS_NAMES = ("box_loss", "cls_loss", "dfl_loss")
_RAW_OUTPUTS = {"boxes", "scores", "angle", "mask_coefficient", "kpts"}
_TASKS = {
    "Detect": "detect",
    "v10Detect": "detect",
    "Segment": "segment",
    "Pose": "pose",
    "OBB": "obb",
}
TASK_NOTES: dict[str | None, tuple[str, ...]] = {
    "detect": (),
    "segment": (),
    "pose": (),
    "obb": ("Each rotated box is attacked and scored as the upright box around it.",),
}
TASK_IOU_TYPES: dict[str | None, tuple[IouType, ...]] = {
    "segment": ("segm",),
    "pose": ("keypoints",),
}


class YoloAdapter(Family):
    library = "ultralytics"
    needs = "the yolo extra (AGPL-3.0)"
    names = ("yolov8n.pt", "yolov10n.pt", "yolo11n.pt", "yolo26n.pt")

    @classmethod
    def loads(cls, name: str, weights: Weights) -> bool:
        if weights in ("DEFAULT", None):
            return name.endswith((".pt", ".yaml"))
        return name.startswith("yolo")

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, None]:
        file = name if weights in ("DEFAULT", None) else str(weights)
        return load(file, random=weights is None), None

    @classmethod
    def adapts(cls, model: object) -> bool:
        """Check for an Ultralytics model. A user's module that only uses its layers does not count."""
        bases = {kind.__module__ for kind in type(model).__mro__}
        return not bases.isdisjoint({"ultralytics.nn.tasks", "ultralytics.engine.model"})

    @classmethod
    def is_detector(cls, module: nn.Module) -> bool:
        return any(kind.__module__ == "ultralytics.nn.tasks" for kind in type(module).__mro__)

    def __init__(self, model: "YOLO | DetectionModel", options: ModelOptions) -> None:
        from ultralytics import YOLO
        from ultralytics.nn.modules import Detect

        model = model.model if isinstance(model, YOLO) else model
        head = model.model[-1]
        if not isinstance(head, Detect) or _task_of(head) is None:
            raise ValueError(
                f"this Ultralytics model has a {type(head).__name__} head; use one for detection, "
                "segmentation, pose or oriented boxes"
            )
        names = [str(model.names[label]) for label in range(head.nc)]
        super().__init__(model, head.nc if all(name.isdigit() for name in names) else names)
        self.loss_names = None if self._is_rotated else _LOSS_NAMES
        self.iou_types = TASK_IOU_TYPES.get(_task_of(head), ())
        self._grey = takes_grey(model)
        self._strides = tuple(head.stride.tolist())
        self._stride = max(int(max(self._strides)), 32)
        if options.min_size and options.max_size and options.min_size != options.max_size:
            warn_ignored("min_size", "a YOLO has only one size, which max_size sets")
        trained = self._arguments().get("imgsz", 640)
        trained = trained if isinstance(trained, int) else max(trained)
        self._size = round_up(options.max_size or options.min_size or trained, self._stride)

    @property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        head = self.network.model[-1]
        if getattr(head, "one2one_cv2", None) is None:
            return TASK_NOTES[_task_of(head)]
        scored = "one-to-one head, without NMS" if head.end2end else "one-to-many head, with NMS"
        two_heads = f"This YOLO was trained with two heads. The figures are of its {scored}."
        return two_heads, *TASK_NOTES[_task_of(head)]

    @property
    def max_detections(self) -> int:  # type: ignore[override]
        head = self.network.model[-1]
        return min(head.max_det, MAX_DETECTIONS) if head.end2end else MAX_DETECTIONS

    @property
    def nms_iou(self) -> float | None:  # type: ignore[override]
        return None if self.network.model[-1].end2end else NMS_IOU

    def in_backbone(self, name: str) -> bool:
        """Check whether a weight is in the backbone, whose layers come first in Ultralytics' numbering."""
        layer = re.search(r"(?:^|\.)model\.(\d+)\.", name)
        return layer is not None and int(layer[1]) < len(self.network.yaml["backbone"])

    def resize(self, image: Tensor) -> Tensor:
        return resize(image, *self._resized_size(*image.shape[1:]))

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        ratio = self._size / max(height, width)
        return max(round(height * ratio), 1), max(round(width * ratio), 1)

    def batch_key(self, height: int, width: int) -> Hashable:
        return tuple(round_up(side, self._stride) for side in self.resized_size(height, width))

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return self._candidates(images).each()

    def candidate_batch(self, images: ImageBatch) -> CandidateBatch:
        return self._candidates(images.each())

    def _candidates(self, images: list[Tensor]) -> CandidateBatch:
        fitted = list(map(self._letterbox, images))
        head = self.network.model[-1]
        end2end = head.end2end
        outputs = self.model(torch.stack([image.pixels for image in fitted]))
        decoded, raw = outputs if isinstance(outputs, tuple) else (outputs, None)
        decoded, prototypes = decoded if isinstance(decoded, tuple) else (decoded, None)
        if isinstance(raw, Tensor):  # in export mode, the prototypes follow the table
            prototypes = raw
            raw = None
        # The user's code may have changed the decoded output, which then counts. Autocast rounds it.
        is_changed = raw is None or self.route or runs_user_code(self.model)
        if raw is not None and (end2end or not is_changed):
            raw = _widened(raw.get("one2one" if end2end else "one2many", raw))
            tables = self._decode(raw)
            logits = raw["scores"]
        elif end2end:
            raise ValueError("a module around an end-to-end YOLO must return both of its outputs")
        else:
            tables = at_least_float32(decoded)
            logits = tables[:, 4 : 4 + len(self.labels)].logit(_LEAST_SCORE)
        if torch.is_autocast_enabled(decoded.device.type) and not is_changed:
            decoded = head.postprocess(tables.detach().mT) if end2end else tables
        tables = tables.mT
        logits = logits.mT
        input_boxes = self._corners(tables[..., :4], tables[..., -1])
        boxes = restored(input_boxes, fitted)
        extras = tables[..., 4 + head.nc :]
        # The user's code may have dropped the extras.
        has_shapes = (prototypes is not None or hasattr(head, "kpt_shape")) and extras.numel()

        def of_image(row: int, boxes: Tensor, logits: Tensor) -> Candidates:
            postprocess = partial(self._postprocess, decoded[row : row + 1], fitted[row])
            candidates = Candidates(boxes, logits, postprocess)
            if not has_shapes:
                return candidates
            masks = None if prototypes is None else at_least_float32(prototypes[row])
            values_per_point = getattr(head, "kpt_shape", [0])[-1]
            return YoloShapes(extras[row], masks, values_per_point, fitted[row]).added_to(
                candidates
            )

        def each() -> list[Candidates]:
            return list(map(of_image, range(len(images)), unbind(boxes), unbind(logits)))

        if end2end or self._is_rotated:
            return CandidateBatch(boxes, logits, each)
        scores = tables[..., 4 : 4 + head.nc]
        restore = partial(restored, fitted=fitted)
        postprocess = partial(best_of_each_box, input_boxes, scores, NMS_IOU, restore)
        return CandidateBatch(boxes, logits, each, postprocess)

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        head = self.network.model[-1]

        def enter(forward: Callable, images: Tensor) -> Tensor:
            return forward(observer.enter(images))

        def leave(forward: Callable, maps: list[Tensor]) -> object:
            outputs = forward(maps)
            if not head.training:
                raw = outputs[1].get("one2one" if head.end2end else "one2many", outputs[1])
                observer.check_finite(raw["scores"], raw["boxes"])
                observer.report_table(raw["scores"].mT.sigmoid())
            return outputs

        with (
            intercepted(self.network.model[0], "forward", enter),
            intercepted(head, "forward", leave),
        ):
            yield

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        maps = [torch.stack([self._letterbox(image).pixels for image in images])]
        for layer in self.network.model[: len(self.network.yaml["backbone"])]:
            inputs = [
                maps[n + (n >= 0)] for n in ([layer.f] if isinstance(layer.f, int) else layer.f)
            ]
            maps.append(layer(inputs[0] if isinstance(layer.f, int) else inputs))
        last_of_each_size = {batch.shape[2:]: batch for batch in maps}
        return by_image(list(last_of_each_size.values())[-4:])

    def _decode(self, raw: dict) -> Tensor:
        """Decode boxes as the head does, but in full precision. Autocast would round anchors by up to 4 pixels."""
        head = self.network.model[-1]
        boxes = raw["boxes"]
        grids = tuple(level.shape[2:] for level in raw["feats"])
        angles = [raw["angle"]] if "angle" in raw else []
        anchors, strides = _anchors(grids, self._strides, boxes.dtype, boxes.device)
        with torch.autocast(boxes.device.type, enabled=False):
            boxes = head.decode_bboxes(head.dfl(boxes), anchors[None], *angles) * strides
        extras = [raw["mask_coefficient"]] if "mask_coefficient" in raw else angles
        if "kpts" in raw:
            head = copy.copy(head)
            head.anchors = anchors
            head.strides = strides
            extras = [head.kpts_decode(raw["kpts"])]
        return torch.cat([boxes, raw["scores"].sigmoid(), *extras], 1)

    @property
    def _is_rotated(self) -> bool:
        return _task_of(self.network.model[-1]) == "obb"

    @property
    def _box_format(self) -> str:
        return "xyxy" if self.network.model[-1].end2end and not self._is_rotated else "cxcywh"

    def _corners(self, boxes: Tensor, angles: Tensor) -> Tensor:
        """Convert the head's (B, N, 4) boxes to xyxy. Only a model of oriented boxes reads the angles."""
        if self._is_rotated:
            return upright_boxes(boxes.flatten(0, 1), angles.flatten()).view_as(boxes)
        return box_convert(boxes, self._box_format, "xyxy")

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        if self._is_rotated:  # its own loss needs rotated labels
            return super().losses(images, targets)
        criterion = self._criterion()
        pairs = zip(images, targets, strict=True)
        return [self._loss(criterion, [x], [y]) | self._shape_losses(x, y) for x, y in pairs]

    def _shape_losses(self, image: Tensor, target: Instances) -> dict[str, Tensor]:
        if not set(target.iou_types).intersection(self.iou_types or ()):
            return {}
        (candidates,) = self.candidates([image])
        return shape_losses(candidates, target, *assigned(candidates, target))

    def batch_losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict]:
        if self._is_rotated:
            raise ValueError(
                "labels are read as upright boxes, which cannot train an oriented model; use a detection model"
            )
        return [self._loss(self._criterion(), images, targets)]

    def replace_head(self, change: Relabelling) -> None:
        head = self.network.model[-1]
        branches = [*head.cv3, *(getattr(head, "one2one_cv3", None) or ())]
        change.apply(branch[-1] for branch in branches)
        head.no += len(change.names) - head.nc
        head.nc = len(change.names)
        self.network.names = dict(enumerate(change.names))

    @property
    def resizing(self) -> dict:
        return {"imgsz": self._size}

    def resized(self, resizing: dict) -> object:
        self.network.args = self._arguments() | resizing
        return self.model

    def _criterion(self) -> Callable:
        from ultralytics.cfg import get_cfg
        from ultralytics.nn.tasks import DetectionModel

        model = copy.copy(self.network)
        # The loss takes its device from a parameter, and the fast layers hold only buffers.
        model.parameters = lambda: chain(self.network.parameters(), self.network.buffers())
        gains = {k: gain for k, gain in self._arguments().items() if k in ("box", "cls", "dfl")}
        model.args = get_cfg(overrides=gains)
        return DetectionModel.init_criterion(model)  # the losses of the boxes alone, for every task

    def _loss(self, criterion: Callable, images: list[Tensor], targets: list[Instances]) -> dict:
        fitted = list(map(self._letterbox, images))
        pixels = stack([image.pixels for image in fitted], _GREY)
        boxes = [
            scale_boxes(target.boxes, image.original, image.size)
            + corners([image.offset], target.boxes)
            for image, target in zip(fitted, targets, strict=True)
        ]
        outputs = self.model(pixels)
        raw = outputs[1] if isinstance(outputs, tuple) else outputs  # training mode decodes nothing
        return self._terms(criterion, raw, pixels.shape[2:], boxes, targets)

    def _terms(
        self,
        criterion: Callable,
        raw: dict,
        size: Sequence[int],
        boxes: list[Tensor],
        targets: list[Instances],
    ) -> dict[str, Tensor]:
        """Return the losses of the head's raw outputs, for boxes in the pixels of its input."""
        fractions = scale_boxes(torch.cat(boxes), size, (1, 1))
        batch = {
            "batch_idx": torch.cat(
                [
                    image_boxes.new_full((len(image_boxes),), i)
                    for i, image_boxes in enumerate(boxes)
                ]
            ),
            "cls": torch.cat([target.labels for target in targets]).to(fractions.dtype),
            "bboxes": box_convert(fractions, "xyxy", "cxcywh"),
        }
        with torch.autocast(fractions.device.type, enabled=False):
            terms = criterion(_widened(raw), batch)[0] / len(targets)
        return dict(zip(_LOSS_NAMES, terms, strict=True))

    def _arguments(self) -> dict:
        return dict(getattr(self.network, "args", None) or {})

    def _letterbox(self, image: Tensor) -> Fitted:
        """Centre the resized image on grey, out to the next multiple of the stride."""
        resized = self.resize(luma(image) if self._grey else image)
        rows, columns = (-side % self._stride for side in resized.shape[1:])
        left = columns // 2
        top = rows // 2
        boxed = F.pad(resized, (left, columns - left, top, rows - top), value=_GREY)
        return Fitted(boxed, image.shape[1:], resized.shape[1:], (top, left))

    def _postprocess(self, decoded: Tensor, image: Fitted) -> Sequence[Tensor]:
        from ultralytics.utils.nms import non_max_suppression

        head = self.network.model[-1]
        decoded = at_least_float32(decoded.detach()).clone()  # NMS works in place
        options = {"nc": head.nc, "rotated": self._is_rotated, "end2end": head.end2end}
        (kept,) = non_max_suppression(
            decoded, SCORE_THRESHOLD, NMS_IOU, max_det=MAX_DETECTIONS, **options
        )
        boxes = upright_boxes(kept[:, :4], kept[:, -1]) if self._is_rotated else kept[:, :4]
        return restored(boxes[None], [image])[0], kept[:, 5].long(), kept[:, 4]


def best_of_each_box(
    boxes: Tensor, scores: Tensor, nms_iou: float, restore: Callable[[Tensor], Tensor]
) -> InstanceBatch:
    """Select a batch's detections as a YOLO does, from (B, N, 4) boxes and (B, N, C) scores.

    `restore` then moves their boxes into the images.
    """
    best, labels = scores.max(2)
    is_allowed = best > SCORE_THRESHOLD
    kept = suppressed(InstanceBatch(boxes, labels, best), is_allowed, nms_iou, MAX_DETECTIONS)
    return replace(kept, boxes=restore(kept.boxes) * kept.valid[..., None])


def _task_of(head: nn.Module) -> str | None:
    return _TASKS.get(type(head).__name__.removesuffix("26"))


def _widened(raw: dict) -> dict:
    """Convert the outputs of one or two heads to full precision. The feature maps keep only their sizes."""
    if "one2one" in raw:
        return {head: outputs and _widened(outputs) for head, outputs in raw.items()}
    widened = {name: at_least_float32(raw[name]) for name in raw.keys() & _RAW_OUTPUTS}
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
        return [table.T for table in make_anchors(maps, strides, 0.5)]


def load(name: str, random: bool) -> nn.Module:
    """Load the network from an Ultralytics `.pt` file, or with `random`, build it from its `.yaml`."""
    turn_off_telemetry("ultralytics")
    try:
        from ultralytics.nn import tasks
    except ImportError as error:
        raise ImportError(
            f"{name} needs the yolo extra (AGPL-3.0): pip install '.[yolo]' in robust_det's folder"
        ) from error
    if random:
        return _build(Path(name).with_suffix(".yaml"))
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


def _build(config: Path) -> nn.Module:
    """Build a network from its YAML, in the mode in which Ultralytics evaluates no text as code."""
    from ultralytics.nn import tasks
    from ultralytics.nn.modules import Conv

    try:
        # The file's activation would also stay the default of every later model.
        with patched(tasks, SAFE_LOAD=True), ExitStack() as stack:
            stack.callback(setattr, Conv, "default_act", Conv.default_act)
            kinds = {
                "segment": tasks.SegmentationModel,
                "pose": tasks.PoseModel,
                "obb": tasks.OBBModel,
            }
            kind = kinds.get(
                tasks.guess_model_task(tasks.yaml_model_load(config)), tasks.DetectionModel
            )
            return kind(str(config), verbose=False)
    except (TypeError, KeyError, AttributeError, SyntaxError) as error:
        raise ValueError(
            f"cannot build a YOLO from {config} ({error}); it may only name layers and activations"
        ) from error
