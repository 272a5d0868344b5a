"""What the usual exporters leave in an ONNX file, or beside it, that tells how to use it."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robust_det.data.text import read_json
from robust_det.detectors.family import Names
from robust_det.detectors.onnx_input import UNITS, Input
from robust_det.detectors.onnx_output import Output

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, ValueInfoProto

# These move or select values, and leave them as they are.
_NEUTRAL = ("Identity", "Cast", "Split", "Squeeze", "Unsqueeze", "Gather", "Slice", "Reshape")
_NEUTRAL += ("SplitToSequence", "SequenceAt")  # type: ignore[assignment]


@dataclass
class Export:
    input: Input = field(default_factory=Input)
    output: Output = field(default_factory=Output)
    classes: Names | None = None
    notes: tuple[str, ...] = ()


def recognise(model: "ModelProto", file: Path) -> Export:
    """`model` is the file's `ModelProto`. Whatever it does not show stays unknown."""
    metadata = {each.key: each.value for each in model.metadata_props}
    if metadata.get("author") == "Ultralytics":
        return _ultralytics(metadata, _shape(model.graph.output[0]))
    if [each.name for each in model.graph.output][:2] == ["logits", "pred_boxes"]:
        return _transformers(file, _shape(model.graph.output[0]))
    return _torchvision(model.graph)


def _shape(value: "ValueInfoProto") -> list[int]:
    """0 where it is not fixed."""
    return [each.dim_value for each in value.type.tensor_type.shape.dim]


def _ultralytics(metadata: dict[str, str], shape: list[int]) -> Export:
    if metadata.get("task") != "detect":
        raise ValueError(f"it is for the task {metadata.get('task')}; export a detection model")
    names, size, options, end2end = (
        ast.literal_eval(metadata.get(key, "None")) for key in ("names", "imgsz", "args", "end2end")
    )
    classes = [str(name) for _, name in sorted((names or {}).items())]
    export = Export(classes=None if all(map(str.isdigit, classes)) else classes)
    if re.search(r"(?i)rt-?detr", metadata.get("description", "") + metadata.get("head", "")):
        return export  # which has another input and output than a YOLO's
    stride = max(int(metadata.get("stride", 32)), 32)
    export.input = Input(*UNITS["0-1"], "letterbox", size and tuple(size), stride)
    if (options or {}).get("nms") is True or end2end:
        export.output = Output(columns=("xyxy", "score", "label"), first=0)
        export.notes = ("The graph's own score threshold and limit on detections apply.",)
    elif shape[1:2] in ([4 + len(classes)], [0]):
        export.output = Output("yolo")
    return export


def _transformers(file: Path, logits: list[int]) -> Export:
    """Optimum writes the model's two configs beside the file, or above its folder onnx/."""
    here, export = file.absolute().parent, Export()
    home = here.parent if here.name == "onnx" and not (here / "config.json").exists() else here
    if (home / "config.json").is_file():
        config = read_json(home / "config.json")
        names = [name for _, name in sorted((int(k), v) for k, v in config["id2label"].items())]
        if not all(re.fullmatch(r"LABEL_\d+", name) for name in names):
            export.classes = [None if name == "N/A" else name for name in names]
        head = {len(names) + 1: "detr", len(names): "detr-sigmoid"}.get(logits[-1])
        is_real_time = re.match(r"rt_detr|d_fine", config.get("model_type", ""))
        export.output = Output(head, best=config.get("num_queries", 300) if is_real_time else 100)
    if (home / "preprocessor_config.json").is_file():
        export.input = _processor(read_json(home / "preprocessor_config.json"))
    return export


def _processor(config: dict[str, Any]) -> Input:
    gain = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    statistics = UNITS["0-1"]
    if config.get("do_normalize", True):
        statistics = config["image_mean"], config["image_std"]
    mean, std = (tuple((np.ravel(each) / gain).round(9).tolist()) for each in statistics)
    known, size = Input(mean, std, antialias=True), config.get("size")
    if isinstance(size, int):  # as older versions wrote it
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if config.get("pad_size") or config.get("resample", 2) != 2 or not size:
        return known
    if not config.get("do_resize", True):
        return replace(known, fit="as-is")
    if size.get("shortest_edge"):
        limits = size["shortest_edge"], size.get("longest_edge") or 1333
        return replace(known, fit="within", size=limits)
    if size.get("height"):
        return replace(known, fit="stretch", size=(size["height"], size["width"]))
    return known


def _torchvision(graph: "GraphProto") -> Export:
    """Its detectors normalise, resize and suppress inside the graph."""
    operators = {node.op_type for node in graph.node}
    outputs = [(len(_shape(each)), each.type.tensor_type.elem_type) for each in graph.output]
    floats, integers = (1, 1), (1, 7)  # of rank 1, by ONNX's numbers for float32 and int64
    is_listed = outputs[:3] in ([(2, 1), floats, integers], [(2, 1), integers, floats])
    mean = next(_subtracted_first(graph), None)
    if not (is_listed and "Resize" in operators and mean is not None and 0 < mean.max() < 1):
        return Export()
    columns = ("score", "label") if outputs[1] == floats else ("label", "score")
    # Only an R-CNN is sure to keep label 0 for the background.
    output = Output(columns=("xyxy", *columns), first=1 if "RoiAlign" in operators else None)
    return Export(Input(*UNITS["0-1"], "as-is"), output)


def _subtracted_first(graph: "GraphProto") -> Iterator[np.ndarray]:
    """Constants that are taken from the input before anything else changes its values."""
    from onnx.numpy_helper import to_array

    constants = {each.name: each for each in graph.initializer}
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
