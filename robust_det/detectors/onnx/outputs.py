"""Parses `--onnx-output`, and decodes an ONNX graph's outputs into candidates and detections."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from robust_det.core.instances import Instances
from robust_det.core.messages import is_out_of_memory
from robust_det.core.options import Share, check_value
from robust_det.core.specs import describe, is_reference, resolve_reference
from robust_det.detectors.onnx.inputs import Sides
from robust_det.detectors.transform import constant
from robust_det.detectors.yolo import MAX_DETECTIONS, NMS_IOU, SCORE_THRESHOLD
from robust_det.ops.suppression import rotated_survivors, upright_boxes

HEADS = ("yolo", "yolov5", "yolox", "detr", "detr-sigmoid")
BOXES = ("xyxy", "xywh", "cxcywh", "yxyx")
_COLUMNS = (*BOXES, "score", "scores", "label", "angle", "count", "skip")
_FIRST = {"from-0": 0, "from-1": 1}
_BEFORE_NMS = 30_000
_BEFORE_ROTATED_NMS = 3000
_YOLOX_STRIDES = (8, 16, 32, 64)
_NAMED_AS_BOXES = re.compile(r"(?i)box|det|loc")


class Scored(NamedTuple):
    """Every box of a graph with every class's score, before any threshold or NMS."""

    boxes: Tensor  # (N, 4), or (N, C, 4) with a box for each class; xyxy in the input's pixels
    scores: Tensor  # (N, C), from 0 to 1
    rotated: Tensor | None = None  # (N, 5) as cx, cy, w, h, angle; `boxes` then encloses these
    extras: Tensor | None = None  # (N, E) a raw YOLO's mask coefficients or keypoints
    prototypes: Tensor | None = None  # (E, H, W) of its masks

    def boxes_of(self, label: int) -> Tensor:
        return self.boxes if self.boxes.ndim == 2 else self.boxes[:, label]


@dataclass(frozen=True)
class Output:
    """How to read the outputs: as a raw `head`, by a `decode` function, or by their `columns`.

    Columns with `scores` are a table of boxes and one of scores. Others are finished detections.
    """

    head: str | None = None
    columns: tuple[str, ...] = ()
    fractions: bool = False
    first: int | None = None  # the label of the first class name
    best: int = 100  # pairs of a query and a class that a sigmoid DETR reports
    decode: Callable[[list[Tensor]], Sequence[Tensor]] | None = None
    nms: float = NMS_IOU  # for a raw output; 1 suppresses nothing
    classes: int | None = None  # if the file says; further columns are masks or keypoints
    is_rotated: bool = False  # a raw YOLO's last column is an angle
    has_prototypes: bool = False  # a raw YOLO's second output, from which its masks are made
    values_per_point: int = 0  # of a raw YOLO's keypoints

    def told(self, spec: str) -> "Output":
        """Return a copy with the settings in `spec`, the value of `--onnx-output`, applied."""
        given = list(filter(None, spec.replace(" ", "").split(",")))
        functions = [word for word in given if is_reference(word)]
        limits = [word[4:] for word in given if word.lower().startswith("nms=")]
        words = [
            word.lower() for word in given if word not in functions and word[:4].lower() != "nms="
        ]
        known = (*HEADS, *_COLUMNS, "fractions", *_FIRST)
        if unknown := [word for word in words if word not in known]:
            listed = ", ".join([*known, "nms=IOU", "module:function"])
            raise ValueError(
                f"--onnx-output has {unknown[0]!r}; its words are {listed} (see docs/onnx.md)"
            )
        heads, columns = (tuple(w for w in words if w in kind) for kind in (HEADS, _COLUMNS))
        counts = [
            sum(w in kind for w in columns) for kind in (BOXES, ["score"], ["label"], ["scores"])
        ]
        readings = len(heads) + len(functions) + bool(columns)
        if readings > 1 or (columns and counts not in ([1, 1, 1, 0], [1, 0, 0, 1])):
            raise ValueError(
                f"--onnx-output is one of {', '.join(HEADS)}; or module:function; or, in the outputs' "
                "order, one box, score and label (xyxy,score,label) or a box and scores (xyxy,scores). "
                "See docs/onnx.md."
            )
        told = self
        head = next(iter(heads), None)
        if readings and (functions or head != self.head or columns != self.columns):
            decode = resolve_reference(functions[0]) if functions else None
            told = Output(head, columns, decode=decode)
        if limits:
            if not told.is_raw or told.is_detr:
                raise ValueError("nms= is for a raw output that has not been through NMS; drop it")
            told = replace(told, nms=check_value(limits[-1], Share, "nms= in --onnx-output"))
        first = next((_FIRST[word] for word in words if word in _FIRST), self.first)
        return replace(told, fractions=told.fractions or "fractions" in words, first=first)

    def __str__(self) -> str:
        reader = describe(self.decode) if self.decode else self.head
        words = [reader] if reader else [*self.columns]
        extras = {"fractions": self.fractions, "from-1": self.first == 1}
        return ",".join([*words, *(word for word, applies in extras.items() if applies)])

    @property
    def is_known(self) -> bool:
        return bool(self.is_raw or self.columns)

    @property
    def is_raw(self) -> bool:
        """Whether the graph scores every box for every class, and selects none."""
        return bool(self.head or self.decode or "scores" in self.columns)

    @property
    def is_detr(self) -> bool:
        return self.head in ("detr", "detr-sigmoid")

    def needed(self, outputs: dict[str, Tensor]) -> list[str]:
        """Name the outputs that are read."""
        if self.decode:
            return list(outputs)
        if self.columns and not self.is_raw:
            return list(outputs)[: len(self._layout(list(outputs.values()))[2]) + 1]
        return list(outputs)[
            : len(self.columns) or (2 if self.is_detr or self.has_prototypes else 1)
        ]

    def corners(self, boxes: Tensor, size: Sides, angles: Tensor | None = None) -> Tensor:
        """Convert (N, 4) boxes as the graph gives them to xyxy in the pixels of its input."""
        kind = next((word for word in self.columns if word in BOXES), "cxcywh")
        if self.fractions or self.is_detr:
            boxes = boxes * constant([*size] * 2 if kind == "yxyx" else [*size[::-1]] * 2, boxes)
        if kind == "yxyx":
            boxes = boxes[:, [1, 0, 3, 2]]
        else:
            boxes = box_convert(boxes, "xyxy" if self.decode else kind, "xyxy")
        if angles is None:
            return boxes
        return upright_boxes(box_convert(boxes, "xyxy", "cxcywh"), angles)

    def scored(self, outputs: dict[str, Tensor], size: Sides) -> Scored:
        """Read a raw output, differentiably."""
        rotated = None
        extras = None
        if self.decode:
            boxes, scores = _decoded(self.decode, list(outputs.values()))
        elif self.is_detr:
            logits, boxes = _logits_and_boxes(outputs)
            scores = logits.softmax(1)[:, :-1] if self.head == "detr" else logits.sigmoid()
        elif self.columns:
            tables = dict(zip(self.columns, outputs.values(), strict=False))
            box_word = next(word for word in self.columns if word in BOXES)
            if len(tables) < len(set(self.columns)) or 4 not in tables[box_word].shape:
                raise ValueError(
                    f"its outputs are not {self}; check --onnx-output (see docs/onnx.md)"
                )
            boxes = box_rows(tables[box_word])
            scores = score_rows(tables["scores"], len(boxes))
        else:
            table = self._yolo_table(next(iter(outputs.values())))
            boxes = table[:, :4]
            scores = table[:, 4:]
            if self.head != "yolo":
                scores = scores[:, 1:] * scores[:, :1]
            scores = scores[:, : self.classes]
            boxes = _on_yolox_grid(boxes, size) if self.head == "yolox" else boxes
            rotated = torch.cat([boxes, table[:, -1:]], 1) if self.is_rotated else None
            if self.classes and (self.has_prototypes or self.values_per_point):
                extras = table[:, 4 + self.classes :]
        if len(boxes) != len(scores):
            raise ValueError(
                f"read as {self}, it has {len(boxes)} boxes and {len(scores)} rows of scores"
            )
        angles = None if rotated is None else rotated[:, 4]
        prototypes = list(outputs.values())[1][0] if self.has_prototypes else None
        return Scored(self.corners(boxes, size, angles), scores, rotated, extras, prototypes)

    def selected(self, scored: Scored) -> Instances:
        """Choose the detections from a raw output, as its deployment would."""
        boxes, scores, rotated, *_ = scored
        if self.head == "detr-sigmoid":
            best, pairs = scores.flatten().topk(min(self.best, scores.numel()))
            return Instances(boxes[pairs // scores.shape[1]], pairs % scores.shape[1], best)
        best, labels = scores.clamp(0, 1).max(1)
        rows = best.argsort(descending=True, stable=True)
        if not self.is_detr:
            rows = rows[best[rows] > SCORE_THRESHOLD][:_BEFORE_NMS]
            if rotated is not None:
                rows = rows[:_BEFORE_ROTATED_NMS]
                kept = rotated_survivors(
                    rotated[rows, :4], rotated[rows, 4], labels[rows], self.nms
                )
                rows = rows[kept]
            elif self.nms < 1:
                rows = rows[batched_nms(boxes[rows], best[rows], labels[rows], self.nms)]
            rows = rows[:MAX_DETECTIONS]
        return Instances(boxes, labels, best)[rows]

    def listed(self, outputs: dict[str, Tensor], size: Sides) -> Instances:
        """Read finished detections, differentiably."""
        tensors = list(outputs.values())
        start, in_table, alone = self._layout(tensors)
        widths = [4 if word in BOXES else 1 for word in in_table]
        table = tensors.pop(start).flatten(0, -2)[:, : sum(widths)]
        parts = dict(zip([*in_table, *alone], [*table.split(widths, 1), *tensors], strict=False))
        boxes = next(parts[word] for word in parts if word in BOXES)
        labels = parts["label"].flatten()
        scores = parts["score"].flatten()
        if not len(boxes) == len(labels) == len(scores):
            raise ValueError(f"read as {self}, its boxes, scores and labels differ in number")
        boxes = self.corners(boxes, size, parts["angle"].flatten() if "angle" in parts else None)
        count = int(parts["count"].flatten()[0]) if "count" in parts else None
        listed = Instances(boxes, labels, scores)[:count]
        return listed[(listed.scores != 0) & (listed.labels != -1)]  # a fixed length is padded

    def _layout(self, outputs: list[Tensor]) -> tuple[int, Sequence[str], Sequence[str]]:
        """Return the index of the output with the boxes, the names of its columns, and those of the others."""
        words = self.columns
        box = next(n for n, word in enumerate(words) if word in BOXES)
        start = box if box < len(outputs) and outputs[box].ndim > 1 else 0
        table = outputs[start]
        end = start + (table.shape[-1] if table.ndim > 1 else 0) - 3
        end = min(end, len(words)) if self.classes else end
        alone = [*words[:start], *words[end:]]
        if not box < end <= len(words) or len(alone) >= len(outputs):
            raise ValueError(f"its outputs are not {self}; check --onnx-output (see docs/onnx.md)")
        return start, words[start:end], alone

    def _yolo_table(self, output: Tensor) -> Tensor:
        """Return a raw YOLO's table with a row for each box."""
        least = 5 if self.head == "yolo" else 6
        if output.ndim < 2 or min(output.shape[-2:]) == 0:
            raise ValueError("a raw YOLO gives one table, with a box and each class's score")
        table = _table(output)
        # Ultralytics has a column for each box, and most other exports a row. Boxes outnumber classes.
        is_transposed = (
            len(table) < table.shape[1] if min(table.shape) >= least else self.head == "yolo"
        )
        if self.classes and (least - 1 + self.classes) in table.shape:
            is_transposed = table.shape[1] != least - 1 + self.classes
        table = table.T if is_transposed else table
        if table.shape[1] < least:
            raise ValueError("a raw YOLO gives one table, with a box and each class's score")
        return table


def _table(output: Tensor) -> Tensor:
    return output.reshape(-1, *output.shape[-2:])[0]


def box_rows(output: Tensor) -> Tensor:
    """Return an output as (N, 4), whichever of its axes has the four coordinates."""
    axis = max(axis for axis, side in enumerate(output.shape) if side == 4)
    return output.movedim(axis, -1).reshape(-1, 4)


def score_rows(output: Tensor, count: int) -> Tensor:
    """Return an output as (N, C), whichever of its axes runs over the `count` boxes."""
    table = torch.atleast_2d(output.squeeze())
    return table if len(table) == count else table.T


def _decoded(decode: Callable, outputs: list[Tensor]) -> Sequence[Tensor]:
    try:
        boxes, scores = decode([output.clone() for output in outputs])
    except Exception as error:  # the user's code may raise anything
        if is_out_of_memory(error):
            raise
        raise ValueError(f"{describe(decode)} failed ({type(error).__name__}: {error})") from error
    is_tensors = isinstance(boxes, Tensor) and isinstance(scores, Tensor)
    if not is_tensors or boxes.shape[1:] != (4,) or scores.ndim != 2:
        raise ValueError(
            f"{describe(decode)} must return tensors of boxes (N, 4) and scores (N, C)"
        )
    return boxes, scores


def _logits_and_boxes(outputs: dict[str, Tensor]) -> Sequence[Tensor]:
    """Tell a DETR's two outputs apart: by their widths, else by their names, else by their values."""
    tables = {name: _table(output) for name, output in list(outputs.items())[:2] if output.ndim > 1}
    fitting = [name for name, table in tables.items() if table.shape[1] == 4]
    if len(tables) < 2 or not fitting:
        raise ValueError("a DETR gives logits (1, N, C) and boxes (1, N, 4)")
    if fitting[1:]:
        named = [name for name in fitting if _NAMED_AS_BOXES.search(name) and "logit" not in name]
        in_range = [name for name in fitting if 0 <= tables[name].min() <= tables[name].max() <= 1]
        fitting = named if len(named) == 1 else in_range
    if len(fitting) != 1:
        raise ValueError(
            "its logits and boxes cannot be told apart; use --onnx-output module:function"
        )
    boxes = tables.pop(fitting[0])
    return *tables.values(), boxes


def _on_yolox_grid(offsets: Tensor, size: Sides) -> Tensor:
    """Decode YOLOX's offsets from each cell and logarithms of sizes, to cx, cy, w, h in pixels."""
    cells = offsets.new_zeros(0, 3)
    for stride in _YOLOX_STRIDES:
        rows, columns = (torch.arange(-(-side // stride)).to(offsets) for side in size)
        level = torch.cartesian_prod(rows, columns, offsets.new_tensor([stride]))
        if len(cells := torch.cat([cells, level[:, [1, 0, 2]]])) == len(offsets):
            centres = offsets[:, :2] + cells[:, :2]
            sizes = offsets[:, 2:].exp()
            return torch.cat([centres, sizes], 1) * cells[:, 2:]
    raise ValueError(
        f"its {len(offsets)} rows are not YOLOX's grids at strides of 8, 16 and 32; "
        "decode them with --onnx-output module:function"
    )
