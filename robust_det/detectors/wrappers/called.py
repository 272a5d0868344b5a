"""Any module or function that returns `boxes`, `labels` and `scores`, with gradients through them.

The detections that are scored come from a plain call. For a gradient, the call runs under a `Tracer`,
and the boxes and scores that it then returns are the candidates.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from robust_det.core.candidates import NEVER, Candidates, ShapeHead
from robust_det.core.instances import Instances
from robust_det.core.randomness import saved_state
from robust_det.defenses.straight_through import straight_through
from robust_det.detectors.family import Family
from robust_det.detectors.wrappers import graphs
from robust_det.detectors.wrappers.outputs import check_detections, read_detections
from robust_det.detectors.wrappers.tracing import Copy, Tracer
from robust_det.detectors.wrappers.user_code import trying_user_code

_LEAST_HELD = 0.9  # the share of a model's detections that a widened call must still return
_SCORE_TOLERANCE = 1e-4
_MOST_SHAPES = 64  # for an objective; returned masks are as large as the image


class CopiedResults(ValueError):
    """The image reaches the model's weights, but the results are not on the autograd graph."""

    def __init__(self, what: str, location: str | None) -> None:
        where = (
            f"at {location}"
            if location
            else "by a step that cannot be seen, such as in TorchScript"
        )
        super().__init__(
            f"the model's {what} are copied off the autograd graph {where}, so an attack gets no "
            "gradient from them. Return the tensors from before that copy, write a "
            "robust_det.Adapter (docs/extend.md), or give --black-box to attack without gradients."
        )


class Probe(NamedTuple):
    """What one traced call shows about a model.

    Args:
        is_service: the image leaves torch, so that there is no gradient to be had.
        nms_ious: the IoU thresholds of its last NMS calls.
    """

    is_service: bool = False
    nms_ious: frozenset[float] = frozenset()


class CalledAdapter(Family):
    """Calls the user's detector on one image at a time. A subclass implements `call`."""

    iou_types = None
    takes_half_precision = False  # the user's code may not expect it
    may_be_service = True
    """Whether only a call can show if it has gradients."""
    nms_ious: frozenset[float] = frozenset()
    """Set on an attack's copy, from `probe`: the NMS calls that a traced call opens."""

    def on_call(self) -> None:
        """Do nothing before each call of the user's code. A run replaces this, to count its queries."""

    def call(self, image: Tensor) -> object:
        """Return what the user's code returns for one image."""
        raise NotImplementedError

    def is_service(self, tracer: Tracer) -> bool:
        """Check whether a traced call has shown that this model cannot be differentiated."""
        return self.may_be_service and not tracer.has_reached_weights

    def batch_key(self, height: int, width: int) -> Hashable:
        return object()

    def detect(self, images: list[Tensor]) -> list[Instances]:
        return [self._detect(image) for image in images]

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return [self._candidates(image) for image in images]

    def probe(self, image: Tensor) -> Probe | None:
        """Trace one call. Returns None if the model finds nothing, since that shows no graph.

        Raises:
            CopiedResults: if the results have no gradient, although the weights get the image.
        """
        tracer = Tracer(widens=True)
        try:
            returned = self._traced(image, tracer)
        except Exception:
            if tracer.pixels_left_first and self.is_service(tracer):
                return Probe(is_service=True)  # one that is failing just now
            raise
        has_no_gradient = tracer.pixels_left_first or not returned.scores.requires_grad
        if has_no_gradient and self.is_service(tracer):
            return Probe(is_service=True)
        if not len(returned):
            return None
        if tracer.has_reached_weights:
            _check_attached(returned, tracer)
        return Probe(nms_ious=tracer.last_nms_ious(returned.scores))

    @torch.no_grad()
    def _detect(self, image: Tensor) -> Instances:
        detections = read_detections(self.call(image.detach().clone()), image, self.classes)
        check_detections(detections, image, self.labels)
        return _detached(detections)

    def _candidates(self, image: Tensor) -> Candidates:
        """Trace with lowered thresholds for more candidates, or with the model's own if that fails."""
        restore_random_state = saved_state(image.device)
        tracer = Tracer(
            widens=True, opened_ious=self.nms_ious, through_proposals=self.through_proposals
        )
        returned = None
        with trying_user_code():  # which may fail on more boxes than it expects
            returned = self._traced(image, tracer)
        if returned is not None and not tracer.has_widened:
            detections = _detached(returned)  # nothing was lowered, so these are the real ones
        else:
            restore_random_state()
            detections = self._detect(image)
        # More boxes may crowd out the real ones, or change the ones that the code merges.
        if returned is None or not _contains_detections(returned, detections):
            restore_random_state()
            tracer = Tracer(widens=False, through_proposals=self.through_proposals)
            returned = self._traced(image, tracer)
        if len(returned) and torch.is_grad_enabled():
            _check_attached(returned, tracer)
        boxes, logits = _as_table(returned, self.labels.stop)
        # Peaks are on the graph through their boxes alone, and an attack on those would miss the head.
        keypoints = None if tracer.has_taken_peaks else returned.keypoints
        return Candidates(
            boxes,
            logits,
            lambda: (detections.boxes, detections.labels, detections.scores),
            masks=_shape_head(returned.masks, returned, boxes),
            keypoints=_shape_head(keypoints, returned, boxes),
            most_shapes=_MOST_SHAPES,
        )

    def _traced(self, image: Tensor, tracer: Tracer) -> Instances:
        """Call the model with a graph, which the tracer reads even if no gradient is wanted."""

        def call(image: Tensor) -> object:
            with tracer.tracing():
                return self.call(image)

        with torch.inference_mode(False), torch.enable_grad():
            attached = image if image.requires_grad else image.clone().requires_grad_()
            output = straight_through(call, attached.clone())
            return read_detections(output, image, self.classes)


def _detached(detections: Instances) -> Instances:
    """Copy detections off the graph, and out of any inference mode that the user's code ran in."""
    columns = {name: value for name, value in vars(detections).items() if value is not None}
    return Instances(**{name: value.detach().clone() for name, value in columns.items()})


def _contains_detections(returned: Instances, detections: Instances) -> bool:
    """Check that nearly all the detections are among the returned boxes, by label and score."""
    same_label = detections.labels[:, None] == returned.labels
    same_score = (detections.scores[:, None] - returned.scores).abs() < _SCORE_TOLERANCE
    return int((same_label & same_score).any(1).sum()) >= _LEAST_HELD * len(detections)


def _check_attached(returned: Instances, tracer: Tracer) -> None:
    """Raise if the scores have no gradient, or if the boxes have lost theirs in a copy."""
    if not returned.scores.requires_grad:
        copy = _copy_of(returned.scores[0], tracer.copies) or next(iter(tracer.copies), None)
        raise CopiedResults("scores", copy.location if copy else None)
    # Boxes on a fixed grid rightly have no gradient, so this raises only if a copy is to blame.
    if not returned.boxes.requires_grad:
        box_shaped = (copy for copy in tracer.copies if copy.values.shape[-1:] == (4,))
        one_coordinate = returned.boxes.max()
        if copy := _copy_of(one_coordinate, tracer.copies) or next(box_shaped, None):
            raise CopiedResults("boxes", copy.location)


def _copy_of(value: Tensor, copies: list[Copy]) -> Copy | None:
    """Return the first copy that holds this value."""
    return next((copy for copy in copies if (copy.values == value.to(copy.values)).any()), None)


def _shape_head(shapes: Tensor | None, returned: Instances, boxes: Tensor) -> ShapeHead | None:
    """Look up the returned masks or keypoints by a candidate's box and label, if they have a gradient."""
    if shapes is None or not shapes.requires_grad or not len(returned):
        return None

    def shapes_of(rows: Tensor, labels: Tensor) -> Tensor:
        distances = (boxes[rows, None] - returned.boxes).detach().abs().sum(2)
        return shapes[(distances + (labels[:, None] != returned.labels)).argmin(1)]

    return shapes_of


def _as_table(returned: Instances, class_count: int) -> tuple[Tensor, Tensor]:
    """Return (N, 4) boxes and (N, classes) logits. A box returned under several labels gets one row.

    The last row is padding, so that there is a candidate even if nothing was returned.
    """
    returned = returned[(returned.labels >= 0) & (returned.labels < class_count)]
    distinct, rows = returned.boxes.detach().unique(dim=0, return_inverse=True)
    count = len(distinct) + 1
    boxes = returned.boxes.new_zeros(count, 4).scatter_reduce(
        0, rows[:, None].expand(-1, 4), returned.boxes, "mean", include_self=False
    )
    logits = returned.scores.new_full((count * class_count,), NEVER).scatter_reduce(
        0, rows * class_count + returned.labels, graphs.logits_of(returned.scores), "amax"
    )
    return boxes, logits.view(count, class_count)
