"""Follows a call of the user's detector, so that the detections that it returns can be differentiated.

The tracer knows nothing of the model. It sees each torch operation, and changes only a few:

- A threshold on scores is lowered and the last NMS keeps the suppressed boxes, so that the user's
  own code returns the candidates that an attack may promote, in the image's pixels and under its labels.
- RoIAlign gets a gradient in its boxes.

It also notes where values leave torch, to tell a service from a model whose results were copied.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision.ops import boxes as box_operators

from robust_det.defenses.straight_through import operation_name
from robust_det.detectors.wrappers import graphs
from robust_det.detectors.wrappers.user_code import intercepted, patched
from robust_det.ops.regions import FollowRegions

_LOWEST_THRESHOLD = 1e-3
_MOST_ADMITTED = 1000  # scores that pass one lowered threshold
_LIMIT_FACTOR = 4  # by which a limit on the number of detections is raised
_FEWEST_PIXELS = 3 * 8 * 8

_LAYERS = re.compile(r"conv(olution|[123]d)|linear|addmm|b?mm|matmul|einsum")
_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}
_COPIES = {"numpy", "array", "tolist", "item", "tensor", "float", "int", "long", "to", "detach"}
_PROPOSAL_NETWORK = "torchvision.models.detection.rpn"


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
    result: Tensor


class Tracer(TorchFunctionMode):
    """Traces one call.

    Args:
        widens: whether thresholds are lowered, so that the call returns more than its detections.
        opened_ious: the IoU thresholds of the NMS calls that are to keep every box.
        through_proposals: whether the gradient also follows a two-stage model's proposals.
    """

    def __init__(
        self, widens: bool, opened_ious: Collection[float] = (), through_proposals: bool = False
    ) -> None:
        super().__init__()
        self.widens = widens
        self._opened_ious = opened_ious if widens else ()
        self._through_proposals = through_proposals
        self._suppressions: list[_Suppression] = []
        self.copies: list[Copy] = []
        self.has_widened = False
        self.has_reached_weights = False
        self.pixels_left_first = False
        """Whether the image left torch before it reached any weights."""

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            # For many boxes torchvision runs NMS class by class, and then sorts the result again.
            in_one_call = box_operators._batched_nms_coordinate_trick
            stack.enter_context(patched(box_operators, _batched_nms_vanilla=in_one_call))
            # Nothing that runs in inference mode can be differentiated.
            stack.enter_context(
                intercepted(torch._C, "_InferenceMode", lambda stock, _: stock(False))
            )
            stack.enter_context(self._following_torchscript())
            if "mmcv.ops" in sys.modules:
                stack.enter_context(self._following_mmcv())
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
        if name in _COMPARISONS and self.widens and len(args) == 2:
            threshold = _lowered_threshold(*args)
            self.has_widened |= threshold is not args[1]
            args = args[0], threshold
        elif name == "getitem" and self._opened_ious:
            args = self._with_raised_limit(*args)
        elif name == "detach" and self._through_proposals and _is_in_proposal_network():
            return args[0]
        elif name == "roi_align":
            features, regions, *settings = args
            return self._pooled(function(features, regions.detach(), *settings, **kwargs), regions)
        elif name == "wrap_with_set_grad_enabled":  # a no_grad block in an exported graph
            args = True, *args[1:]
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

    def _with_raised_limit(self, tensor: Tensor, index: object) -> tuple[Tensor, object]:
        """Turn `kept[:limit]` after an opened NMS into those rows and the best of the others."""
        opened = (call for call in self._suppressions if call.iou in self._opened_ious)
        call = next((call for call in opened if call.result is tensor), None)
        is_limit = isinstance(index, slice) and not index.start and (index.stop or 0) > 0
        if call is None or not is_limit:
            return tensor, index
        limit = index.stop  # type: ignore[attr-defined]
        detections, others = tensor.tensor_split([min(limit, call.kept_count)])
        others = others[call.scores[others].argsort(descending=True, stable=True)]
        return torch.cat([detections, others]), slice(_LIMIT_FACTOR * limit)

    def _pooled(self, pooled: Tensor, regions: Tensor) -> Tensor:
        """Give RoIAlign's result a gradient in the (N, 5) regions, whose first column is the image."""
        if self._through_proposals and regions.requires_grad:
            return FollowRegions.apply(pooled, regions[:, 1:])
        return pooled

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
            _, kept = stock(boxes, scores, *args, **kwargs)
            rows = self._opened(kept, scores, args[0] if args else kwargs["iou_threshold"])
            return torch.cat([boxes[rows], scores[rows, None]], 1), rows

        def roi_align(stock: Callable, features: Tensor, regions: Tensor, *args: object) -> Tensor:
            return self._pooled(stock(features, regions.detach(), *args), regions)

        wrap_nms = partial(intercepted, sys.modules["mmcv.ops.nms"], "nms")
        wrap_pooling = partial(intercepted, sys.modules["mmcv.ops.roi_align"], "roi_align")
        with wrap_nms(nms), wrap_pooling(roi_align):
            yield


def _lowered_threshold(values: object, threshold: object) -> object:
    """Return a threshold that lets more scores pass. One on anything else stays as it is."""
    if not isinstance(threshold, float) or not _LOWEST_THRESHOLD < threshold < 1:
        return threshold
    # Four dimensions are a mask or an image, and not a list of scores.
    if not isinstance(values, Tensor) or values.ndim > 3 or not graphs.are_scores(values):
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
