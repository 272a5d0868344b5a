"""An ONNX graph in torch, by onnx2pytorch, for its gradients. It is compared with ONNX Runtime first."""

import copy
import tempfile
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import onnx
import torch
from onnx2pytorch import ConvertModel
from onnx2pytorch.operations import NonMaxSuppression
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torchvision.ops import box_convert, nms

from robust_det.core.instances import Instances
from robust_det.defenses.resemblance import with_gradient_of
from robust_det.detectors.onnx.graph import Graph, session_of
from robust_det.detectors.onnx.outputs import Output, Scored
from robust_det.detectors.onnx.surgery import PostProcessing, widen, with_outputs
from robust_det.detectors.torchvision.regions import FollowRegions

_QUANTISING = {
    *("QuantizeLinear", "DynamicQuantizeLinear", "Round"),
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"),
}
_TOLERANCE = 0.01  # as a share of a tensor's spread
_ROUNDED_TOLERANCE = 0.25  # the same for a quantised graph
_MOST_OPENED = 200_000  # a top-k of more keeps its limit, or every step would decode them all
_MOST_LISTED = 5000


class Converted:
    """An ONNX graph converted to torch, which gives every candidate with a gradient in the pixels.

    Args:
        graph, output: the file, and how its outputs are read.
        classes: the number of labels.
        pixels: an input on which the conversion is compared with ONNX Runtime.

    Raises:
        ValueError: the graph cannot be converted. The message names the operator.
    """

    def __init__(self, graph: Graph, output: Output, classes: int, pixels: Tensor) -> None:
        self.graph, self.output, self.classes = graph, output, classes
        model = _simplified(graph.path)
        self.names = output.needed(graph.run(pixels))
        ending = PostProcessing(model.graph, self.names)
        expected = _intermediates(graph, model, ending.unselected(), pixels)
        shapes = {name: each.shape for name, each in graph.of_first_image(expected).items()}
        has_angles = "angle" in output.columns
        self.nms_iou = ending.nms_iou() or (0.7 if has_angles and ending.selected else None)
        self.is_quantised = any(node.op_type in _QUANTISING for node in model.graph.node)
        self.tables = None if output.is_raw else ending.tables(shapes, classes, has_angles)
        is_opened = not (output.is_raw or self.tables)
        if is_opened:
            ending.open_limits()
        self.names = self.tables or self.names
        compared = [
            node.output[0] for node in model.graph.node if node.op_type in ("Sigmoid", "Softmax")
        ]
        compared = [name for name in (*self.names, *compared) if name in expected]
        # Each device gets a conversion of its own, since the converter's branches cannot be copied.
        self._convert = partial(
            _in_torch,
            with_outputs(model, [*self.names, *compared]),
            ending.nodes if is_opened else (),
        )
        self._has_class_boxes: bool | None = None
        self._networks = {torch.device("cpu"): self._convert()}
        self._compare(expected, pixels, _ROUNDED_TOLERANCE if self.is_quantised else _TOLERANCE)

    def scored(self, pixels: Tensor) -> Scored:
        outputs = self.graph.of_first_image(self._run(pixels))
        size = pixels.shape[1], pixels.shape[2]
        outputs = {name: outputs[name] for name in self.names}
        if self.output.is_raw:
            return self.output.scored(outputs, size)
        if not self.tables:
            found = self.output.listed(outputs, size)
            # Decided once, since the tiles or the images of a batch need boxes of one shape.
            if self._has_class_boxes is None:
                self._has_class_boxes = _lists_every_class(found.labels.long())
            return _as_table(found, self.classes, self._has_class_boxes)
        boxes, scores, *angles = outputs.values()
        box_axis = max(n for n, side in enumerate(boxes.shape) if side == 4)
        boxes = boxes.movedim(box_axis, -1).reshape(-1, 4)
        scores = scores.squeeze().reshape(scores.squeeze().shape[0], -1)
        scores = scores if len(scores) == len(boxes) else scores.T
        corners = self.output.corners(boxes, size, angles[0].flatten() if angles else None)
        return Scored(corners, scores)

    def backbone_maps(self, pixels: Tensor) -> list[Tensor]:
        """Return the last map of each size that a convolution reads, until the maps grow again."""
        seen: list[Tensor] = []
        modules = self._network(pixels.device).modules()
        layers = (each for each in modules if isinstance(each, nn.Conv2d))
        hooks = [
            each.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
            for each in layers
        ]
        try:
            self._run(pixels)
        finally:
            for hook in hooks:
                hook.remove()
        stages: dict[int, Tensor] = {}
        for each in (each for each in seen if each.shape[2] > 1):
            # Padding adds a few rows, so sizes are told apart by their powers of two.
            halvings = round(torch.tensor(seen[0].shape[2] / each.shape[2]).log2().item())
            if halvings < max(stages, default=0) - 1 and halvings in stages:
                break
            stages[halvings] = each[0]
        return list(stages.values())[-4:]

    def _network(self, device: torch.device) -> nn.Module:
        if device not in self._networks:
            with torch.inference_mode(False):
                self._networks[device] = self._convert().to(device)
        return self._networks[device]

    def _run(self, pixels: Tensor) -> dict[str, Tensor]:
        network: Any = self._network(pixels.device)
        with pixels.device, _TupleIndices():
            outputs = network(**self.graph.inputs(pixels.float()))
        outputs = outputs if isinstance(outputs, list) else [outputs]
        return {
            name: each.float() for name, each in zip(network.output_names, outputs, strict=True)
        }

    def _compare(self, expected: dict[str, Tensor], pixels: Tensor, tolerance: float) -> None:
        """Refuse a conversion that fails, gives other values than ONNX Runtime, or has no gradient."""
        leaf = pixels.clone().requires_grad_()
        try:
            with torch.enable_grad():
                outputs, scored = self._run(leaf), self.scored(leaf)
                (gradient,) = torch.autograd.grad(scored.scores.sum() + scored.boxes.sum(), leaf)
        except Exception as error:  # the library may raise anything
            raise ValueError(
                f"{_failed_operator(error)} fails in torch ({_first_line(error)})"
            ) from error
        for name in outputs.keys() & expected.keys():
            # Sorted, since near ties in a top-k inside the network may come in either order.
            ours, theirs = (
                each[name].detach().flatten().sort().values for each in (outputs, expected)
            )
            spread = (theirs - theirs.mean()).norm() + 1e-4
            if ours.shape != theirs.shape or not (ours - theirs).norm() <= tolerance * spread:
                raise ValueError(
                    f"its tensor {name} has other values in torch than in ONNX Runtime"
                )
        if not gradient.isfinite().all():
            raise ValueError("in torch, its gradient holds NaN")


def _simplified(path: Path) -> onnx.ModelProto:
    """Return the graph in float32 with its constants folded, as the converter needs it."""
    model = onnx.load(path, format="protobuf")
    widen(model.graph)
    with tempfile.TemporaryDirectory() as folder:
        session_of(model.SerializeToString(), save_to=Path(folder, "model.onnx"))
        return onnx.load(Path(folder, "model.onnx"))


def _intermediates(
    graph: Graph, model: onnx.ModelProto, names: Sequence[str], pixels: Tensor
) -> dict[str, Tensor]:
    """Return the values that ONNX Runtime computes for these tensors."""
    if not names:
        return {}
    widened = copy.copy(graph)
    widened.dtypes = {
        name: np.float32 if kind is np.float16 else kind for name, kind in graph.dtypes.items()
    }
    return widened.run(pixels, session_of(with_outputs(model, names).SerializeToString()))


def _in_torch(model: onnx.ModelProto, opened: Sequence[onnx.NodeProto]) -> nn.Module:
    """Convert a graph to torch. Any top-k or NMS among the `opened` nodes is changed to keep everything."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            network = ConvertModel(model).eval().requires_grad_(False)
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):  # their maps follow, and oneDNN then copies none
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    except Exception as error:  # the library may raise anything
        raise ValueError(
            f"{_failed_operator(error)} cannot be converted ({_first_line(error)})"
        ) from error
    opened_names = {node.output[0] for node in opened}
    for node in model.graph.node:
        operator = getattr(network, network.mapping[node.output[0]])
        is_opened = node.output[0] in opened_names
        casts_to_bytes = node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.UINT8
        if node.op_type in _QUANTISING or casts_to_bytes:
            _intercept(operator, _straight_through)
        elif node.op_type == "RoiAlign":
            _intercept(operator, _pooled)
        elif node.op_type == "TopK" and is_opened:
            _intercept(operator, _all_or_top)
        for each in operator.modules() if isinstance(operator, nn.Module) else ():
            if isinstance(each, NonMaxSuppression):  # the library's own loops over every box
                _intercept(each, _keep_all if is_opened else _suppressed)
    return network


def _intercept(operator: Any, replacement: Callable[..., object]) -> None:
    if isinstance(operator, nn.Module):
        operator.forward = MethodType(replacement, operator)  # type: ignore[method-assign]


class _TupleIndices(TorchFunctionMode):
    """Turns the converter's lists of slices into the tuples that torch asks for."""

    def __torch_function__(
        self, function: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        is_indexing = function in (Tensor.__getitem__, Tensor.__setitem__)
        has_list = is_indexing and isinstance(args[1], list)
        if has_list and not all(isinstance(each, int) for each in args[1]):
            args = args[0], tuple(args[1]), *args[2:]
        return function(*args, **kwargs or {})


class _LevelsAsFloats(TorchFunctionMode):
    """Keeps quantised values in floating point, and gives rounding the gradient of the identity."""

    def __torch_function__(
        self, function: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        result = function(*args, **kwargs or {})
        if function in (torch.round, Tensor.to) and getattr(args[0], "requires_grad", False):
            return with_gradient_of(result.float(), args[0].float())
        return result


def _straight_through(operator: nn.Module, *inputs: Tensor) -> object:
    with _LevelsAsFloats():
        return type(operator).forward(operator, *inputs)


def _pooled(operator: nn.Module, maps: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    """Run RoIAlign with a gradient in the regions too, since the graph's boxes depend on them."""
    pooled = type(operator).forward(operator, maps, regions.detach(), images)
    return FollowRegions.apply(pooled, regions) if regions.requires_grad else pooled


def _all_or_top(operator: nn.Module, values: Tensor, count: Tensor) -> object:
    if values.ndim > 1 or len(values) > _MOST_OPENED:
        return type(operator).forward(operator, values, count)
    return values, torch.arange(len(values), device=values.device)


def _keep_all(operator: nn.Module, boxes: Tensor, scores: Tensor, *limits: object) -> Tensor:
    return torch.ones_like(scores[:1]).nonzero()


def _suppressed(
    operator: Any, boxes: Tensor, scores: Tensor, most: Any = 0, iou: Any = 0.0, least: Any = None
) -> Tensor:
    """Return ONNX's NMS: the image, class and index of each survivor."""
    corners = box_convert(boxes.detach(), "cxcywh" if operator.center_point_box else "xyxy", "xyxy")
    rows = [scores.new_zeros(0, 3, dtype=torch.int64)]
    for image, label in product(*map(range, scores.shape[:2])):
        own = scores[image, label].detach()
        kept = nms(corners[image], own, float(iou))[: int(most)]
        kept = kept if least is None else kept[own[kept] > least]
        rows.append(torch.stack([kept * 0 + image, kept * 0 + label, kept], 1))
    return torch.cat(rows)


def _lists_every_class(labels: Tensor) -> bool:
    """Check whether a list of detections goes through the same classes for one box after another."""
    distinct = labels.unique()
    return len(distinct) > 1 and torch.equal(labels, distinct.repeat(len(labels) // len(distinct)))


def _as_table(found: Instances, classes: int, has_class_boxes: bool) -> Scored:
    """Turn a list of detections into a table of scores. Unless it lists every class per box, rows are one-hot."""
    labels = found.labels.long()
    if has_class_boxes and _lists_every_class(labels):
        distinct = labels.unique()
        rows = len(labels) // len(distinct)
        boxes, scores = found.boxes.view(rows, -1, 4), found.scores.view(rows, -1)
        all_boxes = boxes[:, :1].repeat(1, classes, 1).index_copy(1, distinct, boxes)
        return Scored(all_boxes, scores.new_zeros(rows, classes).index_copy(1, distinct, scores))
    best = found[found.scores.topk(min(_MOST_LISTED, len(found))).indices]
    boxes = best.boxes[:, None].expand(-1, classes, 4) if has_class_boxes else best.boxes
    return Scored(boxes, F.one_hot(best.labels.long(), classes) * best.scores[:, None])


def _failed_operator(error: Exception) -> str:
    """Name the node that the converter was at, which its own errors do not."""
    nodes = (frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__))
    operators = [node.op_type for node in nodes if isinstance(node, onnx.NodeProto)]
    return f"its operator {operators[-1]}" if operators else "the graph"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
