"""Reads the part of an autograd graph that lies between a network's last layers and its scores."""

import re
from collections.abc import Iterator
from ctypes import c_int64

import torch
from torch import Tensor
from torch.autograd.graph import Node

SCORE_MARGIN = 1e-6
"""Scores are kept this far from 0 and 1, where float32 leaves them no slope."""

_LAYER = re.compile(r"Conv|Addmm|Mm|Bmm|Linear")
_SIGMOID, _SOFTMAX = "SigmoidBackward0", "SoftmaxBackward0"
_SELECTION = re.compile(
    r"Select|Index|Slice|View|Squeeze|Reshape|ToCopy|Clone|Split|Unbind|Alias|AsStrided"
)


def postprocessing_nodes(scores: Tensor) -> Iterator[Node]:
    """Yield the nodes that made the scores, back to the sigmoids, softmaxes or layers before them."""
    waiting = [scores.grad_fn]
    visited = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in visited or _LAYER.search(node.name()):
            continue
        visited.add(node)
        yield node
        if not _is_activation(node):
            waiting += [parent for parent, _ in node.next_functions]


def are_scores(values: Tensor) -> bool:
    """Check whether the values are probabilities that come from a sigmoid or a softmax."""
    has_activation = any(map(_is_activation, postprocessing_nodes(values)))
    return has_activation and bool(((values >= 0) & (values <= 1)).all())


def leads_to(values: Tensor, nodes: set[Node]) -> bool:
    """Check whether the values, or the tensor that they were selected from, are among the nodes."""
    node = values.grad_fn
    while node is not None and node not in nodes and _SELECTION.search(node.name()):
        node = node.next_functions[0][0]
    return node in nodes


def logits_of(scores: Tensor) -> Tensor:
    """Return the logits of the scores, with a gradient even where a score has rounded to 0 or 1.

    The slopes of the logit and of the activation behind the scores are both taken at the nearest
    unsaturated score, so that they cancel as they would in exact arithmetic.
    """
    for node in filter(_is_activation, postprocessing_nodes(scores)):
        _keep_slope(node)
    unsaturated = scores.detach().clamp(SCORE_MARGIN, 1 - SCORE_MARGIN)
    return (unsaturated + (scores - scores.detach())).logit()


def _is_activation(node: Node) -> bool:
    return node.name() in (_SIGMOID, _SOFTMAX)


def _keep_slope(node: Node) -> None:
    """Replace the backward pass of a sigmoid or softmax with one that does not saturate."""
    output = node._saved_result.detach()  # type: ignore[attr-defined]
    # torch stores a negative dimension as an unsigned number.
    dim = c_int64(node._saved_dim).value if node.name() == _SOFTMAX else None  # type: ignore[attr-defined]

    def backward(_: object, incoming: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
        if incoming[0] is None:
            return None
        score = output.clamp(SCORE_MARGIN, 1 - SCORE_MARGIN)
        at_logits = incoming[0] * score * (1 - score)
        return (at_logits if dim is None else _through_softmax(at_logits, output, dim),)

    node.register_hook(backward)


def _through_softmax(at_logits: Tensor, output: Tensor, dim: int) -> Tensor:
    """Turn a gradient in each class's log(p / (1 - p)) into one in the inputs of the softmax.

    Each class's logit rises with its own input, and falls with the others' in proportion to their
    probabilities. For the likeliest class 1 - p has no precision, so the others are summed instead.
    """
    shares = output.clamp(min=torch.finfo(output.dtype).tiny)
    best = shares.argmax(dim, keepdim=True)
    others = shares.scatter(dim, best, 0)
    from_best = at_logits.gather(dim, best) * (others / others.sum(dim, keepdim=True)).nan_to_num(0)
    pulls = at_logits.scatter(dim, best, 0) / (1 - others)
    from_others = shares * (pulls.sum(dim, keepdim=True) - pulls)
    return at_logits - from_best - from_others
