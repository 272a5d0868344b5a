"""An ONNX graph as a torch module, which runs its nodes in order from the table of operators."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import cast

import torch
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor, nn

from robust_det.core.messages import is_out_of_memory
from robust_det.detectors.onnx.operators import OPERATORS
from robust_det.detectors.onnx.operators.table import Value, from_array
from robust_det.detectors.onnx.surgery import inputs_of


class Network(nn.Module):
    """A graph or subgraph. Its constants are buffers, and the graph that it is given stays as it is.

    Raises:
        ValueError: an operator is not in the table or fails. The message names it.
    """

    def __init__(self, graph: GraphProto, opset: int) -> None:
        super().__init__()
        constants = _constants_of(graph)
        self.constant_names = list(constants)
        for index, constant in enumerate(constants.values()):
            if constant.ndim == 4:  # the maps follow the weights, and convolutions then copy none
                constant = constant.contiguous(memory_format=torch.channels_last)
            self.register_buffer(f"constant_{index}", constant)
        self.input_names = [value.name for value in graph.input]
        self.output_names = [value.name for value in graph.output]
        nodes = [node for node in graph.node if node.op_type != "Constant"]
        self.nodes = nn.ModuleList(Node(node, opset, constants) for node in nodes)
        last_readers = {name: index for index, node in enumerate(nodes) for name in inputs_of(node)}
        self.finished: list[set[str]] = [set() for _ in nodes]  # the values to free after each node
        for name in last_readers.keys() - self.output_names:
            self.finished[last_readers[name]].add(name)

    @classmethod
    def of(cls, model: ModelProto) -> "Network":
        versions = {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}
        return cls(model.graph, versions["ai.onnx"])

    def forward(self, named: Mapping[str, Value], *inputs: Value) -> tuple[Value, ...]:
        """Return the outputs. Inputs are given by name or in order; a subgraph also sees the outer values."""
        values = self.values({**named, **dict(zip(self.input_names, inputs, strict=False))})
        return tuple(values[name] for name in self.output_names)

    def inputs_to(self, op_types: Collection[str]) -> list[str]:
        """Name the first input of each node of these types."""
        nodes = cast("Iterable[Node]", self.nodes)
        return [node.tensor_names[0] for node in nodes if node.op_type in op_types]

    def values(self, inputs: Mapping[str, Value], keep: Collection[str] = ()) -> dict[str, Tensor]:
        """Run the nodes, and return the outputs and the values in `keep` by name."""
        values = dict(inputs)
        values.update(zip(self.constant_names, self.buffers(recurse=False), strict=True))
        for node, finished in zip(self.nodes, self.finished, strict=True):
            values.update(node.forward(values))  # a module's own call takes as long as a small node
            for name in finished:
                if name not in keep:
                    values.pop(name, None)
        return cast("dict[str, Tensor]", values)  # a sequence is never asked for by name


class Node(nn.Module):
    """One operator with its attributes. Its children are its subgraphs."""

    def __init__(self, node: NodeProto, opset: int, constants: Mapping[str, Tensor]) -> None:
        super().__init__()
        if node.op_type not in OPERATORS:
            raise ValueError(f"its operator {node.op_type} cannot be converted")
        self.op_type = node.op_type
        self.function, tensors = OPERATORS[node.op_type]
        self.tensor_names = list(node.input[:tensors])
        self.number_names = list(node.input[len(self.tensor_names) :])
        self.output_names = list(node.output)
        # Read once, since reading a tensor on a GPU makes the host wait.
        self.numbers = {
            name: constants[name].tolist() for name in self.number_names if name in constants
        }
        self.attributes: dict[str, object] = {}
        if not inspect.isbuiltin(self.function):
            context = {"opset": opset, "num_outputs": len(node.output)}
            wanted = inspect.signature(self.function).parameters
            self.attributes = {name: context[name] for name in context if name in wanted}
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                self.add_module(attribute.name, Network(attribute.g, opset))
            else:
                self.attributes[attribute.name] = _value_of(attribute)

    def forward(self, values: Mapping[str, Tensor]) -> dict[str, Value]:
        tensors = [values[name] if name else None for name in self.tensor_names]
        numbers = [self._numbers(name, values) if name else None for name in self.number_names]
        subgraphs = {name: partial(getattr(self, name), values) for name in self._modules}
        try:
            results = self.function(*tensors, *numbers, **self.attributes, **subgraphs)
            results = results if isinstance(results, tuple) else (results,)
            if any(self.output_names[len(results) :]):
                raise ValueError(f"it gives only {len(results)} of its outputs")
        except Exception as error:  # torch may raise anything
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            raise ValueError(f"its operator {self.op_type} fails in torch ({cause})") from error
        return dict(zip(self.output_names, results, strict=False))

    def _numbers(self, name: str, values: Mapping[str, Tensor]) -> object:
        return self.numbers[name] if name in self.numbers else values[name].tolist()


def _constants_of(graph: GraphProto) -> dict[str, Tensor]:
    constants = {
        tensor.name: from_array(numpy_helper.to_array(tensor)) for tensor in graph.initializer
    }
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = torch.as_tensor(_value_of(node.attribute[0]), device="cpu")
    return constants


def _value_of(attribute: AttributeProto) -> object:
    if attribute.type == AttributeProto.TENSOR:
        return from_array(numpy_helper.to_array(attribute.t))
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value
