"""Runs an ONNX file in ONNX Runtime, and builds its inputs from an image."""

import hashlib
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from robust_det.core.files import sha256
from robust_det.core.privacy import turn_off_telemetry
from robust_det.detectors.onnx.inputs import Sides
from robust_det.detectors.transform import luma

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto
    from onnxruntime import InferenceSession

_MOST_AXES = 8
_TYPES: dict[str, type] = {
    "float": np.float32,
    "float16": np.float16,
    "double": np.float64,
    "uint8": np.uint8,
    "int64": np.int64,
    "int32": np.int32,
    "bool": np.bool_,
}
# The further inputs that can be filled in, by their names. RT-DETR and D-FINE put the width first.
_OTHER_INPUTS = {
    "mask": r"pixel_mask",
    "width and height": r"orig_(target_)?sizes?",
    "height and width": r"(im|img|image)_(shape|sizes?)|target_sizes",
    "scale": r"scale_factor",
}


class Graph:
    """An ONNX Runtime session for one file, which it loads from `source`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.proto = _read(path)
        self.source: Path | bytes = path
        external = _external_tensors(self.proto)
        self._weight_files = sorted({path.parent / _location(tensor) for tensor in external})
        if missing := [file for file in self._weight_files if not file.is_file()]:
            raise FileNotFoundError(f"{path} keeps its weights in {missing[0]}; copy that file too")
        if any(math.prod(tensor.dims) <= _MOST_AXES for tensor in external):
            # ONNX Runtime cannot read a shape or a list of axes from outside the file.
            self.proto = _read(path, with_weights=True)
            self.source = self.proto.SerializeToString()
        self.session = session_of(self.source)
        self.roles = {port.name: _role(port.name) for port in self.session.get_inputs()}
        images = [port for port in self.session.get_inputs() if not self.roles[port.name]]
        self.dtypes = {
            port.name: _TYPES.get(port.type.removeprefix("tensor(").rstrip(")"))
            for port in self.session.get_inputs()
        }
        if len(images) != 1 or len(images[0].shape) not in (3, 4) or None in self.dtypes.values():
            raise ValueError(
                f"{path} takes inputs other than one image and its size. It has {self}; "
                "wrap it in RobustDetector.from_function"
            )
        shape = [side if isinstance(side, int) else 0 for side in images[0].shape]
        self.takes_bytes = self.dtypes[images[0].name] is np.uint8
        self.channels_last = shape[-3] not in (0, 1, 3) or shape[-1] in (1, 3)
        self.batch = max(shape[0], 1) if len(shape) == 4 else 0
        *sides, self.channels = shape[-3:] if self.channels_last else [*shape[-2:], shape[-3]]
        self.size: Sides | None = (sides[0], sides[1]) if all(sides) else None

    def __str__(self) -> str:
        inputs = ", ".join(f"{port.name} {port.shape}" for port in self.session.get_inputs())
        outputs = ", ".join(f"{port.name} {port.shape}" for port in self.session.get_outputs())
        return f"the input {inputs} and the outputs {outputs}"

    def digest(self) -> bytes:
        """Hash the file, and any weights that lie beside it."""
        digests = map(sha256, [self.path, *self._weight_files])
        return hashlib.sha256("".join(digests).encode()).digest()

    def inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return every input for (3, H, W) pixels, differentiably. Boxes then come in these pixels."""
        pixels = luma(pixels) if self.channels == 1 else pixels
        height, width = pixels.shape[1:]
        pixels = pixels.permute(1, 2, 0) if self.channels_last else pixels
        if self.takes_bytes:
            pixels = (pixels.round().detach() + (pixels - pixels.detach())).clamp(0, 255)
        pairs = {"width and height": [width, height], "height and width": [height, width]}
        inputs = {}
        for port in self.session.get_inputs():
            if (role := self.roles[port.name]) is None:
                inputs[port.name] = pixels.expand(self.batch, -1, -1, -1) if self.batch else pixels
                continue
            dtype = torch.int64 if "int" in port.type else torch.float32
            if role == "mask":  # Optimum fixes its size, and the graph then stretches it
                sides = zip(port.shape, (self.batch, height, width), strict=True)
                shape = [fixed if isinstance(fixed, int) else side for fixed, side in sides]
                inputs[port.name] = pixels.new_ones(shape, dtype=dtype)
            else:
                pair = pixels.new_tensor(pairs.get(role, [1, 1]), dtype=dtype)
                inputs[port.name] = pair.expand(max(self.batch, 1), 2) if port.shape[1:] else pair
        return inputs

    def run(self, pixels: Tensor, session: "InferenceSession | None" = None) -> dict[str, Tensor]:
        """Return the outputs of this graph, or of another `session` that has the same inputs."""
        session = session or self.session
        feed = {
            name: np.ascontiguousarray(tensor.numpy(), self.dtypes[name])
            for name, tensor in self.inputs(pixels).items()
        }
        try:
            values = session.run(None, feed)
        except Exception as error:  # its errors have no base class of their own
            raise ValueError(f"ONNX Runtime failed ({' '.join(str(error).split())})") from None
        return {
            output.name: torch.from_numpy(np.asarray(value, np.float32))
            for output, value in zip(session.get_outputs(), values, strict=True)
            if not isinstance(value, list)
        }

    def of_first_image(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Drop the copies of the image that filled a fixed batch, where an output has a batch axis."""
        has_copies = self.batch > 1
        return {
            name: output[:1] if has_copies and output.shape[:1] == (self.batch,) else output
            for name, output in outputs.items()
        }


def session_of(model: Path | bytes, save_to: Path | None = None) -> "InferenceSession":
    """Start a session. With `save_to`, it folds the graph's constants and writes the result there."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # what matters is raised
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs too
    if save_to:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(save_to)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        # This lets it fold quantised weights too.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        source = str(model) if isinstance(model, Path) else model
        return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no base class of their own
        cause = " ".join(str(error).split())
        name = model if isinstance(model, Path) else "the graph"
        raise ValueError(f"ONNX Runtime cannot load {name} ({cause}); export it again") from None


def _role(name: str) -> str | None:
    return next((role for role, names in _OTHER_INPUTS.items() if re.fullmatch(names, name)), None)


def _external_tensors(model: "ModelProto") -> list["TensorProto"]:
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute)
    return [tensor for tensor in (*model.graph.initializer, *constants) if tensor.external_data]


def _location(tensor: "TensorProto") -> str:
    return next(entry.value for entry in tensor.external_data if entry.key == "location")


def _read(path: Path, with_weights: bool = False) -> "ModelProto":
    turn_off_telemetry("onnxruntime")
    try:
        import onnx
        import onnxruntime  # noqa: F401
        from google.protobuf.message import DecodeError
    except ImportError as error:
        fix = "pip install '.[onnx]' in robust_det's folder"
        raise ImportError(f"{path} needs the onnx extra: {fix}") from error
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}; check --model")
    try:
        return onnx.load(path, format="protobuf", load_external_data=with_weights)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"cannot read the weights of {path}: {error}") from None
    except DecodeError:
        raise ValueError(f"{path} is not an ONNX file, or is cut short; export it again") from None
