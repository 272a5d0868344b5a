"""Ultralytics YOLO. The package is AGPL-licensed and optional, so it is imported on use."""

import copy
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, clip_boxes_to_image

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.torchvision_base import at_least_float32
from robust_det.detectors.transform import resize, round_up, scale_boxes

# Those of Ultralytics' `predict`, but for the threshold, which is that of its `val`: AP needs the tail.
SCORE_THRESHOLD, NMS_IOU, MAX_DETECTIONS = 0.001, 0.7, 300
_GREY = 114 / 255


class YoloAdapter(Adapter):
    model: Any
    loss_names = ("box_loss", "cls_loss", "dfl_loss")

    def __init__(self, model: Any, size: int | None = None) -> None:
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
        self._stride = max(int(model.stride.max()), 32)
        trained = dict(getattr(model, "args", None) or {}).get("imgsz", 640)
        self._size = round_up(
            size or (trained if isinstance(trained, int) else max(trained)), self._stride
        )

    def resize(self, image: Tensor) -> Tensor:
        ratio = self._size / max(image.shape[1:])
        return resize(
            image, max(round(image.shape[1] * ratio), 1), max(round(image.shape[2] * ratio), 1)
        )

    def batch_key(self, height: int, width: int) -> Hashable:
        return self._letterbox(torch.empty(1, height, width, device="meta"))[0].shape

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        boxed, sizes, offsets = zip(*map(self._letterbox, images), strict=True)
        head = self.model.model[-1]
        raw = self.model(torch.stack(boxed))[1]
        raw = raw.get("one2one" if head.end2end else "one2many", raw)
        raw = raw | {name: at_least_float32(raw[name]) for name in ("boxes", "scores")}
        decoded = head._inference(raw)
        found = []
        for i, image in enumerate(images):
            restore = partial(_restore, offset=offsets[i], size=sizes[i], original=image.shape[1:])
            boxes = (
                decoded[i, :4].T
                if head.end2end
                else box_convert(decoded[i, :4].T, "cxcywh", "xyxy")
            )
            postprocess = partial(self._postprocess, decoded[i : i + 1], restore)
            found.append(Candidates(restore(boxes), raw["scores"][i].T, postprocess))
        return found

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        from ultralytics.cfg import get_cfg

        model = copy.copy(self.model)
        gains = {
            k: v
            for k, v in dict(getattr(model, "args", None) or {}).items()
            if k in ("box", "cls", "dfl")
        }
        model.args = get_cfg(overrides=gains)
        criterion = model.init_criterion()
        losses = []
        for image, target in zip(images, targets, strict=True):
            boxed, size, offset = self._letterbox(image)
            boxes = scale_boxes(target.boxes, image.shape[1:], size) + offset
            batch = {
                "batch_idx": boxes.new_zeros(len(boxes)),
                "cls": target.labels.to(boxes.dtype),
                "bboxes": box_convert(
                    scale_boxes(boxes, boxed.shape[1:], (1, 1)), "xyxy", "cxcywh"
                ),
            }
            losses.append(
                dict(
                    zip(self.loss_names, criterion(self.model(boxed[None]), batch)[0], strict=True)
                )
            )
        return losses

    def _letterbox(self, image: Tensor) -> tuple[Tensor, tuple[int, ...], Tensor]:
        """Centre the resized image on grey, out to the next multiple of the stride."""
        resized = self.resize(image)
        rows, columns = (-side % self._stride for side in resized.shape[1:])
        left, top = columns // 2, rows // 2
        boxed = F.pad(resized, (left, columns - left, top, rows - top), value=_GREY)
        return boxed, resized.shape[1:], image.new_tensor([left, top, left, top])

    def _postprocess(self, decoded: Tensor, restore: Any) -> tuple[Tensor, Tensor, Tensor]:
        from ultralytics.utils.nms import non_max_suppression

        head = self.model.model[-1]
        decoded = head.postprocess(decoded.transpose(1, 2)) if head.end2end else decoded.clone()
        (found,) = non_max_suppression(
            decoded, SCORE_THRESHOLD, NMS_IOU, max_det=MAX_DETECTIONS, end2end=head.end2end
        )
        return restore(found[:, :4]), found[:, 5].long(), found[:, 4]


def _restore(
    boxes: Tensor, offset: Tensor, size: tuple[int, ...], original: tuple[int, ...]
) -> Tensor:
    return clip_boxes_to_image(scale_boxes(boxes - offset, size, original), original)


def load(name: str, random: bool) -> Any:
    """The network in an Ultralytics `.pt` file, or with `random`, the one that a `.yaml` describes."""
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
    return model
