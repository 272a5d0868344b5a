"""A detector's ONNX graph in torch, for its gradients. It is compared with ONNX Runtime before use."""

import copy
import math
import tempfile
import warnings
from functools import cached_property
from pathlib import Path

import onnx
import torch
from onnx import inliner
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.instances import Instances
from robust_det.core.messages import is_out_of_memory
from robust_det.detectors.devices import without_tf32
from robust_det.detectors.onnx.graph import Graph, session_of
from robust_det.detectors.onnx.network import Network
from robust_det.detectors.onnx.operators import OPERATORS
from robust_det.detectors.onnx.outputs import Output, Scored, box_rows, score_rows
from robust_det.detectors.onnx.surgery import (
    CONVOLUTIONS,
    PostProcessing,
    fuse_swish,
    is_rounding,
    keep_outputs,
)

_TOLERANCE = 0.01  # as a share of a tensor's spread
# A quantised graph is compared by its best detections, since single roundings differ and add up.
_COMPARED = 20
_SCORE_TOLERANCE = 0.2
_BOX_TOLERANCE = 0.1  # as a share of the input's side
_MOST_LISTED = 5000


class Converted:
    """An ONNX graph converted to torch, which gives every candidate with a gradient in the pixels.

    Args:
        graph, output: the file, and how its outputs are read.
        classes: the number of labels.
        pixels: an input on which the conversion is compared with ONNX Runtime.
        device: where it runs.

    Raises:
        ValueError: the graph cannot be converted. The message names the operator.
    """

    def __init__(
        self, graph: Graph, output: Output, classes: int, pixels: Tensor, device: torch.device
    ) -> None:
        self.graph = graph
        self.output = output
        self.classes = classes
        self._pixels = pixels
        self._expected = graph.run(pixels)
        self._has_class_boxes: bool | None = None
        self._tables: list[str] | None = None
        self.names = output.needed(self._expected)
        self.nms_iou = None if output.is_detr or output.nms == 1 else output.nms
        self._checked_names: list[str] = []
        with tempfile.TemporaryDirectory() as folder:
            model = _simplified(graph, Path(folder))
            ending = PostProcessing(model.graph, self.names)
            if not output.is_raw:
                self._reach_candidates(model, ending, Path(folder))
            ending.keep_scores_unrounded()
            fuse_swish(model.graph)
            keep_outputs(model, [*self.names, *self._checked_names])
            onnx.load_external_data_for_model(model, folder)
        self.is_quantised = any(map(is_rounding, model.graph.node))
        self._device = device
        self._network = Network.of(model).to(device)
        self._check()

    def _reach_candidates(
        self, model: onnx.ModelProto, ending: PostProcessing, folder: Path
    ) -> None:
        """Cut a graph that gives finished detections at its tables of all candidates, or else open its limits."""
        inner = self._run_in_onnx_runtime(model, ending.unselected(), folder)
        shapes = {name: value.shape for name, value in self.graph.of_first_image(inner).items()}
        has_angles = "angle" in self.output.columns
        self.nms_iou = ending.nms_iou() or (0.7 if has_angles and ending.selected else None)
        shaped_right = ending.tables(shapes, self.classes, has_angles)
        self._tables = next(
            (names for names in shaped_right if self._are_tables(names, inner)), None
        )
        if self._tables:
            self.names = self._tables
        else:
            ending.open_limits()
            self._has_class_boxes = None  # the opened graph decides that
            self._checked_names = [name for name in ending.score_names() if name in inner]
        wanted = inner.keys() & {*self.names, *self._checked_names}
        self._expected |= {name: inner[name] for name in wanted}

    def _are_tables(self, names: list[str], inner: dict[str, Tensor]) -> bool:
        """Check that these tensors hold the graph's detections. The scores of four classes look like boxes."""
        if _are_alike(inner[names[0]], inner[names[1]]):
            return False
        tables = self._read_tables({name: inner[name] for name in names}, self._pixels)
        return _holds_best_of(self._read(self._expected, self._pixels), tables, self._pixels)

    def _run_in_onnx_runtime(
        self, model: onnx.ModelProto, names: list[str], folder: Path
    ) -> dict[str, Tensor]:
        if not names:
            return {}
        part = copy.deepcopy(model)
        keep_outputs(part, names)
        onnx.save(part, folder / "part.onnx")  # beside its weights
        return self.graph.run(self._pixels, session_of(folder / "part.onnx"))

    def scored(self, inputs: list[Tensor]) -> list[Scored]:
        """Run the graph on (3, H, W) inputs of one size: all at once if it allows that, and else in turn."""
        if len(inputs) > 1 and self._runs_batches:
            return self._scored_together(inputs)
        return list(map(self._scored_alone, inputs))

    def _scored_alone(self, pixels: Tensor) -> Scored:
        return self._read(self._run(pixels), pixels)

    def _scored_together(self, inputs: list[Tensor]) -> list[Scored]:
        """Run a batch under `vmap`, to which a graph that is fixed to one image is no obstacle."""

        def tensors_by_field(pixels: Tensor) -> dict[str, Tensor]:
            fields = self._scored_alone(pixels)._asdict()
            return {name: tensor for name, tensor in fields.items() if tensor is not None}

        with warnings.catch_warnings():  # vmap loops over the images in a few rare operators
            warnings.filterwarnings("ignore", "There is a performance drop")
            batches = torch.vmap(tensors_by_field)(torch.stack(inputs))
        rows = zip(*map(Tensor.unbind, batches.values()), strict=True)
        return [Scored(**dict(zip(batches, row, strict=True))) for row in rows]

    @cached_property
    def _runs_batches(self) -> bool:
        """Whether a batch gives an image's own scores. It fails where shapes depend on values, as in NMS."""
        with torch.inference_mode(False), torch.enable_grad(), without_tf32(self._device):
            leaf = self._pixels.to(self._device, copy=True).requires_grad_()
            try:
                _, in_batch = self._scored_together([leaf.flip(2), leaf])
                torch.autograd.grad(in_batch.scores.sum() + in_batch.boxes.sum(), leaf)
            except (RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                return False
            return _are_alike(in_batch.scores, self._scored_alone(leaf).scores.cpu())

    def backbone_maps(self, pixels: Tensor) -> list[Tensor]:
        """Return the last map of each size that a convolution reads, until the maps grow again."""
        names = self._network.inputs_to(CONVOLUTIONS)
        values = self._network.values(self.graph.inputs(pixels.float()), keep=names)
        maps = [values[name] for name in names if values[name].shape[2] > 1]
        stages: dict[int, Tensor] = {}
        for batch in maps:
            # Padding adds a few rows, so sizes are told apart by their powers of two.
            halvings = round(math.log2(maps[0].shape[2] / batch.shape[2]))
            if halvings < max(stages, default=0) - 1 and halvings in stages:
                break
            stages[halvings] = batch[0]
        return list(stages.values())[-4:]

    def _check(self) -> None:
        """Raise if the network gives other values than ONNX Runtime, or no gradient."""
        leaf = self._pixels.to(self._device, copy=True).requires_grad_()
        with torch.enable_grad(), without_tf32(self._device):
            outputs = self._run(leaf)
            scored = self._read(outputs, leaf)
            try:
                (gradient,) = torch.autograd.grad(scored.scores.sum() + scored.boxes.sum(), leaf)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise ValueError(f"in torch, its backward pass fails ({error})") from error
        if difference := self._difference(outputs, scored):
            raise ValueError(f"on {self._device}, torch gives other {difference} than ONNX Runtime")
        if not gradient.isfinite().all():
            raise ValueError("in torch, its gradient holds NaN")

    @torch.no_grad()
    def _difference(self, outputs: dict[str, Tensor], scored: Scored) -> str | None:
        """Name what differs from ONNX Runtime's results, if anything does."""
        theirs = self._read(self._expected, self._pixels)
        if self.is_quantised:
            return None if _holds_best_of(theirs, scored, self._pixels) else "detections"
        pairs = {
            f"values of {name}": (outputs[name], self._expected[name])
            for name in self._checked_names
        }
        if self.output.is_raw or self._tables:
            pairs["boxes"] = scored.boxes, theirs.boxes
            pairs["scores"] = scored.scores, theirs.scores
        return next((name for name, pair in pairs.items() if not _are_alike(*pair)), None)

    def _run(self, pixels: Tensor) -> dict[str, Tensor]:
        outputs = self._network(self.graph.inputs(pixels.float()))
        return dict(zip(self._network.output_names, map(Tensor.float, outputs), strict=True))

    def _read_tables(self, tables: dict[str, Tensor], pixels: Tensor) -> Scored:
        boxes, scores, *angles = self.graph.of_first_image(tables).values()
        size = pixels.shape[1], pixels.shape[2]
        corners = self.output.corners(box_rows(boxes), size, *map(Tensor.flatten, angles))
        return Scored(corners, score_rows(scores, len(corners)))

    def _read(self, outputs: dict[str, Tensor], pixels: Tensor) -> Scored:
        outputs = {name: outputs[name] for name in self.names}
        if self._tables:
            return self._read_tables(outputs, pixels)
        outputs = self.graph.of_first_image(outputs)
        size = pixels.shape[1], pixels.shape[2]
        if self.output.is_raw:
            return self.output.scored(outputs, size)
        detections = self.output.listed(outputs, size)
        # Decided once, since the tiles or the images of a batch need boxes of one shape.
        if self._has_class_boxes is None:
            self._has_class_boxes = _lists_every_class(detections.labels.long())
        return _as_table(detections, self.classes, self._has_class_boxes)


def _simplified(graph: Graph, folder: Path) -> onnx.ModelProto:
    """Return the graph with its constants folded. Its large weights stay in `folder`."""
    session_of(graph.source, save_to=folder / "model.onnx")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    # ONNX defines many of its newer operators in terms of older ones.
    lacking = {
        (node.domain, node.op_type) for node in model.graph.node if node.op_type not in OPERATORS
    }
    if not lacking:
        return model
    typed = onnx.shape_inference.infer_shapes(model)
    try:
        return inliner.inline_selected_functions(typed, list(lacking), inline_schema_functions=True)
    except (RuntimeError, onnx.checker.ValidationError):
        return model  # the operator is then refused by name, if the detections need it


def _are_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Compare values in sorted order, since near ties in a top-k inside the network may come either way."""
    ours = ours.flatten().cpu().sort().values
    theirs = theirs.flatten().sort().values
    spread = (theirs - theirs.mean()).norm() + 1e-4
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _TOLERANCE * spread)


def _holds_best_of(theirs: Scored, ours: Scored, pixels: Tensor) -> bool:
    """Check that half of their best detections have one of ours nearby, with the same class and a like score."""
    reach = _BOX_TOLERANCE * max(pixels.shape)
    best, labels = theirs.scores.max(1)
    rows = best.argsort(descending=True)[:_COMPARED].tolist()
    held = 0
    for row in rows:
        label = int(labels[row])
        distances = (ours.boxes_of(label).cpu() - theirs.boxes_of(label)[row]).abs().amax(1)
        errors = (ours.scores[:, label].cpu() - best[row]).abs()
        held += bool(((distances <= reach) & (errors <= _SCORE_TOLERANCE)).any())
    return held >= len(rows) / 2


def _lists_every_class(labels: Tensor) -> bool:
    """Check whether a list of detections goes through the same classes for one box after another."""
    distinct = labels.unique()
    return len(distinct) > 1 and torch.equal(labels, distinct.repeat(len(labels) // len(distinct)))


def _as_table(detections: Instances, classes: int, has_class_boxes: bool) -> Scored:
    """Turn a list of detections into a table of scores. Unless it lists every class per box, rows are one-hot."""
    labels = detections.labels.long()
    if has_class_boxes and _lists_every_class(labels):
        distinct = labels.unique()
        boxes = detections.boxes.reshape(-1, len(distinct), 4)
        scores = detections.scores.reshape(-1, len(distinct))
        all_boxes = boxes[:, :1].repeat(1, classes, 1).index_copy(1, distinct, boxes)
        all_scores = scores.new_zeros(len(scores), classes).index_copy(1, distinct, scores)
        return Scored(all_boxes, all_scores)
    best = detections[detections.scores.topk(min(_MOST_LISTED, len(detections))).indices]
    boxes = best.boxes[:, None].expand(-1, classes, 4) if has_class_boxes else best.boxes
    return Scored(boxes, F.one_hot(best.labels.long(), classes) * best.scores[:, None])
