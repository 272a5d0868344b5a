"""An ONNX file, run by ONNX Runtime. What the file does not tell is asked for, never guessed."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image

from robust_det.core.files import sha256
from robust_det.core.registry import FAMILIES
from robust_det.data import load_dataset
from robust_det.detectors.family import Names, Options, Weights, warn_ignored
from robust_det.detectors.onnx_exports import Export, recognise
from robust_det.detectors.onnx_input import FITS, UNITS, Input, Sides
from robust_det.detectors.onnx_output import HEADS, Output
from robust_det.detectors.query_only import QueryOnly
from robust_det.detectors.transform import luma, scale_boxes
from robust_det.detectors.yolo import MAX_DETECTIONS, NMS_IOU, SCORE_THRESHOLD

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_TYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8}
_WRAP = "wrap it in RobustDetector.from_function"


@dataclass
class OnnxFile:
    graph: "_Graph"
    export: Export
    digest: bytes


@FAMILIES.register("onnx")
class OnnxAdapter(QueryOnly):
    library, needs = "onnxruntime", "the onnx extra"
    takes = ("onnx_input", "onnx_output")
    priority = 1

    @classmethod
    def loads(cls, name: str, weights: Weights) -> bool:
        return name.lower().endswith(".onnx")

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, None]:
        if weights != "DEFAULT":
            raise ValueError(f"{name} brings its own weights; drop --weights")
        return _read(Path(name).expanduser()), None

    @classmethod
    def adapts(cls, model: object) -> bool:
        return isinstance(model, OnnxFile)

    def __init__(self, file: OnnxFile, options: Options) -> None:
        holder, export = nn.Module(), file.export
        holder.register_buffer("sha256", torch.tensor(list(file.digest), dtype=torch.uint8))
        super().__init__(holder, 0)
        self._cached_graph = graph = file.graph
        self.output = export.output.told(options.onnx_output or "")
        self.input = _fitted(export.input, graph, options)
        _ask_for_the_rest(self.input, self.output, graph)
        photo = load_dataset(limit=1).image(0)
        try:  # one image now, so that a wrong reading stops the run before any work
            count = self.output.classes_in(graph.run(self.input.pixels(photo)[0]))
            self._name(options.classes or export.classes, count)
            self.detect([photo])
        except ValueError as error:
            raise ValueError(f"{graph.path}: {error}. It has {graph}.") from None
        self.notes = (f"The graph takes {self.input}, and gives {self.output}.", *export.notes)
        if self.output.head in ("yolo", "yolov5"):
            self.max_detections = MAX_DETECTIONS
            self.notes += (f"Its scores over {SCORE_THRESHOLD} go through NMS at {NMS_IOU}.",)

    def answer(self, image: Tensor) -> dict[str, Tensor]:
        pixels, size, (top, left) = self.input.pixels(image)
        found = self.output.detections(self._cached_graph.run(pixels), *pixels.shape[1:])
        boxes = found.boxes - found.boxes.new_tensor([left, top] * 2)
        boxes = scale_boxes(boxes, size, image.shape[1:])
        if self.input.fit in ("letterbox", "corner"):
            boxes = clip_boxes_to_image(boxes, tuple(image.shape[1:]))
        return {"boxes": boxes, "labels": found.labels, "scores": found.scores}

    def _name(self, names: Names | None, count: int | None) -> None:
        if count is not None:  # a raw head's columns are its labels
            self._count, self.may_skip_zero = count, self.output.first == 1
            self.classes = list(names) if names and len(names) == count else None
            return
        if not names:
            raise ValueError("it does not name its classes; give them as --classes name,name,...")
        starts_blank = (names[0] or "background").strip("_").lower() in ("background", "bg", "n/a")
        if self.output.first is None and not starts_blank:
            raise ValueError(
                f"is {names[0]!r} its label 0 or 1? Add from-0 or from-1 to --onnx-output"
            )
        self.may_skip_zero = self.output.first == 1 and not starts_blank
        by_label = [None, *names] if self.may_skip_zero else list(names)
        self.classes, self._count = by_label, len(by_label)


class _Graph:
    """The session, and how an image lies in its input."""

    def __init__(self, path: Path) -> None:
        self.path, self.session = path, _session(path)
        self.image, *self.others = self.session.get_inputs()
        shape = [side if isinstance(side, int) else 0 for side in self.image.shape]
        self.channels_last = len(shape) > 2 and shape[-3] not in (0, 1, 3)
        self.channels_last |= len(shape) > 2 and shape[-1] in (1, 3)
        self.dtype = _TYPES.get(self.image.type.removeprefix("tensor(").rstrip(")"))
        is_usual = all(each.name == "pixel_mask" for each in self.others)
        if len(shape) not in (3, 4) or self.dtype is None or not is_usual:
            raise ValueError(f"{path} takes more or other than an image. It has {self}; {_WRAP}")
        self.batch = max(shape[0], 1) if len(shape) == 4 else 0
        *sides, self.channels = shape[-3:] if self.channels_last else [*shape[-2:], shape[-3]]
        self.size: Sides | None = (sides[0], sides[1]) if all(sides) else None

    def __str__(self) -> str:
        both = self.session.get_inputs(), self.session.get_outputs()
        inputs, outputs = (", ".join(f"{v.name} {v.shape}" for v in each) for each in both)
        return f"the input {inputs} and the outputs {outputs}"

    def run(self, pixels: Tensor) -> list[Tensor]:
        pixels = luma(pixels) if self.channels == 1 else pixels
        sides = pixels.shape[1:]
        pixels = pixels.permute(1, 2, 0) if self.channels_last else pixels
        pixels = pixels.round().clamp(0, 255) if self.dtype is np.uint8 else pixels
        pixels = pixels.expand(self.batch, -1, -1, -1) if self.batch else pixels
        feed = {self.image.name: np.ascontiguousarray(pixels.numpy(), self.dtype)}
        for mask in self.others:  # Optimum fixes its size, and the graph then stretches it
            pairs = zip(mask.shape, (self.batch, *sides), strict=True)
            shape = [fixed if isinstance(fixed, int) else side for fixed, side in pairs]
            feed[mask.name] = np.ones(shape, np.int64 if "int" in mask.type else np.float32)
        try:
            outputs = self.session.run(None, feed)
        except Exception as error:  # its errors have no base class of their own
            raise ValueError(f"ONNX Runtime failed ({' '.join(str(error).split())})") from None
        tensors = [torch.from_numpy(np.asarray(each, np.float32)) for each in outputs]
        return [each[:1] if self.batch > 1 else each for each in tensors]


def _fitted(known: Input, graph: _Graph, options: Options) -> Input:
    """With what the graph fixes, and what the user says."""
    if graph.dtype is np.uint8:
        known = known.told("0-255")
    if graph.size and known.fit in ("as-is", "within"):  # how it was fed is then unknown
        known = replace(known, fit=None)
    told = known.told(options.onnx_input or "")
    least, most = options.min_size, options.max_size
    if (least or most) and (graph.size or told.fit == "as-is"):
        warn_ignored("min_size" if least else "max_size", "the ONNX file sets its own size")
    if graph.size:
        if told.fit in ("as-is", "within"):
            height, width = graph.size
            mend = "say stretch, letterbox or corner in --onnx-input"
            raise ValueError(f"{graph.path} takes only {width}x{height} pixels; {mend}")
        return replace(told, size=graph.size, stride=0)
    size = told.size if (told.fit == "within") == (known.fit == "within") else None
    if told.fit == "within" and (least or size):
        size = least or size[0], most or (size[1] if size else 1333)  # type: ignore[index]
    elif told.fit != "within" and (side := most or least):
        size = side, side
    return replace(told, size=size)


def _ask_for_the_rest(takes: Input, gives: Output, graph: _Graph) -> None:
    questions = []
    if takes.mean is None or takes.std is None:
        questions.append(f"its pixels' units: --onnx-input {' | '.join(UNITS)} | mean=...,std=...")
    if takes.fit is None:
        fits = FITS[1:4] if graph.size else FITS
        questions.append(f"how an image is fitted to it: add {' | '.join(fits)} to --onnx-input")
    elif takes.fit != "as-is" and takes.size is None:
        questions.append("the size of its input: --min-size N")
    if not (gives.head or gives.columns):
        choices = " | ".join([*HEADS, "xyxy,score,label"])
        questions.append(f"what its outputs mean: --onnx-output {choices} (see docs/models.md)")
    if questions:
        listed = "".join(f"\n  {question}" for question in questions)
        raise ValueError(f"{graph.path} has {graph}, and does not tell{listed}")


def _read(path: Path) -> OnnxFile:
    try:
        import onnx
        import onnxruntime  # noqa: F401
        from google.protobuf.message import DecodeError
    except ImportError as error:
        mend = "pip install '.[onnx]' in robust_det's folder"
        raise ImportError(f"{path} needs the onnx extra: {mend}") from error
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}; check --model")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise ValueError(f"{path} is not an ONNX file, or is cut short; export it again") from None
    graph = _Graph(path)  # which also checks where its weights lie
    try:
        export = recognise(model, path)
    except (ValueError, SyntaxError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot use {path} or the configs beside it: {error}") from None
    entries = (entry for each in model.graph.initializer for entry in each.external_data)
    weights = sorted({path.parent / each.value for each in entries if each.key == "location"})
    digests = "".join(map(sha256, [path, *weights]))
    return OnnxFile(graph, export, hashlib.sha256(digests.encode()).digest())


def _session(path: Path) -> "InferenceSession":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # what matters is raised
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs too
    try:
        return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no base class of their own
        cause = " ".join(str(error).split())
        raise ValueError(f"ONNX Runtime cannot load {path} ({cause}); export it again") from None
