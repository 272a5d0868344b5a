"""Recognises the usual exporters from an ONNX file and the configs beside it, to learn how to run it."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import starmap
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch

from robust_det.core.options import MOST
from robust_det.core.privacy import turn_off_telemetry
from robust_det.core.shapes import IouType
from robust_det.data.text import read_json
from robust_det.detectors.family import Names
from robust_det.detectors.huggingface.processor import (
    canvas_of,
    detection_count,
    listed_processor,
    processed_size,
    resampling_of,
    sides_of,
    statistics_of,
)
from robust_det.detectors.onnx.graph import Graph
from robust_det.detectors.onnx.inputs import UNITS, Input
from robust_det.detectors.onnx.outputs import Output
from robust_det.detectors.yolo import TASK_IOU_TYPES, TASK_NOTES

if TYPE_CHECKING:
    from onnx import GraphProto, ValueInfoProto
    from transformers import BaseImageProcessor

# These move or select values, and leave them as they are.
_NEUTRAL = {
    *("Identity", "Cast", "Split", "Squeeze", "Unsqueeze", "Gather", "Slice", "Reshape"),
    *("SplitToSequence", "SequenceAt"),
}
_PROBE_SIZES = (30, 41), (70, 23)
_NAMES_KEYS = ("names", "class_names", "classes", "labels", "id2label")


@dataclass
class Export:
    input: Input = field(default_factory=Input)
    output: Output = field(default_factory=Output)
    classes: Names | None = None
    notes: tuple[str, ...] = ()
    iou_types: tuple[IouType, ...] = ()


def recognise(graph: Graph) -> Export:
    """Read the input and output formats from the file and its configs. What they omit stays unknown."""
    metadata = {entry.key: entry.value for entry in graph.proto.metadata_props}
    outputs = {output.name: _shape(output) for output in graph.proto.graph.output}
    try:
        if metadata.get("author") == "Ultralytics":
            return _ultralytics(metadata, graph)
        if list(outputs)[:2] == ["logits", "pred_boxes"]:
            export = _transformers(graph.path, outputs["logits"])
        elif list(outputs) == ["labels", "boxes", "scores"] and len(graph.roles) > 1:
            # RT-DETR and D-FINE, from their authors' scripts
            export = Export(
                Input(*UNITS["0-1"], "stretch", antialias=True),
                Output(columns=("label", "xyxy", "score")),
            )
        else:
            export = _torchvision(graph.proto.graph)
    except (ValueError, SyntaxError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot use {graph.path} or the configs beside it: {error}") from None
    if not export.classes and (names := _class_names(metadata)):
        export.classes = names
        columns = next(iter(outputs.values()))[2:]
        if "stride" in metadata and columns == [5 + len(names)]:  # from the YOLOv5 repository
            export.input = Input(*UNITS["0-1"], "letterbox")
            export.output = Output("yolov5")
    return export


def _class_names(metadata: dict[str, str]) -> Names | None:
    """Read a list of names, or a mapping from labels to names, in Python's or JSON's notation."""
    for key in filter(metadata.__contains__, _NAMES_KEYS):
        with suppress(ValueError, SyntaxError, TypeError):
            names = ast.literal_eval(metadata[key])
            if isinstance(names, dict):
                by_label = {int(label): name for label, name in names.items()}
                names = [by_label.get(label) for label in range(min(max(by_label) + 1, MOST))]
            if isinstance(names, list | tuple) and not all(str(name).isdigit() for name in names):
                return [None if name is None else str(name) for name in names]
    return None


def _shape(value: "ValueInfoProto") -> list[int]:
    """Return a value's shape, with 0 for each dynamic axis."""
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim]


def _ultralytics(metadata: dict[str, str], graph: Graph) -> Export:
    if (task := metadata.get("task")) not in TASK_NOTES:
        raise ValueError(f"it is for the task {task}, which has no boxes; export a detection model")
    names, size, options, end2end = (
        ast.literal_eval(metadata.get(key, "None")) for key in ("names", "imgsz", "args", "end2end")
    )
    count = len(names or ()) or None
    size = size and tuple(size)
    export = Export(classes=_class_names(metadata), notes=TASK_NOTES[task])
    export.iou_types = TASK_IOU_TYPES.get(task, ())
    description = metadata.get("description", "") + metadata.get("head", "")
    is_detr = bool(re.search(r"(?i)rt-?detr", description))
    stride = max(int(metadata.get("stride", 32)), 32)
    export.input = Input(*UNITS["0-1"], "stretch" if is_detr else "letterbox", size, stride)
    # Older exports do not say whether they are end to end, and a dynamic one has no fixed shape.
    blank = torch.full((3, *(graph.size or size or (640, 640))), 0.5, device="cpu")
    table = next(iter(graph.run(blank).values()))[0]
    is_listed = table.shape[1] == 6 and (table[:, 5] == table[:, 5].round()).all()
    if (options or {}).get("nms") is True or end2end or is_listed:
        box = "cxcywh" if is_detr or task == "obb" else "xyxy"
        columns = (box, "score", "label", "angle") if task == "obb" else (box, "score", "label")
        export.output = Output(columns=columns, fractions=is_detr, first=0, classes=count)
        export.notes += ("The graph's own score threshold and limit on detections apply.",)
    elif is_detr:
        export.output = Output("yolo", fractions=True, nms=1, classes=count)
    else:
        export.output = Output("yolo", classes=count, is_rotated=task == "obb")
        if task == "segment":
            export.output = replace(export.output, has_prototypes=True)
        elif task == "pose" and "kpt_shape" in metadata:
            values_per_point = ast.literal_eval(metadata["kpt_shape"])[-1]
            export.output = replace(export.output, values_per_point=values_per_point)
    return export


def _transformers(file: Path, logits: list[int]) -> Export:
    """Read the two configs that Optimum writes beside the file, or above its onnx/ folder."""
    folder = file.absolute().parent
    if folder.name == "onnx" and not (folder / "config.json").exists():
        folder = folder.parent
    export = Export()
    processor = None
    if (folder / "preprocessor_config.json").is_file():
        with suppress(ValueError, OSError):  # the user is then asked
            processor = _transformers_library(file).AutoImageProcessor.from_pretrained(
                folder, trust_remote_code=False
            )
            export.input = _input_of(processor)
    if not (folder / "config.json").is_file():
        return export
    config = read_json(folder / "config.json")
    by_label = {int(label): name for label, name in config["id2label"].items()}
    names = [by_label[label] for label in sorted(by_label)]
    if not all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        export.classes = [None if name == "N/A" else name for name in names]
    if logits[-1] == len(names) + 1:
        export.output = Output("detr")
    elif logits[-1] == len(names):
        _transformers_library(file)
        with suppress(ValueError):
            processor = processor or listed_processor(config.get("model_type", ""))
            queries = logits[1] or config["num_queries"]
            best = detection_count(processor, queries, len(names))
            export.output = Output("detr-sigmoid", best=best)
    return export


def _transformers_library(file: Path) -> ModuleType:
    turn_off_telemetry("transformers")
    try:
        import transformers
    except ImportError as error:
        fix = "pip install '.[hf]' in robust_det's folder"
        raise ImportError(f"the processor beside {file} needs the hf extra: {fix}") from error
    return transformers


def _input_of(processor: "BaseImageProcessor") -> Input:
    """Describe what the processor does. The fit stays unknown unless it gives the processor's own sizes."""
    mean, std = statistics_of(processor)
    mode, antialias = resampling_of(processor)
    known = Input(tuple(mean), tuple(std), antialias=antialias, bicubic=mode == "bicubic")
    sides = sides_of(processor.size)
    limits = sides.get("shortest_edge", MOST), sides.get("longest_edge", MOST)
    fits = [
        replace(known, fit="as-is"),
        replace(known, fit="stretch", size=(sides.get("height", 1), sides.get("width", 1))),
        *(replace(known, fit="within", size=limits, multiple=step) for step in (1, 16, 32)),
    ]
    theirs = [processed_size(processor, *size) for size in _PROBE_SIZES]
    matching = (fit for fit in fits if list(starmap(fit.resized_size, _PROBE_SIZES)) == theirs)
    return known if canvas_of(processor) else next(matching, known)


def _torchvision(graph: "GraphProto") -> Export:
    """Recognise a torchvision export, which normalises, resizes and runs NMS inside the graph."""
    operators = {node.op_type for node in graph.node}
    outputs = [(len(_shape(output)), output.type.tensor_type.elem_type) for output in graph.output]
    floats = (1, 1)  # rank 1, and ONNX's number for float32
    integers = (1, 7)  # the same for int64
    is_listed = outputs[:3] in ([(2, 1), floats, integers], [(2, 1), integers, floats])
    mean = next(_subtracted_first(graph), None)
    if not (is_listed and "Resize" in operators and mean is not None and 0 < mean.max() < 1):
        return Export()
    columns = ("score", "label") if outputs[1] == floats else ("label", "score")
    # Only an R-CNN is sure to keep label 0 for the background.
    output = Output(columns=("xyxy", *columns), first=1 if "RoiAlign" in operators else None)
    return Export(Input(*UNITS["0-1"], "as-is"), output)


def _subtracted_first(graph: "GraphProto") -> Iterator[np.ndarray]:
    """Yield the constants that are subtracted from the input before anything else changes its values."""
    from onnx.numpy_helper import to_array

    constants = {tensor.name: tensor for tensor in graph.initializer}
    is_input = defaultdict(bool, {graph.input[0].name: True})
    for node in graph.node:  # which are in the order of their use
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type in _NEUTRAL and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type in _NEUTRAL:
            is_input |= dict.fromkeys(node.output, is_input[node.input[0]])
        elif node.op_type == "Sub" and is_input[node.input[0]] and node.input[1] in constants:
            yield to_array(constants[node.input[1]])
