"""Finds the post-processing at the end of an ONNX graph, and cuts or opens it.

Objectives need every candidate, but a threshold, top-k or NMS passes on only a few. Where the graph
holds all boxes and scores in two tables before that, it is cut there. Otherwise each such step is
changed to keep everything.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    helper,
    numpy_helper,
)

CONVOLUTIONS = {"Conv", "ConvInteger", "QLinearConv"}
_LAYERS = {*CONVOLUTIONS, "Gemm", "QGemm", "RoiAlign", "GridSample", "LayerNormalization"}
_SCORING = {"Sigmoid", "Softmax"}
_SELECTORS = {"TopK", "NonMaxSuppression", "NonZero", "Compress"}
# These move or select the values of their first input, and leave them as they are.
_MOVES = {
    *("Identity", "Cast", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Expand"),
    *("Tile", "Slice", "Split", "Pad", "Gather", "GatherND", "GatherElements", "Compress"),
    *("TopK", "ReduceMax", "QuantizeLinear", "DequantizeLinear"),
}
_JOINS = {"Concat", "QLinearConcat", "ScatterND", "Where"}

Shapes = Mapping[str, Sequence[int]]


class PostProcessing:
    """The nodes after the last layers of the network that the given outputs depend on."""

    def __init__(self, graph: GraphProto, outputs: Sequence[str]) -> None:
        self.graph = graph
        self.outputs = outputs
        self.producers = {name: node for node in graph.node for name in node.output}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        nodes = needed_nodes(graph, outputs)
        before_a_layer = set[str]()
        self.nodes: list[NodeProto] = []
        for node in reversed(nodes):
            if node.op_type in _LAYERS or not before_a_layer.isdisjoint(node.output):
                before_a_layer.update(inputs_of(node))
            else:
                self.nodes.insert(0, node)
        self.selected: set[str] = set()  # the tensors that depend on a selection
        for node in self.nodes:
            if _SELECTORS & operators_in(node) or not self.selected.isdisjoint(inputs_of(node)):
                self.selected.update(node.output)

    def unselected(self) -> list[str]:
        """Name the tensors that these nodes read or write and that no threshold, top-k or NMS affects."""
        names = [name for node in self.nodes for name in (*inputs_of(node), *node.output)]
        names = [name for name in (*names, *self.outputs) if name and name in self.producers]
        return [name for name in dict.fromkeys(names) if name not in self.selected]

    def score_names(self) -> list[str]:
        """Name the tensors in which these nodes turn logits into scores."""
        return [node.output[0] for node in self.nodes if node.op_type in _SCORING]

    def keep_scores_unrounded(self) -> None:
        """Turn off the rounding in these nodes. Most scores would round to 0, and then have no gradient."""
        for node in filter(is_rounding, self.nodes):
            node.attribute.append(helper.make_attribute("rounds", 0))

    def nms_iou(self) -> float | None:
        """Return the threshold of its NMS, or None if it has none."""
        for node in (inner for outer in self.nodes for inner in nested_nodes(outer)):
            if node.op_type == "NonMaxSuppression":
                threshold = self.constants.get(node.input[3]) if node.input[3:] else None
                return float(numpy_helper.to_array(threshold).item()) if threshold else 0.5
        return None

    def tables(self, shapes: Shapes, classes: int, has_angles: bool) -> Iterator[list[str]]:
        """Yield the names of tensors that are shaped like all boxes, all scores and perhaps all angles."""

        def sides(name: str) -> list[int]:
            return sorted(side for side in shapes.get(name, ()) if side != 1)

        ranked = [node.input[0] for node in self.nodes if node.op_type == "TopK"]
        ranked += [node.input[1] for node in self.nodes if node.op_type == "NonMaxSuppression"]
        to_scores = list(self._sources(ranked, through={"Mul", "QLinearMul"}))
        to_outputs = list(self._sources(self.outputs))
        for position, scores in enumerate(to_scores):
            rest = sides(scores)
            if classes in rest:
                rest.remove(classes)
            if len(rest) != 1 or rest[0] * classes != np.prod(shapes[scores]):
                continue
            others = [name for name in to_outputs if name not in to_scores[: position + 1]]
            boxes = [name for name in others if sides(name) == sorted([4, *rest])]
            splits = (name for name in others if self.producers[name].op_type in ("Split", "Slice"))
            angles = [name for name in splits if sides(name) == rest]
            if angles or not has_angles:
                yield from ([name, scores, *angles[: int(has_angles)]] for name in boxes)

    def open_limits(self) -> None:
        """Change its constant thresholds, its top-k, its NMS and the limit after that so that they drop nothing."""
        masks = [node.input[0] for node in self.nodes if node.op_type == "NonZero"]
        for name in self._sources(masks, through={"And"}, selected_too=True):
            node = self.producers[name]
            if node.op_type in ("Greater", "GreaterOrEqual") and node.input[1] in self.constants:
                self._set_input(node, 1, np.float32(-np.inf))
        for node in self.nodes:
            if node.op_type == "Slice" and node.input[2:] and node.input[2] in self.constants:
                sources = self._sources(node.input[:1], selected_too=True)
                is_of_nms = any(
                    "NonMaxSuppression" in operators_in(self.producers[n]) for n in sources
                )
                ends = numpy_helper.to_array(self.constants[node.input[2]])
                if is_of_nms and ends.min() > 4:  # fewer would be columns of a box
                    self._set_input(node, 2, np.full_like(ends, np.iinfo(np.int32).max))
        for node in (inner for outer in self.nodes for inner in nested_nodes(outer)):
            if node.op_type in ("TopK", "NonMaxSuppression"):
                node.op_type = f"Open{node.op_type}"

    def _set_input(self, node: NodeProto, position: int, value: np.ndarray | np.generic) -> None:
        node.input[position] = f"{node.output[0]}/opened"
        self.graph.initializer.append(
            numpy_helper.from_array(np.asarray(value), node.input[position])
        )

    def _sources(
        self, names: Iterable[str], through: Collection[str] = (), selected_too: bool = False
    ) -> Iterator[str]:
        """Yield the tensors whose values end up in these unchanged, the nearest first."""
        waiting = deque(names)
        seen = set()
        while waiting:
            if (name := waiting.popleft()) in seen or name not in self.producers:
                continue
            seen.add(name)
            if selected_too or name not in self.selected:
                yield name
            node = self.producers[name]
            if node.op_type in _MOVES:
                waiting.append(node.input[0])
            elif node.op_type in _JOINS or node.op_type in through:
                waiting.extend(node.input)


def nested_nodes(node: NodeProto) -> Iterator[NodeProto]:
    """Yield a node, and every node of its subgraphs."""
    yield node
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from (inner for child in attribute.g.node for inner in nested_nodes(child))


def operators_in(node: NodeProto) -> set[str]:
    return {inner.op_type for inner in nested_nodes(node)}


def inputs_of(node: NodeProto) -> list[str]:
    """Name a node's inputs, with those that its subgraphs read from outside."""
    return [name for inner in nested_nodes(node) for name in inner.input]


def needed_nodes(graph: GraphProto, outputs: Iterable[str]) -> list[NodeProto]:
    wanted = set(outputs)
    nodes = []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            wanted.update(inputs_of(node))
            nodes.append(node)
    return nodes[::-1]


def is_rounding(node: NodeProto) -> bool:
    """Check whether a node rounds its result to the levels of a quantised tensor."""
    return node.op_type.startswith(("QLinear", "QGemm", "QuantizeLinear", "DynamicQuantizeLinear"))


def fuse_swish(graph: GraphProto) -> None:
    """Make one node of each x * sigmoid(x), as exporters write a SiLU. Autograd then keeps one map fewer."""
    arguments = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Sigmoid"}
    for node in graph.node:
        if node.op_type == "Mul" and arguments.get(node.input[1]) == node.input[0]:
            node.op_type = "Swish"
            del node.input[1]


def keep_outputs(model: ModelProto, outputs: Iterable[str]) -> None:
    """Change the model so that it computes these tensors and nothing else."""
    graph = model.graph
    names = list(dict.fromkeys(outputs))
    nodes = needed_nodes(graph, names)
    used = {*names, *(name for node in nodes for name in inputs_of(node))}
    weights = [tensor for tensor in graph.initializer if tensor.name in used]
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    declared = list(map(helper.make_empty_tensor_value_info, names))
    graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, declared, weights))
    model.ir_version = max(model.ir_version, 4)  # before that, weights had to be inputs too
