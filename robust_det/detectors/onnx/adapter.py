"""An ONNX file: scores from ONNX Runtime, and gradients from its graph converted to torch.

Anything that the file does not specify must come from the user. It is never guessed.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from robust_det.core.candidates import NEVER, Candidates
from robust_det.core.instances import Instances
from robust_det.core.options import warn_ignored
from robust_det.core.padded import CandidateBatch, ImageBatch, stack, unstack
from robust_det.core.settings import ModelOptions
from robust_det.core.shapes import SHAPE_NAMES
from robust_det.data import load_dataset
from robust_det.data.labels import coco_names
from robust_det.detectors.adapter import Capability
from robust_det.detectors.boxes import Fitted, restored
from robust_det.detectors.devices import choose_device
from robust_det.detectors.family import Family, Names, Weights, boxes_only, is_background
from robust_det.detectors.onnx.exports import recognise
from robust_det.detectors.onnx.graph import Graph
from robust_det.detectors.onnx.inputs import FITS, UNITS, Input
from robust_det.detectors.onnx.outputs import HEADS, Output, Scored
from robust_det.detectors.wrappers.outputs import check_detections, read_detections
from robust_det.detectors.yolo import MAX_DETECTIONS, SCORE_THRESHOLD, best_of_each_box
from robust_det.detectors.yolo_shapes import YoloShapes

_GRADIENTS: frozenset[Capability] = frozenset({"candidates", "losses", "features"})
_COCO_CLASSES = 80
_MIN_BOXES = 20  # with fewer, their layout cannot show that the output was misread
_TINY_SIDE = 4  # pixels
_CORNER = 0.2  # of the input's side


class OnnxAdapter(Family):
    library = "onnxruntime"
    needs = "the onnx extra"
    takes = ("onnx_input", "onnx_output")
    priority = 1
    takes_half_precision = False
    _selects_itself = False
    """Whether the detections follow from the candidates. Else the graph's selection or rounding was cut off."""

    @classmethod
    def loads(cls, name: str, weights: Weights) -> bool:
        return name.lower().endswith(".onnx")

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, None]:
        if weights != "DEFAULT":
            raise ValueError(f"{name} brings its own weights; drop --weights")
        return Graph(Path(name).expanduser()), None

    @classmethod
    def adapts(cls, model: object) -> bool:
        return isinstance(model, Graph)

    def __init__(self, graph: Graph, options: ModelOptions) -> None:
        export = recognise(graph)
        holder = nn.Module()  # a run knows its model by a module's tensors
        holder.register_buffer("sha256", torch.tensor(list(graph.digest()), dtype=torch.uint8))
        super().__init__(holder, 0)
        self._cached_graph = graph
        self.output = export.output.told(options.onnx_output or "")
        self.input = _completed(export.input, graph, options)
        _check_fully_described(self.input, self.output, graph)
        photo = load_dataset(limit=1).image(0)
        pixels = self.input.fitted(photo).pixels
        try:  # one image now, so that a wrong reading stops the run before any work
            names = options.classes or export.classes
            if self.output.is_raw:
                self._name_columns(names, self._try_reading(pixels))
            else:
                self._name_labels(names, pixels)
            self._detect_in(photo)
        except ValueError as error:
            raise ValueError(f"{graph.path}: {error}. It has {graph}.") from None
        reading = f"The graph takes {self.input}, and gives {self.output}"
        if self.output.is_raw and not self.output.is_detr:
            self.max_detections = MAX_DETECTIONS
            if self.output.nms < 1:
                reading += f"; scores over {SCORE_THRESHOLD} go through NMS at {self.output.nms:g}"
        self.notes = (f"{reading}.", *export.notes)
        has_extras = self.output.has_prototypes or self.output.values_per_point
        if has_extras and self.output.classes and self.input.fit == "letterbox":
            self.iou_types = export.iou_types
        else:
            self.notes += tuple(boxes_only(f"{SHAPE_NAMES[kind]}s") for kind in export.iou_types)
        if options.black_box:
            self.withheld = _GRADIENTS
        else:
            self._convert(pixels, choose_device(options.device))

    def detect(self, images: list[Tensor]) -> list[Instances]:
        return list(map(self._detect_in, images))

    def _detect_in(self, image: Tensor) -> Instances:
        fitted = self.input.fitted(image.detach().to("cpu", torch.float32))
        if self.output.is_raw:
            scored = self._without_background(self._scored(fitted.pixels))
            detections = self.output.selected(scored)
        else:
            detections = self._listed(fitted.pixels)
        (boxes,) = self._restored(detections.boxes[None], [fitted])
        result = {"boxes": boxes, "labels": detections.labels, "scores": detections.scores}
        detections = read_detections(result, image)
        check_detections(detections, image, self.labels)
        if self.iou_types and self.with_shapes:
            (candidates,) = self._as_candidates([scored], [image], [fitted]).each()
            return candidates.with_shapes(detections)
        return detections

    def _scored(self, pixels: Tensor) -> Scored:
        """Run a graph that gives a raw output."""
        outputs = self._cached_graph.of_first_image(self._cached_graph.run(pixels))
        return self.output.scored(outputs, (pixels.shape[1], pixels.shape[2]))

    def _listed(self, pixels: Tensor) -> Instances:
        """Run a graph that gives finished detections."""
        outputs = self._cached_graph.of_first_image(self._cached_graph.run(pixels))
        listed = self.output.listed(outputs, (pixels.shape[1], pixels.shape[2]))
        if self._cached_graph.batch <= 1:
            return listed
        # A table without a batch axis has the rows of every copy of the image.
        rows = torch.column_stack([listed.boxes, listed.labels, listed.scores]).unique(dim=0)
        return Instances(rows[:, :4], rows[:, 4], rows[:, 5])

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return self._candidates(images).each()

    def candidate_batch(self, images: ImageBatch) -> CandidateBatch:
        return self._candidates(images.each())

    def batch_key(self, height: int, width: int) -> Hashable:
        return self.input.padded_size(self.input.resized_size(height, width))

    def _candidates(self, images: list[Tensor]) -> CandidateBatch:
        fitted = list(map(self.input.fitted, images))
        converted = self._cached_converted_for(images[0].device)
        scored = converted.scored([image.pixels for image in fitted])
        return self._as_candidates(list(map(self._without_background, scored)), images, fitted)

    def _as_candidates(
        self, scored: list[Scored], images: list[Tensor], fitted: list[Fitted]
    ) -> CandidateBatch:
        input_boxes = stack([table.boxes for table in scored]).to(images[0])
        scores = stack([table.scores for table in scored]).to(images[0])
        boxes = self._restored(input_boxes, fitted)
        logits = _logits(scores)

        def each() -> list[Candidates]:
            counts = [(len(table.boxes),) for table in scored]
            rows = unstack(boxes, counts), unstack(logits, counts), scored, fitted, images
            return list(map(self._image_candidates, *rows))

        restore = partial(self._restored, fitted=fitted)
        postprocess = partial(best_of_each_box, input_boxes, scores, self.output.nms, restore)
        has_plain_nms = self._selects_itself and self.nms_iou and not self.output.is_rotated
        return CandidateBatch(boxes, logits, each, postprocess if has_plain_nms else None)

    def _image_candidates(
        self, boxes: Tensor, logits: Tensor, scored: Scored, fitted: Fitted, image: Tensor
    ) -> Candidates:
        candidates = Candidates(boxes, logits, partial(self._postprocess, scored, fitted, image))
        if not self.iou_types or scored.extras is None:
            return candidates
        prototypes = None if scored.prototypes is None else scored.prototypes.to(boxes)
        shapes = YoloShapes(
            scored.extras.to(boxes), prototypes, self.output.values_per_point, fitted
        )
        return shapes.added_to(candidates)

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        converted = self._cached_converted_for(images[0].device)
        return [converted.backbone_maps(self.input.fitted(image).pixels) for image in images]

    def resize(self, image: Tensor) -> Tensor:
        return self.input.resize(image)

    def _convert(self, pixels: Tensor, device: torch.device) -> None:
        from robust_det.detectors.onnx.converted import Converted  # it imports onnx

        @cache
        @torch.inference_mode(False)
        def converted_for(device: torch.device) -> Converted:
            return Converted(self._cached_graph, self.output, self.labels.stop, pixels, device)

        try:
            converted = converted_for(device)
        except ValueError as cause:
            self.withheld = _GRADIENTS
            self.notes = (*self.notes, f"The graph gives no gradients: {cause}.")
            return
        self._cached_converted_for = converted_for
        self.nms_iou = converted.nms_iou
        self._selects_itself = self.output.is_raw and not converted.is_quantised
        if converted.is_quantised:
            note = "Gradients cross the graph's rounding straight-through (BPDA)."
            self.notes = (*self.notes, note)

    def _postprocess(self, scored: Scored, fitted: Fitted, image: Tensor) -> tuple[Tensor, ...]:
        if not self._selects_itself:
            detections = self._detect_in(image)
            return detections.boxes, detections.labels, detections.scores
        detections = self.output.selected(scored).to(image.device, image.dtype)
        (boxes,) = self._restored(detections.boxes[None], [fitted])
        return boxes, detections.labels, detections.scores

    def _restored(self, boxes: Tensor, fitted: list[Fitted]) -> Tensor:
        return restored(boxes, fitted, clips=self.input.fit in ("letterbox", "corner"))

    def _without_background(self, scored: Scored) -> Scored:
        """Zero the first column of scores if it is the background, which would always win."""
        is_table = "scores" in self.output.columns or self.output.decode
        has_background = self.output.first == 1 or (self.classes and is_background(self.classes[0]))
        if not (is_table and has_background):
            return scored
        scores = torch.cat([scored.scores[:, :1] * 0, scored.scores[:, 1:]], 1)
        return scored._replace(scores=scores)

    def _try_reading(self, pixels: Tensor) -> int:
        """Check that a raw output decodes to plausible boxes and scores, and return its number of classes."""
        boxes, scores, *_ = self._scored(pixels)
        problem = None
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2 / boxes.new_tensor(pixels.shape[:0:-1])
        if boxes.isnan().any() or not ((scores >= -1e-4) & (scores <= 1 + 1e-4)).all():
            problem = "its scores are NaN or not from 0 to 1"
        elif len(boxes) < _MIN_BOXES:
            pass
        elif (centres.abs().amax(1) < _CORNER).float().mean() > 0.95:
            problem = "all its boxes lie in one corner; in --onnx-output, try fractions, or yolox for undecoded cells"
        elif ((boxes[:, 2:] - boxes[:, :2]).abs().amax(1) < _TINY_SIDE).float().mean() > 0.95:
            problem = "all its boxes are specks; in --onnx-output, try fractions, or yolox for undecoded cells"
        elif ((centres - 0.5).abs().amax(1) > 0.75).float().mean() > 0.5:
            problem = "most of its boxes lie outside the image"
        elif (boxes[:, 2:] < boxes[:, :2]).any(1).float().mean() > 0.8:
            problem = "most of its boxes are inverted"
        if problem:
            raise ValueError(f"read as {self.output}, {problem}")
        return scores.shape[1]

    def _name_columns(self, names: Names | None, count: int) -> None:
        """Name the labels of a raw output, which are its columns."""
        self._count = count
        self.may_skip_zero = self.output.first == 1
        self.classes = list(names) if names and len(names) == count else None
        named = sum(map(bool, names or ()))  # COCO's list has gaps, which a model may close
        if names and {len(names), named}.isdisjoint({count, count - self.may_skip_zero}):
            hints = {
                -1: "; if the first is a background, add from-1 to --onnx-output",
                1: "; is it another head?",
            }
            raise ValueError(
                f"read as {self.output}, it scores {count} classes, and there are {len(names)} "
                f"class names{hints.get(len(names) - count, '')}"
            )

    def _name_labels(self, names: Names | None, pixels: Tensor) -> None:
        """Name the labels of finished detections. `pixels` show a person."""
        if not names:
            raise ValueError("it does not name its classes; give them as --classes name,name,...")
        if list(names) == coco_names():
            # Where COCO's classes are numbered without gaps, a person is 0, which is otherwise unused.
            listed = self._listed(pixels)
            best_labels = listed.labels[listed.scores.argsort()[-1:]].tolist()
            if self.output.classes == _COCO_CLASSES or best_labels == [0]:
                self.classes = list(filter(None, names))
                self._count = _COCO_CLASSES
                return
        if self.output.first is None and not is_background(names[0]):
            raise ValueError(
                f"is {names[0]!r} its label 0 or 1? Add from-0 or from-1 to --onnx-output"
            )
        self.may_skip_zero = self.output.first == 1 and not is_background(names[0])
        self.classes = [None, *names] if self.may_skip_zero else list(names)
        self._count = len(self.classes)


def _logits(scores: Tensor) -> Tensor:
    """Undo the sigmoid. A score of 0 is a class that the row never reports."""
    bounded = scores.detach().clamp(1e-30, 1 - 1e-7) + (scores - scores.detach())
    return (bounded.log() - (-bounded).log1p()).masked_fill(scores <= 0, NEVER)


def _completed(known: Input, graph: Graph, options: ModelOptions) -> Input:
    """Complete the input's description with the graph's fixed type and size, and the user's options."""
    if graph.takes_bytes:
        known = known.told("0-255")
    if graph.size and known.fit in ("as-is", "within"):  # how it was fed is then unknown
        known = replace(known, fit=None)
    told = known.told(options.onnx_input or "")
    if graph.takes_bytes and (told.mean, told.std) != UNITS["0-255"]:
        raise ValueError(
            f"{graph.path} takes 8-bit pixels; give no units in --onnx-input but 0-255"
        )
    least = options.min_size
    most = options.max_size
    if (least or most) and (graph.size or told.fit == "as-is"):
        warn_ignored("min_size" if least else "max_size", "the ONNX file sets its own size")
    if graph.size:
        if told.fit in ("as-is", "within"):
            height, width = graph.size
            fix = "give stretch, letterbox or corner in --onnx-input"
            raise ValueError(f"{graph.path} takes only {width}x{height} pixels; {fix}")
        return replace(told, size=graph.size, stride=0)
    size = told.size if (told.fit == "within") == (known.fit == "within") else None
    if told.fit == "within" and (least or size):
        size = least or size[0], most or (size[1] if size else 1333)  # type: ignore[index]
    elif told.fit != "within" and (side := most or least):
        size = side, side
    return replace(told, size=size)


def _check_fully_described(takes: Input, gives: Output, graph: Graph) -> None:
    questions = []
    if takes.mean is None or takes.std is None:
        questions.append(f"its pixels' units: --onnx-input {' | '.join(UNITS)} | mean=...,std=...")
    if takes.fit is None:
        fits = FITS[1:4] if graph.size else FITS
        questions.append(f"how an image is fitted to it: add {' | '.join(fits)} to --onnx-input")
    elif takes.fit != "as-is" and takes.size is None:
        questions.append("the size of its input: --min-size N")
    if not gives.is_known:
        choices = " | ".join([*HEADS, "xyxy,score,label", "xyxy,scores", "module:function"])
        questions.append(f"what its outputs mean: --onnx-output {choices} (see docs/onnx.md)")
    if questions:
        listed = "".join(f"\n  {question}" for question in questions)
        raise ValueError(f"{graph.path} has {graph}, and does not specify{listed}")
