"""Branches, loops and sequences. A subgraph is passed as a function of its own inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from robust_det.detectors.onnx.operators.table import Value, operator

Subgraph = Callable[..., tuple]


@operator("If")
def branch(condition: Tensor, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    return then_branch() if condition else else_branch()


@operator("Loop")
def loop(
    limit: Tensor | None, condition: Tensor | None, *state: Value, body: Subgraph
) -> tuple[Value, ...]:
    """Run `body` on the state. Its further outputs are stacked over the iterations."""
    device = (limit if condition is None else condition).device  # type: ignore[union-attr]
    goes_on = torch.tensor(True, device=device) if condition is None else condition
    history: list[list[Tensor]] = []
    while goes_on and (limit is None or len(history) < limit):
        iteration = torch.tensor(len(history), device=device)
        goes_on, *results = body(iteration, goes_on, *state)
        history.append(results[len(state) :])
        state = tuple(results[: len(state)])
    return *state, *map(torch.stack, zip(*history, strict=True))


@operator("SequenceEmpty")
@operator("SequenceConstruct")
def sequence_of(*tensors: Tensor, dtype: int | None = None) -> list[Tensor]:
    return list(tensors)


@operator("SequenceAt", tensors=1)
def sequence_at(sequence: list[Tensor], position: int) -> Tensor:
    return sequence[position]


@operator("SequenceInsert")
def sequence_insert(
    sequence: list[Tensor], x: Tensor, position: Tensor | None = None
) -> list[Tensor]:
    index = len(sequence) if position is None else int(position)
    return [*sequence[:index], x, *sequence[index:]]


@operator("SplitToSequence", tensors=1)
def split_to_sequence(
    x: Tensor, split: int | list[int] | None = None, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    return list(x.split(split or 1, axis) if split or keepdims else x.unbind(axis))


@operator("ConcatFromSequence")
def concatenate_sequence(sequence: list[Tensor], axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)
