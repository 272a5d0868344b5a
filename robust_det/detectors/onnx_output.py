"""What an ONNX graph gives: `--onnx-output`, and the detections that this means."""

from dataclasses import dataclass, replace

from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from robust_det.core.instances import Instances
from robust_det.detectors.yolo import MAX_DETECTIONS, NMS_IOU, SCORE_THRESHOLD

HEADS = ("yolo", "yolov5", "detr", "detr-sigmoid")
_BOXES = ("xyxy", "xywh", "cxcywh", "yxyx")
_COLUMNS = (*_BOXES, "score", "label", "count", "skip")
_FIRST = {"from-0": 0, "from-1": 1}
_BEFORE_NMS = 30_000


@dataclass(frozen=True)
class Output:
    """Either a raw `head`, or finished detections whose `columns` run through the outputs."""

    head: str | None = None
    columns: tuple[str, ...] = ()
    fractions: bool = False
    first: int | None = None  # the label of the first class name
    best: int = 100  # pairs of a query and a class that a sigmoid DETR reports

    def told(self, spec: str) -> "Output":
        """With what the user says, in place of what was known."""
        words = list(filter(None, spec.lower().replace(" ", "").split(",")))
        known = (*HEADS, *_COLUMNS, "fractions", *_FIRST)
        if unknown := [word for word in words if word not in known]:
            raise ValueError(f"--onnx-output has {unknown[0]!r}; its words are {', '.join(known)}")
        heads, columns = (tuple(w for w in words if w in kind) for kind in (HEADS, _COLUMNS))
        counts = [sum(w in kind for w in columns) for kind in (_BOXES, ["score"], ["label"])]
        if len(heads) + bool(columns) > 1 or (columns and counts != [1, 1, 1]):
            raise ValueError(
                f"--onnx-output is one of {', '.join(HEADS)}; or one box, score and label in the "
                "outputs' order, such as xyxy,score,label"
            )
        told = Output(next(iter(heads), None), columns) if heads or columns else self
        first = next((_FIRST[word] for word in words if word in _FIRST), self.first)
        return replace(told, fractions=told.fractions or "fractions" in words, first=first)

    def __str__(self) -> str:
        words = [self.head] if self.head else list(self.columns)
        return ",".join(words + ["fractions"] * self.fractions + ["from-1"] * (self.first == 1))

    @property
    def is_detr(self) -> bool:
        return self.head in ("detr", "detr-sigmoid")

    def classes_in(self, outputs: list[Tensor]) -> int | None:
        """How many a raw head scores."""
        return self._scores(outputs)[1].shape[1] if self.head else None

    def detections(self, outputs: list[Tensor], height: int, width: int) -> Instances:
        """In the pixels of the graph's input, which has this size."""
        found = self._decoded(outputs) if self.head else self._listed(outputs)
        if self.fractions or self.is_detr:
            return found.with_boxes(lambda boxes: boxes * boxes.new_tensor([width, height] * 2))
        return found

    def _scores(self, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """A raw head's (N, 4) corners and (N, C) scores."""
        tables = [each.reshape(-1, *each.shape[-2:])[0] for each in outputs[:2] if each.ndim > 1]
        is_v5 = self.head == "yolov5"  # with a row for each box, and its objectness
        if self.is_detr:
            if len(tables) < 2 or 4 not in (tables[0].shape[1], tables[1].shape[1]):
                raise ValueError("a DETR gives logits (1, N, C) and boxes (1, N, 4)")
            logits, boxes = tables if tables[1].shape[1] == 4 else tables[::-1]
            scores = logits.softmax(1)[:, :-1] if self.head == "detr" else logits.sigmoid()
        elif not tables or tables[0].shape[is_v5] < 5 + is_v5:
            raise ValueError("a raw YOLO gives one table, with a box and each class's score")
        elif is_v5:
            boxes, scores = tables[0][:, :4], tables[0][:, 5:] * tables[0][:, 4:5]
        else:
            boxes, scores = tables[0].T[:, :4], tables[0].T[:, 4:]
        if boxes.isnan().any() or not ((scores >= -1e-4) & (scores <= 1 + 1e-4)).all():
            raise ValueError(f"read as {self.head}, its scores are NaN or not from 0 to 1")
        return box_convert(boxes, "cxcywh", "xyxy"), scores.clamp(0, 1)

    def _decoded(self, outputs: list[Tensor]) -> Instances:
        boxes, scores = self._scores(outputs)
        if self.head == "detr-sigmoid":
            best, pairs = scores.flatten().topk(min(self.best, scores.numel()))
            return Instances(boxes[pairs // scores.shape[1]], pairs % scores.shape[1], best)
        best, labels = scores.max(1)
        found = Instances(boxes, labels, best)[best.argsort(descending=True, stable=True)]
        if self.is_detr:
            return found
        found = found[found.scores > SCORE_THRESHOLD][:_BEFORE_NMS]
        return found[batched_nms(found.boxes, found.scores, found.labels, NMS_IOU)[:MAX_DETECTIONS]]

    def _listed(self, outputs: list[Tensor]) -> Instances:
        parts = self._by_word(outputs)
        kind = next(word for word in parts if word in _BOXES)
        boxes, labels, scores = parts[kind], parts["label"].flatten(), parts["score"].flatten()
        if not len(boxes) == len(labels) == len(scores):
            raise ValueError(f"read as {self}, its boxes, scores and labels differ in number")
        boxes = boxes[:, [1, 0, 3, 2]] if kind == "yxyx" else box_convert(boxes, kind, "xyxy")
        count = int(parts["count"].flatten()[0]) if "count" in parts else None
        found = Instances(boxes, labels, scores)[:count]
        return found[(found.scores != 0) & (found.labels != -1)]  # a fixed length is padded

    def _by_word(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        """Each word is one output, but the one that holds the boxes may have further columns."""
        words = self.columns
        box = next(n for n, word in enumerate(words) if word in _BOXES)
        starts_an_output = box < len(outputs) and outputs[box].ndim > 1
        start = box if starts_an_output else 0
        table = outputs[start]
        end = start + (table.shape[-1] if table.ndim > 1 else 0) - 3
        others = [*outputs[:start], *outputs[start + 1 :]]
        alone = [*words[:start], *words[end:]]
        if not box < end <= len(words) or len(alone) > len(others):
            raise ValueError(f"its outputs are not {self}")
        widths = [4 if word in _BOXES else 1 for word in words[start:end]]
        columns = table.flatten(0, -2).split(widths, 1)
        return dict(zip([*words[start:end], *alone], [*columns, *others], strict=False))
