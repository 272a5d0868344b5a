"""Follows a call of the user's detector, so that the detections that it returns can be differentiated.

The tracer knows nothing of the model. It sees each torch operation, and changes only a few:

- A threshold on scores is lowered and the last NMS keeps the suppressed boxes, so that the user's
  own code returns the candidates that an attack may promote, in the image's pixels and under its labels.
- RoIAlign gets a gradient in its boxes.
- A tensor that the backward pass needs is copied before the code overwrites it.

It also notes where values leave torch, to tell a service from a model whose results were copied.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision.ops import boxes as box_operators

from robust_det.defenses.straight_through import follow_detached, operation_name
from robust_det.detectors.torchvision.region_gradient import FollowRegions
from robust_det.detectors.wrappers import graphs
from robust_det.detectors.wrappers.in_place import CopyOnWrite, as_slices, is_in_place
from robust_det.detectors.wrappers.user_code import intercepted, patched

_LOWEST_THRESHOLD = 1e-3
_MOST_ADMITTED = 1000  # scores that pass one lowered threshold
_LIMIT_FACTOR = 4  # by which a limit on the number of detections is raised
_FEWEST_PIXELS = 3 * 8 * 8
_MOST_TABLE_DIMENSIONS = 3  # a tensor with more holds masks or feature maps, and not detections

_LAYERS = re.compile(r"conv(olution|[123]d)|linear|addmm|b?mm|matmul|einsum")
_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}
_COPIES = {"numpy", "array", "tolist", "item", "tensor", "float", "int", "long", "to", "detach"}
_SPLITS = {"unbind", "split", "split_with_sizes", "chunk"}
_PROPOSAL_NETWORK = "torchvision.models.detection.rpn"
_PEAK_DECODER = "heatmaps_to_keypoints"  # torchvision's function


@dataclass(frozen=True)
class Copy:
    """Values that were copied off the autograd graph, and the line that did it."""

    values: Tensor
    location: str


@dataclass(frozen=True)
class _Suppression:
    """One call of NMS on scores that are on the graph."""

    scores: Tensor
    iou: float
    kept_count: int
    rows: Tensor


class Tracer(TorchFunctionMode):
    """Traces one call.

    Args:
        widens: whether thresholds are lowered, so that the call returns more than its detections.
        opened_ious: the IoU thresholds of the NMS calls that are to keep every box.
        through_proposals: whether the gradient also follows the proposals of torchvision's
            two-stage models. Those of other code it always follows.
    """

    def __init__(
        self, widens: bool, opened_ious: Collection[float] = (), through_proposals: bool = False
    ) -> None:
        super().__init__()
        self.widens = widens
        self._opened_ious = opened_ious if widens else ()
        self._through_proposals = through_proposals
        self._suppressions: list[_Suppression] = []
        self._saved_tensors = CopyOnWrite()
        self.copies: list[Copy] = []
        self.has_widened = False
        self.has_reached_weights = False
        self.pixels_left_first = False
        """Whether the image left torch before it reached any weights."""
        self.has_taken_peaks = False
        """Whether the keypoints are the peaks of heat maps, whose positions have no gradient."""

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._opened_ious:
                # For many boxes torchvision runs NMS class by class, and then sorts the result
                # again. One call breaks ties in another order, so other traces do without it.
                in_one_call = box_operators._batched_nms_coordinate_trick
                stack.enter_context(patched(box_operators, _batched_nms_vanilla=in_one_call))
            # Nothing that runs in inference mode can be differentiated.
            stack.enter_context(
                intercepted(torch._C, "_InferenceMode", lambda stock, _: stock(False))
            )
            stack.enter_context(self._following_torchscript())
            if "mmcv.ops" in sys.modules:
                stack.enter_context(self._following_mmcv())
            stack.enter_context(self._saved_tensors.saving())
            stack.enter_context(self)
            yield

    def last_nms_ious(self, returned_scores: Tensor) -> frozenset[float]:
        """Return the thresholds of the NMS calls that ranked the returned scores, unlike an RPN's."""
        nodes = set(graphs.postprocessing_nodes(returned_scores))
        last = (call for call in self._suppressions if graphs.leads_to(call.scores, nodes))
        return frozenset(call.iou for call in last)

    def __torch_function__(
        self, function: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        name = operation_name(function)
        kwargs = kwargs or {}
        if not name:  # reading an attribute such as `shape`, which half of all calls do
            return function(*args, **kwargs)
        if name in _COMPARISONS and self.widens and len(args) == 2:
            threshold = _lowered_threshold(*args)
            self.has_widened |= threshold is not args[1]
            args = args[0], threshold
        elif name == "getitem" and self._opened_ious:
            args = args[0], self._raised_limit(*args)
        elif name == "detach" and self._through_proposals and _is_in_proposal_network():
            return args[0]
        elif name == "argmax":
            self.has_taken_peaks |= _users_frame().f_code.co_name == _PEAK_DECODER
        elif name == "roi_align":
            features, regions, *settings = args
            return self._pooled(function(features, regions.detach(), *settings, **kwargs), regions)
        elif name == "wrap_with_set_grad_enabled":  # a no_grad block in an exported graph
            args = True, *args[1:]
        elif name == "sigmoid" and is_in_place(function):
            # On a view, the graph would hide that the scores come from a sigmoid.
            function = Tensor.copy_
            args = args[0], args[0].sigmoid()
        overwrites = is_in_place(function) and args and isinstance(args[0], Tensor)
        with self._saved_tensors.overwriting(args[0]) if overwrites else nullcontext():
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                if "inference tensor" not in str(error).lower():
                    raise
                # A plain call has cached this tensor, such as a grid of anchors, in inference mode.
                args, kwargs = tree_map_only(Tensor, _outside_inference_mode, (args, kwargs))
                result = function(*args, **kwargs)
        if name == "nms":
            return self._opened(result, scores=args[1], iou=args[2])
        if name in _SPLITS and args and args[0].ndim <= _MOST_TABLE_DIMENSIONS:
            return as_slices(args[0], result)
        if name in _COPIES:
            self._note_copy(args, result)
        elif _LAYERS.fullmatch(name):
            self.has_reached_weights |= result.requires_grad
        return result

    def _opened(self, kept: Tensor, scores: Tensor, iou: float) -> Tensor:
        """Return the rows that NMS has kept, followed by the suppressed ones if it is a last NMS."""
        if not scores.requires_grad:
            return kept
        rows = kept
        if iou in self._opened_ious:
            self.has_widened = True
            ranking = scores.argsort(descending=True, stable=True)
            rows = torch.cat([kept, ranking[~torch.isin(ranking, kept)]])
        self._suppressions.append(_Suppression(scores, iou, len(kept), rows))
        return rows

    def _raised_limit(self, tensor: Tensor, index: object) -> object:
        """Turn `[:limit]` after an opened NMS into the rows of its detections and the best of the others.

        The code may cut the kept rows, or each column that it has selected with them.
        """
        if not isinstance(index, slice) or index.start or index.step or (index.stop or 0) <= 0:
            return index
        call = self._suppressions[-1] if self._suppressions else None
        if not call or call.iou not in self._opened_ious or tensor.shape[:1] != call.rows.shape:
            return index
        detection_count = min(int(index.stop), call.kept_count)
        others = call.scores[call.rows[detection_count:]].argsort(descending=True, stable=True)
        detections = torch.arange(detection_count, device=others.device)
        rows = torch.cat([detections, detection_count + others])
        return rows[: _LIMIT_FACTOR * int(index.stop)].to(tensor.device)

    def _pooled(self, pooled: Tensor, regions: Tensor) -> Tensor:
        """Give RoIAlign's result a gradient in the (N, 5) regions, whose first column is the image."""
        if not regions.requires_grad:
            return pooled
        # The head corrects the region that it sees. A gradient that followed the region only into the
        # pooling, or only into the decoding of the box, would show a shift that the other one undoes.
        follow_detached()
        return FollowRegions.apply(pooled, regions[:, 1:])

    def _note_copy(self, args: Sequence, result: object) -> None:
        """Note an operation that has turned a tensor into numbers, an array or integers."""
        if isinstance(result, Tensor) and result.requires_grad:
            return
        for source in tree_leaves(args[:1]):
            if not isinstance(source, Tensor):
                return
            if not self.has_reached_weights:
                has_left_torch = not isinstance(result, Tensor)
                self.pixels_left_first |= has_left_torch and source.numel() >= _FEWEST_PIXELS
            elif source.requires_grad:
                frame = _users_frame()
                location = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
                self.copies.append(Copy(source.detach(), location))

    @contextmanager
    def _following_torchscript(self) -> Iterator[None]:
        """Record a graph inside TorchScript, whose operations no mode can see."""

        def call(module: nn.Module, *args: object, **kwargs: object) -> object:
            tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
            if not any(tensor.requires_grad for tensor in tensors):
                return nn.Module._call_impl(module, *args, **kwargs)
            self.has_reached_weights = True
            with torch.enable_grad():
                return nn.Module._call_impl(module, *args, **kwargs)

        # The optimiser would fuse the graph's nodes, and change its rounding after a few calls.
        unoptimised = torch.jit.optimized_execution(False)
        with patch.object(torch.jit.ScriptModule, "_call_impl", call), unoptimised:
            yield

    @contextmanager
    def _following_mmcv(self) -> Iterator[None]:
        """Treat mmcv's NMS and RoIAlign like torchvision's. They do not go through torch's dispatcher."""

        def nms(
            stock: Callable, boxes: Tensor, scores: Tensor, *args: float, **kwargs: float
        ) -> object:
            table, kept = stock(boxes, scores, *args, **kwargs)
            if not isinstance(scores, Tensor):
                return table, kept
            rows = self._opened(kept, scores, args[0] if args else kwargs["iou_threshold"])
            return torch.cat([boxes[rows], scores[rows, None]], 1), rows

        def soft_nms(
            stock: Callable, boxes: Tensor, scores: Tensor, *args: object, **kwargs: object
        ) -> object:
            if not isinstance(scores, Tensor):
                return stock(boxes, scores, *args, **kwargs)
            # The operator has no backward pass. The factor that lowers each score counts as a constant.
            table, rows = stock(boxes.detach(), scores.detach(), *args, **kwargs)
            factors = (table[:, -1] / scores[rows].detach()).nan_to_num(1)
            return torch.cat([boxes[rows], (factors * scores[rows])[:, None]], 1), rows

        def roi_align(stock: Callable, features: Tensor, regions: Tensor, *args: object) -> Tensor:
            return self._pooled(stock(features, regions.detach(), *args), regions)

        with (
            intercepted(sys.modules["mmcv.ops.nms"], "nms", nms),
            intercepted(sys.modules["mmcv.ops.nms"], "soft_nms", soft_nms),
            intercepted(sys.modules["mmcv.ops.roi_align"], "roi_align", roi_align),
        ):
            yield


def _lowered_threshold(values: object, threshold: object) -> object:
    """Return a threshold that lets more scores pass. One on anything else stays as it is."""
    if not isinstance(threshold, float) or not _LOWEST_THRESHOLD < threshold < 1:
        return threshold
    if not isinstance(values, Tensor) or values.ndim > _MOST_TABLE_DIMENSIONS:
        return threshold
    if not graphs.are_scores(values):
        return threshold
    if values.numel() <= _MOST_ADMITTED:
        return _LOWEST_THRESHOLD
    last_admitted = float(values.detach().flatten().topk(_MOST_ADMITTED).values[-1])
    return min(threshold, max(last_admitted, _LOWEST_THRESHOLD))


def _outside_inference_mode(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _users_frame() -> FrameType:
    """Return the innermost frame outside torch, NumPy and this package."""
    frame = sys._getframe(1)
    while frame.f_back and _package_of(frame) in ("torch", "numpy", "robust_det"):
        frame = frame.f_back
    return frame


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_in_proposal_network() -> bool:
    return _users_frame().f_globals.get("__name__") == _PROPOSAL_NETWORK
